"""Word and character n-grams. They need no model, and read any script, with or without spaces."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

# Stored policies depend on all of these.
_CHARACTERS = 1000  # Of each text. The start tells its topic and style, and the rest would only take time.
_WORD_GRAMS = (1, 2)
_CHARACTER_GRAMS = (2, 4)
_WORD = r"\w+|[^\w\s]"  # Punctuation and emoji count as words: they are much of a text's style.


def present(texts: Sequence[str], slots: int) -> sparse.csr_array:
    """(n, 2 * slots) of 0 and 1: each text's word n-grams hashed into the first half, and character ones the second."""
    starts = [text[:_CHARACTERS] for text in texts]
    return sparse.csr_array(sparse.hstack([hasher.transform(starts) for hasher in _hashers(slots)]))


def rarity(grams: sparse.csr_array) -> np.ndarray:
    """(2 * slots,): the smoothed inverse document frequency in these rows of `present`."""
    return (1 + np.log((1 + grams.shape[0]) / (1 + grams.sum(0)))).astype(np.float32)


def weighted(grams: sparse.csr_array, rarities: np.ndarray) -> sparse.csr_array:
    """Rows of `present` as TF-IDF, in which the words and the characters each have a length of 1."""
    values = rarities[grams.indices]
    row = np.repeat(np.arange(grams.shape[0]), np.diff(grams.indptr))
    half = 2 * row + (grams.indices >= len(rarities) // 2)
    values = values / np.sqrt(np.bincount(half, values**2))[half].astype(np.float32)
    return sparse.csr_array((values, grams.indices, grams.indptr), grams.shape)


@cache
def _hashers(slots: int) -> tuple[Any, Any]:
    from sklearn.feature_extraction.text import HashingVectorizer  # Slow to import.

    settings = {"n_features": slots, "binary": True, "norm": None, "alternate_sign": False, "dtype": np.float32}
    return (
        HashingVectorizer(ngram_range=_WORD_GRAMS, token_pattern=_WORD, **settings),
        HashingVectorizer(ngram_range=_CHARACTER_GRAMS, analyzer="char_wb", **settings),
    )
