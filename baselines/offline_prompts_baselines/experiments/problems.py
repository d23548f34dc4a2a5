"""The environments and logs that jobs name. A problem is an env's settings, plus "env" and "logging"."""

import json
from functools import lru_cache
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import offline_prompts as op
from offline_prompts.logs import TabulatedPolicy
from offline_prompts.movies.recipe import default_keywords
from offline_prompts.replay.table import ReplayTable
from offline_prompts_baselines.logging_policies import online_logging, regression_logging
from offline_prompts_learners import SoftmaxPolicy
from offline_prompts_learners.policies import FixedPolicy


def key_of(job: dict[str, Any]) -> tuple[str, int]:
    return json.dumps(job["problem"], sort_keys=True), job["seed"]


@lru_cache(2)
def env_of(problem: str, seed: int) -> Any:
    settings = {name: value for name, value in json.loads(problem).items() if name != "logging"}
    kind = settings.pop("env", None)
    if kind == "replay":
        return gym.make("OfflinePrompts/Replay-v0", table=_table(problem), split_seed=seed)
    if kind == "movies":
        prompts = default_keywords()[: settings.pop("n_prompts", None)]
        return gym.make("OfflinePrompts/MovieDesc-v0", prompts=prompts, **settings)
    return gym.make("OfflinePrompts/Synthetic-v0", world_seed=seed, **settings)


@lru_cache(8)
def _table(problem: str) -> ReplayTable:
    settings = json.loads(problem)
    return ReplayTable(settings["table"], split_by=settings.get("split_by"))


@lru_cache(1)
def logs_of(problem: str, seed: int, rows: int) -> op.LoggedDataset:
    env = env_of(problem, seed)
    policy = logging_policy_of(problem, seed, rows)
    if not isinstance(policy, SoftmaxPolicy):
        return op.collect(env, rows, policy, seed)
    # Tabulated, as in logs that were saved, so that a learner's time does not include the logging network's.
    recorder = _Recorder(policy)
    logs = op.collect(env, rows, recorder, seed)
    return logs.replace(logging_policy=TabulatedPolicy(logs.obs, np.concatenate(recorder.given)))


@lru_cache(1)
def logging_policy_of(problem: str, seed: int, rows: int) -> Any:
    env = env_of(problem, seed)
    kind = json.loads(problem).get("logging", "uniform")
    if kind == "regression":
        # The paper's 10,000 rows (section 6.1), or fewer behind the tiny logs of a quick run.
        return regression_logging(env, rows=min(10_000, 2 * rows), seed=seed)
    if kind == "online":
        return online_logging(env, seed=seed)
    if kind == "uniform":
        return None
    rank = np.random.default_rng(seed).permutation(env.n_prompts)
    shares = {"lopsided": 1 / (1 + rank), "half": rank < env.n_prompts / 2}[kind]
    return FixedPolicy(torch.tensor(shares / shares.sum()))


class _Recorder:
    def __init__(self, policy: op.Policy) -> None:
        self.policy = policy
        self.given = list[np.ndarray]()

    def probs(self, obs: np.ndarray) -> np.ndarray:
        self.given.append(self.policy.probs(obs))
        return self.given[-1]
