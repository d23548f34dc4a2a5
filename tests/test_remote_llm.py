import json
import logging
import socket
import subprocess
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from helpers import SMALL_LLM, free_port, program

import offline_prompts as op
from offline_prompts.text.llm import GenerationError
from offline_prompts.text.remote import _gets_openai_key

KEY = "sk-test-0123456789"
TIMEOUT = 8  # Seconds that no prompt answer takes, even on a busy machine.


class Fake(BaseHTTPRequestHandler):
    """Echoes in capitals, unless `script` has another fate in store for the instruction."""

    def do_POST(self):
        server = self.server
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = sent["messages"][0]["content"]
        with server.lock:
            server.seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=sent))
            server.asked.append(text)
            server.active += 1
            server.most = max(server.most, server.active)
            fate = server.script[text].pop(0) if server.script.get(text) else 200
        if fate == "slow":
            self.rfile.read(1)  # Until the client gives up.
            return
        time.sleep(0.02)
        with server.lock:
            server.active -= 1
        content = {"empty": " ", "null": None}.get(fate, text.upper())
        body = {
            "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": content}}]
        }
        status = fate if isinstance(fate, int) else 200
        body = body if status == 200 else {"error": {"message": self.headers["Authorization"]}}
        if server.answer:
            status, body = server.answer(sent)
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            "Retry-After-Ms": 5,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Fake) as fake:
        vars(fake).update(lock=threading.Lock(), asked=[], seen=[], script={}, answer=None, active=0, most=0)
        fake.url = f"http://127.0.0.1:{fake.server_port}/v1"
        fake.llm = lambda **settings: op.RemoteLLM(fake.url, "fake", api_key=KEY, **settings)
        threading.Thread(target=fake.serve_forever, daemon=True).start()
        yield fake
        fake.shutdown()


def test_order_is_kept_concurrency_is_bounded_and_nothing_is_asked_twice(server):
    texts = [f"t{number % 20}" for number in range(30)]
    for _ in range(2):
        assert server.llm(concurrency=3).generate(texts) == [text.upper() for text in texts]
    assert len(server.asked) == 20 and server.most <= 3


def test_passing_faults_are_retried(server):
    server.script = {"a": [429, 503], "b": ["slow"]}
    assert server.llm(timeout=TIMEOUT).generate(["a", "b"]) == ["A", "B"]


@pytest.mark.parametrize("fate", [429, 401, "slow", "empty", "null"])
def test_a_failure_is_not_cached_finished_work_is_and_the_key_stays_secret(server, fate, tmp_path, caplog):
    server.script, llm = {"c": [fate]}, server.llm(retries=0, timeout=TIMEOUT if fate == "slow" else 600)
    with caplog.at_level(logging.DEBUG), pytest.raises(GenerationError) as caught:
        llm.generate(["a", "b", "c"])
    assert llm.generate(["a", "b", "c"]) == ["A", "B", "C"] and sorted(server.asked) == ["a", "b", "c", "c"]
    assert KEY not in "".join(traceback.format_exception(caught.value)) + caplog.text + repr(llm)
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_the_environments_key_goes_only_to_the_server_named_beside_it(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "org-secret")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    server.script = {"a": [401]}
    with pytest.raises(GenerationError, match="`api_key=`"):
        op.RemoteLLM(server.url, "fake").generate(["a"])
    assert KEY not in str(server.seen[0].headers) and "org-secret" not in str(server.seen[0].headers)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/")
    op.RemoteLLM(server.url, "fake").generate(["a"])
    assert server.seen[1].headers["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("url", "gets_it"),
    [
        ("https://api.openai.com/v1", True),
        ("https://EU.api.openai.com:443/v1/", True),
        ("https://proxy.example:443/team/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://notapi.openai.com/v1", False),
        ("https://api.openai.com@other.example/v1", False),
        ("http://proxy.example/team/v1", False),
        ("https://proxy.example/other/v1", False),
        ("https://proxy.example:8443/team/v1", False),
    ],
)
def test_which_addresses_get_that_key(url, gets_it, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://proxy.example/team/v1")
    assert _gets_openai_key(url) == gets_it


def said(content, reason="stop", usage=None, **more):
    return 200, {"choices": [{"finish_reason": reason, "message": {"content": content, **more}}], "usage": usage}


def refused(message):
    return 400, {"error": {"message": message}}


def like_openais_reasoning_models(sent):
    if "max_tokens" in sent:
        return refused("Unsupported parameter: 'max_tokens' is not supported with this model.")
    if sent.get("temperature", 1) != 1:
        return refused("Unsupported value: 'temperature' does not support 0.0 with this model.")
    usage = {"completion_tokens_details": {"reasoning_tokens": 30}}
    return said("Blue.", usage=usage) if sent["max_completion_tokens"] > 500 else said("", "length", usage)


def like_gemini(sent):
    if "seed" in sent:
        return 400, [{"error": {"message": 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'}}]
    usage = {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 35}
    return said("Blue.", usage=usage) if sent["max_tokens"] > 500 else said("Bl", "length", usage)


SERVERS = {
    "reasoning": like_openais_reasoning_models,
    "gemini": like_gemini,
    "ollama": lambda sent: said("Blue.", reasoning="Hm.") if sent["max_tokens"] > 500 else said("", "length"),
    "tags": lambda sent: (
        said("<think>Hm.</think>\nBlue.") if sent["max_tokens"] > 500 else said("<think>Hm.", "length")
    ),
    "closing tag": lambda sent: said("Hm. Red?\n</think>\n\nBlue. Yes."),
    "parts": lambda sent: said([{"type": "thinking", "thinking": []}, {"type": "text", "text": "Blue."}]),
    "eos": lambda sent: said("Blue.", "eos"),
    "eos_token": lambda sent: said("Blue.", "eos_token"),
    "cut off": lambda sent: said("Blue. And", "length"),
}


@pytest.mark.parametrize("name", SERVERS)
def test_each_kind_of_server_gives_the_answer_alone_and_is_learned_once(server, name):
    server.answer = SERVERS[name]
    llm = server.llm(stop=r"\.")
    assert llm.generate(["a", "b", "c"]) == ["Blue."] * 3
    server.seen.clear()
    assert llm.generate(["d"]) == ["Blue."] and len(server.seen) == 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (said("<think>Hm, hm", "length"), "'length'.*`thinking_tokens=`"),
        (said("Partly", "content_filter"), "'content_filter'"),
        (refused("max_tokens is too large: 30"), "too large"),
    ],
)
def test_what_is_no_answer_is_an_error_that_says_why_and_is_not_cached(server, reply, message):
    server.answer = lambda sent: reply
    with pytest.raises(GenerationError, match=message):
        server.llm().generate(["a"])
    server.answer = None
    assert server.llm().generate(["a"]) == ["A"]


def test_fields_are_overridden_and_have_their_own_cache(server):
    server.llm().generate(["a"])
    server.llm(request={"seed": None, "max_completion_tokens": 9, "top_k": 5}).generate(["a"])
    assert server.seen[1].body.keys() == {"model", "messages", "temperature", "max_completion_tokens", "top_k"}


def test_azures_query_string_and_header(server):
    op.RemoteLLM(f"{server.url}/deployments/x?api-version=2024-10-21", "x", api_key=KEY).generate(["a"])
    assert server.seen[0].path == "/v1/deployments/x/chat/completions?api-version=2024-10-21"
    assert server.seen[0].headers["api-key"] == KEY


def wait_until_listening(process, port):
    """However long start-up takes, short of a hang."""
    deadline = time.monotonic() + 1200
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        assert process.poll() is None, "the server exited"
        assert time.monotonic() < deadline, "the server never listened"
        time.sleep(0.2)


@pytest.mark.slow
def test_a_real_server_agrees_with_the_local_model():
    port, instructions = free_port(), ["Name a colour.", "Say hi."]
    expected = op.LocalLLM(SMALL_LLM, max_new_tokens=6, device="cpu").generate(instructions)
    options = ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--device", "cpu"]
    with subprocess.Popen([program("transformers"), "serve", SMALL_LLM, *options]) as process:
        try:
            wait_until_listening(process, port)
            url = f"http://127.0.0.1:{port}/v1"
            remote = op.RemoteLLM(url, SMALL_LLM, max_new_tokens=6, concurrency=1, timeout=600, retries=0)
            assert remote.generate(instructions) == expected
        finally:
            process.kill()
