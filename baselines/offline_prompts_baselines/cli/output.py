"""Printing. Logged text must not be taken for markup or terminal codes."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import typer


def printable(text: Any) -> str:
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", lambda match: repr(match[0])[1:-1], str(text)
    )


def with_flags(message: object) -> str:
    """The library's messages name its settings, as `join_on=` or `force=True`. Here they are flags."""
    return re.sub(r"`([a-z_]+)=(?:True)?`", lambda match: "--" + match[1].replace("_", "-"), str(message))


def say(*lines: Any) -> None:
    for line in lines:
        typer.echo(printable(line))


def show_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2, default=str))


def show_table(title: str, header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*map(printable, header), title=title, title_justify="left", box=None)
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table, "")
