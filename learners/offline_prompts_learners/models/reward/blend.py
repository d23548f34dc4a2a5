"""Several reward models as one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offline_prompts_learners.models.reward.base import FittedModel
from offline_prompts_learners.models.reward.factors import Factors
from offline_prompts_learners.models.reward.families import Family
from offline_prompts_learners.models.reward.joint import Joint
from offline_prompts_learners.nn.layers import buffer
from offline_prompts_learners.saving import stored_as

Member = Family | Joint | Factors


@stored_as("Blend")
class Blend(FittedModel):
    """A weighted sum of `models`.

    A model's level in a context is its mean over the (1, k) `reference` prompts, and a prompt's effect is the rest.
    `effect` and `level` hold each model's weight for the two. `level` then ends with a constant.
    """

    def __init__(self, models: Sequence[Member], effect: list[float], level: list[float], reference: Tensor) -> None:
        super().__init__()
        self.models: Any = nn.ModuleList(models)
        self.effect = effect
        self.level = level
        self.reference = buffer(reference)
        self.obs_dim = models[0].obs_dim
        self.n_prompts = models[0].n_prompts
        self.fingerprint = models[0].fingerprint
        writers = {model.sentence_model for model in models if isinstance(model, Family)} - {None}
        # In a list, so that it is not registered as a module for a second time.
        self._shared_writer = list(writers) if len(writers) == 1 and len(models) > 1 else []
        self._user_dim = models[0].user_dim

    @property
    def origin(self) -> float:
        *weights, constant = self.level
        return constant + sum(weight * model.origin for weight, model in zip(weights, self.models, strict=True))

    def forward(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        if len(obs) == 1 and sentence is None and noise is None:
            sentence = self._shared_sentences(obs, prompts)
        total = torch.zeros(len(obs), prompts.shape[1], device=obs.device)
        for model, effect, level in zip(self.models, self.effect, self.level[:-1], strict=True):
            total.add_(model(obs, prompts, sentence, noise), alpha=effect)
            if level != effect:
                total += (level - effect) * model(obs, self.reference).mean(1, keepdim=True)
        return total

    def for_ranking(self) -> "Blend":
        """Orders prompts alike, and is faster: it skips the levels, which do not change the order."""
        return Blend(list(self.models), self.effect, [*self.effect, 0.0], self.reference)

    def _shared_sentences(self, obs: Tensor, prompts: Tensor) -> Tensor | None:
        """For one request, predicting sentences is much of the work, so the models do it once between them."""
        writer = next(iter(self._shared_writer), None)
        return None if writer is None else writer.mean(obs[:, self._user_dim :], prompts)
