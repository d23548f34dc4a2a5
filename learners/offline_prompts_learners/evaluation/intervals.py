"""From an estimate and what is known of its error to a confidence interval. docs/intervals.md has the derivation."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from offline_prompts.logs import LoggedDataset

_ROUNDING = 16 * np.finfo(float).eps  # Of a mean, relative to the rewards' size.


class Bounds(NamedTuple):
    value: float
    lower: float
    upper: float


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def of_rewards(cls, logs: LoggedDataset) -> Self:
        """That seen. For clicks it is 0 to 1, even if the logs hold only one of the two."""
        return cls(0.0, 1.0) if logs.reward_type == "binary" else cls(logs.reward.min(), logs.reward.max())

    @property
    def span(self) -> float:
        return self.high - self.low


@dataclass(frozen=True)
class Picked:
    """How a policy owes itself to the rows that it is judged on. Rivals favour upward noise, and folds add to both."""

    rivals: int = 1  # It is the best of this many,
    luck: float = 0.0  # whose winner is lucky by this many standard errors on average.
    folds: int = 1  # Or it is judged by this many stand-ins, each of which learned from the others' rows.

    @property
    def upward_factor(self) -> float:
        """On the variance. A pair of rows in two folds counts twice: each once as learned from, and once as tested."""
        return 2 - 1 / self.folds

    @property
    def downward_factor(self) -> float:
        """On the variance. It is exact for two tied prompts, where the stand-ins' choices flip and the tail is long."""
        return 1 + 2 * (self.folds - 1) / (np.pi * max(2 * self.folds - 3, 1) ** 0.5)


@dataclass(frozen=True, kw_only=True)
class Error:
    """estimate - truth = noise + bias. The noise is Student's t, and the bias is from -`above` to `below`."""

    variance: float
    degrees_of_freedom: float
    below: float = 0.0
    above: float = 0.0
    picked: Picked = field(default_factory=Picked)

    @property
    def standard_error(self) -> float | None:
        return float(self.variance**0.5) if self.variance < np.inf else None

    def margin(self, risk: float) -> float:
        """What the noise exceeds with that risk, in one direction."""
        return float(stdtrit(self.degrees_of_freedom, 1 - risk)) * self.variance**0.5

    def interval(self, value: float, confidence: float, rewards: Range, is_gain: bool) -> Bounds:
        """The lower end holds for all rivals at once.

        Only a clear winner can win in spite of downward noise. It spends little of the lower end's risk, and so the
        upper end may have the rest.
        """
        risk = (1 - confidence) / 2
        rounding = _ROUNDING * max(map(abs, rewards))
        possible = Range(-rewards.span - rounding, rewards.span + rounding) if is_gain else rewards
        upward_noise = self.margin(risk / self.picked.rivals) * self.picked.upward_factor**0.5
        lower = np.clip(value - upward_noise - self.below - rounding, *possible)
        downward_noise = self.margin(2 * risk - risk / self.picked.rivals) * self.picked.downward_factor**0.5
        upper = np.clip(value + downward_noise + self.above + rounding, *possible)
        value -= self.picked.luck * (self.standard_error or 0)
        # An estimate can lie outside what is possible, and its interval must still hold it.
        return Bounds(float(value), float(min(lower, value)), float(max(upper, value)))


def unsupported_bias(share: float, assumed: float, rewards: Range) -> tuple[float, float]:
    """(below, above), if a `share` of the choices was `assumed` to pay that, and may pay anything."""
    return share * max(assumed - rewards.low, 0), share * max(rewards.high - assumed, 0)


def log_smoothed(weight: np.ndarray, reward: np.ndarray, rewards: Range, risk: float) -> Bounds:
    """Bounds on mean(weight * reward) that hold at any sample size, each with that `risk`.

    For rewards u in [0, 1], mean(log(1 + c w u)) / c - log(1 / risk) / (c n) exceeds the value with that risk.
    The same for 1 - u bounds it from above. c = 1 / sqrt(n) balances the two terms.
    """
    n = len(reward)
    c = n**-0.5
    slack = np.log(1 / risk) / (c * n)
    span = rewards.span or 1.0
    unit = (reward - rewards.low) / span
    smoothed = np.log1p(c * weight * unit).mean() / c
    smoothed_shortfall = np.log1p(c * weight * (1 - unit)).mean() / c
    lower = max(smoothed - slack, 0)
    upper = min(1 - smoothed_shortfall + slack, 1)
    return Bounds(*(float(rewards.low + span * part) for part in (np.clip(smoothed, lower, upper), lower, upper)))
