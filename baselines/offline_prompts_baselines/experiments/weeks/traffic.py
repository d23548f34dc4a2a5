"""A product's requests, week by week. Users come back, rewards drift, and feedback is late and sparse."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from offline_prompts_baselines.experiments.real_tables import cells_of

DAYS_A_WEEK = 7
_REQUESTS_PER_USER = 3  # A week, on average. A few users make many.
_NEW_USERS = 0.2  # The share that is replaced each week.
_MEAN_DELAY = 1.5  # Days.
_PROMPTS = 6
# Standard deviations, in log-odds.
_BETWEEN_USERS = 0.5
_WEEKLY_LEVEL = 0.1
_WEEKLY_EFFECT = 0.03


@dataclass(frozen=True)
class Week:
    """Arrays have a row for each request. `mean` and `allowed` have a column for each prompt."""

    day: np.ndarray
    user: np.ndarray
    attributes: pd.DataFrame
    allowed: np.ndarray
    mean: np.ndarray  # The expected reward.
    ideal: np.ndarray  # That regret is measured from.
    reward: Callable[[np.ndarray], np.ndarray]  # From each request's prompt, with NaN where no feedback comes.
    arrival: np.ndarray  # The day on which it does.


@dataclass(frozen=True)
class Product:
    """`common` and `by_segment` are the spreads of the prompts' effects, in log-odds, around the mean reward `rate`.

    Each plan also has a prompt of its own, which gains `favourite` there.
    The share `rated` of the requests get a thumb. If it is None, only clicks are sent.
    """

    requests: int = 10_000
    common: float = 0.2
    by_segment: float = 0.0
    favourite: float = 0.0
    rate: float = 0.6
    rated: float | None = 0.2
    drifts: bool = True  # Whether the prompts' effects do. The level always does.

    def weeks(self, count: int, rng: np.random.Generator) -> list[Week]:
        visits = [_visits(week, self.requests, rng) for week in range(count)]
        users = 1 + max(user.max() for _, user in visits)
        plan = rng.choice(3, users, p=[0.5, 0.3, 0.2])
        mobile = rng.integers(2, size=users)
        people = pd.DataFrame(
            {
                "plan": np.array(["free", "pro", "team"])[plan],
                "device": np.array(["desktop", "mobile"])[mobile],
                "country": rng.choice(list("ABCDEFGH"), users),
                "age": rng.integers(18, 70, users),
            }
        )
        taste = self.by_segment * (rng.normal(size=(3, _PROMPTS))[plan] + rng.normal(0, 0.5, (2, _PROMPTS))[mobile])
        taste += self.favourite * np.eye(_PROMPTS)[plan]
        own = logit(self.rate) + rng.normal(0, _BETWEEN_USERS, (users, 1)) + taste
        level = rng.normal(0, _WEEKLY_LEVEL, count).cumsum()
        drift = self.drifts * rng.normal(0, _WEEKLY_EFFECT, (count, _PROMPTS)).cumsum(0)
        effect = rng.normal(0, self.common, _PROMPTS) + drift
        return [
            self._week(day, user, people, expit(own[user] + level[week] + effect[week]), rng)
            for week, (day, user) in enumerate(visits)
        ]

    def _week(
        self, day: np.ndarray, user: np.ndarray, people: pd.DataFrame, mean: np.ndarray, rng: np.random.Generator
    ) -> Week:
        rows = np.arange(len(day))
        liked = rng.random((len(day), 1)) < mean
        sent = liked if self.rated is None else rng.random((len(day), 1)) < self.rated
        outcome = np.where(sent, liked, np.nan)
        allowed = np.ones(mean.shape, bool)
        return Week(
            day,
            user,
            people.iloc[user],
            allowed,
            mean,
            mean.max(1),
            lambda action: outcome[rows, action],
            _arrival(day, rng),
        )


def weeks_of_table(path: str, count: int, requests: int, rated: float, rng: np.random.Generator) -> list[Week]:
    """Each week has its own share of a real table's queries. Regret is to the best prompt for everyone."""
    cells = cells_of(path)
    known = cells.size > 0
    value = np.where(known, cells.mean, 0).sum(0) / known.sum(0)
    best = np.where(known, value, -np.inf).argmax(1)
    shares = np.array_split(rng.permutation(len(known)), count)

    def week(number: int) -> Week:
        day, user = _visits(number, requests, rng)
        query = rng.choice(shares[number], requests)
        sent = rng.random(requests) < rated
        luck = rng.integers(2**32)

        def reward(action: np.ndarray) -> np.ndarray:
            return np.where(sent, cells.drawn(query, action, np.random.default_rng(luck)), np.nan)

        ideal = cells.mean[query, best[query]]
        return Week(
            day, user, cells.features.iloc[query], known[query], cells.mean[query], ideal, reward, _arrival(day, rng)
        )

    return [week(number) for number in range(count)]


def _visits(week: int, requests: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each request's day, in order, and its user."""
    active = requests // _REQUESTS_PER_USER
    users = int(week * _NEW_USERS * active) + np.arange(active)
    keenness = np.random.default_rng(0).lognormal(size=users[-1] + 1)[users]
    return DAYS_A_WEEK * (week + np.sort(rng.random(requests))), rng.choice(
        users, requests, p=keenness / keenness.sum()
    )


def _arrival(day: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return day + rng.exponential(_MEAN_DELAY, len(day))
