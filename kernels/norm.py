"""RMSNorm, fused with the residual sum before it."""

from typing import overload

import torch
from torch import Tensor

from antiphon.kernels.fp8 import Operand, new_operand, store_row, to_fp8_reference
from antiphon.kernels.support import cpu_ops
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.triton_api import jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import row_warps, tuned


@overload
def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> tuple[Tensor, Tensor]: ...
@overload
def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, fp8: bool) -> tuple[Operand, Tensor]: ...
@checked()
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, fp8: bool = False
) -> tuple[Operand, Tensor]:
    """Returns (the norm of x + residual, x + residual), each [N, D]."""
    if not use_triton(x):
        if not fp8 and x.dim() == 2 and cpu_ops.serves(x, weight, x if residual is None else residual):
            return cpu_ops.rms_norm(x, weight, eps, residual)
        return rms_norm_reference(x, weight, eps, residual, fp8)
    x = x.contiguous()
    rows, dim = x.shape
    normed, *targets = new_operand(x, dim, fp8)
    summed = x if residual is None else torch.empty_like(x)
    residual = None if residual is None else residual.contiguous()
    _rms_norm[(rows,)](x, residual, weight, *targets, summed, float(eps), dim, next_power_of_2(dim))
    return normed, summed


def rms_norm_reference(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, fp8: bool = False
) -> tuple[Operand, Tensor]:
    summed = x if residual is None else x + residual
    normed = normalised(summed, weight, eps)
    return to_fp8_reference(normed) if fp8 else normed, summed


def normalised(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # Llama rounds to x's dtype before it applies the weight, so the weight stays out of this call.
    return torch.rms_norm(x, x.shape[-1:], None, eps).mul_(weight)


@jit()
def normalise(x: tl.tensor, weight: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """RMSNorm along the last axis, which is zero past DIM. It rounds where the reference does."""
    wide = x.to(tl.float32)
    unit = (wide * tl.rsqrt(tl.sum(wide * wide, -1, keep_dims=True) / DIM + eps)).to(x.dtype)
    return (unit.to(tl.float32) * weight.to(tl.float32)).to(x.dtype)


@tuned(num_warps=row_warps("BLOCK", 16, 32, 8))
@jit()
def _rms_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor | None,
    weight_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    scales_ptr: tl.tensor | None,
    summed_ptr: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < DIM
    at = tl.program_id(0).to(tl.int64) * DIM + column
    x = tl.load(x_ptr + at, inside, 0.0)
    if residual_ptr is not None:
        x = (x.to(tl.float32) + tl.load(residual_ptr + at, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(summed_ptr + at, x, inside)
    store_row(normed_ptr, scales_ptr, normalise(x, tl.load(weight_ptr + column, inside, 0.0), eps, DIM), DIM)
