"""A table of logs whose columns have been found and checked."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from offline_prompts.tables.cells import identity
from offline_prompts.tables.columns import as_numbers, as_text
from offline_prompts.tables.goal import Goal
from offline_prompts.tables.readings import Reading
from offline_prompts.tables.times import Times, read_times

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

    def optional(self, role: str) -> pd.Series | None:
        return self.table[self.names[role]] if role in self.names else None

    def without_sentences(self) -> "LogTable":
        """For estimates, which then encode none."""
        return replace(self, names={role: name for role, name in self.names.items() if role != "sentence"})

    def parsed(self, name: str, rows: Any = slice(None)) -> pd.Series:
        return Reading((self.user | self.query)[name]).column(self.table[name]).iloc[rows]

    @property
    def prompts(self) -> list[str]:
        """The distinct ones, rated or not, each in its commonest spelling."""
        unrated = as_text(self.unrated[self.names["prompt"]], verbatim=True).dropna().unique()
        spelling = {identity(text): text for text in (*unrated, *self.prompt.value_counts(ascending=True).index)}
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
        prompt = pd.concat([as_text(self.prompt), as_text(self.unrated[self.names["prompt"]])])
        rated = np.r_[self.rated, np.zeros(len(self.unrated), bool)]
        rows = np.ones(len(rated), int) if self.trials is None else self.trials.astype(int)
        return pd.DataFrame({"rows": rows, "rated": rows * rated}).groupby(prompt.to_numpy()).sum()

    @property
    def trials(self) -> np.ndarray | None:
        """(n,): the requests that each row counts, unless each is one."""
        column = self.optional("trials")
        return None if column is None or (column == 1).all() else column.to_numpy(float)

    @property
    def rates_differ(self) -> bool:
        """Whether some prompts are rated more often than others, by Pearson's test."""
        rows, rated = self.counts["rows"], self.counts["rated"]
        rate = rated.sum() / rows.sum()
        if rate == 1 or len(rows) == 1:
            return False
        return bool(chdtrc(len(rows) - 1, ((rated - rate * rows) ** 2 / (rows * rate * (1 - rate))).sum()) < _RISK)

    @property
    def weight(self) -> np.ndarray | None:
        """(n,): how many requests each row stands for, if it counts trials, or unrated ones were dropped."""
        if self.unrated.empty:
            return self.trials
        rows, rated = self.counts["rows"], self.counts["rated"]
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
        order = np.argsort(whole.index, kind="stable") if whole.index.dtype.kind == "i" else np.arange(len(whole))
        whole, place = whole.iloc[order], place[order]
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
