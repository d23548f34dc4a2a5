"""The target policy, whose value is being estimated, on the logged contexts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offline_prompts.bandit import Policy
from offline_prompts_learners.data import Data, Table, to_tensor
from offline_prompts_learners.evaluation.models import Models
from offline_prompts_learners.evaluation.row_policy import RowPolicy
from offline_prompts_learners.evaluation.support import Overlap


class Choices(NamedTuple):
    """What the policy does in b rows. One that is certain there lists only its (b, 1) choices."""

    rows: Tensor
    prompts: Tensor
    probs: Tensor

    def mean(self, values: Tensor) -> Tensor:
        """(..., b): the expectation of (..., b, k) values at `prompts`."""
        return (self.probs * values).sum(-1)


class TargetPolicy:
    """`policy` during one estimate, which goes through the rows in `chunks`. None is the uniform policy."""

    def __init__(self, policy: Policy | RowPolicy | None, data: Data, models: Models) -> None:
        self.policy = policy
        self.on_rows = policy if isinstance(policy, RowPolicy) else RowPolicy.of(policy, data.logs)
        self.data = data
        self.chunks = data.in_chunks()
        # The chunks in which it is epsilon-greedy, with their rows' first choices and the other prompts' probability.
        # Such policies are slow to ask, and their answers take little room.
        self._greedy: set[int] = set()
        self._best = torch.zeros_like(data.rows)[:, None]
        self._floor = torch.zeros(len(data), 1, device=data.device)
        self.overlap = self._overlap(models)
        self.unsupported = self.overlap.unsupported(models.study().cloned, models.study().explores)

    def expectation(self, table: Table) -> np.ndarray:
        """(n,): sum_a pi(a | x_i) table[i, a]"""
        return self.by_row(lambda choices: choices.mean(table(choices.rows, choices.prompts)))

    @torch.no_grad()
    def by_row(self, function: Callable[[Choices], Tensor]) -> np.ndarray:
        """(..., n), in the logs' order, from a function that gives (..., b) for each chunk."""
        # Filled in place: small results kept between large temporaries would stop the memory from being reused.
        values = np.empty(0)
        for chunk, rows in enumerate(self.chunks):
            part = function(self.choices(chunk)).cpu().numpy()
            if not chunk:
                values = np.empty((*part.shape[:-1], len(self.data)))
            values[..., rows.cpu().numpy()] = part
        return values

    def choices(self, chunk: int) -> Choices:
        """What the policy does in the rows of `chunks[chunk]`."""
        data = self.data
        rows = self.chunks[chunk]
        if chunk not in self._greedy:
            probs = to_tensor(self.on_rows.probs(rows.cpu().numpy()), data.device).float()
            floor = probs.amin(1, keepdim=True)
            if (probs > floor).sum(1).max() > 1:
                return Choices(rows, data.prompts, probs)
            self._greedy.add(chunk)
            self._best[rows] = probs.max(1, keepdim=True).indices
            self._floor[rows] = floor
        best = self._best[rows]
        floor = self._floor[rows]
        if not floor.any():
            return Choices(rows, best, torch.ones_like(floor))
        probs = floor.repeat(1, data.n_prompts).scatter_add_(1, best, 1 - floor * data.n_prompts)
        return Choices(rows, data.prompts, probs)

    def _overlap(self, models: Models) -> Overlap:
        def measure(choices: Choices) -> Tensor:
            weight = choices.mean(models.importance_weights()(choices.rows, choices.prompts))
            logging = models.logging()(choices.rows, choices.prompts)
            return torch.cat([weight[None], Overlap.by_row(choices.probs, logging, self.data)])

        return Overlap(*self.by_row(measure))
