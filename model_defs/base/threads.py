"""Calls into the C runtime that govern threads and memory. They do nothing except on Linux."""

import ctypes
import mmap
import sys

_OMP_PAUSE_SOFT = 1
_MADV_DONTNEED, _MADV_NOHUGEPAGE = 4, 15


def stop_openmp_threads() -> None:
    """Ends the calling thread's OpenMP threads; they return if it needs them.

    While there are more of them than cores, GNU OpenMP puts the engine's to sleep after every operation.
    """
    call_c("omp_pause_resource_all", _OMP_PAUSE_SOFT)


def discard_memory(address: int, size: int) -> None:
    """Frees the whole pages of memory in this range, which stays mapped."""
    _advise(address, size, _MADV_DONTNEED)


def keep_pages_small(address: int, size: int) -> None:
    """Has memory in this range become resident 4 KiB at a time. numpy asks for huge pages, of 2 MiB."""
    _advise(address, size, _MADV_NOHUGEPAGE)


def _advise(address: int, size: int, advice: int) -> None:
    start, end = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:
        call_c("madvise", ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


def call_c(name: str, *arguments: object) -> None:
    """Calls a function of the C runtime or of OpenMP, if this process has it."""
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
