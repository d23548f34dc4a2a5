import json
import os
import re
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from helpers import command, python

from offline_prompts_baselines.bench import EXPERIMENTS, TIMINGS, bench
from offline_prompts_baselines.experiments import code
from offline_prompts_baselines.experiments import sweep as sweeping
from offline_prompts_baselines.experiments.experiment import Options, with_margin
from offline_prompts_baselines.experiments.jobs import run_job
from offline_prompts_baselines.experiments.sweep import sweep
from offline_prompts_baselines.timing import scale

pytestmark = pytest.mark.usefixtures("bilinear_only")


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", str(text))]


def first(cell):
    return numbers(cell)[0]


def check_default(table, runs):
    found = table["optimality"].map(first)
    assert found.to_dict() == {run["job"]["method"]: round(run["result"]["optimality"], 3) for run in runs}
    assert found["AutoLearner"] > found["DSO"] > found["IS"] > 0


def check_figure4(table, runs):
    found = table.map(first).drop(columns=["Logging", "LikeliestPrompt", "ABWinner"])  # No reward model.
    assert (found.loc["rows 8000"] > found.loc["rows 500"]).drop("OnlinePG").all()
    assert (found.loc["reward_std 0"] > found.loc["reward_std 3"]).all()
    assert table.loc["rows 8000", "DSO"].endswith("(0.46)")  # The published value.


def check_figure5(table, runs):
    found = table.map(first)
    # The widest ball holds every sentence, and so tells no prompt from another.
    assert found.loc[4, "uniform, monte_carlo"] == 0 and (found.loc[2] > 0.2).all()


def check_figure6(table, runs):
    value = table["value"].map(first)
    assert min(value["AutoLearner"], value["OnlinePG"]) > value["Logging"] + 0.1


def check_movies(table, runs):
    found = table.map(first)
    assert found["50,000 rows"].idxmax() == "AutoLearner" and (found.loc["Logging"] == 0).all()


def check_splits(table, runs):
    assert list(table) == ["train", "new_users", "new_movies", "new_prompts"]
    for run in runs:
        for manner, by_split in run["result"]["optimality"].items():
            for split, value in by_split.items():
                assert first(table.loc[run["job"]["method"] + manner, split]) == round(value, 2)
    assert first(table.loc["AutoLearner, generating", "new_movies"]) > first(table.loc["ABWinner", "new_movies"])


def check_quality(table, runs):
    found = table["AutoLearner"].map(first)
    assert found["10 prompts"] > 0.8 and found["8,000 rows"] > found["embeddings are noise"]
    assert table["better"].map(first).sum() == len(
        {str(r["job"]) for r in runs if r["result"].get("verdict") == "better"}
    )


def check_no_effect(table, runs):
    (result,) = (run["result"] for run in runs)
    assert table["runs"].to_dict() == {result["verdict"]: 1}
    assert result["value"] == pytest.approx(result["uniform"], abs=1e-6)  # No policy can gain here.


def check_estimates(table, runs):
    result = runs[0]["result"]
    for method, (lower, value, upper) in result["estimates"].items():
        assert first(table.loc[method, "bias"]) == pytest.approx(value - result["truth"], abs=1e-3)
        assert first(table.loc[method, "coverage"]) == 100 * (lower <= result["truth"] <= upper)
    assert first(table.loc["dr", "median width"]) > first(table.loc["direct", "median width"])


def check_online(table, runs):
    cells = np.concatenate([table[column].map(first) for column in table if column.endswith(": final")])
    assert sorted(cells) == sorted(round(run["result"]["final"], 2) for run in runs)
    assert all((np.diff(run["result"]["regret"]) >= 0).all() and run["result"]["regret"][-1] > 0 for run in runs)


def check_tuning(table, runs):
    assert len(table) == len(runs) == 5
    for run in runs:
        best, gain = max(run["result"]["tried"], key=lambda trial: trial[1])
        row = table.loc[f"synthetic: {run['job']['method']}"]
        assert numbers(row["best"]) == pytest.approx(list(best.values())) and first(row["gain"]) == round(gain)


def check_warm_start(table, runs):
    check_online(table, runs)
    cold, warm = table["synthetic: final"].map(first)
    assert warm > cold


def check_vw_offline(table, runs):
    assert table["synthetic"].map(first).idxmax() == "AutoLearner" and len(table) == 6


def check_verdicts(table, runs):
    for run in runs:
        found, row = run["result"], table.loc[run["job"]["problem"]["scenario"]]
        assert first(row["coverage"]) == 100 * (found["lower"] <= found["truth"] <= found["upper"])
        assert first(row["median width"]) == pytest.approx(found["upper"] - found["lower"], rel=0.01)
        assert first(row["better"]) == 100 * (found["lower"] > 0)
    assert first(table.loc["plain test", "true gain"]) == 0.0284  # 0.03, less the cost of exploring.
    assert table.loc[["ramp", "retired"], "worst first"].tolist() == ["0%", "0%"]


def check_loop(table, runs):
    for run in runs:
        found = run["result"]
        assert first(table.loc["favourites", run["job"]["method"]]) == pytest.approx(
            min(found["regrets"]) / found["uniform"], abs=1e-3
        )
        assert 0.25 < min(found["regrets"]) / found["uniform"] < 1.1  # The first of three weeks is uniform.
    assert len(runs) == 4


def check_alarms(table, runs):
    assert (
        table["alarm"][:3].tolist() == ["0.0%"] * 3 and table.loc["a guardrail three times worse", "alarm"] == "100.0%"
    )


CHECKS = {
    "loop": check_loop,
    "alarms": check_alarms,
    "default": check_default,
    "paper-variant": check_default,
    "figure4": check_figure4,
    "figure5": check_figure5,
    "figure6": check_figure6,
    "movies": check_movies,
    "splits": check_splits,
    "quality": check_quality,
    "no-effect": check_no_effect,
    "estimates": check_estimates,
    "verdicts": check_verdicts,
    "online": check_online,
    "online-few": check_online,
    "online-tuning": check_tuning,
    "warm-start": check_warm_start,
    "vw-offline": check_vw_offline,
}
# "default" runs every method. These run the ones that their checks compare, and the A/B winner.
ONLY = {
    "paper-variant": ("AutoLearner", "DSO", "IS"),
    "figure4": ("OnlinePG", "DSO", "DR", "IS", "POTEC", "Regression", "AutoLearner", "Logging", "LikeliestPrompt"),
    "figure6": ("AutoLearner", "OnlinePG", "Logging"),
    "movies": ("AutoLearner", "Logging", "RidgeOnMeanSentence", "RidgePerPrompt"),
    "quality": ("AutoLearner",),
    "splits": ("AutoLearner",),
}
AT_LOWER_BOUNDS = ("figure5", "online", "vw-offline")


def test_every_experiment_is_checked():
    assert set(EXPERIMENTS) == {*CHECKS, "replay", "drafts", "unrated"}  # Those on tables are in test_replay.py.


def quick(name, folder):
    ((_, table),) = bench([name], folder, Options(quick=True, seeds=1, only=ONLY.get(name, ())), workers=1)
    assert len(table) and not table.isna().any().any() and "nan" not in (folder / f"{name}.md").read_text("utf-8")
    return table


@pytest.mark.parametrize(
    "name", [name if name in AT_LOWER_BOUNDS else pytest.param(name, marks=pytest.mark.slow) for name in CHECKS]
)
def test_each_experiments_quick_table_shows_its_result(name, tmp_path):
    table = quick(name, tmp_path)
    CHECKS[name](table, [json.loads(line) for line in (tmp_path / "runs.jsonl").read_text().splitlines()])
    assert (tmp_path / f"{name}.png").exists() or not (name.startswith("figure") or CHECKS[name] is check_online)


def test_a_cell_is_the_mean_with_its_t_interval():
    assert with_margin([1, 2, 3, 6]) == f"3.00 ± {3.1824 * np.std([1, 2, 3, 6], ddof=1) / 2:.2f}"


@pytest.mark.slow
def test_the_speed_table_times_each_feature_in_consistent_units(tmp_path):
    assert set(TIMINGS) == {"speed", "scale", "serving", "reading", "encoding", "llm"}
    result = quick("speed", tmp_path)["result"]
    steps = [numbers(result[f"{env}: reset and step"]) for env in ("synthetic", "movies")]
    cartpole = [microseconds / ratio for microseconds, ratio in steps]
    assert cartpole[0] == pytest.approx(cartpole[1], rel=0.25)  # Both ratios are to the same measurement, rounded.
    assert {"inspect", "learn", "choose", "save", "load"} <= {work.partition(",")[0] for work in result.index}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_the_serving_table_reads_back_every_decision(tmp_path):
    assert quick("serving", tmp_path)["result"]["decisions read back"] == "2,200"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_the_scale_table_shows_what_was_learned_and_the_memory(tmp_path, monkeypatch):
    apart = scale._apart
    monkeypatch.setattr(scale, "_apart", lambda work: work())  # Each process would import PyTorch again.
    *learned, smaller, larger, pruned = quick("scale", tmp_path)["result"].map(numbers)
    assert all(gigabytes > 0.1 and optimality > 0.2 for _, gigabytes, optimality in learned) and len(learned) == 3
    assert all(lower <= gain <= upper for *_, gain, lower, upper in (smaller, larger))
    assert 0 < pruned[2] < 5000 and apart(os.getpid) != os.getpid()


@pytest.mark.slow
def test_the_llm_tables_ratio_is_that_of_its_rates(tmp_path):
    for ours, ratio, _, theirs in quick("llm", tmp_path)["result"].map(numbers):
        assert (ours - 0.05) / (theirs + 0.05) <= ratio + 0.05 and (ratio - 0.05) * (theirs - 0.05) <= ours + 0.05


@pytest.mark.slow
def test_the_reading_table_times_each_format(tmp_path):
    result = quick("reading", tmp_path)["result"]
    assert [name.partition(",")[0] for name in result.index] == ["csv", "jsonl", "parquet", "xlsx"]
    assert all(numbers(text)[1] > 0 for text in result)


def test_the_encoding_table_times_short_and_long_texts(tmp_path):
    table = quick("encoding", tmp_path)
    assert [work.split()[1] for work in table.index] == ["short", "long"]
    assert all(len(numbers(cell)) == 3 for cell in table["result"])


def test_a_killed_sweep_resumes_without_repeating_or_losing_a_run(tmp_path):
    path, ran = tmp_path / "runs.jsonl", []
    jobs = [{"seed": seed, "problem": {}} for seed in range(4)]

    def run(job):
        ran.append(job["seed"])
        return {"double": 2 * job["seed"]}

    sweep(run, jobs[:3], path, 1)
    path.write_text(path.read_text()[:-9])
    assert sweep(run, jobs, path, 1) == [{"double": 2 * seed} for seed in range(4)] and ran == [0, 1, 2, 2, 3]
    assert len([json.loads(line) for line in path.read_text().splitlines()]) == 4


@pytest.mark.slow
def test_a_users_agent_runs_by_name_on_workers_and_again_after_an_edit(tmp_path):
    source = "class Stubborn:\n    def act(self, obs): return {}\n    def update(self, *row): pass\n"
    options = ["bench", "mine:Stubborn", "--quick", "--seeds", "1", "--workers"]
    (tmp_path / "mine.py").write_text(source.format(0))
    printed = python("-m", "offline_prompts_baselines.cli", *options, 2, cwd=tmp_path).stdout
    problem = {"kind": "online", "problem": {"n_prompts": 30}, "seed": 0, "steps": 40, "settings": {}}
    with mock.patch.object(sys, "path", [*sys.path, str(tmp_path)]):
        final = run_job(problem | {"method": "mine:Stubborn"})["final"]
        assert numbers(printed.partition("mine:Stubborn")[2])[1] == round(final, 2)
        (tmp_path / "mine.py").write_text(source.format(5000))
        del sys.modules["mine"]
        assert "Stubborn.act gave 5000" in command(*options, 1, cwd=tmp_path, check=False).stderr


def test_results_of_other_code_are_kept_and_used_only_on_request(tmp_path, monkeypatch):
    def result(code, **options):
        monkeypatch.setattr(sweeping, "code_hash", lambda: code)
        return sweep(lambda job: {"by": code}, [{"seed": 0, "problem": {}}], tmp_path / "runs", 1, **options)[0]["by"]

    assert [result("old"), result("new"), result("old"), result("third", any_code=True)] == ["old", "new", "old", "new"]
    assert len((tmp_path / "runs").read_text().splitlines()) == 2


def test_an_edit_to_any_package_changes_the_codes_hash(tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    monkeypatch.setattr(code.resources, "files", lambda package: tmp_path)
    hashes = []
    for text in ("a = 1", "a = 2", "a = 1"):
        (tmp_path / "inner" / "one.py").write_text(text)
        hashes.append(code.code_hash.__wrapped__())
    assert hashes[0] == hashes[2] != hashes[1]


@pytest.mark.parametrize("address", ["local", "auto"])
def test_ray_is_never_asked_to_start_a_head_node(address, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setitem(sys.modules, "ray", None)
    ran = command("bench", "default", "--quick", "--ray", address, cwd=tmp_path, check=False)
    assert ran.returncode and "--ray only joins a running cluster" in ran.stderr


ON_RAY = """
import json, os, pathlib, signal, sys
from unittest import mock
from offline_prompts_baselines.experiments.sweep import sweep

folder, jobs = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])

def fragile(job):
    if job["seed"] == 0 and not (folder / "killed").exists():
        (folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    from offline_prompts_baselines.experiments.jobs import run_job
    return run_job(job)

from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False}
# Even with usage statistics off, Ray's API server asks cloud metadata addresses where it runs. So it is not started.
with mock.patch("ray._private.node.Node.start_api_server"):
    cluster = Cluster(initialize_head=True, head_node_args=node)
try:
    print([row["value"] for row in sweep(fragile, jobs, folder / "ray.jsonl", ray=cluster.address)])
finally:
    cluster.shutdown()
"""


@pytest.mark.slow
def test_ray_gives_the_local_results_though_a_worker_is_killed(tmp_path):
    loopback = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    patient = dict.fromkeys(["RAY_raylet_start_wait_time_s", "RAY_worker_register_timeout_seconds"], "600")
    jobs = [Options(quick=True).learn({}, seed, "DSO") for seed in range(3)]
    printed = python("-c", ON_RAY, tmp_path, json.dumps(jobs), env=os.environ | loopback | patient).stdout
    local = [row["value"] for row in sweep(run_job, jobs, tmp_path / "local.jsonl", 1)]
    assert str(local) in printed.splitlines() and (tmp_path / "killed").exists()


@pytest.mark.usefixtures("bilinear_only")
def test_verdicts_on_a_table_of_real_rewards(tmp_path):
    """Prompt b is best, and the third query lacks it."""
    rows = [
        (f"about {topic}", prompt, clicks, 100)
        for topic in ("cats", "dogs", "fish")
        for prompt, clicks in (("a", 10), ("b", 70))
    ]
    pd.DataFrame(rows[:-1], columns=["query", "prompt", "clicks", "impressions"]).to_csv(tmp_path / "pets.csv")
    ((_, table),) = bench(
        ["verdicts"], tmp_path, Options(quick=True, seeds=1, tables=(tmp_path / "pets.csv",)), workers=1
    )
    assert first(table.loc["pets", "true gain"]) == pytest.approx(2 / 3 * 0.3 * 0.95)
    assert table.loc["pets", ["coverage", "better"]].tolist() == ["100%", "100%"]
