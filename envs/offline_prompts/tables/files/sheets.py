"""Excel workbooks. Cells keep their types, and formulas give the values that were saved with them."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import pandas as pd

from offline_prompts.tables.files.frames import from_records
from offline_prompts.tables.files.header import REPEATED_HEADER, SAMPLE_ROWS, column_names, find_header
from offline_prompts.tables.files.sources import MAX_DOCUMENT_BYTES

_LAST_ROW = 2**20  # That Excel has.


def read_sheet(file: IO[bytes], name: str | None) -> pd.DataFrame:
    """The sheet of that `name`, or else the only one that holds a table."""
    import openpyxl  # Slow to import.

    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_DOCUMENT_BYTES:
            raise ValueError(f"unpacked, it is over the limit of {MAX_DOCUMENT_BYTES // 2**20} MB for a workbook")
        if "xl/workbook.xml" not in archive.namelist():
            raise ValueError("it is a zip archive, and no xlsx workbook: unpack it")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Of styles and extensions, which are not read.
        sheets = {sheet.title: sheet for sheet in openpyxl.load_workbook(file, True, data_only=True).worksheets}
        return from_records(_records(_only(sheets, name)))


def _only(sheets: dict[str, Any], name: str | None) -> Any:
    if name is None:
        filled = {title: [sum(map(bool, row)) for row in _sample(sheet)] for title, sheet in sheets.items()}
        tables = [title for title, counts in filled.items() if sum(count > 1 for count in counts) > 1]
        found = tables or [title for title, counts in filled.items() if any(counts)] or list(sheets)[:1]
    else:
        found = [title for title in sheets if title.casefold() == name.casefold()]
    if len(found) != 1:
        raise ValueError(f"name one of its sheets, as in FILE#SHEET: {', '.join(map(repr, found or sheets))}")
    return sheets[found[0]]


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some programs state them wrongly, which would cut the table short.
    return itertools.islice(sheet.iter_rows(values_only=True), _LAST_ROW)


def _as_texts(row: tuple[Any, ...]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in row]


def _sample(sheet: Any) -> list[list[str]]:
    return [_as_texts(row) for row in itertools.islice(_rows(sheet), SAMPLE_ROWS)]


def _records(sheet: Any) -> Iterator[dict[str, Any]]:
    sample = _sample(sheet)
    if (top := find_header(sample)) is None:
        return
    header = sample[top]
    names = column_names(header)
    named = {name: None for name, written in zip(names, header, strict=True) if written}
    blanks = 0
    for number, row in enumerate(itertools.islice(_rows(sheet), top + 1, None), top + 2):
        written = _as_texts(row)
        if not any(written):
            blanks += 1
        elif len(named) > 1 and 2 * sum(text in named for text in written) > len(named):
            if any(ours != theirs for ours, theirs in itertools.zip_longest(header, written, fillvalue="")):
                raise ValueError(f"row {number} of the sheet: {REPEATED_HEADER}")
        elif any(written[len(header) :]):
            raise ValueError(f"row {number} of the sheet has a cell beyond the header's last column")
        else:
            yield from [named] * blanks  # Those at the end are only formatting.
            blanks = 0
            yield named | {name: cell for name, cell, text in zip(names, row, written, strict=False) if text}
