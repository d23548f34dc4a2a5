"""What an experiment is: labelled jobs, and a way to sum up their results."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from offline_prompts_baselines.experiments.sweep import Job
from offline_prompts_baselines.summary import mean_and_margin

Labelled = list[tuple[dict[str, Any], Job]]
_TRAINED_IN_STEPS = ("OnlinePG", "DSO", "DR", "IS", "POTEC", "Regression", "SentenceRegression", "DoublyRobustDSO")


@dataclass(frozen=True)
class Options:
    """`quick` shrinks everything. `extra` has users' learners or agents, each with a hash of its code.

    `tables` are files of real rewards, for the experiments that take any. A table that has the column `split_by` keeps
    its groups whole when contexts are held out. `only` names the methods to run, if not all. With `any_code`,
    results that other code left are not computed again.
    """

    quick: bool = False
    seeds: int | None = None
    extra: dict[str, str] = field(default_factory=dict)
    tables: tuple[Path, ...] = ()
    split_by: str | None = None
    only: tuple[str, ...] = ()
    any_code: bool = False

    def seed_range(self, usual: int) -> range:
        return range(self.seeds or (2 if self.quick else usual))

    def table_problems(self) -> dict[str, dict[str, Any]]:
        """Each table's, by name. Results are kept under a hash of its contents."""
        return {
            path.name.split(".")[0]: {"table": str(path), "content": hashlib.sha256(path.read_bytes()).hexdigest()}
            for path in self.tables
        }

    def problem(self, **settings: Any) -> dict[str, Any]:
        if self.quick:
            settings["n_prompts"] = min(settings.get("n_prompts", 1000), 30)
        return settings

    def learn(
        self, problem: dict[str, Any], seed: int, method: str, rows: int = 8000, generator: bool = True, **settings: Any
    ) -> Job:
        job = {
            "kind": "learn",
            "problem": self.problem(**problem),
            "seed": seed,
            "method": method,
            "settings": settings,
        }
        if self.quick and method in _TRAINED_IN_STEPS:
            settings["steps"] = 30
        if method in self.extra:
            job["code"] = self.extra[method]
        if method == "OnlinePG":
            return job
        # Smaller logs are the start of the default ones.
        shrink = 25 if self.quick else 1
        return job | {
            "rows": rows // shrink,
            "collected": max(rows, 8000) // shrink,
            "generator": generator and not self.quick,
        }


@dataclass(frozen=True)
class Experiment:
    """`summarise(runs, figure)` gives the table, and may draw a figure at that path."""

    jobs: Callable[[Options], Labelled]
    summarise: Callable[[pd.DataFrame, Path], pd.DataFrame]


def with_margin(values: Any, digits: int = 2) -> str:
    mean, margin = mean_and_margin(list(values))
    return f"{mean:.{digits}f}" + ("" if pd.isna(margin) else f" ± {margin:.{digits}f}")


def table_of(runs: pd.DataFrame, rows: str, columns: str, values: str = "optimality", digits: int = 2) -> pd.DataFrame:
    cells = runs.groupby([rows, columns], sort=False)[values].agg(with_margin, digits=digits).unstack()
    return cells.reindex(index=runs[rows].unique(), columns=runs[columns].unique()).fillna("")
