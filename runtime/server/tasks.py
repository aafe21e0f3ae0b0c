"""Helpers for asyncio."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

from antiphon.scheduler.errors import AntiphonError
from antiphon.server.errors import forget_frames

Result = TypeVar("Result")

# For large messages, so that they never take the threads on which calls encode their audio and decode their pictures.
BULK_THREADS = ThreadPoolExecutor(2, "antiphon-bulk")


async def until_first(*works: Awaitable[object]) -> None:
    """Runs the awaitables side by side until one returns or raises, and cancels the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    try:
        for task in tasks:
            if task in done:
                task.result()
    finally:  # an error's traceback holds this frame, which must not hold the error
        tasks.clear()
        done.clear()
        del task, works


async def within(seconds: float | None, work: Awaitable[Result]) -> Result:
    """Raises TimeoutError if `work` takes longer. Unlike Python 3.11's `asyncio.wait_for`, it never loses a cancel."""
    async with asyncio.timeout(seconds):
        return await work


async def in_thread(threads: Executor | None, work: Callable[..., Result], *arguments: Any) -> Result:
    """Runs `work` on a thread. Unlike `asyncio.to_thread`, an error leaves no cycle that holds the arguments."""

    def attempt() -> list[Any]:
        try:
            return [work(*arguments), None]
        except AntiphonError as error:
            return [None, forget_frames(error)]

    outcome = await asyncio.get_running_loop().run_in_executor(threads, attempt)
    if outcome[1]:
        raise outcome.pop()
    result: Result = outcome[0]
    return result


class Signal:
    """Wakes the one task that is waiting, if any. It costs less than an `asyncio.Event`."""

    def __init__(self) -> None:
        self._waiter: asyncio.Future[None] | None = None
        self._new_future = asyncio.get_running_loop().create_future

    @property
    def awaited(self) -> bool:
        return self._waiter is not None and not self._waiter.done()

    def next(self) -> asyncio.Future[None]:
        self._waiter = self._new_future()
        return self._waiter

    def send(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def fastest_loop() -> Callable[[], asyncio.AbstractEventLoop] | None:
    """uvloop's event loop where it exists, as a `loop_factory`."""
    try:
        import uvloop
    except ImportError:  # Windows has none
        return None
    return uvloop.new_event_loop
