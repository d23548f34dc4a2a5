"""What is learned on some of the movie env's users, movies and prompts is worth on the others."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import pandas as pd

import offline_prompts as op
from offline_prompts.movies.recipe import default_keywords
from offline_prompts_baselines.experiments.experiment import Experiment, Labelled, Options, with_margin
from offline_prompts_baselines.experiments.paper import rivals
from offline_prompts_baselines.experiments.sweep import Job
from offline_prompts_learners import AutoLearner, GeneratingPolicy

_ROWS = 16_000
_CONTEXTS = 2000
_PROMPTS_PER_NEW_PROMPT = 5
_SPLITS = ("train", "new_users", "new_movies")


def run_splits(job: Job, learner: Any) -> dict[str, Any]:
    """Optimality on each split, or if the job says so on held-out prompts: as the policy is, and generating."""
    settings = dict(job["problem"])
    keywords = default_keywords()[: settings.pop("n_prompts", None)]
    new = keywords[::_PROMPTS_PER_NEW_PROMPT] if settings.pop("new_prompts") else []
    known = [keyword for keyword in keywords if keyword not in new]

    def made(split: str, prompts: list[str]) -> Any:
        return gym.make("OfflinePrompts/MovieDesc-v0", split=split, prompts=prompts, **settings)

    def optimality(env: Any, policy: Any) -> float | None:
        return op.evaluate(env, policy, _CONTEXTS, job["seed"]).optimality

    train = made("train", known)
    logs = op.collect(train, job["rows"], seed=job["seed"]).replace(expected_reward=None)
    policy = learner(logs).fit(logs, train.generator)
    envs = {"new_prompts": made("train", new)} if new else {split: made(split, known) for split in _SPLITS}
    found = {} if new else {"": {name: optimality(env, policy) for name, env in envs.items()}}
    if job["method"] == AutoLearner.__name__ and policy.model.sentence_model is not None:
        found[", generating"] = {
            name: optimality(env, GeneratingPolicy(policy, env.generator, env.prompts)) for name, env in envs.items()
        }
    return {"optimality": found}


def _jobs(options: Options) -> Labelled:
    methods = [
        name for name in ("AutoLearner", *rivals(), *options.extra) if name not in ("Logging", "LikeliestPrompt")
    ]
    return [
        (
            {"method": method},
            options.learn({"sentence_dim": 128, "new_prompts": new_prompts}, seed, method, _ROWS) | {"kind": "splits"},
        )
        for new_prompts in (False, True)
        for method in (methods[:1] if new_prompts else methods)
        for seed in options.seed_range(5)
    ]


def _summarise(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    cells: dict[str, dict[str, list[float]]] = {}
    for method, found in zip(runs["method"], runs["optimality"], strict=True):
        for manner, by_split in found.items():
            for split, value in by_split.items():
                cells.setdefault(method + manner, {}).setdefault(split, []).append(value)
    rows = {name: {split: with_margin(values) for split, values in own.items()} for name, own in cells.items()}
    return pd.DataFrame(rows).T.fillna("").rename_axis("method")


EXPERIMENTS = {"splits": Experiment(_jobs, _summarise)}
