"""Queries that recur, for which the sentence model remembers what each prompt really wrote."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from offline_prompts_learners.models.sentences.additive import random_effects, variance_components

_MAX_NUMBERS = 2**24  # In the memory, which is saved with a policy: 64 MB.
_MAX_QUERIES = 1024  # Every request is compared with each.
_FILLED = 0.25  # A query earns a table by having rows for this share of the prompts,
_FEW_QUERIES = 256  # or if there are no more queries than this,
_FEW_QUERIES_ROWS = 8  # by having this many rows.


class Distinct(NamedTuple):
    first_row: np.ndarray  # (distinct queries,)
    of_row: np.ndarray  # (n,)
    rows: np.ndarray  # (distinct queries,)


def distinct_queries(query: np.ndarray) -> Distinct:
    """Groups the rows of (n, query_dim) by their bytes."""
    rows = np.ascontiguousarray(np.pad(query, ((0, 0), (0, 1))))  # The extra column is for queries that have none.
    keys = rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
    return Distinct(*np.unique(keys, return_index=True, return_inverse=True, return_counts=True)[1:])


@dataclass(frozen=True)
class Recurring:
    """The queries that are worth a table. A cell is one of them with one prompt, numbered by query and then prompt."""

    first_row: Tensor  # (queries,): where each first comes
    rows: Tensor  # The rows that have one of them.
    cell: Tensor  # Each of those rows' cell.
    cell_rows: Tensor  # (queries * n_prompts, 1): each cell's number of rows
    coverage: float  # The chance that a new row like the logged ones falls in a cell that has rows.

    @classmethod
    def of(cls, label: Tensor, action: Tensor, n_prompts: int, dim: int) -> Self:
        """Rows of one query have the same (n,) `label`."""
        _, of_row, count = label.unique(return_inverse=True, return_counts=True)
        every_row = torch.arange(len(label), device=label.device)
        first_row = torch.zeros_like(count).scatter_reduce_(0, of_row, every_row, "amin", include_self=False)
        least_rows = _FILLED * n_prompts
        if len(count) <= _FEW_QUERIES:
            least_rows = min(least_rows, _FEW_QUERIES_ROWS)
        commonest = count.argsort(descending=True, stable=True)[: min(_MAX_QUERIES, _MAX_NUMBERS // (n_prompts * dim))]
        kept = commonest[count[commonest] >= least_rows]

        place = torch.full_like(count, -1)
        place[kept] = torch.arange(len(kept), device=label.device)
        rows = torch.where(place[of_row] >= 0)[0]
        cell = place[of_row[rows]] * n_prompts + action[rows]
        cell_rows = cell.bincount(minlength=len(kept) * n_prompts)[:, None]
        filled = int((cell_rows > 0).sum()) / max(len(cell_rows), 1)
        return cls(first_row[kept], rows, cell, cell_rows, filled * len(rows) / len(action))

    def shrunken_means(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's expected (len(rows), dim) `residual`, and the variance within cells.

        A cell is drawn to its query's mean, and an empty one has just that. Otherwise what is peculiar to a query
        would pass for a difference between the prompts that it has met and the others.
        """
        n_prompts = len(self.cell_rows) // len(self.first_row)
        query = self.cell // n_prompts
        of_query = random_effects(residual, query)[0]
        residual = residual - of_query[query]
        totals = residual.new_zeros(len(self.cell_rows), residual.shape[1]).index_add_(0, self.cell, residual)
        mean = totals / self.cell_rows.clamp_min(1)
        within, between = variance_components(residual, residual - mean[self.cell], int((self.cell_rows > 0).sum()))
        signal = self.cell_rows.clamp_min(1) * between
        return of_query.repeat_interleave(n_prompts, 0) + mean * signal / (signal + within), within.mean()
