"""Progress bars, on standard error so that they stay out of a command's output."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def tracked(items: Iterable[Item], label: str, shown: bool = True, total: int | None = None) -> Iterable[Item]:
    return track(items, label, total, console=Console(stderr=True)) if shown else items
