"""What an agent believes each prompt will pay. All beliefs are normal, and learn the reward's scale from the data."""

from typing import Any

import numpy as np
import torch

from offline_prompts_baselines.online.views import PromptView
from offline_prompts_learners.models.reward.bilinear import MAX_BILINEAR, penalty_groups
from offline_prompts_learners.nn.ridge import Posterior, ridge
from offline_prompts_learners.nn.scaling import Standardise

_FIRST_FIT = 16  # Steps.
_GROWTH = 1.2  # Between fits, so that all of them cost a few times the last.
_ROUNDS = 5  # Of estimating the prior and the noise.
_TINY = 1e-30  # Keeps a standard deviation above 0, since rules divide by it.


class LookupBelief:
    """An independent mean for each prompt, whatever the context. The prior is one observation of the overall mean."""

    def __init__(self, n_prompts: int) -> None:
        self.count = np.zeros(n_prompts)
        self.total = np.zeros(n_prompts)
        self.seen = 0
        self.overall = 0.0
        self.squares = 0.0

    @property
    def noise(self) -> float:
        return (self.squares / max(self.seen - 1, 1)) ** 0.5 or 1.0

    def mean(self, obs: np.ndarray) -> np.ndarray:
        return (self.total + self.overall) / (self.count + 1)

    def std(self, obs: np.ndarray) -> np.ndarray:
        return self.noise / np.sqrt(self.count + 1)

    def deviation(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A draw of the true means, less `mean`."""
        return self.std(obs) * rng.standard_normal(len(self.count))

    def update(self, obs: np.ndarray, action: int, reward: float, info: dict[str, Any]) -> None:
        self.count[action] += 1
        self.total[action] += reward
        self.seen += 1
        surprise = reward - self.overall
        self.overall += surprise / self.seen
        self.squares += surprise * (reward - self.overall)


class LinearBelief:
    """Bayesian regression on [context, 1] x [what `view` shows of a prompt, 1].

    Each observation updates the posterior exactly. Whenever the data have grown by a fifth, the scales, the prior and
    the noise are estimated again. Until the first time, all prompts look alike.
    """

    def __init__(self, view: PromptView) -> None:
        self.view = view
        self.seen = 0
        self.next_fit = _FIRST_FIT
        self.noise = 1.0
        self.history: list[tuple[np.ndarray, int, float, Any]] = []
        self.posterior: Posterior | None = None
        self.shape = (view.user_dim + view.query_dim + 1, view.dim + 1)
        if self.shape[0] * self.shape[1] > MAX_BILINEAR:
            raise ValueError(f"a linear belief over {self.shape} features has more than {MAX_BILINEAR} weights")

    def mean(self, obs: np.ndarray) -> np.ndarray:
        if self.posterior is None:
            return np.zeros(self.view.n_prompts)
        return self.level + self._along(obs, self._context(obs) @ self.weights.reshape(self.shape))

    def std(self, obs: np.ndarray) -> np.ndarray:
        """Of each prompt's lead over the average prompt: what all share is no reason to prefer one."""
        if self.posterior is None:
            return np.ones(self.view.n_prompts)
        root = self._root(obs)[:-1]
        features = self.view.all(obs)
        features = features - features.mean(0)
        variance = np.vecdot(features @ (root @ root.T), features)
        return np.sqrt(np.maximum(variance, 0) + self._unseen(obs) ** 2 + _TINY)

    def deviation(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        own = rng.standard_normal(self.view.n_prompts)
        if self.posterior is None:
            return own
        draw = self._root(obs) @ rng.standard_normal(len(self.weights), np.float32)
        return self._along(obs, draw) + self._unseen(obs) * own

    def update(self, obs: np.ndarray, action: int, reward: float, info: dict[str, Any]) -> None:
        note = self.view.note(obs, action, info)
        self.history.append((np.array(obs), action, reward, note))
        self.seen += 1
        if self.seen >= self.next_fit:
            self._fit()
        elif self.posterior is not None:
            features = self.view.logged(obs[None], np.array([action]), [note])[0]
            self._add_row(np.outer(self._context(obs), np.append(features, 1)).ravel().astype(np.float32), reward)

    def _add_row(self, design: np.ndarray, reward: float) -> None:
        """Potter's square-root form of the Kalman update keeps the covariance positive, and ready to sample from."""
        projected = design @ self.root
        variance = float(projected @ projected) + self.noise**2
        direction = self.root @ projected
        self.weights += direction * (reward - self.level - design @ self.weights) / variance
        factor = 1 / (variance + self.noise * variance**0.5)
        torch.from_numpy(self.root).addr_(torch.from_numpy(direction), torch.from_numpy(projected), alpha=-factor)

    def _fit(self) -> None:
        obs, action, reward, notes = zip(*self.history, strict=True)
        contexts = np.array(obs, np.float32)
        actions = np.array(action)
        rewards = np.array(reward)
        self.view.refit(contexts, actions, notes)
        self.standardise = Standardise.of(torch.from_numpy(contexts)).for_arrays()
        self.level = rewards.mean()
        spread = rewards.std() or 1.0
        target = torch.tensor((rewards - self.level) / spread, dtype=torch.float32)
        groups = penalty_groups(self.view.user_dim, self.view.query_dim, self.view.dim)
        fits = {}
        for form in self.view.forms:
            self.view.centred = form
            features = np.pad(self.view.logged(contexts, actions, notes), ((0, 0), (0, 1)), constant_values=1)
            design = torch.from_numpy(self._context(contexts)[:, :, None] * features[:, None]).flatten(1).float()
            gram = (design.T @ design)[None]
            moment = (target @ design)[None]
            fits[form] = ridge(gram, moment, len(target), len(target), groups, rounds=_ROUNDS)
        self.view.centred, self.posterior = min(fits.items(), key=lambda fit: fit[1].noise)
        self.weights = spread * self.posterior.mean[0].numpy()
        self.noise = spread * self.posterior.noise**0.5
        self.root = (spread * torch.linalg.cholesky(self.posterior.covariance[0])).float().contiguous().numpy()
        self.next_fit = int(self.seen * _GROWTH)

    def _context(self, obs: np.ndarray) -> np.ndarray:
        """[the standardised observation, 1]"""
        context = np.ones((*obs.shape[:-1], self.shape[0]), np.float32)
        context[..., :-1] = self.standardise(obs)
        return context

    def _root(self, obs: np.ndarray) -> np.ndarray:
        """(dim + 1, weights): a square root of the covariance of this context's taste."""
        return (self._context(obs) @ self.root.reshape(self.shape[0], -1)).reshape(self.shape[1], -1)

    def _along(self, obs: np.ndarray, taste: np.ndarray) -> np.ndarray:
        """(n_prompts,): what a (dim + 1,) `taste` makes of each prompt."""
        return self.view.all(obs) @ taste[:-1].astype(np.float32) + taste[-1]

    def _unseen(self, obs: np.ndarray) -> np.ndarray:
        """The doubt about each prompt's reward that comes from doubt about its features."""
        return self.view.doubt() * np.linalg.norm((self._context(obs) @ self.weights.reshape(self.shape))[:-1])
