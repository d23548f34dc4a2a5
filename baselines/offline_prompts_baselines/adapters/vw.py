"""Vowpal Wabbit, with the prompts' embeddings as action-dependent features."""

from typing import Any, Self

import numpy as np

from offline_prompts.bandit import checked_probs, sample_actions
from offline_prompts.fingerprint import Fingerprint
from offline_prompts.logs import LoggedDataset
from offline_prompts_baselines.online.runner import replay


def _features(namespace: str, values: np.ndarray) -> str:
    return f"|{namespace} " + " ".join(f"{index}:{value:.5g}" for index, value in enumerate(values.tolist()))


class VowpalWabbit:
    """`--cb_explore_adf` with `options`. The namespaces are x (context), e (prompt embedding) and i (prompt identity).

    `env` may be a `LoggedDataset` instead: `VowpalWabbit(logs, "--epsilon 0 -q xe").fit(logs)` learns offline.
    """

    def __init__(self, env: Any, options: str = "--squarecb -q xe", seed: int = 0) -> None:
        from vowpalwabbit import Workspace

        prompts = env.prompts if isinstance(env, LoggedDataset) else env.unwrapped.prompts
        self.fingerprint = Fingerprint.of(prompts)
        self.vw = Workspace(f"--cb_explore_adf --quiet -b 22 --random_seed {seed} {options}")
        self.lines = [f"{_features('e', row)} |i p{index}" for index, row in enumerate(prompts.embedding)]
        # Parsing the prompts costs more than scoring them, so it is done once. Unlike the examples from `parse`,
        # which must all be handed back together, these are freed when Python drops them.
        self.examples = [self.vw.example(line) for line in self.lines]
        self.rng = np.random.default_rng(seed)
        self.propensity = 1.0

    def probs(self, obs: np.ndarray) -> np.ndarray:
        return np.array([self.vw.predict([self._shared(row), *self.examples]) for row in obs])

    def act(self, obs: np.ndarray) -> int:
        probs = checked_probs(self, obs[None], len(self.lines))
        action = int(sample_actions(probs, self.rng.random(1))[0])
        self.propensity = probs[0, action]
        return action

    def update(self, obs: np.ndarray, action: int, reward: float, info: dict[str, Any]) -> None:
        label = f"0:{-reward:.7g}:{info.get('propensity', self.propensity):.7g}"
        taken = self.vw.example(f"{label} {self.lines[action]}")
        self.vw.learn([self._shared(obs), *self.examples[:action], taken, *self.examples[action + 1 :]])

    def fit(self, logs: LoggedDataset, generator: object = None) -> Self:
        replay(self, logs)
        return self

    def _shared(self, obs: np.ndarray) -> Any:
        return self.vw.example(f"shared {_features('x', obs)}")
