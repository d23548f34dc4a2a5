"""Running a policy in an environment: to log its feedback, or to measure its value."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from offline_prompts.bandit import Bandit, Contexts, Policy, checked_probs, chunks, sample_actions
from offline_prompts.fingerprint import check_prompts
from offline_prompts.logs import LoggedDataset
from offline_prompts.wrappers import bandit_of

# Separate random streams, so that a policy is never evaluated on its training contexts, even under the same seed.
_COLLECT, _EVALUATE = 1, 2


@dataclass(frozen=True)
class Evaluation:
    """A policy's mean reward. The other fields are None where the environment knows no exact values.

    `optimality` is (value - uniform) / (optimal - uniform), and `best_single` the value of the best fixed prompt.
    """

    value: float
    stderr: float
    optimality: float | None = None
    uniform: float | None = None
    best_single: float | None = None
    optimal: float | None = None


def collect(env: Any, n: int, policy: Policy | None = None, seed: int = 0) -> LoggedDataset:
    """Logs `n` rounds of `policy`; None is the uniform policy. The env's own random state is left alone."""
    bandit, contexts, rng = _start(env, policy, n, seed, _COLLECT)
    action, propensity = _act(bandit, contexts, policy, rng)
    sentences, expected, reward = bandit.respond(contexts, action, rng)
    return LoggedDataset(
        **contexts._asdict(),
        action=action,
        reward=reward,
        propensity=propensity,
        expected_reward=expected,
        prompt_embedding=bandit.prompts.embedding,
        prompt_text=bandit.prompts.text,
        sentence_embedding=sentences.embedding if sentences.embedding.shape[1] else None,
        sentence=sentences.text,
        logging_policy=policy,
        reward_std=None if bandit.binary else bandit.reward_std,
        embedding_spans=bandit.embedding_spans,
    )


def evaluate(env: Any, policy: Policy | None, n: int = 10_000, seed: int = 0) -> Evaluation:
    """The value of `policy` on `n` fresh contexts: exact over prompts where the env allows, else by simulation.

    An env that holds contexts out is evaluated on each of those once, whatever `n` is.
    """
    bandit, contexts, rng = _start(env, policy, n, seed, _EVALUATE)
    contexts = bandit.held_out or contexts
    n = len(contexts.user)
    if bandit.values is None:
        value = bandit.respond(contexts, _act(bandit, contexts, policy, rng)[0], rng)[1]
        return Evaluation(float(value.mean()), float(value.std() / np.sqrt(n)))
    value, best, by_prompt = np.empty(n), np.empty(n), np.zeros(bandit.n_prompts)
    for rows in chunks(n, bandit.n_prompts):
        part = contexts.take(rows)
        values = bandit.values(part)
        value[rows] = np.einsum("na,na->n", checked_probs(policy, part.obs, bandit.n_prompts), values)
        best[rows] = values.max(1)
        by_prompt += values.sum(0, dtype=float) / n
    mean, uniform, optimal = float(value.mean()), float(by_prompt.mean()), float(best.mean())
    optimality = (mean - uniform) / (optimal - uniform) if optimal - uniform > 1e-5 * abs(best).mean() else None
    return Evaluation(mean, float(value.std() / np.sqrt(n)), optimality, uniform, float(by_prompt.max()), optimal)


def _start(
    env: Any, policy: Policy | None, n: int, seed: int, stream: int
) -> tuple[Bandit, Contexts, np.random.Generator]:
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    bandit = bandit_of(env)
    check_prompts(policy, bandit.prompts)
    rng = np.random.default_rng([seed, stream])
    return bandit, bandit.contexts(n, rng), rng


def _act(
    bandit: Bandit, contexts: Contexts, policy: Policy | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    obs, size = contexts.obs, bandit.n_prompts
    draws = rng.random(len(obs))
    action, propensity = (draws * size).astype(np.int64), np.full(len(obs), 1 / size)
    for rows in chunks(len(obs), size) if policy is not None else ():
        probs = checked_probs(policy, obs[rows], size)
        action[rows] = sample_actions(probs, draws[rows])
        propensity[rows] = np.minimum(probs[np.arange(len(probs)), action[rows]], 1)
    return action, propensity
