"""A client's stream of messages within the limits on size, rate, work and idleness, and how a protocol runs on one."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from time import monotonic
from typing import Annotated, Any

import msgspec
from starlette.websockets import WebSocket

from antiphon.scheduler.errors import AntiphonError
from antiphon.server.config import BURST_SECONDS
from antiphon.server.context import Worker
from antiphon.server.errors import Idle, TooFast, code_of, forget_frames, shape_of
from antiphon.server.tasks import within
from antiphon.server.transport.json_fields import (
    NAME_CHARACTERS,
    QUICK_BYTES,
    JsonFields,
    as_json,
    check_size,
    parse,
    parse_large,
)
from antiphon.server.transport.websocket import WebSocketWire
from antiphon.server.transport.wire import Gone, Wire

Message = dict[str, Any] | bytes

TURN_MESSAGES = 8  # a socket with a backlog lets the others go first after this many
FREE_WORK_SECONDS = 0.25  # that a socket's messages may take at a stretch, beyond `busy_share`
LONGEST_REST_SECONDS = 5.0
EXCUSE_SECONDS = 20.0  # between slow messages that are not counted: one may clone a voice, or wait behind others
SHORTCUT_BYTES = 2**15


class Append(msgspec.Struct, forbid_unknown_fields=True):
    """An event that holds only audio, as nearly all do."""

    type: str
    audio: bytes
    event_id: Annotated[str, msgspec.Meta(max_length=NAME_CHARACTERS)] | None = None
    format: str | None = None
    sample_rate_hz: int | None = None


_read_append = msgspec.json.Decoder(Append).decode


class Socket:
    """A wire within the server's limits. `shape` makes the protocol's own message of an error.

    The time from `receive` to the next is the work that the message caused, in whichever thread or process. A socket
    that has caused more than its share is not read until it has made that up.
    """

    def __init__(self, wire: Wire, worker: Worker, shape: Callable[[AntiphonError], Message]) -> None:
        self.wire, self.worker, self.shape = wire, worker, shape
        self.sent_at = self._received_at = monotonic()
        self.sending_is_activity = True  # or else only the client's messages keep it from being idle
        self._limits = worker.config.limits
        self._allowance = float(BURST_SECONDS * self._limits.messages_per_second)
        self._messages = 0
        self._working_since: float | None = None
        self._work_seconds, self._excused_at = 0.0, -EXCUSE_SECONDS
        self._idle_timer: asyncio.TimerHandle | None = None
        self._limit = ""  # that the timer watches

    async def receive_raw(self, opening: bool = False) -> str | bytes:
        """The next message. Raises Idle and TooFast, which should end the session, and TooLarge, which need not."""
        if self._working_since and (rest := self._charge(monotonic() - self._working_since)):
            await asyncio.sleep(rest)
        if self._limit != (limit := "opening_seconds" if opening else "idle_seconds"):
            self._limit = limit
            self._watch()
        self._messages += 1
        if not self._messages % TURN_MESSAGES and self.wire.has_backlog:
            await asyncio.sleep(0)
        data = await self.wire.receive()
        self._count()
        if len(data) > self._limits.message_bytes // 4:
            check_size(len(data if isinstance(data, bytes) or data.isascii() else data.encode()), self._limits)
        return data

    async def receive(self, opening: bool = False) -> JsonFields:
        """The next message, as JSON. Raises InvalidInput for one that is not an object."""
        data = await self.receive_raw(opening)
        return parse(data, self._limits) if len(data) < QUICK_BYTES else await parse_large(data, self._limits)

    @contextmanager
    def taking_audio(self, kind: str, hear: Callable[[Append], bool]) -> Iterator[None]:
        """Gives small events of this kind straight to `hear`, which costs half as much as waking the task that reads.

        Any event that `hear` declines or refuses comes through `receive` as usual, and in order.
        """
        most = min(SHORTCUT_BYTES, self._limits.message_bytes)

        def shortcut(data: bytes) -> bool:
            try:
                if (
                    len(data) > most
                    or self._allowance < 1
                    or (event := _read_append(data)).type != kind
                    or not hear(event)
                ):
                    return False
            except (msgspec.DecodeError, ValueError, AntiphonError):
                return False
            self._count()
            self._working_since = None
            return True

        self.wire.shortcut = shortcut
        try:
            yield
        finally:
            self.wire.shortcut = None

    def write(self, data: bytes, binary: bool = False) -> None:
        """Sends a message without waiting. Follow a burst of them with `drain`."""
        self.wire.write(data, binary)
        self.sent_at = monotonic()

    async def drain(self) -> None:
        """Waits until the client has read enough. Raises Gone."""
        if not self.wire.writable.is_set():
            try:
                await within(self._limits.idle_seconds, self.wire.writable.wait())
            except TimeoutError:
                raise Gone from None
            self._working_since = None  # a slow reader costs no work
        if self.wire.gone:
            raise Gone

    async def send(self, message: Message) -> None:
        self.write(*((message, True) if isinstance(message, bytes) else (as_json(message), False)))
        await self.drain()

    async def refuse(self, error: AntiphonError) -> None:
        """Sends the client an error, and leaves the socket open."""
        self.worker.metrics.refusals.labels(code_of(error)).inc()
        await self.send(self.shape(forget_frames(error)))

    def close(self, code: int = 1000) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = None
        self.wire.close(code)

    @asynccontextmanager
    async def closing(self) -> AsyncIterator[None]:
        """Closes the socket at the end of the block. An error that leaves the block is first sent to the client."""
        code = 1011
        try:
            with suppress(Gone):
                try:
                    yield
                    code = 1000
                except AntiphonError as error:
                    code = shape_of(error).close
                    await self.refuse(error)
        finally:
            self.close(code)

    def _count(self) -> None:
        now, rate = monotonic(), self._limits.messages_per_second
        passed = now - self._received_at
        self._allowance = min(self._allowance + passed * rate, BURST_SECONDS * rate) - 1
        self._work_seconds = max(0.0, self._work_seconds - passed * self._limits.busy_share)
        self._working_since = self._received_at = now
        if self._allowance < 0:
            raise TooFast(f"the socket sent more than {rate} messages a second (limit: messages_per_second)")

    def _charge(self, seconds: float) -> float:
        """Counts a message's work, and returns how long to rest. Now and then, a slow one is excused."""
        self._working_since, share = None, self._limits.busy_share
        if seconds > FREE_WORK_SECONDS and self._received_at > self._excused_at + EXCUSE_SECONDS:
            self._excused_at, seconds = (
                self._received_at,
                FREE_WORK_SECONDS - min(self._work_seconds, FREE_WORK_SECONDS),
            )
        self._work_seconds = min(
            self._work_seconds + seconds, FREE_WORK_SECONDS + share * (LONGEST_REST_SECONDS + seconds)
        )
        return max(0.0, (self._work_seconds - FREE_WORK_SECONDS) / share - seconds)

    def _watch(self) -> None:
        """Fails the wire if it has been idle for too long, or else looks again when it would have been."""
        if self._idle_timer:
            self._idle_timer.cancel()
        patience = getattr(self._limits, self._limit)
        left = max(self._received_at, self.sent_at * self.sending_is_activity) + patience - monotonic()
        if left > 0 or self._working_since:
            self._idle_timer = asyncio.get_running_loop().call_later(left if left > 0 else patience, self._watch)
        else:
            ways = "either way" if self.sending_is_activity else "by the client"
            self.wire.fail(Idle(f"nothing was sent {ways} for {patience:g} s (limit: {self._limit})"))


@asynccontextmanager
async def accepted(websocket: WebSocket, shape: Callable[[AntiphonError], Message]) -> AsyncIterator[Socket]:
    """Accepts a WebSocket, and holds it for the block, as `Socket.closing` does."""
    wire: WebSocketWire = websocket.scope["wire"]
    worker = websocket.app.state.worker
    wire.accept(worker, "realtime" if "realtime" in websocket.scope["subprotocols"] else None)
    async with (socket := Socket(wire, worker, shape)).closing():
        yield socket
