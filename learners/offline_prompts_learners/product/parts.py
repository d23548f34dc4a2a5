"""Logs too large to hold as features: a policy learns from one random part, and is judged on each in turn."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtri

from offline_prompts.tables.featuriser import Featuriser, user_hashes
from offline_prompts.tables.log_table import LogTable
from offline_prompts_learners.evaluation.ab_table import CONFIDENCE
from offline_prompts_learners.evaluation.estimate import Estimate
from offline_prompts_learners.evaluation.judgement import Judgement

WHOLE_ROWS = 1_000_000  # Up to this many are one part.
_PART_BYTES = 1.0e9
_BYTES_PER_ROW = 900  # That learning takes, as measured,
_BYTES_PER_FEATURE = 28  # and this many more for each feature.
_MIN_PART_ROWS = 100_000
_USERS_PER_PART = 100  # Fewer would make parts of very different sizes.
_WIDTHS = {"number": 2, "date": 2, "text": 193}
_MAX_LEVELS = 100
_SAMPLE_ROWS = 100_000
_ROWS_AT_ONCE = 2**19


class Parts(Sequence[LogTable]):
    """Of about equal size. All of a user's rows are in one, so that the parts' errors are independent."""

    def __init__(self, table: LogTable, seed: int, featuriser: Featuriser | None = None) -> None:
        """The features are those of the `featuriser`, or if there is none yet, of the `table`."""
        self.whole = table
        self.by_user = False
        rows = len(table.table)
        size = max(
            _MIN_PART_ROWS,
            _PART_BYTES
            / (_BYTES_PER_ROW + _BYTES_PER_FEATURE * (_width(table) if featuriser is None else featuriser.width)),
        )
        self._count = 1 if rows <= WHOLE_ROWS else int(np.ceil(rows / min(size, WHOLE_ROWS)))
        if self._count > 1:
            table.hold_as_floats(_numbers(table, featuriser))
            rng = np.random.default_rng(seed)
            user = table.names.get("user_id")
            users = 0 if user is None else table.table[user].iloc[:: 1 + rows // _SAMPLE_ROWS].nunique()
            self.by_user = users > _USERS_PER_PART * self._count
            self._labels = [
                self._labelled(one, user if self.by_user else None, rng) for one in (table.table, table.unrated)
            ]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> LogTable:  # type: ignore[override]
        if index >= self._count:
            raise IndexError(index)
        return self.whole if self._count == 1 else self.whole.take(*(label == index for label in self._labels))

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Each part's own of the (n,) `values`."""
        return [values] if self._count == 1 else [values[self._labels[0] == index] for index in range(self._count)]

    def in_order(self, values: list[np.ndarray]) -> np.ndarray:
        """(n,) in the whole table's order, from each part's own."""
        if self._count == 1:
            return values[0]
        whole = np.empty(len(self.whole.table), values[0].dtype)
        for index, own in enumerate(values):
            whole[self._labels[0] == index] = own
        return whole

    def independent(self, judged: Judgement) -> bool:
        """Whether the rows that were randomised together are in one part."""
        if "user_id" in self.whole.names:
            return self.by_user and judged.randomised_by in ("request", "user")
        return judged.randomised_by == "request"

    def _labelled(self, table: pd.DataFrame, user: str | None, rng: np.random.Generator) -> np.ndarray:
        label = rng.integers(self._count, size=len(table), dtype=np.int16)
        for start in range(0, len(table) if user else 0, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            hashes = user_hashes(table[user].iloc[rows])
            label[rows] = np.where(hashes < 0, label[rows], hashes % self._count)
        return label


def _numbers(table: LogTable, featuriser: Featuriser | None) -> list[str]:
    """The columns that are read as numbers, with a decimal point."""
    found = [table.names[role] for role in ("reward", "propensity") if role in table.names]
    if featuriser is None:
        return found + [name for name, kind in (table.user | table.query).items() if kind == "number"]
    readings = {feature.name: feature.reading for feature in featuriser.user + featuriser.query}
    return found + [name for name, one in readings.items() if one.kind == "number" and one.decimal_mark != ","]


def _width(table: LogTable) -> int:
    """About how many numbers a row's features and sentence will be."""
    sample = table.table.head(_SAMPLE_ROWS) if len(table.table) > WHOLE_ROWS else table.table.head(0)
    kinds = table.user | table.query
    widths = [_WIDTHS.get(kind) or min(sample[name].nunique(), _MAX_LEVELS) for name, kind in kinds.items()]
    return sum(widths) + _WIDTHS["text"] * ("sentence" in table.names)


def pooled_estimate(estimates: Sequence[Estimate], independent: bool, rivals: int = 1) -> Estimate:
    """The mean over equal parts. Their noise adds in squares if they are `independent`, and the rest of each margin,
    which allows for bias, adds in full. The lower end holds for the best of that many `rivals`.
    """
    frame = pd.DataFrame(map(vars, estimates))
    value, lower, upper, unsupported = frame[["value", "lower", "upper", "unsupported"]].mean()
    errors = frame["standard_error"].astype(float)
    error = None
    if errors.notna().all():
        risk = (1 - CONFIDENCE) / 2
        error = float(np.linalg.norm(errors) / len(errors) if independent else errors.mean())
        saved = ndtri(1 - risk) * (errors.mean() - error)
        least = ndtri(1 - risk) * error
        lower = min(lower + saved, value - least) - (ndtri(1 - risk / rivals) * error - least)
        upper = max(upper - saved, value + least)
    rows = float(frame["effective_rows"].sum())
    explores = bool(frame["explores"].all())
    return Estimate(float(value), float(lower), float(upper), estimates[0].method, rows, unsupported, explores, error)


def pooled_table(tables: Sequence[pd.DataFrame], independent: bool) -> pd.DataFrame:
    """The same for the A/B table, whose margins are all noise."""
    by_prompt = pd.concat([table.reset_index(drop=True) for table in tables]).groupby(level=0)
    columns = {name: by_prompt[name].sum() for name in ("rows", "rated")}
    for name, prefix in (("value", ""), ("lift", "lift_")):
        mean = columns[name] = by_prompt[name].mean()
        narrowing = by_prompt[name].count() ** 0.5 if independent else 1
        for end in ("lower", "upper"):
            columns[prefix + end] = mean + (by_prompt[prefix + end].mean() - mean) / narrowing
    return pd.DataFrame(columns)[tables[0].columns].set_axis(tables[0].index)


def pooled(judged: Sequence[Judgement], independent: bool, rivals: int = 1) -> Judgement:
    """One judgement from those of the parts, before they are put in the team's terms. It has no next step."""
    gain = pooled_estimate([one.gain for one in judged], independent, rivals)
    with_all = set.intersection(*(set(one.guardrails) for one in judged))
    return replace(
        judged[0],
        verdict=gain.verdict,
        gain=gain,
        value=pooled_estimate([one.value for one in judged], independent),
        baseline_value=float(np.mean([one.baseline_value for one in judged])),
        logging_value=float(np.mean([one.logging_value for one in judged])),
        prompts=pooled_table([one.prompts for one in judged], independent),
        next_step=None,
        units=sum(one.units for one in judged) if independent else judged[0].units,
        test_rows=sum(one.test_rows for one in judged),
        guardrails={
            name: pooled_estimate([one.guardrails[name] for one in judged], independent)
            for name in judged[0].guardrails
            if name in with_all
        },
    )
