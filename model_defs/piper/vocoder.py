"""HiFi-GAN as a stream. Each layer keeps its edge in the slot and runs late by its padding, so nothing is redone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels import ConvWeight, Live, pack_conv, pack_conv_transpose, stream_conv, stream_delay
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.piper.config import VoiceConfig
from antiphon.model_defs.piper.layers import SpeakerBias, speaker_inputs

_SLOPE = 0.1

Place = tuple[Tensor, Tensor, Tensor]  # per row: the slot, the chunk's first frame in its phrase, the phrase's frames


class Vocoder(Stage):
    """The vocoder's stage: (latents [T, width], first frame, total frames, speaker) to T * hop samples.

    They come `lag_samples` late. What lies outside the phrase reads as zero, so a new phrase needs no reset, and its
    ends are exact. Products, state and what passes between layers are in the precision's `codec_dtype`.
    """

    name = "voice.vocoder"
    graphed = True

    def __init__(self, c: VoiceConfig, weights: Weights, setup: Setup) -> None:
        self._speaker_bias = SpeakerBias(c, weights, "dec.cond", c.vocoder_width)
        weights, width = weights / "dec", c.vocoder_width
        self.max_batch = setup.heavy_batch
        # A CPU pays for every padded frame. A GPU pays for every shape: in graphs, and in batches that split.
        self.chunk_frames = range(16, 129, 16) if setup.device.type == "cpu" else (32, 64, 128)
        self._config, self._dtype = c, setup.precision.codec_dtype
        self._first = _Conv(setup, pack_conv(*weights.affine("conv_pre", width, c.width, 7)), rate=1, lag=0)
        self._levels: list[tuple[_Conv, list[_Branch]]] = []
        rate, lag, share = 1, self._first.lag, 1.0
        for level, (size, stride) in enumerate(c.upsamples):
            weight = weights.get(f"ups.{level}.weight", width, width // 2, size) * share
            packed = pack_conv_transpose(weight, weights.get(f"ups.{level}.bias", width // 2), stride)
            up = _Conv(setup, packed, rate, lag)
            width, rate, lag = width // 2, rate * stride, lag * stride + (size - stride) // 2
            delays = [size // 2 * (sum(dilations) + c.paired * len(dilations)) for size, dilations in c.branches]
            branches = []
            for index, (shape, delay) in enumerate(zip(c.branches, delays, strict=True)):
                block = weights / "resblocks" / (level * len(delays) + index)
                branches.append(_Branch(setup, block, width, *shape, c.paired, rate, lag, wait=max(delays) - delay))
            self._levels.append((up, branches))
            lag += max(delays)
            share = 1 / len(branches)  # their mean: leaky ReLU lets the factor pass into the next weight
        self._last = _Conv(setup, pack_conv(weights.get("conv_post.weight", 1, width, 7) * share, None), rate, lag)
        self.hop_samples, self.lag_samples = rate, self._last.lag

    def examples(self) -> list[tuple[Any, ...]]:
        """Inputs from the middle of a phrase, where a chunk reads its history."""
        width, speaker = self._config.width, speaker_inputs(self._config, 1)
        return [(np.zeros((frames, width), np.float32), frames, 3 * frames, *speaker) for frames in self.chunk_frames]

    def forward(
        self, slots: Tensor, latents: Tensor, first: Tensor, frames: Tensor, speakers: Tensor | None = None
    ) -> Tensor:
        place = slots, first.int(), frames.int()
        x = self._first(latents.to(self._dtype), place)
        if (bias := self._speaker_bias(speakers)) is not None:
            x += bias
        for up, branches in self._levels:
            upsampled, total = up(x, place, slope=_SLOPE), None
            for branch in branches:
                x = total = branch(upsampled, place, total)
        return self._last(x, place, slope=0.01, tanh=True, dtype=torch.float32)[..., 0]


class _Conv:
    """A streaming convolution.

    Its input has `rate` steps a frame and is `lag` behind. `wait` adds delay, to line up.
    """

    def __init__(self, setup: Setup, weight: ConvWeight, rate: int, lag: int, wait: int = 0) -> None:
        self.centre = weight.reach // 2
        self.lag = lag + self.centre + wait  # of its output, if it does not upsample
        dtype = setup.precision.codec_dtype
        self._weight, self._rate, self._input_lag = weight.multiplying_in(dtype), rate, lag
        self._state = setup.memory.slot_state(weight.reach + wait, weight.inputs, dtype=dtype, fill=None)

    def __call__(self, x: Tensor, place: Place, **fused: Any) -> Tensor:
        slots, first, frames = place
        live = Live(first, frames, self._rate, self._input_lag)
        return stream_conv(x, self._weight, self._state, slots, live=live, **fused)


class _Branch:
    """A chain of residual steps. It adds its result to the `total` of the branches before it."""

    def __init__(
        self,
        setup: Setup,
        weights: Weights,
        width: int,
        size: int,
        dilations: tuple[int, ...],
        paired: bool,
        rate: int,
        lag: int,
        wait: int,
    ) -> None:
        self._steps: list[tuple[_Conv, tuple[_Conv, Tensor] | None]] = []
        dtype = setup.precision.codec_dtype
        for index, dilation in enumerate(dilations):
            affine = weights.affine(f"{'convs1' if paired else 'convs'}.{index}", width, width, size)
            last = dilated = _Conv(setup, pack_conv(*affine, dilation), rate, lag, wait)
            pair = None
            if paired:
                last = _Conv(
                    setup, pack_conv(*weights.affine(f"convs2.{index}", width, width, size)), rate, dilated.lag
                )
                pair = last, setup.memory.slot_state(last.lag - lag, width, dtype=dtype, fill=None)
            self._steps.append((dilated, pair))
            lag, wait = last.lag, 0

    def __call__(self, x: Tensor, place: Place, total: Tensor | None) -> Tensor:
        for number, (dilated, pair) in enumerate(self._steps, 1):
            extra = total if number == len(self._steps) else None
            if pair is None:
                x = dilated(x, place, slope=_SLOPE, skip=dilated.centre, residual=extra)
            else:
                plain, line = pair
                residual = stream_delay(x, line, place[0])
                residual = residual if extra is None else residual + extra
                x = plain(dilated(x, place, slope=_SLOPE), place, slope=_SLOPE, residual=residual)
        return x
