"""The movie bandit's contexts, generator and simulator. What the world has not stored, they work out live."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from offline_prompts.bandit import Contexts, Prompts, Sentences
from offline_prompts.fingerprint import Fingerprint
from offline_prompts.movies.world import ENCODER_FOLDER, World
from offline_prompts.text.cached_encoder import CachedEncoder
from offline_prompts.text.llm import LLM


class MovieContexts:
    """A uniformly drawn user with one of the first `n_movies` movies. Ids are indices into the world's lists."""

    def __init__(self, world: World, n_movies: int) -> None:
        self.world, self.n_movies, self.titles = world, n_movies, np.array(world.titles, object)

    def __call__(self, n: int, rng: np.random.Generator) -> Contexts:
        user, movie = rng.integers(len(self.world.user), size=n), rng.integers(self.n_movies, size=n)
        return Contexts(self.world.user.take(user, 0), self.world.query.take(movie, 0), user, movie, self.titles[movie])


class MovieGenerator:
    """The frozen LLM's description of a movie, which is recognised by its query features.

    `table` (movies, prompts) indexes the world's stored sentences, with -1 for those to generate.
    """

    def __init__(self, world: World, prompts: Prompts, table: np.ndarray, llm: LLM | str | None) -> None:
        self.world, self.table, self.given = world, table, llm
        self.prompts = list(prompts.text or ())
        self.fingerprint = Fingerprint.of(prompts)
        self.free = bool((table >= 0).all())
        self.encode = world.recipe.make_feature_encoder(world.sentence_projection)
        keys = self._keys(world.query[: len(table)])
        self.order = np.argsort(keys, kind="stable")
        self.keys = keys[self.order]

    @cached_property
    def llm(self) -> LLM:
        return self.world.recipe.make_llm(self.given) if isinstance(self.given, str | None) else self.given

    def __call__(self, query: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Sentences:
        keys = self._keys(query)
        place = self.keys.searchsorted(keys)
        if self.keys.take(place, mode="clip").tobytes() != keys.tobytes():
            raise ValueError(
                f"query, row {np.isin(keys, self.keys).argmin()}: not the features of one of this env's movies"
            )
        movie = self.order[place]
        index = self.table[movie, action]
        embedding, text = self.world.embedding.take(index, 0), self.world.sentences[index]
        if not self.free and (live := index < 0).any():
            text[live] = self.write(movie[live], [self.prompts[prompt] for prompt in action[live]])
            embedding[live] = self.encode(text[live])
        return Sentences(embedding, text)

    def write(self, movies: np.ndarray, prompts: list[Any]) -> list[str]:
        world, pairs = self.world, zip(movies, prompts, strict=True)
        return self.llm.generate([world.recipe.instruction(world.titles[m], world.genres[m], p) for m, p in pairs])

    @staticmethod
    def _keys(query: np.ndarray) -> np.ndarray:
        # The bits of the two leading features, which differ between movies unless their texts are the same.
        return np.ascontiguousarray(query[:, :2], np.float32).view(np.int64)[:, 0]


class MovieSimulator:
    """10 x (the user's score for the sentence - their score for the movie's sentence with no prompt)"""

    def __init__(self, world: World, folder: Path, generator: MovieGenerator) -> None:
        self.world, self.generator, self.table = world, generator, generator.table
        name = str(folder / ENCODER_FOLDER) if world.recipe.fine_tune else world.recipe.simulator_encoder
        self.encode = CachedEncoder(name, projection=world.content_projection)

    def __call__(self, contexts: Contexts, action: np.ndarray, sentences: Sentences) -> np.ndarray:
        world, user, movie = self.world, contexts.user_id, contexts.item_id
        index = self.table[movie, action]
        content = world.content.take(index, 0)
        stored = world.sentences[index] == sentences.text
        if not stored.all():
            content[~stored] = self.encode(np.asarray(sentences.text)[~stored])
        bias, plain = self._baseline(user, movie)
        return 10 * (expit(bias + np.vecdot(world.taste.take(user, 0), content)) - plain)  # type: ignore[arg-type]

    def values(self, contexts: Contexts) -> np.ndarray:
        world, user, movie = self.world, np.asarray(contexts.user_id), np.asarray(contexts.item_id)
        fit = np.empty((len(user), self.table.shape[1]), np.float32)
        for one in np.unique(movie):
            fit[movie == one] = world.taste[user[movie == one]] @ world.content[self.table[one]].T
        bias, plain = self._baseline(user, movie)
        return 10 * (expit(bias[:, None] + fit) - plain[:, None])

    def _baseline(self, user: Any, movie: Any) -> tuple[np.ndarray, np.ndarray]:
        bias = self.world.user_bias[user] + self.world.movie_bias[movie]
        return bias, expit(bias + np.vecdot(self.world.taste.take(user, 0), self._plain_content.take(movie, 0)))

    @cached_property
    def _plain_content(self) -> np.ndarray:
        if self.generator.given is None:
            return self.world.content[self.world.plain]
        # Another LLM is measured against its own sentences without a prompt.
        return self.encode(self.generator.write(np.arange(len(self.table)), [None] * len(self.table)))
