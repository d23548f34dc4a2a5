"""CSV and its relatives. Cells stay text. A line that is not a row like the others is an error that names it."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from offline_prompts.tables import cells
from offline_prompts.tables.columns import FILE_MARK, find_column, shown_marks
from offline_prompts.tables.files.frames import numbered, stacked, texts
from offline_prompts.tables.files.header import REPEATED_HEADER, SAMPLE_ROWS, column_names, find_header
from offline_prompts.tables.files.sources import check_size

# A spreadsheet would run such a cell as a formula, so it is written, and read, with an apostrophe before it.
FORMULA = r"'*[=+\-@\t\r]"
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # No text holds it.
_SAMPLE_LINES = 1000
_BYTES_AT_ONCE = 2**22
_ROWS_FOR_EVIDENCE = 2000
_MANY_SWALLOWED = 10  # Lines of a text that all have a row's number of separators. So many are no coincidence.
_LINE_END = re.compile(r"\r\n|\r|\n")
_STRAY_QUOTE = 'a cell starts with a quote (") that does not end with it. Put quotes around it, and double those inside'


@dataclass(frozen=True)
class _Dialect:
    separator: str
    top: int  # The header's place among the rows.
    header: list[str]

    @property
    def padded(self) -> bool:
        """As in "a, b, c", where the spaces belong to no cell."""
        return any(name != name.strip() for name in self.header)


def read_delimited(file: IO[str], lone: Sequence[str], keep_blank: bool) -> pd.DataFrame:
    """See `read_table` for `lone` and `keep_blank`."""
    csv.field_size_limit(max(csv.field_size_limit(), cells.MAX_CELL))
    sample = list(itertools.islice(file, _SAMPLE_LINES))
    if not any(line.strip() for line in sample):
        return pd.DataFrame()
    dialect = _dialect(sample, lone)
    check_size(columns=len(dialect.header))
    names = column_names(dialect.header)
    frames = []
    kept = []
    empty_at_end = 0
    for batch in _batches(sample, file, dialect):
        is_row = batch.rows_to_keep(keep_blank)
        frames.append(pd.DataFrame(dict(zip(names, batch.columns(is_row), strict=True)), copy=False))
        kept.append(is_row)
        written = np.flatnonzero(batch.lengths)
        empty_at_end = len(is_row) - 1 - written[-1] if len(written) else empty_at_end + len(is_row)
    table = numbered(stacked(frames))
    if not all(is_row.all() for is_row in kept):
        table.index = np.flatnonzero(np.concatenate(kept)) + 1
    if keep_blank and len(names) == 1:  # An empty line is then a request with a gap, but not at the file's end.
        table = table.iloc[: len(table) - empty_at_end]
    if table.empty:
        return table
    unnamed = [name for name, written in zip(names, dialect.header, strict=True) if not written.strip()]
    table = _without_json_quotes(table.drop(columns=[name for name in unnamed if table[name].isna().all()]))
    if mark := _decimal_mark(table, dialect.separator):
        table.attrs[FILE_MARK] = mark
    return table


def _dialect(sample: list[str], lone: Sequence[str]) -> _Dialect:
    """The separator under which a header of words has rows of its own length below it."""

    def rows_under(separator: str) -> list[list[str]]:
        rows: list[list[str]] = []
        try:
            rows.extend(itertools.islice(csv.reader(sample, delimiter=separator), SAMPLE_ROWS))
        except csv.Error:
            rows.append([])  # The full reading names the line.
        return rows

    whole = rows_under(_NO_SEPARATOR)
    first = next((place for place, row in enumerate(whole) if "".join(row).strip()), None)
    if first is None:
        raise ValueError("no header row found")
    for place, row in enumerate(whole[: first + 3]):
        if len(row) == 1 and lone and find_column([row[0].strip()], *lone, required=False):
            return _Dialect(_NO_SEPARATOR, place, row)
    ranked = []
    for separator in _SEPARATORS:
        rows = rows_under(separator)
        top = find_header(rows)
        if top is None or len(rows[top]) == 1:
            top = first
        header = rows[top] if top < len(rows) else []
        even = np.mean([len(row) == len(header) for row in rows[top + 1 :] if "".join(row).strip()] or [True])
        if len(header) > 1 and (top == first or even > 0.5):
            wordy = not any(name.strip().isdigit() for name in header)
            ranked.append(((even > 0.5, wordy, even, -top, len(header)), _Dialect(separator, top, header)))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else _Dialect(_NO_SEPARATOR, first, whole[first])


def _batches(sample: list[str], file: IO[str], dialect: _Dialect) -> Iterator["_Batch"]:
    """Of the rows below the header. `sample` has the lines that were read from `file` already."""
    rest = iter(sample)
    _, taken = _parsed(rest, 1, dialect, rows=dialect.top + 1)
    start = 1 + taken
    lines = list(rest)
    while lines := lines + file.readlines(_BYTES_AT_ONCE):
        text = pa.array(lines, pa.large_string())
        is_short = pc.max(pc.binary_length(text)).as_py() <= cells.MAX_CELL
        if is_short and len(dialect.header) > 1 and '"' not in "".join(lines):
            # Without quotes each line is a row, which Arrow splits several times faster.
            rows = pc.split_pattern(pc.ascii_rtrim(text, "\r\n"), dialect.separator)
            taken = len(lines)
        else:
            rows, taken = _parsed(itertools.chain(lines, file), start, dialect, lines=len(lines))
        yield _Batch(rows, start, dialect)
        start = start + taken
        lines = []


def _parsed(
    source: Iterator[str], start: int, dialect: _Dialect, rows: float = np.inf, lines: float = np.inf
) -> tuple[pa.Array, int]:
    """That many `rows`, or those that begin in that many `lines`, from line number `start`. Also the lines taken."""
    reader = csv.reader(source, delimiter=dialect.separator, strict=True, skipinitialspace=dialect.padded)
    found: list[list[str]] = []
    taken = 0
    try:
        for row in reader:
            if reader.line_num > taken + 1 and _swallows_rows(row, dialect):
                raise csv.Error
            found.append(row)
            taken = reader.line_num
            if taken >= lines or len(found) >= rows:
                break
    except csv.Error as error:
        too_long = f"a cell is over the limit of {cells.MAX_CELL:,} characters, or its quote is never closed"
        raise ValueError(f"line {start + taken}: {too_long if 'limit' in str(error) else _STRAY_QUOTE}") from None
    return pa.array(found, pa.list_(pa.large_string())), taken


def _swallows_rows(row: list[str], dialect: _Dialect) -> bool:
    """Whether the row's lines are each a row, which two stray quotes have tied into one cell."""
    text = dialect.separator.join(row)
    if len(row) == 1:
        return False
    lines = [line.split(dialect.separator) for line in _LINE_END.split(text) if line.strip()]
    if len(lines) == 1 or any(len(line) != len(dialect.header) for line in lines):
        return False
    numbers_line_up = any(all(map(cells.looks_numeric, column)) for column in zip(*lines, strict=True))
    return numbers_line_up or dialect.separator == "\t" or len(lines) >= _MANY_SWALLOWED


class _Batch:
    """Some parsed rows, with their cells in one array."""

    def __init__(self, lists: pa.Array, start: int, dialect: _Dialect) -> None:
        self.rows = lists
        self.start = start
        self.dialect = dialect
        self.offsets = lists.offsets.to_numpy()
        self.lengths = np.diff(self.offsets)
        self.trimmed = pc.ascii_trim(lists.values, " \t")
        self.values = self.trimmed if dialect.padded else lists.values
        self.filled = pc.binary_length(self.trimmed).to_numpy() > 0

    def rows_to_keep(self, keep_blank: bool) -> np.ndarray:
        """(rows,) of bool. Repeats of the header are left out."""
        header = [name.strip() for name in self.dialect.header]
        width = len(header)
        blank = self._count(~self.filled) == self.lengths
        kept = ~blank | (keep_blank & ((self.lengths == width) | (width == 1)))
        named = pc.is_in(self.trimmed, pa.array([*filter(None, header), f"\ufeff{header[0]}"], pa.large_string()))
        like_header = (2 * self._count(named.to_numpy(zero_copy_only=False)) > width) & (width > 1)
        for place in np.flatnonzero(like_header | (~blank & (self.lengths != width))).tolist():
            row = [cell.strip(" \t\ufeff") for cell in self.rows[place].as_py()]
            if row == header:
                kept[place] = False
            elif like_header[place] or len(row) < width or any(row[width:]):
                problem = REPEATED_HEADER if like_header[place] else f"{len(row)} cells, and the header has {width}"
                breaks = sum(len(_LINE_END.findall(cell)) for cell in self.rows[:place].flatten().to_pylist())
                raise ValueError(f"line {self.start + place + breaks}: {problem}")
        return kept

    def columns(self, kept: np.ndarray) -> Iterator[pd.Series]:
        values = self.values
        if pc.any(pc.starts_with(values, "'")).as_py():
            values = pc.replace_substring_regex(values, f"^'({FORMULA})", r"\1")
        starts = self.offsets[:-1][kept]
        lengths = self.lengths[kept]
        filled = np.append(self.filled, False)
        for at in range(len(self.dialect.header)):
            places = np.where(at < lengths, starts + at, -1)
            yield texts(values.take(pa.array(places, mask=~filled[places])))

    def _count(self, of_cells: np.ndarray) -> np.ndarray:
        """(rows,): how many of each row's cells are True."""
        return np.diff(np.flatnonzero(of_cells).searchsorted(self.offsets))


def _without_json_quotes(table: pd.DataFrame) -> pd.DataFrame:
    """Some exports write every cell as JSON inside the CSV's own quoting. One column of quotations is not that."""
    sample = {name: table[name].head(_ROWS_FOR_EVIDENCE).dropna().unique().tolist() for name in table}
    quoted = [name for name, found in sample.items() if any(text.startswith('"') for text in found)]
    if not quoted:
        return table
    encoded = [name for name, found in sample.items() if all(cells.from_json(text) is not text for text in found)]
    if len(set(quoted) & set(encoded)) < 2 and (len(encoded) < len(sample) or len(sample) < 3):
        return table

    def decoded(text: Any) -> Any:
        value = cells.from_json(text) if text.startswith('"') or text == "null" else text
        return (value and cells.valid_unicode(value)) or None

    return table.assign(**{name: table[name].map(decoded, na_action="ignore") for name in encoded})


def _decimal_mark(table: pd.DataFrame, separator: str) -> str | None:
    """What the file as a whole shows, for a column whose own cells are all like 1.200."""
    shown = set().union(*(shown_marks(table[name].head(_ROWS_FOR_EVIDENCE)) for name in table))
    if shown == {"."} or (shown == {","} and separator != ","):
        return shown.pop()
    # Where commas separate cells, "1,2" may be a list. Semicolons are the separator where commas mark decimals.
    return cells.UNSURE if separator == ";" or shown == {","} or (shown and separator != ",") else None
