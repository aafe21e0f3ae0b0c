"""The stream between the sockets' process and the engine's, and what both need to know of its messages."""

import asyncio
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from antiphon.scheduler.errors import AntiphonError
from antiphon.scheduler.events import Event
from antiphon.scheduler.inputs import Note
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.session import Kind

WINDOW = 16  # a session's events on their way to its socket. The rest wait in its output buffer, which then pauses it

_HEADER = 8


def fastest_loop() -> Callable[[], asyncio.AbstractEventLoop] | None:
    try:
        import uvloop
    except ImportError:  # Windows has none
        return None
    return uvloop.new_event_loop


@dataclass(frozen=True)
class ModelInfo:
    """Of the model that is loaded."""

    name: str
    kind: Kind
    input_rate: int
    output_rate: int
    settings: frozenset[str]
    notes: frozenset[type[Note]]
    clones: bool
    revises: bool
    voices: tuple[str, ...]
    generated: bool  # its weights are noise
    limits: Limits


@dataclass(slots=True)
class Asked(Event):
    """The next response is the one that `ask` was given this tag for."""

    tag: object


@dataclass(slots=True)
class Refused(Event):
    """A piece of input was not taken, and the session goes on."""

    error: AntiphonError
    tag: object = None  # if it was an `ask`


class Channel(asyncio.Protocol):
    """A message is a method's name and its arguments. Those of one turn of the loop travel as one pickle.

    Samples travel as bytes: pickling an array takes ten times as long.

    Both ends are ours: the other is a child or the parent, on a socket pair that has no address.
    """

    def __init__(self, receiver: object, lost: Callable[[], None]) -> None:
        self.writable = asyncio.Event()
        self.writable.set()
        self._receiver, self._lost = receiver, lost
        self._inbox = bytearray()
        self._outbox: list[tuple[Any, ...]] = []
        self._loop = asyncio.get_running_loop()

    def send(self, *message: Any) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and not self._transport.is_closing():
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._transport.write(len(data).to_bytes(_HEADER) + data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        inbox = self._inbox
        inbox += data
        while len(inbox) >= (end := _HEADER + int.from_bytes(inbox[:_HEADER])):
            messages = pickle.loads(inbox[_HEADER:end])
            del inbox[:end]
            for name, *arguments in messages:
                getattr(self._receiver, f"on_{name}")(*arguments)

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.writable.set()
        self._lost()
