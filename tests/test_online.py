import coba
import numpy as np
import pytest
import torch
from helpers import synthetic
from hypothesis import given
from hypothesis import strategies as st
from mabwiser.mab import LearningPolicy
from scipy.integrate import quad
from scipy.stats import norm

import offline_prompts as op
import offline_prompts_baselines as ob
from offline_prompts_baselines.experiments.peers import climb
from offline_prompts_baselines.online.beliefs import LinearBelief, LookupBelief
from offline_prompts_baselines.online.views import PromptView
from offline_prompts_learners import Problem

RULES = [ob.EpsilonGreedy, ob.Softmax, ob.UCB, ob.IntervalEstimation, ob.Thompson, ob.Gittins, ob.KnowledgeGradient]


class Fixed:
    def __init__(self, action):
        self.action, self.seen = action, []

    def act(self, obs):
        return self.action

    def update(self, obs, action, reward, info):
        self.seen.append((obs, action, reward))


@pytest.fixture(scope="module")
def linear_env():
    return synthetic(sentence_map="linear", n_prompts=20, reward_std=0.2)


def test_agents_meet_the_same_contexts_and_noise():
    env = synthetic(sentence_map="constant", n_prompts=3)
    first, second = (ob.run_online(env, Fixed(action), 50, seed=1) for action in (0, 2))
    assert np.array_equal(first.rewards, second.rewards) and first.cumulative_reward == first.rewards.sum()


def test_both_objectives_and_regret_are_exact_for_a_fixed_agent(linear_env):
    agent = Fixed(3)
    run = ob.run_online(linear_env, agent, 100)
    obs = np.array([row[0] for row in agent.seen])
    values = linear_env.bandit.values(op.Contexts(obs[:, :5], obs[:, 5:]))
    assert run.regret[-1] == pytest.approx((values.max(1) - values[:, 3]).sum(), rel=1e-4)
    assert run.final_value == pytest.approx(
        op.evaluate(linear_env, type("Third", (), {"probs": lambda obs: np.eye(20)[[3] * len(obs)]}), 1000).value
    )


@pytest.mark.parametrize("action", [-1, 20, 1.0, None])
def test_an_invalid_action_names_the_agent(action, linear_env):
    with pytest.raises(ValueError, match=r"Fixed\.act"):
        ob.run_online(linear_env, Fixed(action), 3)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("belief", ["lookup", "linear", "sentence"])
def test_every_rule_works_with_every_belief(rule, belief, linear_env):
    """The linear belief cannot fit this env's queries exactly, so single runs scatter, and its claim is of the mean."""
    env = linear_env
    if belief == "lookup":
        env = synthetic(
            n_prompts=5, reward_std=0.2, contexts=lambda n, rng: op.Contexts(np.full((n, 1), 9.0), np.ones((n, 1)))
        )
    seeds = range(5 if belief == "linear" else 1)
    runs = [ob.run_online(env, rule(env, belief=belief, seed=seed), 400, seed, final_contexts=200) for seed in seeds]
    assert np.mean([run.final_optimality for run in runs]) > 0.75
    assert sum(run.gain[-1] for run in runs) > sum(run.regret[-1] for run in runs)


def test_rank_one_updates_equal_the_batch_posterior(linear_env):
    belief, logs = LinearBelief(PromptView(linear_env)), op.collect(linear_env, 18)
    for row in range(16):
        belief.update(logs.obs[row], logs.action[row], logs.reward[row], {})
    precision = np.linalg.inv(belief.root.astype(float) @ belief.root.T)
    moment = precision @ belief.weights
    for row in range(16, 18):
        belief.update(logs.obs[row], logs.action[row], logs.reward[row], {})
        design = (
            np.outer(belief._context(logs.obs[row]), [*belief.view.embedding[logs.action[row]], 1]).ravel()
            / belief.noise
        )
        precision, moment = (
            precision + np.outer(design, design),
            moment + design * (logs.reward[row] - belief.level) / belief.noise,
        )
    assert belief.weights == pytest.approx(np.linalg.solve(precision, moment), abs=1e-4)
    assert belief.root @ belief.root.T == pytest.approx(np.linalg.inv(precision), abs=1e-5)


def test_the_knowledge_gradient_is_the_expected_rise_in_the_best_mean():
    agent = ob.KnowledgeGradient(synthetic(n_prompts=3), 1.0, belief="lookup")
    for action, reward in [(0, 1), (0, 2), (1, 0), (0, 0)]:
        agent.update(None, action, reward, {})
    belief = agent.state
    assert isinstance(belief, LookupBelief) and belief.noise == pytest.approx(np.std([1, 2, 0, 0], ddof=1))
    mean, std = belief.mean(None), belief.std(None)
    for a in range(3):
        change, rival = std[a] ** 2 / np.hypot(std[a], belief.noise), np.delete(mean, a).max()
        expected = quad(
            lambda z, a=a, change=change, rival=rival: max(mean[a] + change * z, rival) * norm.pdf(z), -9, 9
        )[0]
        assert agent.index(None)[a] - mean[a] == pytest.approx(expected - mean.max(), abs=1e-6)


def test_sentences_beat_prompt_embeddings_and_logs_give_a_head_start():
    env = synthetic(n_prompts=200, reward_std=0.5)
    agents = {
        "sentence": ob.SentenceThompson(env),
        "prompt": ob.Thompson(env),
        "generator": ob.SentenceThompson(env, generator=env.generator),
    }
    gain = {name: ob.run_online(env, agent, 800, final_contexts=10).gain[-1] for name, agent in agents.items()}
    warm = ob.run_online(env, ob.SentenceThompson(env), 800, logs=op.collect(env, 2000), final_contexts=10).gain[-1]
    assert min(warm, gain["generator"]) > gain["sentence"] > 2 * gain["prompt"]


@pytest.mark.parametrize(
    "make",
    [
        lambda env: ob.PolicyGradient(env, 0.02, 16),
        lambda env: ob.VowpalWabbit(env, "--epsilon 0.2 -q xe -l 0.05"),
        lambda env: ob.MABWiser(env, LearningPolicy.LinUCB(0.3), warm_start=0.5),
        lambda env: ob.ContextualBandits(env),
        lambda env: ob.LinUCB(env),
        lambda env: ob.Coba(env),
        lambda env: ob.Coba(env, coba.VowpalEpsilonLearner(0.2, [1, "a", "ax"], learning_rate=0.05)),
    ],
)
def test_other_agents_learn(make, linear_env):
    assert ob.run_online(linear_env, make(linear_env), 1200, final_contexts=200).final_optimality > 0.4


@pytest.mark.parametrize("alpha", [0.2, 2])
def test_linucb_chooses_as_cobas_does(alpha, linear_env):
    theirs = ob.Coba(linear_env, coba.LinUCBLearner(alpha, [1, "x", "a", "ax"]))
    ours = ob.LinUCB(linear_env, alpha)
    runs = [ob.run_online(linear_env, agent, 300, final_contexts=1) for agent in (ours, theirs)]
    assert np.array_equal(runs[0].rewards, runs[1].rewards)


@given(st.floats(-6, 6), st.floats(-6, 6))
def test_tuning_leaves_its_start_for_the_nearest_setting_to_the_peak(alpha, ridge):
    def score(settings):
        return -abs(np.log(settings["alpha"]) - alpha) - abs(np.log(settings["ridge"]) - ridge)

    tried = climb(score, {"alpha": 1, "ridge": 1})
    best, _ = tried[0]
    for name, peak in (("alpha", alpha), ("ridge", ridge)):
        assert abs(np.log(best[name]) - peak) < np.log(3) / 2 + 0.01
        assert min(one[name] for one, _ in tried) < best[name] < max(one[name] for one, _ in tried)


def test_tuning_stops_on_a_plateau():
    assert climb(lambda settings: 0.0, {"alpha": 3}) == [({"alpha": 3}, 0), ({"alpha": 9}, 0), ({"alpha": 1}, 0)]


def test_vowpal_wabbit_learns_offline_and_reused_examples_change_nothing(linear_env):
    logs = op.collect(linear_env, 1500)
    reusing, fresh = (ob.VowpalWabbit(logs, "--epsilon 0 -q xe -l 0.05") for _ in range(2))
    assert op.evaluate(linear_env, reusing.fit(logs), 200).optimality > 0.6

    def lines(obs, action=None, label=""):
        shared = "shared |x " + " ".join(f"{at}:{value:.5g}" for at, value in enumerate(obs.tolist()))
        return [shared, *(f"{label} {line}" if at == action else line for at, line in enumerate(fresh.lines))]

    for obs, action, reward in zip(logs.obs, logs.action, logs.reward, strict=True):
        fresh.vw.learn(lines(obs, action, f"0:{-reward:.7g}:0.05"))
    assert reusing.probs(logs.obs[:100]).tolist() == [fresh.vw.predict(lines(obs)) for obs in logs.obs[:100]]


def test_comparing_agents_gives_intervals(linear_env):
    table = ob.compare_agents(
        linear_env,
        {"fixed": lambda seed: Fixed(0), "ts": lambda seed: ob.Thompson(linear_env, seed=seed)},
        200,
        range(3),
        final_contexts=100,
    )
    assert (
        table.loc["ts", "cumulative_reward"] - table.loc["ts", "cumulative_margin"]
        > table.loc["fixed", "cumulative_reward"]
    )


def test_a_generator_that_covers_every_logged_pair_still_teaches_of_new_queries():
    env = synthetic(variant="paper", n_prompts=30)
    logs, new = op.collect(env, 200), op.collect(env, 500, seed=1)

    def error(**settings):
        model = Problem(logs, env.generator, needs=["sentences"], **settings).sentences
        mean = model.mean(torch.tensor(new.query), torch.tensor(new.action)[:, None])[:, 0]
        return float((mean * model.outputs.scale + model.outputs.mean - torch.tensor(new.sentence_embedding)).var())

    assert error() < 1.2 * error(generator_calls=5000)
