"""A reward model's predictions for the logged contexts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from offline_prompts_learners.data import Data
from offline_prompts_learners.models.reward.base import FittedModel
from offline_prompts_learners.models.reward.families import of_rows
from offline_prompts_learners.nn.sampling import assign_folds

_FOLDS = 2
_ROUNDING = 1e-4  # Predictions that differ by less than this, in standard units, are the same.


@dataclass(frozen=True, eq=False)
class Predictions:
    """Called with rows and prompts, it gives q(x_i, a) as (b, k), in the units of `data.reward`.

    Each row is predicted by the model of its `fold`.
    """

    data: Data
    models: list[FittedModel]
    fold: Tensor  # (n,)
    slope: float = 1.0  # That every prediction is multiplied by.

    @classmethod
    def of(cls, data: Data, model: FittedModel) -> Self:
        """From one model, which may or may not have been fitted on these rows."""
        return cls(data, [model], torch.zeros_like(data.rows))

    @classmethod
    def cross_fitted(
        cls, data: Data, rng: torch.Generator, fit: Callable[[list[Tensor]], Sequence[FittedModel]]
    ) -> Self:
        """Each row from a model that did not see it. `fit` makes a model from each of some sets of rows."""
        fold, outside = assign_folds(data.rows, _FOLDS, rng, data.unit)
        return cls(data, list(fit(outside)), fold)

    def calibrated(self) -> Self:
        """Scaled by the slope of reward on prediction, so that a wrong model adds no noise to an estimate."""
        predicted = self.at_logged_prompts().double()
        predicted -= predicted.mean()
        square = float(predicted @ predicted)
        varies = square > len(predicted) * _ROUNDING**2
        return (
            replace(self, slope=self.slope * float(predicted @ self.data.reward.double()) / square) if varies else self
        )

    @torch.no_grad()
    def __call__(
        self, rows: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        if len(self.models) == 1:
            (model,) = self.models
            return model.in_standard_units(model(self.data.obs[rows], prompts, sentence, noise), self.data).mul_(
                self.slope
            )
        values = torch.empty(len(rows), prompts.shape[1], device=self.data.device)
        for fold, model in enumerate(self.models):
            inside = torch.where(self.fold[rows] == fold)[0]
            if len(inside):
                output = model(self.data.obs[rows[inside]], *of_rows(inside, prompts, sentence), noise)
                values[inside] = model.in_standard_units(output, self.data)
        return values.mul_(self.slope)

    def at_logged_prompts(self) -> Tensor:
        """(n,): q(x_i, a_i)"""
        return self(self.data.rows, self.data.action[:, None])[:, 0]

    def logged(self) -> Tensor:
        """(n,): q(x_i, s_i) if the models read sentences and the logs have them, and else q(x_i, a_i)."""
        data = self.data
        sentences = self.models[0].sentence_model
        if sentences is None or data.logs.sentence_embedding is None:
            return self.at_logged_prompts()
        return self(data.rows, data.action[:, None], sentences.logged(data)[:, None])[:, 0]
