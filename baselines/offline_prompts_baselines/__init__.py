"""Simple rivals, online agents, adapters for other libraries, policy search, and the experiments.

Names load on first use, so that the command line starts at once.
"""

import importlib
from typing import Any

_HOMES = {
    "online.runner": ["run_online", "compare_agents"],
    "online.agents": [
        "BeliefAgent",
        "EpsilonGreedy",
        "Gittins",
        "IntervalEstimation",
        "KnowledgeGradient",
        "SentenceThompson",
        "Softmax",
        "Thompson",
        "UCB",
    ],
    "online.linucb": ["LinUCB"],
    "online.policy_gradient": ["PolicyGradient"],
    "adapters.vw": ["VowpalWabbit"],
    "adapters.mabwiser": ["MABWiser"],
    "adapters.coba": ["Coba"],
    "adapters.contextualbandits": ["ContextualBandits"],
    "offline.simple": ["ABWinner", "ConservativeTowers", "LikeliestPrompt"],
    "offline.regressions": ["GradientBoosting", "RidgeOnMeanSentence", "RidgePerPrompt"],
    "offline.vw": ["OfflineVowpalWabbit"],
    "logging_policies": ["regression_logging", "online_logging"],
    "search": ["spsa", "grid_search", "response_surface", "online_objective", "logs_objective"],
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
