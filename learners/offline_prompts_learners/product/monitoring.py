"""Whether shipping helped: the live policy against the holdout, from a log folder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from offline_prompts.checks import one_of
from offline_prompts.tables.columns import NOTES, as_numbers, find_column
from offline_prompts.tables.feedback import FATES, REPEATED
from offline_prompts.tables.goal import Goal, Named
from offline_prompts.tables.reading import Source, read_table
from offline_prompts.tables.served import SERVED, Served
from offline_prompts_learners.evaluation.ab_table import CONFIDENCE
from offline_prompts_learners.evaluation.sequential import against_holdout
from offline_prompts_learners.product.wording import quoted

ALL_VERSIONS = "all"


@dataclass(frozen=True)
class Outcome:
    """Its mean under the live policy and in the holdout, over that many `rows`, or None where a side has none.

    `gain` is above 0 for the better. Its bounds are None while either side has under 30 units.
    """

    name: str
    verdict: str
    live: float | None
    holdout: float | None
    gain: float | None
    lower: float | None
    upper: float | None
    rows: int


@dataclass(frozen=True)
class Status:
    """`alarm` is whether the `reward` or any of the `guardrails` is clearly worse, and `verdict` is then "worse"."""

    verdict: str
    alarm: bool
    version: str
    control: str | None
    reward: Outcome
    guardrails: list[Outcome]
    decisions: int
    held_out: int
    summary: str
    notes: list[str]


def monitor(
    logs: Source | Sequence[Source],
    *,
    version: str | None = None,
    reward: str | None = None,
    minimise: bool | None = None,
    cost: Named | None = None,
    guardrail: Named | None = None,
    missing_feedback: str | None = None,
    repeated_feedback: str | None = None,
) -> Status:
    """Compares a `version` with the holdout: by default the one that decided last, or "all" together.

    It may be called at any time, as often as one likes. The other settings are `learn`'s, and default to the policy's.
    """
    one_of("missing_feedback", missing_feedback, *FATES)
    one_of("repeated_feedback", repeated_feedback, None, *REPEATED)
    table = read_table(logs, repeated=repeated_feedback)
    served: Served | None = table.attrs.pop(SERVED, None)
    if served is None:
        raise ValueError("monitor reads a log folder that serve wrote. For other logs, use evaluate")
    version = version or served.live
    one_of("version", version, ALL_VERSIONS, *table[served.own["version"]].dropna().unique())
    own, notes = ({}, []) if reward else served.settings(None if version == ALL_VERSIONS else version)
    notes += table.attrs.pop(NOTES, [])

    metric = str(find_column(table, reward or own.get("reward", served.own["reward"])))
    minimise = own.get("minimise") if minimise is None else minimise
    goal = Goal.of(table, metric, minimise, cost or own.get("cost"), guardrail or own.get("guardrail"))
    missing = missing_feedback or own.get("missing_feedback") or served.missing_means(table, metric)
    trial = _Trial(table, served, version, risk=(1 - CONFIDENCE) / (1 + len(goal.guardrails)))

    values = as_numbers(table[metric])
    if lacking := values[trial.held.index].isna().sum():
        notes.append(f"{lacking:,} of these decisions had no {metric}{FATES[missing]}.")
    has_costs = table[list(goal.cost)].notna().all(axis=1)
    values = goal.with_costs(table[has_costs], (values.fillna(0) if missing == "zero" else values)[has_costs])
    main = trial.outcome(metric, values, goal.minimise)
    guardrails = [
        trial.outcome(name, as_numbers(table[name]), better == "lower") for name, better in goal.guardrails.items()
    ]
    harmed = [one.name for one in (main, *guardrails) if one.verdict == "worse"]
    return Status(
        verdict="worse" if harmed else main.verdict,
        alarm=bool(harmed),
        version=version,
        control=trial.control,
        reward=main,
        guardrails=guardrails,
        decisions=len(trial.held),
        held_out=int(trial.held.sum()),
        summary=_summary(version, trial.control, main, harmed),
        notes=notes,
    )


class _Trial:
    """The decisions of one `version` that could have been held out."""

    def __init__(self, table: pd.DataFrame, served: Served, version: str, risk: float) -> None:
        own = served.own
        share = table.get(own["holdout_share"], pd.Series(np.nan, table.index))
        table = table[share.notna() & ((table[own["version"]] == version) | (version == ALL_VERSIONS))]
        if table.empty:
            raise ValueError(f"version {version} was served with no holdout to compare it with: serve with `control=`")
        self.risk = risk
        self.share = table[own["holdout_share"]].astype(float)
        self.held = table[own["holdout"]].astype(bool)
        # A decision with no key is a unit of its own.
        key = pd.factorize(table.get(own["key"], pd.Series(None, table.index)))[0]
        self.unit = pd.Series(np.where(key < 0, len(key) + np.arange(len(key)), key), table.index)
        self.control = " or ".join(table[own["prompt"]][self.held].unique()) or None

    def outcome(self, name: str, values: pd.Series, minimise: bool) -> Outcome:
        """From the table's rows that have `values`."""
        values = values.reindex(self.held.index).dropna()
        held, share, unit = (column[values.index].to_numpy() for column in (self.held, self.share, self.unit))
        if held.all() or not held.any():
            return Outcome(name, "unclear", None, None, None, None, None, len(values))
        found = against_holdout(values.to_numpy(), held, share, unit, self.risk)
        sign = -1 if minimise else 1
        lower = upper = None
        verdict = "unclear"
        if found.lower is not None and found.upper is not None:
            lower, upper = sorted([sign * found.lower, sign * found.upper])
            verdict = "better" if lower > 0 else "worse" if upper < 0 else "unclear"
        gain = sign * (found.live - found.held)
        return Outcome(name, verdict, found.live, found.held, gain, lower, upper, len(values))


def _summary(version: str, control: str | None, main: Outcome, harmed: list[str]) -> str:
    policy = "What has been shipped" if version == ALL_VERSIONS else f"Version {version}"
    rival = "the control" if control is None else f"the control {quoted(control)}"
    if harmed:
        return f"{policy} is clearly worse than {rival} in {' and '.join(harmed)}. Roll it back."
    if main.verdict == "better":
        return f"{policy} is clearly better than {rival} in {main.name}."
    if main.lower is None:
        return f"{policy} has too little feedback to compare with {rival} yet."
    return f"{policy} is not clearly better or worse than {rival} so far."
