"""The encoder as `learn` runs it, against sentence-transformers with the same model and its default settings."""

import os
import tempfile
from functools import partial
from unittest import mock

import numpy as np

from offline_prompts.movies.world import BUNDLED, World
from offline_prompts.tables.features import DEFAULT_ENCODER
from offline_prompts.text.cached_encoder import CachedEncoder
from offline_prompts.text.sentence_encoder import fast_precision
from offline_prompts_baselines.timing.speed import Rows, seconds


def against_sentence_transformers(quick: bool) -> Rows:
    from sentence_transformers import SentenceTransformer  # Slow to import.

    sentences = World.load(BUNDLED).sentences
    rng = np.random.default_rng(0)
    theirs = SentenceTransformer(DEFAULT_ENCODER)
    for name, count, most in (("short", 2000, 1), ("long", 400, 12)):
        texts = [" ".join(rng.choice(sentences, 1 + rng.integers(most))) for _ in range(8 if quick else count)]
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, OFFLINE_PROMPTS_CACHE=cache):
            ours = CachedEncoder(DEFAULT_ENCODER, declared=True)
            ours(["Loads the model."])
            plain = seconds(partial(theirs.encode, texts))
            first = seconds(partial(ours, texts, keep=True))
            again = seconds(partial(CachedEncoder(DEFAULT_ENCODER, declared=True), texts, keep=True))
        yield (
            f"{len(texts)} {name} texts, in {fast_precision()}",
            f"{len(texts) / first:.0f} a second: {plain / first:.1f}x their speed, and {plain / again:.0f}x in a rerun",
        )
