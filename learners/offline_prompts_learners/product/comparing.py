"""From a team's table and settings to the two sides of a trial, and from its result back to the team's own terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd

from offline_prompts.logs import LoggedDataset
from offline_prompts.tables.allowed import PromptIndex
from offline_prompts.tables.cells import identity, identity_of
from offline_prompts.tables.featuriser import Featuriser
from offline_prompts.tables.log_table import LogTable
from offline_prompts.tables.overlap import seen_before
from offline_prompts.units import returning
from offline_prompts_learners.data import Data, to_tensor
from offline_prompts_learners.evaluation import Estimate
from offline_prompts_learners.evaluation.ab_table import ABTable
from offline_prompts_learners.evaluation.holdout import Holdout
from offline_prompts_learners.evaluation.judgement import Judgement
from offline_prompts_learners.evaluation.row_policy import RowPolicy
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.evaluation.trial import Arm, Trial, what_runs_now
from offline_prompts_learners.models.reward.means import PromptMeans
from offline_prompts_learners.models.reward.predictions import Predictions
from offline_prompts_learners.product.chooser import Chooser

Judged = TypeVar("Judged", bound=Judgement)


@dataclass(frozen=True)
class Familiar:
    """The rows of a table that a saved policy cannot be judged on. Both masks are (n,)."""

    seen: np.ndarray  # It learned from these very rows,
    returning: np.ndarray  # or from the same users, who still have the same prompts.
    certain: bool  # Whether `seen` can have missed none.

    @classmethod
    def of(cls, featuriser: Featuriser, logs: LoggedDataset | None, seen: np.ndarray, certain: bool) -> Self:
        """`logs` are the table as that `featuriser` reads it, if it can. The rest is from `rows_seen`."""
        kept = np.zeros(len(seen), bool)
        if logs is not None and featuriser.seen_units is not None and not seen.all():
            kept[~seen] = returning(featuriser.seen_units, logs[~seen])
        return cls(seen, kept, certain)

    @staticmethod
    def rows_seen(featuriser: Featuriser, table: LogTable) -> tuple[np.ndarray, bool]:
        """`seen` and `certain`."""
        seen = np.zeros(len(table.table), bool)
        certain = True
        older = np.ones(len(seen), bool)
        if featuriser.seen_until is not None and table.times is not None and table.times.are_dates:
            older = table.times.values <= featuriser.seen_until
            if table.served and featuriser.from_log_folder:  # Late feedback changes rows that it has seen.
                return older, True
        if older.any():
            seen[older], certain = seen_before(featuriser.seen, featuriser.fingerprints(table)[older])
        return seen, certain

    def notes(self, fair: bool) -> list[str]:
        """`fair` is whether any other users were left to test on."""
        notes = []
        if self.seen.any():
            notes.append(f"{self.seen.sum()} rows that the policy was trained on were left out.")
        if not self.certain:
            notes.append("Many rows look alike, so training rows mixed in among these may have gone unnoticed.")
        if not fair:
            notes.append("These users keep their prompts, and the policy may have learned from them. That is no test.")
        elif self.returning.any():
            notes.append(f"{self.returning.sum()} rows were left out: their users had the same prompts in training.")
        return notes


@dataclass(frozen=True)
class Baseline:
    """What a team named as running now, if anything."""

    control: Any = None
    against: Chooser | None = None

    @classmethod
    def of(cls, control: Any, against: str | Path | Chooser | None) -> Self:
        if control is not None and against is not None:
            raise ValueError("give one baseline: `control=` or `against=`")
        return cls(control, against if against is None or isinstance(against, Chooser) else Chooser.load(against))

    def candidates(
        self, table: LogTable, listed: Sequence[str] | None, retired: list[Any]
    ) -> tuple[list[str] | None, list[str]]:
        """The prompts to learn over, where None is those logged; and which of them are there for `against` alone.

        A logged prompt that is retired need not be `listed`.
        """
        if listed is None and self.against is None:
            return None, []
        logged = table.prompts
        prompts = logged if listed is None else list(listed)
        unlisted = set(map(identity_of, retired)) - set(map(identity, prompts))
        prompts = prompts + [text for text in logged if identity(text) in unlisted]
        known = set(map(identity, prompts))
        others = [] if self.against is None else [text for text in self.against.prompts if identity(text) not in known]
        return prompts + others, others

    def control_in(self, logs: LoggedDataset) -> int | None:
        if self.control is None:
            return None
        control = PromptIndex(logs.prompt_text or []).place(self.control, "control")
        if control not in logs.action:
            raise ValueError(f"the control prompt {self.control!r} has no rated rows in these logs")
        return control

    def holdout_in(self, table: LogTable, logs: LoggedDataset, kept: np.ndarray | None = None) -> Holdout | None:
        """A log folder's, if what ran there is the baseline. `logs` are the table's `kept` rows."""
        if self.control is not None or self.against is not None or table.served is None:
            return None
        chance = table.table.get(table.served.own["holdout_share"])
        (control,) = PromptIndex(logs.prompt_text or []).places(pd.Series([table.served.policy().get("control")]))
        if chance is None or control < 0:
            return None
        return Holdout(int(control), chance.fillna(0).to_numpy(float)[slice(None) if kept is None else kept])

    def fair_rows(self, table: LogTable) -> np.ndarray:
        """(n,): the rows that `against` has not learned from. None are, if that cannot be told."""
        if self.against is None:
            return np.ones(len(table.table), bool)
        featuriser = self.against.featuriser
        featuriser = featuriser.with_prompts(table.prompts) if table.served else featuriser
        readable = {identity(text) for text in table.prompt.unique()} <= set(map(identity, featuriser.prompts))
        try:
            logs = featuriser.dataset(table.without_sentences()) if readable else None
            familiar = Familiar.of(featuriser, logs, *Familiar.rows_seen(featuriser, table))
        except ValueError:
            return np.zeros(len(table.table), bool)
        return ~(familiar.seen | familiar.returning)

    def arm_in(self, table: pd.DataFrame, logs: LoggedDataset, fair: np.ndarray | None) -> Arm | None:
        """`against`, which reads the `table` in its own way, over the prompts of `logs`."""
        if (chooser := self.against) is None:
            return None
        policy = among_other_prompts(chooser, chooser.featuriser.observations(table), logs)
        return Arm(policy, unflattered=None if fair is None or fair.all() else Arm(policy, rows=fair))


def among_other_prompts(chooser: Chooser, obs: np.ndarray, logs: LoggedDataset) -> RowPolicy:
    """Its policy on `logs` that have more prompts than it knows. `obs` are those rows as it reads them."""
    index = PromptIndex(logs.prompt_text or [])
    place = np.array([index.place(prompt, "against") for prompt in chooser.prompts])

    def probs(rows: np.ndarray) -> np.ndarray:
        values = np.zeros((len(rows), logs.n_prompts), np.float32)
        allowed = None if logs.allowed is None else logs.allowed[rows][:, place]
        # A row that allowed none of its prompts keeps its own, and so counts for no gain.
        served = np.ones(len(rows), bool) if allowed is None else allowed.any(1)
        values[~served, logs.action[rows[~served]]] = 1
        values[np.ix_(served, place)] = chooser.policy.probs(
            obs[rows[served]], None if allowed is None else allowed[served]
        )
        return values

    return RowPolicy(probs)


def guardrail_gains(
    table: LogTable,
    featuriser: Featuriser,
    arm_of: Callable[[LoggedDataset, np.ndarray], Arm],
    baseline: Baseline,
    seed: int,
    left_out: np.ndarray | None = None,
) -> dict[str, Estimate]:
    """Each guardrail's change for the better, on all rows that have it, but for any of the table's that are `left_out`.

    `arm_of(logs, place)` is the new policy on those rows, given each one's place in the table, or -1.
    """
    gains = {}
    for name in table.guardrails:
        guarded, place = table.for_guardrail(name)
        kept = np.ones(len(place), bool) if left_out is None else ~np.append(left_out, False)[place]
        logs = featuriser.dataset(guarded)[kept]
        ab_table = ABTable(Study.of(Data.of(logs), seed))
        data = ab_table.study.data
        means = PromptMeans.of(data, to_tensor(ab_table.ranking(), data.device), float(data.reward_scaler.mean))
        _, now = what_runs_now(
            ab_table.study, baseline.control_in(logs), baseline.arm_in(guarded.table[kept], logs, None)
        )
        arm = arm_of(logs, place[kept])
        if holdout := baseline.holdout_in(guarded, logs, kept):
            arm = holdout.around(arm, ab_table.study)
        gains[name] = Trial(ab_table, seed, Predictions.of(data, means)).estimate(arm, now)
    return gains


def in_teams_terms(judged: Judged, table: LogTable) -> Judged:
    """With values in the metric's own direction, all of each prompt's rows, and the guardrails' say in the verdict.

    Gains stay above 0 for the better.
    """
    prompts = judged.prompts
    value = judged.value
    if table.goal.minimise:
        flip = table.oriented
        value = replace(value, value=flip(value.value), lower=flip(value.upper), upper=flip(value.lower))
        prompts = prompts.assign(
            value=flip(prompts["value"]), lower=flip(prompts["upper"]), upper=flip(prompts["lower"])
        )
    if table.is_rate:  # With time's level taken out, rewards reach beyond 0 and 1.
        prompts = prompts.assign(**{name: prompts[name].clip(0, 1) for name in ("value", "lower", "upper")})
    if not table.rated.all() or len(table.unrated) or table.trials is not None:
        counts = table.counts.reindex([identity(text) for text in prompts.index], fill_value=0)
        prompts = prompts.assign(rows=counts["rows"].to_numpy(), rated=counts["rated"].to_numpy())
    breached = any(gain.verdict == "worse" for gain in judged.guardrails.values())
    return replace(
        judged,
        verdict="unclear" if breached and judged.verdict == "better" else judged.verdict,
        value=value,
        baseline_value=table.oriented(judged.baseline_value),
        logging_value=table.oriented(judged.logging_value),
        prompts=prompts,
    )
