"""Which prompts a row or a request allows."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.tables import cells
from offline_prompts.tables.columns import each_distinct, refuse

_SEPARATORS = ("|", ";", ",", "\n")
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'?|"((?:[^"\\]|\\.)*)"?""")


class PromptIndex:
    """The candidates' places, by their texts however those are padded or spelled in Unicode."""

    def __init__(self, prompts: Sequence[str]) -> None:
        self.prompts = prompts
        self._places = {cells.identity(text): place for place, text in enumerate(prompts)}

    def places(self, column: pd.Series) -> np.ndarray:
        """(rows,): each cell's, or -1."""
        codes, places = each_distinct(column, lambda cell: self._places.get(cells.identity_of(cell) or "", -1))
        return np.array(places, np.int64)[codes]

    def place(self, prompt: Any, setting: str) -> int:
        """Of a prompt that is named in the `setting` of that name."""
        if (place := self._places.get(cells.identity_of(prompt) or "")) is None:
            shown = ", ".join(repr(text[:40]) for text in self.prompts[:10])
            raise ValueError(f"`{setting}=` names {prompt!r}, which is not one of the prompts: {shown}")
        return place

    def mask(self, cell: Any) -> np.ndarray:
        """(prompts,) of bool. A blank cell allows all. Unknown prompts are skipped, since they may be new."""
        is_list = isinstance(cell, Collection) and not isinstance(cell, str)
        text = None if is_list else cells.identity_of(cell)
        if not is_list and text is None:
            return np.ones(len(self.prompts), bool)
        mask = np.zeros(len(self.prompts), bool)
        mask[self._known(cell) if text is None else self._in_text(text)] = True
        if not mask.any():
            raise ValueError(f"{repr(cell)[:80]} allows none of the prompts")
        return mask

    def mask_for_request(self, allowed: Any) -> np.ndarray | None:
        """None if nothing is given."""
        try:
            return None if allowed is None else self.mask(allowed)
        except ValueError as error:
            raise ValueError(f"allowed: {error}") from None

    def masks(self, column: pd.Series) -> np.ndarray:
        """(rows, prompts) of bool"""
        if column.dtype == object:
            column = column.map(lambda cell: tuple(cell) if isinstance(cell, list | set | np.ndarray) else cell)
        codes, masks = each_distinct(column, self.mask)
        return np.array(masks)[codes]

    def logged_masks(self, column: pd.Series, action: np.ndarray) -> np.ndarray:
        """The same, for rows that must allow the prompt that they got."""
        masks = self.masks(column)
        refuse(column, ~masks[np.arange(len(action)), action], "{} does not hold the row's own prompt")
        return masks

    def is_named_in(self, column: pd.Series) -> bool:
        """Whether a column that is merely called "allowed" lists prompts, by its first cell."""
        try:
            self.masks(column.dropna().head(1))
        except ValueError:
            return False
        return bool(column.notna().any())

    def _in_text(self, text: str) -> list[int]:
        """One prompt, a list as JSON or Python writes it, or prompts with one kind of separator between them."""
        if text in self._places:
            return [self._places[text]]
        if text[0] in "[({" and text[-1] in "])}":
            try:
                return self._known(json.loads(text))
            except (ValueError, RecursionError):
                if quoted := _QUOTED.findall(text):
                    return self._known([re.sub(r"\\(['\"\\])", r"\1", "".join(parts)) for parts in quoted])
                text = text[1:-1]
        return max((self._known(text.split(separator)) for separator in _SEPARATORS), key=len)

    def _known(self, names: Any) -> list[int]:
        return [place for name in names if (place := self._places.get(cells.identity_of(name) or "")) is not None]
