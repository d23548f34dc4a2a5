"""The `offline-prompts` command. Each subcommand imports what it needs, so that the rest start at once."""

import io
import os
import sys
from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand

from offline_prompts_baselines.cli import loop, product, research
from offline_prompts_baselines.cli.output import printable, with_flags


class _Command(TyperCommand):
    """Refuses a flag that takes one value and is given several, of which Typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                raise ValueError(f"{option.opts[0]} is given {count} times, and takes one value")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Learn which prompt to give a frozen LLM for each user, from logged feedback alone.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (product.inspect, product.learn, product.evaluate, product.choose, product.score):
    app.command(cls=_Command)(command)
for step in (loop.serve, loop.ship, loop.monitor, loop.rollback):
    app.command(cls=_Command)(step)
for tool in (research.demo, research.collect, research.build, research.bench):
    app.command(cls=_Command)(tool)


def main() -> None:
    from offline_prompts.text.llm import GenerationError

    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app()
    except MemoryError:
        sys.exit("error: out of memory")
    except (ValueError, OSError, GenerationError) as error:
        sys.exit(f"error: {printable(' '.join(with_flags(error).splitlines()))}")
