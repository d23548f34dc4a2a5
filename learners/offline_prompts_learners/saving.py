"""Saving a network without pickle: its tensors, and each module's registered name and constructor arguments.

Those names, the order of the arguments and the tensors' names are the policy format. See docs/formats.md.
"""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from offline_prompts.fingerprint import Fingerprint
from offline_prompts.storage import load_arrays, save_arrays

Kind = TypeVar("Kind", bound=type[nn.Module])
REGISTRY: dict[str, type[nn.Module]] = {}


def stored_as(name: str) -> Callable[[Kind], Kind]:
    """Lets a class of module be saved under `name`, which must then never change. Subclasses need their own.

    The class must keep each constructor argument in an attribute of the same name, and a tensor in a buffer. What is
    saved is those attributes as they are at the time.
    """

    def register(kind: Kind) -> Kind:
        owner = REGISTRY.get(name, kind)
        # A class may replace itself, as when a notebook's cell runs again.
        if (owner.__module__, owner.__qualname__) != (kind.__module__, kind.__qualname__):
            raise ValueError(f"the stored name {name!r} is taken by {owner.__module__}.{owner.__qualname__}")
        REGISTRY[name] = kind
        return kind

    return register


def save_module(module: nn.Module, path: Path) -> None:
    """Writes the module and all that it holds to one file, atomically."""
    run = run if isinstance(run := getattr(module, "run", None), str) else None
    if _run_in(path) not in (None, run):
        raise ValueError(f"{path.parent} holds a policy from learn, which this would break: choose another folder")
    description = _Description()
    description.encode(module)
    tensors = itertools.chain(module.named_parameters(), module.named_buffers())
    arrays = {name: tensor.detach().cpu().numpy() for name, tensor in tensors}
    save_arrays(path, "policy", arrays, {"modules": description.modules, "run": run})


def _run_in(path: Path) -> str | None:
    """Of `learn`, if other files in the folder go only with this one. A missing or damaged file has none."""
    if not set(path.parent.glob(f"*{path.suffix}")) - {path}:
        return None
    try:
        return load_arrays(path, "policy")[1].get("run")
    except ValueError:
        return None


def load_module(path: Path) -> Any:
    """The module, on the CPU."""
    arrays, details = load_arrays(path, "policy")
    built: list[Any] = []
    for entry in details["modules"]:
        if entry["kind"] not in REGISTRY:
            raise ValueError(
                f"{path} holds a {entry['kind']}: define its class with @stored_as({entry['kind']!r}) first"
            )
        args = _decode(entry["args"], built)
        kwargs = {name: _decode(value, built) for name, value in entry["kwargs"].items()}
        built.append(REGISTRY[entry["kind"]](*args, **kwargs))
        if "fingerprint" in entry:
            built[-1].fingerprint = Fingerprint(*entry["fingerprint"])
    _fill_tensors(built[-1], arrays, path)
    if details.get("run"):
        built[-1].run = details["run"]
    return built[-1]


class _Description:
    """Modules as JSON data, each after those that it holds. One that is held twice is listed once."""

    def __init__(self) -> None:
        self.modules: list[dict[str, Any]] = []
        self._places: dict[nn.Module, int] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, list | nn.ModuleList):
            return [self.encode(item) for item in value]
        if isinstance(value, nn.Module):
            if value not in self._places:
                self._add(value)
            return {"module": self._places[value]}
        if isinstance(value, Tensor):
            return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        raise ValueError(f"cannot save a policy that holds a {type(value).__name__}")

    def _add(self, module: nn.Module) -> None:
        kind = type(module)
        name = next((name for name, registered in REGISTRY.items() if registered is kind), None)
        if name is None and kind.__module__.startswith(f"{__package__}."):
            raise ValueError(f"cannot save a policy that holds your own model or generator, in its {kind.__name__}")
        if name is None:
            raise ValueError(
                f"cannot save {kind.__module__}.{kind.__qualname__}: give the class a name with @stored_as"
            )
        arguments = {}
        for parameter in inspect.signature(kind).parameters:
            if not hasattr(module, parameter):
                raise ValueError(f"cannot save a {name}: it must keep its argument {parameter!r} as an attribute")
            value = getattr(module, parameter)
            _require_registered(value, module, parameter)
            arguments[parameter] = self.encode(value)
        entry: dict[str, Any] = {"kind": name, "args": [], "kwargs": arguments}
        if fingerprint := getattr(module, "fingerprint", None):
            entry["fingerprint"] = list(fingerprint)
        self._places[module] = len(self.modules)
        self.modules.append(entry)


def _require_registered(value: Any, module: nn.Module, parameter: str) -> None:
    """Only buffers, parameters and submodules have their tensors saved. Any other would come back as zeros."""
    parts = itertools.chain(module.buffers(), module.parameters(), module.modules())
    if isinstance(value, list):
        for item in value:
            _require_registered(item, module, parameter)
    elif isinstance(value, Tensor | nn.Module) and not any(value is part for part in parts):
        raise ValueError(f"cannot save a {type(module).__name__}: keep {parameter!r} in a buffer or a submodule")


def _decode(value: Any, built: list[nn.Module]) -> Any:
    """An argument. A tensor has only its shape until `_fill_tensors`."""
    if isinstance(value, list):
        return [_decode(item, built) for item in value]
    if not isinstance(value, dict):
        return value
    if "module" in value:
        return built[value["module"]]
    return torch.zeros(value["shape"], dtype=getattr(torch, value["dtype"]))


def _fill_tensors(module: nn.Module, arrays: dict[str, np.ndarray], path: Path) -> None:
    """A tensor that modules share has several names, and the file holds it under one of them."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    parameters = module.named_parameters(remove_duplicate=False)
    for name, tensor in itertools.chain(parameters, module.named_buffers(remove_duplicate=False)):
        names[tensor].append(name)
    for tensor, aliases in names.items():
        array = next((arrays[name] for name in aliases if name in arrays), None)
        if array is None or array.shape != tensor.shape:
            raise ValueError(f"{path} has no tensor {aliases[0]} of shape {tuple(tensor.shape)}")
        tensor.data.copy_(torch.tensor(array))
