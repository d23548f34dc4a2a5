"""Judging a policy on rows that it did not learn from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offline_prompts.logs import LoggedDataset
from offline_prompts.tables.featuriser import Featuriser
from offline_prompts.tables.layout import Layout, open_logs
from offline_prompts.tables.log_table import LogTable
from offline_prompts.tables.reading import Source
from offline_prompts_learners.data import Data
from offline_prompts_learners.evaluation.ab_table import ABTable
from offline_prompts_learners.evaluation.judgement import Judgement, judge
from offline_prompts_learners.evaluation.planning import next_step
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.evaluation.trial import Arm, Trial
from offline_prompts_learners.methods.auto import MIN_ROWS
from offline_prompts_learners.methods.contenders import Contender
from offline_prompts_learners.models.reward import FittedModel
from offline_prompts_learners.models.reward.predictions import Predictions
from offline_prompts_learners.product.chooser import Chooser
from offline_prompts_learners.product.comparing import (
    Baseline,
    Familiar,
    among_other_prompts,
    guardrail_gains,
    in_teams_terms,
)
from offline_prompts_learners.product.notes import caveats
from offline_prompts_learners.product.parts import Parts, pooled
from offline_prompts_learners.product.wording import Wording


@dataclass(frozen=True, kw_only=True)
class Assessment(Judgement):
    """A saved policy against what runs in newer logs. `rows_seen_before` were left out."""

    rows: int
    rows_seen_before: int
    notes: list[str]
    summary: list[str]


class Tested(NamedTuple):
    """`fair` is whether the rows were of users whom the policy had not learned from."""

    judged: Judgement
    study: Study
    fair: bool


def evaluate_logs(
    policy: str | Path | Chooser,
    logs: Source | Sequence[Source],
    *,
    control: str | None = None,
    against: str | Path | Chooser | None = None,
    seed: int = 0,
    **columns: Any,
) -> Assessment:
    """Estimates a saved policy's gain on rows that it has not seen. Columns, filters and goals default to its own."""
    chooser = policy if isinstance(policy, Chooser) else Chooser.load(policy)
    baseline = Baseline.of(control, against)
    featuriser = chooser.featuriser
    try:
        table = open_logs(logs, Layout(**{**_defaults(featuriser, columns), "user": [], "query": []}), featuriser.names)
    except ValueError as error:
        if "join_on" in featuriser.joining and columns.get("feedback") is None:
            raise ValueError(
                f"{error}. The policy's rewards came from a second table: give it as `feedback=`"
            ) from None
        raise
    if table.served:  # It may have been written under other versions too.
        featuriser = featuriser.with_prompts(table.prompts)
    seen, certain = Familiar.rows_seen(featuriser, table)
    if (~seen).sum() < MIN_ROWS:
        raise ValueError(
            f"{seen.sum()} of these {len(seen)} rows are ones the policy was trained on, and a fair test "
            f"needs at least {MIN_ROWS} newer rows"
        )
    parts = Parts(table, seed, featuriser)
    judgements = []
    returning = []
    fair = True
    rows = 0
    for part, own_seen in zip(parts, parts.split(seen), strict=True):
        tested = None  # Frees the last part's features.
        dataset = featuriser.dataset(part.without_sentences())
        familiar = Familiar.of(featuriser, dataset, own_seen, certain)
        tested = judge_on(chooser, part, dataset, baseline, seed, familiar)
        judgements.append(tested.judged)
        returning.append(familiar.returning)
        fair = fair and tested.fair
        rows = rows + len(tested.study.data)
    assert tested is not None
    judged = in_teams_terms(together(judgements, parts, tested.study), _newer(table, seen))
    words = Wording(judged, table, tested.study, baseline, "the policy", parts=len(parts))
    familiar = Familiar(seen, parts.in_order(returning), certain)
    return Assessment(
        **vars(judged),
        rows=rows,
        rows_seen_before=len(seen) - rows,
        notes=caveats(words) + familiar.notes(fair) + words.advice,
        summary=words.summary,
    )


def _newer(table: LogTable, seen: np.ndarray) -> LogTable:
    """A log folder's rows from after the last that was `seen`, rated or not. Any other table stays whole."""
    if not (table.served and seen.any()):
        return table
    time = table.served.own["time"]
    return table.take(~seen, (table.unrated[time] > table.table[time][seen].max()).to_numpy())


def judge_on(
    chooser: Chooser, table: LogTable, dataset: LoggedDataset, baseline: Baseline, seed: int, familiar: Familiar | None
) -> Tested:
    """On the `table`, whose features are in `dataset`, less any `familiar` rows."""
    kept = np.ones(len(dataset), bool) if familiar is None else ~(familiar.seen | familiar.returning)
    fair = bool(kept.sum() >= MIN_ROWS)
    if familiar is not None and not fair:
        kept = ~familiar.seen
    dataset = dataset if kept.all() else dataset[kept]
    study = Study.of(Data.of(dataset), seed)
    # A policy of format 1 has no record of its users, who may be these.
    if chooser.featuriser.seen_units is None and study.data.design.randomised_by in ("user", "features"):
        fair = False

    knows_all = dataset.n_prompts == len(chooser.prompts)

    def arm_of(rows: LoggedDataset, place: np.ndarray | None = None) -> Arm:
        arm = Contender(chooser.policy).arm(rows) if knows_all else Arm(among_other_prompts(chooser, rows.obs, rows))
        return arm if fair else replace(arm, rows=np.zeros(len(rows), bool))

    rival = baseline.arm_in(table.table[kept], dataset, baseline.fair_rows(table)[kept])
    # The policy's own model takes noise out of the estimate, and it has not seen these rows.
    model = chooser.policy.model
    predictions = Predictions.of(study.data, model) if knows_all and isinstance(model, FittedModel) else None
    trial = Trial(ABTable(study), seed, predictions)
    judged = judge(
        trial, arm_of(dataset), baseline.control_in(dataset), rival, baseline.holdout_in(table, dataset, kept)
    )
    featuriser = chooser.featuriser.with_prompts(dataset.prompt_text or [])
    guardrails = guardrail_gains(table, featuriser, arm_of, baseline, seed, ~kept)
    return Tested(replace(judged, guardrails=guardrails), study, fair)


def together(judgements: list[Judgement], parts: Parts, study: Study, rivals: int = 1) -> Judgement:
    """From one for each of the `parts`. The `study` is of any of them."""
    if len(parts) == 1:
        return judgements[0]
    judged = pooled(judgements, all(map(parts.independent, judgements)), rivals)
    return replace(judged, next_step=next_step(judged.gain, study.data, len(parts)))


def _defaults(featuriser: Featuriser, columns: dict[str, Any]) -> dict[str, Any]:
    """The `columns`, with the policy's filters and rules for feedback, and its goal unless they name a reward."""
    joining = {name: value for name, value in featuriser.joining.items() if name != "join_on"}
    if columns.get("feedback") is not None:
        joining = featuriser.joining
    given = {"where": featuriser.where, **joining} | {
        name: value for name, value in columns.items() if value is not None
    }
    goal = featuriser.goal
    if goal is None or columns.get("reward") not in (None, featuriser.names["reward"]):
        return given
    return {"minimise": goal.minimise, "cost": goal.cost, "guardrail": goal.guardrails} | given
