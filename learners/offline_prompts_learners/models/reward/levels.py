"""Users, queries and ids that recur. A policy sees only features, so each is recognised by those."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from offline_prompts_learners.data import Data
from offline_prompts_learners.nn.layers import buffer
from offline_prompts_learners.saving import stored_as

_SAME = 1e-5  # In standard units, with an encoder's last digits to allow for. Stored policies depend on it.
_MAX_LEVELS = 100_000
_MIN_LEVELS = 3  # A column with two values is a feature like any other.
_RECURRING_SHARE = 0.05  # Of the rows, that must repeat an earlier one.
_MAX_COLUMNS = 4  # That get levels of their own, those with the most first.
_SAMPLE_ROWS = 50_000  # That columns are screened on.
_ALIKE = 1.02  # Two groupings are one if crossing them makes no more groups than this many times the fewer.


@stored_as("Levels")
class Levels(nn.Module):
    """Maps the columns of `obs` from `start` on to a level, or to `count` if they are none that was seen to recur.

    `probe` (columns, 2) projects those columns to two numbers. `keys` (2, count) has the levels', in the order of the
    first number, and `level` (count,) their labels.
    """

    def __init__(self, start: int, origin: Tensor, probe: Tensor, keys: Tensor, level: Tensor) -> None:
        super().__init__()
        self.start = start
        self.origin = buffer(origin)
        self.probe = buffer(probe)
        self.keys = buffer(keys)
        self.level = buffer(level)
        self.count = len(level)

    def forward(self, obs: Tensor) -> Tensor:
        """(b,)"""
        key = (obs[:, self.start : self.start + len(self.probe)].double() - self.origin) @ self.probe
        above = torch.searchsorted(self.keys[0], key[:, 0].contiguous())
        around = torch.stack([above - 1, above], 1).clamp(0, self.count - 1)
        distance, nearer = (self.keys[:, around] - key.T[:, :, None]).abs().amax(0).min(1, keepdim=True)
        return torch.where(distance < _SAME, self.level[around.gather(1, nearer)], self.count)[:, 0]


@dataclass(frozen=True, eq=False)
class Grouping:
    """Levels are numbered from the commonest down."""

    name: str  # "user", "query" or "id"
    levels: Levels | None  # None if a policy cannot tell them.
    of_row: Tensor  # (n,)
    rows: Tensor  # (count,): how many each has

    @classmethod
    def unseen(cls, labels: Tensor) -> Self | None:
        """From (n,) labels that are no feature, if they recur."""
        _, of_row, rows = labels.unique(return_inverse=True, return_counts=True)
        return cls("group", None, of_row, rows) if 1 < len(rows) <= (1 - _RECURRING_SHARE) * len(labels) else None


def find_groupings(data: Data) -> list[Grouping]:
    """The user's features as a whole, the query's, and single columns, where they recur and group rows differently."""
    width = data.obs.shape[1]
    wholes = [("user", 0, data.user_dim), ("query", data.user_dim, width)]
    # A text's embeddings and the length after them all group rows as its first column does.
    embedded = {column for start, stop in data.logs.embedding_spans for column in range(start + 1, stop + 1)}
    sample = data.obs[:: 1 + len(data) // _SAMPLE_ROWS]
    distinct = 1 + (sample.sort(0).values.diff(dim=0) != 0).sum(0)
    recurs = (distinct >= _MIN_LEVELS) & (distinct <= (1 - _RECURRING_SHARE) * len(sample))
    columns = [
        at for at in distinct.argsort(descending=True, stable=True).tolist() if recurs[at] and at not in embedded
    ]

    found: list[Grouping] = []
    labels: list[Tensor] = []  # Of the sample's rows, under each grouping so far.
    for name, start, stop in [*wholes, *(("id", column, column + 1) for column in columns)]:
        if start == stop or sum(one.name == "id" for one in found) == _MAX_COLUMNS:
            continue
        own = _keys(data, sample, start, stop)[0][:, 0].unique(return_inverse=True)[1]
        if not any(_alike(own, other) for other in labels) and (grouping := _grouping(data, name, start, stop)):
            found.append(grouping)
            labels.append(own)
    return found


def _keys(data: Data, obs: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor, Tensor]:
    """(n, 2) keys, then the origin and the probe that give them."""
    origin = data.obs_scaler.mean[start:stop].double()
    directions = torch.randn(stop - start, 2, generator=torch.Generator().manual_seed(0), dtype=torch.double)
    probe = (directions / directions.norm(dim=0)).to(data.device) / data.obs_scaler.scale[start:stop, None]
    # Summed in one order for every row, which a matrix product does not promise.
    keys = obs.new_zeros(len(obs), 2, dtype=torch.double)
    for column in range(stop - start):
        keys += (obs[:, start + column, None].double() - origin[column]) * probe[column]
    return keys, origin, probe


def _grouping(data: Data, name: str, start: int, stop: int) -> Grouping | None:
    keys, origin, probe = _keys(data, data.obs, start, stop)
    distinct, of_row, rows = keys[:, 0].unique(return_inverse=True, return_counts=True)
    if not _MIN_LEVELS <= len(distinct) <= (1 - _RECURRING_SHARE) * len(data):
        return None
    commonest = rows.argsort(descending=True, stable=True)[: min(_MAX_LEVELS, int((rows > 1).sum()))]
    kept, level = commonest.sort()
    example = torch.empty_like(rows).scatter_(0, of_row, data.rows)
    levels = Levels(start, origin, probe, keys[example[kept]].T.contiguous(), level)
    return Grouping(name, levels, levels(data.obs), rows[commonest])


def _alike(one: Tensor, other: Tensor) -> bool:
    crossed = len((one * (other.max() + 1) + other).unique())
    return crossed <= _ALIKE * (1 + int(min(one.max(), other.max())))
