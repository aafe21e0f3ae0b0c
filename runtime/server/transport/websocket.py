"""The WebSocket protocol class that uvicorn hands each upgrade to. The websockets library parses the frames.

Only the handshake goes through ASGI, for routing and the guards. Messages skip it, as it would double a frame's cost,
and as it hides the bytes of a message that is still arriving.
"""

import asyncio
import logging
from http import HTTPStatus
from typing import Any, cast
from urllib.parse import unquote

import uvicorn
from starlette.types import Message
from uvicorn.server import ServerState
from websockets import CloseCode, Frame, Headers, Opcode, Request, Response, ServerProtocol, State
from websockets.frames import apply_mask  # type: ignore[attr-defined]

from antiphon.server.context import Worker
from antiphon.server.transport.wire import Wire

SLACK_BYTES = 2**20  # a message this far past the limit still gets the protocol's error, and not just a close
SLICE_BYTES = 2**13  # given to the parser at a time
FRAMES_PER_MESSAGE = 5  # frames of any kind are read no faster than this many times `messages_per_second`
AHEAD_SECONDS = 0.1  # of that rate
UNREAD_BYTES, UNREAD_MESSAGES = 2**16, 64  # at which reading stops. Fewer bytes are not worth accounting for
PING_SECONDS = 20
CLOSE_SECONDS = 10

_MASKED_TEXT = b"\x81\xfe"

log = logging.getLogger("antiphon")
_quiet = logging.getLogger("antiphon.websockets")  # the library logs every handshake
_quiet.setLevel(logging.CRITICAL)


class WebSocketWire(Wire, asyncio.Protocol):
    """One WebSocket. The app finds it as `scope["wire"]`, and calls `accept`."""

    def __init__(self, config: uvicorn.Config, server_state: ServerState, app_state: dict[str, Any]) -> None:
        super().__init__()
        self._app, self._server, self._state = config.loaded_app, server_state, app_state
        self._parser = ServerProtocol(logger=_quiet)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._fragments = bytearray()
        self._binary = self._fragmented = self._paused = self._resting = self._accepted = self._deaf = False
        self._heard = True  # since the last ping
        self._unparsed_bytes = 0  # of the next frame
        self._frames_paid_at = 0.0
        self._own_bytes = 0  # of pongs and pings, written while the client was not reading

    def accept(self, worker: Worker, subprotocol: str | None) -> None:
        self._ledger, self._account, self._accepted = worker.ledger, worker.ledger.account(self._overflow), True
        self._frames_per_second = FRAMES_PER_MESSAGE * worker.config.limits.messages_per_second
        if subprotocol:
            self._response.headers["Sec-WebSocket-Protocol"] = subprotocol
        self._respond(self._response)
        most = worker.config.limits.message_bytes + SLACK_BYTES
        self._replace_parser(most)
        self._timer = self._loop.call_later(PING_SECONDS, self._ping)
        self._want_more()

    def write(self, data: bytes, binary: bool = False) -> None:
        if not (self.gone or self._transport.is_closing()):
            self._transport.write(_header(len(data), binary) + data)
            if not self.writable.is_set():
                self._count_memory()

    def close(self, code: int) -> None:
        if self._parser.state is State.OPEN and not self.gone:
            self._parser.send_close(code)
            self._flush()
            self._set_timer(CLOSE_SECONDS, self._transport.abort)
        self.lose()
        self._inbox.clear()
        self._unread_bytes = 0
        self._want_more()  # for the client's own close

    def shutdown(self) -> None:
        """Called by uvicorn as the process stops."""
        self.close(CloseCode.SERVICE_RESTART)
        self._transport.close()

    def retire(self, within: float) -> None:
        """Called by uvicorn for a feature that the server does not use."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)  # type: ignore[arg-type]

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._set_timer(0, None)
        self._drop_what_is_arriving()
        self.lose()

    def pause_writing(self) -> None:
        if not self.gone:
            self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()
        self._count_memory()

    def data_received(self, data: bytes) -> None:
        if not self._accepted:
            return None if self._paused else self._shake_hands(data)  # a client must wait for the answer
        parser, self._heard = self._parser, True
        if self._takes_shortcut(data):
            return None
        wait, unparsed = 0.0, b""
        for start in range(0, len(data), SLICE_BYTES):
            if (wait := self._frames_paid_at - self._loop.time()) > AHEAD_SECONDS:  # a flood of tiny frames
                unparsed = data[start:]
                break
            if self._deaf:
                break
            parser.receive_data(piece := data[start : start + SLICE_BYTES])
            self._unparsed_bytes += len(piece)
            for frame in (frames := parser.events_received()):
                self._take(cast(Frame, frame))
            self._frames_paid_at = max(self._frames_paid_at, self._loop.time()) + len(frames) / self._frames_per_second
        self._flush()
        if parser.state is not State.OPEN:
            self.lose()
        self._count_memory()
        if self._unread_bytes > UNREAD_BYTES or len(self._inbox) > UNREAD_MESSAGES:
            self._pause()
        if unparsed:
            self._rest(wait, unparsed)
        elif data and (wait := self._ledger.bulk_wait(len(data), self._unparsed_bytes + len(self._fragments))):
            self._rest(wait, b"")
        return None

    def _takes_shortcut(self, data: bytes) -> bool:
        """Offers the shortcut what is nearly every read: one whole text frame, with a length of 16 bits."""
        return (
            data.startswith(_MASKED_TEXT)
            and len(data) == 8 + int.from_bytes(data[2:4])
            and not (self._unparsed_bytes or self._fragmented or self._deaf)
            and self._arrived.awaited
            and self.shortcut is not None
            and self.shortcut(apply_mask(data[8:], data[4:8]))
        )

    def _take(self, frame: Frame) -> None:
        opcode, data, frame.data = frame.opcode, frame.data, b""  # the parser keeps its last frame
        self._unparsed_bytes -= len(data) + (6 if len(data) < 126 else 8 if len(data) < 2**16 else 14)
        if opcode is Opcode.TEXT or opcode is Opcode.BINARY:
            self._binary = opcode is Opcode.BINARY
        elif opcode is not Opcode.CONT:  # the parser has answered it
            return
        if self._fragmented or not frame.fin:
            self._fragments += data
            self._fragmented = not frame.fin
            if self._fragmented:
                return
            data, self._fragments = self._fragments, bytearray()
        if self.shortcut and not self._binary and self._arrived.awaited and self.shortcut(cast(bytes, data)):
            return
        try:
            self.put(bytes(data) if self._binary else str(data, "utf-8"))
        except UnicodeDecodeError:
            self._parser.fail(CloseCode.INVALID_DATA)

    def _flush(self) -> None:
        """Writes the parser's own frames. Pongs for a client that does not read would pile up, so they end it."""
        transport = self._transport
        for data in self._parser.data_to_send():
            if not data:
                transport.close()
                self._set_timer(CLOSE_SECONDS, transport.abort)
                self.lose()
            elif not transport.is_closing():
                transport.write(data)
                self._own_bytes = 0 if self.writable.is_set() else self._own_bytes + len(data)
        if self._own_bytes > UNREAD_BYTES:
            transport.abort()

    def _pause(self) -> None:
        if not self._paused and not self._transport.is_closing():
            self._paused = True
            self._transport.pause_reading()

    def _rest(self, seconds: float, unparsed: bytes) -> None:
        self._resting = True
        self._pause()
        self._loop.call_later(seconds, self._go_on, unparsed)

    def _go_on(self, data: bytes) -> None:
        self._resting = False
        if not self._transport.is_closing():
            self.data_received(data)
            if not self._inbox:
                self._want_more()

    def _want_more(self) -> None:
        if self._paused and not self._resting and not self._transport.is_closing():
            self._paused = False
            self._transport.resume_reading()
            self._count_memory()

    def _count_memory(self) -> None:
        held = (
            self._unparsed_bytes + len(self._fragments) + self._unread_bytes + self._transport.get_write_buffer_size()
        )
        self._account.set(held if held > UNREAD_BYTES else 0)

    def _overflow(self, error: Exception) -> None:
        if self._transport.get_write_buffer_size():
            self._transport.abort()
        self._drop_what_is_arriving()
        self._replace_parser(0)  # to tell the client, and to close
        self.fail(error)

    def _replace_parser(self, most_bytes: int) -> None:
        self._parser.parser.close()
        self._parser = ServerProtocol(state=State.OPEN, max_size=most_bytes, logger=_quiet)

    def _drop_what_is_arriving(self) -> None:
        """Stops parsing. The parser's generator refers back to it, and would keep its buffer until a collection."""
        self._parser.parser.close()
        self._parser.reader.discard()
        self._deaf, self._fragments, self._unparsed_bytes = True, bytearray(), 0

    def _ping(self) -> None:
        if not (self._heard or self._paused):
            return self._transport.abort()
        if self._parser.state is State.OPEN:
            self._heard = False
            self._parser.send_ping(b"")
            self._flush()
        return self._set_timer(PING_SECONDS, self._ping)

    def _set_timer(self, seconds: float, callback: Any) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = callback and self._loop.call_later(seconds, callback)

    def _shake_hands(self, data: bytes) -> None:
        """Takes the request, which uvicorn has read whole, and starts the app."""
        self._pause()
        self._parser.receive_data(data)
        request = next(iter(self._parser.events_received()), None)
        if not isinstance(request, Request):
            self._transport.close()
            return
        self._response = self._parser.accept(request)
        if self._response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
            self._respond(self._response)
            return
        path, _, query = request.path.partition("?")
        offered = ",".join(request.headers.get_all("Sec-WebSocket-Protocol")).split(",")
        headers = [(name.lower(), value) for name, value in request.headers.raw_items()]
        scope = {
            "type": "websocket",
            "path": unquote(path),
            "query_string": query.encode(errors="replace"),
            "headers": [(name.encode(), value.encode("latin-1", "replace")) for name, value in headers],
            "subprotocols": [name.strip() for name in offered],
            "extensions": {"websocket.http.response": {}},
            "state": self._state,
            "wire": self,
        }
        self._server.tasks.add(task := asyncio.create_task(self._run(scope)))
        task.add_done_callback(self._server.tasks.discard)

    async def _run(self, scope: dict[str, Any]) -> None:
        refusal: Message = {"status": HTTPStatus.NOT_FOUND, "headers": []}

        async def send(message: Message) -> None:
            refusal.update(message)

        try:
            await self._app(scope, None, send)
        except Exception:
            log.exception("a WebSocket's handler failed")
            refusal["status"] = HTTPStatus.INTERNAL_SERVER_ERROR
        finally:
            scope.clear()  # Starlette's objects in it refer back to it
        if self._accepted:
            self.close(CloseCode.INTERNAL_ERROR)  # unless the handler has closed it
        else:
            status, body = HTTPStatus(refusal["status"]), refusal.get("body", b"")
            headers = {name.decode(): value.decode() for name, value in refusal["headers"]}
            headers |= {"content-length": str(len(body)), "connection": "close"}
            self._respond(Response(status, status.phrase, Headers(headers), body))

    def _respond(self, response: Response) -> None:
        if not self._transport.is_closing():
            self._parser.send_response(response)
            self._flush()


def _header(size: int, binary: bool) -> bytes:
    """The header of a server's frame that holds a whole message. The library's own would copy the message twice."""
    first = 0x82 if binary else 0x81
    if size < 126:
        return bytes((first, size))
    return bytes((first, 126)) + size.to_bytes(2) if size < 2**16 else bytes((first, 127)) + size.to_bytes(8)
