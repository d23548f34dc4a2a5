"""Means over seeds."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit


def mean_and_margin(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and half the width of its 95% interval (NaN for a single value)."""
    n = len(values)
    return float(np.mean(values)), float(stdtrit(n - 1, 0.975) * np.std(values, ddof=1) / n**0.5) if n > 1 else np.nan
