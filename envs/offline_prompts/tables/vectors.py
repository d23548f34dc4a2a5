"""The features of a table's contexts and prompts, all columns together."""

import numpy as np
import pandas as pd

from offline_prompts.tables.features import Feature
from offline_prompts.text.cached_encoder import CachedEncoder
from offline_prompts.text.space import WIDTH

MAX_FEATURES = 2000
_FEW_PROMPTS = 16  # So few need no embedding: each has rows enough of its own.
_PROMPT_WIDTH = 48
_TEXT_FEATURES = 400  # That the user's and the query's text columns share,
_MIN_TEXT_WIDTH = 20  # though each gets this many.
_LONGEST_ID = 100
_ID = r"\s*[\W_]*(?:[^\W\d_]*[\W_]*\d[\d\W_]*|[\da-fA-F-]+)\s*"  # Like v12, or hexadecimal: it says nothing.


def fit_features(
    table: pd.DataFrame, user: dict[str, str], query: dict[str, str], encode: CachedEncoder
) -> tuple[list[Feature], list[Feature]]:
    """The user's and the query's, from each column's name and kind."""
    texts = [*user.values(), *query.values()].count("text")
    width = int(np.clip(_TEXT_FEATURES // max(1, texts), _MIN_TEXT_WIDTH, WIDTH))
    of_user, of_query = (
        [Feature.fit(table[name], kind, encode, width=width) for name, kind in group.items()] for group in (user, query)
    )
    if (size := sum(sum(feature.widths) for feature in of_user + of_query)) > MAX_FEATURES:
        raise ValueError(f"the columns make {size} features, over the limit of {MAX_FEATURES}: name fewer")
    return of_user, of_query


def vectors(features: list[Feature], table: pd.DataFrame, encode: CachedEncoder) -> np.ndarray:
    """(rows, the features' widths together)"""
    parts = [feature.table(feature.column_in(table), encode) for feature in features]
    return np.concatenate([np.empty((len(table), 0), np.float32), *parts], axis=1)


def embedding_spans(features: list[Feature]) -> list[tuple[int, int]]:
    """Where the texts' embeddings start and stop among those columns."""
    spans = []
    start = 0
    for feature in features:
        for width in feature.widths:
            if feature.reading.kind == "text" and width > 1:
                spans.append((start, start + width))
            start += width
    return spans


def embed_prompts(prompts: list[str], encode: CachedEncoder) -> np.ndarray:
    """(prompts, width), with no columns for a few prompts or for ids. Names of one word are read without a model."""
    column = pd.Series(prompts, name="prompt")
    starts = column.str.slice(0, _LONGEST_ID)
    if len(prompts) <= _FEW_PROMPTS or starts.str.fullmatch(_ID).mean() > 0.5:
        return np.zeros((len(prompts), 0), np.float32)
    are_names = starts.str.fullmatch(r"\s*\S*\d\S*\s*").mean() > 0.5
    return Feature.fit(column, "text", None if are_names else encode, "document", _PROMPT_WIDTH).table(column, encode)
