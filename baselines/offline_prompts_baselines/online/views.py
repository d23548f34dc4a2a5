"""What a linear belief sees of each prompt: its embedding, or the sentence that it is expected to write."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from offline_prompts.bandit import Generator
from offline_prompts.logs import LoggedDataset
from offline_prompts_learners import Problem
from offline_prompts_learners.models.sentences import SentenceModel
from offline_prompts_learners.nn.scaling import standardised

_ASK_AT = (16, 500)  # A generator is asked twice: at once, and when most queries will have come by.
_PRIOR_ROWS = (0.05, 1)  # The least and the most rows that the model's word on a prompt's sentence is worth.
_TINY = 1e-6


class PromptView:
    """Each prompt's standardised embedding, whatever the context."""

    forms: tuple[bool, ...] = (False,)  # The values of `centred` that a belief may choose from.
    centred = False

    def __init__(self, env: Any) -> None:
        self.user_dim = env.user_dim
        self.query_dim = env.query_dim
        self.n_prompts = env.n_prompts
        embedding = torch.tensor(env.prompts.embedding, dtype=torch.float32)
        self.embedding = standardised(embedding).numpy()
        self.dim = embedding.shape[1]

    def all(self, obs: np.ndarray) -> np.ndarray:
        """(n_prompts, dim)"""
        return self.embedding

    def doubt(self) -> np.ndarray:
        """Each prompt's standard deviation around `all`, in every dimension."""
        return np.zeros(self.n_prompts)

    def note(self, obs: np.ndarray, action: int, info: dict[str, Any]) -> Any:
        """Learns from one step, and returns what to remember of it."""

    def logged(self, obs: np.ndarray, action: np.ndarray, notes: Sequence[Any]) -> np.ndarray:
        """(n, dim) for past steps."""
        return self.embedding[action]

    def refit(self, obs: np.ndarray, action: np.ndarray, notes: Sequence[Any]) -> None:
        """Learns from all steps so far."""


class SentenceView(PromptView):
    """A sentence model, corrected between its fits by each prompt's mean surprise.

    If `centred`, a sentence is taken less the query's average one.
    """

    forms = (False, True)

    def __init__(self, env: Any, generator: Generator | None, generator_calls: int | None, seed: int) -> None:
        super().__init__(env)
        self.dim = env.sentence_dim
        self.generator = generator
        self.seed = seed
        self.calls = generator_calls and generator_calls // len(_ASK_AT)
        self.model: SentenceModel | None = None
        self.count = np.zeros(self.n_prompts, np.float32)
        self.surprise = np.zeros((self.n_prompts, self.dim), np.float32)
        self.asked = 0
        self.spread = 0.0
        self.last = b"", self.surprise  # The last observation's bytes, and `all` of it.

    def all(self, obs: np.ndarray) -> np.ndarray:
        if self.model is not None and self.last[0] != obs.tobytes():
            query = torch.tensor(obs[None, self.user_dim :], dtype=torch.float32)
            mean = self.model.mean(query, torch.arange(self.n_prompts)[None])[0].numpy()
            correction = self.surprise / (self.count[:, None] + self.pull)
            self.last = obs.tobytes(), mean - self._origin(obs[None]) + correction
        return self.last[1]

    def doubt(self) -> np.ndarray:
        return self.spread * np.sqrt(self.pull / (self.count + self.pull))

    def note(self, obs: np.ndarray, action: int, info: dict[str, Any]) -> np.ndarray:
        if info.get("sentence_embedding") is None:
            raise ValueError('a belief over sentences needs info["sentence_embedding"]')
        sentence = np.array(info["sentence_embedding"], np.float32)
        if self.model is not None and self.generator is None:
            fitted = self.all(obs)[action] - self.surprise[action] / (self.count[action] + self.pull)
            self.surprise[action] += self.logged(obs[None], np.array([action]), [sentence])[0] - fitted
        self.count[action] += 1
        self.last = b"", self.last[1]
        return sentence

    def logged(self, obs: np.ndarray, action: np.ndarray, notes: Sequence[Any]) -> np.ndarray:
        return self.standardise(np.array(notes)) - self._origin(obs)

    def _origin(self, obs: np.ndarray) -> np.ndarray | float:
        if self.model is None or not self.centred:
            return 0.0
        return self.model.mean_over_prompts(torch.tensor(obs[:, self.user_dim :], dtype=torch.float32))[:, 0].numpy()

    def refit(self, obs: np.ndarray, action: np.ndarray, notes: Sequence[Any]) -> None:
        if self.generator is not None:
            if self.asked == len(_ASK_AT) or len(obs) < _ASK_AT[self.asked]:
                return
            self.asked += 1
        user, query = np.split(obs, [self.user_dim], axis=1)
        logs = LoggedDataset(
            user=user,
            query=query,
            action=action,
            reward=0 * action,
            prompt_embedding=self.embedding,
            sentence_embedding=np.array(notes),
        )
        self.model = Problem(logs, self.generator, self.seed, generator_calls=self.calls, needs=["sentences"]).sentences
        self.standardise = self.model.outputs.for_arrays()
        between = float(self.model.offset.numpy()[:-1][self.count > 0].var(0).mean()) + _TINY
        self.pull = np.float32(np.clip(float(self.model.noise) / between, *_PRIOR_ROWS))
        self.spread = between**0.5 if self.generator is None else 0.0
        self.surprise[:] = 0
