"""Building blocks of every network here, and how networks are saved."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from offline_prompts.storage import load_arrays, save_arrays


class Stored(nn.Module):
    """A module that remembers its constructor's arguments, so that it can be rebuilt without pickle.

    Class names, argument order and tensor names are part of the policy format. A tensor argument is saved by its
    shape alone, so the constructor must keep it as a buffer.
    """

    kinds: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        Stored.kinds.setdefault(cls.__name__, cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        module.__dict__["_arguments"] = [list(args), kwargs]
        return module


def buffer(tensor: Tensor) -> Tensor:
    return nn.Buffer(tensor.clone())


def save_module(module: Stored, path: Path) -> None:
    places: dict[int, int] = {}
    specs: list[dict[str, Any]] = []

    def encode(value: Any) -> Any:
        if isinstance(value, Stored):
            if id(value) not in places:
                args, kwargs = value.__dict__["_arguments"]
                kwargs = {name: encode(argument) for name, argument in kwargs.items()}
                specs.append({"kind": type(value).__name__, "args": encode(args), "kwargs": kwargs})
                places[id(value)] = len(specs) - 1
            return {"module": places[id(value)]}
        if isinstance(value, Tensor):
            return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        if isinstance(value, list):
            return [encode(item) for item in value]
        if value is None or isinstance(value, str | int | float):
            return value
        raise ValueError(f"cannot save a policy that holds a {type(value).__name__}")

    encode(module)
    tensors = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    save_arrays(path, "policy", {name: t.detach().cpu().numpy() for name, t in tensors.items()}, {"modules": specs})


def load_module(path: Path) -> Any:
    arrays, details = load_arrays(path, "policy")
    modules: list[nn.Module] = []

    def decode(value: Any) -> Any:
        if isinstance(value, dict) and "module" in value:
            return modules[value["module"]]
        if isinstance(value, dict):
            return torch.zeros(value["shape"], dtype=getattr(torch, value["dtype"]))
        return [decode(item) for item in value] if isinstance(value, list) else value

    for spec in details["modules"]:
        if spec["kind"] not in Stored.kinds:
            raise ValueError(f"{path} holds a {spec['kind']}: import the module that defines it first")
        kwargs = {name: decode(value) for name, value in spec["kwargs"].items()}
        modules.append(Stored.kinds[spec["kind"]](*decode(spec["args"]), **kwargs))
    for name, tensor in itertools.chain(modules[-1].named_parameters(), modules[-1].named_buffers()):
        tensor.data.copy_(torch.tensor(arrays[name]))
    return modules[-1]


class Standardise(Stored):
    def __init__(self, mean: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.mean, self.scale = buffer(mean), buffer(scale)

    @classmethod
    def of(cls, values: Tensor, jointly: bool = False) -> Self:
        """With `jointly`, all columns share one scale, which keeps distances. Constant columns keep theirs."""
        mean = values.mean(0)
        scale = (values - mean).square().mean(0).sqrt()
        scale = torch.where(scale > 1e-6 * mean.abs(), scale, 0)
        scale = scale.square().mean().sqrt().expand_as(mean) if jointly else scale
        return cls(mean, torch.where(scale > 0, scale, mean.abs().clamp_min(1)))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.scale

    def undo(self, values: Tensor) -> Tensor:
        return values * self.scale + self.mean


class Dense(nn.Module):
    """A linear layer that starts at zero: `nn.Linear` would draw from the global random state."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(outputs, inputs)), nn.Parameter(torch.zeros(outputs))

    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.linear(values, self.weight, self.bias)


def mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (Dense(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def randomise(module: nn.Module, generator: torch.Generator) -> None:
    for layer in module.modules():
        if isinstance(layer, Dense):
            bound = max(1, layer.weight.shape[1]) ** -0.5
            for tensor in (layer.weight, layer.bias):
                tensor.data.copy_(torch.empty(tensor.shape).uniform_(-bound, bound, generator=generator))


def with_one(values: Tensor) -> Tensor:
    return nn.functional.pad(values, (0, 1), value=1.0)


def lookup(table: Tensor, prompts: Tensor) -> Tensor:
    """table[prompts], several times faster."""
    return table.index_select(0, prompts.flatten()).view(*prompts.shape, table.shape[1])


def by_query(query: Tensor) -> Tensor:
    """An order of the rows that puts equal queries together, for `match` to share their work."""
    return query.sum(1).argsort(stable=True)


def match(left: Tensor, query: Tensor, prompts: Tensor, right: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """(b, k) dot products of `left` (b, d) with `right(query, prompts)` (b or 1, k, d).

    Here and throughout, `prompts` holds indices, (1, k) if all rows share them and else (b, k).
    Where rows repeat a query, `right` runs once for it.
    """
    if len(prompts) == 1 and len(query) > 8:
        distinct, group = torch.unique(with_one(query), dim=0, return_inverse=True)
        if 2 * len(distinct) <= len(query):
            dots = left.new_empty(len(left), prompts.shape[1])
            members = group.argsort().split(group.bincount().tolist())
            for rows, vectors in zip(
                members, right(distinct[:, :-1], prompts).expand(len(distinct), -1, -1), strict=True
            ):
                dots[rows] = left[rows] @ vectors.T
            return dots
    vectors = right(query, prompts)
    if len(vectors) == 1:
        return left @ vectors[0].T
    return (left[:, None] * vectors).sum(-1) if vectors.shape[1] == 1 else (left[:, None] @ vectors.mT)[:, 0]
