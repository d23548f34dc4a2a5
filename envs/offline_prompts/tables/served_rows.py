"""A log folder's events as a table: a row for each decision, with its attributes and its feedback."""

import numpy as np
import pandas as pd

from offline_prompts.tables.columns import NOTES, TEXT, as_numbers, find_column, refuse, squashed
from offline_prompts.tables.files.events import Events
from offline_prompts.tables.files.frames import numbered, stacked
from offline_prompts.tables.served import SERVED, Served
from offline_prompts.tables.times import USUAL_NAMES, read_times

_OWN = (
    *("id", "time", "key", "prompt", "propensity", "version", "allowed", "withheld", "holdout", "holdout_share"),
    *("reward", "sentence", "sampling_weight"),
)


def as_table(events: Events, repeated: str | None) -> pd.DataFrame:
    """Oldest first. Of several feedbacks each field's latest counts, or for rewards as `repeated` says."""
    decisions, attributes = _in_order(stacked(events.decisions), stacked(events.attributes), unique="id")
    if decisions.empty:
        raise ValueError("the log folder has no decisions yet")
    attributes = _one_spelling(attributes)
    feedback, metrics = _in_order(stacked(events.feedback), stacked(events.metrics))
    place = pd.Index(decisions["id"]).get_indexer(feedback["id"])

    def by_decision(column: pd.Series, how: str = "last") -> pd.Series:
        wanted = (place >= 0) & column.notna().to_numpy()
        return column[wanted].groupby(place[wanted]).agg(how).reindex(decisions.index)

    policies = {str(policy["version"]): policy for policy in events.policies}
    live = str(decisions["version"].iloc[-1])
    repeated = repeated or policies.get(live, {}).get("joining", {}).get("repeated_feedback")
    rewards = feedback.get("reward", pd.Series(np.nan, feedback.index)).rename("reward")
    decisions["reward"] = by_decision(as_numbers(rewards), repeated or "last")
    if "sentence" in feedback:
        decisions["sentence"] = by_decision(feedback["sentence"].astype(TEXT))

    taken = set(map(squashed, attributes))
    own = {name: _free(name, taken) for name in _OWN}
    measured = {_free(name, taken): by_decision(metrics[name]) for name in metrics}
    known = decisions[[name for name in _OWN if name in decisions and (name == "reward" or decisions[name].count())]]
    table = numbered(pd.concat([known.rename(columns=own), attributes], axis=1).assign(**measured))
    table.attrs = {SERVED: Served(own, list(attributes), list(measured), policies, live), NOTES: []}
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


def _one_spelling(attributes: pd.DataFrame) -> pd.DataFrame:
    """Names that differ only in letter case and separators are one attribute, as they are to a policy."""
    merged: dict[str, pd.Series] = {}
    for name, column in attributes.items():
        first = find_column(merged, str(name), required=False)
        merged[first or str(name)] = (
            column if first is None else merged[first].astype(object).fillna(column.astype(object))
        )
    return pd.DataFrame(merged, attributes.index, copy=False)


def from_before(earlier: pd.DataFrame, decisions: pd.DataFrame) -> pd.DataFrame:
    """A table from before the server ran, with the names of its `decisions`, and if it has no dates, an older time."""
    served: Served = decisions.attrs[SERVED]
    learned = served.policy().get("names", {})
    names = {}
    for role in ("prompt", "reward", "propensity", "sentence", "user_id", "allowed", "time"):
        usual = USUAL_NAMES if role == "time" else [role]
        if found := find_column(earlier, learned.get(role, role), *usual, required=False):
            names[found] = served.column_for(role)
    earlier = earlier.rename(columns=names)
    time = served.own["time"]
    if time in earlier and (times := read_times(earlier[time], named=True)).are_dates:
        return earlier.assign(**{time: pd.to_datetime(times.values, unit="D", utc=True).astype(decisions[time].dtype)})
    return earlier.assign(**{time: decisions[time].iloc[0] - pd.Timedelta(days=1)})
