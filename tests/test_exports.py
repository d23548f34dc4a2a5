"""Logs in the shapes that LLM tools export: paths, filters, joins, and the command that `inspect` proposes."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import command

from offline_prompts.tables import Featuriser, Layout, open_logs, read_table
from offline_prompts.tables.paths import attribute, column_of
from offline_prompts_learners.product import Chooser, evaluate_logs, inspect_logs, learn

pytestmark = pytest.mark.usefixtures("bilinear_only")
ROWS = 240
DOCS = Path(__file__).parents[1] / "docs" / "exports.md"


def calls():
    """Version 2 is liked three times in four, and version 1 once. Every fifth call is unrated."""
    for at in range(ROWS):
        version = 1 + int(np.random.default_rng(at).integers(2))
        liked = None if at % 5 == 4 else int((at // 5 % 4 == 0) == (version == 1))
        system = ["Be brief.", "Be warm."][version - 1]
        yield at, version, system, f"Where is order {at % 3}?", f"It ships on day {at % 4}.", liked


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def messages(system, question):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def moment(at):
    return f"2026-10-01T{at // 60:02}:{at % 60:02}:00Z"


def scores(key, name, value):
    for at, *_, liked in calls():
        yield {key: f"t{at}", name: "toxicity", value: 0.02}
        if liked is not None:
            yield {key: f"t{at}", name: "thumbs", value: liked}


def langfuse_observations():
    spans = []
    for at, version, system, question, reply, _ in calls():
        span = {"trace_id": f"t{at}", "start_time": moment(at), "user_id": f"u{at}", "name": "chat"}
        spans.append(span | {"id": f"s{at}", "type": "SPAN", "prompt_name": "", "input": {"q": question}})
        span |= {"id": f"g{at}", "type": "GENERATION", "prompt_name": "reply", "prompt_version": version}
        reply = {"role": "assistant", "content": reply} if at % 2 else reply
        spans.append(span | {"input": json.dumps(messages(f"{system} Help user {at}.", question)), "output": reply})
    write_lines("observations.jsonl", spans)
    write_lines("scores.jsonl", scores("trace_id", "name", "value"))
    return ["observations.jsonl", "scores.jsonl"]


def langfuse_traces():
    with open("traces.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["id", "timestamp", "userId", "version", "input", "output", "metadata", "thumbs"])
        for at, version, system, question, reply, liked in calls():
            row = [f"t{at}", moment(at), f"u{at}", f"v{version}", messages(system, question), reply, {"plan": "pro"}]
            table.writerow(map(json.dumps, [*row, "" if liked is None else [liked]]))
    return ["traces.csv"]


def langsmith():
    def wrapped(kind, text):
        return {"lc": 1, "type": "constructor", "id": ["langchain", "messages", kind], "kwargs": {"content": text}}

    runs = []
    for at, version, system, question, reply, _ in calls():
        run = {"start_time": moment(at), "extra": {"metadata": {"prompt_version": version}}}
        runs.append(run | {"id": f"tool{at}", "run_type": "tool", "inputs": {"order": at}})
        inputs = {"messages": [[wrapped("SystemMessage", system), wrapped("HumanMessage", question)]]}
        outputs = {"generations": [[{"text": reply, "message": wrapped("AIMessage", reply)}]]}
        runs.append(run | {"id": f"t{at}", "run_type": "llm", "inputs": inputs, "outputs": outputs})
    write_lines("runs.jsonl", runs)
    write_lines("feedback.jsonl", scores("run_id", "key", "score"))
    return ["runs.jsonl"]


def tensorzero():
    rows = []
    for at, version, _, question, reply, _ in calls():
        asked = {
            "system": {"tone": "calm"},
            "messages": [{"role": "user", "content": [{"type": "text", "text": question}]}],
        }
        row = {"id": f"t{at}", "function_name": "reply", "variant_name": f"v{version}", "episode_id": f"e{at}"}
        rows.append(row | {"input": json.dumps(asked), "output": json.dumps([{"type": "text", "text": reply}])})
    pd.DataFrame(rows).to_parquet("inferences.parquet")
    pd.DataFrame(scores("target_id", "metric_name", "value")).to_parquet("feedback.parquet")
    return ["inferences.parquet", "feedback.parquet"]


def opentelemetry():
    def pairs(values):
        kinds = {str: "stringValue", float: "doubleValue"}
        return [{"key": key, "value": {kinds[type(value)]: value}} for key, value in values.items()]

    def parts(role, text):
        return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])

    batches = []
    for at, version, _, question, reply, liked in calls():
        said = {"gen_ai.input.messages": parts("user", question), "gen_ai.output.messages": parts("assistant", reply)}
        judged = {"toxicity": 0.02} | ({} if liked is None else {"thumbs": float(liked)})
        events = [
            {
                "name": "gen_ai.evaluation.result",
                "attributes": pairs({"gen_ai.evaluation.name": name, "gen_ai.evaluation.score.value": value}),
            }
            for name, value in judged.items()
        ]
        span = {"traceId": f"t{at}", "startTimeUnixNano": str((1_790_000_000 + at) * 10**9)}
        spans = [
            span | {"spanId": f"h{at}", "attributes": pairs({"http.route": "/chat"})},
            span
            | {"spanId": f"c{at}", "attributes": pairs({"gen_ai.prompt.name": f"v{version}"} | said), "events": events},
        ]
        batches.append({"resourceSpans": [{"resource": {"attributes": []}, "scopeSpans": [{"spans": spans}]}]})
    write_lines("spans.jsonl", batches)
    return ["spans.jsonl"]


def openai_chat():
    write_lines(
        "chats.jsonl",
        (
            {"messages": [*messages(system, question), {"role": "assistant", "content": reply}]}
            | ({} if liked is None else {"rating": ["👎", "thumbs_up"][liked]})
            for _, _, system, question, reply, liked in calls()
        ),
    )
    return ["chats.jsonl"]


def promptfoo():
    results = [
        {"promptIdx": version - 1, "testIdx": at, "vars": {"question": question}, "response": {"output": reply}}
        | {"prompt": {"label": system, "raw": f"{system} {at}"}, "provider": {"id": "llm"}, "score": liked}
        for at, version, system, question, reply, liked in calls()
    ]
    Path("results.json").write_text(
        json.dumps({"evalId": "e", "results": {"version": 3, "results": results}}, indent=1)
    )
    return ["results.json"]


EXPORTS = {
    "Langfuse observations": langfuse_observations,
    "Langfuse traces": langfuse_traces,
    "LangSmith runs": langsmith,
    "TensorZero inferences": tensorzero,
    "OpenTelemetry spans": opentelemetry,
    "OpenAI chat conversations": openai_chat,
    "promptfoo results": promptfoo,
}


@pytest.mark.parametrize("name", EXPORTS)
def test_inspect_prints_the_documented_command_and_it_reads_every_call(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = EXPORTS[name]()
    printed = command("inspect", *files).stdout
    (line,) = re.findall(r"^offline-prompts learn .*", printed, re.MULTILINE)
    assert name in printed and line in re.sub(r"\\\n\s*", "", DOCS.read_text("utf-8"))

    found = inspect_logs(files)
    logs = open_logs(found["logs"], Layout(**found["settings"]))
    rated = [call for call in calls() if call[-1] is not None]
    assert logs.reward.tolist() == [call[-1] for call in rated] and len(logs.unrated) == ROWS / 5
    assert [logs.prompts.index(prompt) + 1 for prompt in logs.prompt] == [call[1] for call in rated]
    assert logs.table[next(iter(logs.query))].tolist() == [call[3] for call in rated]
    assert logs.optional("sentence").tolist() == [call[4] for call in rated]

    result = json.loads(command(*shlex.split(line)[1:], "--json").stdout)
    assert result["verdict"] == "better" and result["best_single"] == logs.prompts[1]
    requests = read_table(found["logs"])
    assert len(Chooser.load("policy").choose_all(requests[requests.index.isin(logs.table.index)])) == len(rated)


def test_evaluate_filters_and_names_prompts_as_the_policy_did(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spans, feedback = langfuse_observations()
    table = read_table(spans)
    join = {"feedback": feedback, "join_on": "trace_id", "missing_feedback": "drop"}
    settings = {"prompt": ["prompt_name", "prompt_version"], "reward": "value", **join}
    learn(table[:ROWS], "policy", where={"type": "generation", "name": "thumbs"}, **settings)
    assert Chooser.load("policy").prompts == ["reply@1", "reply@2"]
    assert evaluate_logs("policy", table[ROWS:], **join).rows == ROWS / 2 * 0.8

    with pytest.raises(ValueError, match=r"several names: 'toxicity', 'thumbs'.*`where=`"):
        learn(table, where="type=GENERATION", repeated_feedback="mean", **settings)
    both = ["type!=SPAN", "name=thumbs", "name=toxicity"]
    assert inspect_logs(table, where=both, repeated_feedback="sum", **settings)["rows"] == ROWS
    with pytest.raises(ValueError, match="no row has type=LLM; that column holds"):
        learn(table, where="type=LLM", **settings)
    with pytest.raises(ValueError, match="names no column 'kind'"):
        learn(table, where="kind=LLM", **settings)
    with pytest.raises(ValueError, match="240 of 240 rows have a prompt of their own, as rendered prompts do"):
        learn(table, where=["type=GENERATION", "name=thumbs"], **settings | {"prompt": "input.system"})


def test_a_flag_that_takes_one_value_is_refused_twice():
    refused = command("inspect", "logs.csv", "--reward", "a", "--reward=b", check=False)
    assert refused.returncode == 1 and "--reward is given 2 times" in refused.stderr


def test_joined_prompts_stay_distinct():
    with pytest.raises(ValueError, match="'a@b@c' stands for two"):
        open_logs(pd.DataFrame({"x": ["a@b", "a"], "y": ["c", "b@c"], "reward": 1}), Layout(prompt=["x", "y"]))


CHAT = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": [{"type": "image_url", "image_url": "x"}, {"type": "text", "text": "And this?"}]},
]
REQUEST = {
    "meta": {"plan": "pro", "geo": {"land": {"code": "NA"}}, "tags": ["a", "b"], "a.b": 4},
    "attributes": [{"key": "gen_ai.usage.tokens", "value": {"intValue": "7"}}],
    "scores": [{"name": "thumbs", "value": 1}, {"name": "toxicity", "value": 0}],
    "input": CHAT,
}
REACHED = {
    "meta.plan": "pro",
    "Meta.Geo.land.code": "NA",
    "meta.tags[0]": "a",
    "meta.tags.-1": "b",
    "meta.tags[5]": None,
    "meta.a.b": 4,
    "meta.absent": None,
    "attributes.gen_ai.usage.tokens": 7,
    "gen_ai.usage.tokens": 7,
    "scores.thumbs.value": 1,
    "input.system": "Be brief.",
    "input.user": "And this?",
    "input.assistant": "Hello",
    "input[1].content": "Hi",
}


@pytest.mark.parametrize(("path", "expected"), REACHED.items())
def test_a_path_reaches_the_same_value_in_every_form(path, expected, tmp_path):
    in_strings = {name: json.dumps(value) for name, value in REQUEST.items()}
    assert attribute(REQUEST, path) == attribute(in_strings, path) == expected
    write_lines(tmp_path / "logs.jsonl", [REQUEST, in_strings])
    pd.DataFrame([in_strings]).to_csv(tmp_path / "logs.csv")
    pd.DataFrame([REQUEST | {"input": in_strings["input"]}]).to_parquet(tmp_path / "logs.parquet")
    for source in [*tmp_path.glob("logs.*"), pd.DataFrame([REQUEST, in_strings])]:
        for keep_blank in (False, True):
            column = column_of(read_table(source, keep_blank=keep_blank), path)
            assert column.isna().all() if expected is None else (column == expected).all()


def test_patterns_reach_into_json_strings_and_a_misspelt_path_is_refused():
    table = pd.DataFrame({"prompt": "a", "reward": 1, "meta": ['{"plan": "pro", "age": 3}', '{"age": 4}']})
    assert open_logs(table, Layout(user=["meta.*"])).user == {"meta.age": "number", "meta.plan": "category"}
    with pytest.raises(ValueError, match=r"no column 'meta.plna'"):
        open_logs(table, Layout(user=["meta.plna"]))


def event(options, index, cost=0, **more):
    label = {"_label_cost": cost, "_label_probability": 1 / len(options), "_labelIndex": index}
    return label | {"c": {"who": {"age": 30}, "_multi": options}} | more


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ([{"s": {"calm": 1}}, {"s": {"bold": 1}}], ["s.calm", "s.bold"]),
        ([{"m": {"id": "llm"}, "p": {"prompt": text}} for text in "xy"], ["x", "y"]),
        ([{"_tag": "llm", "n": 1, "k": 0}, {"_tag": "llm", "n": 2, "k": 0}], None),
        ([{"length": 3}, {"length": 5}], ["3", "5"]),
    ],
)
def test_dsjson_actions_stay_distinct_in_any_order(options, names, tmp_path):
    write_lines(tmp_path / "logs.json", [event(options, 0), event(options, 1), event(options[::-1], 0)])
    first, second, third = read_table(tmp_path / "logs.json")["prompt"]
    assert first != second == third and names in (None, [first, second])


def test_dsjson_weights_action_sets_and_skips(tmp_path):
    x, y, z = ({"_tag": name} for name in "xyz")
    kept = [event([x, y], 0, -1), event([x, y], 0, pdrop=0.75), event([y, z], 1, -1), event([z, y], 1)]
    unlabelled = {key: value for key, value in kept[0].items() if key != "_label_cost"}
    write_lines(path := tmp_path / "logs.dsjson", [unlabelled, *kept, event([x], 0, _skipLearn=True)])
    path.write_text(path.read_text() + '{"_label_cost": -1, "c": {"_mu')
    table = open_logs(path, Layout())
    logs = Featuriser.fit(table).dataset(table)
    assert logs.weight.tolist() == [1, 4, 1, 1] and inspect_logs(path)["mean_reward"] == pytest.approx(2 / 7)
    assert logs.allowed.tolist() == [[True, True, False]] * 2 + [[False, True, True]] * 2
    assert "1 unlabelled event(s), 1 event(s) marked _skipLearn, 1 torn last line" in table.notes[0]


def test_the_table_of_a_thinned_log_is_that_of_the_whole(tmp_path):
    options = [{"_tag": "x"}, {"_tag": "y"}]
    events = [event(options, 0, -1)] * 30 + [event(options, 0, pdrop=0.9)] * 27
    events += [event(options, 1, -1)] * 60 + [event(options, 1)] * 240
    write_lines(tmp_path / "logs.dsjson", np.random.default_rng(0).permutation(events))
    assert learn(tmp_path / "logs.dsjson").report.prompts["value"].tolist() == pytest.approx([0.1, 0.2], abs=0.005)


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        ({"_outcomes": [], "c": {"_multi": [{"a": 1}], "_slots": [{}]}}, "CCB"),
        ({"_label_cost": 0, "_outcomes": [], "c": {"_multi": [{"_slot_id": 0}], "_slots": [{}]}}, "slates"),
        ({"_label_ca": {"cost": 0, "pdf_value": 0.1, "action": 3.2}, "c": {}}, "continuous actions"),
    ],
)
def test_other_kinds_of_dsjson_are_named(record, kind, tmp_path):
    write_lines(tmp_path / "logs.json", [record])
    with pytest.raises(ValueError, match=f"line 1: .*{kind}.* not supported"):
        read_table(tmp_path / "logs.json")


def test_dsjson_events_are_requests_with_or_without_a_label(tmp_path):
    x, y, z = ({"_tag": name} for name in "xyz")
    write_lines(tmp_path / "logs.json", [event([x, y, z], at % 3, -(at % 3 == 2)) for at in range(90)])
    write_lines(tmp_path / "new.json", [event([x, y, z], 0), {"c": event([x], 0)["c"]}])
    chooser = learn(tmp_path / "logs.json", explore=0).chooser
    assert chooser.choose_all(tmp_path / "new.json")["prompt"].tolist() == ["z", "x"]


def test_nothing_that_comes_with_the_outcome_is_a_feature_by_default():
    feedback = [{"score": 1, "comment": "good"}, {"score": 0, "comment": "bad"}]
    table = pd.DataFrame({"prompt": "a", "user_plan": "pro", "user_feedback": list(map(json.dumps, feedback))})
    assert list(open_logs(table, Layout(reward="user_feedback.score")).user) == ["user_plan"]
    flat = pd.json_normalize(table.assign(user_feedback=feedback).to_dict("records"))
    assert list(open_logs(flat, Layout(reward="user_feedback.score")).user) == ["user_plan"]
    assert not open_logs(flat, Layout(reward="user_feedback.score", user=["none"])).user


def test_the_last_feedback_is_the_latest_in_any_order():
    logs = pd.DataFrame({"id": ["a", "b"], "prompt": "p"})
    feedback = pd.DataFrame({"id": ["a", "a", "b"], "reward": [1, 0, 0], "timestamp": map(moment, [9, 2, 3])})
    joined = open_logs(logs, Layout(feedback=feedback, join_on="id", repeated_feedback="last"))
    assert joined.reward.tolist() == [1, 0]


def test_a_misspelt_alternative_is_refused():
    table = pd.DataFrame({"prompt": "a", "reward": 1, "plan": ["pro", "free", "team"]})
    with pytest.raises(ValueError, match="no row has plan=fere"):
        open_logs(table, Layout(where=["plan=pro", "plan=fere"]))


@pytest.mark.parametrize(
    ("template", "sign"), [("Write to u{}@example.com", "e-mail addresses"), ("Help client {}", "one user only")]
)
def test_rendered_prompts_are_refused_though_they_recur(template, sign):
    users = np.arange(200) % 40
    with pytest.raises(ValueError, match=f"{sign}, as rendered prompts do"):
        learn(pd.DataFrame({"user_id": users, "prompt": map(template.format, users), "reward": users % 2}))


@pytest.mark.parametrize("orient", ["columns", "split", "records"])
def test_json_as_pandas_writes_it(orient, tmp_path):
    table = pd.DataFrame({"prompt": list("abc"), "reward": [1, 0, 1]})
    table.to_json(tmp_path / "logs.json", orient=orient)
    assert read_table(tmp_path / "logs.json").to_dict("list") == table.to_dict("list")


def test_an_apis_pages_one_a_line(tmp_path):
    write_lines(tmp_path / "pages.jsonl", [{"data": [{"n": at}, {"n": at + 1}], "meta": {}} for at in (0, 2)])
    assert read_table(tmp_path / "pages.jsonl")["n"].tolist() == [0, 1, 2, 3]
