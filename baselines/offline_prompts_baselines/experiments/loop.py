"""Eight weeks of serving, learning and shipping, against the usual ways to do without."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.bandit import sample_actions
from offline_prompts_baselines.experiments.experiment import Experiment, Labelled, Options, with_margin
from offline_prompts_baselines.experiments.sweep import Job
from offline_prompts_baselines.experiments.weeks.ours import SimulatedServer, decide, prompt_names
from offline_prompts_baselines.experiments.weeks.rivals import RIVALS, USUAL, Rival, Seen
from offline_prompts_baselines.experiments.weeks.traffic import DAYS_A_WEEK, Product, Week, weeks_of_table
from offline_prompts_learners import product
from offline_prompts_learners.product.server.deciding import Decider, Plan

OURS = "serve and learn"
_WEEKS = 8
_PRODUCTS = {
    "favourites": Product(by_segment=0.1, favourite=0.7),
    "favourites, clicks": Product(by_segment=0.1, favourite=0.7, rate=0.05, rated=None),
    "random tastes": Product(by_segment=0.4),
    "alike": Product(),
    "alike, clicks": Product(rate=0.05, rated=None),
    "alike, far apart": Product(common=0.6),
}


def run_loop(job: Job) -> dict[str, Any]:
    """The regret of each of the method's settings, as a share of that of uniform prompts."""
    rng = np.random.default_rng(job["seed"])
    problem = job["problem"]
    only_clicks = False
    if "table" in problem:
        weeks = weeks_of_table(problem["table"], job["weeks"], job["requests"], Product.rated or 1, rng)
    else:
        weeks = dataclasses.replace(_PRODUCTS[problem["product"]], requests=job["requests"]).weeks(job["weeks"], rng)
        only_clicks = _PRODUCTS[problem["product"]].rated is None
    if job["method"] == OURS:
        runs = [_our_choices(weeks, job["seed"])]
    else:
        _, first = decide(Decider(None, _plan(weeks)), weeks[0], job["seed"])
        runs = [_rivals_choices(rival, weeks, first, only_clicks, job["seed"]) for rival in RIVALS[job["method"]]]
    ideal = sum(week.ideal.sum() for week in weeks)
    uniform = sum(np.mean(week.mean, axis=1, where=week.allowed).sum() for week in weeks)
    earned = [
        sum(np.take_along_axis(week.mean, action[:, None], 1).sum() for week, action in zip(weeks, run, strict=True))
        for run in runs
    ]
    return {"regrets": [float(ideal - one) for one in earned], "uniform": float(ideal - uniform)}


def _plan(weeks: list[Week]) -> Plan:
    return Plan(prompt_names(weeks[0].mean.shape[1]))


def _our_choices(weeks: list[Week], seed: int) -> list[np.ndarray]:
    """Each week's policy is learned with no setting, and is shipped whatever its verdict."""
    chosen = []
    chooser = None
    with tempfile.TemporaryDirectory() as name:
        server = SimulatedServer(Path(name) / "logs", _plan(weeks), seed)
        for number, week in enumerate(weeks):
            if number:
                server.log_until(number * DAYS_A_WEEK)
                chooser = product.learn(server.folder).chooser
            chosen.append(server.serve(week, chooser))
    return chosen


def _rivals_choices(
    rival: Rival, weeks: list[Week], first: np.ndarray, only_clicks: bool, seed: int
) -> list[np.ndarray]:
    """Every method starts with the same even test, the choices `first`. Users then keep each draw for a week."""
    rng = np.random.default_rng([seed, 1])
    features = pd.get_dummies(pd.concat([week.attributes for week in weeks]), dtype=float)
    features = ((features - features.mean()) / features.std()).assign(constant=1).to_numpy()
    chosen = []
    logged: list[Seen] = []
    arrivals: list[np.ndarray] = []
    for number, (week, obs) in enumerate(zip(weeks, np.split(features, len(weeks)), strict=True)):
        weights = week.allowed.astype(float)
        action = first
        if number:
            seen = _seen(logged, np.concatenate(arrivals) < number * DAYS_A_WEEK, only_clicks)
            weights = rival(seen, number, obs, week.allowed)
            action = sample_actions(weights, rng.random(week.user.max() + 1)[week.user])
        propensity = weights[np.arange(len(obs)), action] / weights.sum(1)
        chosen.append(action)
        logged.append(Seen(np.full(len(obs), number), obs, action, propensity, week.reward(action)))
        arrivals.append(week.arrival)
    return chosen


def _seen(logged: list[Seen], has_come: np.ndarray, only_clicks: bool) -> Seen:
    everything = Seen(*map(np.concatenate, zip(*logged, strict=True)))
    reward = np.where(has_come, everything.reward, np.nan)
    reward = np.nan_to_num(reward) if only_clicks else reward
    return Seen(*(column[~np.isnan(reward)] for column in everything._replace(reward=reward)))


def _jobs(options: Options) -> Labelled:
    problems: dict[str, Any] = {name: {"product": name} for name in (["favourites"] if options.quick else _PRODUCTS)}
    problems |= options.table_problems()
    size = {"weeks": 3, "requests": 600} if options.quick else {"weeks": _WEEKS, "requests": Product.requests}
    return [
        (
            {"traffic": name, "method": method},
            {"kind": "loop", "problem": problem, "method": method, "seed": seed, **size},
        )
        for method in (OURS, *RIVALS)
        for name, problem in problems.items()
        for seed in options.seed_range(20)
    ]


def _summarise(runs: pd.DataFrame, figure: Path) -> pd.DataFrame:
    """Regret as a share of that of uniform prompts, with each rival at its best setting on these very seeds.

    No team knows that setting beforehand, so ours is also held against the rivals' usual ones.
    """
    rows: dict[Any, dict[str, str]] = {}
    for name, cell in runs.groupby("traffic", sort=False):
        by_setting = {
            str(method): np.array(own["regrets"].tolist()) / own["uniform"].mean()
            for method, own in cell.groupby("method", sort=False)
        }
        regret = {method: values[:, values.mean(0).argmin()] for method, values in by_setting.items()}
        rows[name] = {method: f"{values.mean():.3f}" for method, values in regret.items()}
        if {OURS, *USUAL} <= regret.keys():
            at_best = [regret[method] for method in USUAL]
            as_usual = [by_setting[method][:, place] for method, place in USUAL.items()]
            rows[name]["over the better of A/B and Thompson"] = _over_the_better(regret[OURS], at_best)
            rows[name]["the same, at their usual settings"] = _over_the_better(regret[OURS], as_usual)
    return pd.DataFrame(rows).T.rename_axis("traffic")


def _over_the_better(ours: np.ndarray, rivals: list[np.ndarray]) -> str:
    """The ratio of the means over seeds, with its margin by the delta method."""
    best = min(rivals, key=np.mean)
    ratio = ours.mean() / best.mean()
    return with_margin(ratio + (ours - ratio * best) / best.mean())


EXPERIMENTS = {"loop": Experiment(_jobs, _summarise)}
