"""Runs experiments by name."""

import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from offline_prompts.checks import one_of
from offline_prompts.storage import replacing
from offline_prompts.text.cache import digest
from offline_prompts_baselines.experiments import alarms, drafts, loop, online, paper, quality, replay, splits, verdicts
from offline_prompts_baselines.experiments.experiment import Labelled, Options
from offline_prompts_baselines.experiments.jobs import find, run_job
from offline_prompts_baselines.experiments.sweep import sweep
from offline_prompts_baselines.timing import encoding, generation, reading, scale, serving, speed

EXPERIMENTS = paper.EXPERIMENTS | quality.EXPERIMENTS | replay.EXPERIMENTS | verdicts.EXPERIMENTS | online.EXPERIMENTS
EXPERIMENTS |= drafts.EXPERIMENTS | loop.EXPERIMENTS | alarms.EXPERIMENTS | splits.EXPERIMENTS
TIMINGS = {
    "speed": speed.features,
    "scale": scale.largest,
    "serving": serving.over_http,
    "reading": reading.files,
    "encoding": encoding.against_sentence_transformers,
    "llm": generation.against_generate,
}
_ESTIMATORS_ARGUMENTS = 3
_USUAL_EXPERIMENT = {"learner": "default", "agent": "online", "estimator": "estimates"}


def bench(
    names: Sequence[str], out: Path, options: Options, workers: int = -1, ray: str | None = None
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yields each experiment's table, and leaves it in `out` with its figure. By default, the paper's experiments.

    A name like `module:Class` adds that agent to the online experiments, that estimator to "estimates", or that
    learner to the others. One that no experiment would run is an error.
    """
    plugins = {name: find(name) for name in names if ":" in name}
    roles = {name: _role(name, plugin) for name, plugin in plugins.items()}
    implied = list(dict.fromkeys(_USUAL_EXPERIMENT[role] for role in roles.values()))
    chosen = [name for name in names if name not in plugins] or implied or list(paper.EXPERIMENTS)
    for name in chosen:
        one_of("experiment", name, *EXPERIMENTS, *TIMINGS)
    # Results are kept under a hash of the plug-in's file, so that an edit runs it again.
    hashes = {name: digest(Path(inspect.getfile(plugin)).read_text("utf-8")) for name, plugin in plugins.items()}
    planned = {}
    for name in chosen:
        if name in EXPERIMENTS:
            extra = {one: hashes[one] for one in plugins if roles[one] == _role_taken_by(name)}
            planned[name] = EXPERIMENTS[name].jobs(dataclasses.replace(options, extra=extra))
    for name, role in roles.items():
        if not any(
            name in (job.get("method"), *job.get("estimators", ())) for jobs in planned.values() for _, job in jobs
        ):
            raise ValueError(f"{', '.join(chosen)} would not run the {role} {name}: try {_USUAL_EXPERIMENT[role]}")
    for name in chosen:
        if name in TIMINGS:
            table = pd.DataFrame(TIMINGS[name](options.quick), columns=["work", "result"]).set_index("work")
        else:
            labels, jobs = zip(*_only(planned[name], options.only), strict=True)
            results = sweep(run_job, list(jobs), out / "runs.jsonl", workers, ray, options.any_code)
            runs = pd.DataFrame(
                [a | {"seed": job["seed"]} | b for a, job, b in zip(labels, jobs, results, strict=True)]
            )
            table = EXPERIMENTS[name].summarise(runs, out / f"{name}.png")
        with replacing(out / f"{name}.md") as new:
            new.write_text(table.to_markdown(disable_numparse=True) + "\n", "utf-8")
        yield name, table


def _role(name: str, plugin: Any) -> str:
    if hasattr(plugin, "act"):
        return "agent"
    if hasattr(plugin, "fit"):
        return "learner"
    if inspect.isfunction(plugin):
        # A function may also make a learner, from no argument or from the logs.
        required = [one for one in inspect.signature(plugin).parameters.values() if one.default is one.empty]
        return "estimator" if len(required) == _ESTIMATORS_ARGUMENTS else "learner"
    raise ValueError(
        f"{name} is no learner (with fit), agent (with act) or estimator (a function of policy, data, models)"
    )


def _role_taken_by(experiment: str) -> str:
    return "agent" if experiment in online.EXPERIMENTS else "estimator" if experiment == "estimates" else "learner"


def _only(jobs: Labelled, methods: Sequence[str]) -> Labelled:
    """The jobs of those `methods`, or all if none is named. The A/B winner stays, since others refer to it."""
    known = dict.fromkeys(job["method"] for _, job in jobs if "method" in job)
    if not methods or not known:
        return jobs
    for method in methods:
        one_of("only", method, *known)
    return [(labels, job) for labels, job in jobs if job["method"] in (*methods, "ABWinner")]
