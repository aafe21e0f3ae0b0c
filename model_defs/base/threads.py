"""Calls into the C runtime that govern threads and memory. They do nothing except on Linux."""

import ctypes
import sys

_OMP_PAUSE_SOFT = 1


def stop_openmp_threads() -> None:
    """Ends the calling thread's OpenMP threads; they return if it needs them.

    While there are more of them than cores, GNU OpenMP puts the engine's to sleep after every operation.
    """
    call_c("omp_pause_resource_all", _OMP_PAUSE_SOFT)


def call_c(name: str, *arguments: int) -> None:
    """Calls a function of the C runtime or of OpenMP, if this process has it."""
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
