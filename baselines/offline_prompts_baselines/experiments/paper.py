"""The paper's figures, with our learners added."""

import importlib.util
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from offline_prompts_baselines.experiments import plots
from offline_prompts_baselines.experiments.experiment import Experiment, Labelled, Options, table_of, with_margin

PAPERS = ("DSO", "DR", "IS", "POTEC", "Regression")
OURS = ("SentenceRegression", "DoublyRobustDSO", "AutoLearner")
_RIVALS = (
    "Logging",
    "LikeliestPrompt",
    "ABWinner",
    "RidgePerPrompt",
    "RidgeOnMeanSentence",
    "GradientBoosting",
    "ConservativeTowers",
)
RELEASED = {"variant": "released", "logging": "regression"}
_AS_WRITTEN = RELEASED | {"variant": "paper"}
MOVIES = {"env": "movies", "logging": "online"}
_DEFAULT = {"rows": 8000, "n_prompts": 1000, "reward_std": 1}
_PANELS = {"rows": (500, 1000, 2000, 4000, 8000), "n_prompts": (10, 50, 100, 500, 1000), "reward_std": (0, 1, 2, 3)}
# Means over 20 seeds from a public rerun of the authors' code, for OnlinePG and then PAPERS.
_PUBLISHED = {
    ("rows", 500): (0.705, 0.262, 0.016, 0.139, 0.003, 0.019),
    ("rows", 2000): (0.705, 0.397, 0.191, 0.157, 0.067, 0.037),
    ("n_prompts", 10): (0.955, 0.774, 0.814, 0.789, 0.736, 0.827),
    ("n_prompts", 100): (0.845, 0.507, 0.510, 0.467, 0.364, 0.352),
    ("reward_std", 0): (0.742, 0.519, 0.610, 0.494, 0.660, 0.525),
    ("reward_std", 3): (0.679, 0.316, 0.106, 0.092, 0.087, 0.044),
    **dict.fromkeys(_DEFAULT.items(), (0.705, 0.458, 0.245, 0.217, 0.173, 0.133)),
}
_CROSSES = {
    (panel, method, x): value
    for (panel, x), values in _PUBLISHED.items()
    for method, value in zip(("OnlinePG", *PAPERS), values, strict=True)
}


def rivals() -> tuple[str, ...]:
    """The simple methods that stand in every comparison, with Vowpal Wabbit if it is installed."""
    return (*_RIVALS, *["OfflineVowpalWabbit"] * bool(importlib.util.find_spec("vowpalwabbit")))


def _methods(options: Options) -> tuple[str, ...]:
    return ("OnlinePG", *PAPERS, *OURS, *rivals(), *options.extra)


def _default_point(options: Options, problem: dict[str, Any], seeds: int) -> Labelled:
    return [
        ({"method": m}, options.learn(problem, seed, m))
        for m in _methods(options)
        for seed in options.seed_range(seeds)
    ]


def _by_method(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    return runs.groupby("method", sort=False).agg(
        optimality=("optimality", lambda values: with_margin(values, 3)),
        seconds=("seconds", lambda values: f"{values.mean():.1f}"),
    )


def _figure4(options: Options) -> Labelled:
    jobs = []
    for panel, xs in _PANELS.items():
        for x, method in product(xs[:1] + xs[-1:] if options.quick else xs, _methods(options)):
            change = {} if x == _DEFAULT[panel] else {panel: x}
            rows = change.pop("rows", 8000)
            for seed in options.seed_range(3 if method in (*OURS, *rivals()) and x != _DEFAULT[panel] else 20):
                jobs.append(
                    ({"panel": panel, "x": x, "method": method}, options.learn(RELEASED | change, seed, method, rows))
                )
    return jobs


def _summarise4(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    plots.lines(runs, figure, "optimality", crosses=_CROSSES)
    table = table_of(runs.assign(setting=runs["panel"] + " " + runs["x"].astype(str)), "setting", "method")
    for (panel, method, x), value in _CROSSES.items():
        if f"{panel} {x}" in table.index:
            table.loc[f"{panel} {x}", method] += f" ({value:.2f})"
    return table


def _figure5(options: Options) -> Labelled:
    jobs = []
    for kernel, density, tau in product(("gaussian", "uniform"), ("network", "monte_carlo"), (0.5, 1, 2, 4)):
        # The authors divide distances by the embedding's 5 dimensions.
        settings: dict[str, Any] = {"kernel": kernel, "density": density, "bandwidth": 5 * tau, "embedding_noise": 1.0}
        labels = {"panel": "bandwidth", "x": tau, "method": f"{kernel}, {density}"}
        jobs += [(labels, options.learn(RELEASED, seed, "DSO", **settings)) for seed in options.seed_range(10)]
    return jobs


def _summarise5(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    plots.lines(runs, figure, "optimality")
    return table_of(runs.assign(bandwidth=runs["x"]), "bandwidth", "method")


def _figure6(options: Options) -> Labelled:
    problem = MOVIES | {"logging": "uniform"} if options.quick else MOVIES
    return [
        ({"method": method}, options.learn(problem, seed, method, 50_000) | {"run": run, "contexts": 5000})
        for method in _methods(options)
        for seed in options.seed_range(5)
        for run in range(5 if method in (*PAPERS, *options.extra) and not options.quick else 1)
    ]


def _summarise6(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    # Runs on one dataset are not independent, so the intervals are over datasets.
    by_dataset = runs.groupby(["method", "seed"], sort=False)[["value", "optimality", "seconds"]].mean().reset_index()
    plots.bars(by_dataset, figure, "value")
    table = _by_method(by_dataset, figure).replace(r"^nan.*", "", regex=True)
    return table.assign(value=by_dataset.groupby("method")["value"].agg(lambda values: with_margin(values, 3)))


def _movies(options: Options) -> Labelled:
    """From uniform logs, with 128 components of each sentence."""
    problem = {"env": "movies", "sentence_dim": 128}
    return [
        ({"rows": f"{rows:,} rows", "method": method}, options.learn(problem, seed, method, rows))
        for rows in (8000, 50_000)
        for method in ("AutoLearner", *rivals(), *options.extra)
        for seed in options.seed_range(5)
    ]


EXPERIMENTS = {
    "default": Experiment(lambda options: _default_point(options, RELEASED, 20), _by_method),
    "figure4": Experiment(_figure4, _summarise4),
    "figure5": Experiment(_figure5, _summarise5),
    "paper-variant": Experiment(
        lambda options: _default_point(options, RELEASED | {"variant": "paper"}, 10), _by_method
    ),
    "figure6": Experiment(_figure6, _summarise6),
    "movies": Experiment(_movies, lambda runs, figure: table_of(runs, "method", "rows")),
}
