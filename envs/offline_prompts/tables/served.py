"""What a log folder's columns are, and the settings that it needs no flags for."""

import fnmatch
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.tables.columns import as_numbers, find_column, plain_name, squashed
from offline_prompts.tables.privacy import EMAIL
from offline_prompts.tables.readings import Reading, kind_of
from offline_prompts.tables.times import USUAL_NAMES

SERVED = "served"  # In a table's `attrs`: its `Served`.
_ROLES = {"user_id": "key", "weight": "sampling_weight"}  # Any other goes by its own name.
_NO_FEATURES = {squashed(name) for name in (*USUAL_NAMES, "user_id")}
_FOLLOWS_TIME = 0.99  # A correlation of ranks.
_FEW_LABELS = 50
_NEARLY_ALL = 0.98
_TOP_OF_SCALE = 10


@dataclass(frozen=True)
class Served:
    """`own` has the columns that the server wrote, which get a prefix if an attribute has their name.

    `policies` has what was logged of each version, and `live` is the one that decided last.
    """

    own: dict[str, str]
    attributes: list[str]
    metrics: list[str]
    policies: dict[str, dict[str, Any]]
    live: str

    def column_for(self, role: str) -> str:
        """The name that it has if it is there."""
        return self.own[_ROLES.get(role, role)]

    def policy(self, version: str | None = None) -> dict[str, Any]:
        return self.policies.get(version or self.live, {})

    def settings(self, version: str | None = None) -> tuple[dict[str, Any], list[str]]:
        """Those of `Layout` that the policy was learned with, and notes on any metric that they lack."""
        policy = self.policy(version)
        goal = policy.get("goal") or {}
        reward = policy.get("names", {}).get("reward")
        found = {"reward": reward if reward in self.metrics else None, "minimise": goal.get("minimise")}
        found |= {name: policy.get("joining", {}).get(name) for name in ("missing_feedback", "repeated_feedback")}
        notes = []
        for setting, named in {"cost": goal.get("cost", {}), "guardrail": goal.get("guardrails", {})}.items():
            absent = [name for name in named if find_column(self.metrics, name, required=False) is None]
            notes += [f"The policy's {setting} {name!r} is left out: no feedback has that metric." for name in absent]
            found[setting] = {name: value for name, value in named.items() if name not in absent}
        return {name: value for name, value in found.items() if value}, notes

    def missing_means(self, table: pd.DataFrame, reward: str) -> str:
        """What no feedback counts as, by the rewards that came."""
        rewards = as_numbers(table[reward][table[self.own["version"]].notna()])
        values = rewards.dropna()
        if values.empty or len(values) == len(rewards):
            return "drop"
        commonest = values.mode().iloc[0]
        if commonest and (values == commonest).mean() >= _NEARLY_ALL:  # Clicks.
            return "zero"
        if values.min() > 0 and values.max() > _TOP_OF_SCALE:
            raise ValueError(
                f"every {reward} is above 0, and {rewards.isna().sum()} decisions have none. Say what that means with "
                "`missing_feedback=`: zero, as for purchases, or drop, as for ratings"
            )
        return "drop"

    def features(self, table: pd.DataFrame) -> tuple[list[str], list[str], list[str]]:
        """The user's and the query's: every attribute but for clocks, the user's id, and lists.

        Also those that are labels though they look like numbers, as a few strings such as "1.10" are.
        """
        user: list[str] = []
        query: list[str] = []
        labels = []
        for name in sorted(set(self.attributes) & set(table), key=plain_name):
            column = table[name]
            has_lists = column.dtype == object and bool({list, dict} & set(map(type, column)))
            if has_lists or squashed(name) in _NO_FEATURES or EMAIL.search(name) or column.isna().all():
                continue
            kind = kind_of(column)
            if kind == "number" and column.nunique() <= _FEW_LABELS and column.dropna().map(type).eq(str).any():
                labels.append(name)
            elif kind in ("number", "date") and _is_a_clock(Reading.fit(column, kind).column(column)):
                continue
            (query if kind == "text" or fnmatch.fnmatchcase(plain_name(name), "query*") else user).append(name)
        return user, query, labels


def _is_a_clock(values: pd.Series) -> bool:
    """Whether they rise with the rows, which are oldest first."""
    ranks = values.dropna().rank()
    return ranks.nunique() > _FEW_LABELS and bool(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] > _FOLLOWS_TIME)
