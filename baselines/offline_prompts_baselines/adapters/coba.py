"""coba's learners, which take each action as its features."""

from typing import Any

import numpy as np

from offline_prompts.fingerprint import Fingerprint


class Coba:
    """`learner` is any coba learner, by default LinUCB on context by prompt embedding."""

    def __init__(self, env: Any, learner: Any = None, seed: int = 0) -> None:
        import coba

        self.learner = coba.safety.SafeLearner(learner or coba.LinUCBLearner(seed=seed), seed)
        self.fingerprint = Fingerprint.of(env.unwrapped.prompts)
        # A last entry too small to matter keeps prompts with equal embeddings apart.
        self.actions = [(*row, index * 1e-12) for index, row in enumerate(env.unwrapped.prompts.embedding.tolist())]
        self.index = {action: index for index, action in enumerate(self.actions)}
        self.propensity = 1.0
        self.extras = dict[str, Any]()

    def act(self, obs: np.ndarray) -> int:
        action, self.propensity, self.extras = self.learner.predict(obs.tolist(), self.actions)
        return self.index.get(tuple(action), -1)

    def update(self, obs: np.ndarray, action: int, reward: float, info: dict[str, Any]) -> None:
        self.learner.learn(
            obs.tolist(), self.actions[action], reward, info.get("propensity", self.propensity), **self.extras
        )
