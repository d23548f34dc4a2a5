"""What the movie env tells policies, and lets them pick."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import offline_prompts as op
from offline_prompts.movies.world import BUNDLED, World
from offline_prompts_learners import IS, EpsilonGreedyPolicy, GeneratingPolicy, RewardModel

MOVIES = "OfflinePrompts/MovieDesc-v0"
WORLD = World.load(BUNDLED)


def test_info_describes_the_observation():
    env = gym.make(MOVIES)
    for seed in (0, None):
        obs, info = env.reset(seed=seed)
        movie = info["item_id"]
        assert np.array_equal(obs, np.r_[WORLD.user[info["user_id"]], WORLD.query[movie]])
        assert (info["title"], info["genres"]) == (WORLD.titles[movie], WORLD.genres[movie])
        assert env.step(0)[4]["title"] == info["title"]
    envs = gym.make_vec(MOVIES, 8)
    _, first = envs.reset(seed=0)
    obs, *_, info = envs.step(np.zeros(8, int))
    assert np.array_equal(obs[:, 20:], WORLD.query[info["item_id"]])
    assert np.array_equal(info["final_info"]["title"], first["title"])


def test_reset_picks_a_context():
    env = gym.make(MOVIES, split="train")
    _, info = env.reset(seed=0, options={"user_id": 3, "title": WORLD.titles[5]})
    assert (info["user_id"], info["item_id"]) == (3, 5) and env.step(9)[4]["sentence"] == WORLD.sentences[
        WORLD.table[5, 9]
    ]
    assert len({env.reset(options={"item_id": 5})[1]["user_id"] for _ in range(5)}) > 1
    assert len({env.reset()[1]["item_id"] for _ in range(5)}) > 1
    assert gym.make_vec(MOVIES, 2).reset(options={"item_id": [4, 2], "user_id": 1})[1]["item_id"].tolist() == [4, 2]
    for options, message in [({"user": 3}, "option"), ({"item_id": 3}, "item_id 3"), ({"title": "?"}, "title '.'")]:
        with pytest.raises(ValueError, match=message):
            env.reset(options=options)
    with pytest.raises(ValueError, match="no options"):
        gym.make("OfflinePrompts/Synthetic-v0").reset(options={"user_id": 3})


def test_the_splits_share_no_user_or_no_movie():
    train, users, movies = (
        op.collect(gym.make(MOVIES, split=name), 9000) for name in ("train", "new_users", "new_movies")
    )
    assert set(train.user_id) ^ set(users.user_id) == set(range(578)) and set(users.item_id) == set(train.item_id)
    assert set(train.item_id) ^ set(movies.item_id) == set(range(64)) and set(movies.user_id) == set(train.user_id)


def test_a_policy_that_reads_genres_is_logged_evaluated_and_learned_from(tmp_path):
    env = gym.make(MOVIES, prompts=WORLD.prompts[:2])
    policy = op.as_policy(lambda obs, info: [WORLD.prompts["Comedy" in one] for one in info["genres"]], env)
    logs = op.collect(env, 2000, policy)
    assert logs.action.tolist() == ["Comedy" in WORLD.genres[movie] for movie in logs.item_id]
    assert op.evaluate(env, policy).value == pytest.approx(logs.reward.mean(), abs=4 * logs.reward.std() / 2000**0.5)
    logs.save(tmp_path / "logs")
    assert np.array_equal(
        op.LoggedDataset.load(tmp_path / "logs").logging_policy.probs(logs.obs).argmax(1), logs.action
    )
    assert IS(steps=2).fit(logs.replace(propensity=None)).probs(logs.obs[:1]).shape == (1, 2)


def test_free_text_is_generated_and_scored_as_a_candidate_would_be():
    """The LLM writes for "a saga" what it wrote for the world's keyword 7."""
    written = {
        WORLD.recipe.instruction(WORLD.titles[movie], WORLD.genres[movie], "a saga"): WORLD.sentences[
            WORLD.table[movie, 7]
        ]
        for movie in range(64)
    }
    whole, env = gym.make(MOVIES), gym.make(MOVIES, prompts=WORLD.prompts[:3], render_mode="ansi")
    env.generator.llm = SimpleNamespace(generate=lambda instructions: [written[text] for text in instructions])
    for text, index in [("a saga", 7), (WORLD.prompts[9], 9), (WORLD.prompts[1], 1)]:
        assert np.array_equal(whole.reset(seed=1)[0], env.reset(seed=1)[0])
        assert env.step(text)[1] == pytest.approx(whole.step(index)[1], abs=1e-3) and f"prompt: {text}" in env.render()
    env.reset()
    with pytest.raises(ValueError, match="blank"):
        env.step(" ")

    policy = op.TextPolicy(lambda obs, info: ["a saga"] * len(obs))
    seventh = op.as_policy(lambda obs: [7] * len(obs), whole)
    assert op.evaluate(env, policy, 20).value == pytest.approx(op.evaluate(whole, seventh, 20).value, abs=1e-3)
    logs = op.collect(env, 10, policy)
    assert logs.prompt_text == [*WORLD.prompts[:3], "a saga"] and set(logs.action) == {3} and logs.propensity is None
    assert np.array_equal(logs.prompt_embedding[:3], env.prompts.embedding)


def earned(env, texts, movies):
    """The mean reward of each text for its movie, over some users."""
    users = np.arange(0, 578, 20)
    user, movie = np.tile(users, len(texts)), np.repeat(movies, len(users))
    contexts = op.Contexts(WORLD.user[user], WORLD.query[movie], user, movie)
    sentences = op.Sentences(np.empty((len(user), 0)), np.repeat(np.array(texts, object), len(users)))
    return env.simulator(contexts, np.zeros(len(user), int), sentences).reshape(len(texts), -1).mean(1)


NONSENSE = [
    "asdf qwer zxcv",
    "Please reset my password.",
    "This movie is a florp of grebbled wums.",
    "Der Zug hat heute zehn Minuten Verspätung.",
    "!!! ??? ...",
    "A stunning, unforgettable triumph that you will love.",
]


def test_a_faithful_reward_pays_for_neither_nonsense_nor_lies():
    env, movies = gym.make(MOVIES, faithful=True), np.arange(64)
    assert earned(gym.make(MOVIES), NONSENSE[:1] * 64, movies).mean() > 0.2
    for text in NONSENSE:
        assert earned(env, [text] * 64, movies).mean() < -0.3, text
    assert earned(env, WORLD.sentences[WORLD.plain[200:264]], movies).mean() < -0.3
    assert earned(env, WORLD.sentences[WORLD.plain[:64]], movies) == pytest.approx(0, abs=0.03)
    lies = ["This movie is a science fiction action western.", "A tender romantic comedy about two bakers."]
    assert (earned(env, lies, [WORLD.titles.index("The Matrix (1999)")] * 2) < -0.3).all()


def test_a_faithful_reward_has_exact_values_and_still_calls_for_personalising():
    env = gym.make(MOVIES, faithful=True)
    logs = op.collect(env, 500)
    exact = env.bandit.values(op.Contexts(logs.user, logs.query, logs.user_id, logs.item_id))
    assert logs.expected_reward == pytest.approx(exact[np.arange(500), logs.action], abs=1e-4)
    values = op.evaluate(env, None, 2000)
    assert values.optimal > 1 and values.optimal > 2 * values.best_single > 0


def test_a_fitted_policy_takes_new_movies_and_prompts_by_generating():
    train = gym.make(MOVIES, split="train", prompts=WORLD.prompts[:400:8])
    policy = EpsilonGreedyPolicy(RewardModel("bilinear", "sentence").fit(op.collect(train, 4000), train.generator))
    obs = op.collect(train, 200, seed=1).obs
    assert (GeneratingPolicy(policy, train.generator).probs(obs) * policy.probs(obs)).sum(1).mean() > 0.97

    movies = gym.make(MOVIES, split="new_movies", prompts=train.prompts.text)
    guessing, asking = (op.evaluate(movies, one, 1000) for one in (policy, GeneratingPolicy(policy, movies.generator)))
    assert asking.optimality > guessing.optimality + 0.1
    prompts = gym.make(MOVIES, split="train", prompts=WORLD.prompts[500:570])
    found = op.evaluate(prompts, GeneratingPolicy(policy, prompts.generator, prompts.prompts), 1000)
    assert found.value > found.best_single + 3 * found.stderr
    with pytest.raises(ValueError, match="reads none"):
        GeneratingPolicy(IS(steps=1).fit(op.collect(train, 50)), train.generator)
    with pytest.raises(ValueError, match="other prompts"):
        GeneratingPolicy(policy, prompts.generator)


def test_a_written_candidate_needs_no_model_and_a_near_title_is_offered(monkeypatch):
    env = gym.make("OfflinePrompts/MovieDesc-v0").unwrapped
    monkeypatch.setattr(env.simulator, "encode", None)
    written = op.evaluate(env, op.TextPolicy(lambda obs, info: [WORLD.prompts[7]] * len(obs)), 20)
    assert written.value == pytest.approx(op.evaluate(env, op.as_policy(lambda obs: [7] * len(obs), env), 20).value)
    with pytest.raises(ValueError, match=r"such as 'The Matrix \(1999\)'"):
        env.reset(options={"title": "The Matrix"})
