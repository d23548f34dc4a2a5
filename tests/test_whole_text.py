"""Text in any script, ids and many categories, counted trials, and scoring drafts."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import MINILM, command
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

from offline_prompts.tables import Featuriser, Layout, open_logs
from offline_prompts.tables.trials import as_rates
from offline_prompts.text import cached_encoder
from offline_prompts.text.cached_encoder import CachedEncoder
from offline_prompts_learners.product import Chooser, evaluate_logs, learn, score

TEXTS = ["Say hi.", "Describe the movie Amélie, briefly.", "Name a colour.", "one two three " * 200]


def test_the_encoder_gives_its_authors_vectors_whatever_the_batch():
    ours = CachedEncoder(MINILM, declared=True)(TEXTS)
    assert (ours * SentenceTransformer(MINILM, device="cpu").encode(TEXTS)).sum(1) == pytest.approx(1, abs=0.01)
    alone = CachedEncoder(MINILM, declared=True)
    assert np.concatenate([alone([text]) for text in TEXTS]) == pytest.approx(ours, abs=1e-5)


def test_an_encoders_own_pooling_prefixes_and_length_hold(tmp_path):
    SentenceTransformer(MINILM, device="cpu", prompts={"query": "ask: ", "document": "told: "}).save(str(tmp_path))
    pooling = tmp_path / "1_Pooling" / "config.json"
    settings = json.loads(pooling.read_text())
    own = {"pooling_mode": "cls"} if "pooling_mode" in settings else {}
    pooling.write_text(
        json.dumps(settings | (own or {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}))
    )
    theirs = SentenceTransformer(str(tmp_path), device="cpu")
    theirs.max_seq_length = 8
    theirs.save(str(tmp_path))
    encode = CachedEncoder(str(tmp_path), declared=True)
    for role, prefix in (("query", "ask: "), ("document", "told: ")):
        expected = theirs.encode([prefix + text for text in TEXTS])
        assert (encode(TEXTS, role) * expected).sum(1) == pytest.approx(1, abs=0.01)
    assert (encode(TEXTS) * CachedEncoder(MINILM, declared=True)(TEXTS)).sum(1).max() < 0.8


def test_a_bare_language_model_can_encode():
    assert np.isfinite(CachedEncoder("distilbert/distilgpt2", declared=True)(TEXTS)).all()


def test_no_text_is_encoded_twice_across_runs_unless_the_model_changed(tmp_path, monkeypatch):
    asked = []

    class Counting:
        def __init__(self, name, revision):
            pass

        def encode(self, texts, role):
            asked.extend(texts)
            return np.array([[len(text), 1] for text in texts], np.float32)

    monkeypatch.setattr(cached_encoder, "SentenceEncoder", Counting)
    (model := tmp_path / "model").mkdir()
    (model / "weights").write_text("1")

    def run(texts, keep=True):
        assert CachedEncoder(str(model), declared=True)(texts, keep=keep)[:, 0].tolist() == list(map(len, texts))

    run(["secret", "b"])
    run(["b", "cc", "secret"])
    run(["request"], keep=False)
    run(["request"])
    assert sorted(asked) == ["b", "cc", "request", "request", "secret"]
    (file,) = (tmp_path / "cache").iterdir()
    assert b"secret" not in file.read_bytes() and file.stat().st_mode & 0o077 == 0
    (model / "weights").write_text("22")
    run(["b"])
    assert asked[-1] == "b"
    monkeypatch.setenv("OFFLINE_PROMPTS_CACHE", str(model / "weights" / "impossible"))
    with pytest.warns(UserWarning, match="not kept"):
        run(["dd"])


def test_the_topic_of_a_query_in_a_script_that_the_encoder_cannot_read():
    rng = np.random.default_rng(0)
    topics = [["ប្រាក់", "វិក្កយបត្រ", "តម្លៃ"], ["លេខសម្ងាត់", "គណនី", "ចូលប្រើ"]]
    filler = ["សួស្តី", "សូមជួយ", "អរគុណ", "ថ្ងៃនេះ", "ខ្ញុំមានបញ្ហា"]
    topic, prompt = rng.integers(2, size=(2, 1300))
    query = ["".join([*rng.choice(filler, 2), rng.choice(topics[one]), rng.choice(filler)]) for one in topic]
    logs = pd.DataFrame(
        {"query": query, "prompt": prompt, "reward": rng.random(1300) < 0.25 + 0.35 * (prompt == topic)}
    )
    chooser = learn(logs[:1000], explore=0).chooser
    assert np.mean(chooser.probs(logs[1000:]).argmax(1) == topic[1000:]) > 0.95
    features = chooser.featuriser.observations(logs[:3])
    assert np.concatenate(
        [chooser.featuriser.observation(row) for row in logs[:3].to_dict("records")]
    ) == pytest.approx(features, abs=1e-6)


@pytest.mark.parametrize(
    "spell",
    [lambda n: 5000 + n, lambda n: 10**9 * (1 + 8 * (n % 2)) + n, lambda n: 10**18 + n, "shop-{}".format],
    ids=["small", "far apart", "19 digits", "words"],
)
@pytest.mark.usefixtures("bilinear_only")
def test_ids_teach_what_a_group_by_would(spell, tmp_path):
    rng = np.random.default_rng(0)
    shop, prompt = rng.integers(1200, size=36_000), rng.integers(3, size=36_000)
    best = rng.integers(3, size=1200)
    logs = pd.DataFrame({"user_shop": [spell(int(one)) for one in shop], "user_age": rng.normal(size=36_000)})
    logs = logs.assign(prompt=prompt, reward=rng.random(36_000) < 0.2 + 0.35 * (prompt == best[shop]))
    by_group = logs.groupby([shop, prompt])["reward"].mean().unstack().idxmax(axis=1).to_numpy()
    learn(logs, tmp_path, explore=0)
    chooser = Chooser.load(tmp_path)
    assert np.mean(chooser.probs(logs).argmax(1) == best[shop]) > np.mean(by_group[shop] == best[shop]) - 0.02
    assert chooser.choose(logs.iloc[:1].to_dict("records")[0]).prompt == str(chooser.probs(logs[:1]).argmax())


@given(st.lists(st.tuples(st.integers(0, 10**7), st.floats(0, 1)), min_size=1, max_size=5))
def test_cutting_counts_into_pieces_keeps_every_trial_and_click(rows):
    table = pd.DataFrame([(1 + n, int(n * rate), "a") for n, rate in rows], columns=["shown", "clicks", "prompt"])
    pieces = as_rates(table, {"trials": "shown", "reward": "clicks", "prompt": "prompt"})
    totals = pieces.assign(clicks=pieces["clicks"] * pieces["shown"]).groupby(level=0)[["shown", "clicks"]].sum()
    assert totals.to_numpy() == pytest.approx(table[["shown", "clicks"]].to_numpy()) and len(pieces) <= 200_005


@pytest.mark.parametrize("shown", [4000, 4_000_000])
def test_counted_trials_give_the_z_tests_interval(shown, tmp_path):
    table = pd.DataFrame({"prompt": ["a", "b"], "shown": shown, "clicks": [shown // 10, shown // 8]})
    report = learn(table, tmp_path, reward="clicks", trials="shown", control="a", explore=0).report
    assert report.prompts["rows"].tolist() == [shown] * 2 and report.verdict == "better"
    assert report.prompts["value"].tolist() == pytest.approx([0.1, 0.125], abs=1e-6)
    assert report.gain.standard_error == pytest.approx(np.sqrt((0.1 * 0.9 + 0.125 * 0.875) / shown), rel=0.05)
    later = evaluate_logs(tmp_path, table.assign(clicks=[shown // 4, shown // 5]), control="a")
    assert later.gain.value == pytest.approx(-0.05, abs=2e-3) and later.verdict == "worse"


@pytest.mark.parametrize(
    ("shown", "clicks", "message"),
    [(10, 11, "'clicks', row 2: 11 is not a count"), (10, 0.5, "not a count"), (-1, 0, "'shown', row 2")],
)
def test_impossible_counts_are_named(shown, clicks, message):
    table = pd.DataFrame({"prompt": ["a", "b"], "shown": [50, shown], "clicks": [3, clicks]})
    with pytest.raises(ValueError, match=message):
        learn(table, reward="clicks", trials="shown")


def test_a_row_with_no_trials_is_skipped_and_blank_clicks_need_a_rule():
    table = pd.DataFrame({"prompt": list("abab"), "shown": [50, 50, 0, 30], "clicks": [5, 10, None, 0]})
    assert learn(table, reward="clicks", trials="shown").report.prompts["rows"].tolist() == [50, 80]
    table.loc[3, "clicks"] = None
    with pytest.raises(ValueError, match="missing_feedback"):
        learn(table, reward="clicks", trials="shown")
    for rule, rows in (("zero", 80), ("drop", 50)):
        assert learn(table, reward="clicks", trials="shown", missing_feedback=rule).report.prompts["rows"]["b"] == rows


ANIMALS = ["cat", "dog", "horse", "fox", "owl", "goat", "bear", "mouse", "whale", "tiger", "duck", "wolf"]
PLACES = ["barn", "forest", "city", "river", "garden", "desert"]


def headlines(rng, tests):
    """Each story has its own level, and a question draws 4 points more clicks than a statement."""
    rows = []
    for _ in range(tests):
        animal, place, level = rng.choice(ANIMALS), rng.choice(PLACES), rng.uniform(0.1, 0.14)
        for slot in "ab":
            asks, verb = rng.random() < 0.5, rng.choice(["hiding", "living", "lost", "sleeping"])
            sentence = (
                f"Why is this {animal} {verb} in the {place}?" if asks else f"A {animal} is {verb} in the {place}"
            )
            rows.append((slot, sentence, 2000, rng.binomial(2000, level + 0.04 * asks)))
    return pd.DataFrame(rows, columns=["prompt", "headline", "shown", "clicks"])


@pytest.fixture(scope="module")
def newsroom(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newsroom")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFFLINE_PROMPTS_CACHE", str(folder / "cache"))
        learn(
            headlines(np.random.default_rng(0), 100), folder / "p", reward="clicks", trials="shown", sentence="headline"
        )
    return folder / "p"


def test_drafts_are_scored_with_intervals_and_strange_ones_are_marked(newsroom):
    texts = [
        "Why is this fox lost in the barn?",
        "A fox is lost in the barn",
        "Квартальный отчёт для банка",
        "buy " * 90,
    ]
    scored = score(newsroom, pd.DataFrame({"sentence": texts}, index=list("wxyz")))
    assert scored.index.tolist() == list("wxyz") and scored["unfamiliar"].tolist() == [False, False, True, True]
    truth = np.array([0.16, 0.12])
    assert scored["score"][:2].to_numpy() == pytest.approx(truth, abs=0.008)
    assert (scored["score_lower"][:2] < truth).all() and (truth < scored["score_upper"][:2]).all()
    width = scored["score_upper"] - scored["score_lower"]
    assert width["y"] > width["w"]


def test_the_score_command_ranks_drafts(newsroom, tmp_path):
    drafts = headlines(np.random.default_rng(1), 20)
    drafts["prompt"] = np.where(drafts["headline"].str.endswith("?"), "ask", "tell")
    drafts.to_csv(tmp_path / "drafts.csv", index=False)
    first, second = json.loads(command("score", newsroom, tmp_path / "drafts.csv", "--by", "prompt", "--json").stdout)
    assert (first["prompt"], first["sentences"] + second["sentences"]) == ("ask", 40)
    assert first["score_lower"] > second["score_upper"]
    drafts.assign(headline=None).to_csv(tmp_path / "drafts.csv", index=False)
    assert "row 1: the sentence is empty" in command("score", newsroom, tmp_path / "drafts.csv", check=False).stderr


def test_a_file_of_one_column_keeps_its_texts_whole_and_junk_ranks_last(newsroom, tmp_path):
    texts = ["A fox; a barn | a story", "Why, fox, are you lost; in the barn?", "why? " * 80]
    (tmp_path / "drafts.csv").write_text("\n".join(["Headline", *texts]))
    scored = score(newsroom, tmp_path / "drafts.csv")
    assert scored["Headline"].str.strip().tolist() == [text.strip() for text in texts]
    assert (scored["score_upper"] - scored["score_lower"]).min() > 0.005
    drafts = pd.DataFrame({"prompt": ["junk", "plain"], "sentence": [texts[2], "A fox is lost in the barn"]})
    assert score(newsroom, drafts, by="prompt")["prompt"].tolist() == ["plain", "junk"]


def test_a_cost_is_scored_as_a_cost_and_a_policy_with_no_sentences_says_so():
    logs = headlines(np.random.default_rng(2), 40).rename(columns={"clicks": "cost", "headline": "sentence"})
    drafts = pd.DataFrame(
        {"prompt": ["ask", "tell"], "sentence": ["Why is this owl lost in the city?", "A owl is lost in the city"]}
    )
    ranked = score(learn(logs, reward="cost").chooser, drafts, by="prompt")
    assert ranked["prompt"].tolist() == ["tell", "ask"] and ranked["score"][1] == pytest.approx(320, rel=0.1)
    with pytest.raises(ValueError, match="cannot score"):
        score(learn(logs.drop(columns="sentence"), reward="cost").chooser, drafts)


def test_the_sentences_of_dropped_rows_reach_the_learner():
    logs = headlines(np.random.default_rng(3), 30).rename(columns={"clicks": "reward", "headline": "sentence"})
    logs.loc[25:, "reward"] = np.nan
    logs.loc[59, "sentence"] = None
    table = open_logs(logs, Layout(missing_feedback="drop"))
    featuriser = Featuriser.fit(table)
    unrated = featuriser.unrated(table)
    assert unrated.action.tolist() == [1, 0] * 17
    written = featuriser.sentence[0].table(logs["sentence"][25:59], featuriser.encode)
    assert np.array_equal(unrated.sentence_embedding, written)


@pytest.mark.cuda
def test_the_encoder_on_a_gpu():
    encode = CachedEncoder(MINILM, declared=True)
    assert (encode(TEXTS) * SentenceTransformer(MINILM, device="cpu").encode(TEXTS)).sum(1).min() > 0.99
    assert encode._as_declared.model.device.type == torch.device("cuda").type
