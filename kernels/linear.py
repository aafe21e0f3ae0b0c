"""A matrix product by a fixed weight, in the weight's dtype or in int8. A row never depends on its neighbours."""

import warnings
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_ZERO = 128  # activations are unsigned bytes around this
_WEIGHT_STEPS = 63  # x86 without VNNI adds two byte products in 16 bits, and 2 * 255 * 64 is the most that fits


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, int8: bool = False) -> None:
        self._bias = bias
        self._weight = None if int8 else weight
        self._packed = _pack(weight) if int8 else None

    def __call__(self, x: Tensor) -> Tensor:
        if self._weight is not None:
            return F.linear(x, self._weight, self._bias)
        # fbgemm takes one scale for the whole batch, so each row is brought to that scale first.
        peaks = x.abs().amax(-1, keepdim=True).clamp_min_(1e-20)
        y: Tensor = _product()(x / peaks, 1 / 127, _ZERO, self._packed)
        return y.mul_(peaks) if self._bias is None else torch.addcmul(self._bias, y, peaks)


@cache
def int8_available() -> bool:
    """Whether this build of torch has fbgemm, which is for x86 alone."""
    try:
        Linear(torch.ones(8, 8), int8=True)(torch.ones(1, 8))
    except (AttributeError, RuntimeError):
        return False
    return True


@cache
def _product() -> torch._ops.OpOverload:
    product: torch._ops.OpOverload = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
    return product


def _pack(weight: Tensor) -> object:
    scales = torch.maximum(weight.amax(1), -weight.amin(1)).clamp_min(1e-12) / _WEIGHT_STEPS
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # quantized tensors are deprecated, and still the only way to reach fbgemm
        zeros = torch.zeros(len(weight), dtype=torch.int64)
        quantized = torch.quantize_per_channel(weight, scales.double(), zeros, 0, torch.qint8)
        return torch.ops.quantized.linear_prepack(quantized, None)
