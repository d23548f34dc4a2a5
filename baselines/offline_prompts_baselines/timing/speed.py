"""Times every feature, through Python and the command line, on small and large inputs."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import offline_prompts as op
import offline_prompts_learners as learners
from offline_prompts.tables import to_table, write_table
from offline_prompts_baselines.experiments.paper import OURS, PAPERS
from offline_prompts_baselines.online.agents import SentenceThompson
from offline_prompts_baselines.online.runner import run_online
from offline_prompts_learners import product

Rows = Iterator[tuple[str, str]]
_ENVS = {"synthetic": "OfflinePrompts/Synthetic-v0", "movies": "OfflinePrompts/MovieDesc-v0"}


def seconds(work: Callable[[], object], calls: int = 1, repeats: int = 1) -> float:
    """Wall time of one call, at the best of `repeats`."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        for _ in range(calls):
            work()
        times.append((time.perf_counter() - started) / calls)
    return min(times)


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


command = partial(python, "-m", "offline_prompts_baselines.cli")


def features(quick: bool) -> Rows:
    yield "import offline_prompts", f"{seconds(partial(python, '-c', 'import offline_prompts'), repeats=3):.2f} s"
    yield "offline-prompts --help", f"{seconds(partial(command, '--help'), repeats=3):.2f} s"
    yield from _environments(8 if quick else 1024)
    yield from _learners(60 if quick else 2000, 3 if quick else 200, PAPERS[2:3] if quick else PAPERS + OURS)
    yield from _widths(60 if quick else 3000, (4,) if quick else (20, 100, 190, 200, 400))
    for rows in (100,) if quick else (2000, 50_000):
        with tempfile.TemporaryDirectory() as folder:
            yield from _workflow(rows, 5 if quick else 1000, Path(folder), quick)


def _environments(width: int) -> Rows:
    cartpole = gym.make("CartPole-v1")
    push = np.random.default_rng(0).integers(2, size=100_000).tolist()
    cartpole.reset(seed=0)
    reference = seconds(lambda: cartpole.step(push.pop())[2] and cartpole.reset(), 4 * width, 5)
    for name, env_id in _ENVS.items():
        env = gym.make(env_id)
        both = seconds(lambda env=env: (env.reset(), env.step(7)), 4 * width, 5)  # type: ignore[misc]
        yield f"{name}: reset and step", f"{both * 1e6:.0f} µs, {both / reference:.1f}x CartPole's step"
        times = []
        for mode in ("vector_entry_point", "sync"):
            settings = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP} if mode == "sync" else {}
            vector = gym.make_vec(env_id, width, mode, settings)
            vector.reset(seed=0)
            times.append(seconds(partial(vector.step, np.arange(width) % 1000), 5, 5))
        yield (
            f"{name}: vector step, {width} wide",
            f"{times[0] * 1e3:.2f} ms, {times[1] / times[0]:.0f}x faster than SyncVectorEnv",
        )


def _learners(rows: int, prompts: int, names: tuple[str, ...]) -> Rows:
    sizes = [(rows, prompts), (10 * rows, prompts), (rows, 10 * prompts)]
    logs = [op.collect(gym.make(_ENVS["synthetic"], n_prompts=size, world_seed=7), n) for n, size in sizes]
    learners.POTEC(steps=1).fit(logs[0][:50])  # Pays for lazy imports.
    for name in names:
        base, longer, wider = (seconds(partial(getattr(learners, name)().fit, one)) for one in logs)
        yield (
            f"{name}, {rows} rows by {prompts} prompts",
            f"{base:.1f} s; 10x rows {longer / base:.1f}x, 10x prompts {wider / base:.1f}x",
        )


def _widths(rows: int, widths: tuple[int, ...]) -> Rows:
    for width in widths:
        env = gym.make(_ENVS["synthetic"], n_prompts=40, user_dim=width // 2, query_dim=width // 2, world_seed=7)
        logs = op.collect(env, rows)
        yield (
            f"AutoLearner, {rows} rows by {width} features",
            f"{seconds(partial(learners.AutoLearner().fit, logs)):.1f} s",
        )


def _workflow(rows: int, prompts: int, folder: Path, quick: bool) -> Rows:
    env = gym.make(_ENVS["synthetic"], n_prompts=prompts, world_seed=7)
    logs = op.collect(env, rows)
    old = folder / "old.csv"
    new = folder / "new.csv"
    saved = folder / "policy"
    table = to_table(logs)
    names = [str(prompt) for prompt in range(prompts)]
    write_table(table, old)
    write_table(to_table(op.collect(env, rows, seed=1)), new)
    (folder / "prompts.txt").write_text("\n".join(names))
    listed = ["--prompts", folder / "prompts.txt", "--force"]
    steps: dict[str, tuple[Callable[[], object], list[object]]] = {
        "inspect": (partial(product.inspect_logs, old), [old]),
        "learn": (partial(product.learn, old, saved, prompts=names), [old, "--out", saved, *listed]),
        "evaluate": (partial(product.evaluate_logs, saved, new), [saved, new]),
        "choose": (partial(product.choose, saved, old), [saved, old]),
    }
    for name, (call, arguments) in steps.items():
        result = f"{seconds(call):.2f} s"
        if not quick:
            result += f"; as a command {seconds(partial(command, name, *arguments)):.1f} s"
        yield f"{name}, {rows} rows", result
    chooser = product.Chooser.load(saved)
    request = table.iloc[0].to_dict()
    yield (
        f"one choice by the policy from {rows} rows",
        f"{seconds(partial(chooser.choose, request), 200, 3) * 1e3:.2f} ms",
    )
    others: dict[str, Any] = {
        "collect": partial(op.collect, env, rows),
        "save": partial(logs.save, folder / "logs.parquet"),
        "load": partial(op.LoggedDataset.load, folder / "logs.parquet"),
        "evaluate online": partial(op.evaluate, env, learners.UniformPolicy(prompts), rows),
        "SentenceThompson (a tenth as many)": partial(
            run_online, env, SentenceThompson(env), rows // 10, final_contexts=10
        ),
    }
    for name, call in others.items():
        yield f"{name}, {rows} rows", f"{seconds(call):.2f} s"
