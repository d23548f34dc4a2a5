"""How often `monitor` calls a difference when it is read every day, with and without one."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.tables import read_table
from offline_prompts_baselines.experiments.experiment import Experiment, Labelled, Options
from offline_prompts_baselines.experiments.sweep import Job
from offline_prompts_baselines.experiments.weeks.ours import SimulatedServer, prompt_names
from offline_prompts_baselines.experiments.weeks.traffic import DAYS_A_WEEK, Product
from offline_prompts_learners import product
from offline_prompts_learners.product.server.deciding import Plan

_REQUESTS = 2100  # A week.
_THUMBS = Product(_REQUESTS, common=0, rated=0.3, drifts=False)
_CLICKS = Product(_REQUESTS, common=0, rate=0.01, rated=None, drifts=False)
_CASES: dict[str, dict[str, Any]] = {
    "no effect: thumbs": {"product": _THUMBS},
    "no effect: rare clicks": {"product": _CLICKS},
    "no effect: heavy-tailed spend, a guardrail": {"product": _THUMBS, "spend": True, "slower": 1.0},
    "a quarter fewer thumbs up": {"product": _THUMBS, "lost": 0.25},
    "a guardrail 30% worse": {"product": _THUMBS, "slower": 1.3},
    "a guardrail three times worse": {"product": _THUMBS, "slower": 3.0},
}


def run_alarms(job: Job) -> dict[str, Any]:
    """The first day with an alarm, and the first with any verdict but "unclear"."""
    rng = np.random.default_rng(job["seed"])
    case = _CASES[job["problem"]["case"]]
    weeks = case["product"].weeks(-(-job["days"] // DAYS_A_WEEK), rng)
    with tempfile.TemporaryDirectory() as name:
        prompts = prompt_names(weeks[0].mean.shape[1])
        server = SimulatedServer(Path(name) / "logs", Plan(prompts, control=prompts[0], holdout=0.1), job["seed"])
        for week in weeks:
            server.serve(week, None)
        server.log_until(np.inf)
        table = read_table(server.folder)
    day, arrival, user = (
        np.concatenate([getattr(week, name) for week in weeks]) for name in ("day", "arrival", "user")
    )
    live = ~table["holdout"].to_numpy(bool)
    table["reward"] *= ~(live & (rng.random(len(table)) < case.get("lost", 0)))

    def skewed(spread: float) -> np.ndarray:
        return rng.lognormal(0, spread, user.max() + 1)[user] * rng.lognormal(0, spread, len(user))

    table["reward"] *= skewed(1.0) if "spend" in case else 1
    table["latency"] = skewed(0.5) * np.where(live, case.get("slower", 1), 1)
    alarms = []
    calls = []
    for today in range(1, job["days"] + 1):
        so_far = table.assign(reward=table["reward"].where(arrival < today))[day < today]
        status = product.monitor(so_far, guardrail="latency" if "slower" in case else None)
        alarms += [today] * status.alarm
        calls += [today] * any(one.verdict != "unclear" for one in (status.reward, *status.guardrails))
    return {"alarm": min(alarms, default=None), "call": min(calls, default=None)}


def _jobs(options: Options) -> Labelled:
    days = 7 if options.quick else 60
    return [
        ({"case": case}, {"kind": "alarms", "problem": {"case": case}, "days": days, "seed": seed})
        for case in _CASES
        for seed in options.seed_range(200 if case.startswith("no effect") else 40)
    ]


def _summarise(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    rows = {}
    for case, cell in runs.groupby("case", sort=False):
        median = cell["alarm"].astype(float).fillna(np.inf).median()
        rows[case] = {
            "runs": str(len(cell)),
            "alarm": f"{cell['alarm'].notna().mean():.1%}",
            "better or worse": f"{cell['call'].notna().mean():.1%}",
            "median day of the alarm": f"{median:g}" if np.isfinite(median) else "",
        }
    return pd.DataFrame(rows).T.rename_axis("case")


EXPERIMENTS = {"alarms": Experiment(_jobs, _summarise)}
