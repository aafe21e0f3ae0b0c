"""A WebSocket within the limits on size, rate and idleness, and how a protocol runs on one."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from antiphon.scheduler.errors import AntiphonError
from antiphon.server.config import BURST_SECONDS
from antiphon.server.errors import Idle, TooFast, code_of, shape_of
from antiphon.server.transport.json_fields import JsonFields, check_size, parse
from antiphon.server.worker.client import WorkerClient

Message = dict[str, Any] | str | bytes

TURN_MESSAGES = 8  # a socket with a backlog lets the others go first after this many

as_json = json.JSONEncoder(separators=(",", ":")).encode


class Gone(Exception):
    """The client has left."""


class Socket:
    """A WebSocket within the server's limits. `shape` makes the protocol's own message of an error."""

    def __init__(self, websocket: WebSocket, shape: Callable[[AntiphonError], Message]) -> None:
        self.worker: WorkerClient = websocket.app.state.worker
        self.query, self.headers = websocket.query_params, websocket.headers
        self.shape = shape
        self._websocket = websocket
        self._limits = self.worker.config.limits
        self._active = self._received = time.monotonic()
        self._allowance = float(BURST_SECONDS * self._limits.messages_per_second)
        self._messages = 0

    async def receive_raw(self, opening: bool = False) -> str | bytes:
        """The next message. Raises Idle and TooFast, which should end the session, and TooLarge, which need not."""
        limit = "opening_seconds" if opening else "idle_seconds"
        patience = getattr(self._limits, limit)
        self._messages += 1
        if not self._messages % TURN_MESSAGES:
            await asyncio.sleep(0)
        while True:
            try:
                async with asyncio.timeout(self._active + patience - time.monotonic()):
                    message = await self._websocket.receive()
                break
            except TimeoutError:
                if time.monotonic() >= self._active + patience:
                    raise Idle(f"nothing was sent either way for {patience:g} s (limit: {limit})") from None
            except RuntimeError:  # Starlette's, once the socket has closed
                raise Gone from None
        if message["type"] != "websocket.receive":
            raise Gone
        self._count()
        data: str | bytes = message["bytes"] if message.get("text") is None else message["text"]
        check_size(len(data if isinstance(data, bytes) or data.isascii() else data.encode()), self._limits)
        return data

    async def receive(self, opening: bool = False) -> JsonFields:
        """The next message, as JSON. Raises InvalidInput for one that is not an object."""
        return parse(await self.receive_raw(opening), self._limits)

    async def send(self, message: Message) -> None:
        try:
            if isinstance(message, bytes):
                await self._websocket.send_bytes(message)
            else:
                await self._websocket.send_text(message if isinstance(message, str) else as_json(message))
        except (WebSocketDisconnect, OSError, RuntimeError):
            raise Gone from None
        self._active = time.monotonic()

    async def refuse(self, error: AntiphonError) -> None:
        """Sends the client an error, and leaves the socket open."""
        self.worker.metrics.refusals.labels(code_of(error)).inc()
        await self.send(self.shape(error))

    async def close(self, code: int = 1000) -> None:
        with suppress(WebSocketDisconnect, OSError, RuntimeError):
            await self._websocket.close(code)

    def _count(self) -> None:
        now, rate = time.monotonic(), self._limits.messages_per_second
        self._allowance = min(self._allowance + (now - self._received) * rate, BURST_SECONDS * rate) - 1
        self._active = self._received = now
        if self._allowance < 0:
            raise TooFast(f"the socket sent more than {rate} messages a second (limit: messages_per_second)")


@asynccontextmanager
async def accepted(websocket: WebSocket, shape: Callable[[AntiphonError], Message]) -> AsyncIterator[Socket]:
    """Accepts a WebSocket, and closes it at the end. An error that leaves the block is first sent to the client."""
    socket, code = Socket(websocket, shape), 1000
    await websocket.accept("realtime" if "realtime" in websocket.scope.get("subprotocols", ()) else None)
    with suppress(Gone):
        try:
            yield socket
        except AntiphonError as error:
            code = shape_of(error).close
            await socket.refuse(error)
    await socket.close(code)
