"""Logged bandit feedback, and its form on disk."""

import base64
import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offline_prompts.bandit import Policy, Prompts, checked_probs, chunks
from offline_prompts.checks import as_floats, require, require_finite_features
from offline_prompts.fingerprint import Fingerprint

MATRICES = ("user", "query", "sentence_embedding")
NUMBERS = ("action", "reward", "propensity", "expected_reward", "time", "weight")
LABELS = ("user_id", "item_id", "query_text", "sentence")
ROW_FIELDS = (*MATRICES, *NUMBERS, *LABELS, "allowed")

MAX_TABULATED = 2**26  # Probabilities of a logging policy that are saved with its logs: 256 MB.
_PROBS_COLUMN = "logging_probs"
_MAX_DENSE = 2**27  # Entries of a sparse matrix: 1 GB in float64.
_MAX_ROUNDING = 1e-4  # Features become float32 only if that moves them by less than this share of their spread.
_SAMPLE_ROWS = 4096  # Enough to judge that by.


class Unrated(NamedTuple):
    """Rows that have no reward. They still show what each prompt writes."""

    query: np.ndarray  # (m, query_dim)
    action: np.ndarray  # (m,)
    sentence_embedding: np.ndarray  # (m, sentence_dim)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoggedDataset:
    """One row per round. `action` indexes `prompt_embedding`, whose length is the number of prompts.

    `propensity` is the probability with which the logged prompt was chosen. `logging_policy`, anything with `probs`,
    is optional. `expected_reward` comes from a simulator, for analysis: no learner reads it.
    `time` is numbers or datetimes, and is never a feature. `allowed` is (rows, prompts) of bool: what could be served.
    A row counts `weight` times, as when it stands for others that were not logged.
    `embedding_spans` has the (start, stop) of any columns of `obs` that make one vector, whose scales thus compare.
    Features are kept as float32, unless that would blur them, as it would a count of seconds since 1970.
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
    time: np.ndarray | None = None
    allowed: np.ndarray | None = None
    weight: np.ndarray | None = None
    embedding_spans: Sequence[tuple[int, int]] = ()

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
        if self.weight is not None:
            require("weight", self.weight, self.weight > 0, "above 0")
        if self.allowed is not None:
            if self.allowed.shape[1] != self.n_prompts:
                raise ValueError(f"allowed has {self.allowed.shape[1]} prompts, not {self.n_prompts}")
            require("action", self.action, self.allowed[np.arange(len(self)), self.action], "allowed in that row")
        spans = sorted((int(start), int(stop)) for start, stop in self.embedding_spans)
        edges = [0, *(edge for span in spans for edge in span), self.user.shape[1] + self.query.shape[1]]
        if edges != sorted(edges) or any(start == stop for start, stop in spans):
            raise ValueError(f"embedding_spans must be separate runs of the {edges[-1]} features, not {spans}")
        object.__setattr__(self, "embedding_spans", spans)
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
    def prompts(self) -> Prompts:
        return Prompts(self.prompt_embedding, self.prompt_text)

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of(self.prompts)

    @property
    def obs(self) -> np.ndarray:
        """What a policy sees: user features, then query features."""
        return np.concatenate([self.user, self.query], axis=1)

    @property
    def reward_type(self) -> str:
        return "binary" if np.isin(self.reward, (0, 1)).all() else "continuous"

    def index_of(self, prompt: Any, setting: str) -> int:
        """Of a prompt that is given by its text or its index, in the `setting` of that name."""
        if isinstance(prompt, str) and prompt in (self.prompt_text or ()):
            return list(self.prompt_text or ()).index(prompt)
        if isinstance(prompt, int | np.integer) and 0 <= prompt < self.n_prompts:
            return int(prompt)
        raise ValueError(f"`{setting}=` names {prompt!r}, which is not one of the {self.n_prompts} prompts")

    def columns(self) -> dict[str, np.ndarray]:
        """The per-row fields that are present."""
        return {name: values for name in ROW_FIELDS if (values := getattr(self, name)) is not None}

    def replace(self, **fields: Any) -> "LoggedDataset":
        return dataclasses.replace(self, **fields)

    def split(self, test_fraction: float = 0.2, seed: int = 0) -> tuple["LoggedDataset", "LoggedDataset"]:
        """Random, disjoint (train, test) parts. Users who keep their prompts are each in one part."""
        from offline_prompts.units import find_units  # Slow to import.

        size = round(test_fraction * len(self))
        if not 0 < size < len(self):
            raise ValueError(f"test_fraction {test_fraction} of {len(self)} rows leaves one part empty")
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(self))
        if (unit := find_units(self)[1]) is not None and unit.any():
            place = rng.permutation(unit.max() + 1)[unit]
            order = place.argsort(kind="stable")
            ends = np.flatnonzero(np.diff(place[order])) + 1
            size = ends[np.abs(ends - size).argmin()]
        return self[np.sort(order[size:])], self[np.sort(order[:size])]

    def save(self, path: str | Path) -> None:
        """Writes one Parquet file, atomically. The logging policy is saved as its probabilities on these rows."""
        from offline_prompts.parquet import write_columns  # Slow to import.

        columns = self.columns()
        if self.logging_policy is not None:
            if len(self) * self.n_prompts <= MAX_TABULATED:
                columns[_PROBS_COLUMN] = _tabulate(self.logging_policy, self.obs, self.n_prompts)
            else:
                message = "logging_policy is too large to tabulate, so the file keeps only its propensities"
                warnings.warn(message, stacklevel=2)
        dtype = self.prompt_embedding.dtype.newbyteorder("<").str
        details = {
            "prompt_dtype": dtype,
            "n_prompts": self.n_prompts,
            "prompt_embedding": base64.b64encode(self.prompt_embedding.astype(dtype).tobytes()).decode(),
            "prompt_text": self.prompt_text,
            "reward_std": None if self.reward_std is None else float(self.reward_std),
            "embedding_spans": self.embedding_spans,
        }
        write_columns(path, "logs", columns, details)

    @staticmethod
    def load(path: str | Path) -> "LoggedDataset":
        from offline_prompts.parquet import read_columns

        columns, details = read_columns(path, "logs")
        probs = columns.pop(_PROBS_COLUMN, None)
        dtype = details.pop("prompt_dtype", "<f4")  # Version 1 of the format has only float32.
        embedding = np.frombuffer(base64.b64decode(details.pop("prompt_embedding")), dtype).copy()
        embedding = embedding.reshape(details.pop("n_prompts"), -1)
        logs = LoggedDataset(**columns, prompt_embedding=embedding, **details)
        return logs if probs is None else logs.replace(logging_policy=TabulatedPolicy(logs.obs, probs))


class TabulatedPolicy:
    """A logging policy as it was saved: its (n, n_prompts) probabilities on the (n, features) logged contexts."""

    def __init__(self, obs: np.ndarray, table: np.ndarray) -> None:
        self.table = table
        # Some rows of logs that need float64 may do without it, and then come back as float32.
        forms = [obs] if obs.dtype == np.float32 else [obs, obs.astype(np.float32)]
        self.row_of = {row.tobytes(): index for form in forms for index, row in enumerate(form)}

    def probs(self, obs: np.ndarray) -> np.ndarray:
        return self.table[[self._find(row) for row in np.asarray(obs)]]

    def _find(self, row: np.ndarray) -> int:
        index = self.row_of.get(row.tobytes())
        if index is None:
            index = self.row_of.get(row.astype(np.float32).tobytes())
        if index is None:
            raise ValueError("a logging policy loaded with its logs knows only the logged contexts")
        return index


def _tabulate(policy: Policy, obs: np.ndarray, n_prompts: int) -> np.ndarray:
    parts = [checked_probs(policy, obs[rows], n_prompts) for rows in chunks(len(obs), n_prompts)]
    return np.concatenate(parts, dtype=np.float32)


def _array(name: str, values: Any) -> np.ndarray:
    """One field, checked."""
    array = _labels(name, values) if name in LABELS else _numbers(name, values)
    dimensions = 1 if name in NUMBERS + LABELS else 2
    if array.ndim != dimensions:
        raise ValueError(f"{name} must have {dimensions} dimension(s), not shape {array.shape}")
    if name in LABELS:
        return array
    if name == "allowed":
        require(name, array, (array == 0) | (array == 1), "true or false")
        return array.astype(bool, copy=False)
    if name in NUMBERS:
        require(name, array, np.isfinite(array), "a finite number")
        return array.astype(np.float64, copy=False)
    require_finite_features(name, array)
    return array if _float32_blurs(array) else array.astype(np.float32, copy=False)


def _labels(name: str, values: Any) -> np.ndarray:
    return np.asarray(values, object if name in ("sentence", "query_text") else None)


def _numbers(name: str, values: Any) -> np.ndarray:
    if hasattr(values, "toarray"):  # A SciPy matrix. Importing SciPy to ask would be slow.
        if np.prod(values.shape, dtype=float) > _MAX_DENSE:
            raise ValueError(
                f"{name} is sparse, and at shape {values.shape} too large to make dense: "
                "reduce its columns first, such as with scikit-learn's TruncatedSVD"
            )
        values = values.toarray()
    try:
        if name == "time" and np.asarray(values).dtype.kind in "MO":
            return days_since_1970(values)
        return values if name == "allowed" and isinstance(values, np.ndarray) else as_floats(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None


def days_since_1970(moments: Any) -> np.ndarray:
    """With NaN for a gap. Moments with no time zone are in UTC."""
    import pandas as pd  # Slow to import.

    elapsed = pd.to_datetime(moments, utc=True) - pd.Timestamp(0, tz="UTC")
    return (elapsed / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)


def _float32_blurs(features: np.ndarray) -> bool:
    """Whether float32 would lose differences within a column of the (n, width) `features`."""
    if features.dtype == np.float32 or not features.size:
        return False
    sample = features[:: max(1, len(features) // _SAMPLE_ROWS)]
    rounding = np.abs(sample - sample.astype(np.float32)).mean(0)
    typical = np.median(sample, axis=0)
    spread = np.median(np.abs(sample - typical), axis=0)
    spread = np.where(spread > 0, spread, np.ptp(sample, axis=0))
    return bool((rounding > _MAX_ROUNDING * np.where(spread > 0, spread, 1)).any())
