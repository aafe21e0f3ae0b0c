"""Who may call: the API key or a client secret, the origin of a page, and the number of connections."""

import asyncio
import base64
import hmac
import ipaddress
import time
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from antiphon.scheduler.errors import AntiphonError
from antiphon.server.config import FRONT_HEADER
from antiphon.server.context import Worker
from antiphon.server.errors import Forbidden, Unauthorised, code_of, forget_frames, openai_error, shape_of
from antiphon.server.transport.client_secrets import session_of
from antiphon.server.transport.doorway import Visit

KEY_PROTOCOL = "openai-insecure-api-key."  # a browser cannot set a WebSocket's headers
MOST_KEYS = 8
MOST_WITHOUT_KEY = 50  # requests in a row on one connection, so that a pipeline of them cannot keep a worker busy
UNPACED_REQUESTS = 1  # of those. Later ones share PUBLIC_PER_SECOND with other connections'
PUBLIC_PER_SECOND, LONGEST_PUBLIC_WAIT = 50, 5.0


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


def error_response(worker: Worker, error: AntiphonError) -> JSONResponse:
    worker.metrics.refusals.labels(code_of(error)).inc()
    status = shape_of(forget_frames(error)).status
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return JSONResponse({"error": openai_error(error)}, status, headers)


class Guards:
    """Middleware that admits callers. Every route needs the key unless `public` lists it, so new ones are covered.

    A client secret will do for a path `for_secrets`, and its session is then `scope["secret"]`.
    """

    def __init__(self, app: ASGIApp, worker: Worker, public: tuple[str, ...], for_secrets: tuple[str, ...]) -> None:
        self._app, self._worker, self._public, self._for_secrets = app, worker, public, for_secrets
        self._config, self._public_free_at = worker.config, 0.0
        self._cross_origin = CORSMiddleware(
            self._admit, self._config.origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["Location"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit: Visit = scope["state"]["visit"]

        async def send_in_time(message: Message) -> None:
            if visit.unadmitted_requests >= MOST_WITHOUT_KEY and "headers" in message:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            try:
                async with asyncio.timeout(self._config.limits.idle_seconds):
                    await send(message)
            except TimeoutError:
                raise ConnectionResetError("the client has stopped reading") from None

        visit.unadmitted_requests += 1
        with suppress(ConnectionResetError):
            if scope.get("method") == "OPTIONS" or self._is_public(scope):  # a preflight is answered with no key
                visit.doorway.renew(visit)
                await asyncio.sleep(self._public_wait() if visit.unadmitted_requests > UNPACED_REQUESTS else 0)
            await self._cross_origin(scope, receive, send_in_time)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit: Visit = scope["state"]["visit"]
        with ExitStack() as stack:
            try:
                self._check_front(scope)
                if self._is_public(scope):
                    stack.callback(visit.doorway.renew, visit)
                else:
                    self._check_origin(connection := HTTPConnection(scope))
                    self._check_key(connection)
                    stack.enter_context(visit.doorway.admitting(visit))
            except AntiphonError as error:
                await error_response(self._worker, error)(scope, receive, send)
                return
            await self._app(scope, receive, send)

    def _is_public(self, scope: Scope) -> bool:
        return scope["type"] == "http" and (scope["path"] in self._public or scope["path"].startswith("/page/"))

    def _public_wait(self) -> float:
        now = time.monotonic()
        self._public_free_at = min(max(now, self._public_free_at) + 1 / PUBLIC_PER_SECOND, now + LONGEST_PUBLIC_WAIT)
        return max(0.0, self._public_free_at - now - 0.5)

    def _check_front(self, scope: Scope) -> None:
        """A replica listens on its node's address, which may be less private than the front's."""
        key = self._config.front_key
        if key and not hmac.compare_digest(Headers(scope=scope).get(FRONT_HEADER, "").encode(), key.encode()):
            raise Unauthorised("this is a replica: call the server's own port")

    def _check_key(self, connection: HTTPConnection) -> None:
        key, given = self._config.api_key, _keys(connection)[:MOST_KEYS]
        if key and any(hmac.compare_digest(each.encode(errors="replace"), key.encode()) for each in given):
            return
        for each in given:
            if (session := session_of(self._config.signing_key, each)) is not None:
                if connection.scope["path"] not in self._for_secrets or "call_id" in connection.query_params:
                    raise Unauthorised("a client secret only opens Realtime calls: this needs the API key")
                connection.scope["secret"] = session
                return
        if key:
            raise Unauthorised("the API key is missing or wrong")

    def _check_origin(self, connection: HTTPConnection) -> None:
        """Refuses pages of other sites. Matching Host is not enough on loopback, which any name can resolve to."""
        origin, config = connection.headers.get("origin"), self._config
        if origin is None or origin in config.origins or "*" in config.origins:
            return
        with suppress(ValueError):
            page = urlsplit(origin)
            rebound = is_loopback(config.host) and not config.api_key and not is_loopback(page.hostname or "")
            if page.netloc.lower() == connection.headers.get("host", "?").lower() and not rebound:
                return
        raise Forbidden(f"pages of {origin!r} may not call this server: see --allow-origin")


def _keys(connection: HTTPConnection) -> list[str]:
    scheme, _, value = connection.headers.get("authorization", "").partition(" ")
    keys = [value.strip()] if scheme.lower() == "bearer" else []
    if scheme.lower() == "basic":  # ws://any:KEY@host, for clients that take nothing but a URL
        with suppress(ValueError):
            keys.append(base64.b64decode(value).decode().partition(":")[2])
    keys += [
        p.removeprefix(KEY_PROTOCOL) for p in connection.scope.get("subprotocols", ()) if p.startswith(KEY_PROTOCOL)
    ]
    return keys + connection.query_params.getlist("api_key") + connection.query_params.getlist("worker_auth_id")
