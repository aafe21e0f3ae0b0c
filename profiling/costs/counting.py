"""Counts what a piece of work asks of the device: operators, and results that the host has to wait for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from antiphon.kernels.support.triton_api import INSTALLED

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__"}
_SHAPED_BY_DATA = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}


class Counts(NamedTuple):
    operators: int  # torch's, without views, and Triton launches
    syncs: int  # reads of a tensor's values. A CPU waits for nothing, but a GPU would wait at each


def count(work: Callable[[], object]) -> Counts:
    totals = [0, 0]

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = func.overloadpacket.__name__
            masked = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
            totals[0] += not func.is_view
            totals[1] += masked or name in _SHAPED_BY_DATA
            return func(*args, **(kwargs or {}))

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            totals[1] += getattr(func, "__name__", "") in READS and isinstance(args[0], Tensor)
            return func(*args, **(kwargs or {}))

    def launched(_: object) -> None:
        totals[0] += 1

    hooks = None
    if INSTALLED:
        import triton

        hooks = triton.knobs.runtime.launch_enter_hook
        hooks.add(launched)
    try:
        with Reads(), Operators():  # type: ignore[no-untyped-call]
            work()
    finally:
        if hooks is not None:
            hooks.remove(launched)
    return Counts(*totals)
