"""What the flow's encoder and its DiT share."""

import torch
from torch import Tensor

Gated = tuple[Tensor, Tensor]  # a gate, and a branch's output: the next norm adds their product to the stream


def narrowed(layer: tuple[Tensor, Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A linear layer's weight and bias, in the dtype of its product."""
    return layer[0].to(dtype), layer[1].to(dtype)


def joined(*layers: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Joins linear layers that read the same input into one."""
    return torch.cat([weight for weight, _ in layers]), torch.cat([bias for _, bias in layers])
