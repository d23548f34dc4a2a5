"""The paper's offline baselines, which know prompts and not sentences."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from offline_prompts.bandit import chunks
from offline_prompts.checks import one_of
from offline_prompts_learners import credit
from offline_prompts_learners.descent import draw_rows, fit_network, hold_out
from offline_prompts_learners.policies import TorchPolicy, TwoStagePolicy, best_in_cluster
from offline_prompts_learners.problem import Batch, Problem, Table
from offline_prompts_learners.reward_models import CrossFitted, RewardModel
from offline_prompts_learners.reward_networks import Bilinear, FittedModel
from offline_prompts_learners.trainer import Credit, CreditLearner


def standard_table(problem: Problem, model: Table) -> Table:
    return problem.cached(lambda rows, prompts: problem.rewards(model(rows, prompts)))


@dataclass(kw_only=True)
class Regression(CreditLearner):
    """credit = q(x_i, a)"""

    reward_model: RewardModel = field(default_factory=RewardModel)

    def credit(self, problem: Problem) -> Credit:
        q = standard_table(problem, CrossFitted(problem, [self.reward_model.solve(problem, problem.rows)[0]]))
        return lambda batch: batch.of(q)


@dataclass(kw_only=True)
class IS(CreditLearner):
    """credit = 1[a = a_i] r_i / pi0(a_i | x_i), with the policy's weight clipped at `clip`."""

    clip: float | None = 200.0

    def credit(self, problem: Problem) -> Credit:
        return lambda batch: credit.weighted_reward(_weight(batch, self.clip), batch.reward)


@dataclass(kw_only=True)
class DR(CreditLearner):
    """credit = q(x_i, a) + 1[a = a_i] (r_i - q(x_i, a_i)) / pi0(a_i | x_i)"""

    reward_model: RewardModel = field(default_factory=RewardModel)
    clip: float | None = 200.0

    def credit(self, problem: Problem) -> Credit:
        model = CrossFitted(problem, [self.reward_model.solve(problem, problem.rows)[0]])
        q, logged = standard_table(problem, model), problem.rewards(model.logged())[:, None]
        return lambda batch: credit.doubly_robust(
            batch.of(q), _weight(batch, self.clip), batch.reward, logged[batch.rows]
        )


def _weight(batch: Batch, clip: float | None) -> Tensor:
    return credit.clipped(credit.importance_weight(batch.chosen, batch.propensity), batch.probs, clip)


def cluster_prompts(problem: Problem, clusters: int) -> Tensor:
    """Each prompt's k-means cluster. With too few distinct embeddings, prompts are dealt out in turn."""
    from sklearn.cluster import KMeans

    embedding = problem.logs.prompt_embedding
    if not embedding.shape[1] or len(np.unique(embedding, axis=0)) < clusters or problem.n_prompts <= clusters:
        return problem.prompts[0] % clusters
    labels = KMeans(clusters, random_state=int(problem.rng.integers(2**31))).fit_predict(embedding)
    return torch.tensor(labels, device=problem.device).long()


@dataclass(kw_only=True)
class POTEC(CreditLearner):
    """A policy over k-means `clusters` of prompts, with the reward model's best prompt taken inside the cluster.

    `gradient` is "hybrid" (doubly robust), "is" or "regression". With `pairwise`, the second stage's model is fitted
    to differences between rows of one cluster with near contexts, so that it need not learn the cluster's level.
    """

    clusters: int = 10
    gradient: str = "hybrid"
    pairwise: bool = False
    reward_model: RewardModel = field(default_factory=RewardModel)
    clip: float | None = 200.0

    @torch.no_grad()
    def solve(self, problem: Problem) -> TorchPolicy:
        one_of("gradient", self.gradient, "hybrid", "is", "regression")
        cluster = cluster_prompts(problem, self.clusters)
        model = self.reward_model.solve(problem, problem.rows)[0]
        inner = self._pairwise(problem, cluster) if self.pairwise else model
        members = nn.functional.one_hot(cluster).float()
        q, weight = (problem.obs.new_zeros(len(problem.rows), members.shape[1]) for _ in range(2))
        for rows in problem.in_chunks():
            best = best_in_cluster(inner(problem.obs[rows], problem.prompts), cluster)
            q[rows] = problem.rewards(model(problem.obs[rows], best))
            logging = problem.logging(rows, problem.prompts) @ members
            weight[rows] = credit.cluster_weight(members[problem.action[rows]], logging)
        logged = problem.rewards(CrossFitted(problem, [model]).logged())[:, None]

        def draw() -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
            rows = draw_rows(problem.rows, self.batch_size, problem.torch_rng)

            def credited(probs: Tensor) -> Tensor:
                clipped, reward = credit.clipped(weight[rows], probs, self.clip), problem.reward[rows, None]
                if self.gradient == "is":
                    return credit.weighted_reward(clipped, reward)
                return credit.doubly_robust(q[rows], clipped, reward, logged[rows], float(self.gradient == "hybrid"))

            return problem.obs[rows], problem.prompts[:, : members.shape[1]], credited

        centres = members.T @ problem.prompt_features / members.sum(0)[:, None]
        first = self.new_policy(problem.inputs, centres, problem.torch_rng)
        policy = TwoStagePolicy(first, inner, cluster)
        self.ascend(first, draw, self.steps_for(problem), policy)
        return policy

    def _pairwise(self, problem: Problem, cluster: Tensor) -> FittedModel:
        model = self.reward_model.untrained(problem)
        if isinstance(model, Bilinear):
            raise ValueError("pairwise needs a reward_model of the family mlp or towers")

        def partners(rows: Tensor) -> None:
            for index in range(int(cluster.max()) + 1):
                for block in rows[cluster[problem.action[rows]] == index].split(2048):
                    for part in chunks(len(block), len(block)):
                        distance = torch.cdist(
                            problem.inputs(problem.obs[block[part]]), problem.inputs(problem.obs[block])
                        )
                        distance[block[part, None] == block] = torch.inf
                        partner[block[part]] = block[distance.argmin(1)]

        partner = problem.rows.clone()
        train, held_out = hold_out(problem.rows, problem.torch_rng)
        partners(train)
        partners(held_out)

        def loss(rows: Tensor) -> Tensor:
            both = torch.cat([rows, partner[rows]])
            error = model.score(problem.obs[both], problem.action[both, None])[:, 0] - problem.reward[both]
            return (error[: len(rows)] - error[len(rows) :]).square().mean()

        fit_network(model.trained_part(), loss, train, held_out, problem.torch_rng)
        return model.requires_grad_(False)
