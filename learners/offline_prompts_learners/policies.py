"""Policies. All take raw observations, and all can be saved."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from offline_prompts.bandit import chunks
from offline_prompts.checks import as_floats, require_finite_features, whole_number, within
from offline_prompts.fingerprint import Fingerprint, check_order
from offline_prompts_learners.doubt import Doubt
from offline_prompts_learners.limits import Limits
from offline_prompts_learners.nn.layers import Dense, buffer, mlp, rows_by_group
from offline_prompts_learners.nn.scaling import Standardise
from offline_prompts_learners.saving import load_module, save_module, stored_as

POLICY_FILE = "policy.safetensors"
# Stored policies depend on these two.
_MATCH_DIM = 16  # The width at which an embedding policy's context meets a prompt.
_MIN_SUPPORT = 0.02  # A prompt is withheld where it has less than this share of the uniform probability.


class OverPrompts(nn.Module):
    """A module that gives a number for each observation and prompt: a policy, or a reward model."""

    obs_dim: int | None  # None takes any.
    n_prompts: int
    fingerprint: Fingerprint | None = None  # Of the prompts that it was learned on.
    run: str | None = None  # Of `learn`, which ties it to its featuriser.

    @property
    def device(self) -> torch.device:
        return next(self.buffers(), torch.empty(0)).device

    def on(self, device: torch.device) -> Self:
        """Itself if it is on `device`, and else a copy that is."""
        return self if self.device == device else copy.deepcopy(self).to(device)

    def scores(self, obs: Tensor, prompts: Tensor) -> Tensor:
        """(b, k), higher for better prompts. A constant may have been added to all."""
        raise ValueError(f"a {type(self).__name__} has no scores: use a reward model or a network policy")

    def every_prompt(self, obs: Tensor) -> Tensor:
        """(1, n_prompts)"""
        return torch.arange(self.n_prompts, device=obs.device)[None]

    def _tabulate(self, function: Callable[..., Tensor], obs: np.ndarray, *more: Tensor) -> np.ndarray:
        """(n, n_prompts) from `function`, after checking a caller's `obs`. It also gets its rows of any `more`."""
        obs = as_floats(obs)
        if obs.ndim != 2 or self.obs_dim not in (None, obs.shape[1]):
            raise ValueError(f"obs must have shape (n, {self.obs_dim or 'features'}), not {obs.shape}")
        require_finite_features("obs", obs)
        tensor = torch.from_numpy(obs.copy()).to(self.device)
        table = np.empty((len(obs), self.n_prompts), np.float32)
        with torch.inference_mode():
            for rows in chunks(len(obs), self.n_prompts):
                table[rows] = function(tensor[rows], *(part[rows] for part in more)).cpu().numpy()
        return table


class Predictor(OverPrompts):
    """Anyone's `model`, whose `predict(obs)` gives (n, n_prompts) rewards. The scores are those less `origin`.

    If `n_prompts` is 0, the first predictions settle both.
    """

    def __init__(self, model: Any, n_prompts: int = 0, origin: float = 0.0) -> None:
        super().__init__()
        if not callable(getattr(model, "predict", None)):
            raise ValueError(f"model must have predict(obs), unlike a {type(model).__name__}")
        self._predict = model.predict
        self.origin = origin
        self.obs_dim = None
        self.n_prompts = n_prompts

    def scores(self, obs: Tensor, prompts: Tensor) -> Tensor:
        prompts = prompts.expand(len(obs), -1)
        return torch.cat([self.table(obs[rows]).gather(1, prompts[rows]) for rows in chunks(len(obs), self.n_prompts)])

    def table(self, obs: Tensor) -> Tensor:
        """(b, n_prompts)"""
        table = np.asarray(self._predict(obs.cpu().numpy()), np.float64)
        is_table = table.ndim == 2 and len(table) == len(obs) and np.isfinite(table).all()
        if not is_table or self.n_prompts not in (0, table.shape[1]):
            raise ValueError(
                f"the model's predict must give ({len(obs)}, {self.n_prompts or 'prompts'}) finite numbers"
            )
        if not self.n_prompts:
            self.n_prompts = table.shape[1]
            self.origin = float(table.mean())
        return torch.from_numpy(table - self.origin).float().to(obs.device)


class TorchPolicy(OverPrompts):
    """`forward(obs)` gives (b, n_prompts) probabilities as a tensor."""

    def probs(self, obs: np.ndarray) -> np.ndarray:
        """(n, n_prompts) probabilities for (n, user_dim + query_dim) observations."""
        return self._tabulate(self, obs)

    def save(self, folder: str | Path) -> None:
        """Writes the policy as it is now, atomically."""
        save_module(self, Path(folder) / POLICY_FILE)


def load_policy(folder: str | Path) -> TorchPolicy:
    """The policy that was saved in `folder`, on the CPU."""
    return load_module(Path(folder) / POLICY_FILE).requires_grad_(False)


@stored_as("UniformPolicy")
class UniformPolicy(TorchPolicy):
    """Every prompt alike."""

    def __init__(self, n_prompts: int) -> None:
        super().__init__()
        whole_number("n_prompts", n_prompts)
        self.obs_dim = None
        self.n_prompts = int(n_prompts)

    def forward(self, obs: Tensor) -> Tensor:
        return torch.full((len(obs), self.n_prompts), 1 / self.n_prompts, device=obs.device)


@stored_as("FixedPolicy")
class FixedPolicy(TorchPolicy):
    """The same probabilities, `shares` (n_prompts,), for everyone."""

    def __init__(self, shares: Tensor) -> None:
        super().__init__()
        self.obs_dim = None
        self.n_prompts = len(shares)
        self.shares = buffer(shares.float())

    def forward(self, obs: Tensor) -> Tensor:
        return self.shares.expand(len(obs), -1)


class NetworkPolicy(TorchPolicy):
    """A softmax over a network's logits. It starts uniform; `body` is the part that needs a random start."""

    def __init__(self, inputs: Standardise, n_prompts: int, hidden: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.obs_dim = len(inputs.mean)
        self.n_prompts = n_prompts
        self.hidden = hidden
        self.body = nn.ModuleDict({"context": mlp(self.obs_dim, hidden).append(nn.ReLU())})

    def forward(self, obs: Tensor) -> Tensor:
        return self.logits(obs, self.every_prompt(obs)).softmax(1)

    def logits(self, obs: Tensor, prompts: Tensor) -> Tensor:
        """(b, k), for (1, k) distinct prompts in order."""
        raise NotImplementedError

    def scores(self, obs: Tensor, prompts: Tensor) -> Tensor:
        return self.logits(obs, self.every_prompt(obs)).gather(1, prompts.expand(len(obs), -1))

    def _context(self, obs: Tensor) -> Tensor:
        return self.body["context"](self.inputs(obs))


@stored_as("PerPromptPolicy")
class PerPromptPolicy(NetworkPolicy):
    """One hidden layer, and an output for each prompt."""

    def __init__(self, inputs: Standardise, n_prompts: int, hidden: int) -> None:
        super().__init__(inputs, n_prompts, hidden)
        self.head = Dense(hidden, n_prompts)

    def logits(self, obs: Tensor, prompts: Tensor) -> Tensor:
        if prompts.shape[1] == self.n_prompts:
            return self.head(self._context(obs))
        return nn.functional.linear(self._context(obs), self.head.weight[prompts[0]], self.head.bias[prompts[0]])


@stored_as("EmbeddingPolicy")
class EmbeddingPolicy(NetworkPolicy):
    """Scores a prompt by its row of `embedding`, so its weights do not grow with the number of prompts."""

    def __init__(self, inputs: Standardise, embedding: Tensor, hidden: int) -> None:
        super().__init__(inputs, len(embedding), hidden)
        self.embedding = buffer(embedding)
        self.body["prompt"] = mlp(embedding.shape[1], hidden, _MATCH_DIM)
        self.head = Dense(hidden, _MATCH_DIM)

    def logits(self, obs: Tensor, prompts: Tensor) -> Tensor:
        return self.head(self._context(obs)) @ self.body["prompt"](self.embedding[prompts[0]]).T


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
