"""Sets of features, in the form that the joint model's blocks are products of."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from offline_prompts_learners.data import Data
from offline_prompts_learners.nn.layers import append_one, buffer
from offline_prompts_learners.nn.sampling import normal
from offline_prompts_learners.nn.scaling import Standardise
from offline_prompts_learners.saving import stored_as

_MAX_UNROTATED = 128  # More plain columns than this are taken for an embedding.
_BAND_GROWTH = 2  # Principal components share a variance in bands of 1, 1, 2, 4, 8 and so on.
_ROUNDING = 1e-6  # A component with less than this share of the first one's variance is not there.
_MAX_PARTS = 12
_SAMPLE_ROWS = 5000
_WAVES_PER_COLUMN = 16
_MAX_WAVES = 96
_FREQUENCY = 1.5  # In radians for each standard deviation: about one bump over a column's range.


@stored_as("Expansion")
class Expansion(nn.Module):
    """A context as the joint model's inputs: the standardised features x, then cos(x frequency + phase), then 1.

    These random Fourier features let a linear model bend. Each follows one column, or two.
    """

    def __init__(self, standardise: Standardise, frequency: Tensor, phase: Tensor) -> None:
        super().__init__()
        self.standardise = standardise
        self.frequency = buffer(frequency)
        self.phase = buffer(phase)
        self.dim = sum(frequency.shape) + 1

    @classmethod
    def of(cls, data: Data, rng: torch.Generator) -> Self:
        """With waves over the columns that vary and are no part of an embedding."""
        columns = torch.where(is_plain(data) & (data.obs.amax(0) > data.obs.amin(0)))[0].cpu()
        count = min(_MAX_WAVES, _WAVES_PER_COLUMN * len(columns))
        frequency = torch.zeros(data.obs.shape[1], count)
        if count:
            waves = torch.arange(count)
            frequency[columns[torch.randint(len(columns), (count,), generator=rng)], waves] = waves % 2.0
            frequency[columns[torch.randperm(len(columns), generator=rng)][waves // 2 % len(columns)], waves] = 1
        frequency = frequency.to(data.device) * _FREQUENCY * normal(frequency.shape, rng, data.device)
        return cls(data.obs_scaler, frequency, (2 * math.pi * torch.rand(count, generator=rng)).to(data.device))

    def forward(self, obs: Tensor) -> Tensor:
        """(b, dim)"""
        standard = self.standardise(obs)
        return append_one(torch.cat([standard, torch.addmm(self.phase, standard, self.frequency).cos_()], 1))


@dataclass(frozen=True, eq=False)
class Side:
    """Some inputs, of which the last is 1, times `basis` (inputs, d). They have a mean of 0 and a total variance of 1.

    If `ordered`, they are principal components, and so the last can be dropped.
    """

    name: str
    basis: Tensor
    band: Tensor  # (d,)
    ordered: bool = False
    is_category: bool = False

    @classmethod
    def constant(cls, inputs: Tensor) -> Self:
        """Just the 1."""
        basis = inputs.new_zeros(inputs.shape[1], 1)
        basis[-1] = 1
        return cls("", basis, torch.zeros(1, dtype=torch.long, device=inputs.device))

    @classmethod
    def of(cls, name: str, inputs: Tensor, columns: Tensor, scale: Tensor | None = None) -> list[Self]:
        """From those (k,) `columns` of a sample of the inputs. The list is empty if they do not vary.

        Without `scale` (k,), each is a feature in its own right. With it, they are one vector once multiplied by that.
        """
        sample = inputs[:, columns]
        varies = sample.amax(0) > sample.amin(0)
        if not varies.any():
            return []
        ordered = scale is not None or len(columns) > _MAX_UNROTATED
        if ordered:
            scale = sample.new_ones(len(columns)) if scale is None else scale / scale.max()
            variance, vectors = torch.linalg.eigh(torch.atleast_2d((sample * scale).double().T.cov(correction=0)))
            kept = variance > _ROUNDING * variance[-1].clamp_min(_ROUNDING)
            if not kept.any():
                return []
            own = (scale[:, None] * vectors[:, kept] / variance[kept].sum().sqrt()).flip(1).float()
            band = (torch.arange(1, own.shape[1] + 1).log2() / math.log2(_BAND_GROWTH)).ceil().long()
        else:
            own = torch.eye(len(columns), device=inputs.device)[:, varies] / varies.sum().sqrt()
            band = torch.arange(own.shape[1])
        basis = own.new_zeros(inputs.shape[1], own.shape[1]).index_copy_(0, columns, own)
        basis[-1] = -sample.mean(0) @ own
        return [cls(name, basis, band.to(inputs.device), ordered)]

    @property
    def width(self) -> int:
        return len(self.band)

    def first(self, width: int) -> Self:
        """No more than that many components, and at least one. Plain features are all kept."""
        width = max(1, width)
        if not self.ordered or width >= self.width:
            return self
        return replace(self, basis=self.basis[:, :width], band=self.band[:width])


def context_sides(data: Data, inputs: Tensor) -> list[Side]:
    """Each embedding, the user's plain features, the query's, and the waves. `inputs` are from an `Expansion`."""
    columns = torch.arange(inputs.shape[1] - 1, device=data.device)
    features, waves = columns.split([data.obs.shape[1], len(columns) - data.obs.shape[1]])
    sides = []
    for start, stop in data.logs.embedding_spans:
        name = "user text" if start < data.user_dim else "query text"
        sides += Side.of(name, inputs, columns[start:stop], data.obs_scaler.scale[start:stop].float())
    sides += Side.of("user", inputs, features[is_plain(data) & (features < data.user_dim)])
    sides += Side.of("query", inputs, features[is_plain(data) & (features >= data.user_dim)])
    if len(waves):
        # Less what a straight line in the features explains, so that the waves' evidence is for the bend alone.
        straight = append_one(inputs[:, features[is_plain(data)]]).double().cpu()
        slopes = torch.linalg.lstsq(straight, inputs[:, waves].double().cpu(), driver="gelsd").solution
        slopes = slopes.float().to(data.device)
        bent = inputs.clone()
        bent[:, waves] -= straight.float().to(data.device) @ slopes
        for side in Side.of("curves", bent, waves, torch.ones_like(waves, dtype=torch.float)):
            side.basis[torch.cat([features[is_plain(data)], columns[-1:] + 1])] -= slopes @ side.basis[waves]
            sides.append(side)
    return sides


def by_category(data: Data, side: Side, inputs: Tensor) -> list[Side]:
    """A side of plain features, cut into one for each one-hot category and one for the rest, unless those are many.

    Then each can show by itself that it matters, as in a group-by, however many others do not.
    """
    if side.ordered:
        return [side]
    columns = torch.where(side.basis[:-1].any(1))[0]
    values = data.obs[:: 1 + len(data) // _SAMPLE_ROWS, columns]
    is_binary = ((values == 0) | (values == 1)).all(0).tolist()
    categories: list[list[int]] = []
    for place in filter(is_binary.__getitem__, range(len(columns))):
        if (
            categories
            and categories[-1][-1] == place - 1
            and not values[values[:, place] == 1][:, categories[-1]].any()
        ):
            categories[-1].append(place)
        else:
            categories.append([place])
    parts = [*categories, [place for place, binary in enumerate(is_binary) if not binary]]
    if len(parts) > _MAX_PARTS:
        return [side]
    sides = [(part, one) for part in parts if part for one in Side.of(side.name, inputs, columns[part])]
    return [replace(one, is_category=part in categories) for part, one in sides]


def is_plain(data: Data) -> Tensor:
    """(obs_dim,) of bool: the features that are no part of an embedding."""
    plain = torch.ones(data.obs.shape[1], dtype=torch.bool, device=data.device)
    for start, stop in data.logs.embedding_spans:
        plain[start:stop] = False
    return plain
