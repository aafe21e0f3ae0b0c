"""Two settings of the C runtime that matter when stages run on the CPU. Elsewhere than Linux they do nothing."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_OMP_PAUSE_SOFT = 1
_MIB = 2**20


def keep_freed_memory() -> None:
    """By default glibc hands each large temporary back to the kernel, and the next step faults its pages in again."""
    _call("malloc_trim", 0)  # what loading left behind
    _call("mallopt", _M_MMAP_THRESHOLD, 32 * _MIB)
    _call("mallopt", _M_TRIM_THRESHOLD, 128 * _MIB)
    _call("mallopt", _M_TOP_PAD, 64 * _MIB)


def dismiss_workers() -> None:
    """Ends the calling thread's OpenMP workers; they return if it needs them.

    While there are more workers than cores, GNU OpenMP puts the engine's to sleep after every operation.
    """
    _call("omp_pause_resource_all", _OMP_PAUSE_SOFT)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
