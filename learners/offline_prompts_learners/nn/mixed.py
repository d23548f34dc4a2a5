"""A Bayesian linear model made of blocks, whose variances the evidence chooses. Its cost is linear in rows and weights.

Weights are independent and normal. The evidence for a block's variance rests on the squared norm of its weights'
posterior means, against what data drawn from the model itself would give. So a few such data sets are drawn and fitted
beside the real one: a Monte Carlo estimate takes the place of the trace of an inverse. Fits are by conjugate gradients.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from offline_prompts_learners.nn.blocks import Block
from offline_prompts_learners.nn.evidence import Variance
from offline_prompts_learners.nn.sampling import normal

# From the (n, problems) fitted values, or None at the start, to the targets and the row weights of the next fit.
Response = Callable[[Tensor | None], tuple[Tensor, Tensor]]

_DRAWS = 7  # Simulated data sets. They add a seventh to the variance that the real data's own noise causes.
_ROUNDS = 7  # Of revising the variances,
_STEPS_PER_ROUND = 12  # each of which goes on from the last one's solution,
_ROUGH = 2e-4  # and needs only this tolerance.
_MAX_STEPS = 80
_TOLERANCE = 1e-6  # A fit is done once a step gains less than this share of the targets' sum of squares.
_MIN_NOISE = 0.02  # In the targets' standard units. Near a perfect fit, conjugate gradients converge too slowly.
_TINY = 1e-30


class Solution(NamedTuple):
    weights: Tensor  # (size, problems)
    fitted: Tensor  # (n, problems)


class Component(NamedTuple):
    block: Block
    variance: Variance


@dataclass(frozen=True, eq=False)
class MixedModel:
    """target = the sum over the `components` of X w, plus noise whose variance is `noise` over the row's weight."""

    components: list[Component]
    noise: float

    @property
    def sizes(self) -> list[int]:
        return [len(block.band) for block, _ in self.components]

    def solve(
        self,
        target: Tensor,
        row_weight: Tensor,
        start: Tensor | None = None,
        steps: int = _MAX_STEPS,
        tolerance: float = _TOLERANCE,
    ) -> Solution:
        """Posterior means. `target` and `row_weight` are each (n, problems) or (n, 1)."""
        penalty = self.noise / self._variances[:, None]
        scaling = 1 / (penalty + self._diagonal(row_weight.mean(1))[:, None])
        target, row_weight = torch.broadcast_tensors(target, row_weight)
        weights = target.new_zeros(len(penalty), target.shape[1]) if start is None else start.clone()
        fitted = target.new_zeros(target.shape) if start is None else self._times(weights)
        enough = tolerance * (row_weight * target.square()).sum(0)

        gradient = self._transposed_times(row_weight * (target - fitted)) - penalty * weights
        direction = scaling * gradient
        progress = (gradient * direction).sum(0)
        for _ in range(steps):
            moved = self._times(direction)
            curved = self._transposed_times(row_weight * moved).addcmul_(penalty, direction)
            length = progress / (direction * curved).sum(0).clamp_min(_TINY)
            weights.addcmul_(length, direction)
            fitted.addcmul_(length, moved)
            if (length * progress <= enough).all():
                break
            scaled = scaling * gradient.addcmul_(length, curved, value=-1)
            earlier = progress
            progress = (gradient * scaled).sum(0)
            direction = scaled.addcmul_(progress / earlier.clamp_min(_TINY), direction)
        return Solution(weights, fitted)

    def tuned(
        self,
        response: Response,
        rng: torch.Generator,
        errors: Callable[[Tensor], Tensor] | None = None,
        known_noise: bool = False,
        strict: bool = False,
    ) -> "MixedModel":
        """With the variances that the data bear out, and without the blocks that they rule out.

        `errors` turns independent draws into the rows' noise, times the root of their weight, if that is not the same.
        With `strict`, blocks that are still in doubt at the end are dropped too.
        """
        model = self
        target, row_weight = response(None)
        signs = normal((sum(self.sizes), _DRAWS), rng, target.device).sign()  # Their squares add no noise.
        draws = normal((len(target), _DRAWS), rng, target.device)
        draws = draws if errors is None else errors(draws)
        weights = None
        for rounds_left in reversed(range(_ROUNDS)):
            targets = torch.cat([target, model._simulate(signs, draws, row_weight)[1]], 1)
            weights, fitted = model.solve(targets, row_weight, weights, _STEPS_PER_ROUND, _ROUGH)
            left = row_weight[:, 0] @ (targets - fitted).square()
            misfit = float(left[0] / left[1:].mean().clamp_min(_TINY))
            noise = self.noise if known_noise else max(model.noise * misfit, _MIN_NOISE * self.noise)

            revised = model._revised(weights, row_weight[:, 0], noise)
            kept = [not variance.is_ruled_out(strict and not rounds_left) for _, variance in revised]
            stays = torch.tensor(kept).repeat_interleave(torch.tensor(model.sizes)).to(target.device)
            weights = weights[stays]
            signs = signs[stays]
            model = MixedModel(list(itertools.compress(revised, kept)), noise)
            target, row_weight = response(fitted[:, :1])
        return model

    def posterior_errors(self, row_weight: Tensor, draws: int, rng: torch.Generator) -> Tensor:
        """(size, draws) from the posterior, less its mean: how far fits to simulated data miss their own weights."""
        errors = normal((len(row_weight), draws), rng, row_weight.device)
        truth, targets = self._simulate(normal((sum(self.sizes), draws), rng, row_weight.device), errors, row_weight)
        return truth - self.solve(targets, row_weight).weights

    def _revised(self, weights: Tensor, row_weight: Tensor, noise: float) -> list[Component]:
        """What the change to `noise` explains is taken out first, or every block would try to explain it as well."""
        squares = weights.square()
        real = (squares[:, 0] * self.noise / noise).split(self.sizes)
        expected = squares[:, 1:].mean(1).split(self.sizes)
        information = (self._diagonal(row_weight) / self.noise).split(self.sizes)
        return [
            Component(block, variance.revised(block.band, of_real, of_draws, known, len(row_weight)))
            for (block, variance), of_real, of_draws, known in zip(
                self.components, real, expected, information, strict=True
            )
        ]

    @cached_property
    def _variances(self) -> Tensor:
        return torch.cat([variance.of_weights(block.band) for block, variance in self.components])

    def _simulate(self, draws: Tensor, errors: Tensor, row_weight: Tensor) -> tuple[Tensor, Tensor]:
        """Weights from the prior, and the targets that they give."""
        weights = self._variances.sqrt()[:, None] * draws
        return weights, self._times(weights) + (self.noise / row_weight).sqrt() * errors

    def _times(self, weights: Tensor) -> Tensor:
        parts = (block.times(own) for (block, _), own in zip(self.components, weights.split(self.sizes), strict=True))
        total = next(parts)
        for part in parts:
            total += part
        return total

    def _transposed_times(self, values: Tensor) -> Tensor:
        return torch.cat([block.transposed_times(values) for block, _ in self.components])

    def _diagonal(self, row_weight: Tensor) -> Tensor:
        return torch.cat([block.diagonal(row_weight) for block, _ in self.components])
