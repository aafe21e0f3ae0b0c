"""A matrix product by a fixed weight, in the weight's dtype, in int8 or in fp8. Each row is rounded by itself."""

import math
import warnings
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.fp8 import Fp8Rows, Operand, fp8_product, to_fp8, to_fp8_reference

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
        if int8:
            turn = _hadamard(math.gcd(weight.shape[1], _SPREAD))
            self._turn = turn.numpy()
            self._packed = _pack((weight.reshape(-1, len(turn)) @ turn).view(weight.shape))
            # `.op` leaves out a Python wrapper that searches the arguments on every call.
            self._product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default.op

    def __call__(self, x: Operand) -> Tensor:
        if isinstance(self._weight, Fp8Rows):
            return fp8_product(x if isinstance(x, Fp8Rows) else to_fp8(x), self._weight, self._bias)
        assert isinstance(x, Tensor)
        if self._weight is not None:
            return F.linear(x, self._weight, self._bias)
        # fbgemm takes one scale for the whole batch, so each row is brought to that scale first. That is done in
        # numpy, whose calls cost a fraction of torch's once the weights have been through the processor's caches.
        rows = x.numpy()
        blocks = rows.reshape(*rows.shape[:-1], -1, len(self._turn))
        rows = (blocks @ self._turn).reshape(rows.shape)  # a product per row, so its rounding is its own
        peaks = np.maximum.reduce(np.abs(rows), -1, keepdims=True, initial=1e-20)
        rows /= peaks
        y: Tensor = self._product(torch.from_numpy(rows), 1 / 127, _ZERO, self._packed)
        rows = y.numpy()
        rows *= peaks
        if self._bias is not None:
            rows += self._bias.numpy()
        return y


@cache
def int8_available() -> bool:
    """Whether this build of torch has fbgemm, which is for x86 alone."""
    try:
        Linear(torch.ones(8, 8), int8=True)(torch.ones(1, 8))
    except (AttributeError, RuntimeError):
        return False
    return True


@cache
def _hadamard(size: int) -> Tensor:
    """An orthonormal Hadamard matrix. `size` is a power of two."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1, 1], [1, -1]]) * 0.5**0.5, _hadamard(size // 2))


def _pack(weight: Tensor) -> object:
    scales = torch.maximum(weight.amax(1), -weight.amin(1)).clamp_min(1e-12) / _WEIGHT_STEPS
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # quantized tensors are deprecated, and still the only way to reach fbgemm
        zeros = torch.zeros(len(weight), dtype=torch.int64)
        steps = weight.div_(scales[:, None]).round_().to(torch.int8)
        quantized = torch._make_per_channel_quantized_tensor(steps, scales.double(), zeros, 0)
        return torch.ops.quantized.linear_prepack(quantized, None)
