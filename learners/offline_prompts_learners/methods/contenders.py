"""The two policies that `AutoLearner` chooses between: the best prompt for everyone, and the best for each context."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from offline_prompts.logs import LoggedDataset
from offline_prompts_learners.data import to_tensor
from offline_prompts_learners.doubt import Doubt
from offline_prompts_learners.evaluation.ab_table import FEW_PROMPTS, ABTable
from offline_prompts_learners.evaluation.intervals import Picked
from offline_prompts_learners.evaluation.row_policy import RowPolicy
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.evaluation.trial import Arm
from offline_prompts_learners.limits import Limits
from offline_prompts_learners.methods.candidates import context_support, mean_scores, ranker, shortlist
from offline_prompts_learners.methods.cross_fitting import StandIns
from offline_prompts_learners.methods.exploring import Exploring
from offline_prompts_learners.models.reward import FittedModel
from offline_prompts_learners.models.reward.means import PromptMeans
from offline_prompts_learners.policies import EpsilonGreedyPolicy

_ROWS_FOR_TABLE = 20  # For each prompt. With fewer, an A/B table says too little of any one,
_HANDFUL = 16  # unless there are no more prompts than this.
_TO_PERSONALISE = 2.0  # Standard errors.


@dataclass(frozen=True, eq=False)
class Contender:
    """A `policy`, with what it takes to judge it on the rows that it came from. See `Arm`."""

    policy: EpsilonGreedyPolicy
    stand_ins: list[EpsilonGreedyPolicy] = field(default_factory=list)
    fold: np.ndarray | None = None  # (n,): each row's stand-in, or one past the last if it is not tested
    picked: Picked = field(default_factory=Picked)

    def arm(self, logs: LoggedDataset) -> Arm:
        """On the logs that it came from."""
        shipped = RowPolicy.of(self.policy, logs)
        if self.fold is None:
            limits = self.policy.limits
            alike = isinstance(self.policy.model, PromptMeans) and logs.allowed is None and self.policy.support is None
            alike = alike and (limits is None or not len(limits.prompt))
            shares = self.policy.probs(logs.obs[:1])[0].astype(float) if alike else None
            return Arm(shipped, shares=None if shares is None else shares / shares.sum(), picked=self.picked)
        standing_in = RowPolicy.by_fold([*self.stand_ins, self.policy], self.fold, logs)
        return Arm(
            standing_in, rows=self.fold < len(self.stand_ins), shipped=shipped, picked=Picked(folds=len(self.stand_ins))
        )

    def arm_among(self, logs: LoggedDataset, place: np.ndarray) -> Arm:
        """For another outcome than the one it was picked by. `place` is each row's among its own logs, or -1."""
        if self.fold is None:
            return Contender(self.policy).arm(logs)
        fold = np.append(self.fold, len(self.stand_ins))[place]
        arm = replace(self, fold=fold).arm(logs)
        # Its model's expectations are of the reward, and say nothing of this outcome.
        return Arm(arm.policy, rows=(fold < len(self.stand_ins)) | (place < 0))

    def without_exploring(self) -> "Contender":
        stand_ins = [policy.exploring(0.0) for policy in self.stand_ins]
        return Contender(self.policy.exploring(0.0), stand_ins, self.fold, self.picked)


@dataclass(frozen=True, eq=False)
class Contenders:
    """`single` is the one to ship, and `rival` the same idea without a look at the tested rows."""

    personalised: Contender
    single: Contender
    rival: Contender
    best_single: int
    by_table: bool  # Whether the A/B table judges `single`.
    users_differ: bool  # Whether the best prompt may depend on the context.

    @classmethod
    def of(
        cls,
        study: Study,
        table: ABTable,
        stand_ins: StandIns,
        candidates: Tensor,
        limits: Limits | None,
        explore: float | None,
        rng: torch.Generator,
    ) -> Self:
        """Only `candidates` compete for first choice. An `explore` of None is left to the logs."""
        data = study.data
        support = context_support(study, rng)
        fold = stand_ins.fold.cpu().numpy()
        level = float(data.reward_scaler.mean)
        rankers = [ranker(data, model, candidates) for model in stand_ins.models]
        means = [mean_scores(data, rng, model) for model in rankers]
        by_table = data.n_prompts <= min(FEW_PROMPTS, max(_HANDFUL, len(data) / _ROWS_FOR_TABLE))
        exploring = Exploring.by_doubt(table, stand_ins, by_table) if explore is None else Exploring(explore)

        def greedy(model: FittedModel, among: Tensor, doubt: Doubt | None) -> EpsilonGreedyPolicy:
            return EpsilonGreedyPolicy(model, exploring.uniform, among, support, limits, doubt)

        def for_everyone(effect: Tensor) -> EpsilonGreedyPolicy:
            return greedy(PromptMeans.of(data, effect, level), candidates, exploring.single)

        *folded, personalised = (
            greedy(model, shortlist(data, rng, model, candidates, mean), exploring.personalised)
            for model, mean in zip(rankers, means, strict=True)
        )
        *folded_singles, final_single = map(for_everyone, means)
        rival = Contender(final_single, folded_singles, fold)

        effect = means[-1]
        if by_table:
            if stand_ins.linear is not None:  # A network stops early, before it has each prompt's mean right.
                effect = mean_scores(data, rng, stand_ins.linear)
            # No model may overrule a clear result of the test itself.
            beaten = candidates[to_tensor(table.beaten(candidates.cpu().numpy()), data.device)]
            effect = effect.index_add(
                0, beaten, (effect.min() - effect.max() - data.reward_scaler.scale.float()).expand(len(beaten))
            )
        best = int(candidates[effect[candidates].argmax()])
        single = rival
        if by_table:
            single = Contender(for_everyone(effect), picked=table.picking(candidates.cpu().numpy(), best))
        evidence = stand_ins.interaction(study, rng, means)
        users_differ = bool(stand_ins.chances * ndtr(-evidence) < ndtr(-_TO_PERSONALISE))  # By Bonferroni's inequality.
        return cls(Contender(personalised, folded, fold), single, rival, best, by_table, users_differ)
