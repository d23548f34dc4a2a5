"""Confidence intervals for estimates of the form mean(direct) + mean(weight * residual)."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class Rung:
    """One way of weighting the rows. `expected_square` is what the logging policy implies for a weight's square."""

    weight: np.ndarray
    expected_square: float = 0.0

    @property
    def rows(self) -> float:
        """Kish's effective sample size, but at most twice the expected one: the heaviest rows may not have come up."""
        square = float(self.weight @ self.weight)
        seen = self.weight.sum() ** 2 / square if square else 0.0
        return float(min(seen, 2 * len(self.weight) / max(self.expected_square, 1e-9)))


@dataclass(frozen=True)
class Terms:
    """One policy's estimate, row by row. If `normalised`, the weights are scaled to a mean of 1."""

    name: str
    direct: np.ndarray
    rung: Rung
    residual: np.ndarray
    normalised: bool = False
    unsupported: float = 0.0
    doubt: float = 0.0  # How far, and which way, the estimate may be biased. The interval reaches that much further.

    def value_and_influence(self) -> tuple[float, np.ndarray, np.ndarray]:
        """The estimate, each row's centred part in it, and the weights as used."""
        weight = self.rung.weight
        weight = weight / weight.mean() if self.normalised and weight.any() else weight
        correction = float(np.mean(weight * self.residual))
        influence = self.direct + weight * (self.residual - self.normalised * correction)
        return float(self.direct.mean()) + correction, influence - influence.mean(), weight


def interval(
    sides: list[Terms], low: float, high: float, confidence: float, user_id: np.ndarray | None
) -> tuple[float, float, float]:
    """(value, lower, upper) of the first side, less the second if there is one, for rewards from `low` to `high`."""
    values, influences, weights = zip(*(side.value_and_influence() for side in sides), strict=True)
    value, influence, weight = (parts[0] - sum(parts[1:]) for parts in (values, influences, weights))
    n = len(influence)
    variance, units = float(influence @ influence), n
    if user_id is not None:
        by_user = np.bincount(np.unique(user_id.astype(str), return_inverse=True)[1], influence)
        variance, units = max(variance, float(by_user @ by_user)), len(by_user)
    # A few heavy rows can look alike by luck, as when none was clicked, so the residuals' overall spread is a floor.
    spread = sides[0].residual.var() or (sides[0].name != "direct") * (high - low) ** 2 * 2 / n
    unseen = sum(max(0, n * side.rung.expected_square / 2 - w @ w) for side, w in zip(sides, weights, strict=True))
    variance = max(variance * units / max(units - 1, 1), spread * float(weight @ weight)) + spread * unseen
    rows = min(units, *(side.rung.rows for side in sides))
    half = float(stdtrit(rows - 1, (1 + confidence) / 2)) * np.sqrt(variance) / n if rows >= 2 else np.inf
    lower, upper = value - half, value + half
    for sign, side, own in zip((1, -1), sides, values, strict=False):
        down, up = side.unsupported * max(own - low, 0), side.unsupported * max(high - own, 0)
        # Weights that are not normalised count unsupported prompts as paying nothing.
        if not side.normalised and not side.direct.any():
            down, up = side.unsupported * max(-low, 0), side.unsupported * max(high, 0)
        down, up = down + max(-side.doubt, 0), up + max(side.doubt, 0)
        lower, upper = (lower - down, upper + up) if sign > 0 else (lower - up, upper + down)
    least, most = (low, high) if len(sides) == 1 else (low - high, high - low)
    return value, float(min(max(lower, least), value)), float(max(min(upper, most), value))


def smoothed_bounds(sides: list[Terms], low: float, high: float, confidence: float) -> tuple[float, float, float]:
    """Logarithmic smoothing (Sakhi et al., 2024): bounds that hold at any number of independent rows.

    With rewards u in [0, 1], mean(log(1 + c w u)) / c - log(1 / delta) / (c n) is below the value with probability
    1 - delta. The same for 1 - u bounds it from above.
    """
    n, span = len(sides[0].residual), (high - low) or 1.0
    smoothing, risk = n**-0.5, (1 - confidence) / (2 * len(sides))
    slack = np.log(1 / risk) / (smoothing * n)
    bounds = []
    for side in sides:
        unit = (side.residual - low) / span
        gain, loss = (np.log1p(smoothing * side.rung.weight * part).mean() / smoothing for part in (unit, 1 - unit))
        lower, upper = max(gain - slack, 0), min(1 - loss + slack, 1)
        bounds.append(low + span * np.array([np.clip(gain, lower, upper), lower, upper]))
    value, lower, upper = bounds[0] if len(sides) == 1 else bounds[0] - bounds[1][[0, 2, 1]]
    return float(value), float(lower), float(upper)
