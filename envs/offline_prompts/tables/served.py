"""A log folder's events as a table: a row for each decision, with its attributes and its feedback."""

import fnmatch
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.tables.columns import NOTES, TEXT, as_numbers, plain_name, refuse, squashed
from offline_prompts.tables.files.events import Events
from offline_prompts.tables.files.frames import numbered, stacked
from offline_prompts.tables.privacy import EMAIL
from offline_prompts.tables.readings import kind_of
from offline_prompts.tables.times import USUAL_NAMES

SERVED = "served"  # In a table's `attrs`: its `Served`.
_OWN = (
    *("id", "time", "key", "prompt", "propensity", "version", "allowed", "holdout", "holdout_share"),
    *("reward", "sentence", "sampling_weight"),
)
_ROLES = {"user_id": "key", "weight": "sampling_weight"}  # Any other goes by its own name.
_NO_FEATURES = {squashed(name) for name in (*USUAL_NAMES, "user_id")}


@dataclass(frozen=True)
class Served:
    """What the columns are. `own` has those that the server wrote, which get a prefix if an attribute has their name.

    `policies` has what was logged of each version.
    """

    own: dict[str, str]
    attributes: list[str]
    metrics: list[str]
    policies: dict[str, dict[str, Any]]

    def column_for(self, role: str) -> str:
        """The name that it has if it is there."""
        return self.own[_ROLES.get(role, role)]

    def features(self, table: pd.DataFrame) -> tuple[list[str], list[str]]:
        """The user's and the query's: every attribute but for times, the user's id, and lists."""
        user: list[str] = []
        query: list[str] = []
        for name in sorted(set(self.attributes) & set(table), key=plain_name):
            column = table[name]
            has_lists = column.dtype == object and bool({list, dict} & set(map(type, column)))
            if not (has_lists or squashed(name) in _NO_FEATURES or EMAIL.search(name) or column.isna().all()):
                is_query = fnmatch.fnmatchcase(plain_name(name), "query*") or kind_of(column) == "text"
                (query if is_query else user).append(name)
        return user, query


def missing_means(reward: pd.Series) -> str:
    """If every reward that came is the same, as with clicks, then no feedback is the other outcome."""
    values = as_numbers(reward).dropna()
    return "zero" if values.nunique() == 1 and values.iloc[0] != 0 else "drop"


def as_table(events: Events, repeated: str | None) -> pd.DataFrame:
    """Oldest first. Of several feedbacks each field's latest counts, but for rewards `repeated` may say otherwise."""
    decisions, attributes = _in_order(stacked(events.decisions), stacked(events.attributes), unique="id")
    if decisions.empty:
        raise ValueError("the log folder has no decisions yet")
    feedback, metrics = _in_order(stacked(events.feedback), stacked(events.metrics))
    place = pd.Index(decisions["id"]).get_indexer(feedback["id"])

    def by_decision(column: pd.Series, how: str = "last") -> pd.Series:
        wanted = (place >= 0) & column.notna().to_numpy()
        return column[wanted].groupby(place[wanted]).agg(how).reindex(decisions.index)

    rewards = feedback.get("reward", pd.Series(np.nan, feedback.index)).rename("reward")
    decisions["reward"] = by_decision(as_numbers(rewards), repeated or "last")
    if "sentence" in feedback:
        decisions["sentence"] = by_decision(feedback["sentence"].astype(TEXT))

    taken = set(map(squashed, attributes))
    own = {name: _free(name, taken) for name in _OWN}
    measured = {_free(name, taken): by_decision(metrics[name]) for name in metrics}
    known = decisions[[name for name in _OWN if name in decisions and (name == "reward" or decisions[name].count())]]
    table = numbered(pd.concat([known.rename(columns=own), attributes], axis=1).assign(**measured))
    policies = {str(policy["version"]): policy for policy in events.policies}
    table.attrs = {SERVED: Served(own, list(attributes), list(measured), policies), NOTES: []}
    if unmatched := int((place < 0).sum()):
        table.attrs[NOTES].append(f"{unmatched} of {len(feedback)} feedbacks are for no decision in these logs.")
    if events.torn:
        table.attrs[NOTES].append(f"{events.torn} unfinished line(s) were skipped. No client had an answer to those.")
    return table


def _in_order(own: pd.DataFrame, given: pd.DataFrame, unique: str | None = None) -> list[pd.DataFrame]:
    """Both tables by the first one's time, without the copies that shipping a file twice leaves."""
    if own.empty:
        return [pd.DataFrame({"id": pd.Series([], dtype=TEXT)}), given]
    written = own["time"].astype(TEXT)
    own = own.assign(
        id=own["id"].astype(TEXT), time=pd.to_datetime(written, format="ISO8601", utc=True, errors="coerce")
    )
    refuse(written, own["time"].isna(), "{} is not a time")
    copies = own.duplicated(unique) if unique else pd.concat([own, given], axis=1, ignore_index=True).duplicated()
    order = own["time"][~copies].sort_values(kind="stable").index
    return [table.loc[order].reset_index(drop=True) for table in (own, given)]


def _free(name: str, taken: set[str]) -> str:
    """A name that is not `taken`, and is from now on."""
    while squashed(name) in taken:
        name = f"logged_{name}"
    taken.add(squashed(name))
    return name
