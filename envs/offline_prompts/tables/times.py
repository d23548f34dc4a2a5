"""Reading the column that says when each row was logged."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from offline_prompts.logs import days_since_1970
from offline_prompts.tables.columns import TEXT, as_days, as_text, plain_name, refuse

USUAL_NAMES = ("time", "timestamp", "created_at", "start_time", "date")
_SAMPLE_ROWS = 2000
_SECONDS_A_DAY = 86_400
_LEAST_EPOCH = 1e8  # Seconds since 1970 have been more since 1973, and finer units a thousand times that, in turn.
_COMPACT_DATES = (1990_01_01, 2099_12_31)
_SERIAL_DATES = (36_526, 73_050)  # From 2000 to 2099, as spreadsheets count days.
_SERIAL_1970 = 25_569
_NAMES_A_DATE = re.compile(r"date|timestamp|_at$")
_NAMES_THE_MONTH = r"(?i)\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec).*\b\d{4}\b"
_ROWS_AT_ONCE = 2**18
_MAX_GAPS = 0.05  # A few rows without a time take their neighbour's. More would blur the periods.


class Times(NamedTuple):
    values: np.ndarray  # (n,)
    are_dates: bool  # Then they are days since 1970. Else they only give an order.


def read_times(column: pd.Series, named: bool) -> Times:
    """Dates in any spelling, or numbers. Unless the caller `named` the column, it must not look like a duration."""
    numbers = None
    if column.dtype.kind not in "Mm" and _as_numeric(column.dropna().head(_SAMPLE_ROWS).astype(object)).count():
        numbers = _in_parts(_as_numeric, column)
    if numbers is not None and numbers.count() and numbers.dropna().between(*_COMPACT_DATES).all():
        moments = pd.to_datetime(as_text(numbers), format="%Y%m%d", utc=True, errors="coerce")
        values = days_since_1970(moments)
        are_dates = True
    elif (
        numbers is not None
        and numbers.dropna().between(*_SERIAL_DATES).all()
        and _NAMES_A_DATE.search(plain_name(str(column.name)))
    ):
        values = numbers.to_numpy(float, na_value=np.nan) - _SERIAL_1970
        are_dates = True
    elif numbers is not None and (is_numeric_dtype(column) or numbers.count() > column.count() / 2):
        values = numbers.to_numpy(float, na_value=np.nan)
        typical = np.nanmedian(values) if numbers.count() else 0
        are_dates = bool(typical >= _LEAST_EPOCH)
        if are_dates:
            values = values / 1000 ** np.floor(np.log10(typical / _LEAST_EPOCH) / 3) / _SECONDS_A_DAY
        in_order = numbers.dropna().is_monotonic_increasing or numbers.dropna().is_monotonic_decreasing
        if not (named or are_dates or in_order) and plain_name(str(column.name)) == "time":
            raise ValueError(f"column {column.name!r} holds small numbers in no order, which may be durations")
    else:
        values = _days(column)
        are_dates = True
    gaps = ~np.isfinite(values)
    if gaps.mean() > _MAX_GAPS:
        refuse(column, gaps, "{} is not a time")
    return Times(pd.Series(np.where(gaps, np.nan, values)).ffill().bfill().to_numpy(), are_dates)


def _as_numeric(column: pd.Series) -> pd.Series:
    return pd.to_numeric(column, errors="coerce")


def _in_parts(read: Callable[[pd.Series], pd.Series], column: pd.Series) -> pd.Series:
    """pandas makes an object of each text that it parses."""
    parts = (column.iloc[start : start + _ROWS_AT_ONCE] for start in range(0, len(column), _ROWS_AT_ONCE))
    return pd.concat([read(part.astype(object) if part.dtype == "category" else part) for part in parts])


def _days(column: pd.Series) -> np.ndarray:
    try:  # The quick way, for dates as programs write them.
        return days_since_1970(_in_parts(partial(pd.to_datetime, format="ISO8601", utc=True), column))
    except (ValueError, TypeError):
        text = as_text(column).astype(TEXT)
    if not text.dropna().str.contains(_NAMES_THE_MONTH).all():
        return as_days(column).to_numpy()
    # These have one reading in any layout, as in mail headers, or in web servers' logs with a colon after the year.
    text = text.str.replace(r"(/\d{4}):", r"\1 ", regex=True)
    return days_since_1970(pd.to_datetime(text, format="mixed", utc=True, errors="coerce"))
