"""Learning and choosing. Each takes files or DataFrames, and `columns` as in `Layout`."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.checks import within
from offline_prompts.tables.allowed import PromptIndex
from offline_prompts.tables.cells import identity
from offline_prompts.tables.columns import as_text
from offline_prompts.tables.features import DEFAULT_ENCODER
from offline_prompts.tables.featuriser import Featuriser
from offline_prompts.tables.layout import Layout, open_logs
from offline_prompts.tables.log_table import LogTable
from offline_prompts.tables.reading import Source
from offline_prompts.tables.rendered import refuse_rendered_prompts
from offline_prompts.units import assignments
from offline_prompts_learners.evaluation.study import OwnLogs, Study
from offline_prompts_learners.methods.auto import AutoLearner
from offline_prompts_learners.methods.report import Report
from offline_prompts_learners.product import audiences, folder, report, versions
from offline_prompts_learners.product.chooser import Chooser
from offline_prompts_learners.product.comparing import Baseline, guardrail_gains, in_teams_terms
from offline_prompts_learners.product.notes import caveats
from offline_prompts_learners.product.other_parts import with_other_parts
from offline_prompts_learners.product.parts import WHOLE_ROWS, Parts
from offline_prompts_learners.product.scorer import Scorer
from offline_prompts_learners.product.scorer_fit import fit_scorer
from offline_prompts_learners.product.wording import Wording, quoted


@dataclass(frozen=True)
class Learned:
    """`summary` is the decision in a sentence, then any guardrails. The last note has any next step.

    `replaced` is the version that the folder held before, if it was another and is whole.
    """

    chooser: Chooser
    report: Report
    notes: list[str]
    summary: list[str]
    replaced: str | None = None


def learn(
    logs: Source | Sequence[Source],
    out: str | Path | None = None,
    *,
    prompts: Sequence[str] | None = None,
    retired: str | Collection[str] | None = None,
    control: str | None = None,
    against: str | Path | Chooser | None = None,
    encoder: str = DEFAULT_ENCODER,
    explore: float | None = None,
    seed: int = 0,
    force: bool = False,
    **columns: Any,
) -> Learned:
    """Learns a policy, and saves it with its HTML report in the folder `out`, if given.

    `prompts` lists the candidates, by default those logged. `retired` ones teach, and are never served. The baseline
    is the saved policy `against`, or the prompt `control`, or else whatever chose the latest rows' prompts. The policy
    explores where the doubt is, or gives the share `explore` a uniform prompt, and the report counts the cost.
    Only `force` replaces a folder's policy, which is then kept for `rollback`.
    """
    if explore is not None:
        within("explore", explore, 0, 1)
    if out is not None:
        folder.check_free(out, force)
    baseline = Baseline.of(control, against)
    whole = open_logs(logs, Layout(**columns))
    if len(whole.table) > WHOLE_ROWS and against is None:  # Another policy may read other columns.
        whole.drop_unused()
    parts = Parts(whole, seed)
    if prompts is None:
        refuse_rendered_prompts(whole)
    several = isinstance(retired, Collection) and not isinstance(retired, str)
    never_served = [] if retired is None else list(retired) if several else [retired]
    never_served, on_retired = (never_served, []) if retired is not None else _still_retired(whole, prompts)
    candidates, only_in_baseline = baseline.candidates(whole, prompts, never_served)
    table = parts[0]
    featuriser = Featuriser.fit(table, whole.prompts if candidates is None else candidates, encoder)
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
    fit = learner.fit_in_full(
        dataset,
        unrated=featuriser.unrated(table),
        own_logs=_own_logs(table, index),
        holdout=baseline.holdout_in(table, dataset),
    )
    study = fit.trial.study
    chooser = Chooser(featuriser, fit.chosen.policy, scorer=_scorer(table, featuriser, study, seed))
    guardrails = guardrail_gains(table, featuriser, fit.chosen.arm_among, baseline, seed)
    result = replace(learner.report_, guardrails=guardrails)
    notes = on_retired + audiences.withheld(chooser, table, dataset)
    if not fair.all():
        notes.append(f"The saved policy may have learned from {(~fair).sum()} of these rows, which would flatter it.")
    if unlogged := len(set(range(dataset.n_prompts)) - {*np.unique(dataset.action), *retiring}):
        lacking = "logged" if table.unrated.empty else "rated"
        notes.append(f"{unlogged} candidate prompts were never {lacking}. Only exploration will try them.")
    shown = report.Sample.of(table, dataset, fit)
    if len(parts) > 1:
        notes.append(f"The models learned from a random {len(dataset):,} of the rows. The verdict is from all of them.")
        del table, dataset, fit, learner, study  # The other parts need their memory.
        result, study = with_other_parts(chooser, result, parts, baseline, seed)

    result = in_teams_terms(result, whole)
    words = _wording(result, whole, study, baseline, chooser, len(parts))
    notes = caveats(words) + notes
    stored = folder.tied_together(featuriser, chooser.policy, chooser.scorer)
    replaced = None
    if out is not None:
        replaced = versions.save(out, stored, report.page(result, words, notes, chooser, shown), force)
    chooser = Chooser(featuriser, stored.policy, scorer=stored.scorer)
    return Learned(chooser, result, notes + words.advice, words.summary, replaced)


def _still_retired(table: LogTable, listed: Sequence[str] | None) -> tuple[list[Any], list[str]]:
    """The logged prompts that a log folder's live policy has retired and that are not `listed` again, and a note."""
    retired = table.served.policy().get("retired", []) if table.served else []
    if not retired:
        return [], []
    wanted = set(map(identity, retired)) - set(map(identity, listed or ()))
    found = [text for text in table.prompts if identity(text) in wanted]
    return found, [f"Retired, as in the live policy: {', '.join(map(quoted, found))}."] * bool(found)


def _own_logs(table: LogTable, index: PromptIndex) -> OwnLogs | None:
    """None unless every row is from a log folder."""
    if table.served is None or table.table[table.served.own["version"]].hasnans:
        return None
    withheld = np.zeros((len(table.table), len(index.prompts)), bool)
    if (column := table.table.get(table.served.own["withheld"])) is not None:
        cells = column.reset_index(drop=True).dropna().explode()
        places = index.places(cells)
        withheld[cells.index[places >= 0], places[places >= 0]] = True
    return OwnLogs(withheld, table.every_attribute)


def _wording(
    result: Report, table: LogTable, study: Study, baseline: Baseline, chooser: Chooser, parts: int
) -> Wording:
    if result.personalised:
        return Wording(result, table, study, baseline, "the personalised policy", parts=parts)
    audience = "for everyone" if study.data.offered is None else "wherever it may be served"
    policy = f"{quoted(chooser.prompts[result.best_single])} {audience}"
    return Wording(result, table, study, baseline, policy, result.best_single, parts)


def _scorer(table: LogTable, featuriser: Featuriser, study: Study, seed: int) -> Scorer | None:
    """Of the metric in its own direction."""
    written = table.optional("sentence")
    if written is None or not featuriser.sentence:
        return None
    data = study.data.with_rewards(table.metric)
    return fit_scorer(data, as_text(written), featuriser.encode, seed, study.two_way.stratum)


def choose(
    policy: str | Path,
    requests: Source,
    *,
    allowed: str | None = None,
    key: str | None = None,
    explore: float | None = None,
    seed: int | None = None,
    encoder: str | None = None,
) -> pd.DataFrame:
    """The requests with a `prompt` and its `propensity` each. To serve one at a time, keep a `Chooser`."""
    return Chooser.load(policy, explore, seed, encoder).choose_all(requests, allowed, key)
