"""An HTTP response that a session produces while the client waits."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from antiphon.scheduler.errors import AntiphonError
from antiphon.server.context import Worker
from antiphon.server.errors import forget_frames, openai_error
from antiphon.server.tasks import until_first
from antiphon.server.transport.json_fields import as_json

CHUNK_BYTES = 2**16


class Streamed(Response, ABC):
    """Its status waits for its first bytes, so that an earlier failure is still an HTTP error.

    With no `media_type` it is a stream of server-sent events, in which a later failure is the `error_event`.
    """

    def __init__(self, worker: Worker, media_type: str | None, error_event: str) -> None:
        self.worker, self.account = worker, worker.ledger.account(self._give_way)
        self.as_events, self._media_type = media_type is None, media_type or "text/event-stream"
        self._error_event = error_event
        self._started = False
        self._refusals: asyncio.Queue[AntiphonError] = asyncio.Queue()

    @abstractmethod
    async def produce(self) -> None:
        """Writes the body. It is cancelled if the client leaves."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def whole_body() -> None:
            await self.produce()
            await self.write(b"", more=False)

        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def refused() -> None:
            raise await self._refusals.get()

        self._send = send
        try:
            await until_first(whole_body(), client_leaves(), refused())
        except AntiphonError as error:
            if not self._started:
                raise
            # The body is left without its last chunk. That is all that a reader of bytes can be told, and LiveKit
            # skips the event.
            details = openai_error(forget_frames(error))
            if self.as_events:
                await self.event(self._error_event, error=details)
        finally:
            self.account.set(0)

    async def event(self, kind: str, **fields: Any) -> None:
        await self.write(b"data: %b\n\n" % as_json({"type": kind, **fields}))

    async def write_whole(self, body: bytes) -> None:
        """Writes all of the body, with its length."""
        await self._start([(b"content-length", b"%d" % len(body))])
        for start in range(0, len(body), CHUNK_BYTES):
            await self.write(body[start : start + CHUNK_BYTES])

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        headers.append((b"content-type", self._media_type.encode()))
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, data: bytes, more: bool = True) -> None:
        if not self._started:
            await self._start([(b"x-accel-buffering", b"no")])  # or nginx holds it back
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    def _give_way(self, error: AntiphonError) -> None:
        self._refusals.put_nowait(error)
