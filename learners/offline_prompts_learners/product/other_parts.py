"""What the other parts of large logs add to what was learned from the first."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from offline_prompts.units import assignments
from offline_prompts_learners.evaluation.judgement import Judgement
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.methods.report import Report
from offline_prompts_learners.models.reward.means import PromptMeans
from offline_prompts_learners.product.assessing import judge_on, together
from offline_prompts_learners.product.chooser import Chooser
from offline_prompts_learners.product.comparing import Baseline
from offline_prompts_learners.product.parts import Parts


def with_other_parts(
    chooser: Chooser, first: Report, parts: Parts, baseline: Baseline, seed: int
) -> tuple[Report, Study]:
    """The report from all rows, and the study of the last part. The `chooser` comes to know all rows as seen.

    A policy with one prompt for everyone is changed in place, if all rows together favour another.
    """
    featuriser = chooser.featuriser
    seen = [featuriser.seen]
    units = [np.asarray(featuriser.seen_units)]

    def judged(indices: range, record: bool) -> tuple[list[Judgement], Study]:
        judgements = []
        for index in indices:
            tested = None  # Frees the last part's features.
            part = parts[index].without_sentences()
            dataset = featuriser.dataset(part)
            if record:
                seen.append(featuriser.fingerprints(part))
                units.append(assignments(dataset))
            tested = judge_on(chooser, part, dataset, baseline, seed, None)
            judgements.append(tested.judged)
        assert tested is not None
        return judgements, tested.study

    others, study = judged(range(1, len(parts)), record=True)
    report: Any = together([first, *others], parts, study)
    if isinstance(model := chooser.policy.model, PromptMeans):
        candidates = chooser.policy.candidates.numpy()
        best, rivals = _winner(report.prompts.iloc[candidates], int(np.argmax(candidates == first.best_single)))
        judgements = [first, *others]
        if candidates[best] != first.best_single:
            model.effect[candidates[best]] = torch.nextafter(model.effect.max(), torch.tensor(torch.inf))
            del study
            judgements, study = judged(range(len(parts)), record=False)
        report = replace(
            first, **_judgement(together(judgements, parts, study, rivals)), best_single=int(candidates[best])
        )
    featuriser.seen = parts.in_order(seen)
    featuriser.seen_units = np.unique(np.concatenate(units))
    if (times := parts.whole.times) is not None and times.are_dates:
        featuriser.seen_until = float(times.values.max())
    return report, study


def _winner(table: pd.DataFrame, so_far: int) -> tuple[int, int]:
    """The place of the best prompt in the A/B table, and how many have intervals that reach its own.

    A prompt with few rows does not win by luck: the lower end of its interval must lead too.
    """
    leads = (table["lift"] > table["lift"].iloc[so_far]) & (table["lower"] > table["lower"].iloc[so_far])
    best = int(table["lift"].where(leads, -np.inf).to_numpy().argmax()) if leads.any() else so_far
    return best, max(1, int((table["upper"] >= table["lower"].iloc[best]).sum()))


def _judgement(judged: Judgement) -> dict[str, Any]:
    return {name: getattr(judged, name) for name in Judgement.__dataclass_fields__}
