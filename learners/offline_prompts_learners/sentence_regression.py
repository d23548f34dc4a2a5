"""Learners that model reward from the sentence."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from offline_prompts.checks import one_of
from offline_prompts_learners import credit
from offline_prompts_learners.blending import ON_SENTENCES, Choice, choose
from offline_prompts_learners.descent import shuffled
from offline_prompts_learners.dso import DSO
from offline_prompts_learners.modules import with_one
from offline_prompts_learners.problem import Batch, Problem, Table
from offline_prompts_learners.prompt_based import standard_table
from offline_prompts_learners.reward_models import CrossFitted, RewardModel
from offline_prompts_learners.trainer import Credit, SentenceLearner


def _settings(problem: Problem, family: str) -> RewardModel | Choice:
    one_of("family", family, "auto", "bilinear", "mlp", "towers")
    return choose(problem, ON_SENTENCES) if family == "auto" else RewardModel(family, "sentence")


def _expected_reward(problem: Problem, model: CrossFitted) -> Table:
    """E q(x_i, s'), without bias: every part of the table gets its own draws of the sentence noise."""
    spread = problem.stand_in.noise.sqrt()

    def sample(rows: Tensor, prompts: Tensor) -> Tensor:
        parts = [
            model(part, prompts, jitter=spread * problem.normal(1, prompts.shape[1], problem.stand_in.dim))
            for part in rows.split(max(64, len(problem.rows) // 256))
        ]
        return torch.cat(parts)

    return standard_table(problem, sample)


@dataclass(kw_only=True)
class SentenceRegression(SentenceLearner):
    """credit = E q(x_i, s'), with s' ~ LLM(x_i, a)

    `family` is "bilinear", "mlp", "towers", or "auto": those that best predict held-out rewards.
    """

    family: str = "auto"
    learning_rate: float = 1e-2
    hidden: int = 128

    def credit(self, problem: Problem) -> Credit:
        settings = _settings(problem, self.family)
        model = settings.refined(problem) if isinstance(settings, Choice) else settings.solve(problem, problem.rows)[0]
        q = _expected_reward(problem, CrossFitted(problem, [model]))
        return lambda batch: batch.of(q)


@dataclass(kw_only=True)
class DoublyRobustDSO(DSO):
    """credit = E q(x_i, s') + shrink * w[i, a] (r_i - q(x_i, s_i)), with DSO's weight w and q cross-fitted

    By default `shrink` is the share of the correction that is not noise, and is then in `shrink_`.
    """

    family: str = "auto"
    shrink: float | None = None
    learning_rate: float = 1e-2
    hidden: int = 128
    shrink_: float = field(default=0.0, init=False, repr=False)

    def credit(self, problem: Problem) -> Credit:
        if self.shrink is not None and not 0 <= self.shrink <= 1:
            raise ValueError(f"shrink must be from 0 to 1, not {self.shrink}")
        model = CrossFitted.of(problem, _settings(problem, self.family))
        q, weight = _expected_reward(problem, model), self.weight(problem)
        logged = problem.rewards(model.logged())[:, None]
        self.shrink_ = _signal_share(problem, weight, logged) if self.shrink is None else self.shrink
        return lambda batch: credit.doubly_robust(
            batch.of(q), weight(batch), batch.reward, logged[batch.rows], self.shrink_
        )


def _signal_share(problem: Problem, weight: Credit, logged: Tensor) -> float:
    """The James-Stein factor of the correction's gradient, for a linear policy that starts uniform.

    That gradient is a sum over rows. Its squared norm, less each row's own, estimates the part that is no noise.
    """
    prompts = problem.some_prompts()
    total, noise = problem.obs.new_zeros(problem.obs.shape[1] + 1, prompts.shape[1]), 0.0
    for rows in shuffled(len(problem.rows), problem.torch_rng, problem.device)[:65_536].split(1024):
        batch = Batch(problem, rows, prompts, total.new_full((len(rows), prompts.shape[1]), 1 / problem.n_prompts))
        correction = credit.weighted_reward(weight(batch), batch.reward - logged[rows])
        correction, context = correction - correction.mean(1, keepdim=True), with_one(problem.inputs(problem.obs[rows]))
        total += context.T @ correction
        noise += float(context.square().sum(1) @ correction.square().sum(1))
    return max(0.0, 1 - noise / (float(total.square().sum()) + 1e-30))
