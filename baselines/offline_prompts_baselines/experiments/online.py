"""Online agents side by side, on common random numbers."""

import importlib.util
from pathlib import Path
from typing import Any

import pandas as pd

from offline_prompts_baselines.experiments import plots
from offline_prompts_baselines.experiments.experiment import Experiment, Labelled, Options, table_of, with_margin
from offline_prompts_baselines.experiments.sweep import Job

_PROBLEMS: dict[str, dict[str, Any]] = {"synthetic": {}, "movies": {"env": "movies"}}
_RULES = ("Thompson", "IntervalEstimation", "UCB", "EpsilonGreedy", "Softmax", "Gittins", "KnowledgeGradient")
_OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "SentenceThompson": ("SentenceThompson", {}),
    "SentenceThompson, generator": ("SentenceThompson", {"generator": True}),
    **{f"{rule}, linear": (rule, {}) for rule in _RULES},
    **{f"{rule}, lookup": (rule, {"belief": "lookup"}) for rule in _RULES[:3]},
    "PolicyGradient": ("PolicyGradient", {}),
}
_LIBRARY = {"VowpalWabbit": "vowpalwabbit", "MABWiser": "mabwiser", "Coba": "coba"}
# What `online-tuning` tries, on a seed of its own. MABWiser's and coba's settings are the arguments of their LinUCB.
_GRID: dict[str, list[dict[str, Any]]] = {
    "VowpalWabbit": [
        {"options": f"{explore} -q xe {rate}"}
        for explore in ("--squarecb --gamma_scale 1000", "--squarecb --gamma_scale 30000", "--epsilon 0.1")
        for rate in ("-l 0.5", "-l 0.05", "-l 0.01", "--coin")
    ],
    "MABWiser": [{"policy": [alpha, ridge]} for alpha, ridge in ((0.05, 10.0), (0.3, 10.0), (0.3, 1.0))],
    "Coba": [{"learner": [alpha]} for alpha in (0.1, 0.5, 2.0)],
}
# The winners, as places in the grid.
_TUNED = {
    "synthetic": {"VowpalWabbit": 7, "MABWiser": 0, "Coba": 2},
    "movies": {"VowpalWabbit": 4, "MABWiser": 0, "Coba": 1},
}
_SLOW = ("MABWiser", "Coba")  # Minutes a run, so one seed.


def _installed() -> list[str]:
    return [name for name, library in _LIBRARY.items() if importlib.util.find_spec(library)]


def _job(options: Options, env: str, seed: int, method: str, settings: dict[str, Any], steps: int = 10_000) -> Job:
    job = {
        "kind": "online",
        "problem": options.problem(**_PROBLEMS[env]),
        "seed": seed,
        "method": method,
        "settings": settings,
    }
    return (
        job
        | {"steps": 40 if options.quick else steps}
        | ({"code": options.extra[method]} if method in options.extra else {})
    )


def _online(options: Options) -> Labelled:
    jobs = []
    for env in list(_PROBLEMS)[: 1 if options.quick else None]:
        agents = _OURS | {name: (name, _GRID[name][_TUNED[env][name]]) for name in _installed()}
        if options.extra:
            agents = {name: (name, {}) for name in options.extra} | {name: _OURS[name] for name in list(_OURS)[:3:2]}
        for name, (method, settings) in agents.items():
            jobs += [
                ({"panel": env, "method": name}, _job(options, env, seed, method, settings))
                for seed in options.seed_range(1 if name in _SLOW else 3)
            ]
    return jobs


def _tuning(options: Options) -> Labelled:
    return [
        ({"panel": env, "method": f"{name} {list(settings.values())}"}, _job(options, env, 100, name, settings, 2000))
        for env in _PROBLEMS
        for name in _installed()
        for settings in _GRID[name]
    ]


def _warm_start(options: Options) -> Labelled:
    return [
        (
            {"panel": env, "method": f"{rows} logged rows"},
            _job(options, env, seed, "SentenceThompson", {}, 2000) | {"rows": rows},
        )
        for env in _PROBLEMS
        for rows in (0, 100 if options.quick else 8000)
        for seed in options.seed_range(3)
    ]


def _offline(options: Options) -> Labelled:
    """VW's one pass over the logs, at three learning rates, beside ours."""
    vw = {
        f"VowpalWabbit {rate}": ("VowpalWabbit", {"options": f"--epsilon 0 -q xe {rate}"})
        for rate in ("-l 0.05", "-l 0.005", "--coin")
    }
    methods: dict[str, Any] = {name: (name, {}) for name in ("AutoLearner", "DSO", "DR")} | (
        vw if "VowpalWabbit" in _installed() else {}
    )
    return [
        (
            {"panel": env, "method": name},
            options.learn(problem, seed, method, 8000, False, **settings) | {"contexts": 500},
        )
        for env, problem in _PROBLEMS.items()
        for name, (method, settings) in methods.items()
        for seed in options.seed_range(3)
    ]


def _summarise(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    curves = runs.explode(["steps", "regret"]).assign(
        x=lambda rows: rows["steps"].astype(int), panel=lambda rows: rows["panel"] + ": steps"
    )
    plots.lines(curves, figure, "regret", even=False)
    columns = {}
    for env, own in runs.groupby("panel", sort=False):
        by_agent = own.groupby("method", sort=False)
        columns[f"{env}: gain"] = by_agent["gain"].agg(lambda values: with_margin(values, 0))
        columns[f"{env}: final"] = by_agent["final"].agg(with_margin)
        columns[f"{env}: ms a step"] = by_agent["ms"].mean().round(2)
    return pd.DataFrame(columns).rename_axis("agent")


EXPERIMENTS = {
    "online": Experiment(_online, _summarise),
    "online-tuning": Experiment(_tuning, _summarise),
    "warm-start": Experiment(_warm_start, _summarise),
    "vw-offline": Experiment(_offline, lambda runs, figure: table_of(runs, "method", "panel")),
}
