"""A built movie world, and its form on disk."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offline_prompts.movies.recipe import Recipe
from offline_prompts.storage import load_arrays, replacing, save_arrays

BUNDLED = Path(__file__).parent / "bundled"
WORLD_FILE = "world.safetensors"
SENTENCE_FILE = "sentences.parquet"
ENCODER_FOLDER = "simulator-encoder"


@dataclass(frozen=True, eq=False)
class World:
    """Users, movies, prompts, the simulator's weights, and the sentences of the first `len(table)` movies.

    The simulator's score is sigmoid(user_bias + movie_bias + taste . content), where a sentence's content is its
    encoding under `content_projection`. Learners get only `user`, `query`, `prompt_embedding` and `embedding`.
    """

    recipe: Recipe
    user_ids: list[str]
    movie_ids: list[str]
    titles: list[str]
    genres: list[str]
    prompts: list[str]
    auc: dict[str, float]

    user: np.ndarray  # (users, dim)
    query: np.ndarray  # (movies, dim)
    prompt_embedding: np.ndarray  # (prompts, dim)
    prompt_projection: np.ndarray
    sentence_projection: np.ndarray

    taste: np.ndarray  # (users, dim)
    user_bias: np.ndarray
    movie_bias: np.ndarray
    content_projection: np.ndarray

    sentences: np.ndarray  # (sentences,) distinct texts
    embedding: np.ndarray  # (sentences, dim)
    content: np.ndarray  # (sentences, dim)
    plain: np.ndarray  # (movies,): each movie's sentence with no prompt, as an index into those three
    table: np.ndarray  # (stored movies, prompts): likewise

    def save(self, folder: Path) -> None:
        fields = {**vars(self), "recipe": dataclasses.asdict(self.recipe)}
        with replacing(folder / SENTENCE_FILE) as new:
            pq.write_table(
                pa.table({"sentence": fields.pop("sentences")}), new, compression="zstd", compression_level=15
            )
        arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        # Written last: a folder with this file holds a whole world.
        save_arrays(folder / WORLD_FILE, "world", arrays, {name: fields[name] for name in fields if name not in arrays})

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, details = load_arrays(folder / WORLD_FILE, "world")
        sentences = pq.ParquetFile(folder / SENTENCE_FILE).read()["sentence"].to_pylist()
        recipe = _recipe(details["recipe"])
        return cls(**{**details, **arrays, "recipe": recipe, "sentences": np.array(sentences, object)})


def _recipe(stored: dict[str, Any]) -> Recipe:
    """In version 1, bfloat16 stood for the default. It stays where the stored features were computed in it."""
    is_version_1 = "chat_template" not in stored
    if is_version_1 and stored["dtype"] == "bfloat16" and stored["feature_encoder"] is not None:
        stored = stored | {"dtype": None}
    return Recipe(**stored)
