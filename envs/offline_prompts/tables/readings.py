"""What a column's cells mean. A `Reading` is fitted once, stored with the policy, and used for tables and requests."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from offline_prompts.tables import cells
from offline_prompts.tables.columns import as_days, as_numbers, as_text, day_first_of, decimal_mark_of, texts_by
from offline_prompts.tables.privacy import is_personal_number

SAMPLE = 2000  # Cells that are enough to judge a column by.
_EXACT_DIGITS = 15  # A longer whole number is an id, and a float would lose its last digits.
_FEW = 20  # Up to this many distinct texts are better told apart as categories.


@dataclass(frozen=True)
class Reading:
    """A column's `kind` ("number", "date", "category" or "text"), and how its logs spelled numbers or dates.

    The spelling settles cells like 1.234 and 05/03/2024. A table that shows another is refused at such a cell.
    `as_written` tells the category "7.0" from "7", as policies did before version 4 of the format.
    """

    kind: str
    decimal_mark: str | None = None
    day_first: bool | None = None
    as_written: bool = False

    @classmethod
    def fit(cls, column: pd.Series, kind: str) -> Self:
        return cls(
            kind,
            decimal_mark=decimal_mark_of(column) if kind == "number" else None,
            day_first=day_first_of(column) if kind == "date" else None,
        )

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("number", "date")

    def cell(self, cell: Any) -> Any:
        """A float, with NaN for a gap, or if the kind is not numeric a string, with None."""
        if self.kind == "number":
            return cells.number_of(cell, self.decimal_mark)
        if self.kind == "date":
            return cells.day_of(cell, self.day_first)
        text = cells.identity_of(cell) if self.kind == "category" and not self.as_written else cells.normalised_of(cell)
        return text.casefold() if text and self.kind == "category" else text

    def column(self, column: pd.Series) -> pd.Series:
        """The same for every cell, with errors that name the row."""
        if not self.is_numeric:
            return texts_by(self.cell, column)
        try:
            if self.kind == "number":
                return as_numbers(column, usual_mark=self.decimal_mark)
            return as_days(column, self.day_first)
        except ValueError as error:
            raise ValueError(f"{error} (if the column holds categories, learn with it in `category=`)") from None


def kind_of(column: pd.Series) -> str:
    """ "number", "date", "category" or "text", by most of a sample of the cells that are present."""
    present = column.dropna()
    texts = [
        text for text in as_text(present.iloc[:: max(1, len(present) // SAMPLE)]).dropna() if not cells.is_missing(text)
    ]
    if not texts:
        return "category"
    if is_personal_number(str(column.name)) and not set(texts) <= {"0", "1", "true", "false"}:
        return "category"
    is_numeric = {text: cells.looks_numeric(text) for text in set(texts)}
    codes = any(text.isdigit() and (len(text) > _EXACT_DIGITS or not is_numeric[text]) for text in is_numeric)
    if np.mean([is_numeric[text] for text in texts]) > 0.5 and not codes and not _yes_no_maybe(texts):
        return "number"
    if np.mean([bool(cells.DATE.fullmatch(text)) for text in texts]) > 0.5:
        return "date"
    wordy = np.mean([len(text.split()) >= 3 or (len(text) > 6 and not text.isascii()) for text in texts]) > 0.3
    return "text" if wordy and len(set(texts)) > _FEW else "category"


def _yes_no_maybe(texts: list[str]) -> bool:
    return not any(map(str.isdigit, "".join(set(texts)))) and not all(map(cells.looks_numeric, set(texts)))
