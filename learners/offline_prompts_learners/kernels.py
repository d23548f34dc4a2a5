"""Kernels between sentences. They peak at 1 or below, since any constant cancels against the density."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.special import chndtr
from torch import Tensor

from offline_prompts_learners.descent import draw_rows
from offline_prompts_learners.modules import match, with_one
from offline_prompts_learners.problem import Problem

_GRID = 4096


@dataclass(frozen=True)
class Kernel:
    """A "gaussian" of standard deviation `bandwidth`, or a "uniform" ball of three times that radius."""

    shape: str
    bandwidth: float
    dim: int

    def log_expected(self, distance: Tensor, noise: float = 0.0) -> Tensor:
        """log E K(s, s') for s' ~ N(mean, noise I), from the squared `distance` between s and the mean."""
        if self.shape == "gaussian":
            variance = self.bandwidth**2 + noise
            return distance * (-0.5 / variance) + 0.5 * self.dim * math.log(self.bandwidth**2 / variance)
        radius = 3 * self.bandwidth
        if noise < 1e-6 * radius**2:
            return (distance <= radius**2).float().log()
        reach = radius + 8 * math.sqrt(noise)
        place = (distance.sqrt() * (_GRID / reach)).round().clamp(max=_GRID).long()
        return _log_inside(radius, reach, noise, self.dim).to(distance.device)[place]


@lru_cache(8)
def _log_inside(radius: float, reach: float, noise: float, dim: int) -> Tensor:
    # The squared distance to a normal point has a noncentral chi-squared law.
    inside = chndtr(radius**2 / noise, dim, np.linspace(0, reach, _GRID + 1) ** 2 / noise)
    return torch.tensor(np.r_[inside[:-1], 0]).log().float()


def squared_distances(problem: Problem, sentence: Tensor, rows: Tensor, prompts: Tensor) -> Tensor:
    """(b, k), from each row's `sentence` to the mean sentence of each prompt for the row's query."""

    def means(query: Tensor, prompts: Tensor) -> Tensor:
        mean = problem.stand_in.mean(query, prompts)
        return torch.cat([mean, (mean * mean) @ mean.new_ones(mean.shape[-1], 1)], -1)

    return (
        match(with_one(-2 * sentence), problem.query[rows], prompts, means) + sentence.square().sum(1, keepdim=True)
    ).clamp_(min=0)


def bandwidth_for(problem: Problem, share: float) -> float:
    """The Gaussian bandwidth at which a typical logged sentence spreads its credit over `share` of the prompts.

    Being a share, it means the same for every encoder, whatever its scale or number of dimensions.
    """
    rows, prompts = draw_rows(problem.rows, 128, problem.torch_rng), problem.some_prompts()
    distance, noise = squared_distances(problem, problem.sentence[rows], rows, prompts), float(problem.stand_in.noise)
    low, high = math.log(1e-2), math.log(1e2)
    for _ in range(14):
        middle = (low + high) / 2
        weight = Kernel("gaussian", math.exp(middle), 1).log_expected(distance, noise).softmax(1)
        wide = (1 / weight.square().sum(1)).median() > max(1.2, share * prompts.shape[1])
        low, high = (low, middle) if wide else (middle, high)
    return math.exp(high)
