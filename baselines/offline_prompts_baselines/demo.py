"""The demo's work: each learner on the same logs from the movie environment, side by side on the cores."""

from typing import Any

import gymnasium as gym
from joblib import Parallel, delayed

import offline_prompts as op
from offline_prompts_learners import DSO, AutoLearner, DoublyRobustDSO, SentenceRegression


def run_demo(rows: int, seed: int) -> tuple[dict[str, float], str, list[tuple[Any, ...]]]:
    """Values by policy, AutoLearner's report, and a few (movie, prompt, sentence, reward) of its choosing."""
    brief: dict[str, Any] = {"seed": seed, "family": "bilinear", "steps": 1200}
    learners = [AutoLearner(seed=seed), DoublyRobustDSO(**brief), SentenceRegression(**brief), DSO(seed=seed)]
    results = Parallel(-1)(delayed(_learn_and_try)(learner, rows, seed) for learner in learners)
    auto, known, shown = results[0]
    values = {"No prompt": 0.0, "Uniform (the logging policy)": known.uniform, "Best single prompt": known.best_single}
    values |= {type(learner).__name__: result.value for learner, result, _ in reversed(results)}
    prompts = [shown.prompt_text[action] for action in shown.action]
    examples = zip(shown.query_text, prompts, shown.sentence, shown.reward.round(2), strict=True)
    return values | {"Optimum": known.optimal}, str(auto.report_), list(examples)


def _learn_and_try(learner: Any, rows: int, seed: int) -> tuple[Any, op.Evaluation, op.LoggedDataset]:
    env: Any = gym.make("OfflinePrompts/MovieDesc-v0")
    policy = learner.fit(op.collect(env, rows, seed=seed), env.unwrapped.generator)
    examples = op.collect(env, 5, policy, seed + 1).replace(logging_policy=None)
    return learner, op.evaluate(env, policy, seed=seed), examples
