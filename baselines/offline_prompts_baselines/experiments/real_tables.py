"""Logs drawn from a table of real rewards, in which each query has rows for several prompts."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from offline_prompts.tables import read_table
from offline_prompts.tables.columns import as_numbers, as_text, find_column
from offline_prompts_baselines.experiments.scenarios import Scenario, scenario

_ROWS = 3000
_QUERY_DIM = 20


class Cells(NamedTuple):
    """Arrays are (queries, prompts), but for `reward`, which has each cell's `size` rows from its `start` on."""

    features: pd.DataFrame
    mean: np.ndarray
    start: np.ndarray
    size: np.ndarray
    reward: np.ndarray
    is_rate: bool  # Whether each reward is the chance of a click.

    def drawn(self, query: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A reward from each of those cells."""
        drawn = self.reward[self.start[query, action] + rng.integers(self.size[query, action])]
        return (rng.random(len(query)) < drawn).astype(int) if self.is_rate else drawn


def from_table(path: str, rng: np.random.Generator) -> Scenario:
    """Queries come with replacement, and each gets any prompt that the table has for it. The truth is over them all."""
    cells = cells_of(path)
    allowed = cells.size > 0
    running = allowed / allowed.sum(1, keepdims=True)
    query = rng.integers(len(allowed), size=_ROWS)

    def reward(rows: np.ndarray, action: np.ndarray) -> np.ndarray:
        return cells.drawn(query, action, rng)

    logged = scenario(rng, {}, running[query], cells.mean[query], reward)
    names = logged.truth.columns
    requests = cells.features if allowed.all() else cells.features.assign(allowed=[list(names[row]) for row in allowed])
    logs = pd.concat([requests.iloc[query].reset_index(drop=True), logged.logs], axis=1)
    return replace(logged, logs=logs, requests=requests, truth=pd.DataFrame(cells.mean, columns=names), running=running)


@lru_cache(8)
def cells_of(path: str) -> Cells:
    """From the columns `query`, `prompt`, and `reward` or else `clicks` and `impressions`."""
    from sklearn.decomposition import TruncatedSVD  # Slow to import.
    from sklearn.feature_extraction.text import TfidfVectorizer

    table = read_table(path)

    def column(name: str) -> pd.Series:
        return table[find_column(table, name)]

    is_rate = find_column(table, "reward", required=False) is None
    reward = as_numbers(column("clicks" if is_rate else "reward"), required=True)
    reward = (reward / as_numbers(column("impressions"), required=True) if is_rate else reward).to_numpy()
    query, texts = pd.factorize(as_text(column("query")).fillna(""))
    prompt, prompts = pd.factorize(as_text(column("prompt")))
    cell = query * len(prompts) + prompt
    shape = len(texts), len(prompts)
    count = np.bincount(cell, minlength=np.prod(shape))
    mean = np.bincount(cell, reward, len(count)) / count.clip(1)

    words = TfidfVectorizer().fit_transform(texts)
    vectors = TruncatedSVD(min(_QUERY_DIM, *words.shape), random_state=0).fit_transform(words)
    features = pd.DataFrame(vectors).add_prefix("query_")
    start = count.cumsum() - count
    return Cells(
        features, mean.reshape(shape), start.reshape(shape), count.reshape(shape), reward[cell.argsort()], is_rate
    )
