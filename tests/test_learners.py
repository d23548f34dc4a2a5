import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import Probs, synthetic

import offline_prompts as op
from offline_prompts_learners import (
    DR,
    DSO,
    IS,
    POTEC,
    AutoLearner,
    BehaviourCloning,
    DoublyRobustDSO,
    EpsilonGreedyPolicy,
    OnlinePG,
    Problem,
    Regression,
    RewardModel,
    SentenceRegression,
    SoftmaxPolicy,
    UniformPolicy,
    load_policy,
)

ALL = [Regression, IS, DR, POTEC, DSO, SentenceRegression, DoublyRobustDSO, AutoLearner]
VARIANTS = [
    IS(policy="embedding"),
    Regression(reward_model=RewardModel("towers", "prompt", conservative=1.0)),
    POTEC(clusters=3, pairwise=True),
    POTEC(gradient="is"),
    POTEC(gradient="regression"),
    DSO(kernel="uniform", density="monte_carlo", bandwidth=3.0),
    DSO(density="network", embedding_noise=1.0),
    DSO(gradient="sampled"),
    *(SentenceRegression(family=family) for family in ("bilinear", "mlp", "towers")),
]


def brief(kind, **settings):
    return kind(**settings) if kind is AutoLearner else kind(steps=10, **settings)


@pytest.mark.parametrize("learner", [kind() for kind in ALL] + VARIANTS, ids=lambda learner: type(learner).__name__)
def test_each_learner_solves_an_easy_problem_and_reloads_exactly(learner, easy_env, easy_logs, tmp_path):
    policy = learner.fit(easy_logs)
    assert op.evaluate(easy_env, policy, 1000).optimality > 0.65
    policy.save(tmp_path)
    assert np.array_equal(load_policy(tmp_path).probs(easy_logs.obs), policy.probs(easy_logs.obs))


def test_the_sampled_gradient_usually_solves_it_with_an_embedding_policy(easy_env, easy_logs, tmp_path):
    """Its noise can lock such a policy onto too few prompts, and rounding decides on which seeds."""
    learners = [DSO(gradient="sampled", policy="embedding", learning_rate=0.001, seed=seed) for seed in range(3)]
    policies = [learner.fit(easy_logs) for learner in learners]
    assert np.median([op.evaluate(easy_env, policy, 1000).optimality for policy in policies]) > 0.65
    policies[0].save(tmp_path)
    assert np.array_equal(load_policy(tmp_path).probs(easy_logs.obs), policies[0].probs(easy_logs.obs))


def test_online_policy_gradient_solves_it_too(easy_env):
    assert op.evaluate(easy_env, OnlinePG(steps=200).fit(easy_env), 1000).optimality > 0.85


@pytest.mark.parametrize("kind", ALL)
def test_the_seed_alone_decides_and_true_rewards_are_not_read(kind, easy_logs):
    logs, state = easy_logs[:50], torch.get_rng_state()
    first = brief(kind).fit(logs).probs(logs.obs)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(123)
    assert np.array_equal(brief(kind).fit(logs.replace(expected_reward=None)).probs(logs.obs), first)
    if kind is not AutoLearner:  # On so few rows it takes the A/B test's winner, which no seed changes.
        assert not np.array_equal(brief(kind, seed=1).fit(logs).probs(logs.obs), first)


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize(
    "change",
    [
        {"reward": np.ones(60)},
        {
            "user": np.zeros((60, 0)),
            "query": np.zeros((60, 0)),
            "prompt_embedding": np.zeros((12, 0)),
            "propensity": None,
        },
        {
            "sentence_embedding": np.full((60, 3), 7.0),
            "action": np.zeros(60),
            "prompt_embedding": np.ones((1, 2)),
            "propensity": np.ones(60),
        },
    ],
    ids=["constant reward", "no features", "one prompt"],
)
def test_degenerate_logs_give_valid_probabilities(kind, change, easy_logs):
    logs = easy_logs[:60].replace(**change)
    assert brief(kind).fit(logs).probs(logs.obs).sum(1) == pytest.approx(1, abs=1e-5)


@pytest.mark.usefixtures("bilinear_only")
@pytest.mark.parametrize("kind", [DSO, AutoLearner])
def test_units_do_not_matter(kind, easy_env, easy_logs):
    logs = easy_logs.replace(
        user=easy_logs.user * 1e3 + 50,
        reward=easy_logs.reward * 1e-3 + 5,
        sentence_embedding=easy_logs.sentence_embedding * 1e-4,
    )
    policy = kind().fit(logs)
    converted = Probs(lambda obs: policy.probs(np.c_[obs[:, :5] * 1e3 + 50, obs[:, 5:]]))
    assert op.evaluate(easy_env, converted, 1000).optimality > 0.8


def test_watching_does_not_change_what_is_learned(easy_env, easy_logs):
    watched = DSO(
        steps=40, progress=True, monitor=lambda step, policy: op.evaluate(easy_env, policy, 50).value, monitor_every=20
    )
    assert np.array_equal(
        watched.fit(easy_logs).probs(easy_logs.obs), DSO(steps=40).fit(easy_logs).probs(easy_logs.obs)
    )
    assert len(watched.history_) == 40 and watched.monitored_[40] > watched.monitored_[20]


def test_dso_beats_the_best_single_prompt_on_movies():
    """It needs the rows: with 15,000 it only draws level."""
    env = gym.make("OfflinePrompts/MovieDesc-v0")
    result = op.evaluate(env, DSO().fit(op.collect(env, 30_000), env.generator))
    assert result.value > result.best_single + 3 * result.stderr


@pytest.mark.usefixtures("bilinear_only")
@pytest.mark.parametrize("kind", [DSO, AutoLearner])
def test_many_prompts_are_sampled_or_shortlisted(kind):
    env = synthetic(n_prompts=12_000, reward_std=0.3)
    assert op.evaluate(env, kind().fit(op.collect(env, 3000), env.generator), 300).optimality > 0.45


def test_the_sentence_model_scores_prompts_that_were_never_logged():
    env = synthetic(sentence_map="linear", n_prompts=40, reward_std=0.3)
    logs = op.collect(env, 2000, Probs(lambda obs: np.tile(np.arange(40) < 20, (len(obs), 1)) / 20))
    predicted = RewardModel("bilinear", "sentence").fit(logs).predict(logs.obs)
    truth = env.bandit.values(op.Contexts(logs.user, logs.query))
    lead = [table[:, 20:] - table[:, 20:].mean(1, keepdims=True) for table in (predicted, truth)]
    assert np.corrcoef(lead[0].ravel(), lead[1].ravel())[0, 1] > 0.95


def test_the_sentence_model_learns_how_query_and_prompt_interact():
    env = synthetic(variant="paper", n_prompts=50, sentence_std=0.1)
    model, fresh = Problem(op.collect(env, 5000), needs=["sentences"]).sentences, Problem(op.collect(env, 500, seed=1))
    written = model.logged(fresh.data)
    error = model.sample(fresh.data.query, fresh.data.action, fresh.rng) - written
    assert error.var() < 0.25 * written.var()


def test_shrinkage_keeps_the_correction_only_where_the_model_is_wrong():
    shrinks = []
    for reward in ("bilinear", "peaked"):
        learner = DoublyRobustDSO(family="bilinear", steps=1)
        learner.fit(op.collect(synthetic(reward=reward, n_prompts=50, reward_std=0.2), 6000))
        shrinks.append(learner.shrink_)
    assert shrinks[0] < 0.3 and shrinks[1] > 0.6


@pytest.mark.parametrize("family", ["bilinear", "mlp", "towers"])
def test_models_of_clicks_predict_rates(family):
    env = synthetic(reward="binary", click_rate=0.2, n_prompts=12)
    logs = op.collect(env, 5000)
    predicted = RewardModel(family, "sentence").fit(logs).predict(logs.obs)
    truth = env.bandit.values(op.Contexts(logs.user, logs.query))
    assert 0 <= predicted.min() <= predicted.max() <= 1 and np.abs(predicted - truth).mean() < 0.06


def test_a_conservative_model_marks_down_rare_prompts(easy_logs):
    logs = easy_logs[easy_logs.action > 0]
    naive, careful = (RewardModel("bilinear", conservative=size).fit(logs).predict(logs.obs[:1])[0] for size in (0, 2))
    assert naive - careful == pytest.approx(2 * logs.reward.std() / np.sqrt(1 + np.bincount(logs.action)), rel=1e-3)


def test_policies_over_a_reward_model(easy_logs):
    model, obs = RewardModel("bilinear").fit(easy_logs), easy_logs.obs[:20]
    q = model.predict(obs)
    assert SoftmaxPolicy(model, 2.0).probs(obs) == pytest.approx(
        np.exp(2 * q) / np.exp(2 * q).sum(1, keepdims=True), abs=1e-6
    )
    assert EpsilonGreedyPolicy(model, 0.12).probs(obs) == pytest.approx(0.01 + 0.88 * np.eye(12)[q.argmax(1)])
    assert UniformPolicy(12).probs(obs) == pytest.approx(1 / 12)
    with pytest.raises(ValueError, match="obs must have shape"):
        SoftmaxPolicy(model).probs(obs[:, :3])


def test_cloning_recovers_a_logging_policy():
    policy = Probs(lambda obs: np.where(obs[:, :1] > 0, [0.8, 0.1, 0.1, 0], [0.2, 0.2, 0.6, 0]))
    logs = op.collect(synthetic(n_prompts=4), 6000, policy).replace(logging_policy=None, propensity=None)
    cloned = BehaviourCloning().fit(logs).probs(logs.obs)
    assert np.abs(cloned - policy.probs(logs.obs)).mean() < 0.05 and cloned[:, 3].max() < 1e-9


def test_missing_sentences_are_named(easy_logs):
    with pytest.raises(ValueError, match="sentence_embedding"):
        DSO().fit(easy_logs.replace(sentence_embedding=None))
