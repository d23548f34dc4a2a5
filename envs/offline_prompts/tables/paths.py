"""Names that reach into a cell, such as `metadata.plan`, `tags[0]` or `input.user`: alike in tables and requests."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.tables import cells, chat
from offline_prompts.tables.columns import as_text, each_distinct, find_column, refuse, squashed, texts_by

NESTED = "nested"  # In a table's `attrs`: the fields that were objects, before their own fields became columns.
JOINED = "+"  # Between the names of columns that are read as one,
_BETWEEN = "@"  # and between their values.
_ATTRIBUTES = "attributes"  # OpenTelemetry's fields may be named without this.
_TYPED_VALUES = ("stringValue", "doubleValue", "boolValue", "bytesValue")
_NAMES_SHOWN = 30
_SAMPLE_ROWS = 200  # That a pattern's fields are looked for in.


def column_of(table: pd.DataFrame, name: str) -> pd.Series:
    """The column of that name or path. A field that no row's object has is all gaps."""
    found = _column(table, name)
    return table[find_column(table, name)] if found is None else found


def attribute(attributes: Mapping[str, Any], name: str, required: bool = True) -> Any:
    """The same for one request. If `required`, its outermost name must be there, so that a misspelt one is caught."""
    if name in attributes:
        return attributes[name]
    if (found := find_column(attributes, name, required=False)) is not None:
        return attributes[found]
    for outer in attributes:
        if squashed(name).startswith(squashed(outer)):
            inner = dict(_fields(outer, attributes[outer]))
            if (found := find_column(inner, name, required=False)) is not None:
                return inner[found]
    value = _reach(attributes, _steps(name))
    if value is None and required and not any(is_prefix(outer, name) for outer in attributes):
        given = ", ".join(map(repr, list(attributes)[:_NAMES_SHOWN])) or "none"
        raise ValueError(f"no attribute {name!r}; the request has {given}. Give a gap as None, or in JSON as null")
    return value


def with_paths(table: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """With a column for each of the paths or patterns that reaches anything."""
    for pattern in dict.fromkeys(names):
        for name in inner_names(table, pattern.rpartition(".")[0]) if "*" in pattern else [pattern]:
            column = _column(table, name)
            if column is not None and column.notna().any():
                table = table.assign(**{str(column.name): column})
    return table


def inner_names(table: pd.DataFrame, outer: str) -> list[str]:
    """The paths of the plain fields in that column's objects, which may be JSON in strings."""
    column = _column(table, outer) if outer else None
    sample = [] if column is None else column.dropna().head(_SAMPLE_ROWS).tolist()
    found = (name for cell in sample for name, value in _fields(outer, cell) if not isinstance(value, list))
    return [name for name in dict.fromkeys(found) if name != outer]


def is_prefix(outer: str, path: str) -> bool:
    """Whether the `path` reaches into what `outer` names."""
    own = _steps(outer)
    steps = _steps(path)
    return len(own) < len(steps) and list(map(squashed, own)) == list(map(squashed, steps[: len(own)]))


def as_mapping(value: Any) -> Mapping[str, Any] | None:
    """An object, or a list of {"key": ..., "value": ...} as one. None for anything else."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and value and all(_is_pair(item) for item in value):
        return {str(item["key"]): _untyped(item.get("value")) for item in value}
    return value if isinstance(value, Mapping) else None


def _column(table: pd.DataFrame, name: str) -> pd.Series | None:
    found = _along_path(table, name)
    if found is None and JOINED in name:
        return _joined(table, name)
    if found is None and any(column.startswith(_ATTRIBUTES) for column in table):
        found = _along_path(table, f"{_ATTRIBUTES}.{name}")
        return None if found is None or found.isna().all() else found.rename(name)
    return found


def _along_path(table: pd.DataFrame, name: str) -> pd.Series | None:
    """A field may be an object in some rows, and so have columns of its own, and JSON in a string in others."""
    steps = _steps(name)
    own = find_column(table, name, required=False)
    in_cells = any(is_prefix(column, name) for column in table if column != own)
    if own is not None and not in_cells:
        return table[own]
    related = [column for column in table if squashed(_steps(column)[0]) == squashed(steps[0])]
    if not related or JOINED in name:
        return None
    if len(related) == 1:
        codes, values = each_distinct(table[related[0]], lambda cell: _reach({related[0]: cell}, steps))
    else:
        codes, values = each_distinct(_as_objects(table[related]).rename(name), lambda row: _reach(row, steps))
    column = pd.Series(pd.Series(values, dtype=object).to_numpy()[codes], table.index, object, own or name)
    was_object = squashed(steps[0]) in map(squashed, table.attrs.get(NESTED, ()))
    return column if in_cells or was_object or column.notna().any() else None


def _as_objects(table: pd.DataFrame) -> pd.Series:
    names = list(table)
    rows = zip(*(table[name].astype(object).where(table[name].notna(), None).tolist() for name in names), strict=True)
    return pd.Series(
        [{name: cell for name, cell in zip(names, row, strict=True) if cell is not None} for row in rows], table.index
    )


def _joined(table: pd.DataFrame, name: str) -> pd.Series | None:
    """Such as reply@2, from a prompt's name and version."""
    found = [_column(table, part) for part in name.split(JOINED)]
    parts = [as_text(part) for part in found if part is not None]
    if len(parts) < len(found):
        return None
    group = (
        pd.concat(parts, axis=1, keys=range(len(parts)))
        .groupby(list(range(len(parts))), dropna=False, sort=False, observed=True)
        .ngroup()
    )
    first = np.unique(group, return_index=True)[1]
    texts = [_BETWEEN.join(part.iloc[row] for part in parts if pd.notna(part.iloc[row])) or None for row in first]
    column = texts_by(texts.__getitem__, group.rename(name).astype("category"))
    refuse(column.iloc[first], pd.Series(texts).duplicated(), "{} stands for two different sets of values")
    return column


def _steps(name: str) -> list[str]:
    return re.sub(r"\[(-?\d+)\]", r".\1", name).split(".")


def _fields(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    """Each innermost field, after its path."""
    inner = as_mapping(_opened(value))
    if inner is None:
        return [(name, value)]
    return [field for key, item in inner.items() for field in _fields(f"{name}.{key}", item)]


def _reach(value: Any, steps: list[str]) -> Any:
    """None where the path leads nowhere."""
    if not steps:
        return value
    value = _opened(value)
    mapping = as_mapping(value)
    found = None
    if mapping is not None:
        found = _in_object(mapping, steps)
    elif isinstance(value, list):
        found = _in_list(value, steps)
    if found is None and len(steps) == 1 and steps[0] in chat.ROLES.values():
        return chat.said_by(steps[0], value)
    if len(steps) == 1 and steps[0] == "system" and isinstance(found, list):  # A system prompt in parts.
        return chat.said_by("system", value)
    return found


def _in_object(mapping: Mapping[str, Any], steps: list[str]) -> Any:
    """A key may hold dots, and so stand for several steps, or for part of a flattened object."""
    keys = {squashed(str(key)): key for key in mapping}
    for count in range(len(steps), 0, -1):
        name = ".".join(steps[:count])
        key = name if name in mapping else keys.get(squashed(name))
        if key is not None and (found := _reach(mapping[key], steps[count:])) is not None:
            return found
    start = f"{steps[0]}.".casefold()
    inner = {key[len(start) :]: item for key, item in mapping.items() if str(key).casefold().startswith(start)}
    if inner:
        return _reach(inner, steps[1:])
    return _reach(mapping[_ATTRIBUTES], steps) if _ATTRIBUTES in mapping else None


def _in_list(items: list[Any], steps: list[str]) -> Any:
    """By place, or by an item's own `name` or `key`."""
    if re.fullmatch(r"-?\d{1,9}", steps[0]):
        place = int(steps[0])
        return _reach(items[place], steps[1:]) if -len(items) <= place < len(items) else None
    for count in range(len(steps), 0, -1):
        name = ".".join(steps[:count])
        named = [item for item in items if isinstance(item, Mapping) and name in (item.get("name"), item.get("key"))]
        if len(named) > 1:
            raise ValueError(
                f"{len(named)} items of the list are named {name!r}: read the list as a table, by FILE#LIST"
            )
        if named and (steps[count:] or name not in chat.ROLES):
            return _reach(named[0], steps[count:])
    return None


def _opened(value: Any) -> Any:
    """JSON in a string, even twice over, and any sequence as a list."""
    for _ in range(2):
        if isinstance(value, str) and value.lstrip()[:1] in ('"', "[", "{"):
            value = cells.from_json(value)
    return list(value) if isinstance(value, tuple | np.ndarray) else value


def _is_pair(item: Any) -> bool:
    return isinstance(item, dict) and "key" in item and item.keys() <= {"key", "value"}


def _untyped(value: Any) -> Any:
    """OpenTelemetry wraps each value in the name of its type."""
    if not isinstance(value, dict) or len(value) != 1:
        return value or None if isinstance(value, dict) else value
    ((kind, inner),) = value.items()
    if kind == "intValue":
        return cells.from_json(inner)
    if kind == "arrayValue":
        return [_untyped(item) for item in inner.get("values", [])]
    if kind == "kvlistValue":
        return as_mapping(inner.get("values"))
    return inner if kind in _TYPED_VALUES else value
