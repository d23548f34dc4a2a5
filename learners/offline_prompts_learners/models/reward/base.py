"""What every fitted reward model can do."""

from typing import Any

import numpy as np
from torch import Tensor

from offline_prompts.fingerprint import check_prompts
from offline_prompts_learners.data import Data
from offline_prompts_learners.models.sentences import SentenceModel
from offline_prompts_learners.nn.scaling import Standardise
from offline_prompts_learners.policies import OverPrompts, Predictor


class FittedModel(OverPrompts):
    """`forward(obs, prompts)` gives (b, k) expected rewards less `origin`, at each prompt's mean sentence.

    Leaving out the origin keeps the differences between prompts in float32, however far from 0 the rewards are.
    `sentence` (b, k, dim) replaces the mean sentence, and `noise` (1, k, dim) is added to it. Both are in the units
    of `sentence_model`.
    """

    @property
    def origin(self) -> float:
        """What `forward` leaves out of every prediction, in float64."""
        raise NotImplementedError

    @property
    def sentence_model(self) -> SentenceModel | None:
        """Where the model gets its sentences, if it reads any."""
        return next((part for part in self.modules() if isinstance(part, SentenceModel)), None)

    def scores(self, obs: Tensor, prompts: Tensor) -> Tensor:
        return self(obs, prompts)

    def predict(self, obs: np.ndarray) -> np.ndarray:
        """(n, n_prompts) expected rewards for (n, user_dim + query_dim) observations."""
        table = self._tabulate(lambda part: self(part, self.every_prompt(part)), obs)
        return table.astype(np.float64) + self.origin

    def in_standard_units(self, output: Tensor, data: Data) -> Tensor:
        """The result of `forward`, in the units of `data.reward`."""
        scaler = data.reward_scaler
        return output.add(self.origin - float(scaler.mean)).div_(float(scaler.scale))


class ScoreModel(FittedModel):
    """Its score is in the standard units of `rewards`, or if that is None, the log-odds of a click."""

    rewards: Standardise | None

    @property
    def origin(self) -> float:
        return 0.0 if self.rewards is None else float(self.rewards.mean)

    def _as_reward(self, score: Tensor) -> Tensor:
        """Less `origin`."""
        return score.sigmoid() if self.rewards is None else score * self.rewards.scale.float()


class ExternalModel(FittedModel):
    """Anyone else's model of `data`'s rewards: an object whose `predict(obs)` gives (n, n_prompts) of them."""

    def __init__(self, model: Any, data: Data) -> None:
        super().__init__()
        require_predict(model)
        self.model = Predictor(model, data.n_prompts, float(data.reward_scaler.mean))
        self.obs_dim = data.obs.shape[1]
        self.n_prompts = data.n_prompts

    @property
    def origin(self) -> float:
        return self.model.origin

    def forward(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        return self.model.scores(obs, prompts)


def require_predict(model: Any) -> None:
    if not callable(getattr(model, "predict", None)):
        raise ValueError(f"reward_model must be a RewardModel or have predict(obs), unlike a {type(model).__name__}")


def as_fitted(model: Any, data: Data) -> FittedModel:
    """A model that was fitted elsewhere, by us or by anyone, for use on `data`."""
    check_prompts(model, data.logs.prompts)
    return model.on(data.device) if isinstance(model, FittedModel) else ExternalModel(model, data)
