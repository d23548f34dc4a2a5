"""Draws that are the same for a key, such as a user's id, in every process."""

import hashlib
from typing import Any

from offline_prompts.tables.cells import identity_of

_BITS = 53  # That a float holds exactly.


def as_key(key: Any) -> str | None:
    """The same for 7 and "7". An empty key is none."""
    try:
        return identity_of(key)
    except ValueError:
        raise ValueError("key: give a string or a number") from None


def draw_for(key: str, salt: str) -> float:
    """Uniform in [0, 1) over keys, and independent between salts. Users' assignments depend on how."""
    digest = hashlib.blake2b(f"{salt}\n{key}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> (64 - _BITS)) / 2**_BITS
