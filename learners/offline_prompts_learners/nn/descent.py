"""Gradient descent, written once: for policies, reward models, densities and sentence models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from offline_prompts_learners.nn.sampling import draw_rows

Loss = Callable[[Tensor], Tensor]  # From (b,) rows to a number.

_BATCHES_PER_PASS = 32  # Small logs need small batches, to get enough steps out of a pass.
_BATCH_SIZES = (32, 512)  # Below these, overhead rules. Above, a step is no less noisy for its cost.
_MAX_PASSES = 100
_MAX_STEPS = 6000  # Bounds the time on large logs.
_PASSES_PER_CHECK = 2
_STEPS_PER_CHECK = (10, 150)
_PATIENCE = 5  # Checks without progress before training stops.
_PROGRESS = 1e-3  # The least relative fall in the held-out error that counts as progress.
_LARGE_BLOCK = 30 * 2**20  # Bytes: just under the 32 MB up to which glibc adapts.
_AVERAGED_SHARE = 0.25  # Of the steps so far. The early ones are too far from the fit to be worth keeping.
_STEPS_PER_AVERAGE = 2  # Neighbouring steps differ little, and averaging has a cost.


class AdamW:
    """PyTorch's fused AdamW with its default moments.

    It calls the functional form, since building a `torch.optim.AdamW` imports the compiler, which takes a second.
    """

    def __init__(self, module: nn.Module, learning_rate: float, weight_decay: float = 0.0) -> None:
        _keep_freed_memory()
        self.parameters = [tensor for tensor in module.parameters() if tensor.numel()]
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self._means = [torch.zeros_like(tensor) for tensor in self.parameters]
        self._squares = [torch.zeros_like(tensor) for tensor in self.parameters]
        self._counts = [tensor.new_zeros(()) for tensor in self.parameters]

    def step(self, loss: Callable[[], Tensor], max_norm: float | None = None) -> Tensor:
        """One step down `loss()`, which it returns. A gradient that is longer than `max_norm` is cut to that."""
        with torch.enable_grad():
            value = loss()
            gradients = torch.autograd.grad(value, self.parameters, materialize_grads=True)
        with torch.no_grad():
            if max_norm is not None:
                share = (max_norm / nn.utils.get_total_norm(gradients)).clamp(max=1)
                gradients = tuple(gradient * share for gradient in gradients)
            adamw(
                list(self.parameters),
                [gradient.contiguous() for gradient in gradients],
                self._means,
                self._squares,
                [],
                self._counts,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self.learning_rate,
                weight_decay=self.weight_decay,
                eps=1e-8,
                maximize=False,
            )
        return value.detach()


@dataclass(frozen=True)
class EarlyStopping:
    """Keeps the weights with the lowest `error` on the held-out `rows`. It makes at least `min_checks` checks."""

    rows: Tensor
    error: Loss
    min_checks: int = 0


@torch.no_grad()
def fit_network(
    module: nn.Module,
    loss: Loss,
    rows: Tensor,
    rng: torch.Generator,
    stopping: EarlyStopping | None = None,
    steps: int | None = None,
    learning_rate: float = 1e-2,
    weight_decay: float = 0.1,
) -> int:
    """Minimises `loss` over batches of `rows`, and leaves `module` with a moving average of its weights.

    Returns the number of steps behind those weights, which is 0 if `stopping` found nothing better than the start.
    """
    batch_size = _clamp(len(rows) // _BATCHES_PER_PASS, _BATCH_SIZES)
    check_every = _clamp(_PASSES_PER_CHECK * len(rows) // batch_size, _STEPS_PER_CHECK)
    if steps is None:
        steps = min(_MAX_STEPS, _MAX_PASSES * max(1, len(rows) // batch_size))

    optimiser = AdamW(module, learning_rate, weight_decay)
    with _as_one_vector(optimiser.parameters) as weights:
        live = nn.ParameterList([weights])
        averager = AveragedModel(live, multi_avg_fn=partial(_moving_average, check_every))
        (average,) = averager.parameters()
        best = None if stopping is None else _Best(weights, stopping)
        for step in range(1, steps + 1):
            optimiser.step(lambda: loss(draw_rows(rows, batch_size, rng)))
            if step % _STEPS_PER_AVERAGE == 0:
                averager.update_parameters(live)
            if best is not None and step % check_every == 0:
                best.consider(average, step)
                if step >= max(best.step + _PATIENCE * check_every, best.stopping.min_checks * check_every):
                    break
        weights.copy_(average if best is None else best.weights)
    return steps if best is None else best.step


class _Best:
    """The weights that have done best on the held-out rows so far, and their step. `live` is the network's own."""

    def __init__(self, live: Tensor, stopping: EarlyStopping) -> None:
        self.live = live
        self.stopping = stopping
        self.weights = live.clone()
        self.step = 0
        self.error = float(stopping.error(stopping.rows))

    def consider(self, candidate: Tensor, step: int) -> None:
        current = self.live.clone()
        self.live.copy_(candidate)
        error = float(self.stopping.error(self.stopping.rows))
        self.live.copy_(current)
        if error < self.error - _PROGRESS * abs(self.error):
            self.weights = candidate.clone()
            self.step = step
            self.error = error


@contextmanager
def _as_one_vector(parameters: list[nn.Parameter]) -> Iterator[Tensor]:
    """Makes the parameters views of one vector, so that averaging or copying them all is one operation."""
    vector = nn.utils.parameters_to_vector(parameters)
    nn.utils.vector_to_parameters(vector, parameters)
    yield vector
    for parameter in parameters:
        parameter.data = parameter.data.clone()


def _moving_average(longest: int, averages: Any, weights: Any, updates: Tensor | int) -> None:
    """An exponential average over about the last share of the updates, and at most the last `longest`."""
    span = min(1 + (int(updates) + 1) * _AVERAGED_SHARE, longest)
    get_ema_multi_avg_fn(decay=1 - 1 / span)(averages, weights, updates)


def _keep_freed_memory() -> None:
    """Frees one large block, which is never touched and so costs nothing.

    glibc hands freed memory back to the system until it has seen a larger block freed: see M_MMAP_THRESHOLD in
    mallopt(3). Each step would fault its tables in again, which can take as long as the arithmetic.
    """
    torch.empty(_LARGE_BLOCK, dtype=torch.uint8)


def _clamp(value: int, bounds: tuple[int, int]) -> int:
    return min(max(value, bounds[0]), bounds[1])
