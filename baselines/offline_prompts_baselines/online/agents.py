"""Decision rules from each of Powell's four classes of policy. Any rule goes with any belief."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr

from offline_prompts.bandit import Generator
from offline_prompts.checks import fraction, one_of, within
from offline_prompts.fingerprint import Fingerprint
from offline_prompts_baselines.arrays import greedy_probs
from offline_prompts_baselines.online.beliefs import LinearBelief, LookupBelief
from offline_prompts_baselines.online.views import PromptView, SentenceView


@dataclass
class BeliefAgent:
    """Takes the prompt with the highest `index`, which a subclass defines and `theta` tunes.

    `belief` is "lookup", "linear" (context by prompt embedding) or "sentence" (context by sentence). The last learns
    sentences from `info`, and from at most `generator_calls` of a `generator`. Of `env`, it uses sizes and prompts.
    """

    env: Any
    theta: float = 1.0
    _: KW_ONLY
    belief: str = "linear"
    generator: Generator | None = None
    generator_calls: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        one_of("belief", self.belief, "lookup", "linear", "sentence")
        self.check_theta()
        env = self.env.unwrapped
        self.env = None  # An agent keeps no way into the simulator.
        self.rng = np.random.default_rng(self.seed)
        self.n_prompts = env.n_prompts
        self.fingerprint = Fingerprint.of(env.prompts)
        self.state: LookupBelief | LinearBelief = LookupBelief(env.n_prompts)
        if self.belief == "linear":
            self.state = LinearBelief(PromptView(env))
        elif self.belief == "sentence":
            self.state = LinearBelief(SentenceView(env, self.generator, self.generator_calls, self.seed))

    def check_theta(self) -> None:
        within("theta", self.theta)

    def index(self, obs: np.ndarray) -> np.ndarray:
        """(n_prompts,), for one (user_dim + query_dim,) observation."""
        raise NotImplementedError

    def act(self, obs: np.ndarray) -> int:
        index = self.index(obs)
        best = np.flatnonzero(index == index.max())
        return int(best[self.rng.integers(len(best))])

    def update(self, obs: np.ndarray, action: int, reward: float, info: dict[str, Any]) -> None:
        self.state.update(obs, action, reward, info)

    def probs(self, obs: np.ndarray) -> np.ndarray:
        """The final policy: the best prompt by the belief's mean."""
        return greedy_probs(np.stack([self.state.mean(row) for row in obs]))


@dataclass
class EpsilonGreedy(BeliefAgent):
    """A uniform prompt with probability `theta`, else the best."""

    theta: float = 0.1

    def check_theta(self) -> None:
        within("theta", self.theta, 0, 1)

    def index(self, obs: np.ndarray) -> np.ndarray:
        return np.zeros(self.n_prompts) if self.rng.random() < self.theta else self.state.mean(obs)


@dataclass
class Softmax(BeliefAgent):
    """Probabilities proportional to exp(theta * mean / noise)."""

    theta: float = 20.0

    def index(self, obs: np.ndarray) -> np.ndarray:
        return self.theta * self.state.mean(obs) / self.state.noise + self.rng.gumbel(size=self.n_prompts)


class IntervalEstimation(BeliefAgent):
    """mean + theta * std"""

    def index(self, obs: np.ndarray) -> np.ndarray:
        return self.state.mean(obs) + self.theta * self.state.std(obs)


@dataclass
class UCB(BeliefAgent):
    """mean + theta * std * sqrt(log t). With a lookup table, std is noise / sqrt(count + 1)."""

    theta: float = 0.5

    def index(self, obs: np.ndarray) -> np.ndarray:
        return self.state.mean(obs) + self.theta * self.state.std(obs) * np.sqrt(np.log(self.state.seen + 2))


class Thompson(BeliefAgent):
    """A draw from the belief, its spread scaled by `theta`."""

    def index(self, obs: np.ndarray) -> np.ndarray:
        return self.state.mean(obs) + self.theta * self.state.deviation(obs, self.rng)


@dataclass
class SentenceThompson(Thompson):
    """Thompson sampling over context and sentence: one reward teaches it about every prompt that writes alike."""

    theta: float = 0.5
    _: KW_ONLY
    belief: str = "sentence"


@dataclass
class Gittins(BeliefAgent):
    """The Gittins index at discount `theta`, by Brezzi and Lai's (2002) approximation."""

    theta: float = 0.99

    def check_theta(self) -> None:
        fraction("theta", self.theta)

    def index(self, obs: np.ndarray) -> np.ndarray:
        std = self.state.std(obs)
        return self.state.mean(obs) + std * _stopping_boundary((std / self.state.noise) ** 2 / -np.log(self.theta))


def _stopping_boundary(s: np.ndarray) -> np.ndarray:
    """Brezzi and Lai's psi(s), with their constants."""
    far = np.maximum(s, 15)
    pieces = [np.sqrt(s / 2), 0.49 - 0.11 / np.sqrt(s), 0.63 - 0.26 / np.sqrt(s), 0.77 - 0.58 / np.sqrt(s)]
    tail = np.sqrt(np.maximum(2 * np.log(far) - np.log(np.log(far)) - np.log(16 * np.pi), 0))
    return np.select([s <= 0.2, s <= 1, s <= 5, s <= 15], pieces, tail)


@dataclass
class KnowledgeGradient(BeliefAgent):
    """mean + theta * the expected rise in the best mean from one more trial, taking prompts as independent.

    `theta` is the number of steps over which that knowledge will pay. Make it huge for the final objective.
    """

    theta: float = 100.0

    def index(self, obs: np.ndarray) -> np.ndarray:
        mean = self.state.mean(obs)
        std = self.state.std(obs)
        change = std**2 / np.sqrt(std**2 + self.state.noise**2)
        second, first = np.sort(np.append(mean, mean.min()))[-2:]
        z = -np.abs(mean - np.where(mean == first, second, first)) / change
        return mean + self.theta * change * (z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))
