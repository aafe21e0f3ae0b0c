"""LayerNorm, for the Triton kernels that fuse one."""

from antiphon.kernels.support.triton_api import jit, tl


@jit()
def layer_normed(
    x: tl.tensor, gain_ptr: tl.tensor, shift_ptr: tl.tensor, column: tl.tensor, eps: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """LayerNorm along the last axis, which is zero past DIM, and stays so."""
    inside = column < DIM
    centred = tl.where(inside, x - tl.sum(x, -1, keep_dims=True) / DIM, 0.0)
    unit = centred * tl.rsqrt(tl.sum(centred * centred, -1, keep_dims=True) / DIM + eps)
    return unit * tl.load(gain_ptr + column, inside, 0.0) + tl.load(shift_ptr + column, inside, 0.0)
