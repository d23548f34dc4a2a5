"""Running a policy in an environment: to log its feedback, or to measure its value."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from offline_prompts.adapting import TextPolicy, asks_for_info
from offline_prompts.bandit import Bandit, Contexts, Policy, Prompts, Sentences, checked_probs, chunks, sample_actions
from offline_prompts.fingerprint import check_prompts
from offline_prompts.logs import MAX_TABULATED, LoggedDataset, TabulatedPolicy
from offline_prompts.wrappers import bandit_of

# Separate random streams, so that a policy is never evaluated on its training contexts, even under the same seed.
_COLLECT = 1
_EVALUATE = 2
_ROUNDING = 1e-5  # An optimum within this share of the uniform policy's value leaves nothing to gain.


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


def collect(env: Any, n: int, policy: Any = None, seed: int = 0) -> LoggedDataset:
    """Logs `n` rounds of `policy`; None is the uniform policy. The env's own random state is left alone."""
    bandit, contexts, rng = _start(env, policy, n, seed, _COLLECT)
    prompts = bandit.prompts
    propensity = None
    if isinstance(policy, TextPolicy):
        texts, (sentences, expected, reward) = _write(bandit, contexts, policy, rng)
        prompts, action = _with_texts(bandit, texts)
        policy = None
    else:
        action, propensity, policy = _act(bandit, contexts, policy, rng)
        sentences, expected, reward = bandit.respond(contexts, action, rng)
    return LoggedDataset(
        **contexts._asdict(),
        action=action,
        reward=reward,
        propensity=propensity,
        expected_reward=expected,
        prompt_embedding=prompts.embedding,
        prompt_text=prompts.text,
        sentence_embedding=sentences.embedding if sentences.embedding.shape[1] else None,
        sentence=sentences.text,
        logging_policy=policy,
        reward_std=None if bandit.binary else bandit.reward_std,
        embedding_spans=bandit.embedding_spans,
    )


def evaluate(env: Any, policy: Any, n: int = 10_000, seed: int = 0) -> Evaluation:
    """The value of `policy` on `n` fresh contexts: exact over prompts where the env allows, else by simulation.

    An env that holds contexts out is evaluated on each of those once, whatever `n` is.
    """
    bandit, contexts, rng = _start(env, policy, n, seed, _EVALUATE)
    contexts = bandit.held_out or contexts
    n = len(contexts.user)
    if isinstance(policy, TextPolicy):
        value = _write(bandit, contexts, policy, rng)[1][1]
    elif bandit.values is None:
        value = bandit.respond(contexts, _act(bandit, contexts, policy, rng)[0], rng)[1]
    else:
        value = np.empty(n)
    if bandit.values is None:
        return Evaluation(float(value.mean()), float(value.std() / np.sqrt(n)))
    best = np.empty(n)
    by_prompt = np.zeros(bandit.n_prompts)
    for rows in chunks(n, bandit.n_prompts):
        part = contexts.take(rows)
        values = bandit.values(part)
        if not isinstance(policy, TextPolicy):
            value[rows] = np.einsum("na,na->n", _probs(bandit, part, policy), values)
        best[rows] = values.max(1)
        by_prompt += values.sum(0, dtype=float) / n
    mean = float(value.mean())
    uniform = float(by_prompt.mean())
    optimal = float(best.mean())
    to_gain = optimal - uniform
    optimality = (mean - uniform) / to_gain if to_gain > _ROUNDING * abs(best).mean() else None
    return Evaluation(mean, float(value.std() / np.sqrt(n)), optimality, uniform, float(by_prompt.max()), optimal)


def _start(
    env: Any, policy: Policy | None, n: int, seed: int, stream: int
) -> tuple[Bandit, Contexts, np.random.Generator]:
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    if not (policy is None or isinstance(policy, TextPolicy) or hasattr(policy, "probs")):
        raise ValueError(f"a {type(policy).__name__} has no probs(obs): make it a policy with as_policy")
    bandit = bandit_of(env)
    check_prompts(policy, bandit.prompts)
    rng = np.random.default_rng([seed, stream])
    return bandit, bandit.contexts(n, rng), rng


def _probs(bandit: Bandit, contexts: Contexts, policy: Any) -> np.ndarray:
    more = {"info": bandit.info(contexts)} if policy is not None and asks_for_info(policy.probs) else {}
    return checked_probs(policy, contexts.obs, bandit.n_prompts, **more)


def _act(
    bandit: Bandit, contexts: Contexts, policy: Policy | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, Policy | None]:
    """The actions, their propensities, and the policy as logs can hold it: learners have no `info` to give it."""
    n = len(contexts.user)
    size = bandit.n_prompts
    draws = rng.random(n)
    action = (draws * size).astype(np.int64)
    propensity = np.full(n, 1 / size)
    if policy is None:
        return action, propensity, None
    needs_info = asks_for_info(policy.probs)
    kept = []
    for rows in chunks(n, size):
        probs = _probs(bandit, contexts.take(rows), policy)
        action[rows] = sample_actions(probs, draws[rows])
        propensity[rows] = np.minimum(probs[np.arange(len(probs)), action[rows]], 1)
        if needs_info and n * size <= MAX_TABULATED:
            kept.append(probs.astype(np.float32))
    if needs_info:
        policy = TabulatedPolicy(contexts.obs, np.concatenate(kept)) if kept else None
    return action, propensity, policy


def _write(
    bandit: Bandit, contexts: Contexts, policy: TextPolicy, rng: np.random.Generator
) -> tuple[list[str], tuple[Sentences, np.ndarray, np.ndarray]]:
    texts = list(policy.write(contexts.obs, bandit.info(contexts)))
    return texts, bandit.respond_to_text(contexts, texts, rng)


def _with_texts(bandit: Bandit, texts: list[str]) -> tuple[Prompts, np.ndarray]:
    """The candidates, followed by those of the `texts` that are new, and each text's index among them."""
    listed = list(dict.fromkeys([*(bandit.prompts.text or ()), *texts]))
    place = {text: index for index, text in enumerate(listed)}
    generator: Any = bandit.generator
    return Prompts(generator.embed(listed), listed), np.array([place[text] for text in texts])
