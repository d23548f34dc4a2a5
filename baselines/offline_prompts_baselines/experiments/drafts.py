"""What `score` gains by picking one sentence for each unseen query, on a table of real rewards."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.tables import read_table
from offline_prompts.tables.columns import as_numbers, as_text, find_column
from offline_prompts_baselines.experiments.experiment import Experiment, Labelled, Options
from offline_prompts_baselines.experiments.replay import problems
from offline_prompts_baselines.experiments.sweep import Job
from offline_prompts_learners.product import learn, score

_FOLDS = 5


def run_drafts(job: Job) -> dict[str, Any]:
    """Learns without one fold of the groups, and picks in those. Rewards are `clicks` of `impressions`, or `reward`."""
    table = read_table(job["problem"]["table"])
    group = pd.factorize(as_text(table[find_column(table, job["problem"].get("split_by", "query"))]).fillna(""))[0]
    tested = np.random.default_rng(job["seed"]).permutation(group.max() + 1)[group] % _FOLDS == job["fold"]
    counts = {} if find_column(table, "reward", required=False) else {"reward": "clicks", "trials": "impressions"}
    scored = score(learn(table[~tested], seed=job["seed"], **counts).chooser, table[tested])  # type: ignore[arg-type]

    reward = as_numbers(scored[find_column(scored, counts.get("reward", "reward"))])
    if counts:
        reward /= as_numbers(scored[find_column(scored, "impressions")])
    length = as_text(scored[find_column(scored, "sentence")]).str.len()
    picks = {"score": scored["score"], "the longest": length, "the shortest": -length}
    found = {name: reward[by.groupby(group[tested]).idxmax()].tolist() for name, by in picks.items()}
    return {"picked": found, "usual": reward.groupby(group[tested]).mean().tolist()}


def _jobs(options: Options) -> Labelled:
    return [
        ({"table": name}, {"kind": "drafts", "problem": problem, "seed": seed, "fold": fold})
        for name, problem in problems(options).items()
        for seed in options.seed_range(3)
        for fold in range(1 if options.quick else _FOLDS)
    ]


def _summarise(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    """The gain over a random pick, as a share of that one's reward, with its standard error over groups."""
    cells: dict[str, dict[str, str]] = {}
    for table, part in runs.groupby("table", sort=False):
        usual = np.concatenate(list(part["usual"]))
        groups = len(usual) / part["seed"].nunique()
        for name in part["picked"].iloc[0]:
            gain = (np.concatenate([picked[name] for picked in part["picked"]]) - usual) / abs(usual.mean())
            cells.setdefault(str(table), {})[name] = f"{gain.mean():.1%} ± {gain.std() / groups**0.5:.1%}"
    return pd.DataFrame(cells).rename_axis("picked by")


EXPERIMENTS = {"drafts": Experiment(_jobs, _summarise)}
