"""Time and peak memory on the largest inputs. Each runs in a process of its own."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import gymnasium as gym
import numpy as np
import pandas as pd

import offline_prompts as op
import offline_prompts_learners as learners
from offline_prompts.movies.movielens import read_movielens
from offline_prompts.movies.ratings import binarise_and_prune
from offline_prompts.tables import to_table
from offline_prompts_baselines.table_policy import TablePolicy
from offline_prompts_baselines.timing.speed import Rows
from offline_prompts_learners import product


def largest(quick: bool) -> Rows:
    shrink = 2000 if quick else 1
    million = 10**6 // shrink
    prompts = 10 if quick else 1000
    for name in ("DSO", "AutoLearner"):
        for rows, size in [(million, prompts), (50_000, 1000), (50_000, 100_000)][: 1 if quick else 3]:
            yield f"{name}, {rows} rows by {size} prompts", _apart(partial(_fit, name, rows, size))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        duckdb.from_df(to_table(op.collect(_env(prompts), million))).write_csv(str(folder / "logs.csv"))
        yield (
            f"learn from a CSV, {million} rows by {prompts} prompts",
            _apart(partial(_learn, folder / "logs.csv", prompts)),
        )
        for rows in (2 * million, 10 * million):
            _write_team_logs(folder / "team.csv", rows)
            yield f"learn from a team's CSV, {rows} rows", _apart(partial(_learn_team_logs, folder / "team.csv"))
        _write_ratings(folder, 10 * million)
        yield f"read and prune {10 * million} ratings", _apart(partial(_prune, folder))


def _apart(work: Callable[[], str]) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()


def _measured(work: Callable[[], Any]) -> tuple[Any, str]:
    started = time.perf_counter()
    result = work()
    # Unlike getrusage's, this peak is not inherited from the parent. It exists only on Linux.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return result, f"{time.perf_counter() - started:.0f} s, {peak / 2**20:.1f} GB"


def _env(prompts: int) -> Any:
    return gym.make("OfflinePrompts/Synthetic-v0", variant="released", n_prompts=prompts, world_seed=7)


def _fit(name: str, rows: int, prompts: int) -> str:
    env = _env(prompts)
    policy, cost = _measured(partial(getattr(learners, name)().fit, op.collect(env, rows)))
    return f"{cost}, optimality {op.evaluate(env, policy, 1000).optimality:.2f}"


def _learn(path: Path, prompts: int) -> str:
    learned, cost = _measured(partial(product.learn, path, path.with_name("policy")))
    env = _env(prompts)
    return f"{cost}, optimality {op.evaluate(env, TablePolicy(learned.chooser, env), 1000).optimality:.2f}"


def team_logs(n: int) -> pd.DataFrame:
    """Eight prompts at random, over 60 days, for users with two categories and two numbers. Each plan has its best."""
    rng = np.random.default_rng(0)
    plan = rng.integers(3, size=n)
    prompt = rng.integers(8, size=n)
    seconds = np.sort(rng.integers(60 * 86_400, size=n))
    return pd.DataFrame(
        {
            "user_id": rng.integers(n // 5, size=n),
            "timestamp": pd.Timestamp("2026-01-01") + pd.to_timedelta(seconds, "s"),
            "user_plan": pd.Categorical.from_codes(plan, ["free", "pro", "team"]),
            "user_country": pd.Categorical.from_codes(rng.integers(20, size=n), [f"c{at}" for at in range(20)]),
            "user_age": rng.integers(18, 80, n),
            "user_spend": rng.gamma(2, 20, n).round(2),
            "prompt": pd.Categorical.from_codes(prompt, [f"prompt {at}" for at in range(8)]),
            "reward": (rng.random(n) < 0.1 + 0.02 * (prompt == plan)).astype(int),
            "propensity": 1 / 8,
        }
    )


def _write_team_logs(path: Path, n: int) -> None:
    with duckdb.connect() as db:
        db.execute("SET enable_progress_bar = false")
        db.from_df(team_logs(n)).write_csv(str(path))


def _learn_team_logs(path: Path) -> str:
    learned, cost = _measured(partial(product.learn, path, path.with_name("team"), force=True))
    gain = learned.report.gain
    return f"{cost}, gain {gain.value:.4f} ({gain.lower:.4f} to {gain.upper:.4f})"


def _write_ratings(folder: Path, n: int) -> None:
    """In the layout of ml-10m, with its numbers of users and movies a rating."""
    rng = np.random.default_rng(0)
    movies = max(10, n // 1000)
    columns = {
        "user": n // 140 * rng.random(n) ** 2,
        "movie": movies * rng.random(n) ** 3,
        "stars": rng.integers(1, 6, n),
        "time": np.arange(n),
    }
    lines = duckdb.from_df(pd.DataFrame(columns).astype(int)).select("concat_ws('::', #1, #2, #3, #4)")
    lines.write_csv(str(folder / "ratings.dat"), header=False)
    (folder / "movies.dat").write_text(
        "".join(f"{movie}::Movie {movie}, The (2000)::Drama\n" for movie in range(movies))
    )


def _prune(folder: Path) -> str:
    kept, cost = _measured(lambda: binarise_and_prune(read_movielens(folder)[0], 5, 3, 10, balance=True))
    return f"{cost}, {len(kept)} kept"
