"""A policy's value from logs alone, with an interval."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_prompts.bandit import Generator, Policy, checked_probs
from offline_prompts.checks import one_of
from offline_prompts.logs import LoggedDataset
from offline_prompts_learners import credit
from offline_prompts_learners.blending import Choice, all_candidates, choose
from offline_prompts_learners.exploration import explores
from offline_prompts_learners.intervals import Terms, interval, smoothed_bounds
from offline_prompts_learners.kernels import Kernel, bandwidth_for, squared_distances
from offline_prompts_learners.problem import Problem
from offline_prompts_learners.prompt_based import cluster_prompts
from offline_prompts_learners.reward_models import CrossFitted, RewardModel
from offline_prompts_learners.reward_networks import FittedModel, Foreign

METHODS = ("auto", "direct", "is", "snips", "dr", "cluster", "kernel_is", "kernel_dr", "lower_bound")
_SHARES = (0.002, 0.006, 0.02, 0.06, 0.2)  # The kernels on offer, by the share of prompts that each spans.
_ROWS_FOR_INTERVAL, _ROWS_FOR_VALUE = 40, 400


@dataclass(frozen=True)
class Estimate:
    """A value, or a difference of two, between `lower` and `upper`.

    `effective_rows` is how many equally weighted rows the interval is worth. `unsupported` is the policy's
    probability of prompts that the logging policy would all but never take; the interval allows any reward for those.
    """

    value: float
    lower: float
    upper: float
    method: str
    effective_rows: float
    unsupported: float

    @property
    def verdict(self) -> str:
        """For a difference: "better", "worse" or "unclear"."""
        return "better" if self.lower > 0 else "worse" if self.upper < 0 else "unclear"


def estimate_value(
    policy: Policy | None, logs: LoggedDataset, method: str = "auto", *, confidence: float = 0.95, **settings: Any
) -> Estimate:
    """The value of `policy`, which must not have been trained on `logs`. `settings` go to `Evaluator`."""
    return Evaluator(logs, **settings).value(policy, method, confidence)


def compare_policies(
    policy: Policy | None,
    baseline: Policy | str | None,
    logs: LoggedDataset,
    method: str = "auto",
    *,
    confidence: float = 0.95,
    **settings: Any,
) -> Estimate:
    """The gain of `policy` over `baseline`, another policy or "logging", paired row by row."""
    return Evaluator(logs, **settings).gain(policy, baseline, method, confidence)


class Evaluator:
    """Estimates from one set of logs, which share whatever has to be fitted. Policies must not change meanwhile.

    `reward_model` is a `RewardModel` to cross-fit, anything with `predict(obs)` that was fitted elsewhere, or None to
    choose one as `AutoLearner` does. `bandwidth` fixes the kernel, in the embeddings' units.
    """

    def __init__(
        self,
        logs: LoggedDataset,
        *,
        reward_model: Any = None,
        generator: Generator | None = None,
        generator_calls: int | None = None,
        bandwidth: float | None = None,
        clusters: int = 10,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        self.problem = Problem(logs, generator, seed, device, generator_calls)
        self.logs, self.reward_model, self.bandwidth, self.clusters = logs, reward_model, bandwidth, clusters
        self._passes: dict[int, _Pass] = {}
        if isinstance(reward_model, FittedModel) and (stand_in := reward_model.stand_in) is not None:
            self.problem.stand_in = stand_in

    def value(self, policy: Policy | None, method: str = "auto", confidence: float = 0.95) -> Estimate:
        return self._estimate(policy, "nothing", method, confidence)

    def gain(
        self, policy: Policy | None, baseline: Policy | str | None = "logging", method: str = "auto", confidence: float = 0.95
    ) -> Estimate:
        if isinstance(baseline, str):
            one_of("baseline", baseline, "logging")
        return self._estimate(policy, baseline, method, confidence)

    @cached_property
    def choice(self) -> Choice:
        return choose(self.problem, all_candidates(self.problem))

    @cached_property
    def model(self) -> CrossFitted:
        if self.reward_model is None or isinstance(self.reward_model, RewardModel):
            return CrossFitted.of(self.problem, self.reward_model or self.choice)
        fitted = self.reward_model
        return CrossFitted(self.problem, [fitted if isinstance(fitted, FittedModel) else Foreign(fitted)])

    @cached_property
    def explores(self) -> bool:
        return explores(self.problem)

    @cached_property
    def residual(self) -> np.ndarray:
        return self.logs.reward - self.model.logged().double().cpu().numpy()

    @cached_property
    def kernels(self) -> list[Kernel]:
        stand_in = self.problem.stand_in
        if self.bandwidth is not None:
            return [Kernel("gaussian", self.bandwidth / float(stand_in.outputs.scale[0]), stand_in.dim)]
        return [Kernel("gaussian", bandwidth_for(self.problem, share), stand_in.dim) for share in _SHARES]

    @cached_property
    def cluster(self) -> Tensor:
        return cluster_prompts(self.problem, self.clusters)

    def _estimate(self, policy: Policy | None, baseline: Policy | str | None, method: str, confidence: float) -> Estimate:
        one_of("method", method, *METHODS)
        if not 0 < confidence < 1:
            raise ValueError(f"confidence must be between 0 and 1, not {confidence}")
        reward = self.logs.reward
        passes = [self._pass(one) for one in (policy, baseline) if not isinstance(one, str)]
        low, high = (0.0, 1.0) if self.logs.reward_type == "binary" else (reward.min(), reward.max())

        def estimate(name: str, rows_wanted: float) -> Estimate:
            sides = [one.terms(name, rows_wanted) for one in passes]
            if baseline == "logging":
                sides.append(Terms("logging", np.zeros_like(reward), np.ones_like(reward), reward))
            if name == "lower_bound":
                bounds = smoothed_bounds(sides, low, high, confidence)
            else:
                bounds = interval(sides, low, high, confidence, self.logs.user_id)
            return Estimate(*bounds, sides[0].name, min(side.effective_rows for side in sides), sides[0].unsupported)

        rows_for_value = min(_ROWS_FOR_VALUE, len(reward) / 10)
        if method != "auto":
            return estimate(method, rows_for_value)
        # A wider kernel has less noise and more bias. So the interval also spans that of the narrowest usable one.
        point, careful = (estimate("auto", rows) for rows in (rows_for_value, min(_ROWS_FOR_INTERVAL, rows_for_value)))
        lower, upper = min(point.lower, careful.lower), max(point.upper, careful.upper)
        return Estimate(point.value, lower, upper, point.method, careful.effective_rows, careful.unsupported)

    def _pass(self, policy: Policy | None) -> "_Pass":
        if id(policy) not in self._passes:
            self._passes[id(policy)] = _Pass(self, policy)
        return self._passes[id(policy)]


class _Pass:
    """One policy's sums over prompts, row by row."""

    def __init__(self, evaluator: Evaluator, policy: Policy | None) -> None:
        self.evaluator, self.problem = evaluator, evaluator.problem
        self.chunks, self.policy = self.problem.in_chunks(), policy
        self.certain: dict[int, Tensor] = {}  # By chunk, the prompts of a policy that has no doubt. They are cheap to keep.

    def total(self, table: Any, width: int = 1) -> np.ndarray:
        """(n, width): sum_a pi(a | x_i) table(rows, prompts)[i, a], for a table that gives (width, b, k) or (b, k)."""
        problem = self.problem
        sums = problem.obs.new_zeros(len(problem.rows), width)
        for index, rows in enumerate(self.chunks):
            if index not in self.certain:
                probs = problem.tensor(checked_probs(self.policy, problem.obs[rows].cpu().numpy(), problem.n_prompts))
                top = probs.max(1, keepdim=True)
                if (top.values == 1).all():
                    self.certain[index] = top.indices
            with torch.no_grad():
                if index in self.certain:
                    sums[rows] = table(rows, self.certain[index]).reshape(width, -1).T
                else:
                    sums[rows] = (probs * table(rows, problem.prompts)).sum(-1).reshape(width, -1).T
        return sums.double().cpu().numpy()

    @cached_property
    def importance(self) -> tuple[np.ndarray, float]:
        """The importance weights, and the unsupported mass."""
        problem = self.problem
        rare = min(0.01 / problem.n_prompts, 10 / len(problem.rows))

        def table(rows: Tensor, prompts: Tensor) -> Tensor:
            weight = credit.importance_weight(prompts == problem.action[rows, None], problem.propensity[rows, None])
            return torch.stack([weight, (problem.logging(rows, prompts) < rare).float()])

        weight, outside = self.total(table, 2).T
        if not self.evaluator.explores:
            outside = 1 - np.minimum(weight, 1)
        # Weights average to the supported mass, so a shortfall beyond chance reveals what a clone may have missed.
        matches = weight.sum() ** 2 / max(weight @ weight, 1e-300)
        shortfall = 1 - weight.mean() * (1 + 4 / np.sqrt(matches)) if problem.logging.clones and matches >= 30 else 0
        return weight, float(np.clip(max(outside.mean(), shortfall), 0, 1))

    @cached_property
    def direct(self) -> np.ndarray:
        return self.total(self.evaluator.model)[:, 0]

    @cached_property
    def kernel_weights(self) -> np.ndarray:
        problem, kernels = self.problem, self.evaluator.kernels
        noise, sample = float(problem.stand_in.noise), problem.some_prompts(2048)

        def table(rows: Tensor, prompts: Tensor) -> Tensor:
            own = problem.action[rows, None]
            # The logged prompt counts in full, and a sample of the others stands for them all.
            others = problem.logging(rows, sample) * (sample != own) * (problem.n_prompts / sample.shape[1])
            logging = torch.cat([problem.propensity[rows, None], others], 1)
            to_own, to_sample = (squared_distances(problem, problem.sentence, rows, some) for some in (own, sample))
            around = torch.cat([to_own, to_sample], 1)
            asked = to_sample if prompts is sample else squared_distances(problem, problem.sentence, rows, prompts)
            densities = [credit.log_marginal_density(kernel.log_expected(around, noise), logging) for kernel in kernels]
            pairs = zip(kernels, densities, strict=True)
            return torch.stack([credit.kernel_weight(kernel.log_expected(asked, noise), log) for kernel, log in pairs])

        return self.total(table, len(kernels))

    def cluster_weights(self) -> np.ndarray:
        problem, cluster = self.problem, self.evaluator.cluster

        def table(rows: Tensor, prompts: Tensor) -> Tensor:
            same = (cluster == cluster[problem.action[rows, None]]).float()
            weight = credit.cluster_weight(same, problem.logging(rows, problem.prompts))
            return weight.gather(1, prompts.expand(len(rows), -1))

        return self.total(table)[:, 0]

    def terms(self, method: str, rows_wanted: float) -> Terms:
        evaluator, (weight, unsupported) = self.evaluator, self.importance
        reward, normalised = evaluator.logs.reward, method in ("auto", "snips")
        if method == "auto":
            enough = Terms.rows_worth(weight) >= rows_wanted or evaluator.logs.sentence_embedding is None
            method = "dr" if enough or not evaluator.choice.sentences_suffice else "kernel_dr"
        if method in ("kernel_is", "kernel_dr"):
            usable = (weights for weights in self.kernel_weights.T if Terms.rows_worth(weights) >= rows_wanted)
            weight = next(usable, self.kernel_weights[:, -1])
        elif method == "cluster":
            weight = self.cluster_weights()
        if method in ("is", "snips", "kernel_is", "lower_bound"):
            return Terms(method, np.zeros_like(reward), weight, reward, normalised, unsupported)
        if method == "direct":
            return Terms(method, self.direct, np.ones_like(reward), np.zeros_like(reward), False, unsupported)
        return Terms(method, self.direct, weight, evaluator.residual, normalised, unsupported)
