"""A table of logs whose columns have been found and checked."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import chdtrc

from offline_prompts.tables.cells import identity
from offline_prompts.tables.columns import FILE_MARK, TEXT, as_numbers, as_text, find_column
from offline_prompts.tables.goal import Goal
from offline_prompts.tables.readings import Reading
from offline_prompts.tables.served import Served
from offline_prompts.tables.times import Times, read_times
from offline_prompts.tables.where import Condition

_RISK = 0.01  # Of taking chance for a difference in how often prompts are rated.
_PRIOR_RATINGS = 2  # Each prompt's rate is drawn towards the overall one, as by this many more ratings.


@dataclass(frozen=True, kw_only=True)
class LogTable:
    """The rows that count. `rated` is False where a reward was filled in as 0, and `unrated` has the dropped rows."""

    table: pd.DataFrame
    names: dict[str, str]  # By role, for the single columns that exist.
    user: dict[str, str]  # Each feature column's kind.
    query: dict[str, str]
    prompt: pd.Series
    reward: pd.Series  # As logged.
    propensity: pd.Series | None
    times: Times | None
    goal: Goal
    rated: pd.Series
    unrated: pd.DataFrame
    notes: list[str]
    where: list[Condition]  # That chose the rows.
    joining: dict[str, str]  # The settings for feedback that were given.
    served: Served | None  # If it has a log folder's rows.
    every_attribute: bool  # Whether the features were left to their defaults.
    omitted: list[str]  # The attributes that some of that folder's requests did without.

    def optional(self, role: str) -> pd.Series | None:
        return self.table[self.names[role]] if role in self.names else None

    def without_sentences(self) -> "LogTable":
        """For estimates, which then encode none."""
        return replace(self, names={role: name for role, name in self.names.items() if role != "sentence"})

    def hold_as_floats(self, names: Iterable[str]) -> None:
        """Those columns, if they are texts of numbers as programs write them. That halves a large table."""
        for name in filter(None, (find_column(self.table, name, required=False) for name in names)):
            column = self.table[name]
            if (
                column.dtype == TEXT
                and column.attrs.get(FILE_MARK, ".") == "."
                and not column.str.contains(",", regex=False).any()
            ):
                self.table[name] = as_numbers(column)
                del column
                pa.default_memory_pool().release_unused()

    def drop_unused(self) -> None:
        """Frees the columns that have no role, such as the requests' ids."""
        used = {*self.names.values(), *self.user, *self.query, *self.goal.cost, *self.goal.guardrails}
        used |= {self.served.own[name] for name in ("version", "withheld", "holdout_share")} if self.served else set()
        for table in (self.table, self.unrated):
            for name in set(table) - used:
                del table[name]
        pa.default_memory_pool().release_unused()

    def take(self, rows: np.ndarray, unrated: np.ndarray) -> "LogTable":
        """Some of the rows, and some of the unrated ones, each given by a mask."""
        return replace(
            self,
            table=self.table[rows],
            prompt=self.prompt[rows],
            reward=self.reward[rows],
            propensity=None if self.propensity is None else self.propensity[rows],
            times=self.times and Times(self.times.values[rows], self.times.are_dates),
            rated=self.rated[rows],
            unrated=self.unrated[unrated],
        )

    def parsed(self, name: str, rows: Any = slice(None)) -> pd.Series:
        column = self.table[name]
        return Reading.fit(column, (self.user | self.query)[name]).column(column.iloc[rows])

    @property
    def prompts(self) -> list[str]:
        """The distinct ones, rated or not, each in its commonest spelling, but 7 before 7.0."""
        unrated = as_text(self.unrated[self.names["prompt"]], verbatim=True).dropna().unique()
        counts = self.prompt.value_counts(ascending=True)
        spelling = {identity(text): text for text in (*unrated, *counts[counts > 0].index)}
        spelling |= {
            key: key for key in counts[counts > 0].index if key in spelling and spelling[key].startswith(f"{key}.")
        }
        return [spelling[key] for key in sorted(spelling)]

    @cached_property
    def metric(self) -> np.ndarray:
        """(n,): the reward after any costs."""
        return self.goal.with_costs(self.table, self.reward).to_numpy()

    @cached_property
    def is_rate(self) -> bool:
        """Whether the metric is all 0 and 1."""
        return bool(np.isin(self.metric, (0, 1)).all())

    def oriented(self, values: Any) -> Any:
        """From the metric to what learners maximise, or back. A rate to be minimised stays a rate."""
        return self.is_rate - values if self.goal.minimise else values

    @cached_property
    def counts(self) -> pd.DataFrame:
        """Each prompt's `rows`, dropped ones included, and how many were `rated`. The index is as in `as_text`."""
        code, texts = pd.factorize(as_text(self.prompt))
        rated = self.rated.to_numpy() if self.trials is None else self.trials * self.rated.to_numpy()
        totals = {"rows": np.bincount(code, self.trials), "rated": np.bincount(code, rated)}
        kept = pd.DataFrame(totals, texts.tolist()).astype(int)
        dropped = as_text(self.unrated[self.names["prompt"]]).value_counts().to_frame("rows").assign(rated=0)
        both = pd.concat([part.set_axis(part.index.to_numpy()) for part in (kept, dropped[dropped["rows"] > 0])])
        return both.groupby(level=0).sum()

    @property
    def trials(self) -> np.ndarray | None:
        """(n,): the requests that each row counts, unless each is one."""
        column = self.optional("trials")
        return None if column is None or (column == 1).all() else column.to_numpy(float)

    @property
    def rates_differ(self) -> bool:
        """Whether some prompts are rated more often than others, by Pearson's test."""
        rows = self.counts["rows"]
        rated = self.counts["rated"]
        rate = rated.sum() / rows.sum()
        if rate == 1 or len(rows) == 1:
            return False
        return bool(chdtrc(len(rows) - 1, ((rated - rate * rows) ** 2 / (rows * rate * (1 - rate))).sum()) < _RISK)

    @property
    def weight(self) -> np.ndarray | None:
        """(n,): how many requests each row stands for, unless all stand for one."""
        given = self.optional("weight")
        implied = self._implied_weight()
        return implied if given is None else as_numbers(given).to_numpy() * (1 if implied is None else implied)

    def _implied_weight(self) -> np.ndarray | None:
        """By counting trials, or by dropping unrated rows."""
        if self.unrated.empty:
            return self.trials
        rows = self.counts["rows"]
        rated = self.counts["rated"]
        overall = rows.sum() / rated.sum()
        if not self.rates_differ:
            return np.full(len(self.table), overall)
        return as_text(self.prompt).map((rows + _PRIOR_RATINGS * overall) / (rated + _PRIOR_RATINGS)).to_numpy(float)

    @property
    def guardrails(self) -> dict[str, str]:
        """The goal's, with what is better for each.

        Where blanks count as 0 beside real ratings of 0, a prompt can win just by being rated more. If rates differ,
        the reward's own column is therefore one too: that is its mean among the rated rows.
        """
        blurred = not self.rated.all() and (self.reward[self.rated] == 0).any() and self.rates_differ
        own = {self.names["reward"]: "lower" if self.goal.minimise else "higher"} if blurred else {}
        return own | self.goal.guardrails

    def for_guardrail(self, name: str) -> tuple["LogTable", np.ndarray]:
        """All rows that have that column, rated or not, with it as the reward. Also each one's place here, or -1."""
        whole = pd.concat([self.table, self.unrated])
        place = np.r_[np.arange(len(self.table)), np.full(len(self.unrated), -1)]
        index: Any = whole.index
        order = np.lexsort(index.codes[::-1] if index.nlevels > 1 else [index])
        whole = whole.iloc[order]
        place = place[order]
        kept = (as_numbers(whole[name]).notna() & as_text(whole[self.names["prompt"]]).notna()).to_numpy()
        if not kept.any():
            raise ValueError(f"the guardrail {name!r} has no values")
        table = whole[kept]
        guarded = replace(
            self,
            table=table,
            names=self.without_sentences().names | {"reward": name},
            prompt=as_text(table[self.names["prompt"]], verbatim=True),
            reward=as_numbers(table[name]),
            propensity=None if self.propensity is None else as_numbers(table[self.names["propensity"]], required=True),
            times=None if self.times is None else read_times(table[self.names["time"]], named=True),
            goal=Goal(minimise=self.guardrails[name] == "lower"),
            rated=pd.Series(True, table.index),
            unrated=whole[~kept],
        )
        return guarded, place[kept]
