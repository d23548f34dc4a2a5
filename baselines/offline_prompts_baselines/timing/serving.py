"""Choices over HTTP, against an empty endpoint on the same server. As a program, it is `serve` with that endpoint."""

import gc
import runpy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.tables import read_table
from offline_prompts_baselines.timing.load import Server, load, running
from offline_prompts_baselines.timing.scale import team_logs
from offline_prompts_baselines.timing.speed import Rows
from offline_prompts_learners import product

_CONNECTIONS = 64
_ROUNDS = 5
_PROGRAM = ("-m", "offline_prompts_baselines.timing.serving", "serve")
_THINGS = "order parcel refund invoice password account charger subscription booking voucher".split()  # noqa: SIM905


def over_http(quick: bool) -> Rows:
    count = 100 if quick else 20_000
    logs = team_logs(_ROUNDS * count + count)
    has_own = logs["prompt"].cat.codes == logs["user_plan"].cat.codes
    logs["reward"] |= np.random.default_rng(0).random(len(logs)) < 0.2 * has_own
    features = ["user_plan", "user_country", "user_age", "user_spend"]
    with tempfile.TemporaryDirectory() as name:
        policy = Path(name) / "policy"
        log = Path(name) / "log"
        product.learn(logs[:20_000], policy)
        with running(policy, "--log", log, "--control", "prompt 0", program=_PROGRAM) as server:
            bodies = _bodies(logs, features)
            yield from _rates("new attributes", server, bodies, count)
            yield from _rates("attributes that recur", server, bodies[: count // 20] * 20 * (_ROUNDS + 1), count)
            yield from _memory(server, bodies, 1000 if quick else 10**6)
        yield "decisions read back", f"{len(read_table(log)):,}"
        if not quick:
            product.learn(logs[:3000].assign(query=_questions(3000, 0)), policy, force=True)
            with running(policy, "--log", log, program=_PROGRAM) as server:
                bodies = _bodies(logs[:6000].assign(query=_questions(6000, 1)), [*features, "query"])
                yield from _rates("a new text query", server, bodies, 1000)


def _bodies(logs: pd.DataFrame, features: list[str]) -> list[dict[str, Any]]:
    requests = zip(logs[features].to_dict("records"), logs["user_id"].tolist(), strict=True)
    return [{"attributes": attributes, "key": f"user-{user}"} for attributes, user in requests]


def _questions(n: int, seed: int) -> list[str]:
    rng = np.random.default_rng(seed)
    return [
        f"Where is my {rng.choice(_THINGS)}, number {rng.integers(10**6)}? "
        + f"I also asked about the {rng.choice(_THINGS)}. " * rng.integers(3)
        for _ in range(n)
    ]


def _rates(name: str, server: Server, bodies: list[Any], count: int) -> Rows:
    """The two endpoints take turns, and each figure is the median of the rounds."""
    gc.freeze()  # Or the client's own pauses would count as the server's.
    turns = [bodies[start * count : (start + 1) * count] for start in range(_ROUNDS + 1)]
    rates = np.array(
        [
            [load(server.port, path, turn, count, _CONNECTIONS).rate for path in ("/choose", "/empty")]
            for turn in turns[1:]
        ]
    )
    choices, empty = np.median(rates, axis=0)
    yield f"{name}: choices a second", f"{choices:,.0f}"
    yield f"{name}: an empty endpoint's", f"{empty:,.0f}, so {np.median(rates[:, 0] / rates[:, 1]):.2f} of it"
    for path, label in (("/choose", "at half that load"), ("/empty", "the empty endpoint at that load")):
        times = 1000 * np.array(load(server.port, path, turns[0], count, _CONNECTIONS, choices / 2).latencies)
        yield f"{name}: {label}", f"median {np.median(times):.1f} ms, p99 {np.quantile(times, 0.99):.1f} ms"


def _memory(server: Server, bodies: list[Any], count: int) -> Rows:
    sizes = [server.megabytes]
    for _ in range(4):
        load(server.port, "/choose", bodies, count // 4, _CONNECTIONS)
        sizes.append(server.megabytes)
    yield f"memory over {count:,} more", ", ".join(f"{size:.0f}" for size in sizes) + " MB"


def _serve_with_an_empty_endpoint() -> None:
    from fastapi import Response

    from offline_prompts_learners.product.server import app

    run = app.run

    async def empty() -> Response:
        return Response()

    def run_with_it(application: Any, listener: Any) -> None:
        application.post("/empty")(empty)
        application.router.routes.insert(0, application.router.routes.pop())  # Routes are tried in order.
        run(application, listener)

    app.run = run_with_it  # type: ignore[assignment]
    runpy.run_module("offline_prompts_baselines.cli", run_name="__main__")


if __name__ == "__main__":
    _serve_with_an_empty_endpoint()
