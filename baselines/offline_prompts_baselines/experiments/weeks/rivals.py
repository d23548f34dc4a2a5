"""What teams do without a learned policy. As ours, each sees the feedback that has come, and changes once a week."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from offline_prompts.logs import LoggedDataset
from offline_prompts_learners.design.two_way import TwoWay

_DRAWS = 4000


class Seen(NamedTuple):
    """The rated requests so far, oldest first."""

    week: np.ndarray
    obs: np.ndarray
    action: np.ndarray
    propensity: np.ndarray
    reward: np.ndarray


# From what has been seen, this week's number and its (n, features) and (n, prompts) allowed, to (n, prompts) weights.
Rival = Callable[[Seen, int, np.ndarray, np.ndarray], np.ndarray]


def ab_test(seen: Seen, week: int, obs: np.ndarray, allowed: np.ndarray, weeks: int) -> np.ndarray:
    """An even test of that many `weeks`, and then its winner."""
    if week < weeks:
        return allowed.astype(float)
    tested = seen.week < weeks
    mean = pd.Series(seen.reward[tested]).groupby(seen.action[tested]).mean().reindex(range(allowed.shape[1]))
    return _winners(mean.fillna(seen.reward.min()).to_numpy()[None], allowed)


def thompson(seen: Seen, week: int, obs: np.ndarray, allowed: np.ndarray, scale: float, memory: float) -> np.ndarray:
    """Without context. Each week has its own level, and the prompts' effects a normal prior of their own spread.

    The posterior's spread is multiplied by `scale`, and a rating's weight by `memory` for each week of its age.
    """
    prompts = allowed.shape[1]
    weight = memory ** (week - 1.0 - seen.week)
    stratum = np.unique(seen.week, return_inverse=True)[1]
    effect, level = TwoWay(seen.action, stratum, weight, prompts).fit(seen.reward)
    precision = np.bincount(seen.action, weight, prompts) / np.var(seen.reward - level[stratum])
    effect = np.where(precision > 0, effect - effect[precision > 0].mean(), 0)
    noise = np.mean(1 / precision[precision > 0])
    variance = 1 / (precision + 1 / max(effect.var() - noise, noise))
    draws = np.random.default_rng(week).normal(effect * precision * variance, scale * variance**0.5, (_DRAWS, prompts))
    return _winners(draws, allowed)


def vowpal_wabbit(seen: Seen, week: int, obs: np.ndarray, allowed: np.ndarray, options: str) -> np.ndarray:
    """From one pass over all ratings, with the context crossed with the prompt."""
    from offline_prompts_baselines.adapters.vw import VowpalWabbit

    logs = LoggedDataset(
        user=seen.obs,
        query=seen.obs[:, :0],
        action=seen.action,
        reward=(seen.reward - seen.reward.mean()) / seen.reward.std(),
        propensity=seen.propensity,
        prompt_embedding=np.zeros((allowed.shape[1], 1)),
    )
    distinct, place = np.unique(obs, axis=0, return_inverse=True)
    return (VowpalWabbit(logs, f"{options} -q xi").fit(logs).probs(distinct)[place] + 1e-9) * allowed


def _winners(draws: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """(n, prompts): how often each leads the (draws, prompts) values, among those that the row allows."""
    menus, place = np.unique(allowed, axis=0, return_inverse=True)
    wins = [np.bincount(np.where(menu, draws, -np.inf).argmax(1), minlength=len(menu)) for menu in menus]
    return np.array(wins, float)[place]


# Each rival's settings. A table shows each at its best, which flatters it.
RIVALS: dict[str, list[Rival]] = {
    "A/B test": [partial(ab_test, weeks=weeks) for weeks in (1, 2, 3)],
    "Thompson": [partial(thompson, scale=scale, memory=memory) for scale in (0.25, 0.5, 1) for memory in (0.7, 1)],
    "Vowpal Wabbit": [
        partial(vowpal_wabbit, options=f"{explore} -l {rate}")
        for explore in ("--epsilon 0.05", "--squarecb --gamma_scale 10")
        for rate in (0.01, 0.05)
    ],
}
# The places of two of those: a test of two weeks, and Thompson sampling from the posterior as it is.
USUAL = {"A/B test": 1, "Thompson": 5}
