"""`OfflinePrompts/MovieDesc-v0`."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from offline_prompts.bandit import Bandit
from offline_prompts.checks import distinct_texts, one_of
from offline_prompts.env import PromptEnv, PromptVectorEnv
from offline_prompts.movies.contexts import MovieContexts
from offline_prompts.movies.faithful import FaithfulSimulator
from offline_prompts.movies.parts import MovieGenerator, MovieSimulator
from offline_prompts.movies.wide import with_sentence_dim
from offline_prompts.movies.world import BUNDLED, World
from offline_prompts.text.llm import LLM


def movie_bandit(
    *,
    world: str | Path | None = None,
    prompts: Sequence[str] | None = None,
    llm: LLM | str | None = None,
    movies: str = "stored",
    reward_std: float = 0.05,
    sentence_dim: int | None = None,
    split: str | None = None,
    faithful: bool = False,
) -> Bandit:
    """Choose the keyword that makes a frozen LLM describe a movie in the way this user likes best.

    The reward is 10 x (the simulator's score with the keyword - its score without), plus noise of `reward_std`.
    `world` is a folder made by `offline-prompts build`, by default the bundled one. `prompts` replaces its keywords,
    and `llm` (a model's name, or anything with `generate`) its LLM. `movies` is "stored", those whose sentences the
    world holds, or "all". Other sentences are generated and scored live, and the optimum is then unknown.
    `sentence_dim` is the width of the sentences' embeddings, by default the world's own, which is the paper's 20.
    `split` "train" leaves out every fifth user and every fourth movie, which "new_users" and "new_movies" then have.
    With `faithful`, a sentence that is not true to the movie's genres earns less than the one with no keyword.
    `reset` takes the options `user_id`, and `item_id` or `title`. An action may be any keyword, as text.
    """
    one_of("movies", movies, "stored", "all")
    folder = BUNDLED if world is None else Path(world)
    data = _bundled() if world is None else World.load(folder)
    if sentence_dim is not None:
        data = with_sentence_dim(data, folder, sentence_dim)
    texts = data.prompts if prompts is None else distinct_texts("prompts", prompts)
    n_movies = (movies == "stored" and len(data.table)) or len(data.titles)
    generator = MovieGenerator(data, list(texts), n_movies, llm)
    simulator = (FaithfulSimulator if faithful else MovieSimulator)(data, folder, generator)
    return Bandit(
        MovieContexts(data, n_movies, split),
        generator.candidates,
        generator,
        simulator,
        reward_std,
        values=simulator.values if generator.free else None,
        sentence_dim=data.embedding.shape[1],
    )


@lru_cache(1)
def _bundled() -> World:
    return World.load(BUNDLED)


class MovieDescEnv(PromptEnv):
    __doc__ = movie_bandit.__doc__

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        super().__init__(movie_bandit(**settings), render_mode)


class MovieDescVectorEnv(PromptVectorEnv):
    def __init__(
        self, num_envs: int = 1, render_mode: str | None = None, autoreset_mode: Any = "SameStep", **settings: Any
    ) -> None:
        super().__init__(movie_bandit(**settings), num_envs, render_mode, autoreset_mode)
