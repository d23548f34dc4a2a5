"""A table to a file, in which logged text stays text."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from offline_prompts.storage import replacing
from offline_prompts.tables.cells import as_json
from offline_prompts.tables.files.delimited import FORMULA
from offline_prompts.tables.files.sources import kind_by_name

_NUMBER = r"[+-]?[\d.]+(?:[eE][+-]?\d+)?"
_EXCEL_DIGITS = 15
_EXCEL_CHARACTERS = 32_767


def write_table(table: pd.DataFrame, path: str | Path) -> None:
    """Writes Parquet, JSON Lines, xlsx, TSV or CSV, as the name says."""
    kind = kind_by_name(Path(path))
    with replacing(path) as new:
        if kind == "parquet":
            mixed = [name for name in table if table[name].dtype == object and _is_mixed(table[name])]
            as_text = {name: table[name].map(lambda cell: str(_flat(cell)), na_action="ignore") for name in mixed}
            table.assign(**as_text).to_parquet(new, index=False)
        elif kind == "json":
            table.to_json(new, orient="records", lines=True, double_precision=15, date_format="iso")
        elif kind == "xlsx":
            _write_workbook(table, new)
        else:
            spreadsheet_safe(table).to_csv(new, sep="\t" if ".tsv" in new.suffixes else ",", index=False)


def spreadsheet_safe(table: pd.DataFrame) -> pd.DataFrame:
    """With an apostrophe before each text that would run as a formula, and with lists and objects as JSON."""

    def guarded(cell: object) -> object:
        is_formula = isinstance(cell, str) and re.match(FORMULA, cell) and not re.fullmatch(_NUMBER, cell)
        return f"'{cell}" if is_formula else _flat(cell)

    texts = {
        name: pd.Series(list(map(guarded, table[name].tolist())), table.index, object)
        for name in table
        if not is_numeric_dtype(table[name])
    }
    return table.assign(**texts).rename(columns=guarded)


def _flat(cell: Any) -> Any:
    return as_json(cell) if isinstance(cell, list | dict) else cell


def _is_mixed(column: pd.Series) -> bool:
    """Parquet has one type for a column, and no whole numbers beyond 64 bits."""
    kind = infer_dtype(column)
    return kind.startswith("mixed") or (kind == "integer" and column.dropna().abs().max() >= 2**63)


def _write_workbook(table: pd.DataFrame, path: Path) -> None:
    import openpyxl  # Slow to import.
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def written(value: Any) -> Any:
        value = _flat(value)
        if pd.isna(value) or isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**_EXCEL_DIGITS):
            return None if pd.isna(value) else value
        text = str(value)
        if len(text) > _EXCEL_CHARACTERS or ILLEGAL_CHARACTERS_RE.search(text):
            raise ValueError(f"a workbook cannot hold {text[:40]!r}: it is too long, or has control codes. Write CSV")
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # And never a formula.
        return cell

    for row in [table.columns, *table.astype(object).to_numpy()]:
        sheet.append([written(value) for value in row])
    book.save(path)
