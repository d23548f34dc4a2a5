"""Commands for a team's own logs."""

import dataclasses
import functools
import shlex
import sys
from collections.abc import Callable
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from offline_prompts_baselines.cli.output import printable, say, show_json, show_table, with_flags

Logs = Annotated[list[Path], Argument(help="CSV, TSV, JSON, Parquet or xlsx files; folders or patterns of them; or -.")]
Folder = Annotated[Path, Argument(help="A folder made by learn.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Control = Annotated[str | None, Option(help="The prompt that runs now, as the baseline.")]
Against = Annotated[Path | None, Option(help="The policy that runs now, as the baseline: a folder made by learn.")]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]
Explore = Annotated[float | None, Option(help="Explore just this share of requests, uniformly.")]
Encoder = Annotated[str | None, Option(help="The text encoder's folder, if it has moved.")]

_PROMPTS_SHOWN = 10
_COLUMNS = {
    "reward": "The column of rewards: numbers, true and false, or up and down. [default: reward]",
    "propensity": "The column with each logged prompt's probability. [default: propensity]",
    "sentence": "The column of generated text. [default: sentence]",
    "user_id": "The column that tells which rows are one user's. [default: user_id]",
    "time": "The column that says when, or none. [default: time, timestamp, created_at, start_time or date]",
    "allowed": "The column that lists the prompts each row could have had. [default: allowed]",
    "trials": "The column of impressions, if each row's reward counts the clicks among them.",
    "weight": "The column that says how many requests each row stands for, in a log that was thinned.",
    "join_on": "The key shared with the feedback: COLUMN, or LOGS_COLUMN=FEEDBACK_COLUMN.",
    "missing_feedback": "What a row without feedback means: zero or drop.",
    "repeated_feedback": "How to combine several scores for one row: mean, sum, max or last.",
}
_REPEATABLE = {
    "prompt": "The column of prompts, as strings or ids; repeatable, as for name and version. [default: prompt]",
    "where": "COLUMN=VALUE or COLUMN!=VALUE: the rows, or the feedback, to keep; repeatable.",
    "feedback": "A second table that holds the rewards; repeatable.",
    "cost": "COLUMN=PRICE: charge that much reward for each unit of the column; repeatable.",
    "guardrail": "A column that must not get clearly worse; repeatable. Add =lower or =higher for what is better.",
}
HELP = _COLUMNS | _REPEATABLE
_MINIMISE = "Whether lower rewards are better. [default: only for names like cost, latency and error]"
_FEATURES = {
    "user": "A column or pattern of user attributes; repeatable. [default: user_*]",
    "query": "A column or pattern that describes the query; repeatable. [default: query, query_*]",
    "category": "A feature to read as categories; repeatable.",
    "text": "A feature to read as text; repeatable.",
}


def _with_columns(features: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Shows a command's `**columns` to Typer as options."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        kinds: Any = [(_COLUMNS, str | None), (_REPEATABLE | (_FEATURES if features else {}), list[str] | None)]
        kinds.append(({"minimise": _MINIMISE}, bool | None))
        options = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, Option(help=text)])
            for group, kind in kinds
            for name, text in group.items()
        ]
        own = signature(command)
        wrapper = functools.wraps(command)(lambda **given: command(**given))
        wrapper.__signature__ = own.replace(parameters=[*list(own.parameters.values())[:-1], *options])  # type: ignore[attr-defined]
        return wrapper

    return decorate


@_with_columns(features=True)
def inspect(logs: Logs, json: Json = False, **columns: Any) -> None:
    """Show how a table of logs is understood, and check it."""
    from offline_prompts.tables.inspection import inspect_logs

    found = inspect_logs(logs, **columns)
    if "export" in found:
        found["command"] = _command(found["logs"], found["settings"])
    if json:
        return show_json(found)
    if "export" in found:
        say(f"These are {found['export']}. To learn from them, run:", "", found["command"], "")
    if "rows" not in found:
        return say(*map(with_flags, found["notes"]))
    fewest, most = found["rows_per_prompt"]
    say(f"{found['rows']} rows; {found['prompts']} prompts, with {fewest} to {most} rows each")
    say(f"Reward: {found['reward_type']}, mean {found['mean_reward']:.4g}")
    if found["propensity_range"]:
        say("Propensities: from {:.3g} to {:.3g}".format(*found["propensity_range"]))
    say(f"Goal: {'minimise' if found['goal']['minimise'] else 'maximise'} it")
    say("Columns: " + ", ".join(f"{role} = {name}" for role, name in found["columns"].items()), "")
    show_table(
        "Features", ["column", "role", "kind", "missing"], [list(feature.values()) for feature in found["features"]]
    )
    say(f"Unused: {', '.join(found['unused']) or 'none'}", *map(with_flags, found["notes"]))


def _command(logs: list[str], settings: dict[str, Any]) -> str:
    listed = {name: given if isinstance(given, list) else [given] for name, given in settings.items()}
    flags = []
    for name, values in listed.items():
        flag = f"--{name.replace('_', '-')}"
        flags += [word for value in values for word in ([flag] if value is True else [flag, str(value)])]
    return shlex.join(["offline-prompts", "learn", *logs, *flags, "--out", "policy"])


@_with_columns(features=True)
def learn(
    logs: Logs,
    out: Annotated[Path, Option(help="The folder for the policy and its report.")],
    prompts: Annotated[Path | None, Option(help="A text file of candidate prompts, one a line.")] = None,
    retired: Annotated[list[str] | None, Option(help="A prompt to learn from and never serve; repeatable.")] = None,
    control: Control = None,
    against: Against = None,
    encoder: Annotated[str | None, Option(help="The text encoder: a name on the model hub, or a folder.")] = None,
    explore: Annotated[
        float | None, Option(help="Explore just this share of requests, uniformly. [default: where the doubt is]")
    ] = None,
    seed: int = 0,
    force: Force = False,
    json: Json = False,
    **columns: Any,
) -> None:
    """Learn a policy, with a report on whether to ship it."""
    from offline_prompts_learners import product

    columns |= {"encoder": encoder} if encoder else {}
    columns |= {"prompts": read_lines(prompts), "retired": retired, "control": control, "against": against}
    learned = product.learn(logs, out, explore=explore, seed=seed, force=force, **columns)
    report = learned.report
    best = learned.chooser.prompts[learned.report.best_single]
    if json:
        in_words = {"summary": learned.summary, "notes": learned.notes}
        versions = {"version": learned.chooser.version, "replaced": learned.replaced}
        return show_json(_as_json(report) | {"best_single": best} | versions | in_words)
    others = {f"the best single prompt ({best[:60]!r})": report.gain_over_best_single} if report.personalised else {}
    _summary(report, learned.summary, learned.notes, others)
    say(f"Version {learned.chooser.version}. Policy and report: {out / 'report.html'}")
    if learned.replaced is not None:
        say(f"It has replaced version {learned.replaced}, whatever the verdict. To undo that, run:")
        say(shlex.join(["offline-prompts", "rollback", str(out), "--to", learned.replaced]))


@_with_columns(features=False)
def evaluate(
    policy: Folder,
    logs: Logs,
    control: Control = None,
    against: Against = None,
    seed: int = 0,
    json: Json = False,
    **columns: Any,
) -> None:
    """Estimate a saved policy's gain on newer logs."""
    from offline_prompts_learners.product import evaluate_logs

    assessment = evaluate_logs(policy, logs, control=control, against=against, seed=seed, **columns)
    if json:
        return show_json(_as_json(assessment))
    _summary(assessment, assessment.summary, assessment.notes, {})


def choose(
    policy: Folder,
    requests: Annotated[Path, Argument(help="A table with the feature columns that the policy learned from.")],
    out: Annotated[Path | None, Option(help="Write this table instead of printing CSV.")] = None,
    allowed: Annotated[str | None, Option(help="The column that lists each request's prompts.")] = None,
    key: Annotated[str | None, Option(help="A column, such as the user's id, whose values keep their prompts.")] = None,
    explore: Explore = None,
    seed: int | None = None,
    encoder: Encoder = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Add a prompt and its propensity to each request."""
    from offline_prompts_learners import product

    check_new(out, force)
    chosen = product.choose(policy, requests, allowed=allowed, key=key, explore=explore, seed=seed, encoder=encoder)
    _deliver(chosen, out, json)


def score(
    policy: Folder,
    drafts: Annotated[Path, Argument(help="A table of the sentences that new prompts wrote.")],
    out: Annotated[Path | None, Option(help="Write this table instead of printing CSV.")] = None,
    sentence: Annotated[str | None, Option(help="The column of sentences. [default: as in the logs]")] = None,
    by: Annotated[str | None, Option(help="Rank the values of this column, such as prompt, by their mean.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Predict the reward of sentences that no user has seen."""
    from offline_prompts_learners import product

    check_new(out, force)
    _deliver(product.score(policy, drafts, sentence=sentence, by=by), out, json)


def _deliver(table: Any, out: Path | None, json: bool) -> None:
    from offline_prompts.tables.writing import spreadsheet_safe, write_table

    if out is not None:
        write_table(table, out)
    if json:
        print(table.to_json(orient="records", double_precision=15, date_format="iso"))
    elif out is None:
        safe = spreadsheet_safe(table)
        if sys.stdout.isatty():  # A program at the end of a pipe gets every character.
            safe = safe.map(printable, na_action="ignore").rename(columns=printable)
        safe.to_csv(sys.stdout, index=False)


def check_new(out: Path | None, force: bool) -> None:
    if out is not None and out.exists() and not force:
        raise ValueError(f"{out} exists: pass --force to replace it")
    if out is not None:
        from offline_prompts.storage import check_writable

        check_writable(out)


def read_lines(path: Path | None) -> list[str] | None:
    try:
        return None if path is None else [line for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    except UnicodeError:
        raise ValueError(f"{path} is not utf-8 text: save it as UTF-8") from None


def _as_json(result: Any) -> dict[str, Any]:
    prompts = result.prompts.reset_index().astype(object)
    return dataclasses.asdict(result) | {"prompts": prompts.where(prompts.notna(), None).to_dict("records")}


def _rounded(value: float) -> str:
    return f"{round(value, 15) + 0:.3g}"


def _summary(result: Any, summary: list[str], notes: list[str], others: dict[str, Any]) -> None:
    say(f"Verdict: {result.verdict}. {summary[0]}", *summary[1:])
    for name, gain in ({f"the baseline (at {result.baseline_value:.3g})": result.gain} | others).items():
        say(f"Gain over {name}: {gain.value:+.3g}, 95% interval {gain.lower:+.3g} to {gain.upper:+.3g}")
    best = result.prompts.dropna(subset="value").sort_values("lift", ascending=False).head(_PROMPTS_SHOWN)
    rows = [
        (row.Index[:60], row.rows, row.rated, _rounded(row.value), f"{_rounded(row.lower)} to {_rounded(row.upper)}")
        for row in best.itertuples()
    ]
    say("")
    title = "Prompts" if len(best) == len(result.prompts) else f"The best {len(best)} of {len(result.prompts)} prompts"
    show_table(title, ["prompt", "rows", "rated", "value", "interval"], rows)
    say(*map(with_flags, notes))
