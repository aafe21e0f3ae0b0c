"""A second of audio to ten embeddings: the streaming mel, Whisper's encoder over its own pages, and the projector."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.model_defs.base.memory import Memory, PagedKV
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.minicpm_o.config import Config
from antiphon.model_defs.networks import whisper

UNIT_SAMPLES = whisper.RATE
UNIT_FRAMES = 50  # of the encoder
UNIT_EMBEDDINGS = 10
CACHED_UNITS = 29  # at most. Then the encoder's cache is emptied, and its positions start again

_HALF_WINDOW = whisper.FFT // 2
_LEAD_SAMPLES = 2 * whisper.HOP + _HALF_WINDOW  # read by the two columns of context before a unit's own
_DELAY_SAMPLES = 560  # the silence that the reference puts before the first unit
_UNREAD_SAMPLES = 80  # the end of each unit, which the reference leaves for the next
_PEAK_UNITS = 32


class StreamingMel:
    """The log-mel of a stream, a unit at a time.

    The reference takes the mel of its whole buffer for each unit. All that old audio decides is the floor, 8 below
    the buffer's peak, so this keeps only the peak of each unit.
    """

    def __init__(self, mels: int, memory: Memory) -> None:
        self.log_mel = whisper.LogMel(mels, memory.device)
        self._past = memory.slot_state(_LEAD_SAMPLES + _DELAY_SAMPLES)
        self._peaks = memory.slot_state(_PEAK_UNITS, 2, fill=None)  # within the buffer, and at its start
        self._ring = torch.arange(_PEAK_UNITS, device=memory.device)

    def __call__(self, slots: Tensor, samples: Tensor, unit: Tensor) -> Tensor:
        """The unit's 100 columns, with two of context on each side: [B, mels, 104]."""
        window = torch.cat([self._past[slots], samples[:, :-_UNREAD_SAMPLES]], 1)
        self._past[slots] = samples[:, -self._past.shape[1] :]
        levels = self.log_mel.levels(F.pad(window, (0, _HALF_WINDOW - whisper.HOP), "reflect"))
        columns = levels.amax(1)
        start = window[:, _LEAD_SAMPLES : _LEAD_SAMPLES + whisper.HOP + _HALF_WINDOW]
        reflected = self.log_mel.levels(F.pad(start, (_HALF_WINDOW, 0), "reflect")).amax((1, 2))
        peaks = columns[:, 2:102].amax(1), columns[:, 4:102].amax(1).maximum(reflected)
        self._peaks[slots, unit % _PEAK_UNITS] = torch.stack(peaks, 1)

        oldest = ((unit - 19) // 10 * 10).clamp_min(0)[:, None]  # at 30 s, the buffer drops its first 10
        units = unit[:, None] - (unit[:, None] - self._ring) % _PEAK_UNITS
        within, at_start = self._peaks[slots].unbind(2)
        kept = torch.where(units == oldest, at_start, within).masked_fill(units < oldest, -torch.inf)
        floor = (torch.cat([kept, columns[:, 102:]], 1).amax(1) - 8).masked_fill(unit < 4, -10)  # fixed below 5 s
        return (levels[:, :, :104].maximum(floor[:, None, None]) + 4) / 4


class Ear(Stage):
    """The audio encoder's stage. It leaves each unit's embeddings in `heard`, for the thinker."""

    name = "ear"
    graphed = True

    def __init__(self, config: Config, weights: Weights, setup: Setup) -> None:
        c, width, dtype = config.ear, config.thinker.width, setup.precision.dtype
        shape: dict[str, Any] = {"layers": c.encoder_layers, "heads": c.heads, "head_dim": c.width // c.heads}
        self.kv = PagedKV(
            setup.memory, "ear's cache", **shape, tokens=CACHED_UNITS * UNIT_FRAMES, dtype=dtype, causal=False
        )
        self.heard = setup.memory.slot_state(UNIT_EMBEDDINGS, width, dtype=dtype, fill=None)
        self.mel = StreamingMel(c.mels, setup.memory)
        self._encoder = whisper.Encoder(c, weights / "apm")
        self._first = weights.linear(*weights.affine("audio_projection_layer.linear1", width, c.width))
        self._second = weights.linear(*weights.affine("audio_projection_layer.linear2", width, width))

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros(UNIT_SAMPLES, np.float32), 1, UNIT_FRAMES)]

    def forward(self, slots: Tensor, samples: Tensor, unit: Tensor, kept: Tensor) -> Tensor:
        """Encodes a unit. `unit` counts them from 0, and `kept` frames of the earlier ones are in the pages."""
        self.kv.lengths[slots] = kept
        frames = self._encoder.stream(self.mel(slots, samples, unit), unit == 0, self.kv, slots)
        self.heard[slots] = self._project(frames)
        return unit

    def whole(self, samples: Tensor) -> Tensor:
        """The embeddings of a clip of up to 30 s, apart from any session. Each second sees itself and those before."""
        samples = samples[: len(samples) - len(samples) % (UNIT_SAMPLES // UNIT_EMBEDDINGS)]
        mel = self.mel.log_mel(F.pad(samples, (0, whisper.FFT))[None])[:, :, : len(samples) // whisper.HOP]
        seconds = torch.arange(mel.shape[2] // 2, device=mel.device) // UNIT_FRAMES
        return self._project(self._encoder(mel, seconds <= seconds[:, None]))[0]

    def _project(self, frames: Tensor) -> Tensor:
        """Pools and projects frames. The reference pools last, but the second layer is linear, so this saves work."""
        pooled = self._first(frames).relu_().unflatten(1, (-1, UNIT_FRAMES // UNIT_EMBEDDINGS)).mean(2)
        return self._second(pooled)
