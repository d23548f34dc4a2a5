"""The loop apart from HTTP: keys, exploration, the holdout, the log folder, versions and `monitor`."""

import dataclasses
import gzip
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import command, plain_logs
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtr

from offline_prompts import storage
from offline_prompts.tables import Layout, open_logs, read_table
from offline_prompts.tables.files.events import DECISION, FEEDBACK
from offline_prompts.units import find_units
from offline_prompts_learners import EpsilonGreedyPolicy, UniformPolicy
from offline_prompts_learners.doubt import Doubt
from offline_prompts_learners.evaluation.sequential import against_holdout, boundary
from offline_prompts_learners.models.reward.means import PromptMeans
from offline_prompts_learners.product import Chooser, evaluate_logs, keys, learn, monitor, rollback, ship
from offline_prompts_learners.product.server.deciding import Decider, Plan
from offline_prompts_learners.product.server.logbook import Logbook
from offline_prompts_learners.product.server.watching import Watcher

pytestmark = pytest.mark.usefixtures("bilinear_only")
STORED = Path(__file__).parent / "formats"


def ab_logs(rates, rows=1000, **more):
    """Each prompt has exactly its rate."""
    parts = [pd.DataFrame({"prompt": name, "reward": np.arange(rows) < rate * rows}) for name, rate in rates.items()]
    return pd.concat(parts).sample(frac=1, random_state=0).assign(propensity=1 / len(rates), **more)


def shares(chooser):
    return dict(zip(chooser.prompts, chooser.probs(pd.DataFrame({"any": [1]}))[0].tolist(), strict=True))


def test_a_key_keeps_its_prompt_and_keys_together_follow_the_propensities(tmp_path):
    learned = learn(ab_logs({"a": 0.5, "b": 0.3, "c": 0.3}), tmp_path, explore=0.6).chooser
    requests = pd.DataFrame({"user": range(6000)})
    chosen = Chooser.load(tmp_path).choose_all(requests, key="user")
    assert chosen["prompt"].value_counts(normalize=True).to_dict() == pytest.approx(
        {"a": 0.6, "b": 0.2, "c": 0.2}, abs=0.025
    )
    for row in chosen[:50].itertuples():
        assert learned.choose({}, key=row.user) == learned.choose({}, key=str(row.user)) == (row.prompt, row.propensity)
    # Who explores under one version says nothing of who does under the next.
    again = learn(ab_logs({"a": 0.6, "b": 0.3, "c": 0.3}), explore=0.6).chooser.choose_all(requests, key="user")
    assert (again["prompt"][chosen["prompt"] != "a"] == "a").mean() == pytest.approx(0.6, abs=0.04)


def test_exploration_goes_to_close_rivals_and_to_new_prompts():
    found = shares(
        learn(ab_logs({"best": 0.5, "close": 0.485, "far": 0.3}), prompts=["best", "close", "far", "new"]).chooser
    )
    assert found["far"] == pytest.approx(0.05 / 4) and found["new"] == pytest.approx(0.05 / 4 + 0.095)
    assert 0.05 < found["close"] < 0.21 and sum(found.values()) == pytest.approx(1)
    assert shares(learn(ab_logs({"best": 0.5, "close": 0.485}), explore=0.1).chooser)["close"] == pytest.approx(0.05)


@pytest.mark.parametrize(("rate", "is_still_tried"), [(0.45, True), (0.1, False)])
def test_a_prompt_added_later_is_tried_until_it_can_be_judged(rate, is_still_tried):
    later = pd.concat(
        [ab_logs({"a": 0.5}, 900).assign(propensity=0.9), ab_logs({"new": rate}, 100).assign(propensity=0.1)]
    )
    logs = pd.concat([ab_logs({"a": 0.5, "b": 0.3}), later.sample(frac=1, random_state=0)])
    found = shares(learn(logs).chooser)
    assert (found["new"] > 0.1) == is_still_tried and found["b"] == pytest.approx(0.0125 / 3)


def test_a_personalised_policy_explores_less_once_a_policy_has_run():
    """Each plan has two best prompts, so the doubt between them never ends."""
    rng = np.random.default_rng(0)

    def period(first_choice):
        plan, other = rng.integers(2, size=6000), rng.integers(4, size=6000)
        prompt = np.where(rng.random(6000) < first_choice, 2 * plan, other)
        propensity = (1 - first_choice) / 4 + first_choice * (prompt == 2 * plan)
        reward = rng.random(6000) < 0.3 + 0.3 * (prompt // 2 == plan)
        return pd.DataFrame({"user_plan": np.array(["free", "pro"])[plan], "prompt": prompt, "reward": reward}).assign(
            propensity=propensity
        )

    def most_explored(*periods):
        probs = learn(pd.concat(periods)).chooser.probs(pd.DataFrame({"user_plan": ["free", "pro"]}))
        return 1 - probs.max(1).min()

    test = period(0)
    assert most_explored(test) == pytest.approx(1 - 0.95 * 0.8 - 0.05 / 4, abs=1e-4)
    assert most_explored(test, period(0.8)) == pytest.approx(1 - 0.9875 * 0.95 - 0.0125 / 4, abs=1e-4)


@given(st.integers(0, 10**6), st.floats(0, 1), st.sampled_from([0.05, 0.2]))
def test_doubts_probabilities_are_its_formula(seed, epsilon, most):
    rng = np.random.default_rng(seed)
    score, error, untried = rng.normal(size=5), rng.random(5) * rng.choice([0.1, 3]), rng.random(5) < 0.3
    allowed = (rng.random(5) < 0.7) | (np.arange(5) == 0)
    model = PromptMeans(torch.tensor(score), 0.0, 0)
    policy = EpsilonGreedyPolicy(model, epsilon, doubt=Doubt(torch.tensor(error), torch.tensor(untried), most))

    best = np.where(allowed, score, -np.inf).argmax()
    chance = ndtr(-2 * (score[best] - score) / np.hypot(error, error[best])) * allowed * (np.arange(5) != best)
    odds = chance / (1 - chance)
    others = odds / (1 + odds.sum())
    others *= most / max(most, others.sum())
    others += 0.1 * (untried & allowed) / max(1, (untried & allowed).sum())
    others[best] += 1 - others.sum()
    expected = (1 - epsilon) * others + epsilon * allowed / allowed.sum()
    assert policy.probs(np.zeros((1, 0)), allowed[None])[0] == pytest.approx(expected, abs=1e-5)


def test_the_holdout_and_added_prompts_have_the_propensities_that_are_logged():
    chooser = learn(ab_logs({"a": 0.3, "b": 0.5}), explore=0.2).chooser
    plan = Plan(["a", "new"], control="a", holdout=0.25)
    decider = Decider(chooser, plan)
    decided = pd.DataFrame(decider.decide([decider.read({}, key, None) for key in range(20_000)]))
    expected = {"a": 0.25 + 0.75 * 0.9 * 0.1, "b": 0.75 * 0.9 * 0.9, "new": 0.75 * 0.1}
    assert decided["propensity"].to_numpy() == pytest.approx(decided["prompt"].map(expected).to_numpy())
    assert decided["prompt"].value_counts(normalize=True).to_dict() == pytest.approx(expected, abs=0.012)
    assert (decided["prompt"][decided["holdout"]] == "a").all()

    listed = Decider(None, plan)
    assert [one["holdout"] for one in listed.decide([listed.read({}, key, None) for key in range(500)])] == decided[
        "holdout"
    ][:500].tolist()
    (barred,) = decider.decide([decider.read({}, 1, ["new"])])
    assert (barred["prompt"], barred["propensity"]) == ("new", 1) and "holdout" not in barred


def test_a_request_that_leaves_no_prompt_fails_alone():
    decider = Decider(learn(ab_logs({"a": 0.3, "old": 0.5}), retired="old").chooser, Plan())
    refused, served = decider.decide([decider.read({}, None, ["old"]), decider.read({}, None, None)])
    assert "retired" in str(refused) and (served["prompt"], served["propensity"]) == ("a", 1)


def test_users_who_keep_a_prompt_until_the_next_version_are_units():
    rng = np.random.default_rng(0)
    user, time = rng.integers(100, size=20_000), np.sort(rng.random(20_000)) * 40
    sticky = rng.integers(2, size=(40, 100))[time.astype(int), user]
    for action, unit in ((sticky, "user"), (rng.permutation(sticky), "request")):
        assert find_units(plain_logs(action, time, np.full(len(user), 0.5), user_id=user, time=time))[0] == unit


def serve(folder, decider, requests, feedback):
    """As a server does. `feedback` gives the fields for a decision, or None."""
    log = Logbook(folder)
    decisions = decider.decide(
        [
            decider.read(
                attributes, key, attributes.pop("allowed") if isinstance(attributes.get("allowed"), list) else None
            )
            for attributes, key in requests
        ]
    )
    prefix = len(list(folder.glob("*")))
    for number, decision in enumerate(decisions):
        decision["id"] = f"{prefix}-{number}"
        log.append(DECISION, [decision], decider.description)
    given_back = [{"id": one["id"], **fields} for one in decisions if (fields := feedback(one))]
    log.append(FEEDBACK, given_back, decider.description)
    log.close()
    return decisions


def users(start, count):
    return [
        ({"plan": ["free", "pro"][key % 2]} | ({"age": key % 50} if key % 3 else {}), key)
        for key in range(start, start + count)
    ]


def likes_its_own(decision):
    liked = {"free": "a", "pro": "b"}[decision["attributes"]["plan"]] == decision["prompt"]
    return {"reward": 1} if keys.draw_for(decision["key"], "luck") < (0.6 if liked else 0.2) else None


def test_learn_and_evaluate_need_no_flags_for_a_log_folder(tmp_path):
    logs, policy = tmp_path / "logs", tmp_path / "policy"
    serve(logs, Decider(None, Plan(["a", "b"])), users(0, 1500), likes_its_own)
    report = json.loads(command("learn", logs, "--out", policy, "--json").stdout)
    assert report["verdict"] == "better" and report["gain"]["lower"] < 0.19 < report["gain"]["upper"]
    assert any("count as reward 0" in note for note in report["notes"])
    chooser = Chooser.load(policy, explore=0)
    assert [chooser.choose({"plan": plan}).prompt for plan in ("free", "pro")] == ["a", "b"]  # With no age.
    with pytest.raises(ValueError, match="no attribute 'plan'"):
        chooser.choose({"age": 3})

    # Then with a prompt that the policy does not know.
    serve(logs, Decider(Chooser.load(policy), Plan(["c"], "a", 0.3)), users(1500, 2500), likes_its_own)
    judged = evaluate_logs(policy, logs, control="a")
    assert (judged.rows, judged.rows_seen_before, judged.verdict) == (2500, 1500, "better")
    assert judged.gain.lower < 0.19 < judged.gain.upper
    assert learn(logs, against=policy).chooser.prompts == ["a", "b", "c"]


@pytest.mark.parametrize("personalised", [True, False])
def test_the_live_policy_gains_nothing_over_itself_beside_a_holdout(personalised, tmp_path):
    """The control is far worse, and slower. Dropping the holdout would gain 0.12 and save 0.3 seconds."""

    def feedback(decision):
        liked = "b" if personalised and decision["attributes"]["plan"] == "pro" else "a"
        reward = keys.draw_for(decision["key"], "luck") < (0.6 if decision["prompt"] == liked else 0.2)
        seconds = keys.draw_for(decision["key"], "time") + (decision["prompt"] == "old")
        return {"reward": int(reward), "metrics": {"latency": seconds}}

    logs, plan = tmp_path / "logs", Plan(["a", "b", "old"], "old", 0.3)
    serve(logs, Decider(None, plan), users(0, 1500), feedback)
    live = learn(logs, explore=0.1, guardrail="latency").chooser
    serve(logs, Decider(live, plan), users(1500, 2500), feedback)
    for judged in (evaluate_logs(live, logs), learn(logs, explore=0.1).report):
        assert judged.verdict == "unclear" and abs(judged.gain.value) < 0.03
        assert abs(judged.guardrails["latency"].value) < 0.03
        assert judged.baseline_value == pytest.approx(0.7 * 0.573 + 0.3 * 0.2, abs=0.04)
    assert evaluate_logs(live, logs, control="old").gain.value == pytest.approx(0.373, abs=0.06)


def test_attributes_may_have_the_names_of_the_logs_own_fields(tmp_path):
    named = {
        "prompt": "x",
        "reward": 5,
        "Key": "k",
        "time": 3,
        "sentence": "s",
        "allowed": True,
        "tags": ["a"],
        "geo": {"land": "NA"},
    }
    decisions = serve(
        tmp_path,
        Decider(None, Plan(["a", "b"])),
        [(named, key) for key in range(40)],
        lambda one: {"reward": int(one["prompt"] == "a")},
    )
    logs = open_logs(tmp_path, Layout())
    assert (
        logs.prompt.tolist() == [one["prompt"] for one in decisions]
        and logs.reward.tolist() == (logs.prompt == "a").tolist()
    )
    assert set(logs.user) == {"prompt", "reward", "Key", "sentence", "allowed", "geo.land"}
    decider = Decider(learn(tmp_path, explore=0).chooser, Plan())
    assert decider.decide([decider.read(named, None, None)])[0]["prompt"] == "a"


def test_feedback_that_is_late_repeated_elsewhere_or_copied(tmp_path):
    decider = Decider(None, Plan(["a"]))
    first, second, _ = (one["id"] for one in serve(tmp_path / "one", decider, users(0, 3), lambda one: None))
    with pytest.raises(ValueError, match="no decision has a reward yet"):
        learn(tmp_path / "one")
    for feedback in (
        {"id": first, "reward": 3},
        {"id": first, "reward": 1},
        {"id": second, "reward": 0},
        {"id": "?", "reward": 1},
    ):
        Logbook(tmp_path / "two").append(FEEDBACK, [feedback], decider.description)
    for file in list(tmp_path.glob("*/*")):
        file.with_name(f"copy of {file.name}.gz").write_bytes(
            gzip.compress(file.read_bytes() + b'{"offline_prompts":1,"ty')
        )
    (tmp_path / "two" / "empty.jsonl").touch()

    logs = open_logs([tmp_path / "two", tmp_path / "one"], Layout())
    assert logs.reward.tolist() == [1, 0] and len(logs.unrated) == 1
    assert "1 of 4 feedbacks are for no decision" in logs.notes[0] and "5 unfinished" in logs.notes[1]
    assert open_logs(tmp_path, Layout(repeated_feedback="sum", missing_feedback="zero")).reward.tolist() == [4, 0, 0]


def test_a_deleted_file_is_replaced_and_a_newer_format_refused(tmp_path):
    decider, log = Decider(None, Plan(["a"])), Logbook(tmp_path / "logs")
    for name in ("gone", "kept"):
        shutil.rmtree(tmp_path / "logs", ignore_errors=True)
        log.append(DECISION, [decider.decide([decider.read({}, None, None)])[0] | {"id": name}], decider.description)
    assert read_table(tmp_path / "logs")["id"].tolist() == ["kept"]
    (tmp_path / "logs" / "new.jsonl").write_text('{"offline_prompts": 2, "type": "decision"}\n')
    with pytest.raises(ValueError, match=r"line 1 .* upgrade"):
        read_table(tmp_path / "logs")


def test_learning_again_keeps_the_live_policys_settings(tmp_path):
    def purchases(decision):
        buys = keys.draw_for(decision["key"], "luck") < {"a": 0.1, "b": 0.5, "old": 0.9}[decision["prompt"]]
        return {"reward": {"a": 49, "b": 19.99, "old": 25}[decision["prompt"]]} if buys else None

    serve(tmp_path, Decider(None, Plan(["a", "b", "old"])), users(0, 900), purchases)
    with pytest.raises(ValueError, match="every reward is above 0"):
        learn(tmp_path)
    first = learn(tmp_path, missing_feedback="zero", retired="old").chooser
    serve(tmp_path, Decider(first, Plan()), users(900, 100), purchases)
    again = learn(tmp_path, explore=0)
    assert again.chooser.choose({"plan": "pro"}).prompt == "b" and "`missing_feedback=` zero" in " ".join(again.notes)
    assert learn(tmp_path, prompts=["a", "b", "old"], explore=0).chooser.choose({"plan": "pro"}).prompt == "old"


def test_one_zero_does_not_turn_clicks_into_ratings(tmp_path):
    serve(
        tmp_path,
        Decider(None, Plan(["a", "b"])),
        users(0, 300),
        lambda one: {"reward": 0} if one["key"] == "0" else likes_its_own(one),
    )
    assert open_logs(tmp_path, Layout()).unrated.empty


def test_attributes_as_clients_vary_them(tmp_path):
    requests = [
        ({["Plan", "plan"][key % 2]: "pro", "app": ["1.9", "1.10"][key % 2], "ts": 1.8e9 + key}, key)
        for key in range(200)
    ]
    serve(tmp_path, Decider(None, Plan(["a", "b"])), requests, lambda one: {"reward": int(one["prompt"] == "a")})
    assert open_logs(tmp_path, Layout()).user == {"app": "category", "Plan": "category"}
    assert learn(tmp_path, explore=0).chooser.choose({"plan": "pro", "app": "2.0.1"}).prompt == "a"


def test_a_requests_own_list_makes_no_rule_and_a_policys_rule_lasts(tmp_path):
    rng = np.random.default_rng(0)
    plan = rng.choice(["free", "pro"], 900)
    action = np.where(plan == "free", rng.choice(["a", "b"], 900), rng.choice(["a", "b", "c"], 900))
    earlier = pd.DataFrame(
        {
            "user_plan": plan,
            "variant": action,
            "click": action == "c",
            "propensity": np.where(plan == "free", 1 / 2, 1 / 3),
        }
    )
    ruled = learn(earlier, prompt="variant", reward="click").chooser
    requests = [({"user_plan": ["free", "pro"][key % 2]}, key) for key in range(600)]
    free = pd.DataFrame({"user_plan": ["free"]})

    def outcome(decision):
        return {"reward": int(decision["prompt"] == "c")}

    serve(tmp_path / "ruled", Decider(ruled, Plan()), requests, outcome)
    for logs in (tmp_path / "ruled", [earlier, tmp_path / "ruled"]):
        learned = learn(logs)
        assert learned.chooser.probs(free)[0, learned.chooser.prompts.index("c")] == 0
    assert learned.report.train_rows == 1500

    listed = [(attributes | {"allowed": ["a", "b"] if key % 2 == 0 else None}, key) for attributes, key in requests]
    serve(tmp_path / "listed", Decider(None, Plan(["a", "b", "c"])), listed, outcome)
    assert learn(tmp_path / "listed").chooser.choose({"user_plan": "free"}, ["c"]) == ("c", 1)


def test_a_first_policy_rolls_back_to_the_list(tmp_path):
    version = learn(ab_logs({"a": 0.9, "b": 0.1}, 30), tmp_path).chooser.version
    watcher = Watcher(tmp_path, Plan(["a", "b"]), None, None)
    for to, expected in (("none", "list-"), (version, version)):
        rollback(tmp_path, to)
        watcher.refresh()
        assert watcher.decider.version.startswith(expected)


def best_of(folder):
    return Chooser.load(folder, explore=0).choose({}).prompt


def test_every_replaced_policy_is_kept_and_rollback_steps_back(tmp_path):
    live, versions = tmp_path / "live", {}
    for best in "abbc":
        rates = dict.fromkeys("abc", 0.1) | {best: 0.9}
        versions[best] = learn(ab_logs(rates, 30), live, force=True).chooser.version
    assert rollback(live) == (versions["b"], versions["c"]) and best_of(live) == "b"
    assert versions["a"] in command("rollback", live).stdout and best_of(live) == "a"
    with pytest.raises(ValueError, match=f"no earlier policy.*{versions['c']}"):
        rollback(live)
    with pytest.raises(ValueError, match="has no version"):
        rollback(live, to="..")
    rollback(live, to=versions["c"])
    assert best_of(live) == "c" and (live / "report.html").exists()


def test_learn_says_what_it_replaced_and_how_to_undo_that(tmp_path):
    live = tmp_path / "live"
    first = learn(ab_logs({"a": 0.9, "b": 0.1}, 30), live)
    ab_logs({"a": 0.1, "b": 0.9}, 30).to_csv(tmp_path / "logs.csv")
    undo = command("learn", tmp_path / "logs.csv", "--out", live, "--force").stdout.splitlines()[-1]
    assert first.replaced is None and best_of(live) == "b"
    command(*shlex.split(undo)[1:])
    assert best_of(live) == "a"


def test_a_folder_of_the_wrong_kind_is_named_and_left_alone(tmp_path):
    live = tmp_path / "live"
    policy = learn(ab_logs({"a": 0.9, "b": 0.1}, 30), live).chooser.policy
    with pytest.raises(ValueError, match="holds a policy from learn"):
        UniformPolicy(2).save(live)
    with pytest.raises(ValueError, match="no folder of tables"):
        learn(live)
    with pytest.raises(ValueError, match="not a policy's folder"):
        rollback(tmp_path, "none")
    policy.epsilon = 0.5
    policy.save(live)
    assert Chooser.load(live).policy.epsilon == 0.5


def test_a_policy_of_version_1_comes_back_whole(tmp_path):
    live = shutil.copytree(STORED / "learned-v1", tmp_path / "live")
    before = {file.name: file.read_bytes() for file in live.iterdir()}
    learn(ab_logs({"a": 0.9, "b": 0.1}, 30), live, force=True)
    rollback(live)
    assert {file.name: file.read_bytes() for file in live.iterdir() if file.is_file()} == before


def test_a_damaged_policy_is_neither_shipped_nor_returned_to(tmp_path, monkeypatch):
    live, candidate = tmp_path / "live", tmp_path / "candidate"
    first = learn(ab_logs({"a": 0.9, "b": 0.1}, 30), live).chooser.version
    learn(ab_logs({"a": 0.1, "b": 0.9}, 30), candidate)
    with monkeypatch.context() as killed:  # Between committing the new files and moving them into place.
        killed.setattr(storage, "_move_next", lambda folder: None)
        ship(candidate, live)
    assert best_of(live) == "b" and rollback(live).version == first and best_of(live) == "a"

    ship(candidate, live)
    for folder in (candidate, live / "versions" / first):
        (folder / "policy.safetensors").write_bytes(b"damaged")
    for change in (lambda: ship(candidate, live), lambda: rollback(live)):
        with pytest.raises(ValueError, match="cannot open a policy"):
            change()
    assert best_of(live) == "b"


def test_the_boundary_is_crossed_by_about_its_risk_at_most():
    rows = np.arange(100, 200_001, 100)
    means = np.random.default_rng(0).normal(size=(2000, len(rows))).cumsum(1) / np.sqrt(rows / 100)
    crossed = (np.abs(means) > [boundary(one, 0.05) for one in rows]).any(1).mean()
    assert 0.015 < crossed < 0.05 and (np.abs(means) > 1.96).any(1).mean() > 0.4


def test_a_holdout_that_grew_while_rewards_drifted_shows_no_difference():
    rng = np.random.default_rng(0)
    share = np.repeat([0.05, 0.5], 20_000)
    outcome = (rng.random(len(share)) < np.where(share < 0.1, 0.2, 0.6)).astype(float)
    found = against_holdout(outcome, rng.random(len(share)) < share, share, np.arange(len(share)), 0.05)
    assert found.lower < 0 < found.upper < 0.08


def test_monitor_judges_the_live_version_by_its_own_goal(tmp_path):
    def outcomes(decision):
        luck = keys.draw_for(decision["key"], "luck")
        return {
            "reward": int(luck < {"a": 0.3, "b": 0.6}[decision["prompt"]]),
            "metrics": {"latency": luck + (decision["prompt"] == "b")},
        }

    plan = Plan(["a", "b"], control="a", holdout=0.2)
    serve(tmp_path, Decider(None, dataclasses.replace(plan, control=None)), users(0, 100), outcomes)
    with pytest.raises(ValueError, match="no holdout"):
        monitor(tmp_path)
    plain = learn(ab_logs({"a": 0.3, "b": 0.6}), explore=0).chooser
    serve(tmp_path, Decider(plain, plan), users(0, 20), outcomes)
    assert (
        monitor(tmp_path).reward.lower is None
        and json.loads(command("monitor", tmp_path, "--json").stdout)["verdict"] == "unclear"
    )
    serve(tmp_path, Decider(plain, plan), users(20, 1000), outcomes)
    status = monitor(tmp_path)
    assert (status.verdict, status.version, status.decisions) == ("better", plain.version, 1020)
    assert status.reward.lower < 0.3 < status.reward.upper and "clearly better" in command("monitor", tmp_path).stdout
    assert monitor(tmp_path, minimise=True).alarm

    guarded = learn(ab_logs({"a": 0.3, "b": 0.6}, latency=1), guardrail="latency", explore=0).chooser
    serve(tmp_path, Decider(guarded, plan), users(0, 1000), outcomes)
    ran = command("monitor", tmp_path, "--json", check=False)
    found = json.loads(ran.stdout)
    assert (ran.returncode, found["verdict"], found["reward"]["verdict"]) == (3, "worse", "better")
    assert found["guardrails"][0]["lower"] < -1 < found["guardrails"][0]["upper"]
    assert monitor(tmp_path, version=plain.version).verdict == "better"
