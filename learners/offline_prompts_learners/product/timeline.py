"""The geometry of the report's two plots: each prompt's traffic, and its reward, over time.

Everything is in percent of the plot's width and height, so that the page can stretch it and keep its labels legible.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from offline_prompts.logs import LoggedDataset
from offline_prompts.tables.log_table import LogTable
from offline_prompts_learners.product.wording import day

# Okabe and Ito's, which stay apart for readers with any common colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_OTHERS = "#9aa3b0"
_MAX_BINS = 28
_ROWS_PER_BAR = 100
_ROWS_PER_POINT = 300  # On average, so that a line shows more than noise.
_MIN_ROWS_PER_POINT = 20
_PADDING = 0.08  # Of the rewards' range, above and below the lines.


class Series(NamedTuple):
    prompt: int | None  # None stands for all the other prompts.
    colour: str
    bars: list[tuple[float, float, float]]  # Left, top and height.
    lines: list[str]  # Unbroken runs of points.


@dataclass(frozen=True)
class Timeline:
    series: list[Series]
    bar_width: float
    start: str
    end: str
    low: float
    high: float
    changes: list[float]  # Where a new period starts.

    @classmethod
    def of(cls, table: LogTable, logs: LoggedDataset, period: np.ndarray, prompts: list[int]) -> Self | None:
        """For some `prompts`, one a colour. None if the rows have no order in time."""
        if table.times is None and not period.any():
            return None
        time = np.arange(1.0, len(logs) + 1) if table.times is None else table.times.values
        if not np.ptp(time):
            return None
        group = np.full(logs.n_prompts, len(prompts))
        group[prompts] = np.arange(len(prompts))
        group = group[logs.action]
        across = (time - time.min()) / np.ptp(time)
        most_bins = min(len(np.unique(time)), _MAX_BINS)
        bars = max(2, min(len(logs) // _ROWS_PER_BAR, most_bins))
        points = max(2, min(len(logs) // (_ROWS_PER_POINT * len(np.unique(group))), most_bins))

        def totals(bins: int, values: np.ndarray | None) -> np.ndarray:
            """(groups, bins)"""
            cell = np.minimum(across * bins, bins - 1).astype(int) + bins * group
            return np.bincount(cell, values, bins * (len(prompts) + 1)).reshape(-1, bins)

        requests = totals(bars, logs.weight)
        share = 100 * requests / requests.sum(0).clip(1)
        rows = totals(points, None)
        mean = np.where(rows >= _MIN_ROWS_PER_POINT, totals(points, table.metric) / rows.clip(1), np.nan)
        low, high = (np.nanmin(mean), np.nanmax(mean)) if np.isfinite(mean).any() else (0.0, 1.0)
        padding = _PADDING * (high - low) or 1.0
        low = max(low - padding, table.metric.min())
        high = min(high + padding, table.metric.max())
        height = 100 * (high - mean) / (high - low or 1)
        top = 100 - share.cumsum(0)
        series = [
            Series(
                prompts[index] if index < len(prompts) else None,
                COLOURS[index] if index < len(prompts) else _OTHERS,
                [(100 * at / bars, top[index, at], share[index, at]) for at in np.flatnonzero(share[index])],
                _runs(100 * (np.arange(points) + 0.5) / points, height[index]),
            )
            for index in np.unique(group)
        ]
        label = day if table.times is not None and table.times.are_dates else lambda value: f"{value:,.10g}"
        ends = [label(end) if table.times is not None else f"row {end:,.0f}" for end in (time.min(), time.max())]
        changes = [100 * across[period == one].min() for one in np.unique(period)[1:]]
        return cls(series, 100 / bars, ends[0], ends[1], float(low), float(high), changes)


def _runs(across: np.ndarray, down: np.ndarray) -> list[str]:
    """SVG points, broken wherever `down` is NaN. Each run repeats its first point, so that a lone one shows."""
    runs = [run[np.isfinite(down[run])] for run in np.split(np.arange(len(down)), np.flatnonzero(np.isnan(down)))]
    return [" ".join(f"{across[at]:.1f},{down[at]:.1f}" for at in (run[0], *run)) for run in runs if len(run)]
