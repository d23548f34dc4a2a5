"""Online agents side by side, on common random numbers."""

from pathlib import Path
from typing import Any

import pandas as pd

from offline_prompts_baselines.experiments import peers, plots
from offline_prompts_baselines.experiments.experiment import Experiment, Labelled, Options, table_of, with_margin
from offline_prompts_baselines.experiments.sweep import Job

_PROBLEMS: dict[str, dict[str, Any]] = {"synthetic": {}, "movies": {"env": "movies"}}
_FEW_PROMPTS = {f"{name}, 100 prompts": problem | {"n_prompts": 100} for name, problem in _PROBLEMS.items()}
_STEPS = 10_000
_FEW_STEPS = 3000  # With few prompts, and in tuning.
_TUNING_SEED = 100
_RULES = ("Thompson", "IntervalEstimation", "UCB", "EpsilonGreedy", "Softmax", "Gittins", "KnowledgeGradient")
Agents = dict[str, tuple[str, dict[str, Any]]]  # For each label, a method and its settings.
_OURS: Agents = {
    "SentenceThompson": ("SentenceThompson", {}),
    "SentenceThompson, generator": ("SentenceThompson", {"generator": True}),
    **{f"{rule}, linear": (rule, {}) for rule in _RULES},
    **{f"{rule}, lookup": (rule, {"belief": "lookup"}) for rule in _RULES[:3]},
    "PolicyGradient": ("PolicyGradient", {}),
}
_BESIDE_A_USERS = ("SentenceThompson", "Thompson, linear")
# The peers' settings. `online-tuning` starts from them, and its winners belong here.
_TUNED: dict[str, dict[str, peers.Settings]] = {
    "synthetic": {
        "LinUCB": {"alpha": 0.333, "ridge": 1},
        "VowpalWabbit": {"gamma": 30_000, "rate": 0.5},
        "VowpalWabbit, coin": {"gamma": 30_000},
        "MABWiser": {"alpha": 0.05, "ridge": 10},
        "ContextualBandits": {"alpha": 0.05, "ridge": 10},
    },
    "movies": {
        "LinUCB": {"alpha": 0.333, "ridge": 90},
        "VowpalWabbit": {"gamma": 30_000, "rate": 0.5},
        "VowpalWabbit, coin": {"gamma": 30_000},
        "MABWiser": {"alpha": 0.05, "ridge": 10},
        "ContextualBandits": {"alpha": 0.05, "ridge": 10},
    },
    "synthetic, 100 prompts": {
        "LinUCB": {"alpha": 1, "ridge": 0.333},
        "VowpalWabbit": {"gamma": 3000, "rate": 0.5},
        "VowpalWabbit, coin": {"gamma": 9000},
        "MABWiser": {"alpha": 0.3, "ridge": 30},
        "ContextualBandits": {"alpha": 0.9, "ridge": 90},
    },
    "movies, 100 prompts": {
        "LinUCB": {"alpha": 0.333, "ridge": 2430},
        "VowpalWabbit": {"gamma": 9000, "rate": 1.5},
        "VowpalWabbit, coin": {"gamma": 81_000},
        "MABWiser": {"alpha": 0.3, "ridge": 90},
        "ContextualBandits": {"alpha": 0.3, "ridge": 90},
    },
}


def _job(options: Options, env: str, seed: int, method: str, settings: dict[str, Any], steps: int) -> Job:
    job = {
        "kind": "online",
        "problem": options.problem(**(_PROBLEMS | _FEW_PROMPTS)[env]),
        "seed": seed,
        "method": method,
        "settings": settings,
    }
    return (
        job
        | {"steps": 40 if options.quick else steps}
        | ({"code": options.extra[method]} if method in options.extra else {})
    )


def _online(options: Options, envs: list[str], ours: Agents, steps: int, seeds: int) -> Labelled:
    jobs = []
    for env in envs[: 1 if options.quick else None]:
        agents = ours | {name: (name, _TUNED[env][name]) for name in peers.installed()}
        if options.extra:
            agents = {name: (name, {}) for name in options.extra} | {name: _OURS[name] for name in _BESIDE_A_USERS}
        jobs += [
            ({"panel": env, "method": name}, _job(options, env, seed, method, settings, steps))
            for name, (method, settings) in agents.items()
            for seed in options.seed_range(seeds)
        ]
    return jobs


def _online_many(options: Options) -> Labelled:
    return _online(options, list(_PROBLEMS), _OURS, _STEPS, seeds=3)


def _online_few(options: Options) -> Labelled:
    ours = {name: agent for name, agent in _OURS.items() if agent[0] == "SentenceThompson"}
    return _online(options, list(_FEW_PROMPTS), ours, _FEW_STEPS, seeds=10)


def _tuning(options: Options) -> Labelled:
    return [
        (
            {"panel": env, "method": name},
            _job(options, env, _TUNING_SEED, name, _TUNED[env][name], _FEW_STEPS) | {"kind": "tuning"},
        )
        for env in list(_TUNED)[: 1 if options.quick else None]
        for name in peers.installed()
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
        vw if "VowpalWabbit" in peers.installed() else {}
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


def _summarise_tuning(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    rows = {}
    for env, method, tried in zip(runs["panel"], runs["method"], runs["tried"], strict=True):
        best, gain = tried[0]
        rows[f"{env}: {method}"] = {
            "best": ", ".join(f"{name} {value:g}" for name, value in best.items()),
            "gain": f"{gain:.0f}",
            "settings tried": str(len(tried)),
        }
    return pd.DataFrame(rows).T.rename_axis("agent")


EXPERIMENTS = {
    "online": Experiment(_online_many, _summarise),
    "online-few": Experiment(_online_few, _summarise),
    "online-tuning": Experiment(_tuning, _summarise_tuning),
    "warm-start": Experiment(_warm_start, _summarise),
    "vw-offline": Experiment(_offline, lambda runs, figure: table_of(runs, "method", "panel")),
}
