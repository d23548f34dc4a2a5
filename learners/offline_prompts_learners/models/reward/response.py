"""The rewards as the joint model fits them: by least squares, or for clicks by Newton steps that are each that."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from offline_prompts_learners.data import Data, to_tensor
from offline_prompts_learners.models.sentences.recurring import distinct_queries
from offline_prompts_learners.nn.mixed import MixedModel, Response

_MIN_RATE = 1e-3  # Keeps a row's working response finite.
_MAX_MOVE = 1.25  # In log-odds.
_NEWTON_STEPS = 4  # After the first.
_STEPS_PER_NEWTON_STEP = 10
_SKEWED = 1.0
_PROMPTS_TO_COMPARE_RANKS = 8
_MAX_RANK_SHARE = 0.8
_ROWS_TO_HALVE_RANKS = 400  # For each prompt.
_MIN_ORIGINALS = 100  # Fewer distinct rows are segments whose rewards hardly vary, and not copies.
_COPIES_VARIANCE = 0.1  # Repeats that differ by less than this share of the rewards' variance tell nothing new.


@dataclass(frozen=True, eq=False)
class Rewards:
    """`value` and `weight` are (n, 1). For clicks, a score s stands for log-odds of `log_odds` + `unit` * s.

    Either way, a row's noise has a variance of about 1 in the units of the score. `original` (n,) labels rows that
    repeat one observation, as when a fixed judge sees the same answer to the same query again.
    """

    value: Tensor
    weight: Tensor
    original: Tensor | None
    log_odds: float | None = None
    unit: float = 1.0

    @classmethod
    def of(cls, data: Data, temper: bool = True) -> Self:
        weight = torch.ones_like(data.reward) if data.weight is None else data.weight
        original = _originals(data)
        if original is not None:
            weight = weight / original.bincount()[original]
        if data.logs.reward_type != "binary" or not data.reward.any():
            return cls((_tempered(data) if temper else data.reward)[:, None], weight[:, None], original)
        clicks = to_tensor(data.logs.reward, data.device).float()
        rate = (weight @ clicks / weight.sum()).clamp(_MIN_RATE, 1 - _MIN_RATE)
        return cls(clicks[:, None], weight[:, None], original, float(rate.logit()), float((rate * (1 - rate)).rsqrt()))

    def take(self, rows: Tensor) -> Self:
        original = None if self.original is None else self.original[rows].unique(return_inverse=True)[1]
        return replace(self, value=self.value[rows], weight=self.weight[rows], original=original)

    def fitted(self, model: MixedModel, inside: Tensor) -> tuple[Tensor, Tensor]:
        """The (size, problems) weights from the rows that are 1 in each column of `inside`, and the rows' weights."""
        response = self.response()
        target, weight = response(None)
        if self.log_odds is None:
            return model.solve(target, weight * inside).weights, weight
        weights, score = model.solve(target, weight * inside, steps=_STEPS_PER_NEWTON_STEP)
        for _ in range(_NEWTON_STEPS):
            target, weight = response(score)
            weights, score = model.solve(target, weight * inside, weights, _STEPS_PER_NEWTON_STEP)
        return weights, weight

    def errors(self, draws: Tensor) -> Tensor:
        """From (n, k) standard normal numbers. Weights undo the logging policy, and make no row any less noisy."""
        return self.weight.sqrt() * (draws if self.original is None else draws[self.original])

    def response(self) -> Response:
        """For one run of fits. Each row is linearised near where it last was, since full Newton steps can diverge."""
        point = torch.zeros_like(self.value)

        def linearised(score: Tensor | None) -> tuple[Tensor, Tensor]:
            nonlocal point
            if self.log_odds is None:
                return self.value, self.weight
            if score is not None:
                point = point + (score - point).clamp(-_MAX_MOVE / self.unit, _MAX_MOVE / self.unit)
            rate = (self.log_odds + self.unit * point).sigmoid().clamp(_MIN_RATE, 1 - _MIN_RATE)
            slope = self.unit * rate * (1 - rate)
            return point + (self.value - rate) / slope, self.unit * slope * self.weight

        return linearised


def _tempered(data: Data) -> Tensor:
    """(n,): the rewards in standard units, mixed with their ranks if they are skewed.

    The mean of a few skewed rewards is mostly luck, and the mean of their ranks far less so. Ranks count by how well
    the two agree across prompts, and less as rows grow, since the mean is what matters in the end.
    """
    count = data.counts()
    logged = count > 0
    if data.levelled or logged.sum() < _PROMPTS_TO_COMPARE_RANKS or data.reward.pow(3).mean().abs() < _SKEWED:
        return data.reward
    rank = to_tensor(pd.Series(data.logs.reward).rank().to_numpy(), data.device)
    both = torch.stack([data.reward, ((rank - rank.mean()) / rank.std()).float()])
    means = both.new_zeros(2, data.n_prompts).index_add_(1, data.action, both)[:, logged] / count[logged]
    agreement = means.corrcoef()[0, 1].nan_to_num().clamp_min(0)
    share = _MAX_RANK_SHARE * agreement / (1 + len(data) / logged.sum() / _ROWS_TO_HALVE_RANKS)
    mixed = both[0].lerp(both[1], share)
    return mixed / mixed.std()


def _originals(data: Data) -> Tensor | None:
    """Rows with the same context and prompt, if such rows all but always have the same reward."""
    distinct = distinct_queries(np.column_stack([data.logs.obs, data.logs.action.astype(np.float32)]))
    repeats = len(data) - len(distinct.rows)
    if not repeats or len(distinct.rows) < _MIN_ORIGINALS:
        return None
    reward = data.reward.cpu().numpy()
    deviation = reward - (np.bincount(distinct.of_row, reward) / distinct.rows)[distinct.of_row]
    return to_tensor(distinct.of_row, data.device) if deviation @ deviation < _COPIES_VARIANCE * repeats else None
