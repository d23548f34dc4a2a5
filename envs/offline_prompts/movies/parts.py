"""The movie bandit's generator and simulator. What the world has not stored, they work out live."""

from collections.abc import Sequence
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

_REWARD_SCALE = 10  # The paper's.


class MovieGenerator:
    """The frozen LLM's description of a movie, which is recognised by its query features.

    `table` (movies, prompts) indexes the world's stored sentences, with -1 for those to generate.
    """

    def __init__(self, world: World, texts: list[str], n_movies: int, llm: LLM | str | None) -> None:
        self.world = world
        self.given = llm
        self.prompts = texts
        self._places = {text: index for index, text in enumerate(world.prompts)}
        self.table = self._stored(np.arange(n_movies)[:, None], texts)
        self.free = bool((self.table >= 0).all())
        self.encode = world.recipe.make_feature_encoder(world.sentence_projection)
        self._encode_prompts = world.recipe.make_feature_encoder(world.prompt_projection)
        self.candidates = Prompts(self.embed(texts), list(texts))
        self.fingerprint = Fingerprint.of(self.candidates)
        keys = self._keys(world.query[:n_movies])
        self.order = np.argsort(keys, kind="stable")
        self.keys = keys[self.order]

    @cached_property
    def llm(self) -> LLM:
        return self.world.recipe.make_llm(self.given) if isinstance(self.given, str | None) else self.given

    def __call__(self, query: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Sentences:
        movie = self._movies(query)
        index = self.table[movie, action]
        if self.free:
            return Sentences(self.world.embedding.take(index, 0), self.world.sentences[index])
        return self._sentences(movie, index, [self.prompts[prompt] for prompt in action])

    def from_text(self, query: np.ndarray, texts: Sequence[str]) -> Sentences:
        movie = self._movies(query)
        return self._sentences(movie, self._stored(movie, texts), texts)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """(texts, dim): their features as prompts."""
        column = self._columns(texts)
        embedding = self.world.prompt_embedding[column]
        if new := [self.world.recipe.prompt_template.format(prompt=text) for text in texts if text not in self._places]:
            embedding[column < 0] = self._encode_prompts(new)
        return embedding

    def write(self, movies: np.ndarray, prompts: list[Any]) -> list[str]:
        """The LLM's sentence for each movie's index and its prompt's text, or None for no prompt."""
        world = self.world
        pairs = zip(movies, prompts, strict=True)
        return self.llm.generate([world.recipe.instruction(world.titles[m], world.genres[m], p) for m, p in pairs])

    def _sentences(self, movie: np.ndarray, index: np.ndarray, prompts: Sequence[str]) -> Sentences:
        embedding = self.world.embedding.take(index, 0)
        text = self.world.sentences[index]
        if len(live := np.flatnonzero(index < 0)):
            text[live] = self.write(movie[live], [prompts[row] for row in live.tolist()])
            embedding[live] = self.encode(text[live])
        return Sentences(embedding, text)

    def _columns(self, texts: Sequence[str]) -> np.ndarray:
        return np.array([self._places.get(text, -1) for text in texts])

    def _stored(self, movie: np.ndarray, texts: Sequence[str]) -> np.ndarray:
        """The index of each sentence in the world, or -1. `movie` broadcasts against the `texts`."""
        movie, column = np.broadcast_arrays(movie, self._columns(texts))
        is_stored = (movie < len(self.world.table)) & (column >= 0) & (self.given is None)
        index = np.full(movie.shape, -1, np.int32)
        index[is_stored] = self.world.table[movie[is_stored], column[is_stored]]
        return index

    def _movies(self, query: np.ndarray) -> np.ndarray:
        keys = self._keys(query)
        place = self.keys.searchsorted(keys)
        if self.keys.take(place, mode="clip").tobytes() != keys.tobytes():
            raise ValueError(
                f"query, row {np.isin(keys, self.keys).argmin()}: not the features of one of this env's movies"
            )
        return self.order[place]

    @staticmethod
    def _keys(query: np.ndarray) -> np.ndarray:
        # The bits of the two leading features, which differ between movies unless their texts are the same.
        return np.ascontiguousarray(query[:, :2], np.float32).view(np.int64)[:, 0]


class MovieSimulator:
    """10 x (the user's score for the sentence - their score for the movie's sentence with no prompt)"""

    def __init__(self, world: World, folder: Path, generator: MovieGenerator) -> None:
        self.world = world
        self.generator = generator
        self.table = generator.table
        name = str(folder / ENCODER_FOLDER) if world.recipe.fine_tune else world.recipe.simulator_encoder
        self.encode = CachedEncoder(name, projection=world.content_projection)

    def __call__(self, contexts: Contexts, action: np.ndarray, sentences: Sentences) -> np.ndarray:
        world = self.world
        user = contexts.user_id
        movie = contexts.item_id
        content = self._looked_up(world.content, self.encode, movie, action, sentences)
        bias, plain = self._baseline(user, movie)
        return _REWARD_SCALE * (expit(bias + np.vecdot(world.taste.take(user, 0), content)) - plain)  # type: ignore[arg-type]

    def values(self, contexts: Contexts) -> np.ndarray:
        """(n, n_prompts) expected rewards, if the world stores every sentence."""
        world = self.world
        user = np.asarray(contexts.user_id)
        movie = np.asarray(contexts.item_id)
        fit = np.empty((len(user), self.table.shape[1]), np.float32)
        for one in np.unique(movie):
            fit[movie == one] = world.taste[user[movie == one]] @ world.content[self.table[one]].T
        bias, plain = self._baseline(user, movie)
        return _REWARD_SCALE * (expit(bias[:, None] + fit) - plain[:, None])

    def _looked_up(
        self, stored: np.ndarray, encode: CachedEncoder, movie: Any, action: np.ndarray, sentences: Sentences
    ) -> np.ndarray:
        """Each sentence's row of `stored`, or its encoding if the world does not hold it."""
        index = self.table[movie, action]
        vectors = stored.take(index, 0)
        is_stored = self.world.sentences[index] == sentences.text
        if not is_stored.all():
            vectors[~is_stored] = encode(np.asarray(sentences.text)[~is_stored])
        return vectors

    def _baseline(self, user: Any, movie: Any) -> tuple[np.ndarray, np.ndarray]:
        bias = self.world.user_bias[user] + self.world.movie_bias[movie]
        return bias, expit(bias + np.vecdot(self.world.taste.take(user, 0), self._plain_content.take(movie, 0)))

    @cached_property
    def _plain_content(self) -> np.ndarray:
        if self.generator.given is None:
            return self.world.content[self.world.plain]
        # Another LLM is measured against its own sentences without a prompt.
        return self.encode(self.generator.write(np.arange(len(self.table)), [None] * len(self.table)))
