"""HiFT, the vocoder: mel frames at 50 Hz to samples at 24 kHz, in chunks that overlap by 8 frames."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels import normal
from antiphon.kernels.conv import pack_conv, pack_conv_transpose, pack_snake, window_conv
from antiphon.kernels.istft import fourier_basis, inverse_stft
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.base.sampler import stream_keys
from antiphon.model_defs.codecs.token2wav.config import MELS
from antiphon.model_defs.codecs.token2wav.excitation import FRAME_SAMPLES, Excitation
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint, reading
from antiphon.model_defs.loading.weights import Loaders, Weights, state_dict_loaders

FILE = "assets/token2wav/hift.pt"
ORIGINAL_FILE = "assets/token2wav/hift_original.pt"  # ours, where FILE has become CosyVoice 3's causal vocoder
NOISE_STREAM = "token2wav.hift"
OVERLAP_FRAMES = 8
OVERLAP_SAMPLES = OVERLAP_FRAMES * FRAME_SAMPLES

_FFT = 16
_HOP = 4
_SPECTRUM = _FFT + 2  # values in a frame of the STFT
_LEVELS = ((16, 8, 7), (11, 5, 7), (7, 3, 11))  # the upsampler's size and stride; the size of the source's block
_FIRST_TAPS = 7
_SLOPE = 0.1
_LIMIT = 0.99


@dataclass(frozen=True)
class HiftConfig:
    width: int = 512
    pitch_width: int = 512
    branches: tuple[int, ...] = (3, 7, 11)  # sizes
    dilations: tuple[int, ...] = (1, 3, 5)
    damping: float = 1.0  # of each block's output: untrained, they would swell until every sample is clamped


_GENERATED = {"random": HiftConfig(damping=0.2), "tiny": HiftConfig(32, 16, (3,), (3,), damping=0.2)}


class Hift:
    """The vocoder. Each chunk is decoded behind the last 8 frames of the one before, and fades in over them.

    The convolutions are in the precision's `codec_dtype`. The source and the inverse STFT never narrow.
    """

    def __init__(self, source: str, setup: Setup) -> None:
        c, weights = _open(source, setup.device)
        self._excitation = Excitation(weights, c.pitch_width)
        self._decoder = _Decoder(c, weights, setup.precision.codec_dtype)
        weights.finish()
        self._fades = torch.hamming_window(2 * OVERLAP_SAMPLES, periodic=False).view(2, -1).to(setup.device)
        self._memory = memory = setup.memory
        self._chunks = memory.slot_state(dtype=torch.int64)  # the noise counter
        self._kept = memory.slot_state(dtype=torch.int64)  # frames at the front of the three below
        self._mel = memory.slot_state(OVERLAP_FRAMES, MELS, fill=None)
        self._source = memory.slot_state(OVERLAP_SAMPLES, fill=None)
        self._held = memory.slot_state(OVERLAP_SAMPLES, fill=None)

    def __call__(
        self, slots: Tensor, mel: Tensor, frames: Tensor, first: Tensor, final: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Decodes `mel` [B, T, 80], with `frames` valid in each row. Returns [B, (T + 8) * 480] and the valid counts.

        The last 8 frames' samples are held back for the next chunk, unless this one is `final`.
        """
        kept = self._kept[slots] * ~first
        frames = kept + frames
        place = torch.arange(OVERLAP_FRAMES + mel.shape[1], device=mel.device)
        sample = torch.arange(len(place) * FRAME_SAMPLES, device=mel.device)
        after_gap = torch.where(place < kept[:, None], place, place + OVERLAP_FRAMES - kept[:, None])
        mel = _frames_at(torch.cat((self._mel[slots], mel), 1), after_gap.clamp_max(len(place) - 1))

        chunks = self._chunks[slots]
        source = self._excitation(mel, frames, normal(stream_keys(self._memory, slots, NOISE_STREAM), chunks, sample))
        known = sample[:OVERLAP_SAMPLES] < kept[:, None] * FRAME_SAMPLES
        source[:, :OVERLAP_SAMPLES] = torch.where(known, self._source[slots], source[:, :OVERLAP_SAMPLES])
        samples = self._decoder(mel, source, frames)
        start = samples[:, :OVERLAP_SAMPLES]
        faded = start * self._fades[0] + self._held[slots] * self._fades[1]
        start.copy_(torch.where(kept[:, None] == OVERLAP_FRAMES, faded, start))  # with fewer, nothing was sent yet

        sent = (frames - OVERLAP_FRAMES).clamp_min(0)
        tail = sent[:, None] + place[:OVERLAP_FRAMES]
        self._mel[slots] = _frames_at(mel, tail)
        self._source[slots] = _frames_at(source.unflatten(1, (-1, FRAME_SAMPLES)), tail).flatten(1)
        self._held[slots] = _frames_at(samples.unflatten(1, (-1, FRAME_SAMPLES)), tail).flatten(1)
        self._kept[slots] = frames - sent
        self._chunks[slots] = chunks + 1
        counts = torch.where(final, frames, sent) * FRAME_SAMPLES
        return samples.masked_fill_(sample >= counts[:, None], 0), counts


def _frames_at(x: Tensor, places: Tensor) -> Tensor:
    return x.gather(1, places[..., None].expand(-1, -1, x.shape[2]))


def _open(source: str, device: torch.device) -> tuple[HiftConfig, Weights]:
    if source in GENERATED:
        return _GENERATED[source], Weights(source, None, device, Precision.FLOAT32)
    checkpoint = Checkpoint(source)
    loaders = _loaders(path := checkpoint.file(FILE))
    if not _fits(loaders) and (original := checkpoint.find(ORIGINAL_FILE)):
        loaders = _loaders(path := original)
    with reading(path):
        c = HiftConfig(len(loaders["conv_pre.bias"]()), len(loaders["f0_predictor.condnet.0.bias"]()))
    return c, Weights(str(path), loaders, device, Precision.FLOAT32)


def _loaders(path: Path) -> Loaders:
    return {name.removeprefix("generator."): load for name, load in state_dict_loaders(path).items()}


def _fits(loaders: Loaders) -> bool:
    """Whether these are the weights of the vocoder here. The causal one's first convolution is shorter."""
    return any(load().shape[-1] == _FIRST_TAPS for name, load in loaders.items() if name.startswith("conv_pre."))


class _Decoder:
    """Upsamples the mel to the rate of a short STFT, and mixes in the source's spectrum at each rate on the way."""

    def __init__(self, c: HiftConfig, weights: Weights, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._basis = fourier_basis(_FFT).to(weights.device)
        self._first = pack_conv(*_normed(weights, "conv_pre", c.width, MELS, _FIRST_TAPS)).multiplying_in(dtype)
        self._levels: list[_Level] = []
        rate, share = 1, 1.0
        for index, (_, stride, _) in enumerate(_LEVELS):
            rate *= stride
            self._levels.append(_Level(c, weights, index, rate, share, dtype))
            share = 1 / len(c.branches)  # their mean: leaky ReLU lets the factor pass into the next weight
        weight, bias = _normed(weights, "conv_post", _SPECTRUM, c.width >> len(_LEVELS), 7)
        self._last = pack_conv(weight * share * c.damping, bias).multiplying_in(dtype)

    def __call__(self, mel: Tensor, source: Tensor, frames: Tensor) -> Tensor:
        spectrum = self._spectrum(source, frames * FRAME_SAMPLES).to(self._dtype)
        x, steps = window_conv(mel, self._first, frames), frames
        for level in self._levels:
            x, steps = level(x, steps, spectrum)
        x = window_conv(x, self._last, steps, slope=0.01, dtype=torch.float32)
        return inverse_stft(x, self._basis, steps, _HOP, _LIMIT)

    def _spectrum(self, source: Tensor, samples: Tensor) -> Tensor:
        """A centred STFT that reflects at each row's own ends, [B, samples / 4 + 1, 18], with zeros after them."""
        last = samples[:, None] - 1
        places = torch.arange(-_FFT // 2, source.shape[1] + _FFT // 2, device=source.device).abs()
        reflected = source.gather(1, (last - (last - places).abs()).clamp_min(0))
        spectrum = F.linear(reflected.unfold(1, _FFT, _HOP), self._basis)
        centres = torch.arange(0, source.shape[1] + 1, _HOP, device=source.device)
        return spectrum.masked_fill_((centres > samples[:, None])[..., None], 0)


class _Level:
    """One level of upsampling. `rate` is the steps per frame of its output, and `share` scales its input."""

    def __init__(
        self, c: HiftConfig, weights: Weights, index: int, rate: int, share: float, dtype: torch.dtype
    ) -> None:
        (size, stride, source_size), width = _LEVELS[index], c.width >> index + 1
        weight = weights.normed(f"ups.{index}", 2 * width, width, size) * share
        up = pack_conv_transpose(weight, weights.get(f"ups.{index}.bias", width), stride, centred=True)
        self._up = up.multiplying_in(dtype)
        self._down_stride = FRAME_SAMPLES // _HOP // rate
        down_size = 2 * self._down_stride if self._down_stride > 1 else 1
        weight, bias = weights.affine(f"source_downs.{index}", width, _SPECTRUM, down_size)
        self._down = weight.mT.flatten(1).to(dtype), bias.to(dtype)
        self._source = _Block(c, weights / "source_resblocks" / index, width, source_size, dtype)
        self._branches = [
            _Block(c, weights / "resblocks" / number, width, size, dtype)
            for number, size in enumerate(c.branches, index * len(c.branches))
        ]

    def __call__(self, x: Tensor, steps: Tensor, spectrum: Tensor) -> tuple[Tensor, Tensor]:
        x, steps = window_conv(x, self._up, steps, slope=_SLOPE), steps * self._up.stride
        if self._down_stride == 1:  # a centred STFT has one frame more, which reflection supplies
            x, steps = torch.cat((x[:, 1:2], x), 1), steps + 1
        else:  # a strided convolution, as a product with overlapping runs of frames
            run, margin = self._down_stride * _SPECTRUM, self._down_stride // 2 * _SPECTRUM
            spectrum = F.pad(spectrum.flatten(1), (margin, margin)).unfold(1, 2 * run, run)
        mixed = self._source(F.linear(spectrum, *self._down), steps, x)
        total = None
        for branch in self._branches:
            x = total = branch(mixed, steps, total)
        return x, steps


class _Block:
    """A chain of residual steps, each of two convolutions behind Snakes. It adds its result to a `total`."""

    def __init__(self, c: HiftConfig, weights: Weights, width: int, size: int, dtype: torch.dtype) -> None:
        self._steps = []
        for index, dilation in enumerate(c.dilations):
            snakes = [pack_snake(weights.get(f"activations{n}.{index}.alpha", width)) for n in (1, 2)]
            dilated = pack_conv(*_normed(weights, f"convs1.{index}", width, width, size), dilation)
            weight, bias = _normed(weights, f"convs2.{index}", width, width, size)
            plain = pack_conv(weight * c.damping, bias)
            self._steps.append((dilated.multiplying_in(dtype), plain.multiplying_in(dtype), snakes))

    def __call__(self, x: Tensor, steps: Tensor, total: Tensor | None) -> Tensor:
        for number, (dilated, plain, snakes) in enumerate(self._steps, 1):
            residual = x + total if total is not None and number == len(self._steps) else x
            x = window_conv(x, dilated, steps, snake=snakes[0])
            x = window_conv(x, plain, steps, snake=snakes[1], residual=residual)
        return x


def _normed(weights: Weights, name: str, *shape: int) -> tuple[Tensor, Tensor]:
    return weights.normed(name, *shape), weights.get(f"{name}.bias", shape[0])
