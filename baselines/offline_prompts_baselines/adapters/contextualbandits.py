"""The `contextualbandits` package, whose policies keep a model per arm."""

from typing import Any

import numpy as np

from offline_prompts.fingerprint import Fingerprint


class ContextualBandits:
    """`policy` is one of `contextualbandits.online` with `partial_fit`, by default LinUCB.

    It learns after every `batch_size` steps, and never sees the prompts' embeddings.
    """

    def __init__(self, env: Any, policy: Any = None, batch_size: int = 20, seed: int = 0) -> None:
        from contextualbandits.online import LinUCB

        self.fingerprint = Fingerprint.of(env.unwrapped.prompts)
        self.policy = policy or LinUCB(env.unwrapped.n_prompts, random_state=np.random.default_rng(seed))
        self.batch_size = batch_size
        self.pending: list[tuple[np.ndarray, int, float]] = []

    def act(self, obs: np.ndarray) -> int:
        return int(self.policy.predict(obs[None])[0])

    def update(self, obs: np.ndarray, action: int, reward: float, info: dict[str, Any]) -> None:
        self.pending.append((obs, action, reward))
        if len(self.pending) >= self.batch_size:
            self.policy.partial_fit(*map(np.array, zip(*self.pending, strict=True)))
            self.pending = []
