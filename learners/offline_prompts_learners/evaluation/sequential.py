"""A confidence sequence for the gain over a holdout: intervals that all hold at once, however often one is read.

The boundary is Robbins's (1970) normal mixture, with an estimated variance as in Waudby-Smith, Arbour, Sinha, Kennedy
and Ramdas (2024), "Time-uniform central limit theory and asymptotic confidence sequences". See docs/intervals.md.
"""

from dataclasses import dataclass

import numpy as np

_MIN_UNITS = 30  # On each side, for the means to be about normal.
_MIXTURE_ROWS = 200  # The boundary is tightest at about eight times this many, and widens very slowly from there.


@dataclass(frozen=True)
class Contrast:
    """The mean outcome on each side, and the bounds of `live` less `held`. Those are None while units are too few."""

    live: float
    held: float
    lower: float | None
    upper: float | None


def against_holdout(
    outcome: np.ndarray, held: np.ndarray, share: np.ndarray, unit: np.ndarray, risk: float
) -> Contrast:
    """All are (n,), with rows on both sides. Each `unit` was `held` out with the probability `share`.

    `risk` is of ever missing the truth.
    """
    # Weights that undo the shares, in case those changed while the outcome drifted.
    sides = [~held / (1 - share), held / share]
    weights = [side / side.sum() for side in sides]
    live, control = (float(weight @ outcome) for weight in weights)
    if min(len(np.unique(unit[side])) for side in (held, ~held)) < _MIN_UNITS:
        return Contrast(live, control, None, None)

    def variance(terms: np.ndarray) -> float:
        return float(np.square(np.bincount(unit, terms)).sum())

    # A small holdout that has seen no rare outcome yet seems to have no variance. The other side knows better.
    observed = variance(weights[0] * (outcome - live) - weights[1] * (outcome - control))
    if_alike = variance((outcome - outcome.mean()) / np.sqrt(share * (1 - share)) / len(outcome))
    rows = held.sum() * (~held).sum() / len(held)
    margin = float(boundary(rows, risk) * np.sqrt(max(observed, if_alike)))
    return Contrast(live, control, live - control - margin, live - control + margin)


def boundary(rows: float, risk: float) -> float:
    """The standard errors that a mean of that many `rows` ever exceeds, either way, with probability `risk`."""
    return float(np.sqrt((1 + _MIXTURE_ROWS / rows) * np.log((1 + rows / _MIXTURE_ROWS) / risk**2)))
