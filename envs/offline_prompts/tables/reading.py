"""Table files in, and out."""

import glob
import gzip
import io
import re
from collections.abc import Sequence
from pathlib import Path

import duckdb
import pandas as pd

from offline_prompts.storage import replacing
from offline_prompts.tables.columns import find_column
from offline_prompts.tables.dsjson import read_dsjson

MAX_BYTES = 4 * 2**30
_LONGEST_NAME = 1000
_NO_SEPARATOR = "\x1f"  # No text holds it.
# A spreadsheet would run such a cell as a formula, so it is written, and read, with an apostrophe before it.
_FORMULA = r"'*[=+\-@\t\r]"
_NUMBER = r"[+-]?[\d.]+(?:[eE][+-]?\d+)?"


def read_table(source: str | Path | pd.DataFrame, lone: Sequence[str] = ()) -> pd.DataFrame:
    """A DataFrame, or a CSV, TSV, JSON Lines, DSJSON or Parquet file, gzipped or not. Empty rows are dropped.

    The index is the row's number in the data, from 1, for messages. CSV cells stay text: see `columns`.
    A CSV whose first line is one of the names in `lone` has only that column, whatever separators its texts hold.
    """
    if isinstance(source, pd.DataFrame):
        table, name = source.set_axis(range(1, len(source) + 1)), "the table"
    else:
        path, name = Path(source), str(source)
        if not path.is_file():
            raise ValueError(f"{path}: no such file")
        if not 0 < (size := path.stat().st_size) <= MAX_BYTES:
            raise ValueError(f"{path} is over the limit of {MAX_BYTES // 2**30} GB" if size else f"{path} is empty")
        try:
            table = _read_file(path, lone)
        except (duckdb.Error, OSError, EOFError, ValueError) as error:
            lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Original Line")]
            cause = (
                "its lines are uneven, or end in different ways" if "sniffing" in str(error) else " ".join(lines[:2])
            )
            raise ValueError(f"cannot read {path}: {cause[:300]}") from error
        table = table.dropna(how="all")
    table = table.set_axis([str(column).strip() for column in table.columns], axis=1)
    if table.columns.has_duplicates:
        raise ValueError(f"{name} has two columns named {table.columns[table.columns.duplicated()][0]!r}")
    if not len(table):
        raise ValueError(f"{name} has no rows")
    return table


def write_table(table: pd.DataFrame, path: str | Path) -> None:
    """Writes Parquet, JSON Lines, TSV or CSV, as the name says."""
    kind = _kind(Path(path))
    with replacing(path) as new:
        if kind == "parquet":
            table.to_parquet(new, index=False)
        elif kind == "json":
            table.to_json(new, orient="records", lines=True, double_precision=15, date_format="iso")
        else:
            spreadsheet_safe(table).to_csv(new, sep="\t" if ".tsv" in new.suffixes else ",", index=False)


def spreadsheet_safe(table: pd.DataFrame) -> pd.DataFrame:
    def guarded(cell: object) -> object:
        return (
            f"'{cell}"
            if isinstance(cell, str) and re.match(_FORMULA, cell) and not re.fullmatch(_NUMBER, cell)
            else cell
        )

    texts = {name: table[name].map(guarded) for name in table if not pd.api.types.is_numeric_dtype(table[name])}
    return table.assign(**texts).rename(columns=guarded)


def _kind(path: Path) -> str:
    suffix = Path(re.sub(r"\.gz(ip)?$", "", path.name.lower())).suffix
    if suffix in (".xlsx", ".xls", ".ods", ".zip"):
        raise ValueError(f"{suffix} files are not supported: use CSV, TSV, JSON Lines or Parquet")
    return {
        ".parquet": "parquet",
        ".pq": "parquet",
        ".dsjson": "json",
        ".jsonl": "json",
        ".ndjson": "json",
        ".json": "json",
    }.get(suffix, "csv")


def _read_file(path: Path, lone: Sequence[str]) -> pd.DataFrame:
    kind, pattern = _kind(path), glob.escape(str(path.resolve()))
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    options = f"compression = '{'gzip' if zipped else 'uncompressed'}', hive_partitioning = false"
    with duckdb.connect() as db, gzip.open(path) if zipped else path.open("rb") as file:
        db.execute("SET enable_progress_bar = false")
        if kind == "csv":
            first_line = file.readline(_LONGEST_NAME).decode("utf-8-sig", "replace").strip().strip('"')
            is_lone = bool(lone) and find_column([first_line], *lone, required=False)
            return _read_csv(db, pattern, f"{options}, sep = '{_NO_SEPARATOR}'" if is_lone else options)
        if kind == "parquet":
            table = pd.read_parquet(file)
        elif re.search(rb'"_label_?(cost|Action|Index)"', file.read(2**20)):
            file.seek(0)
            table = read_dsjson(io.TextIOWrapper(file, "utf-8-sig"))
        else:
            rows = db.sql(f"FROM read_json(?, sample_size = -1, {options})", params=[pattern])
            # A field with values of mixed types arrives as JSON. Its text is wanted, without the quotes.
            cells = [f"#{at + 1}" + (" ->> '$'" if str(of) == "JSON" else "") for at, of in enumerate(rows.types)]
            flat = rows.select(", ".join(cells)).to_arrow_table().rename_columns(rows.columns).flatten().flatten()
            table = flat.to_pandas(integer_object_nulls=True)
    return table.set_axis(range(1, len(table) + 1))


def _read_csv(db: duckdb.DuckDBPyConnection, pattern: str, options: str) -> pd.DataFrame:
    def read(more: str = "") -> tuple[pd.DataFrame, int]:
        """The cells, and the header's place: the first row that is over half full, as a title is not."""
        dialect = """header = false, all_varchar = true, quote = '"', escape = '"', comment = ''"""
        cells = db.sql(f"FROM read_csv(?, {dialect}, {options}{more})", params=[pattern]).to_arrow_table().to_pandas()
        cells = cells.dropna(axis=1, how="all")
        full = (2 * cells.head(50).notna().sum(axis=1) > cells.shape[1]).to_numpy()
        if not full.any():
            raise ValueError("no header row found")
        return cells, int(full.argmax())

    cells, top = read()
    if cells.shape[1] == 1 and (separator := re.search(r"[,;\t|]", cells.iloc[top, 0])):
        # DuckDB takes a table with uneven lines for one column. Blank lines may go, and any other is a fault.
        cells, top = read(f", sep = '{separator[0]}', store_rejects = true")
        for line, text, fault in db.sql(
            "SELECT line, csv_line, error_message FROM reject_errors ORDER BY 1"
        ).fetchall():
            if text.strip():
                raise ValueError(f"line {line}: {fault}")
    names = cells.iloc[top].fillna("").tolist()
    table = cells.iloc[top + 1 :].set_axis(range(1, len(cells) - top))
    padded = any(name != name.strip() for name in names)

    def plain(column: pd.Series) -> pd.Series:
        column = column.str.strip().replace("", None) if padded else column
        guarded = column.str.match(f"'{_FORMULA}", na=False)
        return column.mask(guarded, column.str[1:]) if guarded.any() else column

    table = pd.DataFrame({at: plain(table[column]) for at, column in enumerate(table)})
    return table.set_axis([name or f"column {at + 1}" for at, name in enumerate(names)], axis=1)
