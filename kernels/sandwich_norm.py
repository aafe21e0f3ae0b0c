"""Gemma's two RMSNorms between one branch and the next, with the residual sum that lies between them."""

from typing import overload

import torch
from torch import Tensor

from antiphon.kernels.fp8 import Operand, new_operand, store_row
from antiphon.kernels.norm import normalise, normalised, rms_norm, rms_norm_reference
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.triton_api import jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import row_warps, tuned

Branch = tuple[Tensor, Tensor]  # an output [N, D], and the gain of the norm that follows it


@overload
def sandwich_norm(stream: Tensor, weight: Tensor, eps: float, branch: Branch | None) -> tuple[Tensor, Tensor]: ...
@overload
def sandwich_norm(
    stream: Tensor, weight: Tensor, eps: float, branch: Branch | None, fp8: bool
) -> tuple[Operand, Tensor]: ...
@checked()
def sandwich_norm(
    stream: Tensor, weight: Tensor, eps: float, branch: Branch | None, fp8: bool = False
) -> tuple[Operand, Tensor]:
    """Returns (the norm of s, s), where s = stream + the norm of the `branch`. It rounds as `rms_norm` does."""
    if branch is None:
        return rms_norm(stream, weight, eps, None, fp8)
    if not use_triton(stream):
        return sandwich_norm_reference(stream, weight, eps, branch, fp8)
    stream, (rows, dim) = stream.contiguous(), stream.shape
    (normed, *targets), summed, block = new_operand(stream, dim, fp8), torch.empty_like(stream), next_power_of_2(dim)
    _sandwich_norm[(rows,)](stream, weight, branch[0].contiguous(), branch[1], *targets, summed, float(eps), dim, block)
    return normed, summed


def sandwich_norm_reference(
    stream: Tensor, weight: Tensor, eps: float, branch: Branch | None, fp8: bool = False
) -> tuple[Operand, Tensor]:
    return rms_norm_reference(stream, weight, eps, branch and normalised(*branch, eps), fp8)


@tuned(num_warps=row_warps("BLOCK", 16, 32, 8))
@jit()
def _sandwich_norm(
    stream_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    branch_weight_ptr: tl.tensor,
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
    x = normalise(tl.load(branch_ptr + at, inside, 0.0), tl.load(branch_weight_ptr + column, inside, 0.0), eps, DIM)
    x = (x.to(tl.float32) + tl.load(stream_ptr + at, inside, 0.0).to(tl.float32)).to(x.dtype)
    tl.store(summed_ptr + at, x, inside)
    store_row(normed_ptr, scales_ptr, normalise(x, tl.load(weight_ptr + column, inside, 0.0), eps, DIM), DIM)
