"""Checks of settings and data, with errors that name the field and the first bad row."""

import numpy as np


def one_of(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def require(name: str, values: np.ndarray, valid: np.ndarray, expected: str) -> None:
    if not valid.all():
        place = np.unravel_index(valid.argmin(), valid.shape)
        raise ValueError(f"{name}, row {place[0]}: {values[place]} is not {expected}")
