"""Bayesian ridge regression whose penalties and noise are chosen by the evidence (MacKay's updates)."""

from typing import NamedTuple

import torch
from torch import Tensor


class Posterior(NamedTuple):
    mean: Tensor  # (problems, d)
    covariance: Tensor  # (problems, d, d)
    noise: float  # The variance of a target around its mean.
    penalty: Tensor  # (groups,) prior precisions


def ridge(
    gram: Tensor,
    moment: Tensor,
    square: float,
    n: int,
    group: Tensor,
    *,
    noise: float | None = None,
    start: Posterior | None = None,
    rounds: int = 8,
) -> Posterior:
    """Solves a stack of problems from X'X (problems, d, d), X'y (problems, d), y'y and their total number of rows.

    Weights with the same `group` (d,) share a prior precision. `noise` fixes the noise variance.
    """
    gram, moment = gram.double(), moment.double()
    floor = 1e-8 * square / n + 1e-30
    variance = noise or (start.noise if start else 0.5 * square / n + floor)
    size = group.bincount().double()
    penalty = start.penalty if start else size.clamp_min(1) * len(size) / variance
    for _ in range(rounds):
        covariance = torch.cholesky_inverse(torch.linalg.cholesky(gram / variance + penalty[group].diag()))
        mean = (covariance @ moment[:, :, None])[:, :, 0] / variance
        posterior = Posterior(mean, covariance, variance, penalty)
        determined = (1 - penalty[group] * covariance.diagonal(dim1=1, dim2=2)).sum(0)
        norm = torch.zeros_like(size).index_add_(0, group, mean.square().sum(0))
        # The half is a weak prior against a penalty running off to infinity on a few rows.
        penalty = (torch.zeros_like(size).index_add_(0, group, determined) + 0.5) / (norm + 0.5 * variance / n)
        error = square - float(2 * (mean * moment).sum() - (mean[:, None] @ gram @ mean[:, :, None]).sum())
        variance = noise or max(error / max(n - float(determined.sum()), 1), 1e-5 * square / n + floor)
    return posterior._replace(penalty=penalty)
