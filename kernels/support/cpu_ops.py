"""A decoder's small operations, for float32 on a CPU: each is one compiled loop.

Between two matrix products the processor's caches are cold, and a call of torch's or numpy's costs more than its work.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MOST_SCORES = 16_000  # of one row's attention. Past this, torch's matrix products and its threads are faster
_NO_ROTATION = np.empty((0, 0), np.float32)


@cache
def loops() -> Any:
    """`cpu_loops`, which is slow to import. None without Numba, as in a bare copy of the tree on a GPU machine."""
    return find_spec("numba") and import_module("antiphon.kernels.support.cpu_loops")


def serves(*tensors: Tensor) -> bool:
    for each in tensors:
        if not (each.is_cpu and each.dtype == torch.float32 and each.is_contiguous()) or each.requires_grad:
            return False
    return bool(loops())


def array(x: Tensor) -> NDArray[Any]:
    """A tensor's memory as an array. The tensor keeps it, as `Tensor.numpy` takes four trips through the dispatcher."""
    if (kept := x.__dict__.get("array")) is None:
        kept = x.__dict__["array"] = x.numpy()
    return kept


def tensor(x: NDArray[Any]) -> Tensor:
    (made := torch.from_numpy(x)).__dict__["array"] = x
    return made


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    added = None if residual is None else array(residual)
    normed, total = loops().rms_norm(array(x), added, array(weight), eps)
    return tensor(normed), x if residual is None else tensor(total)


def swiglu(gate_up: Tensor) -> Tensor:
    return tensor(loops().swiglu(array(gate_up)))


def rope_write(qkv: Tensor, cells: Tensor, keys: Tensor, values: Tensor, rotation: tuple[Tensor, ...] | None) -> Tensor:
    cos, sin = (array(part).reshape(len(qkv), -1) for part in rotation) if rotation else (_NO_ROTATION, _NO_ROTATION)
    places = np.ascontiguousarray(array(cells), np.int64)
    return tensor(loops().rope_write(array(qkv), places, array(keys), array(values), cos, sin))
