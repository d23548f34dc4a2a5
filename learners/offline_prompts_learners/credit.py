"""The estimators, as credit: each method's objective is mean_i sum_a pi(a | x_i) * credit[i, a].

Arrays are (rows, prompts), except the logged `reward`, its `propensity` and its prediction `q_logged`, (rows, 1).
Regression needs no function: its credit is the model's q(x_i, a). With E q(x_i, s') it is sentence regression.
"""

import torch
from torch import Tensor


def importance_weight(chosen: Tensor, propensity: Tensor) -> Tensor:
    """1[a = a_i] / pi0(a_i | x_i)"""
    return chosen / propensity


def cluster_weight(same_cluster: Tensor, logging: Tensor) -> Tensor:
    """1[c(a) = c(a_i)] / pi0(c(a_i) | x_i)"""
    return same_cluster / (same_cluster * logging).sum(1, keepdim=True).clamp_min(1e-30)


def kernel_weight(log_kernel: Tensor, log_density: Tensor) -> Tensor:
    """E K(s_i, s') / pi0(phi(s_i) | x_i), with s' ~ LLM(x_i, a). A sentence with no neighbours gets no weight."""
    return _exp(log_kernel - log_density.nan_to_num(neginf=torch.inf))


def log_marginal_density(log_kernel: Tensor, logging: Tensor) -> Tensor:
    """log pi0(phi(s_i) | x_i) = log sum_a pi0(a | x_i) E K(s_i, s')"""
    top = log_kernel.masked_fill(logging == 0, -torch.inf).amax(1, keepdim=True).clamp_(min=-1e30)
    return top + (_exp(log_kernel - top) * logging).sum(1, keepdim=True).log()


def clipped(weight: Tensor, probs: Tensor, limit: float | None) -> Tensor:
    """Scales each row so that the policy's weight on it, sum_a pi(a | x_i) weight[i, a], is at most `limit`."""
    return weight if limit is None else weight * (limit / (probs * weight).sum(1, keepdim=True)).clamp(max=1)


def weighted_reward(weight: Tensor, reward: Tensor) -> Tensor:
    """w[i, a] r_i: IS with the importance weight, and DSO with the kernel weight."""
    return weight * reward


def doubly_robust(q: Tensor, weight: Tensor, reward: Tensor, q_logged: Tensor, shrink: float = 1.0) -> Tensor:
    """q[i, a] + shrink w[i, a] (r_i - q_i): DR, POTEC or doubly robust DSO, according to the weight."""
    return q + weight * (shrink * (reward - q_logged))


def score_function(action: Tensor, probs: Tensor, payoff: Tensor) -> Tensor:
    """Credit whose gradient is payoff_i * grad log pi(a_i | x_i), for (rows, 1) actions drawn from the policy."""
    return torch.zeros_like(probs).scatter_(1, action, payoff / probs.gather(1, action))


def _exp(values: Tensor) -> Tensor:
    # Cut off in both tails: results that are denormal or underflow take a path that is many times slower.
    return torch.threshold_(values.clamp_(-41, 30).exp_(), 4e-18, 0)
