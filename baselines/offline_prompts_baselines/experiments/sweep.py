"""Runs jobs over cores or a Ray cluster, with one line of results each. A job is run once by any one code."""

import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock
from joblib import Parallel, delayed

from offline_prompts.progress import tracked
from offline_prompts.storage import replacing
from offline_prompts.text.cache import digest
from offline_prompts_baselines.experiments.code import code_hash

Job = dict[str, Any]
VERSION = 2


def sweep(
    run: Callable[[Job], dict],
    jobs: list[Job],
    path: Path,
    workers: int = -1,
    ray: str | None = None,
    any_code: bool = False,
) -> list[dict]:
    """Each job's result, in order. Jobs with the same "problem" go to one worker, which builds its logs once.

    Results that other code left in the file stay there, and are used only with `any_code`.
    """
    if ray:
        _require_cluster(ray)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        done = {digest(row["job"]): row["result"] for row in _rows(path) if any_code or row.get("code") == code_hash()}
        waiting = sorted({digest(job): job for job in jobs if digest(job) not in done}.values(), key=_problem)
        groups = [list(group) for _, group in itertools.groupby(waiting, _problem)]
        results = _on_ray(run, groups, ray) if ray else _on_cores(run, groups, workers)
        for rows in tracked(results, "Running", bool(groups), len(groups)):
            with path.open("a") as file:
                file.write("".join(json.dumps(row) + "\n" for row in rows))
            done |= {digest(row["job"]): row["result"] for row in rows}
    return [done[digest(job)] for job in jobs]


def _problem(job: Job) -> tuple[int, str]:
    """Seeds go in order, so that a run that is stopped has its first ones whole."""
    # Online jobs share nothing, and are long, so each goes alone.
    return job["seed"], json.dumps([job["problem"], job.get("kind") in ("online", "tuning") and job], sort_keys=True)


def _rows(path: Path) -> list[dict]:
    whole, end, torn = (path.read_text() if path.exists() else "").rpartition("\n")
    if torn:
        with replacing(path) as new:
            new.write_text(whole + end)
    rows = [json.loads(line) for line in whole.splitlines()]
    if any(row["version"] > VERSION for row in rows):
        raise ValueError(f"{path} was written by a newer release: upgrade offline-prompts")
    return rows


def _run_group(run: Callable[[Job], dict], jobs: list[Job]) -> list[dict]:
    import torch
    from threadpoolctl import threadpool_limits

    # One thread a job makes the arithmetic, and so the results, the same wherever it runs.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            return [{"version": VERSION, "code": code_hash(), "job": job, "result": run(job)} for job in jobs]
    finally:
        torch.set_num_threads(threads)


def _on_cores(run: Callable[[Job], dict], groups: list[list[Job]], workers: int) -> Iterator[list[dict]]:
    if groups:
        parallel = Parallel(workers, return_as="generator_unordered", batch_size=1)
        yield from parallel(delayed(_run_group)(run, group) for group in groups)


def _require_cluster(address: str) -> None:
    """Ray takes one address as an order to start a head node, whose dashboard calls cloud metadata addresses."""
    if (os.environ.get("RAY_ADDRESS") if address == "auto" else address) == "local":
        raise ValueError("`ray=` only joins a running cluster: give its address, or leave it out to use this machine")


def _on_ray(run: Callable[[Job], dict], groups: list[list[Job]], address: str) -> Iterator[list[dict]]:
    import ray

    with ray.init(address):
        remote = ray.remote(max_retries=3)(_run_group)
        pending = [remote.remote(run, group) for group in groups]
        while pending:
            (ready,), pending = ray.wait(pending)
            yield ray.get(ready)
