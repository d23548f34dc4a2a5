"""The docs' code samples and the examples run as written, and print what is true."""

import ast
import contextlib
import inspect
import io
import json
import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import joblib
import pandas as pd
import pytest
from helpers import command, until

import offline_prompts as op
import offline_prompts_baselines
import offline_prompts_learners
from offline_prompts import tables
from offline_prompts.movies import env as movies
from offline_prompts.movies.recipe import default_keywords
from offline_prompts_baselines.table_policy import TablePolicy
from offline_prompts_baselines.timing.load import running
from offline_prompts_learners import ESTIMATORS, product, saving

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def printed_by(run):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        run()
    return out.getvalue()


def run_page(page):
    """What the page's Python prints, and the names that it leaves."""
    names = {}
    return printed_by(lambda: exec("\n".join(blocks(page, "python")), names)), names


@pytest.fixture(autouse=True)
def leave_no_trace(tmp_path):
    with contextlib.chdir(tmp_path), patch.dict(saving.REGISTRY), patch.dict(ESTIMATORS), patch.dict(os.environ):
        yield


def test_the_readme_learns_a_policy_that_beats_every_single_prompt():
    printed, names = run_page(ROOT / "README.md")
    truth = op.evaluate(names["env"], names["policy"])
    assert float(printed.splitlines()[-1]) == truth.value > truth.best_single + 3 * truth.stderr
    assert printed.startswith(names["learner"].report_.verdict) and "worse" not in printed


def check_environments(printed, names):
    assert "This movie is a" in printed and names["rewards"].shape == (1024,)
    assert (len(names["train"]), len(names["test"])) == (1600, 400) and "LoggedDataset(100 rows, 3 prompts" in printed


def check_learners(printed, names):
    report, optimality, shape = printed.splitlines()[:3]
    assert op.evaluate(names["env"], names["policy"], 1000).optimality > 0.8 and not report.startswith("worse")
    assert float(optimality) > 0.4 and shape == "(2, 100)"


def check_value_estimates(printed, names):
    truth = op.evaluate(names["env"], names["policy"], 2000)
    for method in ("auto", "capped"):
        estimate = names["evaluator"].value(names["policy"], method, confidence=0.999)
        assert estimate.lower < truth.value < estimate.upper and f"value={estimate.value}" in printed


def check_your_logs(printed, names):
    assert printed.startswith("better")
    assert names["propensity"] == pytest.approx(0.975 if names["prompt"] == "Go deep." else 0.025)


def check_verdicts(printed, names):
    assert printed.startswith("Ship “warm” for everyone: against the control “plain”,")
    assert names["learned"].report.prompts["value"].tolist() == pytest.approx([0.12, 0.094, 0.142], abs=0.02)


def check_online(printed, names):
    assert names["run"].final_optimality > 0.6
    earned = dict(re.findall(r"^(stubborn|UCB) +(\S+)", printed, re.MULTILINE))
    assert float(earned["UCB"]) > float(earned["stubborn"])
    assert 0 <= ast.literal_eval(re.search(r"\{'theta': [\d.e-]+\}", printed)[0])["theta"] <= 4


def check_llms(printed, names):
    (sentence,) = ast.literal_eval(printed)
    assert sentence.startswith("This movie is a ") and len(sentence.split()) > 6


def check_formats(printed, names):
    assert printed == "[[0. 1. 0.]]\n"


def check_drafts(printed, names):
    drafts = pd.DataFrame({"sentence": ["Notes on tea", "What is wrong with your tea?", "404"]})
    scored = product.score("policy", drafts)
    assert str(scored) in printed and scored["unfamiliar"][2]
    assert scored["score"][:2].tolist() == pytest.approx([0.02, 0.04], abs=0.005)


def check_plugging_in(printed, names):
    classifier, by_genre = map(float, printed.split())
    assert classifier > by_genre + 0.2 and names["rewards"].all()


CHECKS = {
    "plugging-in.md": check_plugging_in,
    "drafts.md": check_drafts,
    "environments.md": check_environments,
    "learners.md": check_learners,
    "value-estimates.md": check_value_estimates,
    "your-logs.md": check_your_logs,
    "verdicts.md": check_verdicts,
    "online.md": check_online,
    "llms.md": check_llms,
    "formats.md": check_formats,
}


def test_every_page_with_code_is_checked():
    assert {page.name for page in PAGES if blocks(page, "python")} == {*CHECKS, "README.md"}


@pytest.mark.usefixtures("bilinear_only")
@pytest.mark.parametrize("name", CHECKS)
def test_a_pages_samples(name):
    CHECKS[name](*run_page(ROOT / "docs" / name))


@pytest.fixture
def four_keywords(monkeypatch):
    """In place of the movie env's 1,000, so that a few rows teach something."""
    monkeypatch.setattr(movies, "movie_bandit", partial(movies.movie_bandit, prompts=default_keywords()[::250]))


@pytest.mark.usefixtures("bilinear_only")
def test_the_tutorial():
    start, serve, *lines = "".join(blocks(ROOT / "docs" / "tutorial.md", "sh")).splitlines()
    subprocess.run(start, shell=True, check=True)
    said = {}
    with running(*shlex.split(serve)[2:]) as server:
        address = f"127.0.0.1:{server.port}"
        for line in lines:
            program, *arguments = shlex.split(line.replace("127.0.0.1:8000", address))
            if program == "python":
                subprocess.run([sys.executable, ROOT / arguments[0], *arguments[1:], address], check=True)
            elif program == "curl":
                assert "id" in json.loads(subprocess.check_output([program, "--noproxy", "*", *arguments]))
            else:
                said.setdefault(arguments[0], command(*arguments).stdout)
            if Path("policy").exists():
                until(lambda: server.call("/health")[1]["version"] == product.Chooser.load("policy").version)
    assert said["learn"].startswith("Verdict: better") and said["monitor"].startswith("Verdict: better")
    chooser = product.Chooser.load("policy", explore=0)
    assert chooser.version in said["learn"] and chooser.version in said["rollback"]
    assert [chooser.choose({"plan": plan}).prompt for plan in ("free", "pro")] == ["Be brief.", "Explain step by step."]


@pytest.mark.usefixtures("bilinear_only", "four_keywords")
def test_two_rounds_on_the_movies_with_commands():
    def said(line):
        return command(*line.split()).stdout

    said("collect --rows 2200 --out logs.csv")
    inspected = said("inspect logs.csv")
    said("learn logs.csv --out policy --explore 0.05")
    said("choose policy logs.csv --out chosen.csv")
    said("collect --policy policy --rows 2200 --seed 1 --out round2.csv")
    said("learn logs.csv round2.csv --out policy2")
    said("collect --policy policy --rows 2200 --seed 2 --out round3.csv")
    lower, upper = map(float, re.search(r"interval (\S+) to (\S+)", said("evaluate policy2 round3.csv")).groups())

    logs, round2, chosen = (pd.read_csv(name) for name in ("logs.csv", "round2.csv", "chosen.csv"))
    assert "2200 rows; 4 prompts" in inspected and f"mean {logs['reward'].mean():.4g}" in inspected
    for table in (round2, chosen):
        assert table["propensity"].round(4).isin([0.9625, 0.0125]).all() and len(table) == 2200
    env = gym.make("OfflinePrompts/MovieDesc-v0")
    truths = [op.evaluate(env, TablePolicy(folder, env), 10_000) for folder in ("policy", "policy2")]
    gains = [truth.value - truth.uniform for truth in truths]
    assert min(gains) > 0.05 and lower < gains[1] - gains[0] < upper


def run_example(name):
    return printed_by(lambda: runpy.run_path(str(ROOT / "examples" / name), run_name="__main__"))


def check_new_estimator(printed):
    found = {name: float(value) for name, value in map(str.split, printed.splitlines())}
    assert found["SentenceRegression"] > found["DSO"] > found["IS"] > 0.2 and found["SwitchDR"] > 0.3


def check_tuned_theta(printed):
    thetas = [ast.literal_eval(line.partition(" ")[2])["theta"] for line in printed.splitlines()]
    assert len(thetas) == 2 and thetas[0] <= thetas[1]  # Reward while learning calls for less exploration.


def optimality_above(bar):
    def check(printed):
        assert float(printed.rpartition("optimality ")[2]) > bar

    return check


def check_minari(printed):
    assert printed.startswith("20 episodes;") and "This movie is a " in printed


EXAMPLES = {
    "new_estimator.py": check_new_estimator,
    "tune_dso_bandwidth.py": optimality_above(0.4),
    "tune_interval_estimation.py": check_tuned_theta,
    "with_minari.py": check_minari,
    "with_stable_baselines3.py": optimality_above(0.1),
}


@pytest.mark.usefixtures("bilinear_only")
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_an_example(name):
    EXAMPLES[name](run_example(name))


@pytest.mark.usefixtures("bilinear_only", "four_keywords")
def test_the_demo_ranks_the_policies():
    with joblib.parallel_config("sequential"):
        printed = command("demo", "--rows", "2200").stdout
    value = {name: float(number) for name, number in re.findall(r"^ (\w[\w ()]+?) +(-?\d\.\d{3}) *$", printed, re.M)}
    uniform = value["Uniform (the logging policy)"]
    assert value["Optimum"] > value["AutoLearner"] > value["Best single prompt"] > uniform > value["No prompt"] == 0
    assert value["DSO"] > uniform and printed.count("This movie is a") == 5


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in headings(target)), f"{path}#{anchor}"


def test_the_map_of_the_paper_names_code_that_exists():
    page = ROOT / "docs" / "paper.md"
    links = re.findall(r"\[`([\w.]+)`\]\((\S+\.py)\)", page.read_text("utf-8"))
    assert len(links) > 20
    for name, path in links:
        module = ".".join(Path(path).with_suffix("").parts[2:])
        assert pkgutil.resolve_name(f"{module}:{name}")


def test_the_api_reference_has_every_public_name_with_its_true_parameters():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    for module in (op, tables, offline_prompts_learners, product, offline_prompts_baselines):
        section = text.partition(f"## `{module.__name__}`")[2].partition("\n## ")[0]
        for name in module.__all__:
            entry = re.search(rf"`{name}(?:\((.*?)\))?`", section)
            assert entry, name
            if entry[1] and "..." not in entry[1]:
                shown = [part.strip().partition("=")[0].lstrip("*") for part in entry[1].split(",")]
                assert [one for one in shown if one] == list(inspect.signature(getattr(module, name)).parameters), name
