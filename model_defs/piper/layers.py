"""Layers over a whole phrase, channels last: [B, T, C]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.model_defs.loading.weights import Weights


class Conv:
    """A zero-padded convolution as one matrix product, which needs no plan for each new length of phrase."""

    def __init__(self, weights: Weights, name: str, outputs: int, inputs: int, size: int = 1) -> None:
        weight, self._bias = weights.affine(name, outputs, inputs, size)
        self._weight = weight.transpose(1, 2).flatten(1).contiguous()
        self._size = size

    def __call__(self, x: Tensor) -> Tensor:
        if self._size > 1:
            padded = F.pad(x, (0, 0, self._size // 2, self._size // 2)).flatten(1)
            x = padded.unfold(1, self._size * x.shape[2], x.shape[2]).contiguous()
        return F.linear(x, self._weight, self._bias)


class Norm:
    def __init__(self, weights: Weights, width: int) -> None:
        self._affine = weights.get("gamma", width), weights.get("beta", width)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self._affine)


def length_mask(lengths: Tensor, steps: int) -> Tensor:
    """A mask, [B, steps, 1], that is one inside each row's length, and zero in its padding."""
    return (torch.arange(steps, device=lengths.device) < lengths[:, None]).float()[..., None]
