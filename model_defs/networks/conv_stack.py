"""A codec's chain of causal convolutions, over a stream in each slot."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from antiphon.kernels import ConvWeight, stream_conv
from antiphon.kernels.depthwise import DepthwiseWeight, stream_depthwise
from antiphon.model_defs.base.memory import Memory

_ALIGNMENT = 16  # values. Triton's loads are wide only from addresses and strides that it divides


class Layer(NamedTuple):
    conv: ConvWeight | DepthwiseWeight
    half_snake: Tensor | None = None  # on its output
    elu: bool = False  # on its input
    closes_block: bool = False  # it adds the input of the layer before it


class Stack:
    """A chain of streaming convolutions. One tensor, `state`, holds all their history, so one fill starts a stream.

    It takes and gives float32. Its products, its state and what passes between its layers are in `dtype`.
    """

    def __init__(self, layers: Sequence[Layer], memory: Memory, dtype: torch.dtype = torch.float32) -> None:
        shapes = [(layer.conv.reach, layer.conv.inputs) for layer in layers]
        sizes = [math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT for shape in shapes]
        self.layers = [
            layer._replace(conv=layer.conv.multiplying_in(dtype)) if isinstance(layer.conv, ConvWeight) else layer
            for layer in layers
        ]
        self.state = memory.slot_state(sum(sizes), dtype=dtype)
        self._histories = [
            part[:, : math.prod(shape)].unflatten(1, shape)
            for part, shape in zip(self.state.split(sizes, 1), shapes, strict=True)
        ]

    def __call__(self, slots: Tensor, x: Tensor) -> Tensor:
        before = x = x.to(self.state.dtype)
        for (conv, snake, elu, closes_block), history in zip(self.layers, self._histories, strict=True):
            dtype = torch.float32 if history is self._histories[-1] else None
            if isinstance(conv, DepthwiseWeight):
                y = stream_depthwise(x, conv, history, slots, half_snake=snake, dtype=dtype)
            else:
                state, residual = history if conv.reach else None, before if closes_block else None
                y = stream_conv(x, conv, state, slots, elu=elu, residual=residual, half_snake=snake, dtype=dtype)
            before, x = x, y
        return x


def as_product(conv: ConvWeight) -> ConvWeight:
    """Marks a convolution to run as a matrix product, which a CPU does faster with one tap or a few steps."""
    return replace(conv, short=True)
