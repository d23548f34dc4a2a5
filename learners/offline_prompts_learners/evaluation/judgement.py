"""The verdict on a policy, with what it rests on."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from offline_prompts.bandit import Policy
from offline_prompts_learners.evaluation.estimate import Estimate
from offline_prompts_learners.evaluation.holdout import Holdout
from offline_prompts_learners.evaluation.planning import NextStep, next_step
from offline_prompts_learners.evaluation.trial import Arm, Trial, what_runs_now


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """`verdict` is "better", "unclear" or "worse" than the `baseline`: "against", "control", "latest" or "logging".

    `prompts` is the A/B table. `randomised_by` is as in `Design`, and there were `units` of those.
    """

    verdict: str
    baseline: str
    gain: Estimate
    value: Estimate
    baseline_value: float
    logging_value: float
    prompts: pd.DataFrame = field(compare=False, repr=False)
    next_step: NextStep | None
    randomised_by: str
    units: int
    periods: int
    explores: bool
    propensities_estimated: bool
    test_rows: int
    guardrails: dict[str, Estimate] = field(default_factory=dict)  # Each is a gain: above 0 is for the better.


def judge(
    trial: Trial, arm: Arm, control: int | None, against: Policy | Arm | None, holdout: Holdout | None = None
) -> Judgement:
    """`arm` against what runs now. A `holdout` is part of that, and would stay."""
    study = trial.study
    logs = study.data.logs
    design = study.data.design
    kind, baseline = what_runs_now(study, control, against)
    arm = holdout.around(arm, study) if holdout else arm
    gain = trial.estimate(arm, baseline)
    value = trial.estimate(arm)
    logging_value = float(np.average(logs.reward, weights=logs.weight))
    table = trial.table.frame(study.latest_mix if baseline.shares is None else baseline.shares)
    return Judgement(
        verdict=gain.verdict,
        baseline=kind,
        gain=gain,
        value=value,
        baseline_value=logging_value if kind == "logging" else value.value - gain.value,
        logging_value=logging_value,
        prompts=table.set_axis(logs.prompt_text or range(logs.n_prompts)).rename_axis("prompt"),
        next_step=next_step(gain, study.data),
        randomised_by=design.randomised_by,
        units=design.n_units,
        periods=design.n_periods,
        explores=study.explores,
        propensities_estimated=logs.propensity is None and logs.logging_policy is None,
        test_rows=int(trial.rows_for(arm, baseline).sum()),
    )
