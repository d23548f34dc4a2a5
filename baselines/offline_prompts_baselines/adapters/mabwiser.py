"""MABWiser, whose policies keep a model per arm."""

from typing import Any

import numpy as np

from offline_prompts.fingerprint import Fingerprint


class MABWiser:
    """`policy` is a `mabwiser.mab.LearningPolicy`, by default LinUCB. It is refitted after every `batch_size` steps.

    Prompt embeddings reach it in the one way that it takes them: `warm_start` copies a trained arm to an untried one
    whose distance is within the quantile `warm_start`.
    """

    def __init__(
        self, env: Any, policy: Any = None, batch_size: int = 20, warm_start: float | None = None, seed: int = 0
    ) -> None:
        from mabwiser.mab import MAB, LearningPolicy

        self.embedding = env.unwrapped.prompts.embedding
        self.batch_size = batch_size
        self.quantile = warm_start
        self.fingerprint = Fingerprint.of(env.unwrapped.prompts)
        self.mab = MAB(list(range(len(self.embedding))), policy or LearningPolicy.LinUCB(), seed=seed)
        self.rng = np.random.default_rng(seed)
        self.fitted = False
        self.pending: list[tuple[int, float, np.ndarray]] = []

    def act(self, obs: np.ndarray) -> int:
        return self.mab.predict(self._contexts([obs])) if self.fitted else int(self.rng.integers(len(self.embedding)))

    def update(self, obs: np.ndarray, action: int, reward: float, info: dict[str, Any]) -> None:
        self.pending.append((action, reward, obs))
        if len(self.pending) >= self.batch_size:
            actions, rewards, contexts = zip(*self.pending, strict=True)
            self.mab.partial_fit(np.array(actions), np.array(rewards), self._contexts(contexts))
            if self.quantile is not None and not self.fitted:
                self.mab.warm_start(dict(enumerate(self.embedding.tolist())), self.quantile)
            self.pending = []
            self.fitted = True

    def _contexts(self, rows: Any) -> np.ndarray | None:
        return np.pad(np.array(rows, float), ((0, 0), (0, 1)), constant_values=1) if self.mab.is_contextual else None
