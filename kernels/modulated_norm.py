"""LayerNorm with a gain and a shift, fused with the gated residual sum before it. The sums are float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.layer_norm import layer_normed
from antiphon.kernels.support.triton_api import jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import row_warps, tuned

Affine = tuple[Tensor, Tensor]  # a norm's gain and shift


@checked()
def modulated_norm(
    x: Tensor, affine: Affine, eps: float, gated: tuple[Tensor, Tensor] | None = None, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Returns (LayerNorm(s) * gain + shift in `dtype`, s), where s = x + gate * branch if `gated` has those."""
    if not use_triton(x):
        return modulated_norm_reference(x, affine, eps, gated, dtype)
    x = x.contiguous()
    dim = x.shape[-1]
    normed = torch.empty_like(x, dtype=dtype)
    summed = x if gated is None else torch.empty_like(x)
    gate, branch = (None, None) if gated is None else (gated[0], gated[1].contiguous())
    _modulated_norm[(x.numel() // dim,)](
        x, gate, branch, *affine, normed, summed, float(eps), dim, next_power_of_2(dim)
    )
    return normed, summed


def modulated_norm_reference(
    x: Tensor, affine: Affine, eps: float, gated: tuple[Tensor, Tensor] | None = None, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    summed = x if gated is None else torch.addcmul(x, *gated)
    return F.layer_norm(summed, summed.shape[-1:], *affine, eps).to(dtype or x.dtype), summed


@tuned(num_warps=row_warps("BLOCK", 8, 16, 4))
@jit()
def _modulated_norm(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor | None,
    branch_ptr: tl.tensor | None,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    summed_ptr: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < DIM
    at = tl.program_id(0).to(tl.int64) * DIM + column
    x = tl.load(x_ptr + at, inside, 0.0)
    if gate_ptr is not None:
        x += tl.load(gate_ptr + column, inside, 0.0) * tl.load(branch_ptr + at, inside, 0.0)
        tl.store(summed_ptr + at, x, inside)
    tl.store(normed_ptr + at, layer_normed(x, gain_ptr, shift_ptr, column, eps, DIM), inside)
