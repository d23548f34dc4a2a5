"""Deciding and logging, apart from HTTP. Nothing is answered before it is logged."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from offline_prompts.tables.files.events import DECISION, FEEDBACK, POLICY
from offline_prompts_learners.product.server.deciding import Decider, Request
from offline_prompts_learners.product.server.logbook import Logbook
from offline_prompts_learners.product.server.watching import Watcher

_SECONDS_BETWEEN_CHORES = 0.5
_MOST_AT_ONCE = 256
_TURNS_TO_GATHER = 2  # Of the event loop: one reads the requests that have come meanwhile, and one checks them.
_ID_BYTES = 16
Waiting = list[tuple[Request, asyncio.Future[dict[str, Any]]]]


class Service:
    """For one event loop. Requests that arrive together are decided together, for little more than the cost of one."""

    def __init__(self, watcher: Watcher, log: Logbook) -> None:
        self.watcher = watcher
        self.log_problem: str | None = None
        self._log = log
        self._waiting: dict[Decider, Waiting] = {}
        self._working: asyncio.Task[None] | None = None
        self._append(DECISION, [], watcher.decider)

    async def choose(self, attributes: Mapping[str, Any], key: Any, allowed: Any) -> dict[str, Any]:
        """The decision as it was logged. A `ValueError` is the request's fault, and an `OSError` the disk's."""
        decider = self.watcher.decider
        request = decider.read(attributes, key, allowed)
        answer = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(decider, []).append((request, answer))
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        return await answer

    def feedback(self, fields: dict[str, Any]) -> None:
        self._append(FEEDBACK, [fields], self.watcher.decider)

    async def do_chores(self) -> None:
        """Until it is cancelled."""

        async def repeat(chore: Callable[[], Awaitable[None]]) -> None:
            while True:
                await asyncio.sleep(_SECONDS_BETWEEN_CHORES)
                await chore()

        try:
            await asyncio.gather(repeat(partial(asyncio.to_thread, self.watcher.refresh)), repeat(self._tend_log))
        finally:
            self._log.close()

    async def _tend_log(self) -> None:
        if self.log_problem is not None:  # A replica that reports a failure may get no more requests to try with.
            with contextlib.suppress(OSError):
                self._append(POLICY, [self.watcher.decider.description], self.watcher.decider)
        await asyncio.to_thread(self._log.sync)

    async def _work(self) -> None:
        while self._waiting:
            for _ in range(_TURNS_TO_GATHER):
                await asyncio.sleep(0)
            decider = next(iter(self._waiting))
            waiting = self._waiting.pop(decider)
            for start in range(0, len(waiting), _MOST_AT_ONCE):
                requests, answers = zip(*waiting[start : start + _MOST_AT_ONCE], strict=True)
                results: list[Any]
                try:
                    results = await self._decided(decider, requests)
                except Exception as error:  # Each request reports it.
                    results = [error] * len(requests)
                for answer, result in zip(answers, results, strict=True):
                    if not answer.cancelled():
                        (answer.set_exception if isinstance(result, Exception) else answer.set_result)(result)

    async def _decided(self, decider: Decider, requests: tuple[Request, ...]) -> list[dict[str, Any] | ValueError]:
        # Encoding text takes milliseconds, in which other requests should be heard.
        results = await asyncio.to_thread(decider.decide, requests) if decider.reads_text else decider.decide(requests)
        decisions = [result for result in results if isinstance(result, dict)]
        for decision in decisions:
            decision["id"] = os.urandom(_ID_BYTES).hex()
        self._append(DECISION, decisions, decider)
        return results

    def _append(self, kind: str, events: list[dict[str, Any]], decider: Decider) -> None:
        try:
            self._log.append(kind, events, decider.description)
        except OSError as error:
            self.log_problem = f"cannot write the log: {error.strerror}"
            raise OSError(self.log_problem) from error
        self.log_problem = None
