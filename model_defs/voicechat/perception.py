"""80 ms of audio to one row of the thinker's input: log-mel, subsampling by 8, a conformer and a projection.

Row i is made of the 15 mel columns up to the one centred on the first sample of frame i, so most of a frame is heard
a tick later. They are computed anew each tick, which takes fewer launches than a history for each convolution would.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.whisper import mel_filters
from antiphon.model_defs.voicechat.config import PerceptionConfig
from antiphon.model_defs.voicechat.conformer import Conformer

FRAME_SAMPLES = 1280

_RATE, _FFT, _WINDOW, _HOP = 16_000, 512, 400, 160
_COLUMNS = 15
_HALF = _WINDOW // 2
_HISTORY = (_COLUMNS - 1) * _HOP + _HALF  # samples
_EMPHASIS = 0.97
_LOG_GUARD = 2.0**-24


class Perception:
    def __init__(self, c: PerceptionConfig, weights: Weights, memory: Memory, width: int) -> None:
        self._mel = _LogMel(c, weights / "preprocessor.featurizer", memory)
        self._subsample = _Subsampling(c, weights / "encoder.pre_encode")
        self._conformer = Conformer(c, weights / "encoder.layers", memory)
        self._project = weights.linear(*weights.affine("proj", width, c.width))
        self._frames = memory.slot_state(dtype=torch.int64)

    def __call__(self, slots: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Turns a frame, float32 [B, FRAME_SAMPLES], into the thinker's input and the conformer's own output."""
        frames = self._frames[slots]
        self._frames[slots] = frames + 1
        x = self._subsample(self._mel(slots, samples, frames), frames)
        encoded = self._conformer(x, slots, frames)
        return self._project(encoded), encoded


class _LogMel:
    def __init__(self, c: PerceptionConfig, weights: Weights, memory: Memory) -> None:
        window = weights.buffer("window", torch.hann_window(_WINDOW, periodic=False))
        self._filters = weights.buffer("fb", mel_filters(c.mels, _FFT, _RATE, _RATE / 2)[None])[0].repeat(1, 2)
        # The transform as a product: real parts, then imaginary ones. A graph then needs no FFT plan.
        angles = torch.outer(torch.arange(_FFT // 2 + 1), torch.arange(_WINDOW)).double() * (2 * math.pi / _FFT)
        self._basis = torch.cat([angles.cos(), angles.sin()]).float().to(weights.device) * window
        self._last = memory.slot_state(1)
        self._emphasised = memory.slot_state(_HISTORY)

    def __call__(self, slots: Tensor, samples: Tensor, frames: Tensor) -> Tensor:
        """A frame's log-mel, float32 [B, _COLUMNS, mels]."""
        new = samples.sub(torch.cat([self._last[slots], samples[:, :-1]], 1), alpha=_EMPHASIS)
        self._last[slots] = samples[:, -1:]
        past = self._emphasised[slots]
        # Before its start, a stream is its own mirror image.
        recent = torch.where(frames[:, None] == 0, new[:, 1 : _HALF + 1].flip(1), past[:, -_HALF:])
        signal = torch.cat([past[:, :-_HALF], recent, new], 1)
        self._emphasised[slots] = signal[:, -_HISTORY:]
        windows = signal[:, : _HISTORY + _HALF].unfold(1, _WINDOW, _HOP).contiguous()
        return F.linear(F.linear(windows, self._basis).square_(), self._filters).add_(_LOG_GUARD).log_()


class _Subsampling:
    """Three convolutions of stride 2 take 15 steps to 7, 3 and 1. They are float32, as log-mel values are large."""

    def __init__(self, c: PerceptionConfig, weights: Weights) -> None:
        def conv(index: int, *shape: int) -> tuple[Tensor, Tensor]:
            own = weights / "conv" / index
            return own.exact("weight", c.channels, *shape), own.exact("bias", c.channels)

        self._strided = [conv(index, 1, 3, 3) for index in (0, 2, 5)]
        self._pointwise = [None, *(conv(index, c.channels, 1, 1) for index in (3, 6))]
        # For each input step of each convolution, the frames that a stream must have had for that step to be in it.
        ages = [torch.arange(2 * rate - 2, -1, -1).add(rate - 1) // rate for rate in (8, 4, 2)]
        self._ages = [age[:, None].to(weights.device) for age in ages]
        bins = c.mels
        for _ in self._strided:
            bins = bins // 2 + 1
        self._out = weights.linear(*weights.affine("out", c.width, c.channels * bins))
        self._dtype = weights.precision.dtype

    def __call__(self, mel: Tensor, frames: Tensor) -> Tensor:
        x, frames = mel[:, None], frames.view(-1, 1, 1, 1)
        for strided, pointwise, ages in zip(self._strided, self._pointwise, self._ages, strict=True):
            x = F.conv2d(F.pad(x * (frames >= ages), (2, 1)), *strided, stride=2, groups=x.shape[1])
            x = (F.conv2d(x, *pointwise) if pointwise else x).relu_()
        return self._out(x.flatten(1).to(self._dtype))
