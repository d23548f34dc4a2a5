"""The paper's two estimates of the logging policy's marginal density, pi0(phi(s_i) | x_i), as (n, 1) logarithms."""

from collections.abc import Callable

import torch
from torch import Tensor

from offline_prompts.bandit import chunks
from offline_prompts_learners.descent import draw_prompts, fit_network, hold_out
from offline_prompts_learners.modules import mlp
from offline_prompts_learners.problem import Problem

# The kernel between each row's logged sentence and a fresh sentence of the given prompt.
Similarity = Callable[[Tensor, Tensor], Tensor]


def by_monte_carlo(problem: Problem, similarity: Similarity, samples: int) -> Tensor:
    """The mean kernel value over `samples` sentences that the logging policy might have produced for the row."""
    density = problem.obs.new_empty(len(problem.rows), 1)
    for rows in problem.in_chunks():
        action = draw_prompts(problem.logging(rows, problem.prompts), problem.torch_rng, samples)
        values = similarity(rows.repeat_interleave(samples), action.flatten())
        density[rows] = values.view(len(rows), samples).mean(1, keepdim=True)
    return density.log()


@torch.no_grad()
def by_network(problem: Problem, similarity: Similarity, sentence: Tensor) -> Tensor:
    """A network's least-squares fit to such kernel values, from context and sentence."""
    target = by_monte_carlo(problem, similarity, 16).exp()
    scale = target.mean().clamp_min(1e-30)
    features = torch.cat([problem.inputs(problem.obs), sentence], 1)
    net = mlp(features.shape[1], 64, 1).to(problem.device)

    def loss(rows: Tensor) -> Tensor:
        return (net(features[rows]).exp() - target[rows] / scale).square().mean()

    fit_network(net, loss, *hold_out(problem.rows, problem.torch_rng), problem.torch_rng)
    return torch.cat([net(features[part]) for part in chunks(len(features), 64)]) + scale.log()
