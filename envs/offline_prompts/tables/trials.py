"""Rows that count impressions and clicks, in place of a row for each request."""

import math
import re

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from offline_prompts.tables.cells import text_of
from offline_prompts.tables.columns import as_numbers, as_text, refuse, texts_by
from offline_prompts.tables.feedback import settle_missing

_MAX_PIECES = 100_000  # Up to this many trials in all, each becomes a row.
_MAX_TRIALS = 10**9 - 1  # In one row: the most that NumPy draws a hypergeometric number from.
_DRAWS_PER_PROMPT = 2
_MIN_DRAWS = 20
_THOUSANDS = re.compile(r"(?<=\d)[.,](?=\d{3}(?:[.,]|\s*$))")


def as_rates(table: pd.DataFrame, names: dict[str, str], missing_feedback: str | None = None) -> pd.DataFrame:
    """The rows that had trials, with the reward as a rate, and cut into pieces from which its noise can be told.

    A row with a sentence of its own stays whole: however many read it, it is one draw of what its prompt writes.
    """
    trials = _counts(table[names["trials"]], required=True)
    refuse(table[names["trials"]], (trials % 1 != 0) | ~trials.between(0, _MAX_TRIALS), "{} is not a count under 1e9")
    count = _counts(table[names["reward"]])
    count, _ = settle_missing(count.mask(count.isna() & (trials == 0), 0), missing_feedback)
    trials = trials.where(count.notna(), 0)
    count = count.fillna(0)
    problem = f"{{}} is not a count from 0 to the row's {names['trials']!r}"
    refuse(table[names["reward"]], (count % 1 != 0) | ~count.between(0, trials), problem)
    if not trials.any():
        raise ValueError(f"column {names['trials']!r}: no row has any trials")
    table, trials, count = (part[(trials > 0).to_numpy()] for part in (table, trials, count))

    if "sentence" in names:
        least = max(_MIN_DRAWS, _DRAWS_PER_PROMPT * as_text(table[names["prompt"]]).nunique())
        if as_text(table[names["sentence"]]).nunique() >= max(least, len(table) / _DRAWS_PER_PROMPT):
            return table.assign(**{names["trials"]: trials, names["reward"]: count / trials})
    row, sizes, counts = _pieces(trials.to_numpy(np.int64), count.to_numpy(np.int64))
    return table.iloc[row].assign(**{names["trials"]: sizes, names["reward"]: counts / sizes})


def _counts(column: pd.Series, required: bool = False) -> pd.Series:
    """A count has no decimals, so the mark in 1,200 or 1.200 is for thousands."""
    if not is_numeric_dtype(column):
        column = texts_by(lambda cell: _THOUSANDS.sub("", text) if (text := text_of(cell)) else None, column)
    return as_numbers(column, required)


def _pieces(trials: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each piece's row, trials and successes, as if the requests had come in a random order."""
    rng = np.random.default_rng(0)
    size = math.ceil(trials.sum() / _MAX_PIECES)
    row = np.arange(len(trials))
    while (large := trials > size).any():
        half = trials[large] // 2
        successes = rng.hypergeometric(count[large], (trials - count)[large], half)
        trials = trials.copy()
        count = count.copy()
        trials[large] -= half
        count[large] -= successes
        row = np.r_[row, row[large]]
        trials = np.r_[trials, half]
        count = np.r_[count, successes]
    order = rng.permutation(len(row))
    return row[order], trials[order], count[order]
