"""The estimators. Each is a function from (policy, data, models) to per-row `Terms`, and `ESTIMATORS` names them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from offline_prompts_learners.data import Data
from offline_prompts_learners.evaluation.comparison import Comparison
from offline_prompts_learners.evaluation.models import Models
from offline_prompts_learners.evaluation.pooling import extrapolate_kernels, pool_by_rank, pool_by_sentence
from offline_prompts_learners.evaluation.target import TargetPolicy
from offline_prompts_learners.evaluation.terms import Terms
from offline_prompts_learners.models.reward.predictions import Predictions

Estimator = Callable[[TargetPolicy, Data, Models], Terms]

# Pooling trades bias for noise. These are effective sample sizes.
_ROWS_WITHOUT_POOLING = 100  # From here on, an interval is narrow enough to be worth having free of assumptions.
_ROWS_TO_POOL = 400  # No pooling goes further: the standard error is then a twentieth of the reward's spread.
_MAX_SHARE_OF_LOGS = 0.1  # Small logs would otherwise always be pooled.
_KERNEL_IS_SHARE = 0.25  # With no model to take up the bias, kernel IS does best with fewer.


def importance_sampling(policy: TargetPolicy, data: Data, models: Models) -> Terms:
    """mean(w r), with w = pi(a_i | x_i) / pi0(a_i | x_i)"""
    overlap = policy.overlap
    return Terms(
        direct=np.zeros(len(data)),
        weight=overlap.weight,
        residual=data.logs.reward,
        expected_square=overlap.expected_square,
        unsupported=policy.unsupported,
    )


def self_normalised(policy: TargetPolicy, data: Data, models: Models) -> Terms:
    """sum(w r) / sum(w)"""
    return replace(importance_sampling(policy, data, models), self_normalised=True)


def lower_bound(policy: TargetPolicy, data: Data, models: Models) -> Terms:
    """Importance sampling, with bounds that hold at any sample size."""
    return replace(importance_sampling(policy, data, models), interval="log_smoothing")


def direct_method(policy: TargetPolicy, data: Data, models: Models) -> Terms:
    """mean(sum_a pi(a | x_i) q(x_i, a))"""
    direct = data.in_reward_units(policy.expectation(models.reward()))
    return Terms(direct=direct, weight=np.ones(len(data)), residual=np.zeros(len(data)), interval="direct")


def doubly_robust(policy: TargetPolicy, data: Data, models: Models) -> Terms:
    """The direct method, plus importance sampling of the model's errors."""
    return _with_model(importance_sampling(policy, data, models), policy, data, models.reward())


def self_normalised_dr(policy: TargetPolicy, data: Data, models: Models) -> Terms:
    """Doubly robust, with the weights scaled to a mean of 1, and the model scaled to fit the rewards."""
    return _with_model(self_normalised(policy, data, models), policy, data, models.calibrated_reward())


def cluster(policy: TargetPolicy, data: Data, models: Models) -> Terms:
    """OffCEM: doubly robust, with the weights of POTEC."""
    weight = policy.expectation(models.cluster_weights())
    return replace(doubly_robust(policy, data, models), weight=weight, expected_square=0.0)


def kernel_is(policy: TargetPolicy, data: Data, models: Models) -> Terms:
    """Self-normalised importance sampling, with the weights of DSO."""
    plain = self_normalised(policy, data, models)
    pooled = [
        replace(plain, weight=weight, expected_square=square)
        for weight, square in pool_by_sentence(policy, data, models)
    ]
    return _up_to(_KERNEL_IS_SHARE * _scaled(_ROWS_TO_POOL, data), pooled, data)[-1]


def kernel_dr(policy: TargetPolicy, data: Data, models: Models) -> Terms:
    """Self-normalised and doubly robust, with the weights of DSO."""
    pooled = extrapolate_kernels(self_normalised_dr(policy, data, models), policy, data, models)
    return _up_to(_scaled(_ROWS_TO_POOL, data), pooled, data)[-1]


def auto(policy: TargetPolicy, data: Data, models: Models) -> Terms:
    """Self-normalised and doubly robust. With few rows to go on, it pools as far as that narrows the interval."""
    plain = replace(self_normalised_dr(policy, data, models), method="sndr")
    if Comparison([plain], data).effective_rows >= _scaled(_ROWS_WITHOUT_POOLING, data):
        return plain
    if (scores := policy.on_rows.scores) is not None:
        pooled = pool_by_rank(plain, policy, scores, data, models)
    elif data.logs.sentence_embedding is not None and models.selection().sentences_suffice:
        pooled = extrapolate_kernels(plain, policy, data, models)
    else:
        return plain

    def half_width(terms: Terms) -> float:
        """From the weights and the residuals' overall spread, so that no lucky row sways the choice."""
        rows = Comparison([terms], data).effective_rows
        if rows <= 2:
            return np.inf
        return 2 * np.sqrt(plain.residual.var() / (rows - 1) + terms.unexplained) + terms.extrapolated

    return min(_up_to(_scaled(_ROWS_TO_POOL, data), [plain, *pooled], data), key=half_width)


ESTIMATORS: dict[str, Estimator] = {
    "auto": auto,
    "direct": direct_method,
    "is": importance_sampling,
    "snips": self_normalised,
    "dr": doubly_robust,
    "sndr": self_normalised_dr,
    "cluster": cluster,
    "kernel_is": kernel_is,
    "kernel_dr": kernel_dr,
    "lower_bound": lower_bound,
}


def _with_model(terms: Terms, policy: TargetPolicy, data: Data, predictions: Predictions) -> Terms:
    """Residuals are from q(x_i, a_i). From the logged sentence, they would miss the sentence model's own errors."""
    direct = data.in_reward_units(policy.expectation(predictions))
    return replace(
        terms, direct=direct, residual=data.logs.reward - data.in_reward_units(predictions.at_logged_prompts())
    )


def _up_to(rows: float, pooled: list[Terms], data: Data) -> list[Terms]:
    """From the narrowest to the first that has an effective sample size of `rows`."""
    enough = (place for place, terms in enumerate(pooled) if Comparison([terms], data).effective_rows >= rows)
    return pooled[: next(enough, len(pooled)) + 1]


def _scaled(rows: int, data: Data) -> float:
    return min(rows, _MAX_SHARE_OF_LOGS * len(data))
