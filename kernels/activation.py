"""The gated activation of a Llama feed-forward block."""

import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.support import cpu_ops
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.triton_api import cdiv, jit, tl, use_triton
from antiphon.kernels.support.tuning import tuned


@checked()
def swiglu(gate_up: Tensor) -> Tensor:
    """Computes silu(gate) * up, [N, F], from `gate_up` [N, 2F], which has the gate first."""
    if not use_triton(gate_up):
        return cpu_ops.swiglu(gate_up) if gate_up.dim() == 2 and cpu_ops.serves(gate_up) else swiglu_reference(gate_up)
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty((rows, width))
    _swiglu[lambda s: (rows, cdiv(width, s["BLOCK"]))](gate_up.contiguous(), out, width)
    return out


def swiglu_reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


@tuned(sm_100=1, BLOCK=(1024, 2048, 2048), num_warps=(4, 4, 8))
@jit()
def _swiglu(gate_up_ptr: tl.tensor, out_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(gate_up_ptr + row * 2 * WIDTH + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + (row * 2 + 1) * WIDTH + column, inside, 0.0)
    silu = (gate * tl.sigmoid(gate)).to(up.dtype)
    tl.store(out_ptr + row * WIDTH + column, silu.to(tl.float32) * up.to(tl.float32), inside)
