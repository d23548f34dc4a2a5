"""From a column of raw attributes to vectors, in the same way for a table and for one request."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from offline_prompts.tables.cells import hashed
from offline_prompts.tables.columns import each_distinct
from offline_prompts.tables.paths import attribute, column_of
from offline_prompts.tables.readings import SAMPLE, Reading
from offline_prompts.text.cached_encoder import BATCH, CachedEncoder
from offline_prompts.text.projection import project
from offline_prompts.text.space import WIDTH, TextSpace

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LEVELS = 100  # That get a column each.
_MAX_CODES = 100_000
_FEW_LEVELS = 20  # Up to this many, their own columns tell learners enough.
_ROWS_PER_ID = 2  # On average. Whole numbers that recur less have nothing to teach as ids.
_MIN_LEVEL_ROWS = 3  # A rarer level teaches nothing.
_DIGITS_KEPT = 4
_LONG_NUMBER = 1e8
_TAIL = 0.005  # The outermost half percent of numbers are often typing errors, or codes for "unknown",
_MAX_DISCRETE = 50  # unless there are no more distinct values than this.


@dataclass
class Feature:
    """One column's `reading`, and the encoding of what is read.

    A number or date is standardised and held within the usual range, with a second entry that flags a gap if the logs
    had gaps. A category is one-hot over its commonest `levels`, which are hashed, and any other is all zeros. Many
    levels, or many whole numbers that recur, also get a last entry with the value's place among the hashed `codes`,
    counted from 1, or else 0. Text goes through `space`, or before version 3 of the format, through the encoder and
    `projection`. A request may leave out one that is `optional`.
    """

    name: str
    reading: Reading
    levels: list[str] = field(default_factory=list)
    mean: float = 0.0
    scale: float = 1.0
    low: float = 0.0
    high: float = 0.0
    gaps: bool = False
    projection: np.ndarray | None = None
    space: TextSpace | None = None
    codes: list[str] = field(default_factory=list)
    optional: bool = False

    @classmethod
    def fit(
        cls, column: pd.Series, kind: str, encode: CachedEncoder | None, role: str = "query", width: int = WIDTH
    ) -> Self:
        """The last three arguments are for text, as in `TextSpace.fit`."""
        name = str(column.name)
        reading = Reading.fit(column, kind)
        values = reading.column(column)
        if kind == "category":
            common = _hashes(_recurring(values))
            return cls(name, reading, levels=common[:MAX_LEVELS], codes=common if len(common) > _FEW_LEVELS else [])
        if kind == "text":
            distinct = sorted(values.dropna().unique()) or ["?"]
            sample = distinct[:: math.ceil(len(distinct) / SAMPLE)]
            return cls(name, reading, space=TextSpace.fit(sample, encode, role, width))
        known = values.dropna().to_numpy() if values.notna().any() else np.zeros(1)
        count = len(np.unique(known))
        may_be_ids = kind == "number" and MAX_LEVELS < count <= len(known) / _ROWS_PER_ID and not (known % 1).any()
        tail = _TAIL if count > _MAX_DISCRETE else 0
        low, high = np.quantile(known, [tail, 1 - tail]).tolist()
        low, high = _rounded_out(low, high, coarsely=not tail)
        known = known.clip(low, high)
        scaling: dict[str, Any] = {
            "mean": float(known.mean()),
            "scale": float(known.std()) or 1.0,
            "low": low,
            "high": high,
        }
        return cls(
            name, reading, gaps=bool(values.hasnans), codes=_hashes(_recurring(values) if may_be_ids else []), **scaling
        )

    @property
    def widths(self) -> list[int]:
        """Of its parts. Text has two embeddings and then a length, and all else has one part."""
        if self.space is not None:
            return self.space.widths
        if self.projection is not None:
            return [self.projection.shape[1]]
        return [(1 + self.gaps if self.reading.is_numeric else len(self.levels)) + bool(self.codes)]

    def column_in(self, table: pd.DataFrame) -> pd.Series:
        try:
            return column_of(table, self.name)
        except ValueError:
            if not self.optional:
                raise
            return pd.Series(None, table.index, object, self.name)

    def value_in(self, attributes: Mapping[str, Any]) -> Any:
        """One request's, as `reading` reads it."""
        cell = attribute(attributes, self.name, required=not self.optional)
        try:
            return self.reading.cell(cell)
        except ValueError as error:
            raise ValueError(f"attribute {self.name!r}: {error}") from None

    def table(self, column: pd.Series, encode: CachedEncoder) -> np.ndarray:
        """(rows, width)"""
        if self.reading.is_numeric:
            return self.encoded(self.reading.column(column).to_numpy(), encode)
        codes, texts = each_distinct(column, self.reading.cell)
        return self.encoded(texts, encode, keep=True)[codes]

    def encoded(self, values: Any, encode: CachedEncoder, keep: bool = False) -> np.ndarray:
        """(values, width), for values that have been read. Only with `keep` is anything written to disk."""
        is_numeric = self.reading.is_numeric
        vectors = self._numbers(np.asarray(values, float)) if is_numeric else self._texts(values, encode, keep)
        return self._coded(vectors, values)

    def _coded(self, vectors: np.ndarray, values: Any) -> np.ndarray:
        if not self.codes:
            return vectors
        place, distinct = pd.factorize(
            np.asarray(values, float if self.reading.is_numeric else object), use_na_sentinel=False
        )
        codes = np.array([self._code_of.get(one, 0) for one in _hashes(distinct.tolist())], np.float32)
        return np.column_stack([vectors, codes[place]])

    def _numbers(self, values: np.ndarray) -> np.ndarray:
        gap = np.isnan(values)
        # fmax takes a gap for the lower bound, which the factor then turns to zero.
        standard = (np.fmin(np.fmax(values, self.low), self.high) - self.mean) / self.scale * (1 - gap)
        return np.array([standard, gap] if self.gaps else [standard], np.float32).T

    def _texts(self, texts: list[Any], encode: CachedEncoder, keep: bool) -> np.ndarray:
        if self.reading.kind == "category":
            place = np.array([self._places.get(level, -1) for level in _hashes(texts)])
            return (place[:, None] == np.arange(len(self.levels))).astype(np.float32)
        vectors = np.zeros((len(texts), sum(self.widths)), np.float32)
        present = [at for at, text in enumerate(texts) if text]
        for start in range(0, len(present), BATCH):
            part = present[start : start + BATCH]
            batch = [texts[at] for at in part]
            if self.space is not None:
                vectors[part] = self.space(batch, encode, keep)
            elif self.projection is not None:
                vectors[part] = project(encode(batch, keep=keep), self.projection)
        return vectors

    @cached_property
    def _places(self) -> dict[str, int]:
        return {level: place for place, level in enumerate(self.levels)}

    @cached_property
    def _code_of(self) -> dict[str, int]:
        return {value: code for code, value in enumerate(self.codes, 1)}


def _hashes(values: list[Any]) -> list[str]:
    """Ids may be people's, so a policy does not hold them as they are."""
    return ["" if pd.isna(value) else hashed(str(value)) for value in values]


def _rounded_out(low: float, high: float, coarsely: bool) -> tuple[float, float]:
    """So that neither end is someone's own long number: to four digits of the range, or `coarsely` of the ends."""
    size = max(abs(low), abs(high)) if coarsely and max(abs(low), abs(high)) >= _LONG_NUMBER else high - low
    if size < 10**_DIGITS_KEPT:
        return low, high
    step = 10.0 ** (math.floor(math.log10(size)) + 1 - _DIGITS_KEPT)
    return math.floor(low / step) * step, math.ceil(high / step) * step


def _recurring(values: pd.Series) -> list[Any]:
    """The values with rows enough, commonest first."""
    counts = values.value_counts()
    counts = counts.set_axis(counts.index.to_numpy()).sort_index().sort_values(ascending=False, kind="stable")
    return counts[counts >= _MIN_LEVEL_ROWS].index[:_MAX_CODES].tolist()
