"""Gradient descent, written once: for policies, reward models, densities and stand-in generators."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from offline_prompts.progress import tracked
from offline_prompts_learners.modules import randomise

_PATIENCE = 5


def descend(
    module: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float, decay: float = 0.0, label: str | None = None
) -> Iterator[tuple[int, Tensor]]:
    """Takes AdamW steps on `loss()`, yielding each step's number and loss. A `label` shows a progress bar."""
    optimiser = torch.optim.AdamW(module.parameters(), rate, weight_decay=decay, fused=True)
    for step in tracked(range(1, steps + 1), label or "", bool(label)):
        with torch.enable_grad():
            optimiser.zero_grad()
            value = loss()
            value.backward()
        optimiser.step()
        yield step, value.detach()


def draw_rows(rows: Tensor, size: int, generator: torch.Generator) -> Tensor:
    return rows[torch.randint(len(rows), (size,), generator=generator)]


def draw_prompts(probs: Tensor, generator: torch.Generator, samples: int = 1) -> Tensor:
    """(b, samples) places in `probs`, drawn by them."""
    mass = probs.cumsum(1)
    draws = 1 - torch.rand(len(probs), samples, generator=generator).to(probs.device)
    return torch.searchsorted(mass, draws * mass[:, -1:])


def shuffled(n: int, generator: torch.Generator, device: torch.device) -> Tensor:
    return torch.randperm(n, generator=generator).to(device)


def hold_out(rows: Tensor, generator: torch.Generator, fraction: float = 0.15) -> tuple[Tensor, Tensor]:
    """(train, held-out) rows, with at most 10,000 held out."""
    rows = rows[shuffled(len(rows), generator, rows.device)]
    size = min(math.ceil(fraction * len(rows)), 10_000)
    return rows[min(size, len(rows) - 1) :], rows[:size]


@torch.no_grad()
def fit_network(
    module: nn.Module,
    loss: Callable[[Tensor], Tensor],
    train: Tensor,
    held_out: Tensor | None,
    generator: torch.Generator,
    steps: int | None = None,
    rate: float = 1e-2,
    decay: float = 0.1,
    fresh: nn.Module | None = None,
    judge: Callable[[Tensor], Tensor] | None = None,
    plateau: int = 0,
) -> int:
    """Minimises `loss(rows)` from a random start of `fresh`, by default the whole module, and keeps averaged weights.

    Given `held_out` rows, it keeps the weights that did best on them, by `judge` or else the loss, stops once they
    stall, but not within the first `plateau` checks, and returns their step.
    """
    randomise(module if fresh is None else fresh, generator)
    size = min(512, max(32, len(train) // 32))
    steps = min(6000, 100 * max(1, len(train) // size)) if steps is None else steps
    interval = min(150, max(10, 2 * len(train) // size))
    current = list(module.parameters())
    average = [tensor.clone() for tensor in current]
    best, best_step, lowest = [tensor.clone() for tensor in current], 0, math.inf
    judge = judge or loss
    if held_out is not None:
        lowest = float(judge(held_out))

    def swap() -> None:
        for tensor, other in zip(current, average, strict=True):
            tensor.data, other.data = other.data, tensor.data

    for step, _ in descend(module, lambda: loss(draw_rows(train, size, generator)), steps, rate, decay):
        if step % 2 == 0:
            for tensor, other in zip(current, average, strict=True):
                other.lerp_(tensor, max(8 / (step + 8), 1 / interval))
        if held_out is not None and step % interval == 0:
            swap()
            error = float(judge(held_out))
            swap()
            if error < lowest - 1e-3 * abs(lowest):
                best, best_step, lowest = [tensor.clone() for tensor in average], step, error
            elif step >= max(best_step + _PATIENCE * interval, plateau * interval):
                break
    for tensor, kept in zip(current, average if held_out is None else best, strict=True):
        tensor.copy_(kept)
    return steps if held_out is None else best_step
