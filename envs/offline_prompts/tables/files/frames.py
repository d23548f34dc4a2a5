"""Building DataFrames piece by piece, so that each value keeps its type and every digit."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_integer_dtype, is_numeric_dtype, union_categoricals

from offline_prompts.tables.cells import EXACT_WHOLE, valid_unicode
from offline_prompts.tables.columns import TEXT
from offline_prompts.tables.files.sources import check_size
from offline_prompts.tables.paths import NESTED, as_mapping

_ROWS_AT_ONCE = 2**15
_LARGE_COLUMN = 2**22  # Bytes. From here on, a column of repeated texts is kept as categories.
_MIN_REPEATS = 16  # On average. pandas keeps a Python string for each category.
_MAX_FIELDS = 200  # An object with more is keyed by its data, and stays whole.
_MAX_DEPTH = 8


def from_records(records: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """A row for each, with the fields of nested objects as `outer.inner`."""
    remaining = iter(records)
    frames = []
    while batch := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        names = dict.fromkeys(itertools.chain.from_iterable(batch))
        check_size(columns=len(names))
        frames.append(flattened({name: [record.get(name) for record in batch] for name in names}, len(batch)))
    return numbered(stacked(frames))


def flattened(columns: Mapping[str, list[Any]], rows: int) -> pd.DataFrame:
    """From each column's Python values. `attrs` lists those that held objects."""
    leaves: dict[str, Any] = {}
    for outer, values in columns.items():
        for name, leaf in _leaves(outer, values):
            if name in leaves:
                raise ValueError(f"it has two columns named {name!r}")
            leaves[name] = _typed(leaf)
        check_size(columns=len(leaves))
    frame = pd.DataFrame(leaves, index=range(rows), copy=False)
    nested = [name for name, values in columns.items() if dict in set(map(type, values))]
    frame.attrs = {NESTED: nested} if nested else {}
    return frame


def texts(values: Any) -> pd.Series:
    """From an Arrow array of strings, as categories if they repeat. `stacked` undoes that for a small table."""
    encoded = values.dictionary_encode()
    if len(encoded.dictionary) > len(values) / _MIN_REPEATS:
        return pd.Series(pd.array(values.cast(pa.large_string()), TEXT))
    levels = pd.Index(pd.array(encoded.dictionary.cast(pa.large_string()), TEXT))
    return pd.Series(pd.Categorical.from_codes(encoded.indices.fill_null(-1).to_numpy(), levels))


def stacked(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """One under another, with gaps where one lacks a column. It empties the list as it goes, to free memory."""
    sizes = [len(frame) for frame in frames]
    nested = sorted({name for frame in frames for name in frame.attrs.get(NESTED, ())})
    pieces: dict[str, list[pd.Series | None]] = {}
    for place in range(len(frames)):
        for name, piece in frames.pop(0).items():
            pieces.setdefault(str(name), [None] * len(sizes))[place] = piece
    check_size(rows=sum(sizes), columns=len(pieces))
    columns = {name: _joined(pieces.pop(name), sizes) for name in list(pieces)}
    outer = {name.rpartition(".")[0] for name in columns}
    kept = {name: column for name, column in columns.items() if name not in outer or column.notna().any()}
    frame = pd.DataFrame(kept, index=range(sum(sizes)), copy=False)
    frame.attrs = {NESTED: nested} if nested else {}
    return frame


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return frame


def _leaves(name: str, values: list[Any], depth: int = 0) -> Iterator[tuple[str, list[Any]]]:
    if depth < _MAX_DEPTH and set(map(type, values)) & {dict, list}:
        objects = [as_mapping(value) for value in values]
        fields = dict.fromkeys(itertools.chain.from_iterable(filter(None, objects)))
        if 0 < len(fields) <= _MAX_FIELDS:
            for field in fields:
                yield from _leaves(f"{name}.{field}", [one.get(field) if one else None for one in objects], depth + 1)
            values = [
                None if one is not None or value == [] else value for one, value in zip(objects, values, strict=True)
            ]
            if values.count(None) == len(values):
                return
    yield name, values


def _typed(values: list[Any]) -> pd.Series:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {str}:
        try:
            return texts(pa.array(values, pa.large_string()))
        except UnicodeEncodeError:
            return texts(pa.array([text and valid_unicode(text) for text in values], pa.large_string()))
    if kinds == {bool} and None not in values:
        return pd.Series(values, dtype=bool)
    if kinds and kinds <= {int, float}:
        largest = max(map(abs, filter(None, values)), default=0) if int in kinds else 0
        if kinds == {int} and largest < 2**63:
            return pd.Series(values, dtype="Int64" if None in values else np.int64)
        if largest < EXACT_WHOLE:
            return pd.Series(values, dtype=float)
    return pd.Series(values, dtype=object)


def _joined(pieces: Sequence[pd.Series | None], sizes: list[int]) -> pd.Series:
    present = [piece for piece in pieces if piece is not None and piece.notna().any()]
    dtype = _common_type(present, lacking=len(present) < len(pieces))
    filled = [
        pd.Series(None, range(size), dtype) if piece is None or piece.isna().all() else piece
        for piece, size in zip(pieces, sizes, strict=True)
    ]
    repeating = [piece for piece in present if piece.dtype == "category"]
    if dtype == TEXT and len(repeating) > len(present) / 2 and sum(map(_bytes_as_text, repeating)) > _LARGE_COLUMN:
        categories = [piece if piece.dtype == "category" else piece.astype("category") for piece in filled]
        return pd.Series(union_categoricals(categories))
    return pd.concat([piece.astype(dtype) for piece in filled], ignore_index=True)


def _common_type(pieces: list[pd.Series], lacking: bool) -> Any:
    """One that loses nothing, and that has gaps if some pieces are `lacking`."""
    kinds = {piece.cat.categories.dtype if piece.dtype == "category" else piece.dtype for piece in pieces}
    if len(kinds) == 1 and (not lacking or next(iter(kinds)).kind in "OfM"):
        return kinds.pop()
    if not kinds or not all(is_numeric_dtype(kind) and kind.kind in "if" for kind in kinds):
        return object
    whole = [piece for piece in pieces if is_integer_dtype(piece)]
    if len(whole) == len(pieces):
        return "Int64"
    return float if all(piece.abs().max() < EXACT_WHOLE for piece in whole) else object


def _bytes_as_text(categories: pd.Series) -> int:
    lengths = np.append(categories.cat.categories.str.len(), 0) + 8  # Each also has an offset.
    return int(lengths[categories.cat.codes].sum())
