"""How much a policy explores when that is left to the logs, and where."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from offline_prompts_learners.data import to_tensor
from offline_prompts_learners.doubt import Doubt
from offline_prompts_learners.evaluation.ab_table import ABTable
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.methods.cross_fitting import StandIns

_UNIFORM_AT_FIRST = 0.05  # Enough for later logs to judge another policy.
# Once a policy has run, this only keeps every prompt in view. Under 1%, one would pass for withheld.
_UNIFORM_LATER = 0.0125
# New contexts keep coming, so the doubt about single ones never ends, and only this share bounds its cost.
_FOR_RIVALS_IN_CONTEXT_LATER = 0.05
_ROWS_TO_HAVE_BEEN_TRIED = 20  # For each prompt. With fewer, some have none by chance.
_CONTEXTS = 512


@dataclass(frozen=True, eq=False)
class Exploring:
    """The `uniform` share, and any doubt of a policy for everyone, and of a personalised one."""

    uniform: float
    single: Doubt | None = None
    personalised: Doubt | None = None

    @classmethod
    def by_doubt(cls, table: ABTable, stand_ins: StandIns, by_table: bool) -> Self:
        """Unless `by_table`, there are too many prompts for exploration to settle which of them is best."""
        study = table.study
        data = table.study.data
        untried = to_tensor(_added_later(table), data.device)
        if not by_table:
            tried = len(data) >= _ROWS_TO_HAVE_BEEN_TRIED * data.n_prompts
            doubt = Doubt(torch.zeros_like(untried), untried) if tried and untried.any() else None
            return cls(_UNIFORM_AT_FIRST, doubt, doubt)
        on_average = to_tensor(table.ranking_variances(), data.device).clamp(max=float(data.reward_scaler.scale) ** 2)
        in_context, between_contexts = _models_variances(study, stand_ins)
        personalised = torch.maximum(on_average, in_context)
        # One prompt for everyone may also be wrong because contexts differ, by too little to be sure of yet.
        single = Doubt((personalised + between_contexts).sqrt(), untried)
        if study.policy_has_run:
            return cls(_UNIFORM_LATER, single, Doubt(personalised.sqrt(), untried, _FOR_RIVALS_IN_CONTEXT_LATER))
        return cls(_UNIFORM_AT_FIRST, single, Doubt(personalised.sqrt(), untried))


def _added_later(table: ABTable) -> np.ndarray:
    """(n_prompts,): the unbeaten ones that missed the first period, and have fewer rows than it gave each prompt."""
    data = table.study.data
    rows = np.bincount(data.logs.action, minlength=data.n_prompts)
    at_first = np.bincount(data.logs.action[data.design.period == 0], minlength=data.n_prompts)
    beaten = np.zeros(data.n_prompts, bool)
    beaten[table.comparable] = table.beaten(np.flatnonzero(table.comparable))
    return (at_first == 0) & (rows < at_first[at_first > 0].mean()) & ~beaten & ~table.bygone


def _models_variances(study: Study, stand_ins: StandIns) -> tuple[Tensor, Tensor]:
    """Of each prompt's lead in a context, as (n_prompts,) each: by the jackknife, and from one context to another."""
    data = study.data
    obs = data.obs[:: 1 + len(data) // _CONTEXTS]
    scores = torch.stack([model.for_ranking()(obs, data.prompts) for model in stand_ins.models])
    leads = scores - scores.mean(2, keepdim=True)
    left_out = float((stand_ins.fold == 0).float().mean())
    jackknife = (leads[:-1] - leads[-1]).square().mean((0, 1)) * (1 - left_out) / max(left_out, 1 / len(data))
    return jackknife, leads[-1].var(0, correction=0)
