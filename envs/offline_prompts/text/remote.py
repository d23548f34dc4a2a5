"""A frozen LLM behind an OpenAI-compatible server."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import KW_ONLY, dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from offline_prompts.checks import whole_number
from offline_prompts.text.dialect import Dialect, Reply
from offline_prompts.text.llm import CachedLLM, GenerationError

_OPENAI_HOST = "api.openai.com"
_NO_KEY = "no-key-given"  # Given no key at all, the client would take the environment's.
_LONGEST_QUOTE = 1000  # Characters of a server's complaint, which may be a whole page.
_PORTS = {"http": 80, "https": 443}


@dataclass
class RemoteLLM(CachedLLM):
    """`model` at `base_url` (vLLM, llama.cpp, Ollama, a hosted API), with at most `concurrency` requests at once.

    `api_key` defaults to the variable OPENAI_API_KEY, but only for OpenAI and for the server in OPENAI_BASE_URL.
    `request` has fields to add or override, or with None to leave out. A model that turns out to think gets
    `thinking_tokens` beyond `max_new_tokens`. Time-outs, 429s and server errors are tried `retries` more times.
    Sampling is as reproducible as the server's `seed`. See `CachedLLM` for the other settings.
    """

    base_url: str = field(repr=False)
    model: str
    _: KW_ONLY
    api_key: str | None = field(default=None, repr=False)
    request: Mapping[str, Any] = field(default_factory=dict, repr=False)
    thinking_tokens: int = 4096
    concurrency: int = 8
    timeout: float = 60.0
    retries: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("thinking_tokens", self.thinking_tokens, least=0)
        if urlsplit(self.base_url).scheme not in _PORTS:
            raise ValueError("base_url must begin with http:// or https://")
        if self.request.get("stream"):
            raise ValueError("request cannot ask for a stream")
        self._dialect = Dialect(self.request)

    def _identity(self) -> object:
        address = urlsplit(self.base_url)
        particular = [part for part in (address.query, dict(self.request)) if part]
        return [address.hostname, address.port, address.path.rstrip("/"), self.model, *particular]

    def _complete(self, instructions: list[str]) -> Iterator[tuple[str, str]]:
        failure = None
        empty: dict[str, Reply] = {}
        with self._client() as client, ThreadPoolExecutor(self.concurrency) as pool:
            requests = {pool.submit(self._ask, client, text): text for text in instructions}
            try:
                for request in as_completed(requests):
                    if request.cancelled():
                        continue
                    if request.exception() is not None:
                        failure = failure or request.exception()
                        for waiting in requests:
                            waiting.cancel()
                    elif sentence := self._sentence(request.result().answer):
                        yield requests[request], sentence
                    else:
                        empty[requests[request]] = request.result()
            finally:
                pool.shutdown(cancel_futures=True)
        if failure is not None:
            # Servers may quote the key back, so the original exception is not chained.
            raise GenerationError(f"{self.model}: {_described(failure, client.api_key)}")
        for instruction, reply in empty.items():
            advice = ", so it may need more `thinking_tokens=`" if reply.is_cut_off else ""
            self._why_empty[instruction] = f"its finish reason was {reply.finish_reason or None!r}{advice}"

    def _client(self) -> openai.OpenAI:
        address = urlsplit(self.base_url)
        query = dict(parse_qsl(address.query))
        is_trusted = _gets_openai_key(self.base_url)
        key = self.api_key or (os.environ.get("OPENAI_API_KEY") if is_trusted else None) or _NO_KEY
        client = openai.OpenAI(
            base_url=address._replace(query="").geturl(),
            api_key=key,
            default_query=query,
            # Azure's dated interface takes a key in a header of its own.
            default_headers={"api-key": key} if "api-version" in query else None,
            timeout=self.timeout,
            max_retries=self.retries,
        )
        if not is_trusted:
            client.organization = client.project = None
        return client

    def _ask(self, client: openai.OpenAI, instruction: str) -> Reply:
        dialect = self._dialect
        had_room = dialect.thinks
        reply = self._send(client, instruction, self.max_new_tokens + self.thinking_tokens * had_room)
        # Some servers show nothing of the thoughts, but that they used up the tokens.
        if reply.thought or (reply.is_cut_off and not reply.answer.strip()):
            dialect.thinks = True
        if not (dialect.thinks and reply.is_cut_off):
            return reply
        if not had_room and dialect.sets_limit and self.thinking_tokens:
            return self._ask(client, instruction)
        # What a model that thinks has written by the limit may be thoughts that nothing marks.
        return reply if reply.thought else reply._replace(answer="")

    def _send(self, client: openai.OpenAI, instruction: str, limit: int) -> Reply:
        usual = {"max_tokens": limit, "temperature": self.temperature, "seed": self._request_seed(instruction)}
        while True:
            fields = self._dialect.fields(usual)
            try:
                return Reply.of(
                    client.chat.completions.create(
                        model=self.model, messages=[{"role": "user", "content": instruction}], extra_body=fields
                    )
                )
            except (openai.BadRequestError, openai.UnprocessableEntityError) as refusal:
                if not self._dialect.learn_from(refusal.response.text, fields):
                    raise


def _described(failure: BaseException, key: str) -> str:
    said = failure.response.text if isinstance(failure, openai.APIStatusError) else str(failure)
    message = f"{type(failure).__name__}: {said.replace(key, '<key>')[:_LONGEST_QUOTE]}"
    if key == _NO_KEY and isinstance(failure, openai.AuthenticationError):
        return f"{message}. No key was sent: pass this server's as `api_key=`"
    return message


def _gets_openai_key(url: str) -> bool:
    address = urlsplit(url)
    is_openai = address.scheme == "https" and f".{address.hostname}".endswith(f".{_OPENAI_HOST}")
    return is_openai or _server(url) == _server(os.environ.get("OPENAI_BASE_URL", ""))


def _server(url: str) -> tuple[object, ...]:
    address = urlsplit(url)
    return address.scheme, address.hostname, address.port or _PORTS.get(address.scheme), address.path.rstrip("/")
