"""A server in a process of its own, and a client that is quick enough to load it."""

import asyncio
import http.client
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SERVE = ("-m", "offline_prompts_baselines.cli", "serve")
_SECONDS_TO_START = 120
_LENGTH = re.compile(rb"content-length: (\d+)")


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    output: Path

    def call(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> tuple[int, Any]:
        """The status and the answer, parsed if it is JSON. With a `body` it is a POST, and bytes go as they are."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            sent = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request("GET" if body is None else "POST", path, sent, headers or {})
            response = connection.getresponse()
            is_json = response.getheader("content-type") == "application/json"
            return response.status, json.load(response) if is_json else response.read().decode()
        finally:
            connection.close()

    @property
    def megabytes(self) -> float:
        """Of memory. It can be read only on Linux."""
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


@contextmanager
def running(*arguments: object, program: Sequence[str] = SERVE, **options: Any) -> Iterator[Server]:
    """`offline-prompts serve` with those arguments, on a free port. The `options` are `Popen`'s."""
    with tempfile.NamedTemporaryFile() as output:
        command = [sys.executable, *program, *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
        try:
            deadline = time.monotonic() + _SECONDS_TO_START
            while not (found := re.search(r"at http://\S+:(\d+)\. ", Path(output.name).read_text("utf-8"))):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start: {Path(output.name).read_text('utf-8')}")
                time.sleep(0.05)
            yield Server(process, int(found[1]), Path(output.name))
        finally:
            process.kill()
            process.wait()


@dataclass
class Load:
    """How long each request took, in seconds, and how long all did."""

    latencies: list[float] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds


def load(port: int, path: str, bodies: Sequence[Any], count: int, connections: int, rate: float | None = None) -> Load:
    """Posts `count` of the `bodies`, in turn: as fast as they are answered, or at that `rate` a second.

    At a rate, a request's time runs from when it was due, so that a stall counts against all that it held up.
    """
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: "
    requests = [f"{head}{len(text)}\r\n\r\n{text}".encode() for text in map(json.dumps, bodies)]
    result = Load()
    numbers = itertools.count()

    async def client(started: float) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (number := next(numbers)) < count:
            due = time.perf_counter() if rate is None else started + number / rate
            if (wait := due - time.perf_counter()) > 0:
                await asyncio.sleep(wait)
            writer.write(requests[number % len(requests)])
            header = await reader.readuntil(b"\r\n\r\n")
            length = _LENGTH.search(header)
            answer = await reader.readexactly(int(length[1]) if length else 0)
            if not header.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"{path} answered {header.splitlines()[0]!r}: {answer!r}")
            result.latencies.append(time.perf_counter() - due)
        writer.close()

    async def all_clients() -> None:
        started = time.perf_counter()
        await asyncio.gather(*(client(started) for _ in range(connections)))
        result.seconds = time.perf_counter() - started

    asyncio.run(all_clients())
    return result
