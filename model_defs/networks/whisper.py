"""Whisper: the log-mel, an encoder that takes any length up to 30 s, and a decoder on paged attention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels import paged_attention, rope_write
from antiphon.kernels.linear import Linear
from antiphon.model_defs.base.memory import Memory, PagedKV
from antiphon.model_defs.loading.weights import Weights
from antiphon.scheduler.errors import Unsupported

RATE = 16_000
FRAME_SAMPLES = 320  # per encoder frame: two mel hops
FRAMES = 1500
FFT = 400
HOP = 160


@dataclass(frozen=True)
class WhisperConfig:
    vocabulary: int
    width: int
    heads: int
    encoder_layers: int
    decoder_layers: int
    mlp_width: int
    mels: int = 80
    positions: int = 448

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        if config["model_type"] != "whisper":
            raise Unsupported(f"the ear must be a whisper model, not {config['model_type']}")
        keys = "vocab_size d_model encoder_attention_heads encoder_layers decoder_layers encoder_ffn_dim num_mel_bins"
        return cls(*(config[key] for key in [*keys.split(), "max_target_positions"]))


def mel_filters(mels: int, fft: int, rate: int, top_hertz: float) -> Tensor:
    """Slaney's mel filters, [mels, fft / 2 + 1]: linear up to 1 kHz (mel 15), then 27 mels per factor of 6.4."""
    steps = np.linspace(0, 15 + 27 * np.log(top_hertz / 1000) / np.log(6.4), mels + 2)
    edges = np.where(steps < 15, steps * 200 / 3, 1000 * 6.4 ** ((steps - 15) / 27))
    hertz = np.fft.rfftfreq(fft, 1 / rate)
    triangles = [np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(mels)]
    return torch.tensor(np.stack(triangles), dtype=torch.float32)


class LogMel:
    def __init__(self, mels: int, device: torch.device) -> None:
        self._filters = mel_filters(mels, FFT, RATE, RATE / 2).to(device)
        self._window = torch.hann_window(FFT).to(device)

    def __call__(self, samples: Tensor) -> Tensor:
        """The log-mel of [B, samples], as [B, mels, samples / 160]."""
        levels = self.levels(F.pad(samples, (FFT // 2, FFT // 2), "reflect"))[..., :-1]
        return (levels.maximum(levels.amax((1, 2), keepdim=True) - 8) + 4) / 4

    def levels(self, samples: Tensor) -> Tensor:
        """log10 of the power in each whole window of `samples`, with no padding and no floor but -10."""
        spectrum = torch.stft(samples, FFT, HOP, window=self._window, center=False, return_complex=True)
        return (self._filters @ torch.view_as_real(spectrum).square().sum(-1)).clamp_min(1e-10).log10()


class Encoder:
    def __init__(self, c: WhisperConfig, weights: Weights) -> None:
        self._conv1 = weights.affine("conv1", c.width, c.mels, 3)
        self._conv2 = weights.affine("conv2", c.width, c.width, 3)
        self._positions = weights.get("embed_positions.weight", FRAMES, c.width)
        self._layers = [_Layer(c, weights / "layers" / index) for index in range(c.encoder_layers)]
        self._norm = _Norm(c, weights, "layer_norm")
        self._heads = c.heads

    def __call__(self, mel: Tensor, visible: Tensor | None = None) -> Tensor:
        """Encodes [B, mels, 2T] to [B, T, width]. `visible` [T, T] says which frames each frame attends to."""
        for part in self.parts(visible):
            mel = part(mel)
        return mel

    def parts(self, visible: Tensor | None = None) -> list[Callable[[Tensor], Tensor]]:
        """The encoder as functions to apply in order. Each may overwrite its input."""

        def embed(mel: Tensor) -> Tensor:
            x = F.gelu(F.conv1d(mel.to(self._positions.dtype), *self._conv1, padding=1))
            x = F.gelu(F.conv1d(x, *self._conv2, stride=2, padding=1)).transpose(1, 2).contiguous()
            return x.add_(self._positions[: x.shape[1]])

        def attend(layer: _Layer, x: Tensor) -> Tensor:
            q, k, v = layer.qkv(layer.attention_norm(x)).unflatten(-1, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
            return x.add_(layer.out(F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2)))

        def feed_forward(layer: _Layer, x: Tensor) -> Tensor:
            return x.add_(layer.mlp(x))

        return [embed, *(partial(half, layer) for layer in self._layers for half in (attend, feed_forward)), self._norm]

    def stream(self, mel: Tensor, first: Tensor, kv: PagedKV, slots: Tensor) -> Tensor:
        """Encodes [B, mels, 2T + 4] to [B, T, width]: new frames, which attend to each other and to those in the pages.

        `mel` has two columns of context on each side. In the `first` rows, those on the left are padding.
        """
        mel = mel.to(self._positions.dtype)
        mel[:, :, :2].masked_fill_(first[:, None, None], 0)
        x = F.gelu(F.conv1d(mel, *self._conv1))
        x[:, :, :1].masked_fill_(first[:, None, None], 0)
        x = F.gelu(F.conv1d(x, *self._conv2, stride=2)).transpose(1, 2)
        span = kv.append(slots, (x.shape[1],) * len(slots))
        x = x.flatten(0, 1).contiguous() + self._positions[span.positions]
        for layer, pages in zip(self._layers, kv.layers, strict=True):
            queries = rope_write(layer.qkv(layer.attention_norm(x)), span.cells, pages)
            x += layer.out(paged_attention(queries, pages, span.layout, causal=False).flatten(1))
            x += layer.mlp(x)
        return self._norm(x).view(len(slots), -1, x.shape[1])


class Decoder:
    """Whisper's decoder. Its tokens and the encoder's frames are paged, so a session holds them only to transcribe."""

    def __init__(self, c: WhisperConfig, weights: Weights, memory: Memory) -> None:
        self._embedding = weights.get("embed_tokens.weight", c.vocabulary, c.width)
        self._positions = weights.get("embed_positions.weight", c.positions, c.width)
        self._layers = [_DecoderLayer(c, weights / "layers" / index) for index in range(c.decoder_layers)]
        self._norm = _Norm(c, weights, "layer_norm")
        self._head = weights.linear(self._embedding)
        self._heads = c.heads
        shape: dict[str, Any] = {"layers": c.decoder_layers, "heads": c.heads, "head_dim": c.width // c.heads}
        dtype = weights.precision.dtype
        self.text = PagedKV(memory, "ear's text cache", **shape, tokens=c.positions, dtype=dtype)
        self.audio = PagedKV(memory, "ear's audio cache", **shape, tokens=FRAMES, dtype=dtype, causal=False)

    def attend_to(self, slots: Tensor, frames: Tensor) -> None:
        """Starts each row's transcript afresh, over `frames` [B, T, width]."""
        self.text.lengths.index_fill_(0, slots, 0)
        self.audio.lengths.index_fill_(0, slots, 0)
        cells = self.audio.append(slots, (frames.shape[1],) * len(slots)).cells
        for layer, pages in zip(self._layers, self.audio.layers, strict=True):
            rope_write(layer.cross_kv(frames.flatten(0, 1)), cells, pages)

    def __call__(self, slots: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Feeds one token to each row. Returns its logits and its position."""
        hidden, positions = self.read(slots, tokens)
        return self.logits(hidden[:, 0]), positions

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))

    def read(self, slots: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Feeds the same number of `tokens` to each row. Returns their states [B, N, width] and last position."""
        count = len(tokens) // len(slots)
        span = self.text.append(slots, (count,) * len(slots))
        heard = self.audio.read(slots, (count,) * len(slots))
        x = self._embedding[tokens] + self._positions[span.positions]
        for layer, text, audio in zip(self._layers, self.text.layers, self.audio.layers, strict=True):
            queries = rope_write(layer.qkv(layer.attention_norm(x)), span.cells, text)
            x += layer.out(paged_attention(queries, text, span.layout).flatten(1))
            queries = layer.cross_q(layer.cross_norm(x)).unflatten(-1, (self._heads, -1))
            x += layer.cross_out(paged_attention(audio.turn(queries), audio, heard, causal=False).flatten(1))
            x += layer.mlp(x)
        return x.view(len(slots), count, -1), span.positions[count - 1 :: count].contiguous()


class _Norm:
    def __init__(self, c: WhisperConfig, weights: Weights, name: str) -> None:
        self._affine = weights.affine(name, c.width)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self._affine)


class _Layer:
    def __init__(self, c: WhisperConfig, weights: Weights) -> None:
        self.attention_norm = _Norm(c, weights, "self_attn_layer_norm")
        self.qkv = _projections(c, weights / "self_attn", "q", "k", "v")
        self.out = _projections(c, weights / "self_attn", "out")
        self._mlp_norm = _Norm(c, weights, "final_layer_norm")
        self._up = weights.linear(*weights.affine("fc1", c.mlp_width, c.width))
        self._down = weights.linear(*weights.affine("fc2", c.width, c.mlp_width))

    def mlp(self, x: Tensor) -> Tensor:
        return self._down(F.gelu(self._up(self._mlp_norm(x))))


class _DecoderLayer(_Layer):
    def __init__(self, c: WhisperConfig, weights: Weights) -> None:
        super().__init__(c, weights)
        self.cross_norm = _Norm(c, weights, "encoder_attn_layer_norm")
        self.cross_q = _projections(c, weights / "encoder_attn", "q")
        self.cross_kv = _projections(c, weights / "encoder_attn", "k", "v")
        self.cross_out = _projections(c, weights / "encoder_attn", "out")


def _projections(c: WhisperConfig, weights: Weights, *names: str) -> Linear:
    """Loads several projections as one product. Keys have no bias."""
    weight = torch.cat([weights.get(f"{name}_proj.weight", c.width, c.width) for name in names])
    biases = [weight.new_zeros(c.width) if name == "k" else weights.get(f"{name}_proj.bias", c.width) for name in names]
    return weights.linear(weight, torch.cat(biases))
