"""How much each logged row says about a policy: sum_a pi(a | x_i) w[i, a], for each kind of weight."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_prompts.bandit import Policy, checked_probs
from offline_prompts_learners import credit
from offline_prompts_learners.intervals import Rung
from offline_prompts_learners.kernels import Kernel, squared_distances
from offline_prompts_learners.policies import scores_of
from offline_prompts_learners.problem import Problem, Table

SHARES = (0.002, 0.005, 0.012, 0.03, 0.07, 0.17)  # A ladder of kernels, by the share of prompts that each spans.

# Squared distances from the first set of prompts, or if `logged` from the sentences they really wrote, to each set.
Distances = Callable[[Tensor, list[Tensor], bool], list[Tensor]]


class Weights:
    """Results are per row of the problem, and are computed once."""

    def __init__(self, problem: Problem, policy: Policy | None) -> None:
        self.problem, self.policy, self.chunks = problem, policy, problem.in_chunks()
        self.spikes: dict[int, tuple[Tensor, Tensor]] = {}
        self.known: dict[int, Any] = {}

    @torch.no_grad()
    def total(self, table: Callable[..., Tensor], with_probs: bool = False) -> np.ndarray:
        """(n, width) expectations under the policy, of a table that gives (b, k) or (width, b, k)."""
        problem, sums = self.problem, []
        for index, rows in enumerate(self.chunks):
            probs = self._probs(index)
            prompts, shares = (self.spikes[index][0], 1.0) if probs is None else (problem.prompts, probs)
            values = table(rows, prompts, shares) if with_probs else table(rows, prompts)
            sums.append((shares * values).sum(-1).reshape(-1, len(rows)))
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
        if id(model) not in self.known:
            self.known[id(model)] = self.total(model)[:, 0]
        return self.known[id(model)]

    @cached_property
    def _overlap(self) -> np.ndarray:
        """(n, 3): the importance weight, its expected square, and the probability of unsupported prompts."""
        problem = self.problem
        n, rare = len(problem.rows), min(0.01 / problem.n_prompts, 10 / len(problem.rows))

        def table(rows: Tensor, prompts: Tensor, probs: Tensor | float) -> Tensor:
            weight = credit.importance_weight(prompts == problem.action[rows, None], problem.propensity[rows, None])
            logging = problem.logging(rows, prompts)
            return torch.stack([weight, (probs / logging).clamp(max=n).where(logging >= rare, 0), logging < rare])

        return self.total(table, with_probs=True)

    @property
    def importance(self) -> Rung:
        return Rung(self._overlap[:, 0], float(self._overlap[:, 1].mean()))

    def unsupported(self, explores: bool) -> float:
        """The policy's mean probability of prompts that the logging policy would all but never take."""
        weight, matches = self.importance.weight, self.importance.rows
        outside = self._overlap[:, 2].mean() if explores else 1 - np.minimum(weight, 1).mean()
        # Weights average to the supported mass, so a shortfall beyond chance reveals what a clone may have missed.
        shortfall = (
            1 - weight.mean() * (1 + 4 / np.sqrt(matches)) if self.problem.logging.clones and matches >= 30 else 0
        )
        return float(np.clip(max(outside, shortfall), 0, 1))

    def by_cluster(self, cluster: Tensor) -> Rung:
        problem = self.problem

        def table(rows: Tensor, prompts: Tensor) -> Tensor:
            same = (cluster == cluster[problem.action[rows, None]]).float()
            weight = credit.cluster_weight(same, problem.logging(rows, problem.prompts))
            return weight.gather(1, prompts.expand(len(rows), -1))

        return Rung(self.total(table)[:, 0])

    def by_sentence(self, kernels: list[Kernel]) -> list[Rung]:
        """DSO's weights, for each kernel."""
        problem = self.problem

        def distances(rows: Tensor, sets: list[Tensor], logged: bool) -> list[Tensor]:
            centre = problem.sentence[rows] if logged else problem.stand_in.mean(problem.query[rows], sets[0])[:, 0]
            return [squared_distances(problem, centre, rows, prompts) for prompts in sets]

        if id(kernels) not in self.known:
            self.known[id(kernels)] = self._smoothed(distances, kernels, float(problem.stand_in.noise))
        return self.known[id(kernels)]

    @cached_property
    def by_rank(self) -> list[Rung]:
        """Weights that pool the prompts which a greedy policy's model ranks alike."""
        policy: Any = self.policy

        def distances(rows: Tensor, sets: list[Tensor], logged: bool) -> list[Tensor]:
            scores = [scores_of(policy.model, self.problem.obs[rows], prompts) for prompts in sets]
            order = scores[1].sort(1).values
            ranks = [torch.searchsorted(order, score, right=True) / order.shape[1] for score in scores]
            return [(rank - ranks[0]).square() for rank in ranks]

        return self._smoothed(distances, [Kernel("gaussian", share / 2, 1) for share in SHARES], 0.0)

    @torch.no_grad()
    def _smoothed(self, distances: Distances, kernels: list[Kernel], noise: float) -> list[Rung]:
        problem, sample = self.problem, self.problem.some_prompts(2048)

        def neighbours(rows: Tensor, own: Tensor, chance: Tensor) -> Tensor:
            """The logging policy on `own`, then on a sample of the other prompts that stands for them all."""
            others = problem.logging(rows, sample) * (sample != own) * (problem.n_prompts / sample.shape[1])
            return torch.cat([chance, others], 1)

        def table(rows: Tensor, prompts: Tensor) -> Tensor:
            own = problem.action[rows, None]
            logging = neighbours(rows, own, problem.propensity[rows, None])
            found = distances(rows, [own, sample] if prompts is sample else [own, sample, prompts], True)
            around, weights = torch.cat(found[:2], 1), []
            for kernel in kernels:
                density = credit.log_marginal_density(kernel.log_expected(around, noise), logging)
                weights.append(credit.kernel_weight(kernel.log_expected(found[-1], noise), density))
            return torch.stack(weights)

        def mean_square(index: int) -> Tensor:
            """(kernels, b): what weights around the policy's likeliest prompt should square to, on average."""
            rows, probs = self.chunks[index], self._probs(index)
            top, mode = (1.0, self.spikes[index][0]) if probs is None else probs.max(1, keepdim=True)
            logging = neighbours(rows, mode, problem.logging(rows, mode))
            around, squares = torch.cat(distances(rows, [mode, sample], False), 1), []
            for kernel in kernels:
                logs = kernel.log_expected(around, noise)
                weight = top * credit.kernel_weight(logs, credit.log_marginal_density(logs, logging))
                squares.append((logging * weight.clamp(max=1e9) ** 2).sum(1).clamp(max=len(problem.rows)))
            return torch.stack(squares)

        step = max(1, min(len(self.chunks) // 4, len(problem.rows) // 2000))
        squares = torch.cat([mean_square(index) for index in range(0, len(self.chunks), step)], 1).mean(1).tolist()
        return [Rung(weight, square) for weight, square in zip(self.total(table).T, squares, strict=True)]
