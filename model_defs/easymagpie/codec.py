"""The decoder of NVIDIA's causal spectral codec: scalar codes, through residual blocks and upsamplers, to samples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels.conv import ConvWeight, pack_conv, pack_snake
from antiphon.kernels.depthwise import pack_depthwise_transpose
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint, reading
from antiphon.model_defs.loading.weights import Weights, safetensors_loaders
from antiphon.model_defs.networks.conv_stack import Layer, Stack, as_product
from antiphon.scheduler.errors import WeightsError

CHUNK_SIZES = (1, 2, 4, 8, 16)  # frames

_FOLDER = Path("codec_native")
_WIDE = 256  # outputs. Layers this wide come before most of the upsampling, so a chunk gives them few steps


@dataclass(frozen=True)
class CodecConfig:
    """The codec's sizes, named as in the converter's config.json, with the defaults that it assumes."""

    input_filters: int = 768
    hidden_filters: int = 1536
    num_hidden_layers: int = 6
    pre_upsample_rates: tuple[int, ...] = (2,)
    pre_upsample_filters: tuple[int, ...] = (768,)
    resblock_upsample_rates: tuple[int, ...] = (9, 7, 7)
    resblock_upsample_filters: tuple[int, ...] = (384, 128, 32)
    kernel_size: int = 3
    resblock_kernel_size: int = 7
    num_codebooks: int = 8
    num_levels_per_group: tuple[int, ...] = (4, 4, 4, 4, 4)
    output_sample_rate: int = 22_050

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        if config["activation"] != "half_snake":
            raise WeightsError(f"the codec's activation is {config['activation']!r}; only 'half_snake' is supported")
        sizes: dict[str, Any] = {field.name: config[field.name] for field in fields(cls)}
        sizes |= {name: tuple(size) for name, size in sizes.items() if isinstance(size, list)}
        return cls(**sizes)


TINY_CODEC = CodecConfig(16, 16, 0, (2,), (16,), (9, 7, 7), (8, 4, 2), resblock_kernel_size=3, num_codebooks=2)


class Codec(Stage):
    """The codec's stage: codes to float32 samples, with products in the precision's `codec_dtype`."""

    name = "codec"
    graphed = True

    def __init__(self, source: str, setup: Setup, codebooks: int, codes: int) -> None:
        c, weights = _load(source, setup)
        if (own := (c.num_codebooks, math.prod(c.num_levels_per_group))) != (codebooks, codes):
            raise WeightsError(
                f"the codec of {source} takes {own[0]} codebooks of {own[1]} codes, and its talker writes "
                f"{codebooks} of {codes}"
            )
        self.rate = c.output_sample_rate
        self.hop = math.prod(c.pre_upsample_rates + c.resblock_upsample_rates)
        self.max_batch = setup.heavy_batch
        self._codebooks = codebooks
        self._digits = _digits(c.num_levels_per_group).to(setup.device)
        with reading(weights.source):
            layers = _layers(c, weights / "audio_decoder")
        weights.finish()
        self._stack = Stack(layers, setup.memory, setup.precision.codec_dtype)

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros((size, self._codebooks), np.int64), False) for size in CHUNK_SIZES]

    def forward(self, slots: Tensor, codes: Tensor, first: Tensor) -> Tensor:
        """Decodes `codes` [B, T, codebooks] to [B, T * hop]. Rows that are `first` start from silence."""
        self._stack.state.index_fill_(0, slots * first, 0)  # the other rows clear the scratch slot
        x = self._digits[codes.clamp(0, len(self._digits) - 1)].flatten(2)
        return self._stack(slots, x).flatten(1).clamp_(-1, 1)


def _load(source: str, setup: Setup) -> tuple[CodecConfig, Weights]:
    if source in GENERATED:
        return TINY_CODEC if source == "tiny" else CodecConfig(), Weights(source, None, setup.device, setup.precision)
    checkpoint, config = Checkpoint(source), f"{_FOLDER}/config.json"
    with reading(f"{config} of {source}"):
        c = CodecConfig.from_json(checkpoint.json(config))
    path = checkpoint.file(f"{_FOLDER}/model.safetensors")
    return c, Weights(str(path), safetensors_loaders(path), setup.device, setup.precision)


def _digits(levels: tuple[int, ...]) -> Tensor:
    """Each code's digits, [codes, digits], least significant first, centred and scaled to about -1 to 1."""
    digits = np.stack(np.unravel_index(np.arange(math.prod(levels)), levels, order="F"), 1)
    return torch.from_numpy(digits / (np.array(levels) // 2) - 1).float()


def _layers(c: CodecConfig, weights: Weights) -> list[Layer]:
    channels = c.input_filters
    layers = [
        Layer(_conv(weights / "pre_conv", channels, c.num_codebooks * len(c.num_levels_per_group), c.kernel_size))
    ]
    for index, (rate, filters) in enumerate(zip(c.pre_upsample_rates, c.pre_upsample_filters, strict=True)):
        layers += _block(weights / "pre_resblocks" / index, channels, 2 * channels, c.kernel_size)
        layers.append(_upsampler(weights / "pre_up_sample_layers" / index, channels, filters, rate))
        channels = filters
    for index in range(c.num_hidden_layers):
        layers += _block(weights / "conv_layers" / index, channels, c.hidden_filters, c.kernel_size)
    for index, (rate, filters) in enumerate(zip(c.resblock_upsample_rates, c.resblock_upsample_filters, strict=True)):
        layers.append(_upsampler(weights / "resblock_up_sample_layers" / index, channels, filters, rate))
        layers += _block(weights / "resblocks" / index, filters, 2 * filters, c.resblock_kernel_size)
        channels = filters
    return [*layers, Layer(_conv(weights / "post_conv", 1, channels, c.resblock_kernel_size))]


def _conv(weights: Weights, *shape: int) -> ConvWeight:
    conv = pack_conv(weights.exact("conv.weight", *shape), weights.exact("conv.bias", shape[0]))
    return as_product(conv) if shape[0] >= _WIDE else conv


def _snake(weights: Weights, channels: int) -> Tensor:
    return pack_snake(weights.exact("alpha", 1, channels // 2, 1).flatten())


def _block(weights: Weights, channels: int, inner: int, size: int) -> list[Layer]:
    opening, closing = weights / "input_conv", weights / "skip_conv"
    snake = _snake(weights / "output_activation", channels)
    return [
        Layer(_conv(opening, inner, channels, size), _snake(opening / "activation", inner)),
        Layer(_conv(closing, channels, inner, size), snake, closes_block=True),
    ]


def _upsampler(weights: Weights, inputs: int, outputs: int, rate: int) -> Layer:
    weight, bias = weights.exact("conv.weight", inputs, 1, 2 * rate), weights.exact("conv.bias", outputs)
    return Layer(pack_depthwise_transpose(weight, bias, rate), _snake(weights / "activation", outputs))
