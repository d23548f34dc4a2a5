"""Commands for the environments and experiments."""

import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from offline_prompts_baselines.cli.output import say, show_table
from offline_prompts_baselines.cli.product import Force, check_new, read_lines


def demo(rows: Annotated[int, Option(help="Logged rows to learn from.")] = 50_000, seed: int = 0) -> None:
    """Collect logs from the movie environment, learn from them, and evaluate online."""
    from offline_prompts_baselines.demo import run_demo

    say(f"Learning from {rows} rounds of uniformly chosen prompts...", "")
    values, report, examples = run_demo(rows, seed)
    show_table("Value on fresh contexts", ["policy", "value"], [(name, f"{v:.3f}") for name, v in values.items()])
    say(f"AutoLearner's report, from the logs alone: {report}", "")
    show_table("AutoLearner's choices", ["movie", "prompt", "sentence", "reward"], examples)


def collect(
    out: Annotated[Path, Option(help="The table to write: .csv, .tsv, .jsonl or .parquet.")] = Path("logs.csv"),
    rows: int = 50_000,
    env: Annotated[str, Option(help="movies or synthetic.")] = "movies",
    world: Annotated[Path | None, Option(help="A movie world made by build.")] = None,
    policy: Annotated[Path | None, Option(help="A folder made by learn. [default: uniform]")] = None,
    seed: int = 0,
    force: Force = False,
) -> None:
    """Export an environment's logs as a plain table."""
    import gymnasium as gym

    import offline_prompts as op
    from offline_prompts.checks import one_of
    from offline_prompts.tables import to_table, write_table

    one_of("env", env, "movies", "synthetic")
    check_new(out, force)
    made = (
        gym.make("OfflinePrompts/MovieDesc-v0", world=world)
        if env == "movies"
        else gym.make("OfflinePrompts/Synthetic-v0")
    )
    acting = None
    if policy is not None:
        from offline_prompts_baselines.table_policy import TablePolicy

        acting = TablePolicy(policy, made)
    logs = op.collect(made, rows, acting, seed)
    write_table(to_table(logs), out)
    say(f"Wrote {rows} rows to {out}. Mean reward: {logs.reward.mean():.3f}")


def build(
    out: Annotated[Path, Option(help="The folder for the world. Run the same command again to resume.")] = Path(
        "world"
    ),
    recipe: Annotated[str, Option(help="small (the bundled world's) or paper.")] = "small",
    ratings: Annotated[str | None, Option(help="A MovieLens folder, zip or release, or your own catalogue.")] = None,
    prompts: Annotated[Path | None, Option(help="A text file of keywords, one a line.")] = None,
    llm: Annotated[str | None, Option(help="The frozen LLM.")] = None,
    simulator_encoder: Annotated[str | None, Option(help="The simulator's text encoder.")] = None,
    feature_encoder: Annotated[str | None, Option(help="The encoder behind learners' features.")] = None,
    positive_from: Annotated[float | None, Option(help="The lowest rating that is a like.")] = None,
    min_each: Annotated[int | None, Option(help="Likes, and dislikes, that each user and movie needs.")] = None,
    max_movies: Annotated[int | None, Option(help="Keep only the most rated movies.")] = None,
    stored_movies: Annotated[int | None, Option(help="Movies whose sentences are generated now.")] = None,
    settings: Annotated[list[str] | None, Option("--set", help="NAME=VALUE for any other recipe setting.")] = None,
) -> None:
    """Build a movie world from ratings and a frozen LLM."""
    arguments = dict(locals())
    from offline_prompts.checks import one_of
    from offline_prompts.movies.build import build as build_world
    from offline_prompts.movies.recipe import RECIPES

    one_of("recipe", recipe, *RECIPES)
    defaults = vars(RECIPES[recipe])
    changes = {name: value for name, value in arguments.items() if name in defaults and value is not None}
    for name, _, value in (setting.partition("=") for setting in settings or ()):
        one_of("a setting's name", name, *defaults)
        is_text = value != "null" and (isinstance(defaults[name], str) or name in ("stop", "feature_encoder", "dtype"))
        changes[name] = value if is_text else json.loads(value.lower())
    world = build_world(out, dataclasses.replace(RECIPES[recipe], **changes), read_lines(prompts))
    if os.environ.get("RANK", "0") != "0":
        return
    say(f"Built {out}: {len(world.user)} users, {len(world.titles)} movies, {len(world.prompts)} prompts")
    show_table(
        "The simulator on held-out ratings", ["model", "AUC"], [(name, f"{auc:.3f}") for name, auc in world.auc.items()]
    )


def bench(
    names: Annotated[
        list[str] | None,
        Argument(
            help="default, figure4, figure5, paper-variant, figure6 (these five if none), movies, splits, "
            "quality, "
            "no-effect, estimates, verdicts, replay TABLE..., drafts TABLE..., unrated TABLE..., online, "
            "online-tuning, warm-start, vw-offline, loop, alarms, speed, scale, serving, reading, "
            "encoding, llm; or your own learner, agent or estimator, as module:name."
        ),
    ] = None,
    out: Annotated[Path, Option(help="The folder for results. Finished runs there are kept.")] = Path("results"),
    quick: Annotated[bool, Option("--quick", help="Tiny sizes, only to see that it runs.")] = False,
    seeds: Annotated[int | None, Option(min=1, help="Use this many seeds.")] = None,
    table: Annotated[
        list[Path] | None,
        Option(exists=True, dir_okay=False, help="A table of real rewards; repeatable."),
    ] = None,
    split_by: Annotated[
        str | None, Option(help="A column whose groups are held out whole, where a table has it.")
    ] = None,
    only: Annotated[list[str] | None, Option(help="Run just this method; repeatable.")] = None,
    any_code: Annotated[bool, Option("--any-code", help="Also use results that other code left in --out.")] = False,
    workers: Annotated[int, Option(help="Processes; -1 is one a core.")] = -1,
    ray: Annotated[str | None, Option(help="Join the running Ray cluster at this address.")] = None,
) -> None:
    """Run experiments, and write their tables and figures."""
    from offline_prompts_baselines.bench import bench as run
    from offline_prompts_baselines.experiments.experiment import Options

    sys.path.append(os.getcwd())
    files = [name for name in names or () if os.path.isfile(name) and Path(name).suffix]
    options = Options(
        quick,
        seeds,
        tables=(*map(Path, files), *(table or ())),
        split_by=split_by,
        only=tuple(only or ()),
        any_code=any_code,
    )
    for name, result in run([name for name in names or () if name not in files], out, options, workers, ray):
        show_table(name, [result.index.name or "", *result.columns], result.itertuples())
