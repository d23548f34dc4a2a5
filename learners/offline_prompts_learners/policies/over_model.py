"""Policies that act on a model's scores: softly, greedily, or within a cluster."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_prompts.checks import as_floats, within
from offline_prompts.fingerprint import check_order
from offline_prompts_learners.doubt import Doubt
from offline_prompts_learners.limits import Limits
from offline_prompts_learners.nn.layers import buffer, rows_by_group
from offline_prompts_learners.policies.base import OverPrompts, Predictor, TorchPolicy
from offline_prompts_learners.policies.networks import NetworkPolicy
from offline_prompts_learners.saving import stored_as

# A prompt is withheld where it has less than this share of the uniform probability. Stored policies depend on it.
_MIN_SUPPORT = 0.02


class _OverModel(TorchPolicy):
    """A policy that acts on the scores of a fitted reward model, a network policy, or anything with `predict(obs)`."""

    candidates: Any

    def __init__(self, model: Any) -> None:
        super().__init__()
        model = model if isinstance(model, OverPrompts) else Predictor(model)
        self.model = model
        self.obs_dim = model.obs_dim
        self.n_prompts = model.n_prompts
        self.fingerprint = model.fingerprint

    def probs(self, obs: np.ndarray) -> np.ndarray:
        self._learn_size(obs)
        return super().probs(obs)

    def _learn_size(self, obs: np.ndarray) -> None:
        """Someone else's model shows how many prompts there are only by predicting."""
        if not self.n_prompts and isinstance(self.model, Predictor):
            self.model.table(torch.tensor(as_floats(obs)[:1]))
            self.n_prompts = self.model.n_prompts
            self.candidates = self._checked(
                torch.arange(self.n_prompts) if self.candidates is None else self.candidates
            )

    def _checked(self, candidates: Tensor) -> Tensor:
        """Indices of prompts, as a buffer on the model's device."""
        indices = torch.as_tensor(candidates)
        whole = indices.ndim == 1 and len(indices) and not indices.is_floating_point() and indices.dtype != torch.bool
        if not whole or indices.min() < 0 or 0 < self.n_prompts <= indices.max():
            raise ValueError(f"candidates must be one or more indices from 0 to {self.n_prompts - 1}")
        return buffer(indices.to(self.model.device, torch.long))


@stored_as("SoftmaxPolicy")
class SoftmaxPolicy(_OverModel):
    """Probabilities proportional to exp(beta * score), as in the paper's logging policy (section 6.1).

    If `candidates` (indices) are given, other prompts get none.
    """

    def __init__(self, model: Any, beta: float = 1.0, candidates: Tensor | None = None) -> None:
        super().__init__(model)
        within("beta", beta)
        self.beta = beta
        self.register_buffer("candidates", None if candidates is None else self._checked(candidates))

    def forward(self, obs: Tensor) -> Tensor:
        if self.candidates is None:
            return (self.beta * self.model.scores(obs, self.every_prompt(obs))).softmax(1)
        shares = (self.beta * self.model.scores(obs, self.candidates[None])).softmax(1)
        return shares.new_zeros(len(obs), self.n_prompts).index_add_(1, self.candidates, shares)


@stored_as("EpsilonGreedyPolicy")
class EpsilonGreedyPolicy(_OverModel):
    """The best-scoring prompt, or with probability `epsilon` a uniform one.

    Only `candidates` (indices) compete for best, and in each context only those that `support` does not withhold.
    What `limits` rules out is never served, not even to explore. With `doubt`, the best gives some of its share away.
    """

    def __init__(
        self,
        model: Any,
        epsilon: float = 0.0,
        candidates: Tensor | None = None,
        support: TorchPolicy | None = None,
        limits: Limits | None = None,
        doubt: Doubt | None = None,
    ) -> None:
        super().__init__(model)
        self.limits = limits
        self.doubt = doubt
        self.epsilon = epsilon
        check_order(support, self.model.fingerprint)
        self.support = None if support is None else support.on(self.model.device)
        if candidates is None and self.n_prompts:
            candidates = torch.arange(self.n_prompts)
        self.register_buffer("candidates", None if candidates is None else self._checked(candidates))

    @property
    def epsilon(self) -> float:
        return self._epsilon

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        within("epsilon", value, 0, 1)
        self._epsilon = float(value)

    def exploring(self, epsilon: float) -> "EpsilonGreedyPolicy":
        """The same policy with another `epsilon`, and no other exploration."""
        policy = EpsilonGreedyPolicy(self.model, epsilon, self.candidates, self.support, self.limits)
        policy.run = self.run
        return policy

    def probs(self, obs: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
        """(n, n_prompts) probabilities, with none outside `allowed`, which is (n, n_prompts) of bool."""
        if allowed is None:
            return super().probs(obs)
        self._learn_size(obs)
        if np.shape(allowed) != (len(obs), self.n_prompts):
            raise ValueError(f"allowed must have shape {(len(obs), self.n_prompts)}, not {np.shape(allowed)}")
        return self._tabulate(self, obs, torch.tensor(np.asarray(allowed, bool), device=self.device))

    def forward(self, obs: Tensor, allowed: Tensor | None = None) -> Tensor:
        servable = self.servable(obs, allowed)
        scores = self.competing(obs, servable)
        best = self.candidates[scores.max(1, keepdim=True).indices]
        exploit: Tensor | float = 1 - self.epsilon
        if servable is None:
            floor = self.epsilon / self.n_prompts
            probs = torch.full((len(obs), self.n_prompts), floor, device=obs.device)
            probs.scatter_(1, best, 1 - self.epsilon + floor)
        else:
            count = servable.sum(1, keepdim=True)
            if not count.all():
                raise ValueError("no prompt may be served for a request: each is retired, withheld or not allowed")
            # Where no candidate may be served, there is nothing to choose by.
            exploit = exploit * servable.gather(1, best).float()
            probs = (servable * (1 - exploit) / count).scatter_add_(1, best, exploit)
        if self.doubt is None:
            return probs
        given_away = self.doubt(scores.float(), self.candidates, servable) * exploit
        return (probs + given_away).scatter_add_(1, best, -given_away.sum(1, keepdim=True))

    def servable(self, obs: Tensor, allowed: Tensor | None = None) -> Tensor | None:
        """(b, n_prompts) of bool, or None if every prompt may be served."""
        if self.limits is None:
            return allowed
        return self.limits(obs) if allowed is None else self.limits(obs) & allowed

    def competing(self, obs: Tensor, servable: Tensor | None) -> Tensor:
        """(b, candidates): the scores, as low as can be for those that may not be the first choice."""
        scores = self.model.scores(obs, self.candidates[None])
        if self.support is not None:
            withheld = self.support(obs)[:, self.candidates] < _MIN_SUPPORT / self.n_prompts
            scores = scores.masked_fill(withheld, torch.finfo(scores.dtype).min)  # Which still beats what is barred.
        return scores if servable is None else scores.masked_fill(~servable[:, self.candidates], -torch.inf)


@stored_as("TwoStagePolicy")
class TwoStagePolicy(_OverModel):
    """POTEC's policy (Appendix C.3): `first` chooses a cluster, and `model` the best prompt in it.

    `cluster` (n_prompts,) has each prompt's.
    """

    def __init__(self, first: NetworkPolicy, model: OverPrompts, cluster: Tensor) -> None:
        super().__init__(model)
        self.first = first
        self.cluster = buffer(cluster)

    def forward(self, obs: Tensor) -> Tensor:
        scores = self.model.scores(obs, self.every_prompt(obs))
        return torch.zeros_like(scores).scatter_(1, best_in_cluster(scores, self.cluster), self.first(obs))


def best_in_cluster(scores: Tensor, cluster: Tensor) -> Tensor:
    """(b, clusters): the prompt with the highest of `scores` (b, n_prompts) in each cluster."""
    members = rows_by_group(cluster, int(cluster.max()) + 1)
    return torch.stack([prompts[scores.index_select(1, prompts).max(1).indices] for prompts in members], 1)
