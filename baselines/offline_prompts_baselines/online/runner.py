"""Runs any agent, and measures it by both objectives."""

import operator
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from offline_prompts.bandit import chunks
from offline_prompts.fingerprint import check_prompts
from offline_prompts.logs import LoggedDataset
from offline_prompts.rollout import evaluate
from offline_prompts.wrappers import bandit_of
from offline_prompts_baselines.summary import mean_and_margin


class Agent(Protocol):
    """An agent may also have `probs`, which is then taken as its final policy."""

    def act(self, obs: np.ndarray) -> int: ...

    def update(self, obs: np.ndarray, action: int, reward: float, info: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class OnlineRun:
    """`regret` and `gain` are running sums of expected reward, below the optimum and above uniform, if known."""

    cumulative_reward: float
    final_value: float
    final_optimality: float | None
    seconds_per_step: float
    rewards: np.ndarray
    regret: np.ndarray | None
    gain: np.ndarray | None


def run_online(
    env: Any, agent: Agent, steps: int, seed: int = 0, logs: LoggedDataset | None = None, final_contexts: int = 1000
) -> OnlineRun:
    """Under one seed, every agent meets the same contexts and noise. It first gets any `logs`, through `update`."""
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    bandit = bandit_of(env)
    rng = np.random.default_rng([seed, 4])
    check_prompts(agent, bandit.prompts)
    if logs is not None:
        check_prompts(logs, bandit.prompts)
        replay(agent, logs)
    contexts = bandit.contexts(steps, rng)
    actions = np.empty(steps, int)
    rewards = np.empty(steps)
    seconds = 0.0
    for step, obs in enumerate(contexts.obs):
        started = time.process_time()
        actions[step] = action = _checked_action(agent, obs.copy(), bandit.n_prompts)
        seconds += time.process_time() - started
        sentences, _, reward = bandit.respond(contexts.take(slice(step, step + 1)), np.array([action]), rng)
        rewards[step] = reward[0]
        text = "" if sentences.text is None else sentences.text[0]
        started = time.process_time()
        agent.update(obs, action, float(reward[0]), {"sentence": text, "sentence_embedding": sentences.embedding[0]})
        seconds += time.process_time() - started
    regret = gain = None
    if bandit.values is not None:
        tables = (bandit.values(contexts.take(rows)) for rows in chunks(steps, bandit.n_prompts))
        parts = [
            [table[np.arange(len(table)), actions[rows]], table.max(1), table.mean(1)]
            for table, rows in zip(tables, chunks(steps, bandit.n_prompts), strict=True)
        ]
        earned, best, uniform = np.concatenate(parts, axis=1, dtype=float)
        regret = (best - earned).cumsum()
        gain = (earned - uniform).cumsum()
    policy: Any = agent if hasattr(agent, "probs") else _Acting(agent, bandit.n_prompts)
    final = evaluate(bandit, policy, final_contexts, seed)
    return OnlineRun(float(rewards.sum()), final.value, final.optimality, seconds / steps, rewards, regret, gain)


def replay(agent: Agent, logs: LoggedDataset) -> None:
    """Shows an agent each logged row. `info["propensity"]` marks the action as not its own."""
    from offline_prompts_learners import Problem  # Slow to import.

    check_prompts(agent, logs.prompts)
    propensity = Problem(logs).propensity.numpy()
    for row, obs in enumerate(logs.obs):
        info = {
            "sentence": "" if logs.sentence is None else logs.sentence[row],
            "sentence_embedding": None if logs.sentence_embedding is None else logs.sentence_embedding[row],
            "propensity": float(propensity[row]),
        }
        agent.update(obs, int(logs.action[row]), float(logs.reward[row]), info)


def compare_agents(
    env: Any, agents: Mapping[str, Callable[[int], Agent]], steps: int, seeds: Iterable[int] = range(5), **settings: Any
) -> pd.DataFrame:
    """Each agent's two objectives, as a mean and its 95% margin over seeds. `agents` makes one from each seed."""
    seeds = list(seeds)
    rows = {}
    for name, make in agents.items():
        runs = [run_online(env, make(seed), steps, seed, **settings) for seed in seeds]
        rows[name] = [
            x
            for goal in ("cumulative_reward", "final_value")
            for x in mean_and_margin([getattr(run, goal) for run in runs])
        ]
    return pd.DataFrame(rows, ["cumulative_reward", "cumulative_margin", "final_value", "final_margin"]).T


def _checked_action(agent: Agent, obs: np.ndarray, n_prompts: int) -> int:
    action = agent.act(obs)
    try:
        if 0 <= operator.index(action) < n_prompts:
            return operator.index(action)
    except TypeError:
        pass
    raise ValueError(f"{type(agent).__name__}.act gave {action!r}, not an integer from 0 to {n_prompts - 1}")


@dataclass
class _Acting:
    """An agent's `act` as a policy."""

    agent: Agent
    n_prompts: int

    def probs(self, obs: np.ndarray) -> np.ndarray:
        actions = np.array([_checked_action(self.agent, row, self.n_prompts) for row in obs])
        return (actions[:, None] == np.arange(self.n_prompts)).astype(np.float32)
