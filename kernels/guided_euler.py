"""One Euler step of a flow-matching solver, with classifier-free guidance."""

import torch
from torch import Tensor

from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.triton_api import cdiv, jit, tl, use_triton
from antiphon.kernels.support.tuning import tuned


@checked()
def guided_euler(x: Tensor, velocities: Tensor, guidance: float, dt: float) -> Tensor:
    """Steps from x [B, ...]. `velocities` is [2B, ...]: each row's conditional one, then its unconditional one."""
    if not use_triton(x):
        return guided_euler_reference(x, velocities, guidance, dt)
    x = x.contiguous()
    moved, size = torch.empty_like(x), x[0].numel()
    _guided_euler[lambda s: (len(x), cdiv(size, s["BLOCK"]))](
        x, velocities.contiguous(), moved, float(guidance), float(dt), size
    )
    return moved


def guided_euler_reference(x: Tensor, velocities: Tensor, guidance: float, dt: float) -> Tensor:
    velocities = velocities.float()
    return x.add(velocities[1::2].lerp(velocities[::2], 1 + guidance), alpha=dt)


@tuned(BLOCK=(1024, 512), num_warps=(4, 4))
@jit(varying=["size"])
def _guided_euler(
    x_ptr: tl.tensor,
    velocities_ptr: tl.tensor,
    moved_ptr: tl.tensor,
    guidance: tl.tensor,
    dt: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * size
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    conditional = tl.load(velocities_ptr + 2 * start + index, inside).to(tl.float32)
    unconditional = tl.load(velocities_ptr + 2 * start + size + index, inside).to(tl.float32)
    velocity = conditional + guidance * (conditional - unconditional)
    tl.store(moved_ptr + start + index, tl.load(x_ptr + start + index, inside) + dt * velocity, inside)
