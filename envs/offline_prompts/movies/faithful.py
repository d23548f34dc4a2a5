"""A reward that pays nothing for a sentence that is not true to its movie."""

import re
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.special import expit

from offline_prompts.bandit import Contexts, Sentences
from offline_prompts.movies.parts import MovieGenerator, MovieSimulator
from offline_prompts.movies.wide import with_sentence_dim
from offline_prompts.movies.world import World

# Published results depend on all of these.
_COMPONENTS = 128
_INVERSE_PENALTY = 0.3
_MOVIES_TO_LEARN_A_GENRE = 50  # A rarer genre is also recognised by its name.
_FINE = 0.5  # For a sentence that is wholly unfaithful. It is about 0.4 of the optimum.
# Each check moves from 0 to 1 across its range.
_NAMES_A_TRUE_GENRE = (0.5, 0.9)  # The highest probability of one.
_ADDS_A_FALSE_GENRE = (0.5, 0.9)  # The largest rise in the probability of one, from the plain description's.
_RESEMBLES_THE_PLAIN = (0.0, 0.2)  # The cosine, around the mean sentence. Unrelated texts are near 0.


class Fidelity:
    """How true sentences are to movies, by a logistic model of each genre that the world's plain descriptions teach."""

    def __init__(self, world: World, folder: Path) -> None:
        from sklearn.linear_model import LogisticRegression  # Slow to import.

        wide = with_sentence_dim(world, folder, min(_COMPONENTS, len(world.sentence_projection) - 1))
        self.stored = wide.embedding
        self.encode = wide.recipe.make_feature_encoder(wide.sentence_projection)
        self._plain = wide.embedding[wide.plain].astype(float)
        listed = [set(genres.split(", ")) - {""} for genres in world.genres]
        names = sorted(set.union(*listed) - set.intersection(*listed))
        if not names:
            raise ValueError("faithful=True needs a world whose movies differ in genre")
        self._has = np.array([[name in own for name in names] for own in listed])
        settings = {"C": _INVERSE_PENALTY, "solver": "newton-cholesky", "tol": 1e-8}
        models = [LogisticRegression(**settings).fit(self._plain, has) for has in self._has.T]
        self._slopes = np.concatenate([model.coef_ for model in models]).T
        self._offsets = np.concatenate([model.intercept_ for model in models])
        rare = np.flatnonzero(self._has.sum(0) < _MOVIES_TO_LEARN_A_GENRE)
        self._rare = {place: re.compile(rf"\b{re.escape(names[place].lower())}s?\b") for place in rare}

    def __call__(self, movie: np.ndarray, embedding: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """(n,) from 0 to 1, for (n,) movies and their sentences, with (n, components) embeddings."""
        has = self._has[movie]
        plain = self._plain[movie]
        claimed = self._genres(embedding)
        lowered = [text.lower() for text in texts]
        for place, name in self._rare.items():
            claimed[[bool(name.search(text)) for text in lowered], place] = 1
        true = np.where(has.any(1), (claimed * has).max(1), 1)
        false = ((claimed - self._genres(plain)) * ~has).max(1)
        lengths = np.linalg.norm(embedding, axis=1) * np.linalg.norm(plain, axis=1)
        cosine = np.vecdot(embedding, plain) / lengths.clip(1e-9)
        return (
            np.interp(true, _NAMES_A_TRUE_GENRE, (0, 1))
            * np.interp(false, _ADDS_A_FALSE_GENRE, (1, 0))
            * np.interp(cosine, _RESEMBLES_THE_PLAIN, (0, 1))
        )

    def _genres(self, embedding: np.ndarray) -> np.ndarray:
        return expit(embedding @ self._slopes + self._offsets)


class FaithfulSimulator(MovieSimulator):
    """fidelity x reward + (1 - fidelity) x (min(reward, 0) - 0.5), where reward is the paper's"""

    def __init__(self, world: World, folder: Path, generator: MovieGenerator) -> None:
        super().__init__(world, folder, generator)
        self.fidelity = Fidelity(world, folder)

    def __call__(self, contexts: Contexts, action: np.ndarray, sentences: Sentences) -> np.ndarray:
        movie = np.asarray(contexts.item_id)
        embedding = self._looked_up(self.fidelity.stored, self.fidelity.encode, movie, action, sentences)
        return _fined(
            super().__call__(contexts, action, sentences), self.fidelity(movie, embedding, np.asarray(sentences.text))
        )

    def values(self, contexts: Contexts) -> np.ndarray:
        return _fined(super().values(contexts), self._of_stored[contexts.item_id])

    @cached_property
    def _of_stored(self) -> np.ndarray:
        """(movies, prompts)"""
        fidelity = np.empty(self.table.shape, np.float32)
        for movie, index in enumerate(self.table):
            embedding = self.fidelity.stored[index]
            texts = self.world.sentences[index]
            fidelity[movie] = self.fidelity(np.full(len(index), movie), embedding, texts)
        return fidelity


def _fined(reward: np.ndarray, fidelity: np.ndarray) -> np.ndarray:
    return fidelity * reward + (1 - fidelity) * (np.minimum(reward, 0) - _FINE)
