"""A model of reward from a sentence's own text, for prompts that no user has met."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import expit

from offline_prompts.storage import load_arrays, save_arrays
from offline_prompts.text import ngrams
from offline_prompts.text.cached_encoder import CachedEncoder
from offline_prompts.text.space import log_lengths

SCORER_FILE = "scorer.safetensors"
SLOTS = 2**14  # For each kind of n-gram. Stored scorers depend on it.


@dataclass(frozen=True, eq=False)
class Texts:
    """What a scorer reads of n sentences."""

    dense: np.ndarray  # (n, d): the encoder's vector, the log length, and 1
    grams: sparse.csr_array  # (n, 2 * SLOTS) of 0 and 1

    @classmethod
    def of(cls, sentences: list[str], encode: CachedEncoder) -> Self:
        parts = [encode(sentences, "document", keep=True), log_lengths(sentences), np.ones((len(sentences), 1))]
        return cls(np.concatenate(parts, axis=1, dtype=np.float32), ngrams.present(sentences, SLOTS))

    @property
    def directions(self) -> np.ndarray:
        """(n, d - 2): the encoder's vectors at a length of 1."""
        vectors = self.dense[:, :-2]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(np.finfo(np.float32).tiny)


@dataclass(frozen=True, eq=False)
class Scorer:
    """Weights end in an axis whose first entry is the posterior mean, and whose others are draws of its error.

    With x the context's standardised features and a 1, and z and g a sentence's `Texts`:

        score = x on_context + z on_sentence + TF-IDF(g) on_grams + (x context_basis) on_both (z sentence_basis)

    The reward is `origin` + `scale` * score, or if `is_rate`, the sigmoid of that. `unexplained` is the variance in
    the score between prompts, and between sentences, that their text does not account for.
    """

    mean: np.ndarray  # Of each of the context's features,
    spread: np.ndarray  # its scale,
    bounds: np.ndarray  # and (2, features) the least and the most that it counts as.
    on_context: np.ndarray
    on_sentence: np.ndarray
    on_grams: np.ndarray
    context_basis: np.ndarray
    sentence_basis: np.ndarray
    on_both: np.ndarray
    rarity: np.ndarray
    origin: float
    scale: float
    is_rate: bool
    rewards: list[float]  # The least and the most that were logged. They tell if the reward has bounds.
    unexplained: float
    # A sentence is like the logged ones if it is near one of these `examples`, and its length and wording are usual.
    examples: np.ndarray
    least_similarity: float
    log_lengths: list[float]
    most_rarity: float
    run: str | None = None  # Of `learn`: see `folder`.

    def scores(self, texts: Texts, obs: np.ndarray) -> np.ndarray:
        """(n, 1 + draws). NaN in `obs` stands for the mean."""
        standard = np.nan_to_num((obs.clip(*self.bounds) - self.mean) / self.spread)
        context = np.column_stack([standard, np.ones(len(standard))])
        sides = context @ self.context_basis, texts.dense @ self.sentence_basis
        return (
            context @ self.on_context
            + texts.dense @ self.on_sentence
            + ngrams.weighted(texts.grams, self.rarity) @ self.on_grams.astype(np.float32)
            + np.einsum("na,nb,abk->nk", *sides, self.on_both, optimize=True)
        )

    def reward(self, score: np.ndarray) -> np.ndarray:
        linear = self.origin + self.scale * score
        least, most = self.rewards
        if self.is_rate or least < 0:
            return expit(linear) if self.is_rate else linear
        return linear.clip(0, 1 if most <= 1 else None)

    def unfamiliar(self, texts: Texts) -> np.ndarray:
        """(n,) of bool"""
        shortest, longest = self.log_lengths
        similarity = (texts.directions @ self.examples.astype(np.float32).T).max(1)
        odd_length = (texts.dense[:, -2] < shortest) | (texts.dense[:, -2] > longest)
        return odd_length | (similarity < self.least_similarity) | (mean_rarity(texts, self.rarity) > self.most_rarity)

    def save(self, folder: Path) -> None:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        save_arrays(folder / SCORER_FILE, "scorer", arrays, {name: fields[name] for name in fields.keys() - arrays})

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, details = load_arrays(folder / SCORER_FILE, "scorer")
        fields: dict[str, Any] = details | arrays
        return cls(**fields)


def mean_rarity(texts: Texts, rarity: np.ndarray) -> np.ndarray:
    """(n,): of each text's n-grams. It is high for another language or script, which an encoder may not notice."""
    return texts.grams @ rarity / texts.grams.sum(1).clip(1)
