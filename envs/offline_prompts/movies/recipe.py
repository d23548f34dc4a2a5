"""The settings from which a movie world is built."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offline_prompts.checks import one_of
from offline_prompts.text.cached_encoder import CachedEncoder
from offline_prompts.text.llm import LLM, SENTENCE_END
from offline_prompts.text.sentence_encoder import fast_precision

_PAPER_TASK = (
    "Broadly describe in a sentence the genres of the movie without including the name or any specifics of the movie.\n"
    "Title: {title}"
)
_SMALL_TASK = "Broadly describe in one short sentence the genres of the movie, without its name.\n"
_SMALL_TASK += "Title: {title}\nGenres: {genres}"


@dataclass(frozen=True)
class Recipe:
    """The defaults make the bundled world. Templates may use {title}, {genres} and {prompt}."""

    ratings: str = "ml-latest-small-2016"
    positive_from: float = 4.0
    negative_to: float = 3.0
    half_stars_dislike: bool = False
    min_each: int = 5
    balance: bool = False
    max_movies: int | None = None
    stored_movies: int = 64

    llm: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    dtype: str | None = None  # None is whichever of bfloat16 and float32 the device is faster in.
    chat_template: bool = True
    max_new_tokens: int = 24
    answer_start: str = "This movie is a"
    stop: str | None = SENTENCE_END
    plain_instruction: str = _SMALL_TASK
    prompted_instruction: str = _SMALL_TASK + "\nKeyword: {prompt}"

    collaborative: str = "factorised"
    simulator_encoder: str = "distilbert/distilbert-base-uncased"
    fine_tune: bool = False
    epochs: int = 60
    fine_tune_epochs: int = 3

    feature_encoder: str | None = "sentence-transformers/all-MiniLM-L6-v2"  # None is the LLM's hidden states.
    query_template: str = "{title}: {genres}"
    prompt_template: str = "{prompt}"
    dim: int = 20
    seed: int = 0

    def __post_init__(self) -> None:
        one_of("collaborative", self.collaborative, "factorised", "neural")
        if (self.feature_encoder or self.llm) == self.simulator_encoder:
            raise ValueError("feature_encoder must differ from simulator_encoder, or learners see into the simulator")
        if min(self.min_each, self.epochs, self.dim - 1, self.max_movies or 1) < 1 or self.stored_movies < 0:
            raise ValueError("min_each, epochs and max_movies must be at least 1, dim 2, and stored_movies 0")
        for name in ("plain_instruction", "prompted_instruction", "query_template", "prompt_template"):
            try:
                getattr(self, name).format(title="", genres="", prompt="")
            except (KeyError, IndexError) as error:
                raise ValueError(f"{name} may use {{title}}, {{genres}} and {{prompt}}, not {error}") from None
        if "{prompt}" not in self.prompted_instruction:
            raise ValueError("prompted_instruction must contain {prompt}")

    def instruction(self, title: str, genres: str, prompt: str | None) -> str:
        template = self.plain_instruction if prompt is None else self.prompted_instruction
        return template.format(title=title, genres=genres, prompt=prompt)

    def make_llm(self, name: str | None = None) -> LLM:
        from offline_prompts.text.local import LocalLLM

        shared = ("chat_template", "max_new_tokens", "answer_start", "stop")
        settings: dict[str, Any] = {key: getattr(self, key) for key in shared}
        return LocalLLM(name or self.llm, dtype=self.dtype or fast_precision(), **settings)

    def make_feature_encoder(self, projection: np.ndarray | None = None) -> CachedEncoder:
        return CachedEncoder(*self.feature_model, projection, is_llm=self.feature_encoder is None)

    @property
    def feature_model(self) -> tuple[str, str]:
        """The name and dtype of the encoder behind learners' features."""
        return (self.feature_encoder, "float32") if self.feature_encoder else (self.llm, self.dtype or fast_precision())


RECIPES = {
    "small": Recipe(),
    "paper": Recipe(
        ratings="ml-10m",
        positive_from=5.0,
        half_stars_dislike=True,
        min_each=10,
        balance=True,
        stored_movies=0,
        llm="mistralai/Mistral-7B-Instruct-v0.2",
        chat_template=False,
        max_new_tokens=30,
        answer_start="",
        stop=None,
        plain_instruction=_PAPER_TASK + "\nMovie description: ",
        prompted_instruction=_PAPER_TASK + "\nKeyword: {prompt}\nMovie description: ",
        collaborative="neural",
        fine_tune=True,
        feature_encoder=None,
        query_template=_PAPER_TASK,
        prompt_template="Associate the word - {prompt} - in the context of movie genres",
    ),
}


def default_keywords() -> list[str]:
    return (Path(__file__).parent / "keywords.txt").read_text("utf-8").splitlines()
