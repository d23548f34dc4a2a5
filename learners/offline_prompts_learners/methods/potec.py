"""The two-stage baseline (Appendix C.3)."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from offline_prompts.checks import one_of, whole_number
from offline_prompts_learners.methods.credit import DEFAULT_CLIP, check_clip, clipped, doubly_robust, weighted_reward
from offline_prompts_learners.methods.problem import Batch, Problem
from offline_prompts_learners.methods.regression import Regression
from offline_prompts_learners.methods.trainer import Credit
from offline_prompts_learners.models.reward import FittedModel, RewardModel
from offline_prompts_learners.models.reward.pairwise import fit_pairwise
from offline_prompts_learners.policies import NetworkPolicy, TorchPolicy, TwoStagePolicy, best_in_cluster
from offline_prompts_learners.weights import ClusterWeights
from offline_prompts_learners.weights.cluster import cluster_prompts


@dataclass(frozen=True, eq=False)
class ClusterCredit:
    """Credit for the first stage. A batch's `prompts` are all the clusters, each standing for its best prompt."""

    second_stage: FittedModel
    weights: ClusterWeights
    q: Tensor  # (n, clusters), at each cluster's best prompt
    q_logged: Tensor  # (n,)
    gradient: str
    clip: float | None

    def __call__(self, batch: Batch) -> Tensor:
        q = self.q[batch.rows[:, None], batch.prompts]
        if self.gradient == "regression":
            return q
        weight = clipped(batch.of(self.weights.over_clusters), batch.probs, self.clip)
        if self.gradient == "is":
            return weighted_reward(weight, batch.reward)
        return doubly_robust(q, weight, batch.reward, self.q_logged[batch.rows, None])


@dataclass(kw_only=True)
class POTEC(Regression):
    """credit = q(x_i, best prompt in c) + 1[c = c(a_i)] (r_i - q(x_i, a_i)) / pi0(c(a_i) | x_i)

    The policy learns to choose among k-means `clusters` of prompts, and takes the reward model's best prompt inside.
    `gradient` is "hybrid" as above, "is" without q, or "regression" with q alone. With `pairwise`, the second stage
    has a model of its own, fitted to differences within a cluster, so that it need not learn the cluster's level.
    """

    clusters: int = 10
    gradient: str = "hybrid"
    pairwise: bool = False
    clip: float | None = DEFAULT_CLIP

    @property
    def needs(self) -> Collection[str]:
        return (*super().needs, "logging")

    def check_settings(self) -> None:
        super().check_settings()
        whole_number("clusters", self.clusters)
        one_of("gradient", self.gradient, "hybrid", "is", "regression")
        check_clip(self.clip)
        if self.pairwise and not isinstance(self.reward_model, RewardModel):
            raise ValueError("pairwise fits a second model, so reward_model must be a RewardModel")

    @torch.no_grad()
    def credit(self, problem: Problem) -> ClusterCredit:
        data = problem.data
        cluster = cluster_prompts(data, self.clusters, self.seed)
        predictions = self.predictions(problem)
        second_stage = predictions.models[0]
        if self.pairwise:
            second_stage = fit_pairwise(data, problem.rng, self.reward_model, self.sentences(problem), cluster)

        q = torch.empty(len(data), int(cluster.max()) + 1, device=data.device)
        for rows in data.in_chunks():
            q[rows] = predictions(rows, best_in_cluster(second_stage(data.obs[rows], data.prompts), cluster))
        weights = ClusterWeights.of(data, problem.logging, cluster)
        return ClusterCredit(second_stage, weights, q, predictions.logged(), self.gradient, self.clip)

    def start(self, problem: Problem, credit: Credit) -> tuple[NetworkPolicy, TorchPolicy]:
        """The first stage, which sees a cluster as the centre of its prompts, and the policy of both stages."""
        if not isinstance(credit, ClusterCredit):
            raise ValueError("POTEC's credit must be a ClusterCredit")
        cluster = credit.weights.cluster
        members = torch.nn.functional.one_hot(cluster).float()
        centres = members.T @ problem.data.prompt_features / members.sum(0)[:, None]
        first_stage = self.new_policy(problem.data.obs_scaler, centres, problem.rng)
        return first_stage, TwoStagePolicy(first_stage, credit.second_stage, cluster)
