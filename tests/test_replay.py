"""The replay env, the simple rivals, and the experiments on tables."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import Probs, always, command, plain_logs

import offline_prompts as op
import offline_prompts_baselines as baselines
from offline_prompts_baselines.bench import bench
from offline_prompts_baselines.experiments.experiment import Options
from offline_prompts_baselines.experiments.replay import summarise

REPLAY = "OfflinePrompts/Replay-v0"


def evaluation(contexts=60):
    """Prompt a pays x, b pays 1 - x, and c pays 0.6."""
    x = np.random.default_rng(0).random(contexts)
    rows = [
        (index, index // 4, value, prompt, reward)
        for index, value in enumerate(x)
        for prompt, reward in zip("cab", (0.6, value, 1 - value), strict=True)
    ]
    return pd.DataFrame(rows, columns=["query_id", "family", "query_x", "prompt", "reward"])


def test_values_are_exact_on_contexts_that_logs_never_hold():
    table = evaluation()
    env = gym.make(REPLAY, table=table, split_by="family")
    check_env(env.unwrapped, skip_render_check=True)
    logs, held_out = op.collect(env, 2000), env.bandit.held_out.item_id
    assert env.query_dim == 1 and len(held_out) == 20 and not set(held_out) & set(logs.item_id)
    assert len(set(logs.item_id)) == 40 and logs.sentence_embedding is None and logs.prompt_text == list("abc")
    ids = np.array(sorted(table["query_id"].unique(), key=str))
    truth = table.pivot(index="query_id", columns="prompt", values="reward").loc[ids].to_numpy()
    assert len(set(ids[held_out] // 4)) == 5 and np.array_equal(logs.reward, truth[logs.item_id, logs.action])
    result, truth = op.evaluate(env, always(0, 3), n=7), truth[held_out]
    assert (result.value, result.uniform) == pytest.approx((truth[:, 0].mean(), truth.mean()))
    assert (result.best_single, result.optimal) == pytest.approx((truth.mean(0).max(), truth.max(1).mean()))
    assert op.evaluate(gym.make(REPLAY, table=table, held_out=0), None).value == pytest.approx(table["reward"].mean())


def test_a_step_shows_one_row_with_its_own_sentence_and_reward():
    rows = [(plan, prompt, f"{plan} {prompt} {n}", n) for plan in "xyz" for prompt in "ab" for n in (0, 10)]
    table = pd.DataFrame(rows, columns=["Query Plan", "variant", "Sentence", "stars"])
    envs = gym.make_vec(REPLAY, 200, table=table, prompt="variant", reward="stars")
    envs.reset(seed=0)
    _, reward, _, _, info = envs.step(np.ones(200, int))
    assert [text[2:] for text in info["sentence"]] == [f"b {one:.0f}" for one in reward] and set(reward) == {0, 10}
    logs = op.collect(envs, 20)
    assert logs.expected_reward.tolist() == [5] * 20 and logs.sentence_embedding.shape == (20, envs.sentence_dim)


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (evaluation().drop(index=4), {}, "context of row 4 has none for 'a'"),
        (evaluation().assign(query_id=0), {}, "has other features in an earlier row"),
        (evaluation().drop(columns="query_x"), {"held_out": 1}, "leaves none to learn from"),
        (evaluation(), {"split_by": "missing"}, "no column 'missing'"),
    ],
)
def test_a_table_that_cannot_be_replayed_says_why(table, settings, message):
    with pytest.raises(ValueError, match=message):
        gym.make(REPLAY, table=table, **settings)


def test_a_table_with_no_features_is_split_by_its_ids():
    assert len(gym.make(REPLAY, table=evaluation().drop(columns="query_x")).bandit.held_out.item_id) == 20


@pytest.mark.parametrize(
    "name", ["RidgePerPrompt", "RidgeOnMeanSentence", "GradientBoosting", "ConservativeTowers", "OfflineVowpalWabbit"]
)
def test_each_rival_with_a_model_solves_an_easy_problem(name, easy_env, easy_logs):
    policy = getattr(baselines, name)().fit(easy_logs)
    assert op.evaluate(easy_env, policy, 500).optimality > 0.65


def test_the_ab_winner_undoes_the_logging_policy_and_the_likeliest_prompt_follows_it():
    """Prompt 1 is worse for everyone, and was mostly given to those who like everything."""
    rng = np.random.default_rng(0)
    keen = rng.integers(2, size=3000)
    logging = Probs(lambda obs: np.where(obs > 0, [0.1, 0.9], [0.9, 0.1]))
    action = (rng.random(3000) < logging.probs(keen[:, None])[:, 1]).astype(int)
    logs = plain_logs(action, keen - 0.3 * action, np.where(action == keen, 0.9, 0.1), user=keen[:, None] * 1.0)
    obs = np.array([[0.0], [1.0]])
    assert baselines.ABWinner().fit(logs).probs(obs).argmax(1).tolist() == [0, 0]
    assert baselines.LikeliestPrompt().fit(logs).probs(obs).argmax(1).tolist() == [0, 1]


def test_bench_replay_gives_regrets(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.3, 900)
    evaluation(300).assign(reward=lambda table: table["reward"] + noise).to_csv(tmp_path / "eval.csv", index=False)
    only = ["--only", "AutoLearner", "--only", "Logging"]
    command("bench", "replay", "eval.csv", "--quick", "--workers", 1, "--split-by", "family", *only, cwd=tmp_path)
    runs = pd.json_normalize(pd.read_json(tmp_path / "results" / "runs.jsonl", lines=True).to_dict("records"))
    regret = (runs["result.best_single"] - runs["result.value"]).groupby(runs["job.method"]).mean()
    assert regret["AutoLearner"] < -0.05 < 0 <= regret["ABWinner"] < regret["Logging"]
    row = next(line for line in (tmp_path / "results" / "replay.md").read_text().splitlines() if "AutoLearner" in line)
    # The A/B winner is the best single prompt here, so there is no ratio.
    assert regret["ABWinner"] < 1e-12 and f"regret {regret['AutoLearner']:.3g}" in row
    assert "needs one or more tables" in command("bench", "replay", cwd=tmp_path, check=False).stderr


def test_a_cell_is_the_ratio_of_mean_regrets():
    runs = pd.DataFrame({"method": ["ABWinner"] * 2 + ["Other"] * 2, "seed": [0, 1] * 2, "value": [0.9, 0.7, 1, 0.9]})
    table = summarise(runs.assign(table="t", rows=300, best_single=1.0, best_logged=0.98, seconds=1.0), None)
    assert table["t, 300"].tolist() == ["regret 0.2", f"0.25 ± {12.706 * 0.05 / 0.2:.2f}", "0.10 ± 6.35"]


@pytest.mark.slow
def test_the_experiments_on_sentences(tmp_path):
    """A prompt that says please is liked, and prompt c always says it."""
    rng = np.random.default_rng(0)
    rows = [
        (f"item{n}", prompt, f"Do buy number {n}" + ", please" * polite, 1 + polite + rng.normal(0, 0.1))
        for n in range(40)
        for prompt, polite in zip("abc", (0, n % 2, 1), strict=True)
    ]
    pd.DataFrame(rows, columns=["query", "prompt", "sentence", "reward"]).to_parquet(tmp_path / "shop.parquet")
    options = Options(quick=True, seeds=1, tables=(tmp_path / "shop.parquet",))
    tables = dict(bench(["drafts", "unrated"], tmp_path, options, workers=1))
    assert 25 < float(tables["drafts"].loc["score", "shop"].partition("%")[0]) < 45
    assert tables["drafts"].loc["the shortest", "shop"].startswith("-")
    assert float(tables["unrated"]["AutoLearner"].iloc[0]) == pytest.approx(0.5, abs=0.12)


def test_movies_with_wide_sentences_are_the_same_world():
    narrow, wide = (gym.make("OfflinePrompts/MovieDesc-v0", sentence_dim=dim) for dim in (None, 128))
    one, other = op.collect(narrow, 3000), op.collect(wide, 3000)
    assert wide.sentence_dim == 128 and np.array_equal(one.reward, other.reward) and np.array_equal(one.obs, other.obs)
    unexplained = np.linalg.lstsq(np.c_[other.sentence_embedding, np.ones(3000)], one.sentence_embedding)[1]
    assert unexplained.sum() / 3000 < 0.03 * one.sentence_embedding.var(0).sum()
    live = wide.generator.encode(other.sentence[:5])
    assert live == pytest.approx(other.sentence_embedding[:5], abs=0.06)
    with pytest.raises(ValueError, match="only 384"):
        gym.make("OfflinePrompts/MovieDesc-v0", sentence_dim=385)
