"""Other people's functions and models as policies."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from offline_prompts.bandit import Info, Prompts
from offline_prompts.wrappers import bandit_of

Answering = Callable[[np.ndarray, Info], Any]


def asks_for_info(function: Callable[..., Any]) -> bool:
    try:
        return "info" in inspect.signature(function).parameters
    except ValueError:  # Functions written in C may have no signature.
        return False


class TextPolicy:
    """Writes its own prompts: `write(obs, info)` gives a text for each row, which need not be a candidate."""

    def __init__(self, write: Answering) -> None:
        self.write = write


def as_policy(chooser: Any, prompts: Any, deterministic: bool = False) -> Any:
    """A policy from a function, a scikit-learn classifier or a Stable-Baselines3 model.

    `prompts` is the env, the logs, or just the number of prompts. A function takes a batch `obs`, and `info` if it has
    a parameter of that name. It gives each row's prompt, by index or by text, or else each row's probabilities.
    With `deterministic`, the likeliest prompt is always chosen.
    """
    candidates = _candidates(prompts)
    if hasattr(chooser, "predict_proba"):
        return _Adapted(_Classifier(chooser, candidates), candidates, deterministic)
    if hasattr(getattr(chooser, "policy", None), "obs_to_tensor"):
        return _Adapted(_Agent(chooser), candidates, deterministic)
    function = chooser.predict if hasattr(chooser, "classes_") else chooser
    if not callable(function):
        raise ValueError(
            f"a {type(chooser).__name__} is no function, fitted classifier or Stable-Baselines3 model. "
            "A model that predicts rewards goes in EpsilonGreedyPolicy"
        )
    return (_AdaptedWithInfo if asks_for_info(function) else _Adapted)(function, candidates, deterministic)


def _candidates(source: Any) -> Prompts:
    if isinstance(source, int | np.integer):
        return Prompts(np.empty((source, 0)))
    return source.prompts if isinstance(getattr(source, "prompts", None), Prompts) else bandit_of(source).prompts


def _indices(choices: np.ndarray, candidates: Prompts) -> np.ndarray:
    """Of prompts that are given by index or by text."""
    count = len(candidates.embedding)
    place: dict[Any, int] = {text: index for index, text in enumerate(candidates.text or ())}
    place |= {index: index for index in range(count)}
    try:
        return np.array([place[choice] for choice in choices.tolist()], np.int64)
    except KeyError as error:
        advice = ". A policy that writes its own is a TextPolicy" if isinstance(error.args[0], str) else ""
        raise ValueError(f"{error} is neither the index nor the text of one of the {count} prompts{advice}") from None


class _Adapted:
    def __init__(self, function: Callable[..., Any], candidates: Prompts, deterministic: bool) -> None:
        self._function = function
        self._candidates = candidates
        self._deterministic = deterministic

    def probs(self, obs: np.ndarray) -> np.ndarray:
        return self._as_probs(self._function(obs), len(obs))

    def _as_probs(self, answer: Any, rows: int) -> np.ndarray:
        answer = np.asarray(answer)
        count = len(self._candidates.embedding)
        if answer.shape not in ((rows,), (rows, count)):
            raise ValueError(
                f"for a batch of {rows} rows, a policy gives {rows} prompts or {(rows, count)} probabilities, "
                f"and not shape {answer.shape}"
            )
        if answer.ndim == 2 and not self._deterministic:
            return answer
        probs = np.zeros((rows, count), np.float32)
        probs[np.arange(rows), answer.argmax(1) if answer.ndim == 2 else _indices(answer, self._candidates)] = 1
        return probs


class _AdaptedWithInfo(_Adapted):
    def probs(self, obs: np.ndarray, info: Info | None = None) -> np.ndarray:
        if info is None:
            raise ValueError("this policy asks for `info`, which only an env has: run it through collect or evaluate")
        return self._as_probs(self._function(obs, info=info), len(obs))


class _Classifier:
    """Its classes may be only some of the prompts."""

    def __init__(self, classifier: Any, candidates: Prompts) -> None:
        self._classifier = classifier
        self._candidates = candidates

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        of_classes = self._classifier.predict_proba(obs)
        probs = np.zeros((len(obs), len(self._candidates.embedding)))
        probs[:, _indices(np.asarray(self._classifier.classes_), self._candidates)] = of_classes
        return probs


class _Agent:
    """Of Stable-Baselines3. Those that learn values, as DQN does, have no distribution."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        network = self._model.policy
        if not hasattr(network, "get_distribution"):
            return self._model.predict(obs, deterministic=True)[0]
        network.set_training_mode(False)
        return network.get_distribution(network.obs_to_tensor(obs)[0]).distribution.probs.detach().cpu().numpy()
