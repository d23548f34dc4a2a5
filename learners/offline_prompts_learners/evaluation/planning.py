"""How much more data would settle an unclear gain."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from offline_prompts_learners.data import Data
from offline_prompts_learners.evaluation.ab_table import CONFIDENCE
from offline_prompts_learners.evaluation.estimate import Estimate
from offline_prompts_learners.evaluation.intervals import Range
from offline_prompts_learners.evaluation.noise import Noise

_POWER = 0.8  # The usual chance that a test is planned to have of showing a true gain.
_EVEN_SPLIT = 0.5  # Which needs the fewest rows.
_MIN_ROWS = 100  # A smaller test is too small for the normal approximation.
_MAX_ROWS = 1e9  # A gain that needs more is too small to chase.
_MIN_EFFECTIVE_ROWS = 10
_MOSTLY_UNSUPPORTED = 0.5
_NOTABLE_UNSUPPORTED = 0.05  # Beyond this, more logs of the same kind would leave too much unknown.


@dataclass(frozen=True)
class NextStep:
    """What would show a gain of the size seen, four times in five.

    Either `rows` new rows with the new policy on `explore` of the traffic, or `rows_as_now` more as they are
    logged now, if that could do it. Where users are randomised, `users` is how many those first rows would have.
    """

    rows: int
    users: int | None
    explore: float
    rows_as_now: int | None


def is_unseen(gain: Estimate) -> bool:
    """Whether the logs hold so little of the policy's choices that its gain has no size to plan by."""
    return gain.effective_rows < _MIN_EFFECTIVE_ROWS or gain.unsupported > _MOSTLY_UNSUPPORTED


def next_step(gain: Estimate, data: Data, parts: int = 1) -> NextStep | None:
    """None if the gain is settled already, is too near 0 for any test, or has hardly been seen.

    The gain is from that many `parts` of the size of `data`.
    """
    if gain.verdict != "unclear" or gain.value == 0 or is_unseen(gain):
        return None
    n = len(data)
    noise = Noise.of(data.logs.reward, data.design.unit, Range.of_rewards(data.logs).span)
    variance_per_row = noise.pooled(np.ones(n)) / n
    standard_errors = ndtri((1 + CONFIDENCE) / 2) + ndtri(_POWER)
    rows = variance_per_row / (_EVEN_SPLIT * (1 - _EVEN_SPLIT)) * (standard_errors / gain.value) ** 2
    if not 0 < rows < _MAX_ROWS:
        return None
    rows = max(rows, _MIN_ROWS)
    requests = data.row_weight.mean()  # That each row stands for.
    rows_as_now = None
    if gain.explores and gain.standard_error is not None and gain.unsupported < _NOTABLE_UNSUPPORTED:
        margin = gain.value - gain.lower if gain.value > 0 else gain.upper - gain.value
        growth = ((margin + ndtri(_POWER) * gain.standard_error) / gain.value) ** 2
        rows_as_now = (
            _rounded_up(parts * n * requests * (growth - 1)) if parts * n * growth < _MAX_ROWS and growth > 1 else None
        )
    users = None if data.design.randomised_by in ("request", "time") else _rounded_up(rows * data.design.n_units / n)
    return NextStep(_rounded_up(rows * requests), users, _EVEN_SPLIT, rows_as_now)


def _rounded_up(count: float) -> int:
    """To two significant digits."""
    step = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return math.ceil(count / step) * step
