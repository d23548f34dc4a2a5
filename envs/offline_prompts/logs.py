"""Logged bandit feedback."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offline_prompts.bandit import Policy
from offline_prompts.checks import require

MATRICES = ("user", "query", "sentence_embedding")
NUMBERS = ("action", "reward", "propensity", "expected_reward")
LABELS = ("user_id", "item_id", "query_text", "sentence")
ROW_FIELDS = MATRICES + NUMBERS + LABELS


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoggedDataset:
    """One row per round. `action` indexes `prompt_embedding`, whose length is the number of prompts.

    `propensity` is the probability with which the logged prompt was chosen. `logging_policy`, anything with `probs`,
    is optional. `expected_reward` comes from a simulator, for analysis: no learner reads it.
    """

    user: np.ndarray
    query: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    prompt_embedding: np.ndarray
    propensity: np.ndarray | None = None
    sentence_embedding: np.ndarray | None = None
    expected_reward: np.ndarray | None = None
    user_id: np.ndarray | None = None
    item_id: np.ndarray | None = None
    query_text: np.ndarray | None = None
    sentence: np.ndarray | None = None
    prompt_text: Sequence[str] | None = None
    logging_policy: Policy | None = None
    reward_std: float | None = None

    def __post_init__(self) -> None:
        for name in ("action", "reward", "user", "query", "prompt_embedding"):
            if getattr(self, name) is None:
                raise ValueError(f"{name} is required")
        for name in (*ROW_FIELDS, "prompt_embedding"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, _array(name, values))
        if not len(self):
            raise ValueError("action has no rows")
        for name, values in self.columns().items():
            if len(values) != len(self):
                raise ValueError(f"{name} has {len(values)} rows, but action has {len(self)}")
        valid = (self.action % 1 == 0) & (self.action >= 0) & (self.action < self.n_prompts)
        require("action", self.action, valid, f"an index from 0 to {self.n_prompts - 1} into prompt_embedding")
        object.__setattr__(self, "action", self.action.astype(np.int64))
        if self.propensity is not None:
            require("propensity", self.propensity, (self.propensity > 0) & (self.propensity <= 1), "in (0, 1]")
        if self.prompt_text is not None:
            object.__setattr__(self, "prompt_text", [str(text) for text in self.prompt_text])
            if len(self.prompt_text) != self.n_prompts:
                raise ValueError(f"prompt_text has {len(self.prompt_text)} prompts, not {self.n_prompts}")

    def __len__(self) -> int:
        return len(self.action)

    def __repr__(self) -> str:
        return f"LoggedDataset({len(self)} rows, {self.n_prompts} prompts, fields: {', '.join(self.columns())})"

    def __getitem__(self, rows: slice | np.ndarray) -> "LoggedDataset":
        return self.replace(**{name: values[rows] for name, values in self.columns().items()})

    @property
    def n_prompts(self) -> int:
        return len(self.prompt_embedding)

    @property
    def obs(self) -> np.ndarray:
        """What a policy sees: user features, then query features."""
        return np.concatenate([self.user, self.query], axis=1)

    @property
    def reward_type(self) -> str:
        return "binary" if np.isin(self.reward, (0, 1)).all() else "continuous"

    def columns(self) -> dict[str, np.ndarray]:
        """The per-row fields that are present."""
        return {name: values for name in ROW_FIELDS if (values := getattr(self, name)) is not None}

    def replace(self, **fields: Any) -> "LoggedDataset":
        return dataclasses.replace(self, **fields)

    def split(self, test_fraction: float = 0.2, seed: int = 0) -> tuple["LoggedDataset", "LoggedDataset"]:
        """Random, disjoint (train, test) parts."""
        size = round(test_fraction * len(self))
        if not 0 < size < len(self):
            raise ValueError(f"test_fraction {test_fraction} of {len(self)} rows leaves one part empty")
        order = np.random.default_rng(seed).permutation(len(self))
        return self[np.sort(order[size:])], self[np.sort(order[:size])]

    def save(self, path: str | Path) -> None:
        """Writes one Parquet file, atomically."""
        from offline_prompts.parquet import write_logs

        write_logs(self, path)

    @staticmethod
    def load(path: str | Path) -> "LoggedDataset":
        from offline_prompts.parquet import read_logs

        return read_logs(path)


def _array(name: str, values: Any) -> np.ndarray:
    matrix = name in (*MATRICES, "prompt_embedding")
    if name in LABELS:
        array = np.asarray(values, object if name in ("sentence", "query_text") else None)
    else:
        try:
            array = np.asarray(values, np.float32 if matrix else np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold numbers: {error}") from None
    if array.ndim != 1 + matrix:
        raise ValueError(f"{name} must have {1 + matrix} dimension(s), not shape {array.shape}")
    if name not in LABELS:
        require(name, array, np.isfinite(array), "a finite number")
    return array
