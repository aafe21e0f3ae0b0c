"""A linear layer fused with its GELU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.support.checking import checked


@checked()
def gelu_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A linear layer and GELU in its tanh form. On CUDA it is one launch, as cuBLAS applies GELU to its own sums."""
    if x.is_cpu:  # where the same operator takes GELU's exact form
        return gelu_linear_reference(x, weight, bias)
    return torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).view(*x.shape[:-1], -1)


def gelu_linear_reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")
