"""The Parquet form of `LoggedDataset`: a column per field, with the prompts in the file's metadata."""

import base64
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offline_prompts.bandit import checked_probs, chunks
from offline_prompts.logs import MATRICES, LoggedDataset
from offline_prompts.storage import KEY, header, parse_header, replacing

MAX_TABULATED = 2**26
_PROBS = "logging_probs"


class TabulatedPolicy:
    """A logging policy as it was saved: its probabilities on the logged rows."""

    def __init__(self, obs: np.ndarray, table: np.ndarray) -> None:
        self.table, self.row_of = table, {row.tobytes(): index for index, row in enumerate(obs)}

    def probs(self, obs: np.ndarray) -> np.ndarray:
        try:
            return self.table[[self.row_of[row.tobytes()] for row in np.asarray(obs, np.float32)]]
        except KeyError:
            raise ValueError("a logging policy loaded with its logs knows only the logged contexts") from None


def write_logs(logs: LoggedDataset, path: str | Path) -> None:
    columns = logs.columns()
    if logs.logging_policy is not None and len(logs) * logs.n_prompts > MAX_TABULATED:
        warnings.warn("logging_policy is too large to tabulate, so the file keeps only its propensities", stacklevel=3)
    elif logs.logging_policy is not None:
        obs = logs.obs
        parts = [
            checked_probs(logs.logging_policy, obs[rows], logs.n_prompts) for rows in chunks(len(obs), logs.n_prompts)
        ]
        columns[_PROBS] = np.concatenate(parts, dtype=np.float32)
    details = {
        "n_prompts": logs.n_prompts,
        "prompt_embedding": base64.b64encode(logs.prompt_embedding.astype("<f4").tobytes()).decode(),
        "prompt_text": logs.prompt_text,
        "reward_std": None if logs.reward_std is None else float(logs.reward_std),
    }
    table = pa.table({name: _column(values) for name, values in columns.items()}, metadata=header("logs", details))
    with replacing(path) as new:
        pq.write_table(table, new, compression="zstd")


def read_logs(path: str | Path) -> LoggedDataset:
    table = pq.read_table(path, thrift_string_size_limit=2**31 - 1)
    details = parse_header((table.schema.metadata or {}).get(KEY.encode()), "logs", path)
    fields: dict[str, Any] = {}
    for name in table.column_names:
        column = table[name].combine_chunks()
        if name in (*MATRICES, _PROBS):
            fields[name] = np.array(column.flatten()).reshape(len(table), -1)
        else:
            fields[name] = column.to_numpy(zero_copy_only=False, writable=True)
    prompts = np.frombuffer(base64.b64decode(details.pop("prompt_embedding")), "<f4").copy()
    probs = fields.pop(_PROBS, None)
    logs = LoggedDataset(**fields, prompt_embedding=prompts.reshape(details.pop("n_prompts"), -1), **details)
    return logs if probs is None else logs.replace(logging_policy=TabulatedPolicy(logs.obs, probs))


def _column(values: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    return pa.LargeListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], values.ravel())
