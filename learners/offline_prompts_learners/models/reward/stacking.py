"""Choosing and weighting reward models from their held-out predictions.

A model's level on a row is its mean prediction over prompts, and its effect is its prediction for the logged prompt
less that. Only effects move a policy, so they decide the choice.
"""

from dataclasses import dataclass

import numpy as np

SIGNIFICANT = 3.0  # Standard errors. Strict, because several candidates compete, and networks stop on the same rows.
_WORTH_BLENDING = 2.0  # Standard errors. A model that is let in by chance gets little weight, and costs little.
_MAX_MODELS = 3  # Each one slows every request.
_COLLINEAR = 1e-6  # Models' levels are often all but the same.
_NO_EFFECT = 1e-4  # Effects under this share of the reward's standard deviation are rounding.
_PRIOR_ROWS = 4  # The pull of the weights towards an even share, which decides them when the rows cannot.
_MIN_WEIGHT = 0.01  # A chosen model is never turned upside down.


@dataclass(frozen=True)
class HeldOut:
    """Rewards and predictions on m held-out rows, in standard units."""

    reward: np.ndarray  # (m,)
    level: np.ndarray  # (m, models)
    effect: np.ndarray  # (m, models)
    weight: np.ndarray  # (m,)
    unit: np.ndarray | None  # (m,), if rows were randomised together

    def t_statistics(self, chosen: list[int]) -> np.ndarray:
        """(models,): how surely each effect predicts reward, beyond all the levels and the `chosen` effects."""
        root_weight = np.sqrt(self.weight)[:, None]
        known = root_weight * np.c_[np.ones(len(self.reward)), self.level, self.effect[:, chosen]]
        both = root_weight * np.c_[self.reward, self.effect]
        unexplained = both - known @ np.linalg.lstsq(known, both, rcond=_COLLINEAR)[0]
        reward, effect = np.split(unexplained, [1], axis=1)
        products = reward * effect
        # The robust standard error, but no less than the classical one.
        error = np.maximum(products.std(0), reward.std() * effect.std(0)) / np.sqrt(len(reward))
        if self.unit is not None:
            by_unit = [np.bincount(self.unit, column - column.mean()) for column in products.T]
            error = np.maximum(error, np.linalg.norm(by_unit, axis=1) / len(reward))
        usable = (effect.std(0) > _NO_EFFECT * self.reward.std()) & (error > 0)
        return np.divide(products.mean(0), error, out=np.zeros_like(error), where=usable)

    def forward_selection(self, preference: np.ndarray) -> list[int]:
        """The best model, and then any that add significantly.

        `preference` (models,) is added to the first t statistics, in full once those are significant.
        """
        evidence = self.t_statistics([])
        chosen = [int(np.argmax(evidence + preference * np.clip(evidence / SIGNIFICANT, 0, 1)))]
        while len(chosen) < _MAX_MODELS and (gain := self.t_statistics(chosen)).max() > _WORTH_BLENDING:
            chosen.append(int(gain.argmax()))
        return chosen

    def weights(self, chosen: list[int]) -> tuple[np.ndarray, np.ndarray, float]:
        """The `chosen` models' weights on effect and on level, and the constant, by ridge regression."""
        effect = self.effect[:, chosen]
        level = self.level[:, chosen]
        design = np.c_[effect, level - level.mean(0)]
        even = np.full(design.shape[1], 1 / len(chosen))
        unexplained = self.reward - self.reward.mean() - design @ even
        penalty = _PRIOR_ROWS * (self.reward.var() or 1.0) * np.eye(len(even))
        weighted = design.T * self.weight
        weights = even + np.linalg.solve(weighted @ design + penalty, weighted @ unexplained)
        on_effect, on_level = np.split(weights, 2)
        on_effect = on_effect.clip(_MIN_WEIGHT)
        return on_effect, on_level, float(np.mean(self.reward - effect @ on_effect - level @ on_level))
