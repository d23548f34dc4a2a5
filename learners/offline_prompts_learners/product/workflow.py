"""Learning, evaluating and choosing. Each takes files or DataFrames, and `columns` as in `Layout`."""

import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.checks import within
from offline_prompts.logs import LoggedDataset
from offline_prompts.storage import replacing
from offline_prompts.tables.allowed import PromptIndex
from offline_prompts.tables.columns import as_text
from offline_prompts.tables.features import DEFAULT_ENCODER
from offline_prompts.tables.featuriser import FEATURISER_FILE, Featuriser
from offline_prompts.tables.layout import Layout, Source, open_logs
from offline_prompts.tables.log_table import LogTable
from offline_prompts.units import assignments
from offline_prompts_learners.data import Data
from offline_prompts_learners.evaluation.ab_table import ABTable
from offline_prompts_learners.evaluation.judgement import Judgement, judge
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.evaluation.trial import Arm, Trial
from offline_prompts_learners.methods.auto import MIN_ROWS, AutoLearner
from offline_prompts_learners.methods.contenders import Contender
from offline_prompts_learners.methods.report import Report
from offline_prompts_learners.models.reward import FittedModel
from offline_prompts_learners.models.reward.predictions import Predictions
from offline_prompts_learners.policies import POLICY_FILE
from offline_prompts_learners.product import audiences, report
from offline_prompts_learners.product.chooser import Chooser
from offline_prompts_learners.product.comparing import Baseline, Familiar, guardrail_gains, in_teams_terms
from offline_prompts_learners.product.notes import caveats
from offline_prompts_learners.product.scorer import SCORER_FILE, Scorer
from offline_prompts_learners.product.scorer_fit import fit_scorer
from offline_prompts_learners.product.wording import Wording, quoted

REPORT_FILE = "report.html"


@dataclass(frozen=True)
class Learned:
    """`summary` is the decision in a sentence, then any guardrails. The last note has any next step."""

    chooser: Chooser
    report: Report
    notes: list[str]
    summary: list[str]


@dataclass(frozen=True, kw_only=True)
class Assessment(Judgement):
    """A saved policy against what runs in newer logs. `rows_seen_before` were left out."""

    rows: int
    rows_seen_before: int
    notes: list[str]
    summary: list[str]


def learn(
    logs: Source | Sequence[Source],
    out: str | Path | None = None,
    *,
    prompts: Sequence[str] | None = None,
    retired: str | Collection[str] | None = None,
    control: str | None = None,
    against: str | Path | Chooser | None = None,
    encoder: str = DEFAULT_ENCODER,
    explore: float = 0.05,
    seed: int = 0,
    force: bool = False,
    **columns: Any,
) -> Learned:
    """Learns a policy, and saves it with its HTML report in the folder `out`, if given.

    `prompts` lists the candidates, by default those logged. `retired` ones teach, and are never served. The baseline
    is the saved policy `against`, or the prompt `control`, or else whatever chose the latest rows' prompts. The report
    counts the cost of `explore`. Only `force` replaces a folder, and only one that holds nothing but an earlier policy.
    """
    within("explore", explore, 0, 1)
    _check_free(out, force)
    baseline = Baseline.of(control, against)
    table = open_logs(logs, Layout(**columns))
    several = isinstance(retired, Collection) and not isinstance(retired, str)
    never_served = [] if retired is None else list(retired) if several else [retired]
    candidates, only_in_baseline = baseline.candidates(table, prompts, never_served)
    featuriser = Featuriser.fit(table, candidates, encoder)
    dataset = featuriser.dataset(table)
    featuriser.seen_units = assignments(dataset)

    index = PromptIndex(featuriser.prompts)
    retiring = [index.place(prompt, "retired") for prompt in [*never_served, *only_in_baseline]]
    fair = baseline.fair_rows(table)
    learner = AutoLearner(
        seed=seed,
        explore=explore,
        control=baseline.control_in(dataset),
        against=baseline.arm_in(table.table, dataset, fair),
        retired=retiring,
        progress=sys.stderr.isatty(),
    )
    fit = learner.fit_in_full(dataset, unrated=featuriser.unrated(table))
    chooser = Chooser(featuriser, fit.chosen.policy, scorer=_scorer(table, featuriser, fit.trial.study, seed))
    result = in_teams_terms(
        learner.report_, table, guardrail_gains(table, featuriser, fit.chosen.arm_among, baseline, seed)
    )

    single = quoted(chooser.prompts[result.best_single])
    policy = "the personalised policy" if result.personalised else f"{single} for everyone"
    if not result.personalised and fit.trial.study.data.offered is not None:
        policy = f"{single} wherever it may be served"
    words = Wording(
        result, table, fit.trial.study, baseline, policy, None if result.personalised else result.best_single
    )
    notes = caveats(words) + audiences.withheld(chooser, table, dataset)
    if not fair.all():
        notes.append(f"The saved policy may have learned from {(~fair).sum()} of these rows, which would flatter it.")
    if unlogged := len(set(range(dataset.n_prompts)) - {*np.unique(dataset.action), *retiring}):
        lacking = "logged" if table.unrated.empty else "rated"
        notes.append(f"{unlogged} candidate prompts were never {lacking}. Only exploration will try them.")
    if out is not None:
        with replacing(out) as new:
            chooser.policy.save(new)
            featuriser.save(new)
            if chooser.scorer is not None:
                chooser.scorer.save(new)
            (new / REPORT_FILE).write_text(report.page(result, words, notes, chooser, dataset, fit), "utf-8")
            _check_free(out, force)
    return Learned(chooser, result, notes + words.advice, words.summary)


def _scorer(table: LogTable, featuriser: Featuriser, study: Study, seed: int) -> Scorer | None:
    """Of the metric in its own direction."""
    written = table.optional("sentence")
    if written is None or not featuriser.sentence:
        return None
    data = study.data.with_rewards(table.metric)
    return fit_scorer(data, as_text(written), featuriser.encode, seed, study.two_way.stratum)


def evaluate_logs(
    policy: str | Path | Chooser,
    logs: Source | Sequence[Source],
    *,
    control: str | None = None,
    against: str | Path | Chooser | None = None,
    seed: int = 0,
    **columns: Any,
) -> Assessment:
    """Estimates a saved policy's gain on rows that it has not seen. Columns and goals default to its own."""
    chooser = policy if isinstance(policy, Chooser) else Chooser.load(policy)
    baseline = Baseline.of(control, against)
    featuriser = chooser.featuriser
    table = open_logs(logs, Layout(**{**_with_goal(featuriser, columns), "user": [], "query": []}), featuriser.names)
    dataset = featuriser.dataset(table.without_sentences())
    familiar = Familiar.of(featuriser, table, dataset)
    if (~familiar.seen).sum() < MIN_ROWS:
        raise ValueError(
            f"{familiar.seen.sum()} of these {len(dataset)} rows are ones the policy was trained on, and a fair test "
            f"needs at least {MIN_ROWS} newer rows"
        )
    kept = ~(familiar.seen | familiar.returning)
    fair = kept.sum() >= MIN_ROWS
    kept = kept if fair else ~familiar.seen
    dataset = dataset[kept]
    study = Study.of(Data.of(dataset), seed)
    # A policy of format 1 has no record of its users, who may be these.
    fair = fair and not (featuriser.seen_units is None and study.data.design.randomised_by in ("user", "features"))

    def arm_of(rows: LoggedDataset, place: np.ndarray | None = None) -> Arm:
        arm = Contender(chooser.policy).arm(rows)
        return arm if fair else replace(arm, rows=np.zeros(len(rows), bool))

    rival = baseline.arm_in(table.table[kept], dataset, baseline.fair_rows(table)[kept])
    # The policy's own model takes noise out of the estimate, and it has not seen these rows.
    model = chooser.policy.model
    trial = Trial(ABTable(study), seed, Predictions.of(study.data, model) if isinstance(model, FittedModel) else None)
    judged = judge(trial, arm_of(dataset), baseline.control_in(dataset), rival)
    judged = in_teams_terms(judged, table, guardrail_gains(table, featuriser, arm_of, baseline, seed, ~kept))
    words = Wording(judged, table, study, baseline, "the policy")
    return Assessment(
        **vars(judged),
        rows=len(dataset),
        rows_seen_before=int((~kept).sum()),
        notes=caveats(words) + familiar.notes(fair) + words.advice,
        summary=words.summary,
    )


def _with_goal(featuriser: Featuriser, columns: dict[str, Any]) -> dict[str, Any]:
    """The `columns`, with the goal that the policy learned for, unless they name another reward."""
    goal = featuriser.goal
    if goal is None or columns.get("reward") not in (None, featuriser.names["reward"]):
        return columns
    given = {name: value for name, value in columns.items() if value is not None}
    return {"minimise": goal.minimise, "cost": goal.cost, "guardrail": goal.guardrails} | given


def choose(
    policy: str | Path,
    requests: Source,
    *,
    allowed: str | None = None,
    explore: float | None = None,
    seed: int | None = None,
) -> pd.DataFrame:
    """The requests with a `prompt` and its `propensity` each. To serve one at a time, keep a `Chooser`."""
    return Chooser.load(policy, explore, seed).choose_all(requests, allowed)


def _check_free(out: str | Path | None, force: bool) -> None:
    if out is None or not os.path.exists(out):
        return
    if not os.path.isdir(out) or set(os.listdir(out)) - {POLICY_FILE, FEATURISER_FILE, SCORER_FILE, REPORT_FILE}:
        raise ValueError(f"{out} exists and holds more than a policy: choose another folder")
    if os.listdir(out) and not force:
        raise ValueError(f"{out} already holds a policy: pass `force=True` to replace it")
