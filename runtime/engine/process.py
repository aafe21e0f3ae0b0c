"""Settings of the whole process that the engine's speed depends on. Those of the C runtime are for Linux alone."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from antiphon.model_defs.base.threads import call_c

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
_MIB = 2**20
_YOUNG_OBJECTS = 20_000

_counting = threading.Lock()
_thresholds: list[tuple[int, int, int]] = []  # a stack, so the last engine to stop restores the first


@contextmanager
def short_collections(young_objects: int = _YOUNG_OBJECTS) -> Iterator[None]:
    """Spares the engine Python's cycle collector.

    A full collection that walks all of torch's objects stops every session for longer than a tick, and young ones
    every 700 objects add half again to the host's time with a thousand sessions.
    """
    with _counting:
        if not _thresholds:  # a second freeze would take in the first engine's sessions, and keep dropped ones open
            gc.freeze()
        _thresholds.append(gc.get_threshold())
        gc.set_threshold(young_objects)
    try:
        yield
    finally:
        with _counting:
            gc.set_threshold(*_thresholds.pop())
            if not _thresholds:
                gc.unfreeze()


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory.

    By default it returns each large temporary, which the next step faults in again.
    """
    call_c("malloc_trim", 0)  # what loading left behind
    call_c("mallopt", _M_MMAP_THRESHOLD, 32 * _MIB)
    call_c("mallopt", _M_TRIM_THRESHOLD, 128 * _MIB)
    call_c("mallopt", _M_TOP_PAD, 64 * _MIB)


def share_one_heap() -> None:
    """Makes glibc give new threads the main heap. `malloc_trim` cannot return the free end of any other."""
    call_c("mallopt", _M_ARENA_MAX, 1)


def return_large_blocks() -> None:
    """Makes glibc return each large block as it is freed. By default, one large message raises that threshold."""
    call_c("mallopt", _M_MMAP_THRESHOLD, _MIB // 2)
