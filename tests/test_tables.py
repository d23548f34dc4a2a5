import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from offline_prompts import tables
from offline_prompts.tables import Featuriser, Layout, open_logs, read_table, write_table
from offline_prompts.tables.columns import as_days, as_numbers
from offline_prompts.tables.overlap import seen_before
from offline_prompts.tables.readings import Reading

CLEAN = (
    "prompt,reward,propensity,user_age,user_plan\n" + "a,1,0.25,31.5,pro\nb,0,0.75,,free\n007,1,0.5,1200.25,pro\n" * 3
)
SAVED = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "tabs, a mark and Windows line ends": "\ufeff" + CLEAN.replace(",", "\t").replace("\n", "\r\n"),
    "a title and empty rows": "Export of May,,,,\n\n" + CLEAN.replace("\nb", "\n,,,,\n\nb"),
    "other letter case": CLEAN.replace(
        "prompt,reward,propensity,user_age", "Prompt,REWARD,Propensity,User Age"
    ).replace("pro\n", "Pro\n", 1),
    "a line of spaces, and full-width letters": CLEAN.replace("\nb", "\n  \nb").replace("pro\n", "\uff50ro\n", 1),
    "padding": CLEAN.replace(",", ", "),
    "words for values": CLEAN.replace(",1,", ",TRUE,")
    .replace(",0,", ",false,")
    .replace(",,", ",n/a,")
    .replace("0.25,", "25%,"),
}


def dataset(source, **layout):
    logs = open_logs(source, Layout(**layout))
    return Featuriser.fit(logs).dataset(logs)


def same(one, other):
    return one.prompt_text == other.prompt_text and all(
        np.array_equal(v, getattr(other, k)) for k, v in one.columns().items()
    )


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN)
    return dataset(tmp_path / "clean.csv")


def test_the_clean_file(clean):
    assert clean.prompt_text == ["007", "a", "b"] and clean.action[:3].tolist() == [1, 2, 0]
    assert clean.user[:3].tolist() == [[-1, 0, 1, 0], [0, 1, 0, 1], [1, 0, 1, 0]]


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(name, clean, tmp_path):
    (tmp_path / "it's [1].csv").write_bytes(SAVED[name].encode())
    assert same(dataset(tmp_path / "it's [1].csv"), clean)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_every_format_gives_the_same_logs(suffix, zipped, clean, tmp_path):
    table, path = pd.read_csv(tmp_path / "clean.csv", dtype={"prompt": str}), tmp_path / f"logs.{suffix}"
    write_table(table, path)
    if zipped:
        data, path = gzip.compress(path.read_bytes()), tmp_path / f"logs.{suffix}.gz"
        path.write_bytes(data)
    assert same(dataset(path), clean) and same(dataset(table), clean)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reward", "score", "no column 'reward'"),
        ("b,0,", "b,NaN,", "column 'reward', row 2"),
        ("b,0,", "b,inf,", "column 'reward', row 2"),
        ("b,0,", ",0,", "column 'prompt', row 2"),
        ("0.75", "1.5", "column 'propensity', row 2"),
        ("0.75", "0", "column 'propensity', row 2"),
        ("31.5", "thirty", "column 'user_age', row 1: 'thirty' is not a number"),
        ("free", "free,extra", "line 3"),
        ("user_plan", "user_age", "two columns"),
        ("free", "fr\xe9e", "not utf-8"),
    ],
)
def test_a_fault_is_named(old, new, message, tmp_path):
    (tmp_path / "logs.csv").write_bytes(CLEAN.replace(old, new, 1).encode("latin-1"))
    with pytest.raises(ValueError, match=message):
        dataset(tmp_path / "logs.csv")


def test_an_outcome_cannot_be_a_feature_and_user_rating_as_reward_is_none():
    table = pd.DataFrame({"prompt": ["a"] * 3, "user_rating": [1, 2, 3], "user_id": [7, 8, 9]})
    assert dataset(table, reward="user_rating").user.shape == (3, 0)
    with pytest.raises(ValueError, match="cannot be a feature"):
        dataset(table, reward="user_rating", user=["user_rating"])


@given(st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=5), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_in_any_convention(cents, marks):
    texts = [f"{amount / 100:,.2f}".translate(str.maketrans(",.", marks)) for amount in cents]
    assert as_numbers(pd.Series(texts)).tolist() == pytest.approx([amount / 100 for amount in cents])


def test_what_is_ambiguous_is_refused():
    assert as_numbers(pd.Series(["1,234", "0,5"])).tolist() == [1.234, 0.5]
    assert as_numbers(pd.Series(["1,234", "0.5"])).tolist() == [1234, 0.5]
    with pytest.raises(ValueError, match="decimals or thousands"):
        as_numbers(pd.Series(["1,234", "7"]))
    for pair in (
        ["1970-02-01", "1970-01-13T00:00:00Z"],
        ["01/02/1970", "13/01/1970"],
        ["2/1/1970", "1/13/1970"],
        ["1 Feb 1970", "Jan 13, 1970"],
    ):
        assert as_days(pd.Series(pair)).tolist() == [31, 12]
    with pytest.raises(ValueError, match="day or the month"):
        as_days(pd.Series(["01/02/1970"]))


SPELLINGS = {
    "comma": (["1.250,5", "0,75", "980", "2.100"], "1.234", 1234),
    "point": (["1,250.5", "0.75", "980", "2,100"], "1,234", 1234),
    "plain": (["1250.5", "0.75", "980", "2100"], "1,234", 1234),
    "day first": (["25/01/2024", "01/02/2024", "30/06/2024"], "05/03/2024", "2024-03-05"),
    "month first": (["01/25/2024", "02/01/2024", "06/30/2024"], "05/03/2024", "2024-05-03"),
}


@pytest.mark.parametrize(("logged", "ambiguous", "meant"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_stored_reading_settles_ambiguous_cells_in_tables_and_requests(logged, ambiguous, meant, tmp_path):
    Featuriser.fit(open_logs(pd.DataFrame({"prompt": "a", "reward": 1, "user_x": logged}), Layout())).save(tmp_path)
    featuriser = Featuriser.load(tmp_path)
    expected = featuriser.observation({"user_x": meant})
    assert np.array_equal(featuriser.observation({"user_x": ambiguous}), expected)
    assert np.array_equal(featuriser.observations(pd.DataFrame({"user_x": [ambiguous]})), expected)
    assert featuriser.user[0].low < featuriser.user[0].reading.cell(meant) < featuriser.user[0].high


def test_a_table_that_contradicts_the_stored_spelling_is_refused_only_where_the_two_differ():
    assert Reading("number", ",").column(pd.Series(["1.25", "0.5"])).tolist() == [1.25, 0.5]
    for mark, other in [(",", "0.5"), (".", "0,5")]:
        with pytest.raises(ValueError, match=r"row 0: the point in '1.234' may mark decimals or thousands"):
            Reading("number", mark).column(pd.Series(["1.234", other]))
    assert Reading("number").column(pd.Series(["1.234", "1.000.000", None])).tolist()[:2] == [1234, 1e6]
    with pytest.raises(ValueError, match="day or the month"):
        Reading("date", day_first=True).column(pd.Series(["02/01/1970", "01/13/1970"]))


@given(
    st.sampled_from([None, ".", ","]),
    st.one_of(
        st.none(), st.booleans(), st.integers(-(10**9), 10**9), st.floats(-1e9, 1e9), st.text("0159.,-% ", max_size=7)
    ),
)
def test_a_cell_reads_the_same_alone_and_in_a_table(mark, cell):
    def outcome(read):
        try:
            return repr(float(read()))
        except ValueError:
            return "refused"

    reading = Reading("number", mark)
    assert outcome(lambda: reading.cell(cell)) == outcome(lambda: reading.column(pd.Series([cell]))[0])


@given(st.lists(st.text("=+-@'a,\" 1", min_size=1).filter(str.strip), min_size=1, max_size=4))
def test_text_is_no_formula_in_a_csv_and_reads_back_unchanged(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("csv") / "out.csv"
    write_table(pd.DataFrame({"text": texts, "n": -1}), path)
    assert not any(cell[0] in "=@" for cell in pd.read_csv(path, dtype=str)["text"])
    assert read_table(path)["text"].tolist() == texts


def test_nested_and_mixed_json(tmp_path):
    rows = [
        {"prompt": 1, "reward": True, "user": {"age": 30}, "user_n": 1},
        {"prompt": "b", "reward": False, "user": {"age": 40}, "user_n": "n/a"},
    ]
    (tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    logs = dataset(tmp_path / "logs.jsonl")
    assert (
        logs.prompt_text == ["1", "b"]
        and logs.reward.tolist() == [1, 0]
        and logs.user.tolist() == [[-1, 0, 0], [1, 0, 1]]
    )


def test_the_feedback_join_never_guesses_or_multiplies():
    logs = pd.DataFrame({"id": [1, 2, 3], "prompt": list("abc")})
    scores = {"feedback": pd.DataFrame({"trace": ["1", "1", "3", "9"], "reward": [2, 4, 5, 6]}), "join_on": "id=trace"}
    with pytest.raises(ValueError, match=r"row 2.*`repeated_feedback=`"):
        dataset(logs, **scores)
    scores["repeated_feedback"] = "mean"
    with pytest.raises(ValueError, match=r"row 2.*`missing_feedback=`"):
        dataset(logs, **scores)
    assert dataset(logs, **scores, missing_feedback="zero").reward.tolist() == [3, 0, 5]
    dropped = open_logs(logs, Layout(**scores, missing_feedback="drop"))
    assert (
        dropped.reward.tolist() == [3, 5]
        and "1 of 3 log rows" in dropped.notes[0]
        and "1 of 4 feedback" in dropped.notes[0]
    )
    with pytest.raises(ValueError, match="row 2"):
        dataset(logs.assign(id=1), **scores, missing_feedback="zero")


def test_dsjson_follows_the_action_and_not_its_place(tmp_path):
    def event(names, index, cost):
        context = {"User": {"age": 30 + index}, "_multi": [{"Action": {"id": name, "length": 3}} for name in names]}
        return {
            "_label_cost": cost,
            "_label_probability": 0.8,
            "_label_Action": index + 1,
            "_labelIndex": index,
            "a": [index + 1, 2 - index],
            "c": context,
            "p": [0.8, 0.2],
        }

    events = [event("xy", 0, -1), {"RewardValue": 1, "EventId": "late"}, event("yx", 1, 0), event("xy", 1, -2)]
    (tmp_path / "logs.json").write_text("\n".join(map(json.dumps, events)))
    logs = dataset(tmp_path / "logs.json")
    assert logs.action.tolist() == [0, 0, 1] and logs.reward.tolist() == [1, 0, 2]
    assert logs.propensity.tolist() == [0.8] * 3 and logs.user.shape == (3, 1)


def test_other_libraries_dictionaries_round_trip(easy_logs):
    back = tables.from_open_bandit(tables.to_open_bandit(easy_logs), query_dim=5)
    assert same(back, easy_logs) and np.array_equal(back.prompt_embedding, easy_logs.prompt_embedding)
    feedback, meta_data = tables.to_logged_feedback(easy_logs)
    assert same(
        easy_logs, tables.from_logged_feedback(feedback | {"reward": torch.tensor(feedback["reward"])}, meta_data)
    )
    worded = tables.from_logged_feedback(
        feedback | {"query": ["Alien", "Heat"] * 1000}, {"action_list": list("abcdefghijkl")}
    )
    # Two texts span one direction each in meaning, wording and length.
    assert (
        worded.query.shape == (2000, 3) and len(np.unique(worded.query, axis=0)) == 2 and worded.prompt_text[1] == "b"
    )


def test_the_dictionaries_that_the_authors_code_writes():
    generator = torch.Generator().manual_seed(0)
    users, items, prompts = (torch.randn(size, 3, generator=generator) for size in (5, 4, 2))
    user, item, action = torch.tensor([[4, 0, 2], [1, 1, 3], [0, 1, 1]])
    feedback = {
        "user_id": user,
        "item_id": item,
        "context": users[user],
        "query": ["Alien", "Alien", "Heat"],
        "action": action,
        "action_choice_prob": torch.tensor([0.25, 0.75, 0.5]),
        "prompt": ["jazz", "noir", "noir"],
        "sentence": None,
        "reward": torch.tensor([1.0, 0, 1]),
        "logging_policy": object(),
    }
    meta_data = {"candidate_prompts": ["jazz", "noir"], "prompt_embeddings": prompts}
    meta_data |= {"user_embeddings": users, "item_embeddings": items, "reward_std": 0.1}
    for given_feedback in (feedback, feedback | {"context": None}):
        logs = tables.from_logged_feedback(given_feedback, meta_data, encoder="none is needed")
        assert logs.propensity.tolist() == [0.25, 0.75, 0.5] and logs.prompt_text == ["jazz", "noir"]
        assert np.array_equal(logs.obs, torch.cat([users[user], items[item]], 1))
        assert np.array_equal(logs.prompt_embedding, prompts) and logs.query_text.tolist() == feedback["query"]

    vectors = feedback | {"query": items[item], "auxiliary_output": prompts[action]}
    assert np.array_equal(
        tables.from_logged_feedback(vectors, {"action_list": prompts}).sentence_embedding, prompts[action]
    )
    back, back_meta_data = tables.to_logged_feedback(logs)
    assert back["action_choice_prob"].tolist() == [0.25, 0.75, 0.5] and back_meta_data["candidate_prompts"] == [
        "jazz",
        "noir",
    ]


def test_propensities_under_an_unknown_key_are_not_dropped(easy_logs):
    feedback, meta_data = tables.to_logged_feedback(easy_logs.replace(propensity=None))
    assert tables.from_logged_feedback(feedback | {"problem": "none"}, meta_data).propensity is None
    with pytest.raises(ValueError, match="'action_probs' looks like propensities"):
        tables.from_logged_feedback(feedback | {"action_probs": easy_logs.propensity}, meta_data)
    whole_policy = {"pscore": None, "pi_b": np.tile(np.arange(1, 13)[:, None] / 78, (2000, 1, 1))}
    found = tables.from_open_bandit(tables.to_open_bandit(easy_logs) | whole_policy).propensity
    assert found == pytest.approx((easy_logs.action + 1) / 78)
    with pytest.raises(ValueError, match="'propensity_score' looks like propensities"):
        tables.from_open_bandit(tables.to_open_bandit(easy_logs) | {"pscore": None, "propensity_score": [0.5]})


@pytest.mark.parametrize("kinds", [2**60, 2000, 8])
def test_training_rows_are_found_among_new_ones(kinds):
    old, new = np.random.default_rng(0).integers(kinds, size=(2, 1000), dtype=np.uint64)
    assert not seen_before(old, new)[0].any() and seen_before(old, old[::-1])[0].all()
    mixed = seen_before(old, np.r_[old[500:], new])[0]
    assert mixed[:500].all() and mixed[500:].sum() < 5
    if kinds == 2000:
        with pytest.raises(ValueError, match="training logs"):
            seen_before(old, old[::2])
