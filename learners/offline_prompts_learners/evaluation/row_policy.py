"""A policy as it acts on logged rows, which lets it differ from row to row or read other features than ours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from offline_prompts.bandit import Policy, checked_probs
from offline_prompts.fingerprint import check_prompts
from offline_prompts.logs import LoggedDataset
from offline_prompts_learners.data import to_tensor
from offline_prompts_learners.models.reward.means import PromptMeans
from offline_prompts_learners.policies import EpsilonGreedyPolicy

ByRows = Callable[[np.ndarray], np.ndarray]  # From (b,) row numbers to (b, n_prompts).


@dataclass(frozen=True, eq=False)
class RowPolicy:
    """A greedy policy also has `scores`, with minus infinity for what cannot be its first choice, and `epsilon`."""

    probs: ByRows
    scores: ByRows | None = None
    epsilon: float = 0.0
    single: bool = False  # Whether its scores are the same in every context.

    @classmethod
    def of(cls, policy: Policy | None, logs: LoggedDataset) -> Self:
        """Held to what each row allowed. None is the uniform policy."""
        check_prompts(policy, logs.prompts)

        def obs(rows: np.ndarray) -> np.ndarray:
            return np.concatenate([logs.user[rows], logs.query[rows]], axis=1)

        def allowed(rows: np.ndarray) -> np.ndarray | None:
            return None if logs.allowed is None else logs.allowed[rows]

        if not isinstance(policy, EpsilonGreedyPolicy):
            return cls(lambda rows: within_allowed(checked_probs(policy, obs(rows), logs.n_prompts), allowed(rows)))

        def probs(rows: np.ndarray) -> np.ndarray:
            if policy.limits is None:
                return policy.probs(obs(rows)) if logs.allowed is None else policy.probs(obs(rows), allowed(rows))
            # A row that could have had only retired prompts keeps its own, and so counts for no gain.
            servable = policy.limits(to_tensor(obs(rows), policy.device)).cpu().numpy()
            served = (servable if logs.allowed is None else servable & logs.allowed[rows]).any(1)
            values = np.zeros((len(rows), logs.n_prompts), np.float32)
            values[~served, logs.action[rows[~served]]] = 1
            values[served] = policy.probs(obs(rows[served]), allowed(rows[served]))
            return values

        return cls(
            probs,
            lambda rows: _scores(policy, obs(rows), allowed(rows)),
            policy.epsilon,
            isinstance(policy.model, PromptMeans),
        )

    @classmethod
    def by_fold(cls, policies: Sequence[EpsilonGreedyPolicy], fold: np.ndarray, logs: LoggedDataset) -> Self:
        """Row i is served by `policies[fold[i]]`."""
        parts = [cls.of(policy, logs) for policy in policies]

        def joined(name: str) -> ByRows:
            def table(rows: np.ndarray) -> np.ndarray:
                values = np.empty((len(rows), logs.n_prompts), np.float32)
                for index in np.unique(fold[rows]):
                    inside = fold[rows] == index
                    values[inside] = getattr(parts[index], name)(rows[inside])
                return values

            return table

        return cls(joined("probs"), joined("scores"), parts[0].epsilon, parts[0].single)

    def take(self, mask: np.ndarray) -> "RowPolicy":
        """On the rows in the (n,) `mask`, numbered afresh."""
        kept = np.flatnonzero(mask)
        scores = self.scores
        return RowPolicy(
            lambda rows: self.probs(kept[rows]),
            None if scores is None else lambda rows: scores(kept[rows]),
            self.epsilon,
            self.single,
        )


def within_allowed(probs: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """The (b, k) probabilities of the allowed prompts, scaled up, or made equal where none of them had any."""
    if allowed is None:
        return probs
    kept = probs * allowed
    kept = np.where(kept.any(1, keepdims=True), kept, allowed)
    return kept / kept.sum(1, keepdims=True)


@torch.no_grad()
def _scores(policy: EpsilonGreedyPolicy, obs: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    tensor = to_tensor(obs, policy.device)
    servable = policy.servable(tensor, None if allowed is None else to_tensor(allowed, policy.device))
    competing = policy.competing(tensor, servable).float()
    scores = torch.full((len(obs), policy.n_prompts), -torch.inf, device=policy.device)
    scores[:, policy.candidates] = competing.masked_fill(competing == torch.finfo(competing.dtype).min, -torch.inf)
    return scores.cpu().numpy()
