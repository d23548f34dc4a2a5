"""How much each logged row says about a policy: sum_a pi(a | x_i) w[i, a], for each kind of weight."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_prompts.bandit import Policy, checked_probs
from offline_prompts_learners import credit
from offline_prompts_learners.intervals import Terms
from offline_prompts_learners.kernels import Kernel, squared_distances
from offline_prompts_learners.policies import scores_of
from offline_prompts_learners.problem import Problem, Table

SHARES = (0.002, 0.005, 0.012, 0.03, 0.07, 0.17)  # A ladder of kernels, by the share of prompts that each spans.


class Weights:
    """Results are per row of the problem, and are computed once."""

    def __init__(self, problem: Problem, policy: Policy | None) -> None:
        self.problem, self.policy, self.chunks = problem, policy, problem.in_chunks()
        self.spikes: dict[int, tuple[Tensor, Tensor]] = {}
        self.totals: dict[int, np.ndarray] = {}

    @torch.no_grad()
    def total(self, table: Table) -> np.ndarray:
        """(n, width) expectations under the policy, of a table that gives (b, k) or (width, b, k)."""
        problem, sums = self.problem, []
        for index, rows in enumerate(self.chunks):
            probs = self._probs(index)
            if probs is None:
                sums.append(table(rows, self.spikes[index][0]).reshape(-1, len(rows)))
            else:
                sums.append((probs * table(rows, problem.prompts)).sum(-1).reshape(-1, len(rows)))
        return torch.cat(sums, 1).T[torch.cat(self.chunks).argsort()].double().cpu().numpy()

    def _probs(self, index: int) -> Tensor | None:
        """None if the policy is certain. Epsilon-greedy choices are kept: they cost much, and take little room."""
        problem = self.problem
        if index not in self.spikes:
            obs = problem.obs[self.chunks[index]].cpu().numpy()
            probs = problem.tensor(checked_probs(self.policy, obs, problem.n_prompts))
            floor = probs.amin(1, keepdim=True)
            if (probs > floor).sum(1).max() > 1:
                return probs
            self.spikes[index] = probs.max(1, keepdim=True).indices, floor
        best, floor = self.spikes[index]
        return (
            floor.repeat(1, problem.n_prompts).scatter_add_(1, best, 1 - floor * problem.n_prompts)
            if floor.any()
            else None
        )

    def direct(self, model: Table) -> np.ndarray:
        if id(model) not in self.totals:
            self.totals[id(model)] = self.total(model)[:, 0]
        return self.totals[id(model)]

    @cached_property
    def importance(self) -> np.ndarray:
        action, propensity = self.problem.action[:, None], self.problem.propensity[:, None]
        return self.total(lambda rows, prompts: credit.importance_weight(prompts == action[rows], propensity[rows]))[
            :, 0
        ]

    @cached_property
    def _outside(self) -> float:
        rare = min(0.01 / self.problem.n_prompts, 10 / len(self.problem.rows))
        return float(self.total(lambda rows, prompts: self.problem.logging(rows, prompts) < rare).mean())

    def unsupported(self, explores: bool) -> float:
        """The policy's mean probability of prompts that the logging policy would all but never take."""
        weight, matches = self.importance, Terms.rows_worth(self.importance)
        outside = self._outside if explores else 1 - np.minimum(weight, 1).mean()
        # Weights average to the supported mass, so a shortfall beyond chance reveals what a clone may have missed.
        shortfall = (
            1 - weight.mean() * (1 + 4 / np.sqrt(matches)) if self.problem.logging.clones and matches >= 30 else 0
        )
        return float(np.clip(max(outside, shortfall), 0, 1))

    def by_cluster(self, cluster: Tensor) -> np.ndarray:
        problem = self.problem

        def table(rows: Tensor, prompts: Tensor) -> Tensor:
            same = (cluster == cluster[problem.action[rows, None]]).float()
            weight = credit.cluster_weight(same, problem.logging(rows, problem.prompts))
            return weight.gather(1, prompts.expand(len(rows), -1))

        return self.total(table)[:, 0]

    def by_sentence(self, kernels: list[Kernel]) -> np.ndarray:
        """(n, kernels): DSO's weights."""
        problem = self.problem

        def distances(rows: Tensor, sets: list[Tensor]) -> list[Tensor]:
            return [squared_distances(problem, problem.sentence, rows, prompts) for prompts in sets]

        if id(kernels) not in self.totals:
            self.totals[id(kernels)] = self._smoothed(distances, kernels, float(problem.stand_in.noise))
        return self.totals[id(kernels)]

    @cached_property
    def by_rank(self) -> np.ndarray:
        """(n, kernels): weights that pool the prompts which a greedy policy's model ranks alike."""
        policy: Any = self.policy

        def distances(rows: Tensor, sets: list[Tensor]) -> list[Tensor]:
            scores = [scores_of(policy.model, self.problem.obs[rows], prompts) for prompts in sets]
            order = scores[1].sort(1).values
            ranks = [torch.searchsorted(order, score, right=True) / order.shape[1] for score in scores]
            return [(rank - ranks[0]).square() for rank in ranks]

        return self._smoothed(distances, [Kernel("gaussian", share / 2, 1) for share in SHARES], 0.0)

    def _smoothed(
        self, distances: Callable[[Tensor, list[Tensor]], list[Tensor]], kernels: list[Kernel], noise: float
    ) -> np.ndarray:
        problem, sample = self.problem, self.problem.some_prompts(2048)

        def table(rows: Tensor, prompts: Tensor) -> Tensor:
            own = problem.action[rows, None]
            # In the density the logged prompt counts in full, and a sample of the others stands for them all.
            others = problem.logging(rows, sample) * (sample != own) * (problem.n_prompts / sample.shape[1])
            logging = torch.cat([problem.propensity[rows, None], others], 1)
            found = distances(rows, [own, sample] if prompts is sample else [own, sample, prompts])
            around = torch.cat(found[:2], 1)
            densities = [credit.log_marginal_density(kernel.log_expected(around, noise), logging) for kernel in kernels]
            pairs = zip(kernels, densities, strict=True)
            return torch.stack(
                [credit.kernel_weight(kernel.log_expected(found[-1], noise), log) for kernel, log in pairs]
            )

        return self.total(table)
