"""The causal convolutions between audio and the transformers' steps, and between those steps and frames."""

import torch
from torch import Tensor

from antiphon.kernels import ConvWeight, pack_conv, pack_conv_strided, pack_conv_transpose, stream_conv
from antiphon.kernels.depthwise import pack_depthwise_transpose
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.codecs.mimi.config import FRAME_STEPS, STRIDES, Config
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.conv_stack import Layer, as_product

_SHORT = 5  # this many layers next to each transformer take at most 16 steps a frame


class Downsampler:
    """The convolution from steps to frames. Unlike the others, it pads a stream with copies of its first step."""

    def __init__(self, conv: ConvWeight, memory: Memory) -> None:
        self.conv = conv
        self._history = memory.slot_state(1, conv.inputs)

    def __call__(self, slots: Tensor, x: Tensor, first: Tensor) -> Tensor:
        """Makes a frame of each row's steps. `first` is bool [B]: the rows whose streams start here."""
        steps = self._history.view(-1, FRAME_STEPS, x.shape[2])
        steps.index_copy_(0, slots, torch.where(first[:, None, None], x[:, :1], steps.index_select(0, slots)))
        return stream_conv(x, self.conv, self._history, slots)


def encoder_layers(weights: Weights, config: Config) -> list[Layer]:
    """Loads the encoder's convolutions. The checkpoint numbers its modules in order, ELUs included."""
    model, channels = weights / "encoder.model", config.filters
    layers = [Layer(_conv(model / 0, channels, 1, 7))]
    for stage, stride in enumerate(STRIDES):
        strided = model.affine(f"{3 * stage + 3}.conv.conv", 2 * channels, channels, 2 * stride)
        layers += [*_block(model / (3 * stage + 1), channels), Layer(pack_conv_strided(*strided, stride), elu=True)]
        channels *= 2
    layers.append(Layer(_conv(model / 14, config.width, channels, 3), elu=True))
    return [*layers[:-_SHORT], *map(_short, layers[-_SHORT:])]


def decoder_layers(weights: Weights, config: Config) -> list[Layer]:
    model, channels = weights / "decoder.model", config.filters << len(STRIDES)
    layers = [Layer(_conv(model / 0, channels, config.width, 7))]
    for stage, stride in enumerate(reversed(STRIDES)):
        part, channels = model / f"{3 * stage + 2}.convtr.convtr", channels // 2
        weight, bias = part.get("weight", 2 * channels, channels, 2 * stride), part.get("bias", channels)
        layers.append(Layer(pack_conv_transpose(weight, bias, stride), elu=True))
        layers += _block(model / (3 * stage + 3), channels)
    return [*map(_short, layers[:_SHORT]), *layers[_SHORT:], Layer(_conv(model / 14, 1, channels, 3), elu=True)]


def downsampling(weights: Weights, config: Config) -> ConvWeight:
    weight = weights.get("downsample.conv.conv.conv.weight", config.width, config.width, 2 * FRAME_STEPS)
    return as_product(pack_conv_strided(weight, None, FRAME_STEPS))


def upsampling(weights: Weights, config: Config) -> Layer:
    taps = weights.get("upsample.convtr.convtr.convtr.weight", config.width, 1, 2 * FRAME_STEPS)
    return Layer(pack_depthwise_transpose(taps, taps.new_zeros(config.width), FRAME_STEPS))


def _short(layer: Layer) -> Layer:
    assert isinstance(layer.conv, ConvWeight)
    return layer._replace(conv=as_product(layer.conv))


def _conv(weights: Weights, *shape: int) -> ConvWeight:
    return pack_conv(*weights.affine("conv.conv", *shape))


def _block(weights: Weights, channels: int) -> list[Layer]:
    return [
        Layer(_conv(weights / "block.1", channels // 2, channels, 3), elu=True),
        Layer(_conv(weights / "block.3", channels, channels // 2, 1), elu=True, closes_block=True),
    ]
