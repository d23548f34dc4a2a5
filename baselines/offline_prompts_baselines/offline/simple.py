"""Rivals that need no reward model of their own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import offline_prompts as op
from offline_prompts.bandit import chunks
from offline_prompts_learners import BehaviourCloning, EpsilonGreedyPolicy, RewardModel
from offline_prompts_learners.params import Params


class Greedy:
    """The policy that takes the best of `scores(obs)`, which are (n, n_prompts), among the prompts in `logs`."""

    def __init__(self, scores: Callable[[np.ndarray], np.ndarray], logs: op.LoggedDataset) -> None:
        self.scores = scores
        self.logged = np.bincount(logs.action, minlength=logs.n_prompts) > 0
        self.fingerprint = logs.fingerprint

    def probs(self, obs: np.ndarray) -> np.ndarray:
        probs = np.zeros((len(obs), len(self.logged)), np.float32)
        for rows in chunks(len(obs), len(self.logged)):
            best = np.where(self.logged, self.scores(obs[rows]), -np.inf).argmax(1)
            np.put_along_axis(probs[rows], best[:, None], 1, axis=1)
        return probs


def row_weights(logs: op.LoggedDataset) -> np.ndarray:
    """(n,): how many requests each row stands for."""
    return np.ones(len(logs)) if logs.weight is None else logs.weight


@dataclass
class ABWinner(Params):
    """The prompt with the best logged mean, for everyone. Rows are weighted by any inverse propensities."""

    def fit(self, logs: op.LoggedDataset, generator: object = None) -> Greedy:
        weight = row_weights(logs) / (1 if logs.propensity is None else logs.propensity)
        total, rows = (np.bincount(logs.action, values, logs.n_prompts) for values in (weight * logs.reward, weight))
        mean = np.divide(total, rows, out=np.zeros_like(total), where=rows > 0)
        return Greedy(lambda obs: np.tile(mean, (len(obs), 1)), logs)


@dataclass
class LikeliestPrompt(Params):
    """What a clone of the logging policy would most often choose in each context."""

    seed: int = 0

    def fit(self, logs: op.LoggedDataset, generator: object = None) -> Greedy:
        return Greedy(BehaviourCloning(seed=self.seed).fit(logs).probs, logs)


@dataclass
class ConservativeTowers(Params):
    """Greedy in a two-tower model of the prompt, which never sees a sentence, with rare prompts marked down."""

    seed: int = 0
    conservative: float = 1.0

    def fit(self, logs: op.LoggedDataset, generator: object = None) -> EpsilonGreedyPolicy:
        return EpsilonGreedyPolicy(RewardModel("towers", "prompt", self.conservative).fit(logs, seed=self.seed))
