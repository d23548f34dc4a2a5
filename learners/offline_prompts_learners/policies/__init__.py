"""Policies. All take raw observations, and all can be saved."""

from offline_prompts_learners.policies.base import (
    POLICY_FILE,
    FixedPolicy,
    OverPrompts,
    Predictor,
    TorchPolicy,
    UniformPolicy,
    load_policy,
)
from offline_prompts_learners.policies.networks import EmbeddingPolicy, NetworkPolicy, PerPromptPolicy
from offline_prompts_learners.policies.over_model import (
    EpsilonGreedyPolicy,
    SoftmaxPolicy,
    TwoStagePolicy,
    best_in_cluster,
)

__all__ = [
    "POLICY_FILE",
    "EmbeddingPolicy",
    "EpsilonGreedyPolicy",
    "FixedPolicy",
    "NetworkPolicy",
    "OverPrompts",
    "PerPromptPolicy",
    "Predictor",
    "SoftmaxPolicy",
    "TorchPolicy",
    "TwoStagePolicy",
    "UniformPolicy",
    "best_in_cluster",
    "load_policy",
]
