"""Gymnasium's two views of a `Bandit`. An episode is one step."""

import operator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from offline_prompts.bandit import Bandit, Contexts, Sentences
from offline_prompts.checks import one_of

_BLOCK = 256  # The single env draws this many contexts at a time.
_BOUND = 1e9  # Features are unbounded, but Gymnasium's checker warns of infinite bounds.


class _View:
    """What both views expose: the four parts, and the sizes that follow from them."""

    def __init__(self, bandit: Bandit, render_mode: str | None) -> None:
        one_of("render_mode", render_mode, None, "ansi")
        self.bandit, self.render_mode = bandit, render_mode
        self.contexts, self.prompts = bandit.contexts, bandit.prompts
        self.generator, self.simulator = bandit.generator, bandit.simulator
        rng = np.random.default_rng(0)
        one = bandit.contexts(1, rng)
        self.n_prompts, self.user_dim, self.query_dim = bandit.n_prompts, one.user.shape[1], one.query.shape[1]
        self.sentence_dim = bandit.sentence_dim or self.generator(one.query, np.zeros(1, int), rng).embedding.shape[1]
        self._box = gym.spaces.Box(-_BOUND, _BOUND, (self.user_dim + self.query_dim,), np.float32)
        self._shown: Contexts | None = None
        self._outcome: tuple[np.ndarray, Sentences, np.ndarray] | None = None

    def _describe(self) -> list[str]:
        if self._shown is None:
            raise gym.error.ResetNeeded("call reset before render")
        contexts, texts = self._shown, []
        for row in range(len(contexts.user)):
            user = contexts.user[row].round(2) if contexts.user_id is None else contexts.user_id[row]
            query = contexts.query[row].round(2) if contexts.query_text is None else contexts.query_text[row]
            text = f"user: {user}\nquery: {query}\n"
            if self._outcome:
                action, sentences, reward = self._outcome
                prompt = action[row] if self.prompts.text is None else self.prompts.text[action[row]]
                sentence = sentences.embedding[row].round(2) if sentences.text is None else sentences.text[row]
                text += f"prompt: {prompt}\nsentence: {sentence}\nreward: {reward[row]:.3f}\n"
            texts.append(text)
        return texts


class PromptEnv(_View, gym.Env):
    """`reset` shows a user and a query; `step` takes a prompt's index and pays the reward for its sentence.

    The observation is the user's features, then the query's. `info` holds `sentence` and `sentence_embedding`,
    which are empty and zero after `reset`. `step` ends the episode and repeats the observation.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, bandit: Bandit, render_mode: str | None = None) -> None:
        super().__init__(bandit, render_mode)
        self.observation_space, self.action_space = self._box, gym.spaces.Discrete(self.n_prompts)
        # `gymnasium.make` replaces this spec. It lets an env built by hand be made again, as `check_env` does.
        self.spec = EnvSpec("OfflinePrompts/Custom-v0", "offline_prompts:PromptEnv", kwargs={"bandit": bandit})
        self._row = _BLOCK

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._row += 1
        if seed is not None or self._row >= _BLOCK:
            self._block, self._row = self.contexts(_BLOCK, self.np_random), 0
            self._obs = self._block.obs
        self._shown, self._outcome = self._block.take(slice(self._row, self._row + 1)), None
        blank = np.zeros(self.sentence_dim, np.float32)
        return self._obs[self._row].copy(), {"sentence": "", "sentence_embedding": blank}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self._shown is None or self._outcome is not None:
            raise gym.error.ResetNeeded("an episode is one step: call reset before each step")
        try:
            index = operator.index(action)
        except TypeError:
            index = -1
        if not 0 <= index < self.n_prompts:
            raise ValueError(f"action must be an integer from 0 to {self.n_prompts - 1}, not {action!r}")
        actions = np.array([index])
        sentences, _, reward = self.bandit.respond(self._shown, actions, self.np_random)
        self._outcome = actions, sentences, reward
        text = "" if sentences.text is None else str(sentences.text[0])
        info = {"sentence": text, "sentence_embedding": sentences.embedding[0].astype(np.float32)}
        return self._obs[self._row].copy(), float(reward[0]), True, False, info

    def render(self) -> Any:
        return self._describe()[0] if self.render_mode else None


class PromptVectorEnv(_View, VectorEnv):
    """`num_envs` episodes a step, from one batched generation. Each step also returns the next observations.

    The sentences are in `info`, and in `info["final_info"]` where Gymnasium's same-step convention puts them.
    """

    metadata = {**PromptEnv.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, bandit: Bandit, num_envs: int = 1, render_mode: str | None = None) -> None:
        super().__init__(bandit, render_mode)
        self.num_envs = num_envs
        self.single_observation_space, self.single_action_space = self._box, gym.spaces.Discrete(self.n_prompts)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._shown = self._waiting = self.contexts(self.num_envs, self.np_random)
        self._outcome = None
        return self._waiting.obs, self._info(Sentences(np.zeros((self.num_envs, self.sentence_dim))))

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        if self._shown is None:
            raise gym.error.ResetNeeded("call reset before step")
        actions = np.array(actions)
        if actions.dtype.kind not in "iu" or not self.action_space.contains(actions.astype(np.int64)):
            raise ValueError(f"actions must be {self.num_envs} integers from 0 to {self.n_prompts - 1}")
        sentences, _, reward = self.bandit.respond(self._waiting, actions, self.np_random)
        self._shown, self._outcome = self._waiting, (actions, sentences, reward.copy())
        self._waiting = self.contexts(self.num_envs, self.np_random)
        info = self._info(sentences, final_obs=self._shown.obs, final_info=self._info(sentences))
        return self._waiting.obs, reward, np.ones(self.num_envs, bool), np.zeros(self.num_envs, bool), info

    def render(self) -> Any:
        return tuple(self._describe()) if self.render_mode else None

    def _info(self, sentences: Sentences, **more: Any) -> dict:
        text = np.full(self.num_envs, "", object) if sentences.text is None else np.array(sentences.text, object)
        info = {"sentence": text, "sentence_embedding": sentences.embedding.astype(np.float32), **more}
        return info | {f"_{key}": np.ones(self.num_envs, bool) for key in info}
