"""RMSNorm, fused with the residual sum before it."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns (the norm of x + residual, x + residual), each [N, D]."""
    return rms_norm_reference(x, weight, eps, residual)


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    summed = x if residual is None else x + residual
    # Llama rounds to x's dtype before it applies the weight, so the weight stays out of this call.
    return torch.rms_norm(summed, summed.shape[-1:], None, eps).mul_(weight), summed
