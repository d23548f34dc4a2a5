"""Checks of settings and data, with errors that name the field and the first bad row."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

_LARGEST_FLOAT32 = np.finfo(np.float32).max


def one_of(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def positive(name: str, value: Any) -> None:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}")


def within(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    """A finite number from `low` to `high`, both included."""
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    if not low <= float(value) <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}, not {value!r}")


def fraction(name: str, value: Any) -> None:
    """A number between 0 and 1, and neither of those."""
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise ValueError(f"{name} must be between 0 and 1, not {value!r}")


def whole_number(name: str, value: Any, least: int = 1) -> None:
    if not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


def require(name: str, values: np.ndarray, valid: np.ndarray, expected: str) -> None:
    if not valid.all():
        place = np.unravel_index(valid.argmin(), valid.shape)
        raise ValueError(f"{name}, row {place[0]}: {values[place]} is not {expected}")


def as_floats(values: Any) -> np.ndarray:
    """An array of float32 if that holds the values' type exactly, and else of float64."""
    array = np.asarray(values)
    return array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64, copy=False)


def require_finite_features(name: str, values: np.ndarray) -> None:
    """Networks compute in float32, so whatever is beyond its range counts as infinite."""
    require(name, values, np.abs(values) <= _LARGEST_FLOAT32, "a finite number")


def distinct_texts(name: str, texts: Iterable[str]) -> list[str]:
    listed = [] if isinstance(texts, str) else list(texts)
    seen = set()
    if not listed:
        raise ValueError(f"{name} must be a list of at least one string")
    for row, text in enumerate(listed):
        if not isinstance(text, str) or not text.strip() or text in seen:
            raise ValueError(f"{name}, row {row}: {text!r} is blank, repeated or not a string")
        seen.add(text)
    return listed
