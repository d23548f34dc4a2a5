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
        self.bandit = bandit
        self.render_mode = render_mode
        self.contexts = bandit.contexts
        self.prompts = bandit.prompts
        self.generator = bandit.generator
        self.simulator = bandit.simulator
        rng = np.random.default_rng(0)
        one = bandit.contexts(1, rng)
        self.n_prompts = bandit.n_prompts
        self.user_dim = one.user.shape[1]
        self.query_dim = one.query.shape[1]
        self.sentence_dim = bandit.sentence_dim or self.generator(one.query, np.zeros(1, int), rng).embedding.shape[1]
        self._box = gym.spaces.Box(-_BOUND, _BOUND, (self.user_dim + self.query_dim,), np.float32)
        self._shown: Contexts | None = None
        self._outcome: tuple[np.ndarray, Sentences, np.ndarray] | None = None

    def _respond(
        self, contexts: Contexts, actions: np.ndarray, rng: np.random.Generator
    ) -> tuple[Sentences, np.ndarray]:
        """To indices, or to texts as objects. It gives the sentences and the rewards."""
        if actions.dtype == object and (indices := self.bandit.indices_of(actions)) is not None:
            actions = indices
        elif actions.dtype == object:
            # A numeral is far more often an index that was never converted than a prompt.
            numerals = [text for text in actions if text.strip().isdigit() and text not in (self.prompts.text or ())]
            if numerals:
                raise ValueError(f"action {numerals[0]!r} is a numeral: give an index as an integer")
        respond: Any = self.bandit.respond_to_text if actions.dtype == object else self.bandit.respond
        sentences, _, reward = respond(contexts, actions, rng)
        self._shown = contexts
        self._outcome = (actions, sentences, reward)
        return sentences, reward

    def _describe(self) -> list[str]:
        if self._shown is None:
            raise gym.error.ResetNeeded("call reset before render")
        contexts = self._shown
        texts = []
        for row in range(len(contexts.user)):
            user = contexts.user[row].round(2) if contexts.user_id is None else contexts.user_id[row]
            query = contexts.query[row].round(2) if contexts.query_text is None else contexts.query_text[row]
            text = f"user: {user}\nquery: {query}\n"
            if self._outcome:
                action, sentences, reward = self._outcome
                prompt = (
                    action[row]
                    if self.prompts.text is None or action.dtype == object
                    else self.prompts.text[action[row]]
                )
                sentence = sentences.embedding[row].round(2) if sentences.text is None else sentences.text[row]
                text += f"prompt: {prompt}\nsentence: {sentence}\nreward: {reward[row]:.3f}\n"
            texts.append(text)
        return texts


class PromptEnv(_View, gym.Env):
    """`reset` shows a user and a query; `step` takes a prompt's index or text, and pays the reward for its sentence.

    The observation is the user's features, then the query's. `info` holds `sentence` and `sentence_embedding`,
    which are empty and zero after `reset`, and the context's ids and texts.
    `step` ends the episode and repeats the observation.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, bandit: Bandit, render_mode: str | None = None) -> None:
        super().__init__(bandit, render_mode)
        self.observation_space = self._box
        self.action_space = gym.spaces.Discrete(self.n_prompts)
        # `gymnasium.make` replaces this spec. It lets an env built by hand be made again, as `check_env` does.
        self.spec = EnvSpec("OfflinePrompts/Custom-v0", "offline_prompts:PromptEnv", kwargs={"bandit": bandit})
        self._row = 0
        self._obs = np.empty(0)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._row += 1
        if options:
            self._hold(self.bandit.pick(options, 1, self.np_random))
        elif seed is not None or self._row >= len(self._obs):
            self._hold(self.contexts(_BLOCK, self.np_random))
        self._shown = self._block.take(slice(self._row, self._row + 1))
        self._outcome = None
        blank = np.zeros(self.sentence_dim, np.float32)
        return self._obs[self._row].copy(), {"sentence": "", "sentence_embedding": blank, **self._infos[self._row]}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self._shown is None or self._outcome is not None:
            raise gym.error.ResetNeeded("an episode is one step: call reset before each step")
        actions = np.array([str(action)], object) if isinstance(action, str) else np.array([self._index(action)])
        sentences, reward = self._respond(self._shown, actions, self.np_random)
        text = "" if sentences.text is None else str(sentences.text[0])
        info = {"sentence": text, "sentence_embedding": sentences.embedding[0].astype(np.float32)}
        return self._obs[self._row].copy(), float(reward[0]), True, False, info | self._infos[self._row]

    def _hold(self, block: Contexts) -> None:
        """The contexts to show next."""
        self._block = block
        self._row = 0
        self._obs = block.obs
        columns = {name: values.tolist() for name, values in self.bandit.info(block).items()}
        self._infos = [{name: values[row] for name, values in columns.items()} for row in range(len(self._obs))]

    def _index(self, action: Any) -> int:
        try:
            index = operator.index(action)
        except TypeError:
            index = -1
        if not 0 <= index < self.n_prompts:
            raise ValueError(f"action must be an integer from 0 to {self.n_prompts - 1}, not {action!r}")
        return index

    def render(self) -> Any:
        return self._describe()[0] if self.render_mode else None


class PromptVectorEnv(_View, VectorEnv):
    """`num_envs` episodes a step, from one batched generation. By default, each also returns the next observations.

    The sentences are in `info`, and in `info["final_info"]` where Gymnasium's same-step convention puts them.
    With another `autoreset_mode`, `step` repeats the observations, and `reset` shows the next.
    """

    metadata = {**PromptEnv.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(
        self,
        bandit: Bandit,
        num_envs: int = 1,
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
    ) -> None:
        super().__init__(bandit, render_mode)
        self.num_envs = num_envs
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {**self.metadata, "autoreset_mode": self.autoreset_mode}
        self.single_observation_space = self._box
        self.single_action_space = gym.spaces.Discrete(self.n_prompts)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        # Episodes end together, so Gymnasium's mask of those to reset says nothing.
        asked = {name: value for name, value in (options or {}).items() if name != "reset_mask"}
        n = self.num_envs
        rng = self.np_random
        self._shown = self._waiting = self.bandit.pick(asked, n, rng) if asked else self.contexts(n, rng)
        self._outcome = None
        return self._waiting.obs, self._info(self._waiting, Sentences(np.zeros((n, self.sentence_dim))))

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        ended = np.ones(self.num_envs, bool)
        going = np.zeros(self.num_envs, bool)
        if self._shown is None or (self._outcome and self.autoreset_mode is AutoresetMode.DISABLED):
            raise gym.error.ResetNeeded("call reset before step")
        if self._outcome and self.autoreset_mode is AutoresetMode.NEXT_STEP:
            obs, info = self.reset()
            return obs, np.zeros(self.num_envs), going, going.copy(), info
        shown = self._waiting
        sentences, reward = self._respond(shown, self._checked(actions), self.np_random)
        info = self._info(shown, sentences)
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            self._waiting = self.contexts(self.num_envs, self.np_random)
            info = self._info(self._waiting, sentences, final_obs=shown.obs, final_info=info)
        return self._waiting.obs, reward.copy(), ended, going, info

    def render(self) -> Any:
        return tuple(self._describe()) if self.render_mode else None

    def _checked(self, given: Any) -> np.ndarray:
        actions = np.array(given)
        if actions.dtype.kind in "iu" and self.action_space.contains(actions.astype(np.int64)):
            return actions
        if actions.shape == (self.num_envs,) and all(isinstance(one, str) for one in given):
            return actions.astype(object)
        raise ValueError(f"actions must be {self.num_envs} integers from 0 to {self.n_prompts - 1}, or as many texts")

    def _info(self, contexts: Contexts, sentences: Sentences, **more: Any) -> dict:
        text = np.full(self.num_envs, "", object) if sentences.text is None else np.array(sentences.text, object)
        info = {"sentence": text, "sentence_embedding": sentences.embedding.astype(np.float32), **more}
        info |= {name: values.copy() for name, values in self.bandit.info(contexts).items()}
        return info | {f"_{key}": np.ones(self.num_envs, bool) for key in info}
