"""Every learner on tables of real rewards, by its regret to the best single prompt on held-out contexts."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.tables import read_table
from offline_prompts.tables.columns import find_column
from offline_prompts_baselines.experiments.experiment import Experiment, Labelled, Options, table_of
from offline_prompts_baselines.experiments.paper import OURS, PAPERS, rivals
from offline_prompts_baselines.summary import mean_and_margin

_ROWS = (300, 1000, 3000, 10_000)
_QUICK_ROWS = (200,)
_COLLECTED = 20_000
_RATED = (150, 300, 600, 1200, 2400)
_ROUNDING = 1e-9
_REFERENCE = "ABWinner"
_BEST_LOGGED = "The best prompt on the logged contexts"


def problems(options: Options) -> dict[str, dict[str, Any]]:
    """Each table's, by name, with the column to split by if it has that."""
    if not options.tables:
        raise ValueError("this experiment needs one or more tables of real rewards: name their files after it")
    found = {name: {"env": "replay", **problem} for name, problem in options.table_problems().items()}
    for problem in found.values():
        if options.split_by and find_column(read_table(problem["table"]), options.split_by, required=False):
            problem["split_by"] = options.split_by
    return found


def _jobs(options: Options) -> Labelled:
    methods = dict.fromkeys([_REFERENCE, "AutoLearner", *rivals(), *OURS, *PAPERS, *options.extra])
    jobs = []
    for name, problem in problems(options).items():
        has_sentences = find_column(read_table(problem["table"]), "sentence", required=False)
        for rows in _QUICK_ROWS if options.quick else _ROWS:
            for method in methods:
                if has_sentences or method not in ("DSO", "SentenceRegression", "DoublyRobustDSO"):
                    for seed in options.seed_range(20):
                        job = options.learn({}, seed, method, generator=False)
                        job |= {"problem": problem, "rows": rows, "collected": rows}
                        jobs.append(({"table": name, "rows": rows, "method": method}, job))
    return jobs


def summarise(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    """Each cell is a method's mean regret over the A/B winner's, with the margin of their paired difference.

    The held-out contexts have their own luck, so even knowing every logged context in full leaves some regret.
    """
    known = runs[runs["method"] == _REFERENCE].assign(method=_BEST_LOGGED, value=lambda part: part["best_logged"])
    runs = pd.concat([runs, known]).assign(regret=lambda part: part["best_single"] - part["value"])
    runs.loc[np.isclose(runs["best_single"], runs["value"], rtol=_ROUNDING, atol=0), "regret"] = 0.0
    cells = {}
    ratios = {}
    for (table, rows), part in runs.groupby(["table", "rows"], sort=False):
        regret = part.pivot(index="seed", columns="method", values="regret")[part["method"].unique()]
        reference = regret[_REFERENCE].mean()
        ratio = ratios[table, rows] = regret.mean() / (reference or np.nan)
        margin = {name: mean_and_margin(list(regret[name] - regret[_REFERENCE]))[1] for name in regret}
        cells[f"{table}, {rows:,}"] = {
            name: f"{ratio[name]:.2f} ± {margin[name] / reference:.2f}".removesuffix(" ± nan")
            if reference
            else f"regret {regret[name].mean():.3g}"
            for name in regret
        } | {_REFERENCE: f"regret {reference:.3g}"}
    mean = pd.DataFrame(ratios).mean(axis=1).map("{:.2f}".format)
    seconds = runs[runs["method"] != _BEST_LOGGED].groupby("method")["seconds"].mean().map("{:.1f}".format)
    table = pd.DataFrame(cells).assign(mean=mean, seconds=seconds).reindex(runs["method"].unique())
    return table.fillna("").replace("nan", "").rename_axis("method")


def _unrated(options: Options) -> Labelled:
    """Only the first rows of the logs are rated."""
    collected, sizes = (600, _QUICK_ROWS) if options.quick else (_COLLECTED, _RATED)
    return [
        (
            {"rated": f"{name}, {rows:,} rated", "method": method},
            options.learn({}, seed, method, generator=False)
            | {"problem": problem, "rows": rows, "collected": collected, "unrated": method != _REFERENCE},
        )
        for name, problem in problems(options).items()
        for rows in sizes
        for method in (_REFERENCE, "AutoLearner")
        for seed in options.seed_range(20)
    ]


def _summarise_unrated(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    return table_of(runs.assign(gain=runs["value"] - runs["uniform"]), "rated", "method", "gain", digits=3)


EXPERIMENTS = {"replay": Experiment(_jobs, summarise), "unrated": Experiment(_unrated, _summarise_unrated)}
