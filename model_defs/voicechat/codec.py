"""The codec's decoder: a frame's codes, through upsamplers and causal ConvNeXt blocks, to spectra and so to samples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from antiphon.kernels.codebook import codebook_sum
from antiphon.kernels.conv import ConvWeight, pack_conv, pack_conv_transpose, stream_conv
from antiphon.kernels.depthwise import pack_depthwise, stream_depthwise
from antiphon.kernels.istft import SILENT, fourier_basis, stream_inverse_stft
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.conv_stack import as_product
from antiphon.scheduler.errors import WeightsError

UNUSED = ("tts_model.audio_codec.encoder.*", "tts_model.audio_codec.prvq._variance_list.*")

_FRAMES_PER_SECOND = 12.5


@dataclass(frozen=True)
class CodecConfig:
    codebooks: int = 31
    codebook_size: int = 1024
    latent: int = 512
    widths: tuple[int, ...] = (1536, 768, 384)  # in the decoder's order, as are the strides
    strides: tuple[int, ...] = (9, 7, 7)
    blocks: int = 3  # at each width
    taps: int = 7
    fft_size: int = 16
    fft_hop: int = 4
    rate: int = 22_050

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        own = config["model"]["speech_generation"]["model"]["codec_config"]
        if own["groups"] != 1:
            raise WeightsError(f"the codec has groups = {own['groups']}; only 1 is supported")
        c = cls(
            codebooks=own["num_quantizers"],
            codebook_size=own["codebook_size"],
            latent=own["latent_size"],
            widths=tuple(own["base_hidden_size"] * factor for factor in reversed(own["channel_mult"])),
            strides=tuple(reversed(own["rates"])),
            blocks=own["num_blocks"],
            taps=own["kernel_size"],
            fft_size=own["n_fft"],
            fft_hop=own["hop_length"],
            rate=config["data"]["target_sample_rate"],
        )
        if (samples := math.prod(c.strides) * c.fft_hop) * _FRAMES_PER_SECOND != c.rate:
            raise WeightsError(f"the codec's frames of {samples} samples at {c.rate} Hz do not last 80 ms")
        return c


RELEASED_CODEC = CodecConfig()
TINY_CODEC = CodecConfig(codebook_size=32, latent=16, widths=(32, 16, 8), blocks=1)


class _Block:
    def __init__(self, weights: Weights, width: int, taps: int, memory: Memory) -> None:
        self._mix = pack_depthwise(weights.exact("dwconv.weight", width, 1, taps), weights.exact("dwconv.bias", width))
        self._norm = torch.stack([weights.exact(f"norm.{name}", width) for name in ("weight", "bias")])
        self._up = _pointwise(weights / "pwconv1", 4 * width, width)
        self._down = _pointwise(weights / "pwconv2", width, 4 * width)
        self._history = memory.slot_state(taps - 1, width)

    def __call__(self, slots: Tensor, x: Tensor) -> Tensor:
        y = stream_depthwise(x, self._mix, self._history, slots, norm=self._norm, dtype=self._up.weight.dtype)
        y = stream_conv(y, self._up, None, slots, gelu=True)
        return stream_conv(y, self._down, None, slots, residual=x, dtype=torch.float32)


def _pointwise(weights: Weights, outputs: int, inputs: int) -> ConvWeight:
    conv = pack_conv(weights.exact("weight", outputs, inputs, 1), weights.exact("bias", outputs))
    return as_product(conv).multiplying_in(weights.precision.codec_dtype)


class Codec:
    """Decodes one frame of codes to samples. As in NVIDIA's streaming, it lags a whole decode by 8 samples.

    Products are in the precision's `codec_dtype`. The residual stream, which no norm bounds, is float32. So is the
    last layer, whose outputs are phases.
    """

    def __init__(self, c: CodecConfig, weights: Weights, memory: Memory) -> None:
        self.rate, self._hop = c.rate, c.fft_hop
        books = [weights.exact(f"prvq.mus_list.{book}", c.codebook_size, c.latent) for book in range(c.codebooks)]
        self._tables = torch.stack(books)
        self._levels: list[tuple[ConvWeight, list[_Block]]] = []
        layers, index, inputs = weights / "decoder.layers", 0, c.latent
        for width, stride in zip(c.widths, c.strides, strict=True):
            upsampler = pack_conv_transpose(layers.exact(f"{index}.weight", inputs, width, stride), None, stride)
            blocks = [_Block(layers / (index + 1 + block), width, c.taps, memory) for block in range(c.blocks)]
            self._levels.append((as_product(upsampler).multiplying_in(weights.precision.codec_dtype), blocks))
            index, inputs = index + 1 + c.blocks, width
        self._head = as_product(pack_conv(layers.exact(f"{index}.weight", c.fft_size + 2, inputs, 1), None))
        self._basis = fourier_basis(c.fft_size).to(memory.device)
        self._spectra = memory.slot_state(c.fft_size // c.fft_hop, c.fft_size + 2, fill=SILENT)

    def __call__(self, slots: Tensor, codes: Tensor) -> Tensor:
        """Decodes one frame: [B, codebooks] to [B, samples]."""
        x = codebook_sum(codes, self._tables)[:, None]
        for upsampler, blocks in self._levels:
            x = stream_conv(x, upsampler, None, slots, dtype=torch.float32)
            for block in blocks:
                x = block(slots, x)
        spectra = stream_conv(x, self._head, None, slots)
        return stream_inverse_stft(spectra, self._basis, self._spectra, slots, self._hop)
