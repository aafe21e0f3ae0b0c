"""Tensors that keep their precision whatever the runtime's is."""

import torch
from torch import Tensor

from antiphon.model_defs.checkpoint import GENERATED
from antiphon.model_defs.weights import Weights


def exact(weights: Weights, name: str, *shape: int) -> Tensor:
    return weights.stored(name, *shape).to(weights.device, torch.float32)


def buffer(weights: Weights, name: str, generated: Tensor) -> Tensor:
    """One that noise cannot stand in for. A checkpoint's takes the place of `generated`, in its shape and dtype."""
    found = generated if weights.source in GENERATED else weights.stored(name, *generated.shape)
    return found.to(weights.device, generated.dtype)
