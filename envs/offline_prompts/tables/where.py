"""Keeping only some rows of the logs, or of their feedback."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from offline_prompts.tables import cells
from offline_prompts.tables.columns import each_distinct, find_column
from offline_prompts.tables.paths import with_paths

Where: TypeAlias = str | Sequence[str] | Mapping[str, Any]
_CONDITION = re.compile(r"(?:(logs|feedback):)?([^=]+?)\s*(!=|==?)(.*)", re.DOTALL)
_VALUES_SHOWN = 10


@dataclass(frozen=True)
class Condition:
    """The `column` has one of some values, or if `negated` none of them. `table` is "logs" or "feedback", if named.

    Policies store their conditions, and a value may be a person's, so `values` are hashes. A blank is a value too.
    """

    column: str
    values: list[str]
    negated: bool = False
    table: str | None = None
    written: Sequence[str] = field(default=(), compare=False)  # The values, unless it is to be stored.

    def holds_in(self, table: pd.DataFrame) -> np.ndarray | None:
        """(rows,) of bool, or None if the table lacks the column."""
        column = _column(table, self.column)
        if column is None:
            return None
        codes, found = each_distinct(column, lambda cell: _hashed(cell) in self.values)
        return np.array(found)[codes] != self.negated


def conditions(where: Where | Sequence[Condition] | None) -> list[Condition]:
    """From "column=value", "column!=value", several of those, or a mapping to a value or a list of them."""
    if where is None:
        return []
    if not isinstance(where, Collection):
        raise ValueError(f"`where=` takes COLUMN=VALUE, not {where!r}")
    if isinstance(where, Mapping):
        listed = {name: given if isinstance(given, list | tuple | set) else [given] for name, given in where.items()}
        where = [f"{name}={cells.text_of(value) or ''}" for name, values in listed.items() for value in values]
    stored = []
    grouped = dict[tuple[Any, ...], list[str]]()
    for one in [where] if isinstance(where, str) else where:
        if isinstance(one, Condition):
            stored.append(one)
        elif isinstance(one, str) and (match := _CONDITION.fullmatch(one.strip())):
            table, column, sign, value = match.groups()
            grouped.setdefault((column, sign == "!=", table), []).append(value)
        else:
            raise ValueError(f"`where=` takes COLUMN=VALUE or COLUMN!=VALUE, not {one!r}")
    return stored + [
        Condition(column, sorted(map(_hashed, values)), negated, table, values)
        for (column, negated, table), values in grouped.items()
    ]


def filtered(tables: dict[str, pd.DataFrame], wanted: list[Condition]) -> tuple[list[str], list[Condition]]:
    """Replaces the "logs" and any "feedback" in `tables`. Gives notes, and each condition with the table it filtered.

    A condition filters each table that has its column and a row that meets it: spans have names, and so do scores.
    """
    kept = {role: np.ones(len(table), bool) for role, table in tables.items()}
    applied = []
    for condition in wanted:
        masks = {role: condition.holds_in(table) for role, table in tables.items() if condition.table in (None, role)}
        met = {role: mask for role, mask in masks.items() if mask is not None and mask.any()}
        if not met and (condition.written or any(mask is not None for mask in masks.values())):
            raise ValueError(_why_unmet(condition, [tables[role] for role in masks]))
        for value in condition.written if len(condition.written) > 1 and not condition.negated else ():
            filtered({role: tables[role] for role in met}, conditions(f"{condition.column}={value}"))  # Or raises.
        for role, mask in met.items():
            kept[role] &= mask
            applied.append(Condition(condition.column, condition.values, condition.negated, role))
    notes = []
    for role, mask in kept.items():
        columns = " and ".join(dict.fromkeys(one.column for one in applied if one.table == role))
        if not mask.any():
            raise ValueError(f"no row of the {role} meets the conditions on {columns} together")
        if columns:
            tables[role] = tables[role] if mask.all() else tables[role][mask]
            notes.append(f"{mask.sum()} of {len(mask)} rows of the {role} were kept, by their {columns}.")
    return notes, applied


def _column(table: pd.DataFrame, name: str) -> pd.Series | None:
    table = with_paths(table, [name])
    found = find_column(table, name, required=False)
    return None if found is None else table[found]


def _hashed(cell: Any) -> str:
    return cells.hashed((cells.identity_of(cell) or "").casefold())


def _why_unmet(condition: Condition, tables: list[pd.DataFrame]) -> str:
    columns = [column for table in tables if (column := _column(table, condition.column)) is not None]
    if not columns:
        names = ", ".join(repr(name) for table in tables for name in table.columns[:30])
        return f"`where=` names no column {condition.column!r}; the columns are {names}"
    seen = [repr(value)[:40] for column in columns for value in column.value_counts().index[:_VALUES_SHOWN].tolist()]
    problem = f"the {condition.column} that the policy learned from (to change it, pass `where=`)"
    if condition.written:
        problem = f"{condition.column}{'!' * condition.negated}={' or '.join(condition.written)}"
    return f"no row has {problem}; that column holds {', '.join(seen)}"
