"""Calls functions on an event loop from other threads, waking the loop once for many of them."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

_of_loop: WeakValueDictionary[asyncio.AbstractEventLoop, "Doorbell"] = WeakValueDictionary()


class Doorbell:
    """A wave has an event for each of hundreds of readers, and `call_soon_threadsafe` makes a system call each time."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._waiting: deque[Callable[[], object]] = deque()
        self._rung = False

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "Doorbell":
        """The loop's own, for as long as anyone holds it."""
        return _of_loop.setdefault(loop, Doorbell(loop))

    def ring(self, callback: Callable[[], object]) -> None:
        self._waiting.append(callback)
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._rung = False
        while self._waiting:
            self._waiting.popleft()()
