"""The HTTP interface."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from offline_prompts_learners.product.server import openfeature
from offline_prompts_learners.product.server.guard import STATIC, Guard
from offline_prompts_learners.product.server.messages import (
    Choose,
    Decision,
    Direct,
    Feedback,
    Health,
    Logged,
    answer,
    documented,
    parsed,
)
from offline_prompts_learners.product.server.service import Service

_FAULTS = (400, 413, 422, 503)
_ANSWERED = tuple(Decision.model_fields)
_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # Longer than clients and load balancers keep a connection, so that they close it first.


def create_app(service: Service, token: str | None) -> FastAPI:
    @asynccontextmanager
    async def with_chores(app: FastAPI) -> AsyncIterator[None]:
        chores = asyncio.create_task(service.do_chores())
        yield
        chores.cancel()

    # This serves the OpenAPI page's scripts itself, where FastAPI's page would fetch them from elsewhere.
    app = FastAPIOffline(title="offline-prompts", version="1", redoc_url=None, static_url=STATIC, lifespan=with_chores)
    app.add_middleware(Guard, token=token)
    app.add_exception_handler(OSError, lambda request, error: answer({"detail": str(error)}, 503))
    app.add_exception_handler(ClientDisconnect, lambda request, error: Response(status_code=400))

    async def choose(request: Request) -> Response:
        """Picks a prompt, and logs the decision."""
        asked = await parsed(request, Choose)
        try:
            decision = await service.choose(asked.attributes or {}, asked.key, asked.allowed)
        except ValueError as error:
            raise HTTPException(422, str(error)) from None
        return answer({name: decision[name] for name in _ANSWERED})

    async def feedback(request: Request) -> Response:
        """Logs what came of a decision, which any replica may have made."""
        given = await parsed(request, Feedback)
        service.feedback(given.model_dump(exclude_none=True))
        return answer({"id": given.id})

    _add_direct(app, feedback, Feedback, Logged)
    _add_direct(app, choose, Choose, Decision)

    @app.get("/health", response_model=Health, responses={503: {"model": Health}})
    async def health() -> Response:
        """The version that is served, and any problem."""
        failing = service.log_problem is not None
        state = {"status": "failing" if failing else "ok", "version": service.watcher.decider.version}
        return answer(state | {"problem": service.log_problem or service.watcher.problem}, 503 if failing else 200)

    app.include_router(openfeature.routes(service))
    if token is not None:
        schema: dict[str, Any] = app.openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
    return app


def _add_direct(app: FastAPI, function: Any, body: type[BaseModel], result: type[BaseModel]) -> None:
    """Under the function's name, and ahead of the other routes, which are tried in order."""
    route = Direct(
        f"/{function.__name__}", function, methods=["POST"], response_model=result, **documented(body, *_FAULTS)
    )
    app.router.routes.insert(0, route)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise ValueError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(app: FastAPI, listener: socket.socket) -> None:
    """Until the process is interrupted or terminated. Requests that are under way are finished first."""
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, proxy_headers=False, timeout_keep_alive=_KEEP_ALIVE_SECONDS
    )
    uvicorn.Server(config).run([listener])
