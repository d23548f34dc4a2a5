"""`OfflinePrompts/Synthetic-v0`."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import brentq

from offline_prompts.bandit import Bandit, ContextSource, Generator, Prompts, RewardSimulator
from offline_prompts.checks import one_of
from offline_prompts.env import PromptEnv, PromptVectorEnv
from offline_prompts.fingerprint import Fingerprint
from offline_prompts.synthetic import parts

_PROBES = 20_000  # Rounds that a reward's scale is calibrated on.
_MAX_OFFSET = 20  # In standard deviations, beyond which no click rate lies.


def synthetic_bandit(
    *,
    variant: str = "paper",
    n_prompts: int = 1000,
    reward_std: float = 1.0,
    sentence_std: float = 1.0,
    world_seed: int = 0,
    user_dim: int = 5,
    query_dim: int = 5,
    prompt_dim: int = 5,
    sentence_dim: int = 5,
    sentence_map: str = "sine",
    reward: str = "bilinear",
    click_rate: float = 0.05,
    contexts: ContextSource | None = None,
    prompts: Prompts | None = None,
    generator: Generator | None = None,
    simulator: RewardSimulator | None = None,
) -> Bandit:
    """The paper's synthetic benchmark. With u, q, e and s for user, query, prompt and sentence:

    - `variant="paper"`: s = 5 sin(q Mq + e Me) + noise, and reward (u Mu + q Mq') Ms s / 50, as the text has it;
    - `variant="released"`: s = 2 (q A + 5 sin(e B)) + noise, and reward (u A' + q B') . s / 250, on correlated
      contexts, as in the code behind the paper's figures.

    `sentence_map` is "sine", "linear", "sigmoid", "constant" (prompts have no effect), "bypass" (half of a prompt's
    effect on reward skips the sentence) or "noise" (all of it does, and the logged embeddings are noise).
    `reward` is "bilinear", "peaked" (a bump around an ideal sentence) or "binary" (clicks, at `click_rate` under the
    uniform policy). `world_seed` fixes the problem, and the seed of `reset` only the episodes.
    `contexts`, `prompts`, `generator` and `simulator` replace those parts; the last two forgo exact values.
    """
    one_of("variant", variant, "paper", "released")
    one_of("sentence_map", sentence_map, *parts.SENTENCE_MAPS, "bypass", "noise")
    one_of("reward", reward, "bilinear", "peaked", "binary")
    if min(n_prompts, user_dim, query_dim, prompt_dim, sentence_dim) < 1 or sentence_std < 0 or not 0 < click_rate < 1:
        raise ValueError("n_prompts and each dim must be at least 1, sentence_std at least 0, and click_rate in (0, 1)")
    rng, prompt_rng, probe_rng = np.random.default_rng(world_seed).spawn(3)
    released = variant == "released"
    if contexts is not None:
        one = contexts(1, probe_rng)
        user_dim = one.user.shape[1]
        query_dim = one.query.shape[1]
    prompts = prompts or Prompts(prompt_rng.standard_normal((n_prompts, prompt_dim), np.float32))
    n_prompts, prompt_dim = prompts.embedding.shape

    def matrix(rows: int) -> np.ndarray:
        shape = (rows, sentence_dim)
        return (rng.normal(size=shape) if released else rng.uniform(-1, 1, shape)).astype(np.float32)

    size = user_dim + query_dim
    root = rng.uniform(-1, 1, (size, size)) if released else np.eye(size)
    contexts = contexts or parts.NormalContexts(root.astype(np.float32), user_dim)

    def draw_generator(name: str) -> parts.VectorGenerator:
        query_matrix = matrix(query_dim)
        by_prompt = prompts.embedding @ matrix(prompt_dim)
        if released and name == "sine":
            return parts.VectorGenerator(np.add, 2 * query_matrix, 10 * np.sin(by_prompt), sentence_std)
        return parts.VectorGenerator(parts.SENTENCE_MAPS[name], query_matrix, by_prompt, sentence_std)

    writer = draw_generator(sentence_map if sentence_map in parts.SENTENCE_MAPS else "sine")
    mixing = np.eye(sentence_dim, dtype=np.float32) / 250 if released else matrix(sentence_dim) / 50
    judge = parts.VectorSimulator(matrix(user_dim) @ mixing, matrix(query_dim) @ mixing, parts.bilinear)
    if sentence_map == "bypass":
        judge = replace(judge, hidden=draw_generator("sine"))
    elif sentence_map == "noise":
        judge = replace(judge, hidden=writer, hears_sentence=False)
        writer = parts.VectorGenerator(np.add, 0 * writer.query_matrix, 0 * writer.by_prompt, 1.0)
    if reward != "bilinear":
        probe = contexts(_PROBES, probe_rng)
        action = probe_rng.integers(n_prompts, size=_PROBES)
        heard = judge.heard(probe, action, writer(probe.query, action, probe_rng))[:, :, None]
        judge = replace(judge, response=_calibrated(reward, click_rate, judge.taste(probe), heard))
    return Bandit(
        contexts,
        prompts,
        generator or replace(writer, fingerprint=Fingerprint.of(prompts)),
        simulator or judge,
        reward_std,
        binary=reward == "binary",
        values=partial(judge.values, writer) if generator is None and simulator is None else None,
    )


def _calibrated(reward: str, click_rate: float, taste: np.ndarray, heard: np.ndarray) -> parts.Response:
    """Clicks at the asked rate from a standardised score, or a peak whose rewards vary as much as bilinear ones."""
    spread = float(parts.bilinear(taste, heard, 0).std())
    if reward == "binary":

        def excess_clicks(offset: float) -> float:
            return parts.Clicks(offset, 1 / spread)(taste, heard, 0).mean() - click_rate

        return parts.Clicks(brentq(excess_clicks, -_MAX_OFFSET, _MAX_OFFSET), 1 / spread)
    reach = float(heard.std())
    peak = parts.Peak(height=1.0, width=reach * (heard.shape[1] / 2) ** 0.5, reach=reach, taste_std=float(taste.std()))
    return replace(peak, height=spread / float(peak(taste, heard, 0).std()))


class SyntheticEnv(PromptEnv):
    __doc__ = synthetic_bandit.__doc__

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        super().__init__(synthetic_bandit(**settings), render_mode)


class SyntheticVectorEnv(PromptVectorEnv):
    def __init__(
        self, num_envs: int = 1, render_mode: str | None = None, autoreset_mode: Any = "SameStep", **settings: Any
    ) -> None:
        super().__init__(synthetic_bandit(**settings), num_envs, render_mode, autoreset_mode)
