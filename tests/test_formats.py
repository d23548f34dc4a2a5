"""What users stored with release 0.1.0 opens whole, and gives the same answers.

That release wrote everything under `formats/` but `v2/` and later, with the answers that it gave.
Never regenerate any of them.
"""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_LLM

import offline_prompts as op
from offline_prompts.movies.world import World
from offline_prompts.tables import read_table
from offline_prompts.tables.goal import Goal
from offline_prompts_baselines.bench import bench
from offline_prompts_baselines.experiments.experiment import Options
from offline_prompts_baselines.experiments.paper import rivals
from offline_prompts_baselines.experiments.sweep import sweep
from offline_prompts_learners import load_policy
from offline_prompts_learners.product import Chooser, evaluate_logs, rollback, score

STORED = Path(__file__).parent / "formats"
V1 = STORED / "v1"
EXPECTED = dict(np.load(V1 / "expected.npz"))
POLICIES = sorted(folder.name for folder in (V1 / "policies").iterdir())


def test_logs_of_version_1():
    logs = op.LoggedDataset.load(V1 / "logs.parquet")
    numeric = ["user", "query", "action", "reward", "propensity", "expected_reward", "sentence_embedding"]
    for name in [*numeric, "user_id", "item_id", "prompt_embedding"]:
        assert np.array_equal(getattr(logs, name), EXPECTED[f"logs/{name}"])
    assert logs.sentence.tolist() == [f"sentence {row} ✓" for row in range(40)]
    assert logs.query_text.tolist() == [f"query {item} é" for item in logs.item_id]
    assert logs.prompt_text == [f"prompt {index}" for index in range(6)] and logs.reward_std == 0.1
    assert logs.logging_policy.probs(logs.obs) == pytest.approx(EXPECTED["logs/logging_probs"])


@pytest.mark.parametrize("name", POLICIES)
def test_policies_of_version_1_choose_as_they_did_and_can_be_saved_again(name, tmp_path):
    obs = op.LoggedDataset.load(V1 / "logs.parquet").obs
    policy = load_policy(V1 / "policies" / name)
    assert policy.probs(obs) == pytest.approx(EXPECTED[f"probs/{name}"], abs=1e-5)
    if f"predict/{name}" in EXPECTED:
        assert policy.model.predict(obs) == pytest.approx(EXPECTED[f"predict/{name}"], abs=1e-5)
    policy.save(tmp_path)
    assert np.array_equal(load_policy(tmp_path).probs(obs), policy.probs(obs))


def test_policies_of_version_1_with_default_sizes():
    logs = op.LoggedDataset.load(STORED / "logs-v1.parquet")
    expected = np.load(STORED / "probs-v1.npz")
    for name in ("potec", "embedding", "softmax"):
        assert load_policy(STORED / f"{name}-v1").probs(logs.obs) == pytest.approx(expected[name], abs=1e-5)
    assert Chooser.load(STORED / "learned-v1").probs(STORED / "requests.csv") == pytest.approx(expected["learned"])


def test_a_teams_policy_of_version_1_with_every_kind_of_feature():
    chooser = Chooser.load(V1 / "team" / "policy")
    requests = V1 / "team" / "requests.csv"
    assert chooser.featuriser.observations(read_table(requests)) == pytest.approx(EXPECTED["team/obs"], abs=1e-3)
    assert chooser.probs(requests) == pytest.approx(EXPECTED["team/probs"])
    assert evaluate_logs(chooser, requests).rows_seen_before == 10


def test_a_teams_policy_of_version_2_keeps_its_limits_and_its_goal():
    chooser = Chooser.load(STORED / "v2" / "limited")
    assert chooser.prompts == ["a", "b", "old"]
    assert chooser.probs(pd.DataFrame({"user_plan": ["free", "pro"]})) == pytest.approx(
        np.array([[0.1, 0.9, 0], [1, 0, 0]])
    )
    assert chooser.featuriser.goal == Goal(minimise=True, guardrails={"wait": "lower"})


def test_a_teams_policy_of_version_3_chooses_and_scores():
    expected = pd.read_csv(STORED / "v3" / "expected.csv")
    assert Chooser.load(STORED / "v3" / "team").probs(expected)[:, 0] == pytest.approx(expected["first"])
    scored = score(STORED / "v3" / "team", expected[["user_shop", "sentence"]])
    for name in ("score", "score_lower", "score_upper"):
        assert scored[name].to_numpy() == pytest.approx(expected[name], abs=0.01)  # Processors round differently.


@pytest.mark.parametrize("name", ["v3/blend", "v4/interpolated"])
def test_later_models_predict_as_they_did(name):
    expected = np.load(STORED / f"{name}.npz")
    assert load_policy(STORED / name).model.predict(expected["obs"]) == pytest.approx(expected["q"], abs=1e-4)


def test_a_policy_of_version_5_keeps_the_most_that_doubt_may_take():
    assert load_policy(STORED / "v5" / "doubt").probs(np.zeros((1, 0)))[0] == pytest.approx([0.95, 0.05])


@pytest.mark.parametrize(("folder", "is_raw"), [("v1", False), ("v5", True)])
def test_worlds_of_versions_1_and_2(folder, is_raw):
    recipe = World.load(STORED / folder / "world").recipe
    assert (recipe.chat_template, recipe.half_stars_dislike) == (not is_raw, is_raw)
    env = gym.make("OfflinePrompts/MovieDesc-v0", world=STORED / folder / "world")
    logs = op.collect(env, 20)
    assert logs.sentence.tolist() == EXPECTED["world/sentence"].tolist()
    for name in ("obs", "reward", "sentence_embedding"):
        assert getattr(logs, name) == pytest.approx(EXPECTED[f"world/{name}"], abs=1e-6)


def test_a_cache_of_version_1_answers_with_no_model(tmp_path):
    cache = shutil.copytree(V1 / "cache", tmp_path / "old")
    asked = EXPECTED["cache/asked"].tolist()
    sampling = {"temperature": 0.7, "seed": 3, "stop": "[.!]", "answer_start": "Well,"}
    for name, settings in {"greedy": {}, "sampled": sampling}.items():
        llm = op.LocalLLM(SMALL_LLM, max_new_tokens=6, device="cpu", cache=cache, **settings)
        assert llm.generate(asked) == EXPECTED[f"cache/{name}"].tolist() and "model" not in vars(llm)
    remote = op.RemoteLLM("http://127.0.0.1:9/v1", "fake", cache=cache)
    remote._complete = lambda instructions: pytest.fail("the server was asked")
    assert remote.generate(asked) == [text.upper() for text in asked]


def test_benchmark_results_of_version_1_are_not_run_again(tmp_path):
    shutil.copy(V1 / "bench" / "runs.jsonl", tmp_path)
    list(bench(["default"], tmp_path, Options(quick=True, seeds=1, any_code=True), workers=1))
    old, new = ((folder / "runs.jsonl").read_text("utf-8").splitlines() for folder in (V1 / "bench", tmp_path))
    assert new[: len(old)] == old and {json.loads(line)["job"]["method"] for line in new[len(old) :]} == set(rivals())
    old, new = ((folder / "default.md").read_text("utf-8").splitlines() for folder in (V1 / "bench", tmp_path))
    del old[1], new[1]  # The rule under the header, whose length is that of the longest name.
    assert [line.split() for line in new[: len(old)]] == [line.split() for line in old]


def test_benchmark_results_of_version_2_are_used_or_kept(tmp_path):
    path = Path(shutil.copy(STORED / "v5" / "bench" / "runs.jsonl", tmp_path))
    old = path.read_text("utf-8")
    row = json.loads(old)
    assert sweep(lambda job: {"new": 1}, [row["job"]], path, workers=1, any_code=True) == [row["result"]]
    assert sweep(lambda job: {"new": 1}, [row["job"]], path, workers=1) == [{"new": 1}]
    assert path.read_text("utf-8").startswith(old)


def test_a_log_folder_and_a_policy_with_doubt_and_a_history(tmp_path):
    logs = read_table(STORED / "v4" / "loop" / "logs")
    assert len(logs) == 40 and logs["reward"].sum() == 27 and logs["wait"].tolist() == list(range(40))
    live = shutil.copytree(STORED / "v4" / "loop" / "policy", tmp_path / "live")
    chooser = Chooser.load(live)
    assert chooser.version == logs["version"].iloc[0]
    for row in logs.itertuples():
        assert chooser.choose({}, key=row.key) == (row.prompt, pytest.approx(row.propensity))
    assert rollback(live).replaced == chooser.version and Chooser.load(live).prompts == ["a", "b"]


def test_a_teams_policy_of_version_4_keeps_its_paths_and_its_filter():
    chooser = Chooser.load(STORED / "v4" / "team", explore=0)
    assert [chooser.choose({"meta": {"shop": shop}}).prompt for shop in range(3)] == ["reply@1", "reply@2", "reply@1"]
    newer = pd.DataFrame({"kind": ["call", "tool"] * 30, "meta.shop": 1, "name": "reply", "version": [1, 1, 2] * 20})
    assert evaluate_logs(chooser, newer.assign(reward=range(60))).rows == 30
