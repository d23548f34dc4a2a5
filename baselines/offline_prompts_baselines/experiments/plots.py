"""Figures: means with 95% intervals."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from offline_prompts.storage import replacing
from offline_prompts_baselines.summary import mean_and_margin


def lines(
    runs: pd.DataFrame,
    path: Path,
    y: str,
    *,
    even: bool = True,
    crosses: dict[tuple[str, str, Any], float] | None = None,
) -> None:
    """A panel for each "panel", and a line over "x" for each "method". `crosses` marks (panel, method, x) values."""
    panels = runs["panel"].unique()
    methods = list(runs["method"].unique())
    figure = Figure((4.4 * len(panels) + 2.4, 4), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=even, squeeze=False)[0]
    handles = {}
    for ax, panel in zip(axes, panels, strict=True):
        shown = runs[runs["panel"] == panel]
        xs = sorted(shown["x"].unique())
        for method, own in shown.groupby("method", sort=False):
            number = methods.index(method)
            by_x = own.groupby("x")[y]
            mean, margin = np.array([mean_and_margin(values.tolist()) for _, values in by_x]).T
            at = [xs.index(x) if even else x for x in by_x.groups]
            style: dict[str, Any] = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":")[number // 10 % 3]}
            (handles[method],) = ax.plot(at, mean, marker="o" if even else "", markersize=3, **style)
            ax.fill_between(at, mean - margin, mean + margin, alpha=0.12, color=style["color"], linewidth=0)
        for (where, method, x), value in (crosses or {}).items():
            if where == panel and x in xs:
                ax.plot(xs.index(x), value, "x", color=f"C{methods.index(method)}")
        ax.set_xlabel(panel)
        if even:
            ax.set_xticks(range(len(xs)), [f"{x:g}" for x in xs])
    axes[0].set_ylabel(y)
    if y == "optimality":
        axes[0].set_ylim(-0.2, 1.05)
    figure.legend(
        handles.values(),
        handles.keys(),
        loc="outside right center",
        fontsize=8,
        title="x: published" if crosses else None,
    )
    _save(figure, path)


def bars(runs: pd.DataFrame, path: Path, y: str) -> None:
    groups = runs.groupby("method", sort=False)[y]
    mean, margin = np.array([mean_and_margin(values.tolist()) for _, values in groups]).T
    figure = Figure((7, 3.6), layout="constrained")
    ax = figure.subplots()
    ax.barh([str(name) for name, _ in groups], mean, xerr=margin)
    ax.invert_yaxis()
    ax.set_xlabel(y)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as new:
        figure.savefig(new, dpi=90)
