"""Calls functions on an event loop from other threads, waking the loop once for many of them."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

_of_loop: WeakValueDictionary[asyncio.AbstractEventLoop, "LoopWaker"] = WeakValueDictionary()


class LoopWaker:
    """Runs callbacks on a loop with one wake-up. `call_soon_threadsafe` would make a system call for each."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._waiting: deque[Callable[[], object]] = deque()
        self._woken = False

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "LoopWaker":
        """The loop's one waker, which lasts for as long as anyone holds it."""
        return _of_loop.setdefault(loop, LoopWaker(loop))

    def call_soon(self, callback: Callable[[], object]) -> None:
        self._waiting.append(callback)
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._run_waiting)

    def _run_waiting(self) -> None:
        self._woken = False
        while self._waiting:
            self._waiting.popleft()()
