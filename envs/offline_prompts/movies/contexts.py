"""Who meets which movie."""

from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from offline_prompts.bandit import Contexts, Info
from offline_prompts.checks import one_of
from offline_prompts.movies.world import World

# Published results depend on these. A world lists its movies genre by genre in turn, so the held-out ones are varied.
_USERS_PER_NEW_USER = 5
_MOVIES_PER_NEW_MOVIE = 4


class MovieContexts:
    """A uniformly drawn user with one of the first `n_movies` movies. Ids are indices into the world's lists."""

    def __init__(self, world: World, n_movies: int, split: str | None) -> None:
        one_of("split", split, None, "train", "new_users", "new_movies")
        self.world = world
        self.titles = np.array(world.titles, object)
        self.genres = np.array(world.genres, object)
        self.users = np.arange(len(world.user))
        self.movies = np.arange(n_movies)
        if split is not None:
            self.users = _side(self.users, _USERS_PER_NEW_USER, split == "new_users")
            self.movies = _side(self.movies, _MOVIES_PER_NEW_MOVIE, split == "new_movies")
        if not (len(self.users) and len(self.movies)):
            raise ValueError(f"this world is too small to have a split {split!r}")

    def __call__(self, n: int, rng: np.random.Generator) -> Contexts:
        user = self.users[rng.integers(len(self.users), size=n)]
        return self._of(user, self.movies[rng.integers(len(self.movies), size=n)])

    def info(self, contexts: Contexts) -> Info:
        user = np.asarray(contexts.user_id)
        movie = np.asarray(contexts.item_id)
        return {"title": self.titles[movie], "genres": self.genres[movie], "user_id": user, "item_id": movie}

    def pick(self, options: Mapping[str, Any], n: int, rng: np.random.Generator) -> Contexts:
        """Each option is one value, or a list of `n`."""
        for name in options:
            one_of("an option of reset", name, "user_id", "item_id", "title")
        if {"item_id", "title"} <= options.keys():
            raise ValueError("give reset an item_id or a title, not both")
        drawn = self(n, rng)
        user = _found(options, "user_id", self.users, self.users, drawn.user_id)
        movie = _found(options, "item_id", self.movies, self.movies, drawn.item_id)
        return self._of(user, _found(options, "title", self.titles[self.movies], self.movies, movie))

    def _of(self, user: np.ndarray, movie: np.ndarray) -> Contexts:
        return Contexts(self.world.user.take(user, 0), self.world.query.take(movie, 0), user, movie, self.titles[movie])


def _side(ids: np.ndarray, every: int, held_out: bool) -> np.ndarray:
    return ids[(ids % every == every - 1) == held_out]


def _found(options: Mapping[str, Any], name: str, keys: np.ndarray, ids: np.ndarray, otherwise: Any) -> np.ndarray:
    """The `ids` of the `keys` that the option `name` asks for, as many as `otherwise` has."""
    if name not in options:
        return otherwise
    asked = np.ravel(options[name]).tolist()
    if len(asked) not in (1, len(otherwise)):
        raise ValueError(f"the option {name} must be one value or {len(otherwise)}, not {len(asked)}")
    known = dict(zip(keys.tolist(), ids.tolist(), strict=True))
    if strangers := [one for one in asked if one not in known]:
        nearest = max(known, key=lambda key: SequenceMatcher(None, str(key), str(strangers[0])).ratio())
        raise ValueError(f"{name} {strangers[0]!r} is not among this env's, such as {nearest!r}")
    return np.resize([known[one] for one in asked], len(otherwise))
