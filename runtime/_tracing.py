"""Named ranges for Nsight Systems."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch


def nvtx_range(name: str) -> AbstractContextManager[object]:
    return _annotator()(name)


@cache
def _annotator() -> Callable[[str], AbstractContextManager[object]]:
    try:
        import nvtx
    except ImportError:  # torch has NVTX only in its CUDA builds
        return torch.cuda.nvtx.range if torch.cuda.is_available() else nullcontext
    return cache(nvtx.annotate)
