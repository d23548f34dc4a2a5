"""DSO on a reward model's errors, which the paper's Appendix E leaves open. docs/dso-bias.md derives its bias."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from offline_prompts.checks import one_of, within
from offline_prompts_learners.methods.credit import doubly_robust, weighted_reward
from offline_prompts_learners.methods.dso import DSO
from offline_prompts_learners.methods.problem import Batch, Problem
from offline_prompts_learners.methods.sentence_regression import HIDDEN, LEARNING_RATE, expected_reward
from offline_prompts_learners.methods.trainer import Credit
from offline_prompts_learners.models.reward import RewardModel, fit_reward
from offline_prompts_learners.models.reward.fit import FAMILIES
from offline_prompts_learners.models.reward.predictions import Predictions
from offline_prompts_learners.models.reward.selection import select_models
from offline_prompts_learners.nn.layers import append_one
from offline_prompts_learners.nn.sampling import shuffled

# The sample on which the shrinkage is estimated.
_MAX_ROWS = 65_536
_ROWS_AT_ONCE = 1024
_MAX_PROMPTS = 1024


@dataclass(kw_only=True)
class DoublyRobustDSO(DSO):
    """credit = E q(x_i, s') + shrink * w[i, a] (r_i - q(x_i, s_i)), with DSO's weight w and q cross-fitted

    `family` is as in `SentenceRegression`. By default `shrink` is the share of the correction that is not noise, and
    is then in `shrink_`.
    """

    family: str = "auto"
    shrink: float | None = None
    learning_rate: float = LEARNING_RATE
    hidden: int = HIDDEN
    shrink_: float = field(default=0.0, init=False, repr=False)

    def check_settings(self) -> None:
        super().check_settings()
        one_of("family", self.family, "auto", *FAMILIES)
        if self.shrink is not None:
            within("shrink", self.shrink, 0, 1)

    def credit(self, problem: Problem) -> Credit:
        predictions = self._cross_fit(problem)
        q = expected_reward(problem, predictions)
        q_logged = predictions.logged()
        weights = self.weights(problem)
        self.shrink_ = self._signal_share(problem, weights, q_logged) if self.shrink is None else self.shrink

        def credit(batch: Batch) -> Tensor:
            return doubly_robust(batch.of(q), weights(batch), batch.reward, q_logged[batch.rows, None], self.shrink_)

        return credit

    def _cross_fit(self, problem: Problem) -> Predictions:
        data = problem.data
        rng = problem.rng
        if self.family == "auto":
            selection = select_models(data, rng, problem.sentences, sentences_only=True)
            return Predictions.cross_fitted(
                data, rng, lambda folds: selection.fit(data, rng, [problem.sentences] * len(folds), folds)
            )
        settings = RewardModel(self.family, "sentence")
        return Predictions.cross_fitted(
            data, rng, lambda folds: [fit_reward(data, rng, settings, problem.sentences, rows) for rows in folds]
        )

    def _signal_share(self, problem: Problem, weights: Credit, q_logged: Tensor) -> float:
        """The James-Stein factor of the correction's gradient, for a linear policy that starts uniform.

        That gradient is a sum over rows. Its squared norm, less each row's own, estimates the part that is no noise.
        """
        data = problem.data
        prompts = data.sample_prompts(_MAX_PROMPTS, problem.rng, self.prompt_pool(problem))
        gradient = torch.zeros(data.obs.shape[1] + 1, prompts.shape[1], device=data.device)
        noise = 0.0
        for rows in shuffled(data.rows, problem.rng)[:_MAX_ROWS].split(_ROWS_AT_ONCE):
            uniform = torch.full((len(rows), prompts.shape[1]), 1 / data.n_prompts, device=data.device)
            batch = Batch(problem, rows, prompts, uniform)
            correction = weighted_reward(weights(batch), batch.reward - q_logged[rows, None])
            advantage = correction - correction.mean(1, keepdim=True)
            context = append_one(data.obs_scaler(data.obs[rows]))
            gradient += context.T @ advantage
            noise += float(context.square().sum(1) @ advantage.square().sum(1))
        squared_norm = float(gradient.square().sum())
        return 1 - noise / squared_norm if squared_norm > noise else 0.0
