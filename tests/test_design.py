"""Finding what was randomised and when, and the arithmetic of comparing prompts within strata."""

import numpy as np
import pytest
from helpers import plain_logs
from hypothesis import given
from hypothesis import strategies as st

import offline_prompts as op
from offline_prompts.bandit import sample_actions
from offline_prompts.units import assignments, returning
from offline_prompts_learners.data import Data
from offline_prompts_learners.design import Design
from offline_prompts_learners.design.periods import _likelihood, _running_likelihood
from offline_prompts_learners.design.two_way import TwoWay
from offline_prompts_learners.evaluation.intervals import Error, Picked, Range
from offline_prompts_learners.evaluation.noise import Noise
from offline_prompts_learners.models.withheld import find_withheld
from offline_prompts_learners.nn.sampling import assign_folds, hold_out, seeded


def drawn(rng, probs, known=True, **more):
    action = sample_actions(probs, rng.random(len(probs)))
    propensity = probs[np.arange(len(probs)), action] if known else None
    return plain_logs(action, rng.random(len(probs)), propensity, probs.shape[1], **more)


def visits(rng, sticky, known=True, ids=True, users=200):
    """The same 200 users at any seed."""
    people = np.random.default_rng(0)
    features, kept = people.normal(size=(users, 2)), people.integers(3, size=users)
    user = rng.integers(users, size=1500)
    action = kept[user] if sticky else rng.integers(3, size=1500)
    propensity = np.full(1500, 1 / 3) if known else None
    return user, plain_logs(action, rng.random(1500), propensity, 3, features[user], user_id=user if ids else None)


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("ids", [True, False])
def test_units_are_users_just_where_users_keep_their_prompts(known, ids):
    user, logs = visits(np.random.default_rng(1), True, known, ids)
    design = Design.of(logs)
    assert design.randomised_by == ("user" if ids else "features")
    assert design.n_units == len(set(user)) == len(set(zip(user, design.unit, strict=True)))
    logs = visits(np.random.default_rng(1), False, known, ids)[1]
    assert Design.of(logs).unit is None and Design.of(logs[logs.action.argsort()]).unit is None


def test_users_merge_into_the_accounts_that_were_randomised():
    account, logs = visits(np.random.default_rng(1), True)
    assert Design.of(logs.replace(user_id=3 * account + np.arange(1500) % 3)).n_units == len(set(account))


def test_a_greedy_policy_with_logged_propensities_is_not_sticky():
    rng = np.random.default_rng(0)
    user = rng.integers(100, size=3000)
    assert Design.of(drawn(rng, 0.02 + 0.94 * np.eye(3)[user % 3], user=user[:, None], user_id=user)).unit is None


@pytest.mark.parametrize("ids", [True, False])
def test_returning_users_count_only_if_they_kept_their_prompts(ids):
    earlier = assignments(visits(np.random.default_rng(1), True, ids=ids)[1])
    assert returning(earlier, visits(np.random.default_rng(2), True, ids=ids)[1]).mean() > 0.99
    assert not returning(earlier, visits(np.random.default_rng(2), False, ids=ids)[1]).any()


def test_no_split_parts_a_unit():
    logs = visits(np.random.default_rng(1), True)[1]
    train, test = logs.split(0.3)
    assert not set(train.user_id) & set(test.user_id) and len(test) == 1500 - len(train) == pytest.approx(450, abs=10)
    data = Data.of(logs)
    unit = data.rows.new_tensor(Design.of(logs).unit)
    train, held_out = hold_out(data.rows, seeded(0), 0.3, unit)
    assert len(train) + len(held_out) == 1500 and not set(unit[train].tolist()) & set(unit[held_out].tolist())
    fold, _ = assign_folds(data.rows, 4, seeded(0), unit)
    assert (
        len(set(zip(unit.tolist(), fold.tolist(), strict=True))) == len(unit.unique()) and fold.bincount().min() > 300
    )


@pytest.mark.parametrize("known", [True, False])
def test_periods_are_found_by_time_whatever_the_rows_order(known):
    rng = np.random.default_rng(0)
    time = rng.permutation(6000)
    truth = np.searchsorted([1000, 4500], time, "right")
    probs = np.array([[0.8, 0.2, 0], [0.3, 0.3, 0.4], [0.1, 0.1, 0.8]])[truth]
    assert np.mean(Design.of(drawn(rng, probs, known, time=time)).period == truth) > 0.995
    in_order = drawn(rng, probs[time.argsort()], known)
    assert np.mean(Design.of(in_order).period == np.sort(truth)) > 0.995


def test_traffic_that_swings_to_and_fro_and_audiences_that_swap_are_changes_too():
    rng = np.random.default_rng(0)
    day = np.arange(8000) // 400
    swinging = drawn(rng, np.array([[0.7, 0.3], [0.3, 0.7]])[day % 2], known=False, time=day)
    assert Design.of(swinging).n_periods == 20
    group = rng.integers(2, size=8000)
    swapping = drawn(rng, 0.1 + 0.8 * np.eye(2)[(group + (day >= 15)) % 2], user=group[:, None], time=day)
    assert np.array_equal(Design.of(swapping).period, day >= 15)


@pytest.mark.parametrize("prompts", [2, 30, 1500])
def test_steady_logs_have_one_period(prompts):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        logs = drawn(rng, np.tile(rng.dirichlet(np.ones(prompts)), (3000, 1)), False, user=rng.normal(size=(3000, 2)))
        assert Design.of(logs).n_periods == 1


@pytest.mark.parametrize("known", [True, False])
def test_a_sorted_file_has_no_periods(known):
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=4000)
    logs = drawn(rng, 0.2 + 0.6 * np.eye(2)[group], known, user=group[:, None])
    logs = logs.replace(reward=rng.random(4000) < 0.2 + 0.5 * logs.action)
    for column in (logs.action, logs.reward, group):
        assert Design.of(logs[column.argsort(kind="stable")]).n_periods == 1


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40))
def test_the_running_likelihood_is_that_of_each_prefix(labels):
    labels = np.array(labels)
    expected = [_likelihood(labels[: end + 1]) for end in range(len(labels))]
    assert _running_likelihood(labels) == pytest.approx(expected)


@given(st.integers(0, 999))
def test_the_two_way_fit_is_weighted_least_squares(seed):
    rng = np.random.default_rng(seed)
    prompt, stratum = np.r_[:4, rng.integers(4, size=56)], np.r_[0, 0, 0, 0, :3, rng.integers(3, size=53)]
    weight, outcome = rng.random(60) + 0.1, rng.normal(size=60)
    design = np.c_[np.eye(4)[prompt], np.eye(3)[stratum]]
    solver = np.linalg.pinv(design * weight[:, None] ** 0.5) * weight**0.5
    two_way = TwoWay(prompt, stratum, weight, 5)
    effect, level = two_way.fit(outcome)
    assert effect[prompt] + level[stratum] == pytest.approx(design @ solver @ outcome)
    assert two_way.coefficients(np.array([1.0, -1, 0, 0, 0])) == pytest.approx(solver[0] - solver[1], abs=1e-9)


def test_prompts_that_never_ran_together_are_not_linked():
    two_way = TwoWay(np.array([0, 1, 1, 2, 3]), np.array([0, 0, 1, 1, 2]), np.ones(5), 5)
    assert two_way.prompt_link.tolist() == [0, 0, 0, 1, -1]


def test_the_pooled_variance_is_that_of_the_random_effects_model():
    rng = np.random.default_rng(0)
    cluster = rng.integers(3000, size=20_000)
    noise = Noise.of(2 * rng.normal(size=3000)[cluster] + rng.normal(size=20_000), cluster, span=1)
    assert (noise.within, noise.between) == pytest.approx((1, 4), abs=0.25)
    few, h = noise.take(np.arange(300)), rng.normal(size=300)
    covariance = noise.within * np.eye(300) + noise.between * (cluster[:300, None] == cluster[:300])
    assert few.pooled(h) == pytest.approx(h @ covariance @ h)


@pytest.mark.parametrize("prompts", [1, 2, 5, 30])
def test_a_winners_interval_holds_however_far_the_leaders_are_ahead(prompts):
    error = Error(variance=1, degrees_of_freedom=1e6, picked=Picked(rivals=prompts))
    _, lower, upper = error.interval(0.0, 0.95, Range(-99, 99), is_gain=True)
    noise = np.random.default_rng(0).normal(size=(20_000, prompts))
    for leaders in {1, 2, prompts // 2}:
        for lead in np.arange(0, 8, 0.5):
            winner = (noise + lead * (np.arange(prompts) < leaders)).argmax(1)
            luck = noise[np.arange(20_000), winner]
            assert np.mean((lower < -luck) & (-luck < upper)) > 0.945 and np.mean(luck > -lower) < 0.03


@pytest.mark.parametrize("folds", [2, 5, 10])
@pytest.mark.parametrize("lead", [0, 1, 2, 4])
def test_both_ends_hold_for_stand_ins_that_each_take_the_winner_of_the_other_folds(folds, lead):
    error = Error(variance=1, degrees_of_freedom=1e6, picked=Picked(folds=folds))
    _, lower, upper = error.interval(0.0, 0.95, Range(-99, 99), is_gain=True)
    noise = np.random.default_rng(0).normal(0, folds**0.5, (20_000, folds))
    seen = lead + noise
    choice = np.sign(seen.sum(1, keepdims=True) - seen)
    luck = (choice * noise).mean(1)
    assert np.mean(luck > -lower) < 0.03 and np.mean(-luck > upper) < 0.03
    assert lead or luck.var() == pytest.approx(error.picked.downward_factor, rel=0.04)


@pytest.mark.parametrize("known", [True, False])
def test_withheld_groups_are_found_whole(known):
    """Prompt 0 is not for minors, and prompt 1 not for one region's business users."""
    rng = np.random.default_rng(0)

    def contexts(n):
        user = np.c_[rng.uniform(10, 70, n), rng.random(n) < 0.3, rng.random(n) < 0.4, rng.normal(size=n)]
        return user, np.c_[user[:, 0] < 18, (user[:, 1] > 0) & (user[:, 2] > 0), np.zeros((n, 2), bool)]

    user, barred = contexts(5000)
    limits = find_withheld(Data.of(drawn(rng, ~barred / (~barred).sum(1, keepdims=True), known, user=user)))
    user, barred = contexts(20_000)
    found = limits.withheld(limits.low.new_tensor(user)).numpy()
    assert found[barred].all() and np.mean(found[~barred]) < 0.002


def test_a_prompt_that_is_merely_rare_is_not_withheld():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        user = rng.normal(size=(3000, 3))
        greedy = drawn(rng, 0.003 + 0.988 * np.eye(4)[user.argmax(1)], user=user)
        even = drawn(rng, np.full((3000, 4), 0.25), known=False, user=user)
        assert not len(find_withheld(Data.of(greedy)).prompt) and not len(find_withheld(Data.of(even)).prompt)


def test_time_allowed_and_weight_are_checked_and_saved(tmp_path):
    moments = np.array(["1970-01-02", "1970-01-03T12"], "datetime64[s]")
    logs = plain_logs([0, 1], [0, 1], None, time=moments, allowed=[[1, 0], [1, 1]], weight=[1, 2.5])
    logs.save(tmp_path / "logs")
    back = op.LoggedDataset.load(tmp_path / "logs")[::-1]
    assert back.time.tolist() == [2.5, 1] and back.weight.tolist() == [2.5, 1]
    assert back.allowed.dtype == bool and back.allowed.tolist() == [[True, True], [True, False]]
    faults = {"action, row 1": {"allowed": [[1, 0], [1, 0]]}, "weight, row 0": {"weight": [0, 1]}}
    for message, fields in (faults | {"allowed has 3": {"allowed": np.ones((2, 3))}}).items():
        with pytest.raises(ValueError, match=message):
            logs.replace(**fields)
