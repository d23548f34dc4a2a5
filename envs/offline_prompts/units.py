"""Sticky assignment: users who keep their prompt, so that their rows are one draw and not many."""

import itertools
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import pandas as pd
from scipy.special import bdtrc

_RISK = 1e-4  # Of taking chance for stickiness, in each grouping that is tried.
# Agreement must go this share of the way from chance to certainty. Less hardly ties rows together.
_MIN_EXCESS = 0.05
# With no propensities, a policy that reads the features also makes like rows agree. So more is asked of those groups.
_MIN_EXCESS_UNLOGGED = 0.25
_MIN_GROUPS_UNLOGGED = 30
_MIN_EXCESS_IN_TIME = 0.9  # A ramp also makes a day's rows agree, but only a switch gives them all one prompt.
_HOURS_A_DAY = 24
_STRETCHES = 128
_PROMPT_BITS = np.uint64(20)  # A stored key ends in its prompt's index.


class Assigned(Protocol):
    """The fields of a `LoggedDataset` that show how prompts were assigned. Rewards play no part."""

    @property
    def action(self) -> np.ndarray: ...
    @property
    def propensity(self) -> np.ndarray | None: ...
    @property
    def user_id(self) -> np.ndarray | None: ...
    @property
    def user(self) -> np.ndarray: ...
    @property
    def query(self) -> np.ndarray: ...
    @property
    def time(self) -> np.ndarray | None: ...


def find_units(logs: Assigned) -> tuple[str, np.ndarray | None]:
    """What was randomised, and each row's unit unless that is the request.

    Groupings are tried from fine to coarse, each on one row of every unit so far, so users may merge into accounts.
    """
    randomised_by = "request"
    unit = np.arange(len(logs.action))
    chance = _chance_of_same_prompt(logs)
    for name, key in itertools.chain(_groupings(logs), _stretches(logs)):
        if name == "time" and randomised_by not in ("request", "time"):
            break
        first = np.unique(unit, return_index=True)[1]
        one, other = _pairs(first, key)
        least = _least_excess(logs, name, groups=len(first) - len(one))
        agree = logs.action[one] == logs.action[other]
        if _beyond_chance(agree, (chance[one] + chance[other]) / 2, least) or (
            name == "user" and _for_a_while(logs, key, chance)
        ):
            unit = np.unique(key[first], return_inverse=True)[1][unit]
            randomised_by = name
    return randomised_by, None if randomised_by == "request" else unit


def _for_a_while(logs: Assigned, user: np.ndarray, chance: np.ndarray) -> bool:
    """Whether users keep their prompt within short stretches of time, as they do if each new policy draws afresh."""
    if logs.time is None or logs.propensity is None:  # Without propensities, a ramp would look the same.
        return False
    stretch = np.searchsorted(np.quantile(logs.time, np.arange(1, _STRETCHES) / _STRETCHES), logs.time)
    key = user + stretch.astype(np.uint64)
    one, other = _pairs(np.arange(len(key)), key)
    return _beyond_chance(logs.action[one] == logs.action[other], (chance[one] + chance[other]) / 2, _MIN_EXCESS)


def _pairs(rows: np.ndarray, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of those `rows` that have the same `key`. In a random order, since neighbours in a sorted file would agree."""
    rows = np.random.default_rng(0).permutation(rows)
    rows = rows[key[rows].argsort(kind="stable")]
    paired = key[rows[:-1]] == key[rows[1:]]
    return rows[:-1][paired], rows[1:][paired]


def assignments(logs: Assigned) -> np.ndarray:
    """Hashes of each possible unit with the last prompt that it got, for `returning` to know it by."""
    parts = [np.empty(0, np.uint64)]
    for _, key in _groupings(logs):
        distinct, last = np.unique(key[::-1] >> _PROMPT_BITS, return_index=True)
        parts.append(distinct << _PROMPT_BITS | logs.action[::-1][last].astype(np.uint64))
    return np.sort(np.concatenate(parts))


def returning(earlier: np.ndarray, logs: Assigned) -> np.ndarray:
    """(n,): the rows of units that are among the `earlier` assignments, if such units kept their prompts.

    A policy that learned from a unit has seen its luck, which those rows would repeat.
    """
    kept = np.zeros(len(logs.action), bool)
    chance = _chance_of_same_prompt(logs)
    for name, key in _groupings(logs):
        key = key >> _PROMPT_BITS
        known = np.isin(key, earlier >> _PROMPT_BITS)
        rows = np.flatnonzero(known)[np.unique(key[known], return_index=True)[1]]
        same = np.isin(key[rows] << _PROMPT_BITS | logs.action[rows].astype(np.uint64), earlier)
        if _beyond_chance(same, chance[rows], _least_excess(logs, name, groups=len(rows))):
            kept |= known
    return kept


def _groupings(logs: Assigned) -> Iterator[tuple[str, np.ndarray]]:
    """Ways in which rows may share an assignment, each with a hash for every row."""
    if logs.user_id is not None:
        yield "user", pd.util.hash_array(logs.user_id.astype(str).astype(object))
    parts = [_row_hashes(features) for features in (logs.user, logs.query) if features.shape[1]]
    if len(parts) == 2:
        yield "features", pd.util.hash_array(parts[0]) + parts[1]
    for key in parts:
        yield "features", key


def _stretches(logs: Assigned) -> Iterator[tuple[str, np.ndarray]]:
    """Hours and days, for traffic that is switched from one prompt to another as a whole."""
    if logs.time is not None:
        yield "time", np.floor(logs.time * _HOURS_A_DAY)
        yield "time", np.floor(logs.time)


def _row_hashes(features: np.ndarray) -> np.ndarray:
    return pd.util.hash_pandas_object(pd.DataFrame(features + 0.0), index=False).to_numpy()  # -0.0 becomes 0.0.


def _chance_of_same_prompt(logs: Assigned) -> np.ndarray:
    """(n,): that another draw gives the row's prompt. Its share counts too, as some prompts may be rated more often."""
    share = np.bincount(logs.action)[logs.action] / len(logs.action)
    return share if logs.propensity is None else np.maximum(share, logs.propensity)


def _least_excess(logs: Assigned, grouping: str, groups: int) -> float:
    if grouping == "time":
        return _MIN_EXCESS_IN_TIME
    if logs.propensity is not None or grouping == "user":
        return _MIN_EXCESS
    return _MIN_EXCESS_UNLOGGED if groups >= _MIN_GROUPS_UNLOGGED else np.inf


def _beyond_chance(agree: np.ndarray, chance: np.ndarray, least_excess: float) -> bool:
    """A one-sided binomial test of pairs of rows that `agree` on their prompt."""
    if not agree.any() or chance.mean() >= 1:
        return False
    excess = (agree.mean() - chance.mean()) / (1 - chance.mean())
    return bool(excess > least_excess and bdtrc(agree.sum() - 1, len(agree), chance.mean()) < _RISK)
