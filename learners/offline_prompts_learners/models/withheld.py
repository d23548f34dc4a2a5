"""Finding the groups from which the logging policy withheld a prompt.

A decision tree for each prompt proposes regions where it was never served. One counts only if chance cannot explain it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from offline_prompts_learners.data import Data
from offline_prompts_learners.design.periods import fixed_shares
from offline_prompts_learners.limits import Limits

_MIN_EXPECTED = 12  # Draws that a group should have had. None come up in 6 of a million cases, and trees try many.
_MAX_CONDITIONS = 4
_MAX_LEAVES = 12
_MAX_TREE_ROWS = 200_000  # That took a prompt, in all the trees together.
_OTHERS_PER_ROW = 8  # A tree also sees this many rows of other prompts for each. More add little to the evidence.
_MAX_TABLE = 2**28  # Rows times prompts, up to which it is worked out where each prompt is open.
_ROUNDING = 0.011  # As in a propensity of 0.33.


class _Condition(NamedTuple):
    feature: int
    low: float
    high: float


class _Draws(NamedTuple):
    """The occasions on which one prompt could have been drawn: one row of each unit, while the prompt was running."""

    obs: np.ndarray  # (m, features)
    taken: np.ndarray  # (m,) of bool
    propensity: np.ndarray | None  # (m,), of whichever prompt was logged
    period: np.ndarray  # (m,)


def find_withheld(data: Data, among_others: bool = False) -> Limits:
    """Rules for what the logs withheld, with no prompt retired.

    With `among_others`, only for groups that did get several prompts, and were not just each served their best.
    """
    logs = data.logs
    rules: list[tuple[int, list[_Condition]]] = []
    if data.obs.shape[1] and len(data) * data.n_prompts <= _MAX_TABLE and _could_show(data):
        rng = np.random.default_rng(0)
        unit = data.design.unit
        rows = np.arange(len(data))
        if unit is not None:
            rows = np.unique(unit * data.n_prompts + logs.action, return_index=True)[1]
        obs = logs.obs[rows]
        action = logs.action[rows]
        period = data.design.period[rows]
        propensity = None if data.propensity is None else data.propensity.cpu().numpy()[rows]
        for prompt in np.flatnonzero(np.bincount(action) >= _MIN_EXPECTED):
            taken = action == prompt
            running: Any = np.isin(period, period[taken]) if period.any() else slice(None)
            draws = _Draws(
                obs[running], taken[running], None if propensity is None else propensity[running], period[running]
            )
            share_seen = min(1, _MAX_TREE_ROWS / len(rows))
            for rule in _rules(draws, share_seen, rng):
                if not among_others or np.ptp(action[_inside(obs, rule)]):
                    rules.append((int(prompt), rule))
    return _as_limits(rules, data.n_prompts).to(data.device)


def rules_behind(data: Data, withheld: np.ndarray) -> Limits:
    """The same from a record of it, (n, n_prompts) of bool, in rows that are oldest first."""
    rules: list[tuple[int, list[_Condition]]] = []
    for prompt in np.flatnonzero(withheld.any(0)) if data.obs.shape[1] else ():
        since = slice(int(withheld[:, prompt].argmax()), None)
        offered = ~withheld[since, prompt]
        draws = _Draws(data.logs.obs[since], offered, None, np.zeros(len(offered), np.int64))
        share_seen = min(1, _MAX_TREE_ROWS / len(offered))
        rules += [(int(prompt), rule) for rule in _rules(draws, share_seen, np.random.default_rng(0))]
    return _as_limits(rules, data.n_prompts).to(data.device)


def _could_show(data: Data) -> bool:
    """False if the propensities rule out a withheld prompt, or are too small for its absence to mean anything."""
    if data.propensity is None:
        return True
    propensity = data.propensity.double().cpu().numpy()
    periods = [data.design.period == period for period in np.unique(data.design.period)]
    if all(fixed_shares(data.logs.action[rows], propensity[rows]) for rows in periods):
        return False
    return sum(rows.sum() * propensity[rows].min() for rows in periods) >= _MIN_EXPECTED


def _rules(draws: _Draws, share_seen: float, rng: np.random.Generator) -> Iterator[list[_Condition]]:
    from sklearn.tree import DecisionTreeClassifier  # Slow to import.

    share_of_others = min(1, _OTHERS_PER_ROW * draws.taken.mean())
    seen = rng.random(len(draws.taken)) < share_seen * np.where(draws.taken, 1, share_of_others)
    if not seen.any():
        return
    tree = DecisionTreeClassifier(
        criterion="entropy",
        max_depth=_MAX_CONDITIONS,
        max_leaf_nodes=_MAX_LEAVES,
        min_samples_leaf=_MIN_EXPECTED,
        random_state=0,
    ).fit(draws.obs[seen], draws.taken[seen])
    covered = np.zeros(len(draws.taken), bool)
    for conditions in _empty_leaves(tree.tree_, 0, []) if tree.n_classes_ == 2 else []:
        if draws.taken[_inside(draws.obs, conditions)].any():
            continue
        conditions = _widened(draws, conditions)
        inside = _inside(draws.obs, conditions)
        if (inside & ~covered).any() and _expected(draws, inside) >= _MIN_EXPECTED:
            covered |= inside
            yield conditions


def _empty_leaves(tree: Any, node: int, conditions: list[_Condition]) -> Iterator[list[_Condition]]:
    """The conditions of each leaf below `node` that has no row with the prompt."""
    if tree.children_left[node] < 0:
        if not tree.value[node, 0, 1]:
            yield conditions
        return
    feature = int(tree.feature[node])
    threshold = float(tree.threshold[node])
    yield from _empty_leaves(tree, tree.children_left[node], [*conditions, _Condition(feature, -np.inf, threshold)])
    yield from _empty_leaves(tree, tree.children_right[node], [*conditions, _Condition(feature, threshold, np.inf)])


def _widened(draws: _Draws, conditions: list[_Condition]) -> list[_Condition]:
    """Without the conditions that the tree needed only on its way, so that the rule takes in the whole group."""
    served = draws.obs[draws.taken]
    for condition in list(conditions):
        others = [other for other in conditions if other is not condition]
        if not _inside(served, others).any():
            conditions = others
    for place, (feature, low, high) in enumerate(conditions):
        # Each bound moves up to the nearest row that was served, since the group may end anywhere short of it.
        values = served[_inside(served, conditions[:place] + conditions[place + 1 :]), feature].astype(np.float64)
        if len(values) and low == -np.inf:
            conditions[place] = _Condition(feature, low, np.nextafter(values.min(), -np.inf))
        elif len(values):
            conditions[place] = _Condition(feature, values.max(), high)
    return conditions


def _inside(obs: np.ndarray, conditions: list[_Condition]) -> np.ndarray:
    inside = np.ones(len(obs), bool)
    for feature, low, high in conditions:
        values = obs[:, feature].astype(np.float64)
        inside &= (values > low) & (values <= high)
    return inside


def _expected(draws: _Draws, inside: np.ndarray) -> float:
    """How often the group would have got the prompt, had it been offered there as it was elsewhere in the period.

    With propensities, the rate is at most the period's least: a policy that explores a little serves most prompts
    rarely, and withholds none.
    """
    expected = 0.0
    for period in np.unique(draws.period[inside]):
        during = draws.period == period
        elsewhere = during & ~inside
        rate = draws.taken[elsewhere].mean() if elsewhere.any() else 0.0
        if draws.propensity is not None and not _evenly_shared(draws.propensity[during & inside]):
            rate = min(rate, draws.propensity[during].min())
        expected += rate * np.count_nonzero(during & inside)
    return expected


def _evenly_shared(propensity: np.ndarray) -> bool:
    """Whether a group's traffic was split evenly among some prompts, which leaves nothing for a rare one."""
    return bool(np.allclose(1 / propensity, np.round(1 / propensity.mean()), rtol=_ROUNDING))


def _as_limits(rules: list[tuple[int, list[_Condition]]], n_prompts: int) -> Limits:
    always = _Condition(0, -np.inf, np.inf)
    padded = [conditions + [always] * (_MAX_CONDITIONS - len(conditions)) for _, conditions in rules]
    feature, low, high = torch.tensor(padded, dtype=torch.double).view(-1, _MAX_CONDITIONS, 3).unbind(2)
    prompt = torch.tensor([prompt for prompt, _ in rules], dtype=torch.long)
    return Limits(torch.zeros(n_prompts, dtype=torch.bool), prompt, feature.long(), low, high)
