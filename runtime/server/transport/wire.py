"""A two-way stream of whole messages, which a WebSocket or a WebRTC data channel carries."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from copy import copy

from antiphon.server.tasks import Signal


class Gone(Exception):
    """The client has left."""


class Wire(ABC):
    """Holds the messages that have arrived, and the reason why no more will."""

    def __init__(self) -> None:
        self.writable = asyncio.Event()  # also once it has gone
        self.writable.set()
        self.gone = False
        # Is offered each text that arrives while `receive` is waiting, and says whether it has dealt with it.
        self.shortcut: Callable[[bytes], bool] | None = None
        self._inbox: deque[str | bytes] = deque()
        self._unread_bytes = 0
        self._arrived = Signal()
        self._failure: Exception | None = None

    @property
    def has_backlog(self) -> bool:
        return bool(self._inbox)

    @property
    def has_failed(self) -> bool:
        """Whether `fail` was called: the error that `receive` raises then ends the call."""
        return self._failure is not None and not isinstance(self._failure, Gone)

    @abstractmethod
    def write(self, data: bytes, binary: bool = False) -> None:
        """Sends a message, which is UTF-8 unless `binary`. It never waits, and does nothing if the client has gone."""

    @abstractmethod
    def close(self, code: int) -> None:
        """Ends the stream after what has been written."""

    async def receive(self) -> str | bytes:
        """The next message. Raises Gone, or what `fail` was given."""
        while not self._inbox:
            if self._failure:
                raise copy(self._failure)  # the original would tie this frame to its own traceback
            self._want_more()
            await self._arrived.next()
        self._unread_bytes -= len(message := self._inbox.popleft())
        return message

    def put(self, message: str | bytes) -> None:
        if not self._failure:
            self._inbox.append(message)
            self._unread_bytes += len(message)
            self._arrived.send()

    def fail(self, error: Exception) -> None:
        """Drops what has arrived, and has `receive` raise this error. The client can still be told."""
        self._inbox.clear()
        self._unread_bytes, self._failure = 0, self._failure or error
        self._arrived.send()

    def lose(self) -> None:
        """Notes that the client has gone. What it sent before can still be read."""
        self.gone, self._failure = True, self._failure or Gone()
        self.writable.set()
        self._arrived.send()

    def _want_more(self) -> None:  # noqa: B027
        """Called when every message has been read."""
