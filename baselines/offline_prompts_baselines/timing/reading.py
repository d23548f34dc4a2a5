"""Reading a table, against pandas with its defaults on the same file."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from offline_prompts.tables import read_table, write_table
from offline_prompts_baselines.timing.scale import team_logs
from offline_prompts_baselines.timing.speed import Rows, seconds

_PEERS: dict[str, Any] = {
    "csv": pd.read_csv,
    "jsonl": partial(pd.read_json, lines=True),
    "parquet": pd.read_parquet,
    "xlsx": pd.read_excel,
}
_MAX_SHEET_ROWS = 20_000


def files(quick: bool) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        for size in (50,) if quick else (2000, 1_000_000):
            for suffix, peer in _PEERS.items():
                rows = min(size, _MAX_SHEET_ROWS) if suffix == "xlsx" else size
                path = Path(folder) / f"logs.{suffix}"
                write_table(team_logs(rows), path)
                ours, theirs = (seconds(partial(read, path), repeats=2) for read in (read_table, peer))
                yield f"{suffix}, {rows} rows", f"{ours:.3f} s, {theirs / ours:.2f}x the speed of pandas"
