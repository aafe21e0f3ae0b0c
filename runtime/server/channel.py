"""The byte stream that carries typed messages between two of the server's processes.

The sender calls a method on a `stub`, and the receiver implements the same interface, so mypy checks both ends.
"""

import asyncio
import logging
import pickle
import time
from collections.abc import Callable
from itertools import count
from typing import Any, cast

from antiphon.scheduler.errors import AntiphonError, ModelError

Message = tuple[str, tuple[Any, ...]]  # a method's name, and its arguments

_HEADER = 8
_REQUEST, _ANSWER = "?", "!"

log = logging.getLogger("antiphon")


class Channel(asyncio.Protocol):
    """One end of the stream. The messages of one turn of the event loop travel as one pickle.

    Waking a process costs more than a frame does. So while messages come faster than `beat_seconds`, the whole loop
    sleeps for the rest of each beat, and then takes all that has arrived on any socket together.

    Pickle is safe here: the other end is our own process, on a socket that no other user can reach.
    """

    def __init__(self, peer: str, beat_seconds: float = 0.0) -> None:
        self.receiver: object = None  # its methods take the other end's messages and requests
        self.lost = asyncio.Event()
        self.writable = asyncio.Event()
        self.writable.set()
        self._peer, self._beat_seconds = peer, beat_seconds
        self._inbox = bytearray()
        self._outbox: list[Message] = []
        self._flushed_at = self._rested_at = 0.0
        self._mean_gap = 4 * beat_seconds  # between flushes, of late
        self._numbers = count()
        self._answers: dict[int, asyncio.Future[tuple[Any, AntiphonError | None]]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()

    def send(self, message: Message) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush_and_rest)
        self._outbox.append(message)

    async def request(self, message: Message) -> Any:
        """Has the other end await a method, and returns its result or raises its error."""
        if self.lost.is_set():
            raise self.stopped()
        self._answers[number := next(self._numbers)] = asyncio.Future()
        self.send((_REQUEST, (number, message)))
        try:
            result, error = await self._answers[number]
        finally:
            del self._answers[number]
        if error:
            raise type(error)(*error.args)  # a copy, as this frame would tie the original to its own traceback
        return result

    def stopped(self) -> ModelError:
        return ModelError(f"{self._peer} has stopped")

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush_and_rest(self) -> None:
        self._flush()
        if self._beat_seconds:
            now = time.monotonic()
            self._mean_gap += (min(now - self._flushed_at, 4 * self._beat_seconds) - self._mean_gap) / 8
            if self._mean_gap < 1.5 * self._beat_seconds and (rest := self._rested_at + self._beat_seconds - now) > 0:
                time.sleep(rest)
            self._flushed_at, self._rested_at = now, time.monotonic()

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and not self._transport.is_closing():
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._transport.writelines((len(data).to_bytes(_HEADER), data))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        inbox = self._inbox
        inbox += data
        while len(inbox) >= (end := _HEADER + int.from_bytes(inbox[:_HEADER])):
            messages = pickle.loads(memoryview(inbox)[_HEADER:end])
            del inbox[:end]
            for name, arguments in messages:
                if name == _REQUEST:
                    self._answering.add(task := asyncio.create_task(self._answer(*arguments)))
                    task.add_done_callback(self._answering.discard)
                elif name == _ANSWER:
                    self._settle(*arguments)
                else:
                    try:
                        getattr(self.receiver, name)(*arguments)
                    except Exception:  # or the channel would close, with every call on it
                        log.exception("a message between the server's processes failed")

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.writable.set()
        self.lost.set()
        for number in self._answers:
            self._settle(number, None, self.stopped())

    async def _answer(self, number: int, request: Message) -> None:
        try:
            self.send((_ANSWER, (number, await dispatch(self.receiver, request), None)))
        except AntiphonError as error:
            self.send((_ANSWER, (number, None, error)))
        except Exception as error:
            log.exception("a request between the server's processes failed")
            self.send((_ANSWER, (number, None, ModelError(f"{type(error).__name__}: {error}"))))

    def _settle(self, number: int, result: object, error: AntiphonError | None) -> None:
        if (answer := self._answers.get(number)) and not answer.done():
            answer.set_result((result, error))


class _Stub:
    def __init__(self, send: Callable[[Message], object]) -> None:
        self._send = send

    def __getattr__(self, name: str) -> Callable[..., object]:
        send = self._send
        method = vars(self)[name] = lambda *arguments: send((name, arguments))
        return method


def stub(send: Callable[[Message], object]) -> Any:
    """An object whose every method call becomes a message for `send`. Annotate it with its interface."""
    return _Stub(send)


def dispatch(receiver: object, message: Message) -> Any:
    """Calls the method that a stub's message stands for."""
    name, arguments = message
    return getattr(receiver, name)(*arguments)
