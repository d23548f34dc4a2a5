"""scikit-learn's way with settings, for dataclasses."""

import dataclasses
from typing import Any, Self


class Params:
    """Lets `sklearn.base.clone` and grids handle a dataclass. `a__b` is the setting `b` of the setting `a`."""

    def get_params(self: Any, deep: bool = True) -> dict[str, Any]:
        params = _settings(self)
        for name, value in list(params.items()) if deep else ():
            params |= {f"{name}__{inner}": setting for inner, setting in _settings(value).items()}
        return params

    def set_params(self, **params: Any) -> Self:
        for key, value in sorted(params.items()):  # A setting comes before its own settings.
            if key not in self.get_params():
                raise ValueError(f"{type(self).__name__} has no setting {key!r}")
            name, _, inner = key.partition("__")
            setattr(self, name, dataclasses.replace(getattr(self, name), **{inner: value}) if inner else value)
        return self

    def __sklearn_clone__(self: Any) -> Any:
        """Unfitted. A fitted model or policy among the settings is shared, where scikit-learn would reset it."""
        return dataclasses.replace(self)


def _settings(value: Any) -> dict[str, Any]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {field.name: getattr(value, field.name) for field in fields if field.init}
