"""Named ranges for Nsight Systems, or for torch's profiler in its place."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

STEP = "step"  # one turn of the engine's loop, around the other ranges
WAIT = "wait"  # for the device

_Annotate = Callable[[str, int | None], AbstractContextManager[object]]

_stand_ins: list[_Annotate] = []


def nvtx_range(name: str, rows: int | None = None) -> AbstractContextManager[object]:
    """A named range in a profile. `rows` is the size of a stage's batch, and becomes the range's payload."""
    return (_stand_ins[-1] if _stand_ins else _annotator())(name, rows)


@contextmanager
def ranges_to(annotate: _Annotate) -> Iterator[None]:
    _stand_ins.append(annotate)
    try:
        yield
    finally:
        _stand_ins.pop()


@cache
def _annotator() -> _Annotate:
    try:
        import nvtx
    except ImportError:  # torch has NVTX only in its CUDA builds, and no payloads
        cuda = torch.cuda.is_available()
        return lambda name, rows: torch.cuda.nvtx.range(name) if cuda else nullcontext()
    return cache(lambda name, rows: nvtx.annotate(name, payload=rows))
