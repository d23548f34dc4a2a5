"""A text as features: its meaning from an encoder, its wording from n-grams, and its length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from offline_prompts.text import ngrams
from offline_prompts.text.cached_encoder import CachedEncoder
from offline_prompts.text.projection import principal_components, project

WIDTH = 193  # 128 components of the encoder's vector, 64 of the n-grams, and the length.
_SLOTS = 2**13  # For each kind of n-gram. Collisions hardly move the leading components.
_WORDING_SHARE = 1 / 3


@dataclass(frozen=True, eq=False)
class TextSpace:
    """Three projections, each as from `principal_components`. Each part's variances add up to 1 in the fitted texts.

    `role` is the encoder's, "query" or "document". `meaning` has no columns if no encoder is used.
    """

    role: str
    meaning: np.ndarray
    wording: np.ndarray
    length: np.ndarray
    rarity: np.ndarray  # Of the n-grams.

    @classmethod
    def fit(cls, texts: list[str], encode: CachedEncoder | None, role: str, width: int = WIDTH) -> Self:
        """From distinct texts that are not empty. It gives at most `width` features."""
        wording_dim = int(_WORDING_SHARE * width)
        meaning = np.zeros((1, 0), np.float32)
        if encode is not None:
            meaning = _unit_variance(principal_components(encode(texts, role, keep=True), width - wording_dim - 1))
        grams = ngrams.present(texts, _SLOTS)
        rarity = ngrams.rarity(grams)
        wording = _unit_variance(principal_components(ngrams.weighted(grams, rarity), wording_dim))
        return cls(role, meaning, wording, principal_components(log_lengths(texts), 1), rarity)

    @property
    def widths(self) -> list[int]:
        """Of meaning, wording and length, which is the order of the features."""
        return [part.shape[1] for part in (self.meaning, self.wording, self.length)]

    def __call__(self, texts: Sequence[str], encode: CachedEncoder, keep: bool) -> np.ndarray:
        """(n, width) for texts that are not empty. `keep` is the encoder's."""
        parts = [
            project(ngrams.weighted(ngrams.present(texts, _SLOTS), self.rarity), self.wording),
            project(log_lengths(texts), self.length),
        ]
        if self.meaning.shape[1]:
            # In float64, so that rounding cannot depend on how many texts there are.
            parts.insert(0, project(encode(texts, self.role, keep).astype(float), self.meaning))
        return np.concatenate(parts, axis=1, dtype=np.float32)


def log_lengths(texts: Sequence[str]) -> np.ndarray:
    """(n, 1), of the characters."""
    return np.log1p([[len(text)] for text in texts])


def _unit_variance(projection: np.ndarray) -> np.ndarray:
    """Without the columns beyond the data's rank, and with a total variance of 1 in place of a mean one."""
    kept = projection[:, projection.any(0)]
    return kept / np.float32(max(1, kept.shape[1]) ** 0.5)
