"""Two steps that linear rivals and agents share."""

import numpy as np


def with_one(values: np.ndarray) -> np.ndarray:
    """The `values` with a last feature of 1, for the intercept."""
    return np.concatenate([values, np.ones((*values.shape[:-1], 1))], axis=-1)


def greedy_probs(means: np.ndarray) -> np.ndarray:
    """(n, n_prompts): each row's best prompts share its probability."""
    best = means == means.max(1, keepdims=True)
    return best / best.sum(1, keepdims=True)
