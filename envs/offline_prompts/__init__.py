"""Contextual bandits whose action is a prompt for a frozen LLM. Importing this registers the environments."""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

from offline_prompts.adapting import TextPolicy, as_policy
from offline_prompts.bandit import Bandit, Contexts, Generator, Policy, Prompts, Sentences
from offline_prompts.env import PromptEnv, PromptVectorEnv
from offline_prompts.logs import LoggedDataset, Unrated
from offline_prompts.rollout import Evaluation, collect, evaluate

if TYPE_CHECKING:
    from offline_prompts.text.local import LocalLLM
    from offline_prompts.text.remote import RemoteLLM

__all__ = [
    "Bandit",
    "Contexts",
    "Evaluation",
    "Generator",
    "LocalLLM",
    "LoggedDataset",
    "Policy",
    "PromptEnv",
    "PromptVectorEnv",
    "Prompts",
    "RemoteLLM",
    "Sentences",
    "TextPolicy",
    "Unrated",
    "as_policy",
    "collect",
    "evaluate",
]

_SLOW_IMPORTS = {"LocalLLM": "offline_prompts.text.local", "RemoteLLM": "offline_prompts.text.remote"}


def __getattr__(name: str) -> Any:
    if name not in _SLOW_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_SLOW_IMPORTS[name]), name)


_ENVS = {
    "Synthetic": "synthetic.env:SyntheticEnv",
    "MovieDesc": "movies.env:MovieDescEnv",
    "Replay": "replay.env:ReplayEnv",
}
for _name, _entry in _ENVS.items():
    # The environments check order and actions themselves, so `make` adds no wrapper.
    gymnasium.register(
        f"OfflinePrompts/{_name}-v0",
        entry_point=f"offline_prompts.{_entry}",
        vector_entry_point=f"offline_prompts.{_entry.removesuffix('Env')}VectorEnv",
        order_enforce=False,
        disable_env_checker=True,
    )
