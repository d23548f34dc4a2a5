"""AutoLearner where assumptions fail, and whether its verdicts and value estimates can be trusted."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts_baselines.experiments.experiment import Experiment, Labelled, Options, table_of
from offline_prompts_baselines.experiments.paper import PAPERS, RELEASED, rivals

_UNIFORM = {"variant": "released"}
# Each case's problem, rows, whether AutoLearner gets the generator, and whether the paper's methods run beside it.
_CASES: dict[str, tuple[dict[str, Any], int, bool, bool]] = {
    "8,000 rows": (RELEASED, 8000, False, False),
    "500 rows, with the generator": (RELEASED, 500, True, False),
    "reward not bilinear": (_UNIFORM | {"reward": "peaked"}, 8000, False, False),
    "5% clicks, lopsided logging": (_UNIFORM | {"reward": "binary", "logging": "lopsided"}, 8000, False, False),
    "half the prompts never logged": (_UNIFORM | {"logging": "half"}, 8000, False, False),
    "embeddings are noise": (_UNIFORM | {"sentence_map": "noise"}, 8000, False, True),
    "effect bypasses the sentence": (_UNIFORM | {"sentence_map": "bypass"}, 8000, False, True),
    "10 prompts": (RELEASED | {"n_prompts": 10}, 8000, False, True),
}


def _quality(options: Options) -> Labelled:
    return [
        ({"case": case, "method": method}, options.learn(problem, seed, method, rows, generator or method in PAPERS))
        for case, (problem, rows, generator, compared) in _CASES.items()
        for method in ("AutoLearner", *PAPERS * compared, *rivals(), *options.extra)
        for seed in options.seed_range(10)
    ]


def _summarise_quality(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    auto = runs[runs["method"] == "AutoLearner"].groupby("case")
    better = auto["verdict"].agg(lambda verdicts: f"{(verdicts == 'better').sum()} of {len(verdicts)}")
    return table_of(runs, "case", "method").assign(better=better, seconds=auto["seconds"].mean().round(1))


def _no_effect(options: Options) -> Labelled:
    problem = _UNIFORM | {"sentence_map": "constant"}
    return [
        ({}, options.learn(problem, seed, "AutoLearner", generator=False) | {"contexts": 10})
        for seed in options.seed_range(100)
    ]


def _estimates(options: Options) -> Labelled:
    job = {"kind": "estimate", "problem": options.problem(**_UNIFORM), "rows": 300 if options.quick else 8000}
    if options.extra:
        job["estimators"] = options.extra
    return [({}, job | {"seed": seed}) for seed in options.seed_range(200)]


def _summarise_estimates(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    rows = {}
    truth = runs["truth"].to_numpy()
    for name in runs["estimates"].iloc[0]:
        lower, value, upper = np.array([estimates[name] for estimates in runs["estimates"]]).T
        covered = np.mean((lower <= truth) & (truth <= upper))
        error = value - truth
        rows[name] = [
            f"{np.sqrt(np.mean(error**2)):.3f}",
            f"{error.mean():+.3f}",
            f"{covered:.1%}",
            f"{np.median(upper - lower):.2f}",
        ]
    return pd.DataFrame(rows, ["RMSE", "bias", "coverage", "median width"]).T.rename_axis("method")


EXPERIMENTS = {
    "quality": Experiment(_quality, _summarise_quality),
    "no-effect": Experiment(_no_effect, lambda runs, figure: runs["verdict"].value_counts().to_frame("runs")),
    "estimates": Experiment(_estimates, _summarise_estimates),
}
