"""`serve`, as a real process: its answers, its log folder, and what happens when things break."""

import concurrent.futures
import contextlib
import http.client
import http.server
import json
import os
import resource
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import command, python, until

from offline_prompts.tables import read_table
from offline_prompts_baselines.timing.load import running
from offline_prompts_learners.product import Chooser, learn, rollback, ship

pytestmark = pytest.mark.usefixtures("bilinear_only")
PROMPTS = ["Be brief.", "Go deep.", "Use émojis 🙂"]
PRO = {"user_plan": "pro", "user_age": 30}
EXAMPLES = Path(__file__).parents[1] / "examples" / "serving"
FLAG = "/ofrep/v1/evaluate/flags/prompt"


def logs_where_best(free, pro, rows=900):
    rng = np.random.default_rng(0)
    logs = pd.DataFrame({"user_plan": rng.choice(["free", "pro"], rows), "user_age": rng.integers(18, 70, rows)})
    action = rng.integers(3, size=rows)
    reward = rng.random(rows) < 0.2 + 0.5 * (action == np.where(logs.user_plan == "pro", pro, free))
    return logs.assign(prompt=np.array(PROMPTS)[action], propensity=1 / 3, reward=reward)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    learn(logs_where_best(0, 1), folder / "policy", explore=0.3)
    learn(logs_where_best(2, 2), folder / "other", explore=0)
    (folder / "prompts.txt").write_text("\n".join(PROMPTS), "utf-8")
    return folder


@pytest.fixture(scope="module")
def server(home):
    with running(home / "policy", "--log", home / "log") as started:
        yield started


def test_a_key_gets_what_it_gets_in_python_and_all_of_it_is_logged(server, home):
    chooser = Chooser.load(home / "policy")
    bodies = [{"attributes": PRO | {"user_age": 20 + at % 7}, "key": f"u{at}"} for at in range(200)]
    bodies[0]["allowed"] = [PROMPTS[2], "unknown"]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        answers = [answer for _, answer in pool.map(lambda body: server.call("/choose", body), bodies)]
    for body, answer in zip(bodies, answers, strict=True):
        prompt, propensity = chooser.choose(body["attributes"], body.get("allowed"), body["key"])
        assert answer == {
            "id": answer["id"],
            "prompt": prompt,
            "propensity": pytest.approx(propensity),
            "version": chooser.version,
        }
    assert answers[0]["propensity"] == 1 and {answer["prompt"] for answer in answers[1:]} == set(PROMPTS)

    first = answers[0]["id"]
    for feedback in ({"sentence": "Hi", "metrics": {"tokens": 9}}, {"reward": False}, {"reward": 1}):
        assert server.call("/feedback", {"id": first, **feedback})[0] == 200
    logged = read_table(home / "log").set_index("id").loc[[answer["id"] for answer in answers]]
    for name in ("prompt", "propensity", "version"):
        assert logged[name].tolist() == [answer[name] for answer in answers]
    row = logged.loc[first]
    assert row[["key", "user_plan", "user_age", "reward", "sentence", "tokens"]].tolist() == [
        "u0",
        "pro",
        20,
        1,
        "Hi",
        9,
    ]
    assert row["allowed"] == [PROMPTS[2]] and abs(row["time"] - pd.Timestamp.now("UTC")) < pd.Timedelta("10min")


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/choose", b"{", 400, "body"),
        ("/choose", b"\xff", 400, "body"),
        ("/choose", b"[" * 100_000, 400, "body"),
        ("/choose", [], 422, "body"),
        ("/choose", {"attributes": 3}, 422, "attributes"),
        ("/choose", {"atributes": PRO}, 422, "atributes"),
        ("/choose", {"attributes": {"user_plan": "pro"}}, 422, "user_age"),
        ("/choose", {"attributes": PRO | {"user_age": "old"}}, 422, "user_age"),
        ("/choose", {"attributes": PRO | {"user_age": 10**400}}, 422, "user_age"),
        ("/choose", {"attributes": PRO | {"user_plan": ["pro"]}}, 422, "user_plan"),
        ("/choose", {"attributes": PRO, "key": {}}, 422, "key"),
        ("/choose", {"attributes": PRO, "allowed": []}, 422, "allowed"),
        ("/choose", {"attributes": PRO, "allowed": "Be brief."}, 422, "allowed"),
        ("/choose", {"attributes": PRO | {"padding": "x" * 2**20}}, 413, "body"),
        ("/feedback", {"reward": 1}, 422, "id"),
        ("/feedback", {"id": "a"}, 422, "reward"),
        ("/feedback", {"id": "a", "reward": "good"}, 422, "reward"),
        ("/feedback", {"id": "a", "reward": float("nan")}, 422, "reward"),
        ("/feedback", {"id": "a", "metrics": {"wait": "long"}}, 422, "metrics.wait"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_by_its_field_and_not_logged(path, body, status, named, server, home):
    before = sum(file.stat().st_size for file in (home / "log").iterdir())
    found, answer = server.call(path, body)
    assert found == status and named in answer["detail"]
    assert sum(file.stat().st_size for file in (home / "log").iterdir()) == before


def test_the_api_is_described_with_no_outside_address(server):
    paths = server.call("/openapi.json")[1]["paths"]
    assert {"/choose", "/feedback", "/health", "/ofrep/v1/evaluate/flags/{key}"} <= set(paths)
    assert "key" in paths["/choose"]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
    page = server.call("/docs")[1]
    assert "swagger-ui-bundle.js" in page and "://" not in page
    assert server.call("/docs/static/swagger-ui-bundle.js")[0] == 200


@pytest.mark.parametrize("header", [{"Host": "shop.example"}, {"Origin": "https://shop.example"}])
def test_without_a_token_web_pages_are_refused(header, server):
    assert server.call("/choose", {"attributes": PRO}, header)[0] == 403


def test_other_addresses_need_a_token(home, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")  # Which undoes the command's own setting afterwards.
    refused = command("serve", home / "policy", "--host", "0.0.0.0", "--log", tmp_path, check=False)
    assert refused.returncode == 1 and "--token" in refused.stderr
    with running(home / "policy", "--log", tmp_path, "--token", "s3cret") as guarded:
        tried = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer s3cret"}, {"X-API-Key": "s3cret"}]
        assert [guarded.call(FLAG, {"context": PRO}, headers)[0] for headers in tried] == [401, 401, 200, 200]
        assert guarded.call("/feedback", {"id": "a", "reward": 1})[0] == 401
        assert guarded.call("/health")[0] == 200


@pytest.mark.slow
def test_openfeatures_python_provider(server, home):
    from openfeature import api
    from openfeature.contrib.provider.ofrep import OFREPProvider
    from openfeature.evaluation_context import EvaluationContext

    api.set_provider(OFREPProvider(f"http://127.0.0.1:{server.port}"))
    client = api.get_client()
    until(lambda: client.get_provider_status().name == "READY")
    found = client.get_string_details("prompt", "fallback", EvaluationContext("u7", PRO))
    assert (found.value, found.flag_metadata["propensity"]) == Chooser.load(home / "policy").choose(PRO, key="u7")
    assert found.flag_metadata["id"] in read_table(home / "log")["id"].tolist()
    refused = client.get_string_details("prompt", "fallback", EvaluationContext("u7", {"user_plan": "pro"}))
    assert (refused.value, refused.error_code) == (
        "fallback",
        "INVALID_CONTEXT",
    ) and "user_age" in refused.error_message


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node")
def test_openfeatures_node_provider(server, home, tmp_path):
    example = shutil.copytree(EXAMPLES, tmp_path / "node")
    subprocess.run(["npm", "install", "--silent", "--no-audit", "--ignore-scripts"], cwd=example, check=True)
    address = f"http://127.0.0.1:{server.port}"
    done = subprocess.run(
        ["node", "openfeature.mjs", address], cwd=example, capture_output=True, check=True, timeout=60
    )
    found = json.loads(done.stdout)
    assert found["prompt"] == Chooser.load(home / "policy").choose(PRO, key="user-1").prompt
    assert read_table(home / "log").set_index("id").loc[found["id"], "reward"] == 1


def test_the_example_around_an_llm(home, tmp_path):
    class Echo(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            system = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": system.upper()}}]}).encode())

    with (
        http.server.HTTPServer(("127.0.0.1", 0), Echo) as llm,
        running("--prompts", home / "prompts.txt", "--log", tmp_path) as server,
    ):
        threading.Thread(target=llm.handle_request, daemon=True).start()
        settings = {"OPENAI_BASE_URL": f"http://127.0.0.1:{llm.server_port}/v1", "OPENAI_API_KEY": "none"}
        python(EXAMPLES / "around_openai.py", "model", f"http://127.0.0.1:{server.port}", env=os.environ | settings)
    (row,) = read_table(tmp_path).itertuples()
    assert (row.sentence, row.reward, row.plan) == (row.prompt.upper(), 1, "pro") and row.latency > 0


def test_a_client_that_polls_all_flags_makes_one_decision(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    body = json.dumps({"context": PRO | {"targetingKey": "u1", "allowed": PROMPTS[:1]}})
    connection.request("POST", "/ofrep/v1/evaluate/flags", body)
    first = connection.getresponse()
    assert [flag["value"] for flag in json.load(first)["flags"]] == PROMPTS[:1]
    connection.request("POST", "/ofrep/v1/evaluate/flags", body, {"If-None-Match": first.getheader("ETag")})
    assert connection.getresponse().status == 304


@contextlib.contextmanager
def traffic(call):
    """Calls `call` from several threads for as long as the block lasts."""
    done = threading.Event()

    def keep_calling():
        while not done.is_set():
            call()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(keep_calling) for _ in range(4)]
        try:
            yield
        finally:
            done.set()
        for caller in callers:
            caller.result()


def test_from_a_list_through_new_and_damaged_policies_no_request_fails(home, tmp_path):
    live, answers = tmp_path / "live", []
    first, second = (Chooser.load(home / name).version for name in ("policy", "other"))

    def serves(version):
        until(lambda: answers and answers[-1][1].get("version", "").startswith(version))

    with (
        running(live, "--prompts", home / "prompts.txt", "--log", tmp_path / "log") as server,
        traffic(lambda: answers.append(server.call("/choose", {"attributes": PRO}))),
    ):
        serves("list-")
        assert answers[0][1]["propensity"] == pytest.approx(1 / 3)
        ship(home / "policy", live)
        serves(first)
        ship(home / "other", live)
        serves(second)
        (live / "policy.safetensors").write_bytes(b"damaged")
        until(lambda: server.call("/health")[1]["problem"])
        assert server.call("/health")[1]["version"] == second and "Still serving" in server.output.read_text()
        rollback(live)
        serves(first)
        assert server.call("/health") == (200, {"status": "ok", "version": first, "problem": None})
    assert {status for status, _ in answers} == {200}
    assert len(read_table(tmp_path / "log")) == len(answers)


@pytest.mark.slow
def test_replicas_that_are_killed_under_load_lose_nothing(home, tmp_path):
    rng = np.random.default_rng(0)
    decided, rewarded = [], []

    def one_request():
        with contextlib.suppress(OSError, http.client.HTTPException, json.JSONDecodeError):
            status, answer = replicas[rng.integers(2)].call("/choose", {"attributes": PRO})
            decided.append(answer["id"])
            assert status == replicas[rng.integers(2)].call("/feedback", {"id": answer["id"], "reward": 1})[0] == 200
            rewarded.append(answer["id"])

    def more_traffic():
        enough = len(rewarded) + 200
        until(lambda: len(rewarded) > enough)

    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(running(home / "policy", "--log", tmp_path)) for _ in range(2)]
        with traffic(one_request):
            for victim in (0, 1):
                more_traffic()
                replicas[victim].process.kill()
                replicas[victim] = stack.enter_context(running(home / "policy", "--log", tmp_path))
            more_traffic()
            for replica in replicas:
                replica.process.kill()
    logged = read_table(tmp_path, repeated="sum").set_index("id")
    assert logged.index.is_unique and len(set(decided)) == len(decided) and set(decided) <= set(logged.index)
    assert (logged.loc[rewarded, "reward"] == 1).all() and len(list(tmp_path.iterdir())) == 4


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_gives_errors_and_no_unlogged_decision(home, tmp_path):
    with running(home / "policy", "--log", tmp_path) as server:
        unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (3000, unlimited[1]))
        answers = [server.call("/choose", {"attributes": PRO}) for _ in range(30)]
        assert answers[0][0] == 200 and answers[-1][0] == 503 and "cannot write the log" in answers[-1][1]["detail"]
        assert server.call("/feedback", {"id": "a", "sentence": "x" * 3000})[0] == 503
        assert server.call(FLAG, {"context": PRO})[0] == 503

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
        until(lambda: server.call("/health")[0] == 200)
        answers.append(server.call("/choose", {"attributes": PRO}))
    assert read_table(tmp_path)["id"].tolist() == [answer["id"] for status, answer in answers if status == 200]
