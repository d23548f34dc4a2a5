"""The logging policies of the paper's experiments."""

from typing import Any

import offline_prompts as op
from offline_prompts_learners import OnlinePG, RewardModel, SoftmaxPolicy

_OWN_SEEDS = 10_000  # So that what a policy learned from is not what it then logs under the same seed.


def regression_logging(env: Any, beta: float = 1.0, rows: int = 10_000, seed: int = 0) -> SoftmaxPolicy:
    """The synthetic benchmark's (section 6.1): a softmax of a reward network, fitted on `rows` uniform rounds."""
    earlier = op.collect(env, rows, seed=_OWN_SEEDS + seed)
    return SoftmaxPolicy(RewardModel().fit(earlier, seed=seed), beta)


def online_logging(env: Any, beta: float = 0.2, seed: int = 0) -> SoftmaxPolicy:
    """The movie benchmark's: a softmax of the logits of a policy that was trained online."""
    return SoftmaxPolicy(OnlinePG(seed=_OWN_SEEDS + seed).fit(env), beta)
