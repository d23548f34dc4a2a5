"""Checks of settings and data, with errors that name the field and the first bad row."""

from collections.abc import Iterable

import numpy as np


def one_of(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def require(name: str, values: np.ndarray, valid: np.ndarray, expected: str) -> None:
    if not valid.all():
        place = np.unravel_index(valid.argmin(), valid.shape)
        raise ValueError(f"{name}, row {place[0]}: {values[place]} is not {expected}")


def distinct_texts(name: str, texts: Iterable[str]) -> list[str]:
    listed, seen = [] if isinstance(texts, str) else list(texts), set()
    if not listed:
        raise ValueError(f"{name} must be a list of at least one string")
    for row, text in enumerate(listed):
        if not isinstance(text, str) or not text.strip() or text in seen:
            raise ValueError(f"{name}, row {row}: {text!r} is blank, repeated or not a string")
        seen.add(text)
    return listed
