"""The default learner: it needs no tuning, and says whether its policy is worth shipping."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from offline_prompts.bandit import Generator, Policy
from offline_prompts.checks import fraction, within
from offline_prompts.fingerprint import check_prompts
from offline_prompts.logs import LoggedDataset, Unrated
from offline_prompts.units import assignments, returning
from offline_prompts_learners.data import Data, to_tensor
from offline_prompts_learners.evaluation.ab_table import ABTable
from offline_prompts_learners.evaluation.holdout import Holdout
from offline_prompts_learners.evaluation.judgement import judge
from offline_prompts_learners.evaluation.study import OwnLogs, Study
from offline_prompts_learners.evaluation.trial import Arm, Trial
from offline_prompts_learners.methods.candidates import logged_or_alike
from offline_prompts_learners.methods.contenders import Contender, Contenders
from offline_prompts_learners.methods.cross_fitting import StandIns
from offline_prompts_learners.methods.report import Report
from offline_prompts_learners.models.llm import BudgetedLLM
from offline_prompts_learners.models.reward.predictions import Predictions
from offline_prompts_learners.models.reward.selection import Selection, select_models
from offline_prompts_learners.models.sentences import SentenceFit
from offline_prompts_learners.nn.sampling import seeded
from offline_prompts_learners.params import Params
from offline_prompts_learners.policies import EpsilonGreedyPolicy

MIN_ROWS = 20  # Fewer leave no rows to fit, select and test on.
_BENEFIT_OF_DOUBT = 1.0  # Standard errors.


@dataclass(frozen=True, eq=False)
class Fit:
    """What `AutoLearner` found in one set of logs. `chosen` is one of the `contenders`."""

    trial: Trial
    selection: Selection
    stand_ins: StandIns
    contenders: Contenders
    chosen: Contender
    arm: Arm  # Of `chosen`, in `trial`.


@dataclass(kw_only=True)
class AutoLearner(Params):
    """Gives everyone the best prompt, or if the logs show that contexts differ, gives each its own.

    The policy learns from all rows. `report_` judges it by stand-ins, each of which leaves out `test_fraction` of them.
    The baseline is the policy `against`, or else the prompt `control`, or else the latest rows' logging policy.
    `explore` is the probability of a uniform prompt instead of the best, and None explores where the doubt is.
    `retired` prompts teach, and are never served. Prompts are given by index or by text.
    """

    seed: int = 0
    test_fraction: float = 0.2
    explore: float | None = 0.0
    control: int | str | None = None
    against: Policy | Arm | None = None
    retired: Sequence[int | str] = ()
    generator_calls: int | None = None
    device: str = "cpu"
    progress: bool = False
    report_: Report = field(init=False, repr=False)

    def fit(
        self, logs: LoggedDataset, generator: Generator | None = None, unrated: Unrated | None = None
    ) -> EpsilonGreedyPolicy:
        """Learns a policy from `logs`, and leaves its test in `report_`. `generator` is the frozen LLM.

        The sentences of `unrated` rows sharpen what each prompt is known to write.
        """
        return self.fit_in_full(logs, generator, unrated).chosen.policy

    @torch.no_grad()
    def fit_in_full(
        self,
        logs: LoggedDataset,
        generator: Generator | None = None,
        unrated: Unrated | None = None,
        own_logs: OwnLogs | None = None,
        holdout: Holdout | None = None,
    ) -> Fit:
        """As `fit`, but gives all that was fitted, with which the policy can be judged on other outcomes."""
        fit = self._learn(logs, generator, unrated, own_logs)
        best_single = fit.contenders.rival if fit.chosen is fit.contenders.personalised else fit.chosen
        self.report_ = self._report(fit, fit.trial, fit.arm, best_single.without_exploring().arm(logs), holdout)
        return fit

    @torch.no_grad()
    def fit_and_test(
        self, train: LoggedDataset, test: LoggedDataset, generator: Generator | None = None
    ) -> EpsilonGreedyPolicy:
        """As `fit`, on a split of your own, such as by time. The report is from `test` alone."""
        check_prompts(test, train.prompts)
        fit = self._learn(train, generator)
        fresh = ~returning(assignments(train), test)
        if not fresh.any():
            raise ValueError("every test row is of a user who has the same prompt in the training rows: split by user")
        test = test[fresh]
        study = Study.of(Data.of(test, self.device), self.seed)
        trial = Trial(ABTable(study), self.seed, Predictions.of(study.data, fit.stand_ins.models[-1]), fit.selection)
        best_single = fit.contenders.single.policy.exploring(0.0)
        arm, rival = (Contender(policy).arm(test) for policy in (fit.chosen.policy, best_single))
        self.report_ = self._report(fit, trial, arm, rival)
        return fit.chosen.policy

    def _learn(
        self,
        logs: LoggedDataset,
        generator: Generator | None,
        unrated: Unrated | None = None,
        own_logs: OwnLogs | None = None,
    ) -> Fit:
        fraction("test_fraction", self.test_fraction)
        if self.explore is not None:
            within("explore", self.explore, 0, 1)
        rng = seeded(self.seed)
        data = Data.of(logs, self.device)
        if len(logs) < MIN_ROWS:
            raise ValueError(f"the logs have {len(logs)} rows with a reward, and learning needs at least {MIN_ROWS}")
        self._control(logs)
        retired = self._retired(data)
        study = Study.of(data, self.seed, own_logs)
        data = study.data
        table = ABTable(study)

        llm = BudgetedLLM.of(generator, self.generator_calls, self.seed)
        writing = None if logs.sentence_embedding is None else SentenceFit(data, rng, llm, unrated)
        sentences = writing.model if writing else None
        selection = select_models(data, rng, sentences, progress=self.progress)
        folds = int(np.clip(round(1 / self.test_fraction), 2, len(data)))
        stand_ins = StandIns.fit(data, rng, folds, selection, writing)

        # Sentences vouch for an unlogged prompt only if the LLM wrote them, and nothing else explains reward.
        trusted = sentences if llm is not None and selection.sentences_suffice else None
        competing = logged_or_alike(data, trusted) & ~retired
        current = competing & ~to_tensor(table.bygone, data.device)
        candidates = torch.where(current if current.any() else competing)[0]
        limits = study.limits.retiring(retired) if retired.any() or len(study.limits.prompt) else None
        contenders = Contenders.of(study, table, stand_ins, candidates, limits, self.explore, rng)

        trial = Trial(table, self.seed, stand_ins.predictions(data), selection)
        chosen = contenders.personalised
        arm = contenders.personalised.arm(logs)
        # Contexts may differ in how much they like each prompt, and still all like the same one best.
        if not contenders.users_differ or (
            contenders.by_table and self._lead(trial, contenders, arm, bool(own_logs)) <= 0
        ):
            chosen = contenders.single
            arm = contenders.single.arm(logs)
        return Fit(trial, selection, stand_ins, contenders, chosen, arm)

    def _lead(self, trial: Trial, contenders: Contenders, arm: Arm, own_logs: bool) -> float:
        """Of personalising, whose `arm` it is. What each side spends on its own doubts does not count."""
        logs = trial.study.data.logs
        if self.explore is not None:
            return trial.lead(arm, contenders.rival.arm(logs))
        greedy, rival = (one.without_exploring().arm(logs) for one in (contenders.personalised, contenders.rival))
        # A running policy's logs hold few of any other's choices. Only serving those can show their lead.
        return trial.lead(greedy, rival, errors=_BENEFIT_OF_DOUBT * (own_logs or trial.study.policy_has_run))

    def _report(self, fit: Fit, trial: Trial, arm: Arm, best_single: Arm, holdout: Holdout | None = None) -> Report:
        return Report(
            **vars(judge(trial, arm, self._control(trial.study.data.logs), self.against, holdout)),
            personalised=fit.chosen is fit.contenders.personalised,
            best_single=fit.contenders.best_single,
            gain_over_best_single=trial.estimate(arm, best_single),
            choice=str(fit.selection),
            sentences_matter=fit.selection.sentences_matter,
            evidence=fit.selection.evidence,
            train_rows=len(fit.trial.study.data),
        )

    def _control(self, logs: LoggedDataset) -> int | None:
        if self.control is not None and self.against is not None:
            raise ValueError("give one baseline: `control=` or `against=`")
        if not (self.against is None or isinstance(self.against, Arm) or hasattr(self.against, "probs")):
            raise ValueError(f"`against=` takes a policy with probs(obs), not a {type(self.against).__name__}")
        control = None if self.control is None else logs.index_of(self.control, "control")
        if control is not None and control not in logs.action:
            raise ValueError(f"the control prompt {self.control!r} has no rows in these logs")
        return control

    def _retired(self, data: Data) -> torch.Tensor:
        """(n_prompts,) of bool"""
        retired = torch.zeros(data.n_prompts, dtype=torch.bool, device=data.device)
        for prompt in [self.retired] if isinstance(self.retired, str | numbers.Integral) else self.retired:
            retired[data.logs.index_of(prompt, "retired")] = True
        if retired[data.action].all():
            raise ValueError("every logged prompt is retired")
        return retired
