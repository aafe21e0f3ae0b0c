"""Rotary positions, in the form that `rope_write` takes."""

import torch
from torch import Tensor

from antiphon.kernels.rope import Rotation


def frequencies(theta: float, head_dim: int) -> Tensor:
    """The rotation's frequencies, [head_dim / 2]."""
    return torch.as_tensor(1 / theta ** (torch.arange(0, head_dim, 2) / head_dim))


class Rotary:
    def __init__(self, frequencies: Tensor, device: torch.device) -> None:
        self._signed = torch.cat([-frequencies, frequencies]).to(device)  # which negates the first half of the sines

    def __call__(self, positions: Tensor) -> Rotation:
        angles = positions[:, None] * self._signed
        return angles.cos(), angles.sin()
