"""Blocks of a linear model's columns. None is ever written out as a matrix: each only multiplies.

Several problems are solved at once, so weights are (size, problems) and row values are (n, problems). In a block,
the mean over the rows of the sum of the squared columns is about 1. `band` (size,) labels weights that may have a
variance of their own.
"""

from typing import Protocol

import torch
from scipy import sparse
from torch import Tensor

_ROWS_AT_ONCE = 8192  # Few enough for the products to stay in the processor's cache.
_MAX_TILE = 256


class Block(Protocol):
    shape: tuple[int, int]  # Of its weights, as a table.
    band: Tensor

    def times(self, weights: Tensor) -> Tensor:
        """X w"""

    def transposed_times(self, values: Tensor) -> Tensor:
        """X' v"""

    def diagonal(self, row_weight: Tensor) -> Tensor:
        """(size,): that of X' diag(row_weight) X"""


class Product:
    """Every column of `left` (n, a) times every column of `right` (n, b). Each side comes with its columns' bands."""

    def __init__(self, left: Tensor, left_band: Tensor, right: Tensor, right_band: Tensor) -> None:
        self.shape = left.shape[1], right.shape[1]
        self.band = (left_band[:, None] * (right_band.max() + 1) + right_band).flatten()
        self._parts = list(zip(left.split(_ROWS_AT_ONCE), right.split(_ROWS_AT_ONCE), strict=True))
        # The wider side goes into the matrix product, which leaves less for the slower sum over the other.
        self._swapped = left.shape[1] < right.shape[1]
        if self._swapped:
            self._parts = [part[::-1] for part in self._parts]

    def times(self, weights: Tensor) -> Tensor:
        problems = weights.shape[1]
        table = weights.view(*self.shape, problems).permute((1, 2, 0) if self._swapped else (0, 2, 1)).flatten(1)
        return torch.cat(
            [((wide @ table).view(len(wide), problems, -1) * narrow[:, None]).sum(2) for wide, narrow in self._parts]
        )

    def transposed_times(self, values: Tensor) -> Tensor:
        return self._sum(values, power=1)

    def diagonal(self, row_weight: Tensor) -> Tensor:
        return self._sum(row_weight[:, None], power=2)[:, 0]

    def _sum(self, values: Tensor, power: int) -> Tensor:
        total = torch.zeros((), device=values.device)
        for part, rows in zip(self._parts, values.split(_ROWS_AT_ONCE), strict=True):
            wide, narrow = part if power == 1 else (side**power for side in part)
            total = total + wide.T @ (rows[:, :, None] * narrow[:, None]).flatten(1)
        table = total.view(len(total), values.shape[1], -1)
        return table.permute((2, 0, 1) if self._swapped else (0, 2, 1)).flatten(0, 1)


class ByLevel:
    """The columns of `features` (n, d), again for each of `levels` groups: a random effect, or a random slope.

    `level` (n,) has each row's group. A row with `levels` or more is in none.
    """

    def __init__(self, level: Tensor, levels: int, features: Tensor, feature_band: Tensor) -> None:
        self.shape = levels, features.shape[1]
        self.band = feature_band.repeat(levels)
        # Each group's rows are laid out in tiles of one height, so that a batched product serves all groups at once.
        rows = torch.where(level < levels)[0]
        rows = rows[level[rows].argsort(stable=True)]
        count = level[rows].bincount(minlength=levels)
        height = max(1, min(_MAX_TILE, len(rows) // levels // 2))
        tiles = (count + height - 1) // height
        padding = (tiles.cumsum(0) - tiles) * height - (count.cumsum(0) - count)
        slot = torch.arange(len(rows), device=level.device) + padding[level[rows]]
        slots = int(tiles.sum()) * height

        self._tile_level = torch.repeat_interleave(tiles)
        self._row_of_slot = level.new_zeros(slots).index_copy_(0, slot, rows)
        self._slot_of_row = torch.full_like(level, slots).index_copy_(0, rows, slot)
        laid_out = features.new_zeros(slots, features.shape[1]).index_copy_(0, slot, features[rows])
        self._tiles = laid_out.view(-1, height, features.shape[1])

    def times(self, weights: Tensor) -> Tensor:
        own = weights.view(*self.shape, -1).index_select(0, self._tile_level)
        by_slot = (self._tiles * own if self.shape[1] == 1 else self._tiles @ own).flatten(0, 1)
        return torch.nn.functional.pad(by_slot, (0, 0, 0, 1)).index_select(0, self._slot_of_row)

    def transposed_times(self, values: Tensor) -> Tensor:
        return self._sum(self._tiles, values)

    def diagonal(self, row_weight: Tensor) -> Tensor:
        return self._sum(self._tiles.square(), row_weight[:, None])[:, 0]

    def _sum(self, tiles: Tensor, values: Tensor) -> Tensor:
        laid_out = values.index_select(0, self._row_of_slot).view(*tiles.shape[:2], values.shape[1])
        by_tile = (tiles * laid_out).sum(1, keepdim=True) if self.shape[1] == 1 else tiles.mT @ laid_out
        total = values.new_zeros(*self.shape, values.shape[1])
        return total.index_add_(0, self._tile_level, by_tile).flatten(0, 1)


class Sparse:
    """The columns of a sparse (n, size) `matrix` of float32, on the CPU."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self.shape = matrix.shape[1], 1
        self.band = torch.zeros(matrix.shape[1], dtype=torch.long)
        self._matrix = matrix
        self._squares = matrix.power(2)

    def times(self, weights: Tensor) -> Tensor:
        return torch.from_numpy(self._matrix @ weights.numpy())

    def transposed_times(self, values: Tensor) -> Tensor:
        return torch.from_numpy(self._matrix.T @ values.numpy())

    def diagonal(self, row_weight: Tensor) -> Tensor:
        return torch.from_numpy(self._squares.T @ row_weight.numpy())
