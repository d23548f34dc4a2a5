"""A new policy against what runs now, by whichever estimate fits the two."""

from dataclasses import dataclass, field, replace

import numpy as np

from offline_prompts.bandit import Policy
from offline_prompts_learners.evaluation.ab_table import CONFIDENCE, FEW_PROMPTS, ABTable
from offline_prompts_learners.evaluation.comparison import Comparison
from offline_prompts_learners.evaluation.estimate import Estimate
from offline_prompts_learners.evaluation.evaluator import Evaluator
from offline_prompts_learners.evaluation.intervals import Picked
from offline_prompts_learners.evaluation.row_policy import RowPolicy, within_allowed
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.evaluation.terms import LOGGING, Terms
from offline_prompts_learners.models.reward.predictions import Predictions
from offline_prompts_learners.models.reward.selection import Selection

_MIN_ROWS = 2  # To compare on.
_SAMPLE_TABLE = 2**22  # Rows times prompts, that are enough to average a model's predictions over.


@dataclass(frozen=True, eq=False)
class Arm:
    """One side of a trial.

    A policy may not be judged on rows that it learned from. So either `rows` leaves those out, or `policy` is a
    stand-in that did not see each row and `shipped` is the real one, or it was only `picked` from a list.
    A baseline that may have learned from some rows is flattered there. `unflattered` is the same without those rows.
    """

    policy: RowPolicy | None  # None is the logging policy, whose rewards are the logged ones.
    rows: np.ndarray | None = None  # (n,) of bool
    shares: np.ndarray | None = None  # (n_prompts,), if it treats everyone alike
    shipped: RowPolicy | None = None
    picked: Picked = field(default_factory=Picked)
    imitates: np.ndarray | None = None  # (n,) of bool: the rows whose logging policy `policy` only stands for
    unflattered: "Arm | None" = None


def what_runs_now(study: Study, control: int | None, against: Policy | Arm | None) -> tuple[str, Arm]:
    """The baseline, after its kind: "against", "control", "latest" if the logging policy changed, or "logging"."""
    logs = study.data.logs
    if against is not None:
        return "against", against if isinstance(against, Arm) else Arm(RowPolicy.of(against, logs))
    if control is not None:
        return "control", _for_everyone((np.arange(logs.n_prompts) == control).astype(float), study)
    if study.is_latest.all():
        return "logging", Arm(None, shares=study.latest_shares)
    if study.latest_shares is not None:
        return "latest", _for_everyone(study.latest_shares, study)
    as_logged = Arm(None, rows=study.is_latest)
    if not study.latest_clones:  # All that is known of it is what it did.
        return "latest", as_logged
    return "latest", Arm(_imitation(study), imitates=study.is_latest, unflattered=as_logged)


def _imitation(study: Study) -> RowPolicy:
    """Of the latest logging policy, on any row. Its clones have learned nothing of prompts where those were barred."""
    data = study.data
    clones = [RowPolicy.of(clone, data.logs) for clone in study.latest_clones]

    def probs(rows: np.ndarray) -> np.ndarray:
        offered = study.limits(data.obs[rows]).cpu().numpy()
        offered |= ~offered.any(1, keepdims=True)
        return within_allowed(np.mean([clone.probs(rows) for clone in clones], axis=0), offered)

    return RowPolicy(probs)


def _for_everyone(shares: np.ndarray, study: Study) -> Arm:
    allowed = study.data.logs.allowed

    def probs(rows: np.ndarray) -> np.ndarray:
        return within_allowed(np.tile(shares, (len(rows), 1)), None if allowed is None else allowed[rows])

    always_offered = study.data.offered is None or bool(study.data.offered.cpu().numpy()[:, shares > 0].all())
    return Arm(RowPolicy(probs), shares=shares if always_offered else None)


class Trial:
    """Estimates for arms on the study of `table`. Without `predictions`, a model is selected and cross-fitted."""

    def __init__(
        self, table: ABTable, seed: int, predictions: Predictions | None = None, selection: Selection | None = None
    ) -> None:
        self.study = table.study
        self.table = table
        self._seed = seed
        self._predictions = predictions
        self._selection = selection
        self._evaluators: dict[bytes, Evaluator] = {}
        self._terms: dict[tuple[RowPolicy | None, bytes], Terms] = {}

    def estimate(self, arm: Arm, baseline: Arm | None = None) -> Estimate:
        """The value of `arm`, or its gain over `baseline`."""
        found = self._estimate(arm, baseline)
        if baseline is None or baseline.unflattered is None:
            return found
        # A flattered baseline only lowers the gain. So all rows vouch for the lower end, and the others for the upper.
        strict = self._estimate(arm, baseline.unflattered)
        value = max(found.value, strict.lower)
        return replace(found, value=value, upper=max(found.upper, strict.upper))

    def _estimate(self, arm: Arm, baseline: Arm | None) -> Estimate:
        arms = [arm] if baseline is None else [arm, baseline]
        by_table = all(one.shares is not None and one.rows is None and one.shipped is None for one in arms)
        if by_table and arm.shares is not None and len(arm.shares) <= FEW_PROMPTS:
            return self.table.estimate(arm.shares, None if baseline is None else baseline.shares, arm.picked)

        rows = self.rows_for(*arms)
        if rows.sum() < _MIN_ROWS:
            low, high = self.table.rewards
            anything = (
                (self.study.data.logs.reward.mean(), low, high) if baseline is None else (0, low - high, high - low)
            )
            value, lower, upper = map(float, anything)
            return Estimate(value, lower, upper, "none", effective_rows=0, unsupported=1, explores=self.study.explores)
        evaluator = self._evaluator(rows)
        original = None
        if baseline is not None and baseline.imitates is not None and baseline.imitates[rows].any():
            original = self._terms_of(Arm(None), rows), baseline.imitates[rows]
        comparison = Comparison([self._terms_of(one, rows) for one in arms], evaluator.models.study().data, original)
        error = comparison.error()
        error = replace(error, picked=arm.picked, above=error.above + self._learned_since(arm, rows))
        if baseline is not None:
            error = replace(error, below=error.below + self._learned_since(baseline, rows))
        return evaluator.estimate(comparison, CONFIDENCE, error)

    def lead(self, arm: Arm, other: Arm, errors: float = 0.0) -> float:
        """The estimated gain of `arm` over `other`, plus that many standard `errors`."""
        rows = self.rows_for(arm, other)
        comparison = self._evaluator(rows).compare(*(self._terms_of(one, rows) for one in (arm, other)))
        return comparison.value + (errors and errors * comparison.error().variance ** 0.5)

    def rows_for(self, *arms: Arm) -> np.ndarray:
        """(n,) of bool: where all of the arms may be judged."""
        rows = np.ones(len(self.study.data), bool)
        for arm in arms:
            rows &= True if arm.rows is None else arm.rows
        return rows

    def _learned_since(self, arm: Arm, rows: np.ndarray) -> float:
        """What the shipped policy's own model expects it to gain over the stand-ins."""
        if arm.policy is None or arm.shipped is None or arm.shipped.scores is None:
            return 0.0
        sample = np.flatnonzero(rows)[:: 1 + rows.sum() * self.study.data.n_prompts // _SAMPLE_TABLE]
        scores = arm.shipped.scores(sample)
        lead = scores.max(1) - np.take_along_axis(scores, arm.policy.probs(sample).argmax(1)[:, None], 1)[:, 0]
        return float(np.nan_to_num(lead, nan=0, posinf=0).mean()) * (1 - arm.shipped.epsilon)

    def _evaluator(self, rows: np.ndarray) -> Evaluator:
        if (key := rows.tobytes()) not in self._evaluators:
            study = self.study.take(rows)
            predictions = self._predictions
            if predictions is not None:
                predictions = Predictions(study.data, predictions.models, predictions.fold[rows])
            self._evaluators[key] = Evaluator(
                study, reward_model=predictions, selection=self._selection, seed=self._seed
            )
        return self._evaluators[key]

    def _terms_of(self, arm: Arm, rows: np.ndarray) -> Terms:
        policy = arm.policy
        if (key := (policy, rows.tobytes())) not in self._terms:
            # Pooling trusts a policy's ranking, which must then not have seen the rows.
            method = "auto" if arm.picked.rivals == 1 and arm.imitates is None else "sndr"
            self._terms[key] = self._evaluator(rows).terms(LOGGING if policy is None else policy.take(rows), method)
        return self._terms[key]
