"""Who may call the server."""

import functools
import hmac
import ipaddress
import re

from starlette.types import ASGIApp, Receive, Scope, Send

from offline_prompts_learners.product.server.messages import answer

STATIC = "/docs/static"
_OPEN_PATHS = re.compile(rf"/health|/docs|/openapi\.json|{STATIC}/.*")  # They hold no prompt, and change nothing.


@functools.lru_cache(64)
def is_loopback(host: str) -> bool:
    """Of a name or an address. No name is looked up."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


class Guard:
    """With a `token`, whoever has it. Without, programs on this machine, but not web pages in its browser."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app = app
        self._token = None if token is None else token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http":
            headers = dict(scope["headers"])
            if self._token is None and not _is_local(headers):
                problem = "Host or Origin: without a token, only programs on this machine are served"
                app = answer({"detail": problem}, 403)
            elif self._token and not _has_token(headers, self._token) and not _OPEN_PATHS.fullmatch(scope["path"]):
                problem = "Authorization: send the token after Bearer, or as X-API-Key"
                app = answer({"detail": problem}, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)


def _has_token(headers: dict[bytes, bytes], token: bytes) -> bool:
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    given = bearer.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
    return hmac.compare_digest(given, token)


def _is_local(headers: dict[bytes, bytes]) -> bool:
    """A page elsewhere shows in its Origin or, if it has pointed its own name at this machine, in the Host."""
    host = headers.get(b"host", b"localhost")
    name = host if host.endswith(b"]") else host.rpartition(b":")[0] or host
    return is_loopback(name.decode("latin-1")) and headers.get(b"origin") in (None, b"http://" + host)
