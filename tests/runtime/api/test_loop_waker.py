import asyncio
import gc
import weakref
from functools import partial
from unittest import mock

from antiphon.api.loop_waker import LoopWaker


def test_a_burst_wakes_the_loop_once_and_keeps_its_order():
    async def burst():
        loop, called = asyncio.get_running_loop(), []
        waker = LoopWaker.of(loop)
        with mock.patch.object(loop, "call_soon_threadsafe", wraps=loop.call_soon_threadsafe) as wakes:
            for _ in range(2):
                for number in range(3):
                    LoopWaker.of(loop).call_soon(partial(called.append, number))
                await asyncio.sleep(0)
        return called, wakes.call_count, waker

    called, wakes, waker = asyncio.run(burst())
    assert (called, wakes) == ([0, 1, 2] * 2, 2)
    waker.call_soon(called.clear)  # its loop has closed
    loop, waker = weakref.ref(waker.loop), None
    gc.collect()
    assert (loop(), len(called)) == (None, 6)
