"""A matrix product by a fixed weight, in the weight's dtype, in int8 or in fp8. Each row is rounded by itself."""

import math
import warnings
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.fp8 import Fp8Rows, Operand, fp8_product, to_fp8, to_fp8_reference
from antiphon.kernels.support import cpu_ops

_ZERO = 128  # activations are unsigned bytes around this
_WEIGHT_STEPS = 63  # x86 without VNNI adds two byte products in 16 bits, and 2 * 255 * 64 is the most that fits
_SPREAD = 64  # channels


class Linear:
    """A linear layer. In int8, both operands are rotated by the same Hadamard matrix before they are rounded.

    That leaves their product as it is, and spreads the few huge channels that would otherwise set the step for all.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, int8: bool = False, fp8: bool = False) -> None:
        self.fp8 = fp8  # so the kernel before it should round its rows, which saves a launch
        self._bias = bias
        self._weight = None if int8 else to_fp8_reference(weight) if fp8 else weight
        if weight.is_cpu:
            cpu_ops.loops()  # now, and not in a session's first step
        if int8:
            size = math.gcd(weight.shape[1], _SPREAD)
            self._stages = size.bit_length() - 1
            rows, peaks = cpu_ops.loops().spread(weight.contiguous().numpy(), self._stages)
            self._packed = _pack(torch.from_numpy(rows), torch.from_numpy(peaks) / size)
            self._added = np.zeros(len(weight), np.float32) if bias is None else bias.contiguous().numpy()
            # `.op` leaves out a Python wrapper that searches the arguments on every call.
            self._product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default.op

    def __call__(self, x: Operand) -> Tensor:
        if isinstance(self._weight, Fp8Rows):
            return fp8_product(x if isinstance(x, Fp8Rows) else to_fp8(x), self._weight, self._bias)
        assert isinstance(x, Tensor)
        if self._weight is not None:
            return F.linear(x, self._weight, self._bias)
        # fbgemm takes one scale for the whole batch, so each row is brought to that scale first.
        loops, given = cpu_ops.loops(), np.ascontiguousarray(cpu_ops.array(x))
        rows, peaks = loops.spread(given.reshape(-1, given.shape[-1]), self._stages)
        y: Tensor = self._product(torch.from_numpy(rows.reshape(given.shape)), 1 / 127, _ZERO, self._packed)
        loops.rescale(cpu_ops.array(y).reshape(len(rows), -1), peaks, self._added)
        return y


@cache
def int8_available() -> bool:
    """Whether this build of torch has fbgemm, which is for x86 alone."""
    try:
        Linear(torch.ones(8, 8), int8=True)(torch.ones(1, 8))
    except (AttributeError, RuntimeError):
        return False
    return True


def _pack(weight: Tensor, peaks: Tensor) -> object:
    """Packs rows whose peaks are 1, and that stand for `peaks` times as much."""
    scales = peaks.clamp_min(1e-12) / _WEIGHT_STEPS
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # quantized tensors are deprecated, and still the only way to reach fbgemm
        zeros = torch.zeros(len(weight), dtype=torch.int64)
        steps = weight.mul_(_WEIGHT_STEPS).round_().to(torch.int8)
        quantized = torch._make_per_channel_quantized_tensor(steps, scales.double(), zeros, 0)
        return torch.ops.quantized.linear_prepack(quantized, None)
