"""A frozen LLM behind an OpenAI-compatible server."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import KW_ONLY, dataclass, field
from urllib.parse import urlsplit

import openai

from offline_prompts.text.llm import CachedLLM, GenerationError


@dataclass
class RemoteLLM(CachedLLM):
    """`model` at `base_url` (vLLM, llama.cpp, a hosted API), with at most `concurrency` requests at once.

    `api_key` defaults to the variable OPENAI_API_KEY. Time-outs, 429s and server errors are tried `retries` more
    times. Sampling is as reproducible as the server's `seed`. See `CachedLLM` for the other settings.
    """

    base_url: str = field(repr=False)
    model: str
    _: KW_ONLY
    api_key: str | None = field(default=None, repr=False)
    concurrency: int = 8
    timeout: float = 60.0
    retries: int = 4

    def _identity(self) -> object:
        address = urlsplit(self.base_url)
        return [address.hostname, address.port, address.path.rstrip("/"), self.model]

    def _complete(self, instructions: list[str]) -> Iterator[tuple[str, str]]:
        key = self.api_key or os.environ.get("OPENAI_API_KEY") or "no-key-given"
        failure = None
        with (
            openai.OpenAI(
                base_url=self.base_url, api_key=key, timeout=self.timeout, max_retries=self.retries
            ) as client,
            ThreadPoolExecutor(self.concurrency) as pool,
        ):
            requests = {pool.submit(self._ask, client, text): text for text in instructions}
            try:
                for request in as_completed(requests):
                    if request.cancelled():
                        continue
                    if request.exception() is None and request.result():
                        yield requests[request], request.result()
                    elif request.exception() is not None and failure is None:
                        failure = request.exception()
                        for waiting in requests:
                            waiting.cancel()
            finally:
                pool.shutdown(cancel_futures=True)
        if failure is not None:
            # Servers may quote the key back, so the original exception is not chained.
            raise GenerationError(f"{self.model}: {type(failure).__name__}: {failure}".replace(key, "<key>"))

    def _ask(self, client: openai.OpenAI, instruction: str) -> str:
        reply = client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": instruction}],
            max_tokens=self.max_new_tokens,
            temperature=self.temperature,
            seed=self._request_seed(instruction),
        )
        if not reply.choices or reply.choices[0].finish_reason not in ("stop", "length", None):
            return ""
        answer = reply.choices[0].message.content or ""
        return answer[: self._stop_at(answer)].strip()
