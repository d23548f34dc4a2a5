"""A policy's folder, and serving from it: as it was trained, whole after any interruption, and private."""

import itertools
import json
import os
import shutil
import socket
import stat
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import command, program

from offline_prompts_learners.product import Chooser, choose, evaluate_logs, learn, parts, workflow

pytestmark = pytest.mark.usefixtures("bilinear_only")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
POSIX = pytest.mark.skipif(os.name != "posix", reason="needs fork, permissions and terminals")


def tiered(n, seed, prompts=("a", "b")):
    """Tier 1 likes the first prompt, and tier 2 the second."""
    rng = np.random.default_rng(seed)
    tier, prompt = rng.integers(2, size=(2, n))
    reward = rng.random(n) < 0.2 + 0.6 * (tier == prompt)
    return pd.DataFrame({"user_tier": tier + 1, "prompt": np.array(prompts)[prompt], "reward": reward})


@pytest.fixture(scope="module")
def tiers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiers") / "policy"
    logs = tiered(400, 0).astype({"user_tier": float}).astype(str).assign(user_age=range(400))
    learn(logs, folder, category="user_tier", explore=0)
    return folder


def test_a_category_written_as_a_float_is_served_as_any_whole_number(tiers):
    chooser = Chooser.load(tiers)
    for tier, prompt in [(1, "a"), (2, "b")]:
        spellings = [tier, float(tier), str(tier), f"{tier}.0"]
        assert {chooser.choose({"user_tier": one, "user_age": 9}).prompt for one in spellings} == {prompt}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requests.csv", "user_tier,user_age\n1,5\n,\n2,5\n\n"),
        ("requests.jsonl", '{"user_tier": 1, "user_age": 5}\n{}\n{"user_tier": 2}\n'),
    ],
)
def test_a_request_with_nothing_in_it_gets_a_prompt(tiers, name, text, tmp_path):
    (tmp_path / name).write_text(text)
    chosen = choose(tiers, tmp_path / name)["prompt"]
    assert chosen.notna().tolist() == [True] * 3 and chosen[[0, 2]].tolist() == ["a", "b"]


def test_a_file_of_one_feature_keeps_its_gaps_and_commas(tmp_path):
    learn(tiered(400, 0).replace({"user_tier": {1: "x, y", 2: "z; w"}}), tmp_path / "policy", explore=0)
    (tmp_path / "requests.csv").write_text("user_tier\nx, y\n\nz; w\n\n")
    chosen = choose(tmp_path / "policy", tmp_path / "requests.csv")["prompt"]
    assert len(chosen) == 3 and chosen[[0, 2]].tolist() == ["a", "b"]


@pytest.mark.parametrize("query", ["prompt", "user_tier"])
def test_a_column_called_prompt_that_is_something_else_is_kept(query):
    logs = (
        tiered(400, 0)
        .rename(columns={"prompt": "variant"})
        .assign(prompt=lambda rows: "Q" + rows["user_tier"].astype(str))
    )
    chooser = learn(logs, prompt="variant", query=[query], user=[], explore=0).chooser
    chosen = chooser.choose_all(pd.DataFrame({"prompt": ["Q1", "Q2"], "user_tier": [1, 2]}))
    assert chosen["prompt"].tolist() == ["Q1", "Q2"] and chosen["variant"].tolist() == ["a", "b"]


def test_the_nested_object_that_was_logged_is_served(tmp_path):
    logs = tiered(400, 0)
    logs["user"] = [{"account": {"tier": int(tier)}} for tier in logs.pop("user_tier")]
    logs.to_json(tmp_path / "logs.jsonl", orient="records", lines=True)
    chooser = learn(tmp_path / "logs.jsonl", explore=0).chooser
    request = {"user": {"account": {"tier": 2}}}
    assert chooser.choose(request).prompt == chooser.choose({"user.account.tier": 2}).prompt == "b"
    chosen = chooser.choose_all(pd.DataFrame([request], index=pd.Index([7], name="id")))
    assert chosen.to_dict("index") == {7: request | {"prompt": "b", "propensity": 1}}


@POSIX
def test_the_folder_itself_stays_with_its_permissions(tmp_path):
    (folder := tmp_path / "policy").mkdir(0o700)
    (folder / "lost+found").mkdir()
    before = folder.stat().st_ino
    learn(tiered(100, 0), folder)
    (folder / "report.html").chmod(0o600)
    learn(tiered(100, 1), folder, force=True)
    assert folder.stat().st_ino == before and os.listdir(tmp_path) == ["policy"]
    files = {"policy.safetensors", "featuriser.safetensors", "report.html"}
    assert set(os.listdir(folder)) == {*files, "lost+found", "versions", "history.json"}
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "report.html")] == [0o700, 0o600]


def test_a_place_that_cannot_be_written_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(workflow, "open_logs", lambda *given: pytest.fail("the logs were read"))
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot write in"):
        learn(tiered(100, 0), tmp_path / "file" / "policy")


def test_an_interruption_at_any_rename_leaves_the_old_policy_or_the_new(tmp_path, monkeypatch):
    old = tiered(100, 0).assign(sentence=lambda rows: rows["reward"].map({True: "Glad to.", False: "No."}))
    learn(old, tmp_path / "old")
    rename, outcomes = os.replace, []
    for stop_at in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(stop_at))
        renames = itertools.count()

        def interrupted(source, target, renames=renames, stop_at=stop_at):
            if next(renames) == stop_at:
                raise KeyboardInterrupt
            rename(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", interrupted)
            try:
                learn(tiered(100, 1, ("x", "y")), folder, force=True)
                break
            except KeyboardInterrupt:
                chooser = Chooser.load(folder)
        outcomes.append((*chooser.prompts, chooser.scorer is not None))
    assert set(outcomes) == {("a", "b", True), ("x", "y", False)}
    learn(tiered(100, 2, ("p", "q")), half_moved := tmp_path / str(stop_at - 1), force=True)
    assert Chooser.load(half_moved).prompts == ["p", "q"] and sorted(os.listdir(half_moved)) == sorted(
        os.listdir(folder)
    )


def test_files_of_different_runs_and_damaged_ones_are_refused(tmp_path):
    for seed in (0, 1):
        learn(tiered(100, seed), tmp_path / str(seed))
    chooser = Chooser.load(tmp_path / "0", explore=0.5)
    chooser.policy.save(tmp_path / "0")
    assert Chooser.load(tmp_path / "0").policy.epsilon == 0.5
    shutil.copy(tmp_path / "1" / "policy.safetensors", tmp_path / "0")
    with pytest.raises(ValueError, match="different runs"):
        Chooser.load(tmp_path / "0")
    path = tmp_path / "1" / "policy.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(ValueError, match="damaged"):
        Chooser.load(tmp_path / "1")


def test_the_folder_names_nobody(tmp_path):
    rng = np.random.default_rng(0)
    person, prompt = rng.integers(4, size=1200), rng.integers(2, size=1200)
    names = np.array(["quillon", "zarabeth", "oswyn", "thessaly"])[person]
    logs = pd.DataFrame({"user_contact": [f"{name}@example.org" for name in names], "user_first_name": names})
    logs = logs.assign(
        user_phone=15550104321 + 7 * person, user_plan=np.where(person % 2, "team", "solo"), prompt=prompt
    )
    logs = logs.assign(
        sentence=[f"Dear {name}, it ships." for name in names], reward=person % 2 == prompt, date=logs["user_contact"]
    )
    learned = learn(logs, tmp_path / "policy", where="user_contact!=thessaly@example.org")
    held = b"".join(path.read_bytes() for path in (tmp_path / "policy").iterdir()).lower()
    assert learned.report.personalised and b"user_plan = team" in held
    assert [word for word in [*set(names), "example.org", "155501043"] if word.encode() in held] == []


@POSIX
def test_logged_text_sends_no_codes_to_a_terminal(tiers, tmp_path):
    import pty

    (tmp_path / "requests.csv").write_text("user_tier,user_age,note\x1b[2J\n1,5,\x1b]0;title\x07\n")
    ours, theirs = pty.openpty()
    subprocess.run([program("offline-prompts"), "choose", tiers, tmp_path / "requests.csv"], stdout=theirs, check=True)
    shown = os.read(ours, 10_000)
    assert b"\x1b" not in shown and rb"\x1b]0;title" in shown
    assert "\x1b]0;title\x07" in command("choose", tiers, tmp_path / "requests.csv").stdout


@pytest.fixture(scope="module")
def text_policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text") / "policy"
    logs = tiered(300, 0)
    topics = {1: "My card was charged twice for order", 2: "The app crashes when I open page"}
    logs["query"] = [f"{topics[tier]} {at % 15}" for at, tier in enumerate(logs.pop("user_tier"))]
    learn(logs, folder, explore=0.9)
    return folder


def test_another_encoder_is_refused_and_a_moved_one_is_not(text_policy, tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM)
    model.save(str(tmp_path / "moved"))
    requests = pd.DataFrame({"query": ["You billed me two times"]})
    assert Chooser.load(text_policy, encoder=str(tmp_path / "moved")).probs(requests).argmax() == 0
    for weight in list(model.parameters())[-4:-2]:
        weight.data.neg_()
    model.save(str(tmp_path / "other"))
    with pytest.raises(ValueError, match="not the encoder that the policy learned with"):
        Chooser.load(text_policy, encoder=str(tmp_path / "other"))


FORKING = """
import json, os, signal, sys
import torch
from offline_prompts_learners.product import Chooser

torch.set_num_threads(2)
chooser = Chooser.load(sys.argv[1], seed=0)
chooser.choose({"query": "A long question about my card. " * 30})
for worker in range(2):
    if not os.fork():
        signal.alarm(60)
        request = {"query": f"It crashes {worker} times. " * 30}
        print(json.dumps([chooser.choose(request).prompt for _ in range(60)]), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


@POSIX
def test_a_text_policy_loads_with_no_hub_and_serves_in_forked_workers(text_policy):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "OMP_NUM_THREADS": "2"}
        ran = subprocess.run(
            [sys.executable, "-c", FORKING, text_policy], env=environment, capture_output=True, timeout=200
        )
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert ran.returncode == 0, ran.stderr
    one, other = map(json.loads, ran.stdout.splitlines())
    assert one != other and set(one) == {"a", "b"}


@pytest.fixture
def in_parts(monkeypatch):
    def split(rows):
        monkeypatch.setattr(parts, "WHOLE_ROWS", rows)

    return split


def plain_test(n, seed, lift):
    rng = np.random.default_rng(seed)
    prompt = rng.choice(["a", "b", "c"], n)
    reward = rng.random(n) < 0.3 + lift * (prompt == "b")
    return pd.DataFrame({"prompt": prompt, "reward": reward, "propensity": 1 / 3, "user_id": rng.permutation(n)})


def test_logs_in_parts_give_the_verdict_of_all_their_rows(in_parts, tmp_path):
    changed = 0
    for seed in range(4):
        logs = plain_test(12_000, seed, 0.025).assign(wait=1 + np.arange(12_000) % 3)
        in_parts(10**6)
        whole = learn(logs, explore=0, guardrail="wait").report
        in_parts(1000)
        learned = learn(logs, tmp_path / str(seed), explore=0, guardrail="wait")
        split = learned.report
        assert split.best_single == whole.best_single and learned.chooser.choose({}).prompt == "abc"[whole.best_single]
        assert split.prompts["rows"].tolist() == whole.prompts["rows"].tolist() and split.train_rows < 1200
        assert split.prompts["value"].tolist() == pytest.approx(whole.prompts["value"].tolist(), abs=0.002)
        for ours, theirs in [(split.gain, whole.gain), (split.guardrails["wait"], whole.guardrails["wait"])]:
            assert ours.standard_error == pytest.approx(theirs.standard_error, rel=0.1)
            assert (ours.lower, ours.upper) == pytest.approx((theirs.lower, theirs.upper), abs=theirs.standard_error)
        changed += (
            learn(parts.Parts(workflow.open_logs(logs, workflow.Layout()), 0)[0].table).report.best_single
            != split.best_single
        )
    assert changed
    with pytest.raises(ValueError, match="12000 of these 12000 rows"):
        evaluate_logs(tmp_path / "3", logs)
    assert evaluate_logs(tmp_path / "3", plain_test(5000, 9, 0.2).assign(wait=1)).rows == 5000


def test_a_personalised_policy_from_one_part_is_judged_on_all(in_parts):
    in_parts(1500)
    report = learn(tiered(9000, 0).assign(propensity=0.5), explore=0).report
    assert report.personalised and report.test_rows == 9000
    assert report.gain.lower < 0.3 < report.gain.upper and report.gain.upper - report.gain.lower < 0.025
