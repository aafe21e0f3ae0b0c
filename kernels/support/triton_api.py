"""Triton where it is installed, and enough of a placeholder to import the kernels where it is not."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from antiphon.kernels.support.overrides import recorder, references_only

__all__ = ["INSTALLED", "INTERPRETED", "MISSING", "cdiv", "constant", "jit", "next_power_of_2", "tl", "use_triton"]

INSTALLED = importlib.util.find_spec("triton") is not None
INTERPRETED = INSTALLED and os.environ.get("TRITON_INTERPRET") == "1"
MISSING = "Triton is not installed: pip install 'antiphon[cuda]'"


class _Absent:
    """Answers the `tl.tensor` and `tl.constexpr` of annotations, which is all that runs at import."""

    def __getattr__(self, name: str) -> type:
        return object


if INSTALLED:
    import triton
    import triton.language as tl
else:
    tl = _Absent()


def jit(varying: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`. Neither the value nor the alignment of an argument named in `varying` causes a new compilation."""

    def decorate(function: Callable[..., Any]) -> Any:
        if not INSTALLED:
            return function
        return triton.jit(function, do_not_specialize=varying, do_not_specialize_on_alignment=varying)

    return decorate


def constant(value: float) -> Any:
    """Wraps a module's number as a `tl.constexpr`, the only form in which a kernel can read it."""
    return tl.constexpr(int(value) if isinstance(value, int) else value) if INSTALLED else value


def use_triton(tensor: Tensor) -> bool:
    """Whether a kernel takes its Triton path: on CUDA, on the CPU under Triton's interpreter, and for a recorder."""
    if tensor.is_cuda and not references_only.get():
        if not INSTALLED:
            raise ImportError(MISSING)
        return True
    return recorder.get() is not None or (INTERPRETED and tensor.is_cpu and not references_only.get())


def cdiv(n: int, block: int) -> int:
    return -(-n // block)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
