"""The causal convolutions between audio and the transformers' steps, and between those steps and frames."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from antiphon.kernels import ConvWeight, pack_conv, pack_conv_strided, pack_conv_transpose, stream_conv
from antiphon.model_defs.memory import Memory
from antiphon.model_defs.mimi.config import FRAME_STEPS, STRIDES, Config
from antiphon.model_defs.weights import Weights

_SHORT = 5  # this many layers next to each transformer take at most 16 steps a frame


class Layer(NamedTuple):
    conv: ConvWeight
    elu: bool = True  # on its input
    closes_block: bool = False  # it adds the input of the layer before it


class Stack:
    """Layers, and the history of each in every slot of one `Memory`."""

    def __init__(self, layers: Sequence[Layer], memory: Memory) -> None:
        self.layers = layers
        self._histories = [memory.slot_state(conv.reach, conv.inputs) if conv.reach else None for conv, *_ in layers]

    def __call__(self, slots: Tensor, x: Tensor) -> Tensor:
        before = x
        for (conv, elu, closes_block), history in zip(self.layers, self._histories, strict=True):
            before, x = x, stream_conv(x, conv, history, slots, elu=elu, residual=before if closes_block else None)
        return x


class Downsampler:
    """Steps to frames. Alone among the convolutions, it pads a stream with copies of its first step."""

    def __init__(self, conv: ConvWeight, memory: Memory) -> None:
        self.conv = conv
        self._history = memory.slot_state(1, conv.inputs)

    def __call__(self, slots: Tensor, x: Tensor, first: Tensor) -> Tensor:
        """`first` is bool [B]: the rows whose streams start here."""
        steps = self._history.view(-1, FRAME_STEPS, x.shape[2])
        steps.index_copy_(0, slots, torch.where(first[:, None, None], x[:, :1], steps.index_select(0, slots)))
        return stream_conv(x, self.conv, self._history, slots)


def encoder_layers(weights: Weights, config: Config) -> list[Layer]:
    """The checkpoint numbers its modules in order, ELUs included."""
    model, channels = weights / "encoder.model", config.filters
    layers = [Layer(_conv(model / 0, channels, 1, 7), elu=False)]
    for stage, stride in enumerate(STRIDES):
        strided = model.affine(f"{3 * stage + 3}.conv.conv", 2 * channels, channels, 2 * stride)
        layers += [*_block(model / (3 * stage + 1), channels), Layer(pack_conv_strided(*strided, stride))]
        channels *= 2
    layers.append(Layer(_conv(model / 14, config.width, channels, 3)))
    return [*layers[:-_SHORT], *map(_short, layers[-_SHORT:])]


def decoder_layers(weights: Weights, config: Config) -> list[Layer]:
    model, channels = weights / "decoder.model", config.filters << len(STRIDES)
    layers = [Layer(_conv(model / 0, channels, config.width, 7), elu=False)]
    for stage, stride in enumerate(reversed(STRIDES)):
        part, channels = model / f"{3 * stage + 2}.convtr.convtr", channels // 2
        weight, bias = part.get("weight", 2 * channels, channels, 2 * stride), part.get("bias", channels)
        layers += [Layer(pack_conv_transpose(weight, bias, stride)), *_block(model / (3 * stage + 3), channels)]
    return [*map(_short, layers[:_SHORT]), *layers[_SHORT:], Layer(_conv(model / 14, 1, channels, 3))]


def downsampling(weights: Weights, config: Config) -> ConvWeight:
    weight = weights.get("downsample.conv.conv.conv.weight", config.width, config.width, 2 * FRAME_STEPS)
    return replace(pack_conv_strided(weight, None, FRAME_STEPS), short=True)


def upsampling(weights: Weights, config: Config) -> Layer:
    """It is depthwise. As a diagonal it needs no kernel of its own, and adds 1% to the weights."""
    taps = weights.get("upsample.convtr.convtr.convtr.weight", config.width, 1, 2 * FRAME_STEPS)
    diagonal = taps * torch.eye(config.width, device=taps.device)[..., None]
    return _short(Layer(pack_conv_transpose(diagonal, None, FRAME_STEPS), elu=False))


def _short(layer: Layer) -> Layer:
    return layer._replace(conv=replace(layer.conv, short=True))


def _conv(weights: Weights, *shape: int) -> ConvWeight:
    return pack_conv(*weights.affine("conv.conv", *shape))


def _block(weights: Weights, channels: int) -> list[Layer]:
    return [
        Layer(_conv(weights / "block.1", channels // 2, channels, 3)),
        Layer(_conv(weights / "block.3", channels, channels // 2, 1), closes_block=True),
    ]
