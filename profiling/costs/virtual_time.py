"""An asyncio event loop whose clock jumps to the next timer, so that callers paced in real time never sleep."""

import asyncio
import selectors
from typing import Any


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop with timers and no I/O, on a virtual clock."""

    def __init__(self) -> None:
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now

    def run_until(self, at: float) -> None:
        """Runs all that is due up to that time, unless `stop` is called sooner."""
        alarm = self.call_at(at, self.stop)
        self.run_forever()
        alarm.cancel()


class _Clock(selectors.SelectSelector):
    """The loop asks its selector to wait for the next timer. This one moves the clock there instead."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        assert timeout is not None
        self.now += timeout
        return []
