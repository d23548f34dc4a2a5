"""The layers and tensor operations that every network here is made of."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

_MIN_ROWS_TO_GROUP = 8  # Finding equal queries among fewer rows costs more than it saves.


class Dense(nn.Module):
    """A linear layer that starts at zero: `nn.Linear` would draw from the global random state."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.linear(values, self.weight, self.bias)


def mlp(*sizes: int) -> nn.Sequential:
    """Dense layers from each size to the next, with SiLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [Dense(inputs, outputs), nn.SiLU()]
    return nn.Sequential(*layers[:-1])


def randomise(module: nn.Module, rng: torch.Generator) -> None:
    """Gives every dense layer in `module` the random start that `nn.Linear` has."""
    for layer in module.modules():
        if isinstance(layer, Dense):
            bound = max(1, layer.weight.shape[1]) ** -0.5
            for tensor in (layer.weight, layer.bias):
                tensor.data.copy_(torch.empty(tensor.shape).uniform_(-bound, bound, generator=rng))


def buffer(tensor: Tensor) -> Tensor:
    """A copy that a module saves and moves between devices, and does not train."""
    return nn.Buffer(tensor.clone())


def append_one(values: Tensor) -> Tensor:
    """(..., d) to (..., d + 1), for an intercept."""
    return nn.functional.pad(values, (0, 1), value=1.0)


def lookup(table: Tensor, prompts: Tensor) -> Tensor:
    """table[prompts] for a (n_prompts, d) table, several times faster."""
    return table.index_select(0, prompts.flatten()).view(*prompts.shape, table.shape[1])


def dot_with_table(left: Tensor, table: Tensor, prompts: Tensor) -> Tensor:
    """(b, k) dot products of `left` (b, d) with the rows of a (n_prompts, d) `table` at `prompts`."""
    if len(prompts) == 1:
        return left @ table.index_select(0, prompts[0]).T
    if prompts.shape[1] * table.shape[1] > len(table):
        return (left @ table.T).gather(1, prompts)
    return (lookup(table, prompts) * left[:, None]).sum(2)


def order_by_query(query: Tensor) -> Tensor:
    """(n,): an order of the rows that puts equal queries together, for `dot_with_prompts` to share their work."""
    return query.sum(1).argsort(stable=True)


def dot_with_prompts(
    left: Tensor, vectors_of: Callable[[Tensor, Tensor], Tensor], query: Tensor, prompts: Tensor
) -> Tensor:
    """(b, k) dot products of `left` (b, d) with `vectors_of(query, prompts)` (b or 1, k, d).

    Where most rows repeat a query, `vectors_of` runs once for each distinct one.
    """
    if len(prompts) == 1 and not query.shape[1]:
        return left @ vectors_of(query[:1], prompts)[0].T
    if len(prompts) == 1 and len(query) > _MIN_ROWS_TO_GROUP:
        distinct, group = torch.unique(query, dim=0, return_inverse=True)
        if len(distinct) <= len(query) / 2:
            vectors = vectors_of(distinct, prompts).expand(len(distinct), -1, -1)
            dots = left.new_empty(len(left), prompts.shape[1])
            for rows, shared in zip(rows_by_group(group, len(distinct)), vectors, strict=True):
                dots[rows] = left[rows] @ shared.T
            return dots
    vectors = vectors_of(query, prompts)
    if len(vectors) == 1:
        return left @ vectors[0].T
    if vectors.shape[1] == 1:
        return (left[:, None] * vectors).sum(-1)
    return (left[:, None] @ vectors.mT)[:, 0]


def rows_by_group(group: Tensor, groups: int) -> tuple[Tensor, ...]:
    """For each label from 0 to `groups` - 1, the places in `group` (n,) that have it."""
    return group.argsort(stable=True).split(group.bincount(minlength=groups).tolist())
