"""A policy's value from logs alone, with an interval."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from offline_prompts.bandit import Generator, Policy
from offline_prompts.checks import one_of
from offline_prompts.logs import LoggedDataset
from offline_prompts_learners.blending import Choice, all_candidates, choose
from offline_prompts_learners.exploration import explores
from offline_prompts_learners.intervals import Rung, Terms, interval, smoothed_bounds
from offline_prompts_learners.kernels import Kernel, bandwidth_for
from offline_prompts_learners.policies import EpsilonGreedyPolicy
from offline_prompts_learners.problem import Problem
from offline_prompts_learners.prompt_based import cluster_prompts
from offline_prompts_learners.reward_models import CrossFitted, RewardModel
from offline_prompts_learners.reward_networks import FittedModel, Foreign
from offline_prompts_learners.weights import SHARES, Weights

METHODS = ("auto", "direct", "is", "snips", "dr", "cluster", "kernel_is", "kernel_dr", "lower_bound")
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
        self._known: dict[int, Weights] = {}
        if isinstance(reward_model, FittedModel) and (stand_in := reward_model.stand_in) is not None:
            self.problem.stand_in = stand_in

    def value(self, policy: Policy | None, method: str = "auto", confidence: float = 0.95) -> Estimate:
        return self._estimate(policy, "nothing", method, confidence)

    def gain(
        self,
        policy: Policy | None,
        baseline: Policy | str | None = "logging",
        method: str = "auto",
        confidence: float = 0.95,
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
        return [Kernel("gaussian", bandwidth_for(self.problem, share), stand_in.dim) for share in SHARES]

    @cached_property
    def cluster(self) -> Tensor:
        return cluster_prompts(self.problem, self.clusters)

    def _estimate(
        self, policy: Policy | None, baseline: Policy | str | None, method: str, confidence: float
    ) -> Estimate:
        one_of("method", method, *METHODS)
        if not 0 < confidence < 1:
            raise ValueError(f"confidence must be between 0 and 1, not {confidence}")
        reward = self.logs.reward
        policies = [self._weights(one) for one in (policy, baseline) if not isinstance(one, str)]
        low, high = (0.0, 1.0) if self.logs.reward_type == "binary" else (reward.min(), reward.max())

        def estimate(name: str, rows_wanted: float) -> Estimate:
            sides = [self._terms(weights, name, rows_wanted) for weights in policies]
            if baseline == "logging":
                sides.append(Terms("logging", np.zeros_like(reward), Rung(np.ones_like(reward)), reward))
            if name == "lower_bound":
                bounds = smoothed_bounds(sides, low, high, confidence)
            else:
                bounds = interval(sides, low, high, confidence, self.logs.user_id)
            return Estimate(*bounds, sides[0].name, min(side.rung.rows for side in sides), sides[0].unsupported)

        rows_for_value = min(_ROWS_FOR_VALUE, len(reward) / 10)
        if method != "auto":
            # With no model to take up the bias, kernel IS does best with a narrower kernel.
            return estimate(method, rows_for_value / 4 if method == "kernel_is" else rows_for_value)
        # A wider kernel has less noise and more bias. So the interval also spans that of the narrowest usable one.
        point, careful = (estimate("auto", rows) for rows in (rows_for_value, min(_ROWS_FOR_INTERVAL, rows_for_value)))
        lower, upper = min(point.lower, careful.lower), max(point.upper, careful.upper)
        return Estimate(point.value, lower, upper, point.method, careful.effective_rows, careful.unsupported)

    def _weights(self, policy: Policy | None) -> Weights:
        if id(policy) not in self._known:
            self._known[id(policy)] = Weights(self.problem, policy)
        return self._known[id(policy)]

    def _terms(self, weights: Weights, method: str, rows_wanted: float) -> Terms:
        reward, normalised = self.logs.reward, method in ("auto", "snips", "kernel_is", "kernel_dr")
        rung, unsupported = weights.importance, weights.unsupported(self.explores)
        if method == "auto":
            method = "dr" if rung.rows >= rows_wanted else self._pooling(weights)
        if method in ("kernel_is", "kernel_dr", "ranked_dr"):
            ladder = weights.by_rank if method == "ranked_dr" else weights.by_sentence(self.kernels)
            rung = next((rung for rung in ladder if rung.rows >= rows_wanted), ladder[-1])
        elif method == "cluster":
            rung = weights.by_cluster(self.cluster)
        if method in ("is", "snips", "kernel_is", "lower_bound"):
            return Terms(method, np.zeros_like(reward), rung, reward, normalised, unsupported)
        direct = weights.direct(self.model)
        if method == "direct":
            return Terms(method, direct, Rung(np.ones_like(reward)), np.zeros_like(reward), False, unsupported)
        doubt = 0.0
        if method == "ranked_dr" and rung.rows:
            # Rank neighbours vouch only for themselves. What the model adds for the first choice may not be real.
            doubt = min(0, -np.average(direct - reward + self.residual, weights=rung.weight))
        elif method == "kernel_dr" and ladder[-1].rows:
            # Smoothing shrinks the correction. The widest kernel shows which way it points, with little noise.
            doubt = np.average(self.residual, weights=ladder[-1].weight) / 2
        return Terms(method, direct, rung, self.residual, normalised, unsupported, doubt)

    def _pooling(self, weights: Weights) -> str:
        """Where too few rows took the policy's own prompts: which other rows may speak for them."""
        if self.logs.sentence_embedding is not None and self.choice.sentences_suffice:
            return "kernel_dr"
        return "ranked_dr" if isinstance(weights.policy, EpsilonGreedyPolicy) else "dr"
