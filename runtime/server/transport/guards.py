"""Who may call: the API key, the origin of a page, and the number of connections."""

import asyncio
import base64
import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from antiphon.scheduler.errors import AntiphonError, AtCapacity
from antiphon.server.errors import Forbidden, Unauthorised, code_of, openai_error, shape_of
from antiphon.server.worker.client import WorkerClient

KEY_PROTOCOL = "openai-insecure-api-key."  # a browser cannot set a WebSocket's headers


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


def error_response(worker: WorkerClient, error: AntiphonError) -> JSONResponse:
    worker.metrics.refusals.labels(code_of(error)).inc()
    status = shape_of(error).status
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return JSONResponse({"error": openai_error(error)}, status, headers)


class Guards:
    """Middleware that admits callers. Every route needs the key unless `public` lists it, so new ones are covered."""

    def __init__(self, app: ASGIApp, worker: WorkerClient, public: tuple[str, ...]) -> None:
        self._app, self._worker, self._public = app, worker, public
        self._config = worker.config
        self._connections = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        async def send_in_time(message: Message) -> None:
            try:
                async with asyncio.timeout(self._config.limits.idle_seconds):
                    await send(message)
            except TimeoutError:
                raise ConnectionResetError("the client has stopped reading") from None

        try:
            self._check(HTTPConnection(scope))
        except AntiphonError as error:
            return await error_response(self._worker, error)(scope, receive, send)
        self._connections += 1
        try:
            with suppress(ConnectionResetError):
                await self._app(scope, receive, send_in_time)
        finally:
            self._connections -= 1

    def _check(self, connection: HTTPConnection) -> None:
        path = connection.scope["path"].removeprefix(connection.scope.get("root_path", ""))
        if connection.scope["type"] == "http" and (path in self._public or path.startswith("/page/")):
            return
        self._check_origin(connection)
        if (key := self._config.api_key) and not any(
            hmac.compare_digest(given.encode(errors="replace"), key.encode()) for given in _keys(connection)
        ):
            raise Unauthorised("the API key is missing or wrong")
        if self._connections >= (most := self._config.limits.connections):
            raise AtCapacity(f"all {most} connections are in use (limit: connections)")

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
