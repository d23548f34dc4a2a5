"""Finding columns, and reading them whole. Errors name the column and the row."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype, is_numeric_dtype

from offline_prompts.tables import cells

# Keys of a table's `attrs`.
NOTES = "notes"  # On what was skipped in reading it.
FILE_MARK = "decimal_mark"  # What its file shows as a whole,
MIXED = "mixed"  # or this, if its files disagree.

_EVIDENCE_CELLS = 500  # That a column's decimal mark is told from.
_EITHER_MARK = r"^\D*[1-9]\d{0,2}[.,]\d{3}\D*$"  # Such as 1.234, which shows nothing.
_NEEDS_TIDYING = r"^[^!-~]|[^!-~]$|[^\x00-\x7f]|\.0+$|^$"
TEXT = pd.StringDtype(
    "pyarrow", na_value=np.nan
)  # What "str" means from pandas 3 on. Before, it turned a gap into "None".


@functools.lru_cache(2**14)
def plain_name(name: str) -> str:
    """ "User Age", "user-age" and "userAge" are all "user_age"."""
    return re.sub(r"[\s_.-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())).casefold()


def squashed(name: str) -> str:
    """Equal for names that differ only in letter case and separators."""
    return plain_name(name).replace("_", "")


def find_column(columns: Iterable[str], *names: str, required: bool = True) -> str | None:
    """The column with the first of `names` that any has, whatever its letter case and separators."""
    columns = list(columns)
    for name in names:
        if not isinstance(name, str):
            raise ValueError(f"give the name of one column, not {name!r}")
        if name in columns:
            return name
        alike = [column for column in columns if squashed(str(column)) == squashed(name)]
        if len(alike) > 1:
            raise ValueError(f"columns {alike[0]!r} and {alike[1]!r} could both be {name!r}")
        if alike:
            return alike[0]
    if required:
        raise ValueError(f"no column {names[0]!r}; the columns are {', '.join(map(repr, columns[:30]))}")
    return None


def refuse(column: pd.Series, bad: Any, problem: str) -> None:
    """Raises at the first bad row. `problem` may quote its cell as {}."""
    if np.any(bad):
        at = int(np.argmax(bad))
        cell = column.iloc[at : at + 1].tolist()[0]
        is_empty = not isinstance(cell, list | dict | np.ndarray) and cells.text_of(cell) is None
        raise _fault(column, at, problem.replace("{}", "an empty cell" if is_empty else cells.shown(cell)))


def _fault(column: pd.Series, at: int, problem: object) -> ValueError:
    row = column.index[at]
    place = f"{row[1]} of {row[0]}" if isinstance(row, tuple) else row
    return ValueError(f"column {column.name!r}, row {place}: {problem}")


def each_distinct(column: pd.Series, read: Callable[[Any], Any]) -> tuple[np.ndarray, list[Any]]:
    """Reads each distinct cell once. Gives each row's place in the results, and the results."""
    if column.dtype == object and infer_dtype(column).startswith("mixed"):  # Python takes True and 1 for equal.
        words = [cells.text_of(cell) if isinstance(cell, bool | np.bool_) else cell for cell in column.tolist()]
        column = pd.Series(words, column.index, object, column.name)
    try:
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
    except TypeError:
        codes = np.arange(len(column))
        distinct = column
    results: list[Any] = []
    try:
        for cell in distinct.tolist():
            results.append(read(cell))
    except (ValueError, OverflowError) as error:
        raise _fault(column, int(np.argmax(codes == len(results))), error) from None
    return codes, results


def texts_by(read: Callable[[Any], str | None], column: pd.Series) -> pd.Series:
    """Categories stay categories, which is how a large table holds texts that repeat."""
    codes, texts = each_distinct(column, read)
    found = pd.array(texts, TEXT)
    values = (pd.Categorical(found) if column.dtype == "category" else found).take(codes)
    return pd.Series(values, column.index, name=column.name)


def as_text(column: pd.Series, verbatim: bool = False) -> pd.Series:
    """Each cell's `identity`, or if `verbatim` its own spelling."""
    if column.dtype == TEXT and _is_tidy(pa.array(column)):
        return column
    return texts_by(cells.text_of if verbatim else cells.identity_of, column)


def as_keys(column: pd.Series) -> pd.Series:
    """As text, for labels that must match to the last digit."""
    if column.dtype.kind == "f":
        exact = 2 ** (np.finfo(getattr(column.dtype, "numpy_dtype", column.dtype)).nmant + 1)
        lost = "{} is a float, which has lost the key's last digits: read the column as text or as whole numbers"
        refuse(column, (column.abs() >= exact).fillna(False), lost)
    return as_text(column)


def as_numbers(column: pd.Series, required: bool = False, usual_mark: str | None = None) -> pd.Series:
    """Floats, with NaN for gaps unless `required`. `usual_mark` is the decimal mark that a policy's logs had."""
    may_be_grouped = usual_mark == "," or column.attrs.get(FILE_MARK, ".") != "."
    numbers = _plain_numbers(column) if is_numeric_dtype(column) or not may_be_grouped else None
    if numbers is None:
        mark = _mark_to_read_by(column, usual_mark)
        codes, values = each_distinct(column, lambda cell: cells.number_of(cell, mark))
        numbers = np.array(values, float)[codes]
    refuse(column, required & np.isnan(numbers), "{} is not a number")
    return pd.Series(numbers, column.index, name=column.name)


def decimal_mark_of(column: pd.Series) -> str | None:
    """The mark, "." or ",", that `as_numbers` reads the column's texts by. None if they have no need of one."""
    if is_numeric_dtype(column):
        return None
    mark = _mark_to_read_by(column, None)
    if mark is None and (_as_strings(column).str.contains(".", regex=False, na=False)).any():
        return "."
    return None if mark == cells.UNSURE else mark


def shown_marks(column: pd.Series) -> set[str]:
    """The decimal marks of its texts that can be read in one way only."""
    texts = _as_strings(column)
    marked = texts[texts.str.contains(r"^\D{0,4}[\d\s']*[.,][\d.,]+\D{0,4}$", na=False)]
    telling = marked[~marked.str.contains(_EITHER_MARK)]
    sample = telling.iloc[:: 1 + len(telling) // _EVIDENCE_CELLS].unique()
    return {mark for text in sample if (mark := cells.decimal_mark(text))}


def _mark_to_read_by(column: pd.Series, usual: str | None) -> str | None:
    """A policy's `usual` mark holds. Where the table contradicts it, cells that the two read differently are errors."""
    shown = shown_marks(column)
    of_file = column.attrs.get(FILE_MARK)
    if usual is not None:
        own = shown or ({of_file} & {",", MIXED})
        return cells.UNSURE if own and usual not in own else usual
    if len(shown) > 1 or of_file == MIXED:
        return cells.UNSURE
    return shown.pop() if shown else of_file


def as_days(column: pd.Series, usually_day_first: bool | None = None) -> pd.Series:
    """Days since 1970. `usually_day_first` is the order in a policy's logs, and holds as its decimal mark does."""
    shown = day_first_of(column)
    known = {shown, usually_day_first} - {None}
    day_first = known.pop() if len(known) == 1 else None
    codes, days = each_distinct(column, lambda cell: cells.day_of(cell, day_first))
    return pd.Series(np.array(days, float)[codes], column.index, name=column.name)


def day_first_of(column: pd.Series) -> bool | None:
    """Whether the day comes before the month, if the column's dates show it, and agree."""
    starts = _as_strings(column).str.lstrip().str.slice(0, len("31/12/")).dropna().unique()
    pairs = [match.groups() for start in starts if (match := re.match(r"(\d\d?)[-/.](\d\d?)[-/.]", start))]
    orders = {int(first) > 12 for first, second in pairs if max(int(first), int(second)) > 12}
    return orders.pop() if len(orders) == 1 else None


def _as_strings(column: pd.Series) -> pd.Series:
    """Its cells that are strings, in no order, and perhaps only the distinct ones."""
    if column.dtype == "category":
        column = pd.Series(column.unique().tolist(), dtype=object)
    if column.dtype == object:
        return pd.Series([cells.valid_unicode(cell) for cell in column.tolist() if isinstance(cell, str)], dtype=TEXT)
    return column.astype(TEXT) if column.dtype.kind in "OU" else pd.Series([], dtype=TEXT)


def _is_tidy(texts: pa.Array) -> bool:
    """Whether each is its own `identity`, as most keys are."""
    too_long = (pc.max(pc.binary_length(texts)).as_py() or 0) > cells.MAX_CELL
    return not (too_long or pc.any(pc.match_substring_regex(texts, _NEEDS_TIDYING)).as_py())


def _plain_numbers(column: pd.Series) -> np.ndarray | None:
    """The quick way, for a column whose cells are all numbers as programs write them."""
    try:
        numbers = pa.array(column, from_pandas=True).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    return None if (np.abs(numbers) > cells.LARGEST).any() else numbers
