"""Files and DataFrames to one table, with nothing lost or reinterpreted."""

import gc
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias
from xml.etree.ElementTree import ParseError

import numpy as np
import pandas as pd
import pyarrow as pa

from offline_prompts.tables import served, served_rows
from offline_prompts.tables.cells import UNSURE
from offline_prompts.tables.columns import FILE_MARK, MIXED, NOTES, find_column
from offline_prompts.tables.files import columnar, delimited, frames, records, sheets
from offline_prompts.tables.files.events import Events
from offline_prompts.tables.files.sources import Part, opened, parts_of
from offline_prompts.tables.paths import NESTED

Source: TypeAlias = str | Path | pd.DataFrame
_DAMAGE = (OSError, EOFError, zlib.error, zipfile.BadZipFile, ParseError, pa.ArrowException, LookupError, TypeError)


def read_table(
    source: Source | Sequence[Source], lone: Sequence[str] = (), keep_blank: bool = False, repeated: str | None = None
) -> pd.DataFrame:
    """DataFrames, files, folders or patterns of files, or "-" for standard input, one under another.

    The index is the row's number below its header, from 1, after its file's name if there are several.
    CSV cells stay text: see `columns`. A CSV whose header is one of the names in `lone` has only that column, whatever
    separators its texts hold. `keep_blank` is for requests: it keeps rows of empty cells, and a DataFrame's dicts.
    The files that `serve` wrote become one table, in which `repeated` says how rewards are combined.
    """
    sources = [source] if isinstance(source, str | Path | pd.DataFrame) else list(source)
    if not sources or not all(isinstance(one, str | Path | pd.DataFrame) for one in sources):
        raise ValueError("give a table as a path or a DataFrame, or several of those")
    tables: dict[str, pd.DataFrame] = {}
    events = Events()
    for number, one in enumerate(sources, 1):
        for part in [one] if isinstance(one, pd.DataFrame) else parts_of(one):
            name = str(part) if isinstance(part, Part) else "the table" if len(sources) == 1 else f"table {number}"
            if name in tables:
                raise ValueError(f"{name} is given twice")
            table = (
                _read_part(part, lone, keep_blank, events) if isinstance(part, Part) else _of_frame(part, keep_blank)
            )
            tables[name] = _tidy(table, name, keep_blank)
    if events.policies or events.decisions:
        decisions = served_rows.as_table(events, repeated)
        tables = {name: served_rows.from_before(table, decisions) for name, table in tables.items() if len(table)}
        tables["the log folder"] = decisions
    if not any(map(len, tables.values())):
        raise ValueError(f"{next(iter(tables))} has no rows")
    return tables.popitem()[1] if len(tables) == 1 else _together(tables)


def like(source: Source, table: pd.DataFrame) -> pd.DataFrame:
    """A `table` that was read from `source` with `keep_blank`, under a DataFrame's own index or else a plain one."""
    table = table.drop(columns=_named_levels(source)) if isinstance(source, pd.DataFrame) else table
    table = table.set_axis(source.index) if isinstance(source, pd.DataFrame) else table.reset_index(drop=True)
    table.attrs = {}
    return table


def _read_part(part: Part, lone: Sequence[str], keep_blank: bool, events: Events) -> pd.DataFrame:
    try:
        with opened(part) as (file, kind), _no_garbage_collection():
            if part.inside and kind in ("csv", "parquet"):
                raise ValueError(f"#{part.inside} names a part of a workbook or of JSON, and this is neither")
            if kind == "parquet":
                table = columnar.read_parquet(file)
            elif kind == "xlsx":
                table = sheets.read_sheet(file, part.inside)
            else:
                text = io.TextIOWrapper(file, "utf-8-sig", newline="")
                is_json = kind == "json"
                table = (
                    records.read_json(text, part.inside, keep_blank, events)
                    if is_json
                    else delimited.read_delimited(text, lone, keep_blank)
                )
                text.detach()
    except MemoryError:
        raise ValueError(f"cannot read {part}: it does not fit in memory") from None
    except (ValueError, *_DAMAGE) as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise ValueError(f"cannot read {part}: {cause}") from error
    for name, value in part.partition.items():
        if name not in table and len(table):
            table[name] = frames.texts(pa.repeat(pa.scalar(value or None, pa.string()), len(table))).array
    return table


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Parsing makes millions of lists and dicts, in no cycles. Searching them for some would double its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _of_frame(frame: pd.DataFrame, keep_dicts: bool) -> pd.DataFrame:
    table = frame.reset_index(_named_levels(frame)) if _named_levels(frame) else frame
    table = table.set_axis(range(len(table)))
    table.attrs = dict(frame.attrs)
    if not keep_dicts and table.columns.is_unique:
        holding = [name for name in table if table[name].dtype == object and dict in set(map(type, table[name]))]
        if holding:
            inner = frames.flattened(
                {str(name): table[name].dropna().reindex(table.index).tolist() for name in holding}, len(table)
            )
            table = pd.concat([table.drop(columns=holding), frames.stacked([inner])], axis=1)
            table.attrs = {NESTED: list(map(str, holding))}
    return frames.numbered(table)


def _named_levels(frame: pd.DataFrame) -> list[str]:
    """Of its index: they are columns too."""
    return [name for name in frame.index.names if isinstance(name, str) and name not in frame.columns]


def _tidy(table: pd.DataFrame, name: str, keep_blank: bool) -> pd.DataFrame:
    table.columns = pd.Index([str(column).strip() for column in table.columns])
    if table.columns.has_duplicates:
        raise ValueError(f"{name} has two columns named {table.columns[table.columns.duplicated()][0]!r}")
    blank = np.ones(len(table), bool)
    for column in table:
        if blank.any():
            blank &= table[column].isna().to_numpy()
    return table[~blank] if blank.any() and not keep_blank else table


def _together(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Columns match whatever their letter case. It empties `tables`, to free memory."""
    names = list(tables)
    sizes = [len(table) for table in tables.values()]
    rows = np.concatenate([table.index for table in tables.values()])
    marks = {table.attrs.get(FILE_MARK) for table in tables.values()} - {None}
    notes = [f"{name}: {note}" for name, table in tables.items() for note in table.attrs.get(NOTES, ())]
    about = next(filter(None, (table.attrs.get(served.SERVED) for table in tables.values())), None)
    known: dict[str, None] = {}
    for table in tables.values():
        others = [name for name in known if name not in table]
        table.columns = pd.Index(
            [name if name in known else find_column(others, name, required=False) or name for name in table]
        )
        known |= dict.fromkeys(table)
    whole = frames.stacked([table for name in names if len(table := tables.pop(name))])
    codes = [np.repeat(np.arange(len(names), dtype=np.int32), sizes), rows.astype(np.int32)]
    whole.index = pd.MultiIndex([names, pd.RangeIndex(rows.max() + 1)], codes, verify_integrity=False)
    if about:
        whole.attrs[served.SERVED] = about
    if notes:
        whole.attrs[NOTES] = notes
    if marks:
        sure = marks - {UNSURE} or marks
        whole.attrs[FILE_MARK] = sure.pop() if len(sure) == 1 else MIXED
    return whole
