"""Policies. All take raw observations, and all can be saved."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_prompts.bandit import chunks
from offline_prompts.checks import require
from offline_prompts_learners.modules import Dense, Standardise, Stored, buffer, load_module, mlp, save_module

POLICY_FILE = "policy.safetensors"
MANY_PROMPTS = 4096  # Above this, sums over prompts run on samples.


class OverPrompts(Stored):
    """A module that gives a number for each observation and prompt."""

    obs_dim: int | None
    n_prompts: int

    @property
    def device(self) -> torch.device:
        return next(self.buffers(), torch.empty(0)).device

    def every_prompt(self, obs: Tensor) -> Tensor:
        return torch.arange(self.n_prompts, device=obs.device)[None]

    def _tabulate(self, function: Any, obs: np.ndarray) -> np.ndarray:
        obs = np.array(obs, np.float32)
        if obs.ndim != 2 or self.obs_dim not in (None, obs.shape[1]):
            raise ValueError(f"obs must have shape (n, {self.obs_dim or 'features'}), not {obs.shape}")
        require("obs", obs, np.isfinite(obs), "a finite number")
        table, tensor = np.empty((len(obs), self.n_prompts), np.float32), torch.from_numpy(obs).to(self.device)
        with torch.inference_mode():
            for rows in chunks(len(obs), self.n_prompts):
                table[rows] = function(tensor[rows]).cpu().numpy()
        return table


class TorchPolicy(OverPrompts):
    """`forward(obs)` gives (b, n_prompts) probabilities as a tensor."""

    def probs(self, obs: np.ndarray) -> np.ndarray:
        """(n, n_prompts) probabilities for (n, user_dim + query_dim) observations."""
        return self._tabulate(self, obs)

    def save(self, folder: str | Path) -> None:
        save_module(self, Path(folder) / POLICY_FILE)


def load_policy(folder: str | Path) -> TorchPolicy:
    return load_module(Path(folder) / POLICY_FILE).requires_grad_(False)


class UniformPolicy(TorchPolicy):
    def __init__(self, n_prompts: int) -> None:
        super().__init__()
        self.obs_dim, self.n_prompts = None, int(n_prompts)

    def forward(self, obs: Tensor) -> Tensor:
        return obs.new_full((len(obs), self.n_prompts), 1 / self.n_prompts)


class FixedPolicy(TorchPolicy):
    """The same probabilities for everyone."""

    def __init__(self, shares: Tensor) -> None:
        super().__init__()
        self.obs_dim, self.n_prompts, self.shares = None, len(shares), buffer(shares.float())

    def forward(self, obs: Tensor) -> Tensor:
        return self.shares.expand(len(obs), -1)


class NetworkPolicy(TorchPolicy):
    """A softmax over `logits(obs, prompts)`. It starts uniform; `body` is the part that needs a random start."""

    def __init__(self, inputs: Standardise, n_prompts: int, hidden: int) -> None:
        super().__init__()
        self.inputs, self.obs_dim, self.n_prompts = inputs, len(inputs.mean), n_prompts
        self.body = nn.ModuleDict({"context": mlp(self.obs_dim, hidden).append(nn.ReLU())})

    def logits(self, obs: Tensor, prompts: Tensor | None = None) -> Tensor:
        """(b, k) for the (1, k) `prompts`, by default all."""
        raise NotImplementedError

    def forward(self, obs: Tensor) -> Tensor:
        return self.logits(obs).softmax(1)


class PerPromptPolicy(NetworkPolicy):
    """One hidden layer, and an output for each prompt."""

    def __init__(self, inputs: Standardise, n_prompts: int, hidden: int) -> None:
        super().__init__(inputs, n_prompts, hidden)
        self.head = Dense(hidden, n_prompts)

    def logits(self, obs: Tensor, prompts: Tensor | None = None) -> Tensor:
        state = self.body["context"](self.inputs(obs))
        if prompts is None or prompts.shape[1] == self.n_prompts:
            return self.head(state)
        return nn.functional.linear(state, self.head.weight[prompts[0]], self.head.bias[prompts[0]])


class EmbeddingPolicy(NetworkPolicy):
    """Scores a prompt by its embedding, so its size does not grow with the number of prompts."""

    def __init__(self, inputs: Standardise, embedding: Tensor, hidden: int) -> None:
        super().__init__(inputs, len(embedding), hidden)
        self.embedding = buffer(embedding)
        self.body["prompt"] = mlp(embedding.shape[1], hidden, 16)
        self.head = Dense(hidden, 16)

    def logits(self, obs: Tensor, prompts: Tensor | None = None) -> Tensor:
        embedding = self.embedding if prompts is None else self.embedding[prompts[0]]
        return self.head(self.body["context"](self.inputs(obs))) @ self.body["prompt"](embedding).T


class SoftmaxPolicy(TorchPolicy):
    """Probabilities proportional to exp(beta * score), for a fitted reward model or a network policy's logits."""

    def __init__(self, model: OverPrompts, beta: float = 1.0) -> None:
        super().__init__()
        self.model, self.beta, self.obs_dim, self.n_prompts = model, beta, model.obs_dim, model.n_prompts

    def forward(self, obs: Tensor) -> Tensor:
        return (self.beta * scores_of(self.model, obs, self.every_prompt(obs))).softmax(1)


class EpsilonGreedyPolicy(TorchPolicy):
    """The best-scoring prompt, or with probability `epsilon` a uniform one.

    Only `candidates` (indices) compete for best, and in each context only those that `support` takes with at least
    a fiftieth of the uniform probability.
    """

    def __init__(
        self,
        model: OverPrompts,
        epsilon: float = 0.0,
        candidates: Tensor | None = None,
        support: TorchPolicy | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= epsilon <= 1:
            raise ValueError(f"epsilon must be from 0 to 1, not {epsilon}")
        self.model, self.epsilon, self.support = model, epsilon, support
        self.obs_dim, self.n_prompts = model.obs_dim, model.n_prompts
        self.candidates = buffer(
            torch.arange(self.n_prompts, device=model.device) if candidates is None else candidates
        )

    def forward(self, obs: Tensor) -> Tensor:
        scores = scores_of(self.model, obs, self.candidates[None])
        if self.support is not None:
            scores = scores.masked_fill(self.support(obs)[:, self.candidates] < 0.02 / self.n_prompts, -torch.inf)
        probs = obs.new_full((len(obs), self.n_prompts), self.epsilon / self.n_prompts)
        best = self.candidates[scores.max(1, keepdim=True).indices]
        return probs.scatter_(1, best, 1 - self.epsilon + self.epsilon / self.n_prompts)


class TwoStagePolicy(TorchPolicy):
    """POTEC's policy: `first` chooses a cluster, and `model` the best prompt in it."""

    def __init__(self, first: NetworkPolicy, model: OverPrompts, cluster: Tensor) -> None:
        super().__init__()
        self.first, self.model, self.cluster = first, model, buffer(cluster)
        self.obs_dim, self.n_prompts = model.obs_dim, model.n_prompts

    def forward(self, obs: Tensor) -> Tensor:
        scores = self.model(obs, self.every_prompt(obs))
        return torch.zeros_like(scores).scatter_(1, best_in_cluster(scores, self.cluster), self.first(obs))


def best_in_cluster(scores: Tensor, cluster: Tensor) -> Tensor:
    """(b, clusters) indices of the highest of `scores` (b, n_prompts) in each cluster."""
    members = cluster.argsort(stable=True).split(cluster.bincount().tolist())
    return torch.stack([prompts[scores.index_select(1, prompts).max(1).indices] for prompts in members], 1)


def scores_of(model: OverPrompts, obs: Tensor, prompts: Tensor) -> Tensor:
    return model.logits(obs, prompts) if isinstance(model, NetworkPolicy) else model(obs, prompts)
