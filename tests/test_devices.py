"""These need a GPU, and are skipped without one."""

import numpy as np
import pytest
from helpers import plain_logs, synthetic

import offline_prompts as op
import offline_prompts_learners as learners
from offline_prompts.bandit import sample_actions
from offline_prompts_learners import DSO, ESTIMATORS, POTEC, EpsilonGreedyPolicy, Evaluator, RewardModel, load_policy

pytestmark = pytest.mark.cuda
NAMES = ["Regression", "IS", "DR", "POTEC", "DSO", "SentenceRegression", "DoublyRobustDSO", "AutoLearner"]


@pytest.mark.parametrize(
    "learner",
    [
        *(getattr(learners, name)(device="cuda") for name in NAMES),
        POTEC(device="cuda", clusters=3, pairwise=True),
        DSO(device="cuda", kernel="uniform", density="monte_carlo", bandwidth=3.0),
        DSO(device="cuda", gradient="sampled", density="network", policy="embedding", learning_rate=0.001),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_learners_run_on_a_gpu(learner, easy_env, easy_logs, tmp_path):
    learner.fit(easy_logs.replace(propensity=None), easy_env.generator).save(tmp_path)
    assert op.evaluate(easy_env, load_policy(tmp_path), 1000).optimality > 0.65


def test_online_policy_gradient_runs_on_a_gpu(easy_env):
    assert op.evaluate(easy_env, learners.OnlinePG(steps=200, device="cuda").fit(easy_env), 1000).optimality > 0.85


@pytest.mark.usefixtures("bilinear_only")
@pytest.mark.parametrize("sentences", [True, False])
@pytest.mark.parametrize(("fit_on", "estimate_on"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_what_is_fitted_on_one_device_is_estimated_on_another(fit_on, estimate_on, sentences):
    env = synthetic(n_prompts=60, reward_std=0.3)
    train, test = op.collect(env, 1500).split(0.4)
    test = test if sentences else test.replace(sentence_embedding=None)
    methods = [name for name in ESTIMATORS if sentences or not name.startswith("kernel")]

    def gains(fit_on, estimate_on):
        model = RewardModel("bilinear", "sentence").fit(train, device=fit_on)
        support = learners.BehaviourCloning(device=estimate_on).fit(train)
        evaluator = Evaluator(test, reward_model=model, device=estimate_on)
        found = [evaluator.gain(EpsilonGreedyPolicy(model, support=support), method=name).value for name in methods]
        assert model.device.type == fit_on and support.device.type == estimate_on
        return found

    assert gains(fit_on, estimate_on) == pytest.approx(gains("cpu", "cpu"), abs=0.05)


@pytest.mark.usefixtures("bilinear_only")
def test_users_time_and_limits_give_the_same_verdict_on_a_gpu():
    rng, n = np.random.default_rng(0), 3000
    user = np.arange(n) // 3
    group = user % 2
    menu = np.c_[np.ones((n, 2), bool), (group == 0) & (user > 400)]
    probs = menu / menu.sum(1, keepdims=True)
    action = sample_actions(probs, rng.random(n)[user])
    reward = rng.random(n) < 0.2 + 0.4 * (action == group)
    logs = plain_logs(action, reward, probs[np.arange(n), action], 3, group[:, None], user_id=user, time=user)
    logs = logs.replace(allowed=np.ones((n, 3)), weight=1 + group)
    gpu, cpu = (learners.AutoLearner(device=device, retired=[2]) for device in ("cuda", "cpu"))
    assert gpu.fit(logs).probs(logs.obs) == pytest.approx(cpu.fit(logs).probs(logs.obs))
    assert gpu.report_.gain.value == pytest.approx(cpu.report_.gain.value, abs=0.01) and gpu.report_.periods > 1
