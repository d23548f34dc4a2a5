"""A world's sentence embeddings at another width than it was built with."""

import dataclasses
from pathlib import Path

import numpy as np

from offline_prompts.checks import whole_number
from offline_prompts.movies.world import World
from offline_prompts.storage import load_arrays, save_arrays
from offline_prompts.text.cache import cache_folder, digest
from offline_prompts.text.projection import principal_components

WIDE_FILE = "embeddings.safetensors"
_FORMAT = "wide embeddings"
_SAMPLE = 10_000  # Sentences that the components are found in.
_STEPS = 127  # Each number is stored in a byte, which moves it by about 1% of its column's standard deviation.


def with_sentence_dim(world: World, folder: Path, dim: int) -> World:
    """The `world` in `folder`, with `dim` principal components of each sentence. The simulator is as it was.

    They come from the folder's own file if that has enough. Else the sentences are encoded, once, into the cache.
    """
    whole_number("sentence_dim", dim)
    if dim == world.embedding.shape[1]:
        return world
    if dim > (most := len(world.sentence_projection) - 1):
        raise ValueError(f"sentence_dim is {dim}, and this world's encoder has only {most} dimensions")
    arrays = load_arrays(folder / WIDE_FILE, _FORMAT)[0] if (folder / WIDE_FILE).exists() else None
    if arrays is None or len(arrays["step"]) < dim:
        cached = cache_folder() / f"embeddings-{digest([world.recipe.feature_model, list(world.sentences)])}-{dim}"
        if not cached.exists():
            save_components(world, dim, cached)
        arrays = load_arrays(cached, _FORMAT)[0]
    embedding = arrays["steps"][:, :dim] * arrays["step"][:dim]
    scale = np.sqrt(embedding.var(0).mean()) or 1
    projection = arrays["projection"][:, :dim]
    return dataclasses.replace(world, embedding=embedding / scale, sentence_projection=projection / scale)


def save_components(world: World, dim: int, path: Path) -> None:
    """Encodes every sentence of the world, and writes the first `dim` components."""
    sample = np.random.default_rng(world.recipe.seed).permutation(world.sentences)[:_SAMPLE]
    projection = principal_components(world.recipe.make_feature_encoder()(sample), dim)
    embedding = world.recipe.make_feature_encoder(projection)(world.sentences)
    step = np.abs(embedding).max(0) / _STEPS
    steps = np.divide(embedding, step, out=np.zeros_like(embedding), where=step > 0).round().astype(np.int8)
    save_arrays(path, _FORMAT, {"steps": steps, "step": step, "projection": projection}, {})
