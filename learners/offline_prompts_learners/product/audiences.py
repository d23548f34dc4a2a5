"""Describing groups of requests by the columns of a team's own table."""

from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.bandit import chunks
from offline_prompts.logs import LoggedDataset
from offline_prompts.tables.log_table import LogTable
from offline_prompts.tables.privacy import has_identifier, may_name_people
from offline_prompts_learners.data import to_tensor
from offline_prompts_learners.evaluation.noise import Noise
from offline_prompts_learners.methods.auto import Fit
from offline_prompts_learners.product.chooser import Chooser
from offline_prompts_learners.product.wording import quoted

_SAMPLE_ROWS = 5000  # That groups are described from.
_TRAITS_SHOWN = 3
_NOTABLE_GAP = 0.25  # Between a group and everyone, in standard deviations,
_STANDARD_ERRORS = 4  # and beyond what a group of its size shows by chance.
_SHARE_STD = 0.4  # Of belonging to a typical category, which puts gaps in shares on that scale.
_LEVEL_CHARACTERS = 80
_PEOPLE_TO_HIDE_AMONG = 5
_WITHHELD_SHOWN = 5
_LEAST_AUDIENCE = 0.02  # A smaller share of the requests is not worth a reader's time.
_CONFIRMING_STANDARD_ERRORS = 2


def sample_rows(logs: LoggedDataset) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(len(logs))[:_SAMPLE_ROWS])


def columns_of(table: LogTable, rows: np.ndarray) -> dict[str, pd.Series]:
    """The features that a group could be told by. A value that may be one person's is a gap."""
    kinds = {name: kind for name, kind in (table.user | table.query).items() if name != table.names.get("user_id")}
    columns = {name: table.parsed(name, rows) for name, kind in kinds.items() if kind in ("number", "category")}
    user = table.optional("user_id")
    for name, column in columns.items():
        if kinds[name] == "category":
            column = column.astype(object)
            shown = [
                level for level in column.dropna().unique() if not (may_name_people(name) or has_identifier(level))
            ]
            if user is not None:
                people = user.iloc[rows].astype(object).groupby(column).nunique()
                shown = [level for level in shown if people[level] >= _PEOPLE_TO_HIDE_AMONG]
            columns[name] = column.where(column.isin(shown))
    return columns


def traits(columns: dict[str, pd.Series], group: np.ndarray) -> list[str]:
    """The attributes in which a `group`, a mask over the rows, differs most from everyone."""
    if not group.any():
        return []
    found = [
        _number_trait(name, column, group) if column.dtype == float else _category_trait(name, column, group)
        for name, column in columns.items()
    ]
    least = max(_NOTABLE_GAP, _STANDARD_ERRORS / group.sum() ** 0.5)
    notable = sorted(((gap, text) for gap, text in found if gap > least), reverse=True)
    return [text for _, text in notable[:_TRAITS_SHOWN]]


def confirmed(fit: Fit) -> list[int]:
    """The prompts whose audiences are real: they beat the best single prompt there, on rows not learned from.

    That prompt itself is among them, for whoever is left.
    """
    study = fit.trial.study
    arm = fit.arm
    single = fit.contenders.best_single
    if arm.policy is None or arm.rows is None or fit.chosen is not fit.contenders.personalised or not study.explores:
        return []
    data = study.data
    rows = np.flatnonzero(arm.rows)
    audience = np.concatenate([arm.policy.probs(rows[part]).argmax(1) for part in chunks(len(rows), data.n_prompts)])
    weight = (data.row_weight / study.propensity.cpu().numpy())[rows]
    action = data.logs.action[rows]
    reward = data.logs.reward[rows]
    noise = Noise.of(reward, data.design.take(rows).cluster, span=1.0)
    real = [single]
    for prompt in np.flatnonzero(np.bincount(audience) >= _LEAST_AUDIENCE * len(rows)).tolist():
        ours, theirs = (weight * ((audience == prompt) & (action == one)) for one in (prompt, single))
        if ours.any() and theirs.any():
            contrast = ours / ours.sum() - theirs / theirs.sum()
            if contrast @ (reward - reward.mean()) > _CONFIRMING_STANDARD_ERRORS * noise.pooled(contrast) ** 0.5:
                real.append(prompt)
    return real


def withheld(chooser: Chooser, table: LogTable, logs: LoggedDataset) -> list[str]:
    """A note on each prompt that the logs withheld from some group."""
    limits = chooser.policy.limits
    if limits is None or not len(limits.prompt):
        return []
    rows = sample_rows(logs)
    columns = columns_of(table, rows)
    groups = limits.withheld(to_tensor(logs[rows].obs, chooser.policy.device)).cpu().numpy()
    prompts = limits.prompt.unique().tolist()
    notes = [
        f"The logs withheld {quoted(chooser.prompts[prompt])} from {groups[:, prompt].mean():.0%} of requests"
        + "".join(f" ({trait})" for trait in traits(columns, groups[:, prompt])[:1])
        + ". The policy never serves it there, even to explore."
        for prompt in prompts[:_WITHHELD_SHOWN]
    ]
    more = len(prompts) - _WITHHELD_SHOWN
    return notes + [f"The same holds for {more} more prompts."] * (more > 0)


def _number_trait(name: str, column: pd.Series, group: np.ndarray) -> tuple[float, str]:
    inside = column[group].mean()
    overall = column.mean()
    return abs(inside - overall) / (
        column.std() or 1
    ), f"{name}: {inside:.3g} on average, against {overall:.3g} overall"


def _category_trait(name: str, column: pd.Series, group: np.ndarray) -> tuple[float, str]:
    inside = column[group].value_counts() / group.sum()
    if inside.empty:
        return 0.0, ""
    overall = column.value_counts()[inside.index] / len(column)
    level: Any = (inside - overall).idxmax()
    text = f"{name} = {level[:_LEVEL_CHARACTERS]}: {inside[level]:.0%}, against {overall[level]:.0%} overall"
    return (inside[level] - overall[level]) / _SHARE_STD, text
