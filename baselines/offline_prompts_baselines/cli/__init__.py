"""The `offline-prompts` command. Each subcommand imports what it needs, so that the rest start at once."""

import io
import os
import sys

import typer

from offline_prompts_baselines.cli import product, research
from offline_prompts_baselines.cli.output import printable, with_flags

app = typer.Typer(
    help="Learn which prompt to give a frozen LLM for each user, from logged feedback alone.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (product.inspect, product.learn, product.evaluate, product.choose, product.score):
    app.command()(command)
for tool in (research.demo, research.collect, research.build, research.bench):
    app.command()(tool)


def main() -> None:
    from offline_prompts.text.llm import GenerationError

    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app()
    except (ValueError, OSError, GenerationError) as error:
        sys.exit(f"error: {printable(' '.join(with_flags(error).splitlines()))}")
