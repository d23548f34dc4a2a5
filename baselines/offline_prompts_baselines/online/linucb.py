"""LinUCB with one model for all prompts (Chu, Li, Reyzin and Schapire, 2011)."""

from typing import Any

import numpy as np
from scipy.linalg.blas import dger

from offline_prompts.checks import positive, within
from offline_prompts.fingerprint import Fingerprint
from offline_prompts_baselines.arrays import greedy_probs, with_one


class LinUCB:
    """Takes the highest mean + `alpha` * std of a ridge regression on [context, 1] x [prompt embedding, 1].

    At `ridge=1` it chooses as coba's `LinUCBLearner` does on those features. It never builds them for every prompt,
    so a thousand prompts cost about as much as ten.
    """

    def __init__(self, env: Any, alpha: float = 1.0, ridge: float = 1.0, seed: int = 0) -> None:
        within("alpha", alpha, 0)
        positive("ridge", ridge)
        env = env.unwrapped
        self.alpha = alpha
        self.rng = np.random.default_rng(seed)
        self.fingerprint = Fingerprint.of(env.prompts)
        self.prompts = with_one(env.prompts.embedding)
        self.weights = np.zeros((env.user_dim + env.query_dim + 1, self.prompts.shape[1]))
        self.covariance = np.eye(self.weights.size) / ridge

    def act(self, obs: np.ndarray) -> int:
        context = with_one(obs)
        width = self.prompts.shape[1]
        # The covariance of this context's weights on the prompt embedding.
        own = context @ (context @ self.covariance.reshape(len(context), -1)).reshape(width, len(context), width)
        variance = np.vecdot(self.prompts @ own, self.prompts)
        index = self.prompts @ (context @ self.weights) + self.alpha * np.sqrt(np.maximum(variance, 0))
        return int(self.rng.choice(np.flatnonzero(index == index.max())))

    def update(self, obs: np.ndarray, action: int, reward: float, info: dict[str, Any]) -> None:
        """By Sherman and Morrison's formula."""
        features = np.outer(with_one(obs), self.prompts[action]).ravel()
        direction = self.covariance @ features
        variance = 1 + direction @ features
        surprise = reward - self.weights.ravel() @ features
        self.weights += (surprise / variance * direction).reshape(self.weights.shape)
        self.covariance = dger(-1 / variance, direction, direction, a=self.covariance.T, overwrite_a=True).T

    def probs(self, obs: np.ndarray) -> np.ndarray:
        """The final policy: the best prompt by the mean."""
        return greedy_probs(with_one(obs) @ self.weights @ self.prompts.T)
