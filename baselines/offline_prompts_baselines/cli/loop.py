"""Commands for a policy in production."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from offline_prompts_baselines.cli.output import say, show_json, show_table, with_flags
from offline_prompts_baselines.cli.product import HELP, Encoder, Explore, Folder, Json, read_lines

ALARM = 3  # The exit status. 1 is a fault, and 2 a wrong flag.


def serve(
    policy: Annotated[Path | None, Argument(help="A folder made by learn. With --prompts it may come later.")] = None,
    log: Annotated[Path, Option(help="The folder for decisions and feedback.")] = Path("logs"),
    prompts: Annotated[Path | None, Option(help="A text file of prompts, one a line, to try at random.")] = None,
    control: Annotated[str | None, Option(help="The prompt that a holdout stays on, for monitor.")] = None,
    holdout: Annotated[float | None, Option(help="The holdout's share of the keys. [default: 0.1]")] = None,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs a token.")] = "127.0.0.1",
    port: int = 8000,
    token: Annotated[
        str | None, Option(envvar="OFFLINE_PROMPTS_TOKEN", help="What callers must send as a bearer token.")
    ] = None,
    explore: Explore = None,
    encoder: Encoder = None,
) -> None:
    """Choose prompts over HTTP, and log every decision and feedback."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # It is read on import.
    from offline_prompts_learners import product

    messages = logging.getLogger("offline_prompts.serve")
    messages.addHandler(logging.StreamHandler())
    messages.setLevel(logging.INFO)
    product.serve(
        policy,
        log=log,
        prompts=read_lines(prompts),
        control=control,
        holdout=holdout,
        host=host,
        port=port,
        token=token,
        explore=explore,
        encoder=encoder,
    )


def monitor(
    logs: Annotated[list[Path], Argument(help="The folders that serve logs to.")],
    version: Annotated[str | None, Option(help="The policy's version, or all. [default: the live one]")] = None,
    reward: Annotated[str | None, Option(help="A metric to take as the reward.")] = None,
    minimise: Annotated[bool | None, Option(help="Whether lower rewards are better.")] = None,
    cost: Annotated[list[str] | None, Option(help=HELP["cost"])] = None,
    guardrail: Annotated[list[str] | None, Option(help=HELP["guardrail"])] = None,
    missing_feedback: Annotated[str | None, Option(help=HELP["missing_feedback"])] = None,
    repeated_feedback: Annotated[str | None, Option(help=HELP["repeated_feedback"])] = None,
    json: Json = False,
) -> None:
    """Compare the live policy with the holdout. The exit status is 3 if it is clearly worse."""
    from offline_prompts_learners import product

    status = product.monitor(
        logs,
        version=version,
        reward=reward,
        minimise=minimise,
        cost=cost,
        guardrail=guardrail,
        missing_feedback=missing_feedback,
        repeated_feedback=repeated_feedback,
    )
    if json:
        show_json(dataclasses.asdict(status))
    else:
        say(f"Verdict: {status.verdict}. {status.summary}", "")
        header = ["outcome", "rows", "live", "holdout", "gain", "interval", "verdict"]
        title = f"{status.decisions:,} decisions, {status.held_out:,} of them held out"
        show_table(title, header, map(_row, [status.reward, *status.guardrails]))
        say(*map(with_flags, status.notes))
    if status.alarm:
        raise Exit(ALARM)


def _row(outcome: Any) -> list[Any]:
    means = ["" if value is None else f"{value:.3g}" for value in (outcome.live, outcome.holdout, outcome.gain)]
    interval = "" if outcome.lower is None else f"{outcome.lower:+.3g} to {outcome.upper:+.3g}"
    return [outcome.name, outcome.rows, *means, interval, outcome.verdict]


def ship(
    candidate: Folder, policy: Annotated[Path, Argument(help="The folder that is served.")], json: Json = False
) -> None:
    """Put a policy into the folder that is served, and keep the one that it replaces."""
    from offline_prompts_learners import product

    _show(product.ship(candidate, policy), policy, json)


def rollback(
    policy: Folder,
    to: Annotated[str | None, Option(help="Any version that the folder has held, or none.")] = None,
    json: Json = False,
) -> None:
    """Return a folder to its previous policy."""
    from offline_prompts_learners import product

    _show(product.rollback(policy, to), policy, json)


def _show(change: Any, policy: Path, json: bool) -> None:
    if json:
        return show_json(change._asdict())
    now = "no policy" if change.version is None else f"version {change.version}"
    say(f"{policy} now has {now}." + f" Version {change.replaced} is kept." * bool(change.replaced))
