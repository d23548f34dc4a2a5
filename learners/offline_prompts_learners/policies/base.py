"""What all policies and reward models share, and the policies that ignore the context."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from offline_prompts.bandit import chunks
from offline_prompts.checks import as_floats, require_finite_features, whole_number
from offline_prompts.fingerprint import Fingerprint
from offline_prompts_learners.nn.layers import buffer
from offline_prompts_learners.saving import load_module, save_module, stored_as

POLICY_FILE = "policy.safetensors"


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
