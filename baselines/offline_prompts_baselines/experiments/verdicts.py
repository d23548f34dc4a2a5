"""Whether reports can be trusted on logs as teams make them: coverage, false verdicts, width, and what gets served."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import offline_prompts as op
from offline_prompts_baselines.experiments import scenarios
from offline_prompts_baselines.experiments.experiment import Experiment, Labelled, Options
from offline_prompts_baselines.experiments.problems import env_of, key_of, logs_of
from offline_prompts_baselines.experiments.real_tables import from_table
from offline_prompts_baselines.experiments.sweep import Job
from offline_prompts_learners import AutoLearner, Report
from offline_prompts_learners.product import learn

SCENARIOS = {
    "plain test": scenarios.plain_test,
    "no effect": scenarios.no_effect,
    "segments": scenarios.segments,
    "sticky, no effect": scenarios.sticky,
    "sticky, no ids": scenarios.sticky_without_ids,
    "ramp": scenarios.ramp,
    "gradual ramp, no propensities": scenarios.gradual_ramp,
    "ramp, no time": scenarios.ramp_without_time,
    "retired": scenarios.retired,
    "withheld": scenarios.withheld,
    "adaptive bandit": scenarios.adaptive,
    "barely exploring": scenarios.barely_exploring,
    "second round": scenarios.second_round,
    "sparse ratings": scenarios.sparse_ratings,
    "heavy-tailed revenue": scenarios.revenue,
    "wrong model": scenarios.wrong_model,
    "unrelated prompts": scenarios.many_prompts,
}
_QUICK = ("plain test", "ramp", "retired")
_SMOOTH = {"variant": "released", "reward": "peaked"}
_NO_GAIN = 1e-6  # A true gain under this is rounding.


def run_verdict(job: Job) -> dict[str, Any]:
    """Learns as a team would, with the default settings. Only the scoring sees the truth."""
    if "rows" in job:
        return _run_synthetic(job)
    rng = np.random.default_rng(job["seed"])
    problem = job["problem"]
    made = from_table(problem["table"], rng) if "table" in problem else SCENARIOS[problem["scenario"]](rng)
    learned = learn(made.logs, seed=job["seed"], **made.settings)
    probs = pd.DataFrame(learned.chooser.probs(made.requests), columns=learned.chooser.prompts)
    probs = probs.reindex(columns=made.truth.columns, fill_value=0).to_numpy()
    truth = made.truth.to_numpy()
    mean = truth.mean(0)
    has_worst = np.count_nonzero(mean < mean.min() + _NO_GAIN) == 1
    return _reported(learned.report) | {
        "truth": float(((probs - made.running) * truth).sum(1).mean()),
        "worst": float(np.mean(probs.argmax(1) == mean.argmin())) if has_worst else None,
        "barred": None if made.barred is None else float(probs[made.barred].max()),
    }


def _run_synthetic(job: Job) -> dict[str, Any]:
    learner = AutoLearner(seed=job["seed"])
    policy = learner.fit(logs_of(*key_of(job), job["rows"]).replace(expected_reward=None))
    truth = op.evaluate(env_of(*key_of(job)), policy, 2000, job["seed"])
    assert truth.uniform is not None
    return _reported(learner.report_) | {"truth": truth.value - truth.uniform, "worst": None, "barred": None}


def _reported(report: Report) -> dict[str, Any]:
    gain = report.gain
    found = {"lower": gain.lower, "gain": gain.value, "upper": gain.upper, "prompts": len(report.prompts)}
    return found | {"verdict": report.verdict, "personalised": report.personalised}


def _jobs(options: Options) -> Labelled:
    cells: dict[str, Job] = {name: {"problem": {"scenario": name}} for name in (_QUICK if options.quick else SCENARIOS)}
    if not options.quick:
        cells["smooth, not bilinear"] = {"problem": _SMOOTH, "rows": 4000}
    cells |= {name: {"problem": problem} for name, problem in options.table_problems().items()}
    return [
        ({"logs": name}, {"kind": "verdict", **job, "seed": seed})
        for name, job in cells.items()
        for seed in options.seed_range(100)
    ]


def summarise(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    """A "better" is false if the true gain is not above 0."""

    def share(values: pd.Series) -> str:
        return "" if values.isna().all() else f"{values.astype(float).mean():.1%}".replace(".0%", "%")

    rows = {}
    for name, cell in runs.groupby("logs", sort=False):
        better = cell["verdict"] == "better"
        rows[name] = {
            "prompts": str(cell["prompts"].max()),
            "true gain": f"{cell['truth'].mean().round(6) + 0:.3g}",
            "coverage": share(cell["truth"].between(cell["lower"] - _NO_GAIN, cell["upper"] + _NO_GAIN)),
            "median width": f"{(cell['upper'] - cell['lower']).median():.3g}",
            "better": share(better),
            "falsely better": share(better & (cell["truth"] < _NO_GAIN)),
            "personalised": share(cell["personalised"]),
            "worst first": share(cell["worst"]),
            "withheld served": share(cell["barred"]),
        }
    return pd.DataFrame(rows).T.rename_axis("logs")


EXPERIMENTS = {"verdicts": Experiment(_jobs, summarise)}
