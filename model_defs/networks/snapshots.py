"""Shared prompts for a model with recurrent state: the pages, and a copy of the state at their end."""

from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from torch import Tensor

from antiphon.model_defs.base.stage import Stage
from antiphon.scheduler.pages import PagePool
from antiphon.scheduler.session import SessionCore

SNAPSHOTS = 4  # each is as large as a session's state


class Snapshots(Stage):
    """Copies of recurrent state after a prompt, in rows past the last slot. As a stage, it copies a row."""

    max_batch = 1  # the copy goes through a temporary as large as its rows
    urgent = True

    def __init__(self, name: str, pool: PagePool, states: list[Tensor]) -> None:
        self.name = name
        self._pool, self._states = pool, states
        last = len(states[0])
        self._keys: dict[int, Hashable] = dict.fromkeys(range(last - SNAPSHOTS, last))  # least recently used first
        self._busy: Counter[int] = Counter()  # copies that are waiting to run

    def examples(self) -> list[tuple[Any, ...]]:
        return [(0, 0)]

    def forward(self, slots: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        for state in self._states:
            state[targets] = state[sources]
        return slots

    async def begin(self, s: SessionCore, key: Hashable, tokens: int, read: Callable[[], Awaitable[None]]) -> None:
        """Starts the session's sequence afresh from a prompt of `tokens`. Unless it is at hand, `read` computes it."""
        s.pages[self._pool].trim(0)
        await s.locked((self, key), lambda: self._restore_or_read(s, key, tokens, read))

    async def _restore_or_read(
        self, s: SessionCore, key: Hashable, tokens: int, read: Callable[[], Awaitable[None]]
    ) -> None:
        pages, row = s.pages[self._pool], self._row_of(key)
        if row and pages.adopt(key):
            await self._copy(s, row, key, row, s.slot)
            return
        await read()
        pages.share(key, tokens)
        if not self._row_of(key) and (row := next((row for row in self._keys if not self._busy[row]), None)):
            self._keys[row] = None  # until the copy is known to have run
            await self._copy(s, row, key, s.slot, row)

    def _row_of(self, key: Hashable) -> int | None:
        return next((row for row, held in self._keys.items() if held == key), None)

    async def _copy(self, s: SessionCore, row: int, key: Hashable, source: int, target: int) -> None:
        self._busy[row] += 1
        try:
            await s.call(self, source, target)
        finally:
            self._busy[row] -= 1
        del self._keys[row]
        self._keys[row] = key
