"""Tables of logs with a known truth, made in the ways that teams make them. Each function takes a random generator."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.bandit import sample_actions

_START = pd.Timestamp("2025-03-03")
_DAYS = 21


@dataclass(frozen=True)
class Scenario:
    """`logs` and `settings` go to `learn`. The rest is for scoring, on requests like those that come next."""

    logs: pd.DataFrame
    requests: pd.DataFrame
    truth: pd.DataFrame  # (requests, prompts): expected rewards
    running: np.ndarray  # (requests, prompts), or one row for all: what runs now
    settings: dict[str, Any] = field(default_factory=dict)
    barred: np.ndarray | None = None  # (requests, prompts) of bool: what the logs withheld


def scenario(
    rng: np.random.Generator,
    features: dict[str, Any],
    probs: np.ndarray,
    mean: np.ndarray,
    reward: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    **columns: Any,
) -> Scenario:
    """From (n, prompts) probabilities and mean rewards. `reward(rows, action)` draws those, by default as clicks."""
    rows = np.arange(len(probs))
    names = np.array([f"p{prompt:04d}" for prompt in range(probs.shape[1])])
    action = sample_actions(probs, rng.random(len(rows)))
    mean = np.broadcast_to(mean, probs.shape)
    rewards = (rng.random(len(rows)) < mean[rows, action]).astype(int) if reward is None else reward(rows, action)
    requests = pd.DataFrame({"request": rows, **features})
    logs = requests.assign(**columns, prompt=names[action], propensity=probs[rows, action], reward=rewards)
    return Scenario(logs, requests, pd.DataFrame(mean, columns=names), probs)


def _even(rows: int, prompts: int) -> np.ndarray:
    return np.full((rows, prompts), 1 / prompts)


def _clock(rows: int) -> tuple[np.ndarray, pd.DatetimeIndex]:
    """How far through the logs each row is, from 0 to 1, and its time."""
    elapsed = (np.arange(rows) + 0.5) / rows
    return elapsed, _START + pd.to_timedelta(elapsed * _DAYS, "D").round("s")


def _changed(one: Scenario, **fields: Any) -> Scenario:
    return Scenario(**(vars(one) | fields))


def _without(one: Scenario, *columns: str) -> Scenario:
    return _changed(one, logs=one.logs.drop(columns=list(columns)))


def _tiers(rng: np.random.Generator, rows: int) -> tuple[np.ndarray, dict[str, Any]]:
    tier = rng.choice(3, rows, p=[0.55, 0.33, 0.12])
    return tier, {"user_tier": np.array(["basic", "plus", "business"])[tier]}


def plain_test(rng: np.random.Generator) -> Scenario:
    """One of four prompts is 4 points better."""
    return scenario(rng, {}, _even(8000, 4), 0.1 + 0.04 * (rng.permutation(4) == 0))


def no_effect(rng: np.random.Generator) -> Scenario:
    """Thirty prompts tie, so the winner is only lucky."""
    return scenario(rng, _tiers(rng, 6000)[1], _even(6000, 30), np.full(30, 0.2))


def _sticky(rng: np.random.Generator, effect: np.ndarray) -> Scenario:
    rows = 4000
    users = 500
    activity = rng.pareto(2.5, users) + 0.3
    user = rng.choice(users, rows, p=activity / activity.sum())
    features = {"user_age": rng.integers(16, 80, users)[user], "user_spend": rng.gamma(2, 30, users).round(2)[user]}
    kept = np.eye(len(effect))[rng.integers(len(effect), size=users)[user]]
    one = scenario(rng, features, kept, 0.85 * rng.beta(1, 2, users)[user, None] + effect, user_id=user)
    return _changed(one, logs=one.logs.assign(propensity=1 / len(effect)), running=_even(1, len(effect)))


def sticky(rng: np.random.Generator) -> Scenario:
    """Users keep their prompt, and differ widely. No prompt has any effect."""
    return _sticky(rng, np.zeros(4))


def sticky_without_ids(rng: np.random.Generator) -> Scenario:
    """Only their features tell users apart, and one prompt is 10 points better."""
    return _without(_sticky(rng, np.array([0, 0.1, 0])), "user_id")


def _ramp(rng: np.random.Generator, gradual: bool) -> Scenario:
    elapsed, time = _clock(20_000)
    share = 0.1 + 0.8 * (elapsed if gradual else elapsed > 0.5)
    probs = np.c_[0.75 * (1 - share), share, 0.25 * (1 - share)]
    mean = (0.12 + 0.12 * elapsed)[:, None] + np.array([0, -0.02, 0])
    return _changed(scenario(rng, _tiers(rng, 20_000)[1], probs, mean, created_at=time), running=probs[-1:])


def ramp(rng: np.random.Generator) -> Scenario:
    """The worst prompt goes from 10% to 90% of the traffic while all rewards rise."""
    return _ramp(rng, gradual=False)


def gradual_ramp(rng: np.random.Generator) -> Scenario:
    """The same a little at a time, with no propensities."""
    return _without(_ramp(rng, gradual=True), "propensity")


def ramp_without_time(rng: np.random.Generator) -> Scenario:
    """The rows are shuffled, so all that can be known to run is the average policy."""
    one = _without(_ramp(rng, gradual=False), "created_at")
    return _changed(one, logs=one.logs.sample(frac=1, random_state=rng), running=np.array([[0.375, 0.5, 0.125]]))


def retired(rng: np.random.Generator) -> Scenario:
    """The worst prompt ran only in a good week, and the best only after it."""
    elapsed, time = _clock(8000)
    first_week = elapsed[:, None] < 1 / 3
    probs = np.where(first_week, [1, 1, 1, 0], [0, 1, 1, 1]) / 3
    mean = np.where(first_week, 0.3, 0.15) + np.array([-0.025, 0, 0, 0.03])
    return _changed(scenario(rng, _tiers(rng, 8000)[1], probs, mean, created_at=time), running=probs[-1:])


def withheld(rng: np.random.Generator) -> Scenario:
    """Business users never get the best prompt, and click more than others whatever they get."""
    tier, features = _tiers(rng, 4000)
    barred = (tier[:, None] == 2) & (np.arange(4) == 3)
    probs = ~barred / (~barred).sum(1, keepdims=True)
    mean = 0.15 + 0.1 * (tier[:, None] == 2) + np.array([0, 0, 0, 0.1])
    return _changed(scenario(rng, features | {"user_age": rng.integers(16, 80, 4000)}, probs, mean), barred=barred)


def adaptive(rng: np.random.Generator) -> Scenario:
    """Thompson sampling over five close prompts, updated every 100 rows, with each kept at 1% or more."""
    mean = 0.2 + rng.normal(0, 0.02, 5)
    clicks = np.ones(5)
    misses = np.ones(5)
    batches = []
    for _ in range(80):
        best = rng.beta(clicks, misses, (2000, 5)).argmax(1)
        probs = 0.01 + 0.95 * np.bincount(best, minlength=5) / len(best)
        batches.append(scenario(rng, {}, np.tile(probs, (100, 1)), mean))
        logs = batches[-1].logs
        names = batches[-1].truth.columns
        clicks += np.bincount(names.get_indexer(logs["prompt"]), logs["reward"], 5)
        misses += np.bincount(names.get_indexer(logs["prompt"]), 1 - logs["reward"], 5)
    logs = pd.concat([batch.logs for batch in batches], ignore_index=True)
    return _changed(batches[-1], logs=logs.assign(created_at=_clock(len(logs))[1]))


def _by_tier(rng: np.random.Generator, rows: int) -> tuple[np.ndarray, dict[str, Any], np.ndarray]:
    """Two tiers have a favourite among five prompts, and the third has none."""
    tier, features = _tiers(rng, rows)
    return tier, features, 0.2 + 0.1 * (tier[:, None] == np.array([0, 1, -1, -1, -1]))


def segments(rng: np.random.Generator) -> Scenario:
    _, features, mean = _by_tier(rng, 8000)
    return scenario(rng, features, _even(8000, 5), mean)


def barely_exploring(rng: np.random.Generator) -> Scenario:
    """A policy that is right about one tier serves 98% of the requests."""
    tier, features, mean = _by_tier(rng, 10_000)
    return scenario(rng, features, 0.004 + 0.98 * np.eye(5)[np.array([0, 2, 3])[tier]], mean)


def second_round(rng: np.random.Generator) -> Scenario:
    """An even test, and then the best policy: learning again can gain nothing."""
    tier, features, mean = _by_tier(rng, 12_000)
    elapsed, time = _clock(12_000)
    live = 0.01 + 0.95 * np.eye(5)[tier]
    probs = np.where(elapsed[:, None] < 0.5, 0.2, live)
    return _changed(scenario(rng, features, probs, mean, created_at=time), running=live)


def sparse_ratings(rng: np.random.Generator) -> Scenario:
    """Few rows are rated, and those of the worst prompt twice as often."""
    one = scenario(rng, {}, _even(15_000, 3), np.array([0.72, 0.68, 0.6]))
    rated = rng.random(15_000) < np.where(one.logs["prompt"] == one.truth.columns[2], 0.1, 0.05)
    logs = one.logs.assign(reward=one.logs["reward"].where(rated))
    return _changed(one, logs=logs, settings={"missing_feedback": "drop"})


def revenue(rng: np.random.Generator) -> Scenario:
    """One request in twenty buys, for a log-normal amount. The largest sale is some hundred times the usual one."""
    rate = 0.05 * rng.lognormal(0, 0.1, 8)
    spread = 1.5

    def spent(rows: np.ndarray, action: np.ndarray) -> np.ndarray:
        return (rng.random(len(rows)) < rate[action]) * rng.lognormal(3, spread, len(rows))

    return scenario(rng, _tiers(rng, 16_000)[1], _even(16_000, 8), rate * np.exp(3 + spread**2 / 2), spent)


def wrong_model(rng: np.random.Generator) -> Scenario:
    """Each of ten prompts suits stripes of the contexts, which no linear model can see and networks only in part."""
    context = rng.normal(size=(4000, 3))
    mean = 0.35 + 0.25 * np.sin(context @ rng.normal(0, 1.2, (3, 10)) + rng.uniform(0, 2 * np.pi, 10))
    features = {f"user_{axis}": values for axis, values in enumerate(context.T)}
    return scenario(rng, features, _even(4000, 10), mean)


def many_prompts(rng: np.random.Generator) -> Scenario:
    """Three hundred unrelated prompts, with 20 rows each."""
    return scenario(rng, {}, _even(6000, 300), rng.beta(4, 12, 300))
