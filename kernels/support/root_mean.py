"""What is left of an RMSNorm whose gain is folded into the matrix after it: one factor for each row of the product."""

import torch
from torch import Tensor

from antiphon.kernels.support.triton_api import jit, next_power_of_2, tl

Unnormed = tuple[Tensor, float]  # the rows [N, W] that went into the product, and the norm's eps


def norm_factors(unnormed: Unnormed) -> Tensor:
    """Each row's reciprocal root mean square, float32 [N, 1]."""
    rows, eps = unnormed
    return torch.rsqrt(rows.float().square().mean(1, keepdim=True).add_(eps))


def unnormed_arguments(unnormed: Unnormed | None) -> dict[str, object]:
    rows, eps = unnormed or (None, 0.0)
    width = 0 if rows is None else rows.shape[1]
    return {
        "unnormed_ptr": None if rows is None else rows.contiguous(),
        "eps": float(eps),
        "UNNORMED": width,
        "BLOCK_UNNORMED": next_power_of_2(width),
    }


@jit()
def norm_factor(row: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """One row's reciprocal root mean square. `row` points to its first column."""
    column = tl.arange(0, BLOCK)
    x = tl.load(row + column, column < WIDTH, 0.0).to(tl.float32)
    return tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
