"""The regression baseline (section 3.1)."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from offline_prompts_learners.methods.problem import Problem
from offline_prompts_learners.methods.trainer import Credit, CreditLearner
from offline_prompts_learners.models.reward import RewardModel, fit_reward
from offline_prompts_learners.models.reward.base import as_fitted, require_predict
from offline_prompts_learners.models.reward.predictions import Predictions
from offline_prompts_learners.models.sentences import SentenceModel


@dataclass(kw_only=True)
class Regression(CreditLearner):
    """credit = q(x_i, a)

    `reward_model` is a `RewardModel` to fit, or anything fitted whose `predict(obs)` gives (n, n_prompts) rewards.
    """

    reward_model: Any = field(default_factory=RewardModel)

    @property
    def needs(self) -> Collection[str]:
        return ("sentences",) if self._reads_sentences else ()

    def check_settings(self) -> None:
        super().check_settings()
        if not isinstance(self.reward_model, RewardModel):
            require_predict(self.reward_model)

    def credit(self, problem: Problem) -> Credit:
        q = problem.data.tabulate(self.predictions(problem))
        return lambda batch: batch.of(q)

    def predictions(self, problem: Problem) -> Predictions:
        """q, fitted on the rows that it predicts, as in the paper."""
        if not isinstance(self.reward_model, RewardModel):
            return Predictions.of(problem.data, as_fitted(self.reward_model, problem.data))
        model = fit_reward(problem.data, problem.rng, self.reward_model, self.sentences(problem))
        return Predictions.of(problem.data, model)

    def sentences(self, problem: Problem) -> SentenceModel | None:
        return problem.sentences if self._reads_sentences else None

    @property
    def _reads_sentences(self) -> bool:
        return isinstance(self.reward_model, RewardModel) and self.reward_model.reads_sentences
