"""The byte stream that carries messages between the server's process and the worker."""

import asyncio
import pickle
from collections.abc import Callable
from typing import cast

from antiphon.server.worker.interface import FromWorker, Message, ToWorker, dispatch

_HEADER = 8


class Channel(asyncio.Protocol):
    """One end of the stream. The messages of one turn of the event loop travel as one pickle.

    Pickle is safe here: the other end is our own child or parent, on a socket pair that has no address.
    """

    def __init__(self, receiver: ToWorker | FromWorker, lost: Callable[[], None]) -> None:
        self.writable = asyncio.Event()
        self.writable.set()
        self._receiver, self._lost = receiver, lost
        self._inbox = bytearray()
        self._outbox: list[Message] = []
        self._loop = asyncio.get_running_loop()

    def send(self, message: Message) -> None:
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
            for message in messages:
                dispatch(self._receiver, message)

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.writable.set()
        self._lost()
