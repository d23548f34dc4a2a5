"""Other people's policies, models, estimators and wrappers."""

import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import scipy.sparse
from gymnasium.wrappers import vector
from helpers import command, synthetic
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, RidgeClassifier

import offline_prompts as op
import offline_prompts_baselines as baselines
import offline_prompts_learners as learners
from offline_prompts_learners import DR, POTEC, EpsilonGreedyPolicy, Evaluator, Regression, RewardModel, SoftmaxPolicy

OBS = np.random.default_rng(0).normal(size=(50, 10)).astype(np.float32)


def oracle(env, offset=0.0):
    def predict(obs):
        return offset + env.bandit.values(op.Contexts(obs[:, : env.user_dim], obs[:, env.user_dim :])).astype(float)

    return SimpleNamespace(predict=predict)


def test_a_function_is_a_policy(easy_env):
    best = op.as_policy(lambda obs: oracle(easy_env).predict(obs).argmax(1), easy_env)
    assert op.evaluate(easy_env, best, 200).optimality == pytest.approx(1)
    shares = np.arange(12) / 66
    assert np.array_equal(op.as_policy(lambda obs: [shares] * len(obs), 12).probs(OBS)[0], shares)
    assert op.as_policy(lambda obs: [shares] * len(obs), 12, deterministic=True).probs(OBS)[0, 11] == 1


@pytest.mark.parametrize(
    ("answer", "message"),
    [(3, "batch of 5"), ([12] * 5, "12 is neither"), ([-1] * 5, "-1 is"), (["a"] * 5, "TextPolicy")],
)
def test_a_function_that_gives_no_prompts_is_told_so(easy_env, answer, message):
    with pytest.raises(ValueError, match=message):
        op.collect(easy_env, 5, op.as_policy(lambda obs: answer, easy_env))
    with pytest.raises(ValueError, match="as_policy"):
        op.collect(easy_env, 5, lambda obs: answer)


def test_a_classifiers_classes_are_prompts(easy_logs):
    labels = np.where(OBS[:, 0] > 0, 7, 2)
    soft, hard = LogisticRegression().fit(OBS, labels), RidgeClassifier().fit(OBS, labels)
    assert op.as_policy(soft, easy_logs).probs(OBS)[:, [2, 7]] == pytest.approx(soft.predict_proba(OBS))
    assert np.array_equal(op.as_policy(hard, easy_logs).probs(OBS).argmax(1), hard.predict(OBS))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_stable_baselines3_model_chooses_as_it_would(name, easy_env):
    import stable_baselines3

    model = getattr(stable_baselines3, name)("MlpPolicy", easy_env, seed=0, device="cpu")
    probs = op.as_policy(model, easy_env).probs(OBS)
    assert np.array_equal(probs.argmax(1), model.predict(OBS, deterministic=True)[0])
    assert (probs.max() == 1) == (name == "DQN")


@pytest.mark.parametrize("kind", [Regression, DR, POTEC])
def test_learners_take_anyones_reward_model(kind, easy_env, easy_logs):
    policy = kind(reward_model=oracle(easy_env)).fit(easy_logs)
    assert op.evaluate(easy_env, policy, 500).optimality > 0.9


def test_what_a_plugged_in_part_rules_out_is_named(easy_env, easy_logs, tmp_path):
    with pytest.raises(ValueError, match="holds your own model"):
        EpsilonGreedyPolicy(oracle(easy_env), candidates=[0, 1]).save(tmp_path)
    with pytest.raises(ValueError, match="only an env has"):
        Evaluator(easy_logs).value(op.as_policy(lambda obs, info: [0] * len(obs), easy_env), "snips")


def test_policies_take_anyones_reward_model(easy_env, easy_logs):
    table, far = oracle(easy_env).predict(OBS), oracle(easy_env, 1e8)
    assert np.array_equal(EpsilonGreedyPolicy(far).probs(OBS).argmax(1), table.argmax(1))
    assert np.array_equal(EpsilonGreedyPolicy(far, candidates=[0, 1]).probs(OBS).argmax(1), table[:, :2].argmax(1))
    assert SoftmaxPolicy(far, 2).probs(OBS) == pytest.approx(scipy.special.softmax(2 * table, 1), abs=1e-5)
    gain = Evaluator(easy_logs, reward_model=oracle(easy_env)).gain(EpsilonGreedyPolicy(far), confidence=0.999)
    truth = op.evaluate(easy_env, EpsilonGreedyPolicy(far), 2000)
    assert 0 < gain.lower < truth.value - truth.uniform < gain.upper
    with pytest.raises(ValueError, match="candidates"):
        EpsilonGreedyPolicy(far, candidates=[12]).probs(OBS)
    with pytest.raises(ValueError, match="predict must give"):
        EpsilonGreedyPolicy(SimpleNamespace(predict=lambda obs: obs[:, 0])).probs(OBS)


def test_every_learner_can_be_cloned():
    rivals = [
        getattr(baselines, name) for module, names in baselines._HOMES.items() if "offline" in module for name in names
    ]
    ours = [
        kind for kind in map(vars(learners).get, learners.__all__) if hasattr(kind, "fit") and kind is not RewardModel
    ]
    assert len(rivals) == 7 and len(ours) == 11
    for kind in rivals + ours:
        assert clone(kind()).get_params() == kind().get_params()


def test_a_clone_is_unfitted_and_has_settings_of_its_own(easy_logs):
    fitted = DR(steps=3, reward_model=RewardModel("bilinear"))
    fitted.fit(easy_logs)
    other = clone(fitted).set_params(clip=5, reward_model__view="prompt")
    assert other.history_ == [] and (other.steps, other.clip, other.reward_model) == (
        3,
        5,
        RewardModel("bilinear", "prompt"),
    )
    assert fitted.get_params()["reward_model__view"] == "embedding"
    with pytest.raises(ValueError, match="no setting 'clips'"):
        other.set_params(clips=1)


def test_sparse_features_are_made_dense_or_refused(easy_logs):
    assert np.array_equal(easy_logs.replace(user=scipy.sparse.csr_matrix(easy_logs.user)).obs, easy_logs.obs)
    with pytest.raises(ValueError, match=r"query is sparse.*TruncatedSVD"):
        easy_logs.replace(query=scipy.sparse.csr_array((len(easy_logs), 2**20)))


def test_vector_observation_wrappers_work_and_every_step_after_a_reset_pays():
    def made(**settings):
        return gym.make_vec("OfflinePrompts/Synthetic-v0", 64, n_prompts=5, **settings)

    envs, plain = vector.NormalizeObservation(made(autoreset_mode="NextStep")), made()
    action = np.zeros(64, int)
    obs, _ = envs.reset(seed=0)
    plain.reset(seed=0)
    assert obs.mean(0) == pytest.approx(0, abs=1e-3) and np.array_equal(envs.step(action)[1], plain.step(action)[1])
    _, reward, terminated, _, _ = envs.step(action)  # Gymnasium's next step, which only resets.
    assert not reward.any() and not terminated.any() and envs.step(action)[1].all()

    manual = vector.FlattenObservation(made(autoreset_mode="Disabled"))
    manual.reset(options={"reset_mask": np.ones(64, bool)})
    assert manual.step(action)[1].all() and plain.metadata["autoreset_mode"].name == "SAME_STEP"
    with pytest.raises(gym.error.ResetNeeded):
        manual.step(action)


def test_the_papers_logging_policies_are_softmaxes_that_gain_a_little():
    env = synthetic(n_prompts=10, reward_std=0.2)
    gains = [op.evaluate(env, baselines.regression_logging(env, beta, rows=600), 500).optimality for beta in (0, 1, 5)]
    assert gains[0] == pytest.approx(0, abs=1e-4) and 0.05 < gains[1] < gains[2]


@pytest.mark.usefixtures("bilinear_only")
def test_a_users_estimator_runs_in_the_benchmark_and_no_plug_in_is_dropped(tmp_path, monkeypatch):
    source = "from offline_prompts_learners import ESTIMATORS\ndef mine(policy, data, models):\n"
    (tmp_path / "own_estimator.py").write_text(source + "    return ESTIMATORS['dr'](policy, data, models)\n")
    monkeypatch.setattr(sys, "path", [*sys.path])
    options = ["own_estimator:mine", "--quick", "--seeds", 1, "--workers", 1]
    command("bench", *options, cwd=tmp_path)
    rows = [
        line.replace(" ", "").split("|")[1:]
        for line in (tmp_path / "results" / "estimates.md").read_text().splitlines()
    ]
    table = {name: cells for name, *cells in rows}
    assert table["own_estimator:mine"] == table["dr"] and "own_estimator:mine" not in learners.ESTIMATORS
    assert "would not run the estimator" in command("bench", "default", *options, cwd=tmp_path, check=False).stderr
