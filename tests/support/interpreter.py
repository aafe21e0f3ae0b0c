"""Brings Triton's interpreter closer to a card.

numpy has neither bfloat16 nor fp8, so the interpreter holds their bits as whole numbers, does arithmetic on those, and
truncates where a card rounds. It also runs programs in one order, which hides a kernel that depends on it.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_HELD_AS = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


def _decoded(value):
    if not isinstance(value, TensorHandle) or value.dtype.scalar not in _HELD_AS:
        return value
    real, bits = _HELD_AS[value.dtype.scalar]
    return TensorHandle(torch.tensor(value.data).to(bits).view(real).float().numpy(), tl.float32)


def _encoded(value, dtype):
    real, bits = _HELD_AS[dtype]
    return TensorHandle(torch.tensor(value.data.astype(np.float32)).to(real).view(bits).numpy(), dtype)


def compute_narrow_floats_properly():
    """Each operation on them is done in float32, and its result is rounded to the nearest."""
    plain_cast, plain_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def cast(self, value, dtype, rounding=None):
        value = _decoded(value)
        return _encoded(value, dtype.scalar) if dtype.scalar in _HELD_AS else plain_cast(self, value, dtype)

    def in_float32(operation):
        def mended(self, first, *rest):
            if first.dtype.scalar not in _HELD_AS:
                return operation(self, first, *rest)
            result = operation(self, *map(_decoded, (first, *rest)))
            return result if result.data.dtype == bool else _encoded(result, first.dtype.scalar)

        return mended

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
    InterpreterBuilder.create_dot = lambda self, *given: plain_dot(self, *map(_decoded, given))
    InterpreterBuilder.unary_op = in_float32(InterpreterBuilder.unary_op)
    InterpreterBuilder.binary_op = in_float32(InterpreterBuilder.binary_op)
    InterpreterBuilder.get_bf16 = lambda self, number: cast(self, self.get_fp32(number), tl.bfloat16)


def run_programs_backwards(monkeypatch):
    def mirrored(self, *place):
        self.grid_idx = tuple(size - 1 - index for size, index in zip(self.grid_dim, place, strict=True))

    monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", mirrored)
