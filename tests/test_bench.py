import json
import os
import sys

import pytest
from helpers import command, python

from offline_prompts_baselines.experiments.bench import EXPERIMENTS, bench
from offline_prompts_baselines.experiments.experiment import Options
from offline_prompts_baselines.experiments.sweep import sweep


@pytest.mark.parametrize("name", sorted([*EXPERIMENTS.keys() - {"online-tuning"}, "speed", "scale", "llm"]))
def test_each_experiment_fills_its_table_in_quick_mode(name, tmp_path):
    if name == "scale" and sys.platform != "linux":
        pytest.skip("peak memory is read from /proc")
    ((_, table),) = bench([name], tmp_path, Options(quick=True, seeds=1), workers=1)
    assert len(table) and not table.isna().any().any() and "nan" not in (tmp_path / f"{name}.md").read_text("utf-8")
    assert (tmp_path / f"{name}.png").exists() or not name.startswith(("figure", "online"))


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


def test_a_users_agent_runs_by_name_and_again_after_an_edit(tmp_path):
    source = "class Stubborn:\n    def act(self, obs): return {}\n    def update(self, *row): pass\n"
    options = ["bench", "mine:Stubborn", "--quick", "--seeds", "1", "--workers", "2"]
    (tmp_path / "mine.py").write_text(source.format(0))
    assert "mine:Stubborn" in command(*options, cwd=tmp_path).stdout
    (tmp_path / "mine.py").write_text(source.format(5000))
    assert "Stubborn.act gave 5000" in command(*options, cwd=tmp_path, check=False).stderr


ON_RAY = """
import os, pathlib, signal, sys
from unittest import mock
from offline_prompts_baselines.experiments.experiment import Options
from offline_prompts_baselines.experiments.jobs import run_job
from offline_prompts_baselines.experiments.sweep import sweep

folder = pathlib.Path(sys.argv[1])
jobs = [Options(quick=True).learn({}, seed, "DSO") for seed in range(3)]

def fragile(job):
    if job["seed"] == 1 and not (folder / "killed").exists():
        (folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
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
print([row["value"] for row in sweep(run_job, jobs, folder / "local.jsonl", 1)])
"""


def test_ray_gives_the_local_results_though_a_worker_is_killed(tmp_path):
    loopback = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    lines = python("-c", ON_RAY, tmp_path, env=os.environ | loopback).stdout.splitlines()
    on_ray, local = (line for line in lines if line.startswith("["))
    assert on_ray == local and (tmp_path / "killed").exists()
