"""The joint model: its algebra against dense closed forms, and what it pools."""

import numpy as np
import pytest
import torch
from helpers import plain_logs, synthetic
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import offline_prompts as op
from offline_prompts_baselines import ABWinner
from offline_prompts_learners import AutoLearner, load_policy
from offline_prompts_learners.data import Data
from offline_prompts_learners.models.llm import BudgetedLLM
from offline_prompts_learners.models.reward.factors import fit_factors
from offline_prompts_learners.models.reward.joint_fit import JointFit
from offline_prompts_learners.models.reward.levels import find_groupings
from offline_prompts_learners.models.sentences import SentenceFit, fit_sentences
from offline_prompts_learners.nn.blocks import ByLevel, Product, Sparse
from offline_prompts_learners.nn.evidence import Variance
from offline_prompts_learners.nn.mixed import Component, MixedModel
from offline_prompts_learners.nn.sampling import seeded


def one_band(width):
    return torch.zeros(width, dtype=torch.long)


def blocks_and_matrices(rng, n, a, b, levels):
    left, right = (torch.tensor(rng.normal(size=(n, width)), dtype=torch.float) for width in (a, b))
    level = torch.tensor(rng.integers(levels + 1, size=n))  # The last is no level.
    one_hot = torch.eye(levels + 1)[level, :levels]
    thin = (right * (right > 0.5)).numpy()
    return [
        (Product(left, one_band(a), right, one_band(b)), (left[:, :, None] * right[:, None]).flatten(1)),
        (ByLevel(level, levels, right, one_band(b)), (one_hot[:, :, None] * right[:, None]).flatten(1)),
        (Sparse(sparse.csr_array(thin)), torch.tensor(thin)),
    ]


@given(st.integers(0, 999), st.integers(1, 60), st.integers(1, 4), st.integers(1, 4), st.integers(1, 7))
def test_each_block_multiplies_as_its_matrix_would(seed, n, a, b, levels):
    rng = np.random.default_rng(seed)
    for block, matrix in blocks_and_matrices(rng, n, a, b, levels):
        weights, values = (torch.tensor(rng.normal(size=(rows, 3))).float() for rows in (matrix.shape[1], n))
        assert block.times(weights) == pytest.approx(matrix @ weights, abs=1e-4)
        assert block.transposed_times(values) == pytest.approx(matrix.T @ values, abs=1e-4)
        assert block.diagonal(values[:, 0]) == pytest.approx(values[:, 0] @ matrix**2, abs=1e-4)


def test_the_posterior_has_the_closed_forms_mean_and_variance():
    rng = np.random.default_rng(0)
    blocks, matrices = zip(*blocks_and_matrices(rng, 80, 2, 3, 4), strict=True)
    model = MixedModel([Component(block, Variance(v)) for block, v in zip(blocks, (0.5, 0.1, 2), strict=True)], 0.7)
    design, target, weight = torch.cat(matrices, 1), torch.randn(80, 1, generator=seeded(0)), torch.ones(80, 1)
    weight[::2] = 3
    prior = torch.tensor([0.5] * 6 + [0.1] * 12 + [2] * 3)
    covariance = torch.linalg.inv(design.T @ (weight * design) / 0.7 + torch.diag(1 / prior))
    mean = covariance @ design.T @ (weight * target) / 0.7
    assert model.solve(target, weight).weights == pytest.approx(mean, abs=2e-3)
    assert model.posterior_errors(weight, 4000, seeded(1)).var(1) == pytest.approx(covariance.diag(), rel=0.12)


def test_the_evidence_finds_a_variance_and_drops_a_block_that_explains_nothing():
    rng = np.random.default_rng(1)
    real, idle = (torch.tensor(rng.integers(200, size=6000)) for _ in range(2))
    effect = rng.normal(0, 0.6, 200)
    target = torch.tensor(effect[real] + rng.normal(0, 0.8, 6000)).float()[:, None]
    ones = torch.ones(6000, 1)
    components = [Component(ByLevel(level, 200, ones, one_band(1)), Variance(0.02, 0.6)) for level in (real, idle)]
    tuned = MixedModel(components, 1.0).tuned(lambda fitted: (target, ones), seeded(0))
    ((block, variance),) = tuned.components
    assert block is components[0].block and tuned.noise == pytest.approx(0.64, rel=0.08)
    assert variance.of_weights(block.band)[0] == pytest.approx(effect.var(), rel=0.15)


@pytest.mark.parametrize("seed", range(4))
def test_with_nothing_else_to_go_by_it_is_the_ab_test(seed):
    rng = np.random.default_rng(seed)
    action = np.tile(np.arange(5), 200)
    logs = plain_logs(rng.permutation(action), rng.normal(size=1000), np.full(1000, 0.2), n_prompts=5)
    logs = logs.replace(prompt_embedding=np.zeros((5, 0)))
    assert np.array_equal(AutoLearner().fit(logs).probs(logs.obs[:1]), ABWinner().fit(logs).probs(logs.obs[:1]))


def test_ranks_do_not_overrule_a_mean_that_is_clearly_better():
    """Prompt 0 nearly always pays least, and most on average."""
    rng = np.random.default_rng(0)
    action = rng.integers(10, size=4000)
    reward = np.where(action == 0, 60.0 * (rng.random(4000) < 0.1), action / 5 + rng.random(4000))
    logs = plain_logs(action, reward, np.full(4000, 0.1), n_prompts=10)
    assert AutoLearner().fit(logs).probs(logs.obs[:1]).argmax() == 0


def test_ranks_find_the_best_of_many_skewed_prompts_sooner_than_means_do():
    quality = np.linspace(0, 1.5, 30)
    regret = {AutoLearner: [], ABWinner: []}
    for seed in range(12):
        rng = np.random.default_rng(seed)
        action = rng.integers(30, size=450)
        logs = plain_logs(action, rng.lognormal(quality[action], 2), np.full(450, 1 / 30), n_prompts=30)
        for kind, regrets in regret.items():
            policy = kind().fit(logs.replace(prompt_embedding=np.zeros((30, 0))))
            regrets.append(1.5 - policy.probs(logs.obs[:1])[0] @ quality)
    assert np.mean(regret[AutoLearner]) < 0.8 * np.mean(regret[ABWinner])


def test_where_no_prompt_has_any_effect_better_is_rare():
    verdicts = []
    for seed in range(30):
        learner = AutoLearner(seed=seed)
        learner.fit(op.collect(synthetic(sentence_map="constant", n_prompts=30, world_seed=seed), 320, seed=seed))
        verdicts.append(learner.report_.verdict)
    assert verdicts.count("unclear") >= 26


def test_it_bends_with_the_context():
    rng = np.random.default_rng(0)
    user, action = rng.normal(size=(4000, 3)), rng.integers(2, size=4000)
    best = np.abs(user[:, 1]) < 0.67  # No straight line helps.
    logs = plain_logs(action, rng.random(4000) < 0.2 + 0.3 * (action == best), np.full(4000, 0.5), user=user)
    assert np.mean(AutoLearner().fit(logs).probs(logs.obs).argmax(1) == best) > 0.88


def test_rare_clicks_with_strong_effects_do_not_make_it_diverge():
    env = synthetic(reward="binary", n_prompts=200, world_seed=100)
    data = Data.of(op.collect(env, 6000))
    sentences = fit_sentences(data, seeded(0))
    (model,) = JointFit(data, seeded(0), sentences).models([data.rows], [sentences])
    predicted = model.predict(data.logs.obs[:300])
    assert np.abs(predicted - env.bandit.values(op.Contexts(data.logs.user[:300], data.logs.query[:300]))).mean() < 0.02


def recurring_users(rows=3000):
    """Each of 60 users has a taste that their features do not show. Queries recur too."""
    rng = np.random.default_rng(0)
    user, query, action = rng.integers(60, size=rows), rng.integers(6, size=rows), rng.integers(12, size=rows)
    taste, written = rng.normal(size=(60, 3)), rng.normal(size=(6, 12, 3))
    truth = np.einsum("nd,nad->na", taste[user], written[query])
    return truth, op.LoggedDataset(
        user=rng.normal(size=(60, 2))[user],
        query=rng.normal(size=(6, 2))[query],
        action=action,
        reward=truth[np.arange(rows), action] + rng.normal(0, 0.5, rows),
        propensity=np.full(rows, 1 / 12),
        prompt_embedding=np.zeros((12, 0)),
        sentence_embedding=written[query, action],
    )


def test_a_recurring_user_gets_a_taste_of_their_own_which_survives_saving(tmp_path):
    truth, logs = recurring_users()
    AutoLearner().fit(logs).save(tmp_path)
    probs = load_policy(tmp_path).probs(logs.obs)
    assert (probs * truth).sum(1).mean() > 0.9 * truth.max(1).mean()
    assert load_policy(tmp_path).probs(logs.obs[:5] + 0.5).sum(1) == pytest.approx(1)  # Strangers.


@pytest.mark.parametrize("kind", ["joint", "factors"])
def test_scores_are_the_same_however_they_are_asked_for(kind):
    data = Data.of(recurring_users(1500)[1])
    sentences = fit_sentences(data, seeded(0))
    if kind == "joint":
        (model,) = JointFit(data, seeded(0), sentences).models([data.rows], [sentences])
    else:
        model = fit_factors(data, seeded(0), sentences, find_groupings(data), data.rows)
    obs, some = data.obs[:400], torch.randint(12, (400, 3), generator=seeded(0))
    table = model(obs, data.prompts)
    assert model(obs, some) == pytest.approx(table.gather(1, some), abs=1e-4)
    assert model(obs[:1], data.prompts) == pytest.approx(table[:1], abs=1e-4)
    assert model(obs, some, sentences.mean(obs[:, 2:], some)) == pytest.approx(table.gather(1, some), abs=1e-4)


def test_a_sentence_models_dot_products_are_those_of_its_means():
    env = synthetic(variant="paper", n_prompts=20)
    data = Data.of(op.collect(env, 1500))
    model = fit_sentences(data, seeded(0), BudgetedLLM.of(env.generator, 2000, 0))
    taste, query = torch.randn(50, 5, generator=seeded(1)), data.query[:50]
    expected = (model.mean(query, data.prompts) * taste[:, None]).sum(2)
    assert model.rank and model.liked(taste, query, data.prompts) == pytest.approx(expected, abs=1e-4)


def lottery(seed, rows, queries):
    """Reward is the sentence's first number, which is mostly luck, and for prompt a averages a / 40."""
    rng = np.random.default_rng(seed)
    query, action = rng.integers(queries, size=rows), rng.integers(20, size=rows)
    sentence = rng.normal(size=(rows, 4)) + np.outer(action / 40, [1, 0, 0, 0])
    return op.LoggedDataset(
        user=np.zeros((rows, 0)),
        query=rng.normal(size=(queries, 2))[query],
        action=action,
        reward=sentence[:, 0] + rng.normal(0, 0.3, rows),
        propensity=np.full(rows, 1 / 20),
        prompt_embedding=np.zeros((20, 0)),
        sentence_embedding=sentence,
    )


def test_unrated_rows_show_which_prompt_writes_best():
    with_them, without = [], []
    for seed in range(5):
        logs = lottery(seed, 10_000, 10_000)
        unrated = op.Unrated(logs.query[200:], logs.action[200:], logs.sentence_embedding[200:])
        for picks, more in ((with_them, unrated), (without, None)):
            picks.append(AutoLearner().fit(logs[:200], unrated=more).probs(logs.obs[:1]).argmax())
    assert min(with_them) >= 16 and np.mean(with_them) > np.mean(without) + 1
    with pytest.raises(ValueError, match="as wide as"):
        AutoLearner().fit(logs[:200], unrated=unrated._replace(query=unrated.query[:, :1]))


def test_a_stand_in_does_not_remember_the_sentences_that_it_is_tested_on():
    data = Data.of(lottery(0, 600, 100))
    fit = SentenceFit(data, seeded(0), None, None)
    tested = data.rows[:120]

    def agreement(model):
        predicted = model.mean(data.query[tested], data.action[tested, None])[:, 0, 1:]
        return np.corrcoef(predicted.flatten(), model.logged(data)[tested, 1:].flatten())[0, 1]

    assert agreement(fit.model) > 0.2 and abs(agreement(fit.from_rows(data.rows[120:]))) < 0.12


def test_what_is_peculiar_to_a_query_holds_for_the_prompts_that_it_has_not_met():
    """Every prompt writes the same for a query, and two features cannot tell what for 30 queries."""
    logs = lottery(0, 400, 30)
    query = np.unique(logs.query, axis=0, return_inverse=True)[1]
    written = np.random.default_rng(1).normal(size=(30, 4))[query]
    data = Data.of(logs.replace(sentence_embedding=written))
    model = fit_sentences(data, seeded(0))
    common = torch.tensor(np.bincount(query)[query] >= 8)
    error = model.mean(data.query, data.prompts) - model.logged(data)[:, None]
    assert common.float().mean() > 0.9 and error[common].square().mean().sqrt() < 0.15


@pytest.mark.cuda
@pytest.mark.parametrize("clicks", [False, True])
def test_users_who_recur_on_a_gpu(clicks):
    truth, logs = recurring_users()
    logs = logs.replace(reward=logs.reward > 0 if clicks else np.exp(logs.reward / 2), embedding_spans=[(0, 2)])
    probs = AutoLearner(device="cuda").fit(logs).probs(logs.obs)
    assert (probs * truth).sum(1).mean() > 0.6 * truth.max(1).mean()
