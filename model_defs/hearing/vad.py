"""Silero's voice activity detector, with its recurrent state in slots."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.loading.checkpoint import GENERATED
from antiphon.model_defs.loading.weights import Weights, safetensors_loaders
from antiphon.scheduler.errors import WeightsError

FRAME_SAMPLES = 512  # 32 ms at 16 kHz
FRAME_SECONDS = 0.032
LIVE_FRAMES = 2  # in a call, from a live microphone
BACKLOG_FRAMES = 32  # from a recording, or when a live session is behind
_CONTEXT = 64  # samples before each frame
_SILENT_PEAK = 1e-4  # three steps of 16-bit PCM
_STEPS = 4  # of the spectrum, in a frame
_CONVS = ((129, 128, 1), (128, 64, 2), (64, 64, 2), (64, 128, 1))  # inputs, outputs, stride


class VoiceActivity(Stage):
    """The stage that gives the probability of speech in each frame of [frames, FRAME_SAMPLES]."""

    name = "vad"
    graphed = True

    def __init__(self, source: str, memory: Memory, live_frames: int = LIVE_FRAMES) -> None:
        self.block_frames = live_frames, BACKLOG_FRAMES  # the sizes of a call
        loaders = None if source in GENERATED else safetensors_loaders(packaged_file())
        weights = Weights(source, loaders, memory.device, Precision.FLOAT32)
        self.trained = bool(loaders)  # noise cannot judge, so any sound counts as speech
        self._basis = weights.get("stft_conv.weight", 258, 1, 256)[:, 0]
        self._convs, steps = [], _STEPS
        for number, (inputs, outputs, stride) in enumerate(_CONVS, 1):
            self._convs.append(_dense(*weights.affine(f"conv{number}", outputs, inputs, 3), stride, steps))
            steps = -(-steps // stride)
        self._input = weights.get("lstm_cell.weight_ih", 512, 128)
        self._recurrent = weights.get("lstm_cell.weight_hh", 512, 128).T
        self._bias = weights.get("lstm_cell.bias_ih", 512) + weights.get("lstm_cell.bias_hh", 512)
        weight, bias = weights.affine("final_conv", 1, 128, 1)
        self._final = weight[..., 0], bias
        weights.finish()
        self._context = memory.slot_state(_CONTEXT)
        self._hidden = memory.slot_state(128)
        self._cell = memory.slot_state(128)

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros((frames, FRAME_SAMPLES), np.float32),) for frames in self.block_frames]

    @property
    def live_calls_per_second(self) -> float:
        return 1 / (FRAME_SECONDS * self.block_frames[0])

    def forward(self, slots: Tensor, audio: Tensor) -> Tensor:
        joined = torch.cat([self._context[slots], audio.flatten(1)], 1)
        self._context[slots] = joined[:, -_CONTEXT:]
        x = F.pad(joined.unfold(1, _CONTEXT + FRAME_SAMPLES, FRAME_SAMPLES), (0, 64), "reflect").flatten(0, 1)
        real, imaginary = F.linear(x.unfold(1, 256, 128), self._basis).chunk(2, 2)
        x = torch.hypot(real, imaginary).flatten(1)
        for weight, bias in self._convs:
            x = F.linear(x, weight, bias).relu_()
        drives = F.linear(x.view(len(slots), -1, 128), self._input, self._bias)
        hidden, cell, states = self._hidden[slots], self._cell[slots], []
        for drive in drives.unbind(1):
            gates = torch.addmm(drive, hidden, self._recurrent)
            enter, keep, _, show = gates.sigmoid().chunk(4, 1)
            cell = torch.addcmul(keep * cell, enter, gates[:, 256:384].tanh())
            hidden = show * cell.tanh()
            states.append(hidden)
        self._hidden[slots], self._cell[slots] = hidden, cell
        probabilities = F.linear(torch.stack(states, 1).relu_(), *self._final)[..., 0].sigmoid()
        return probabilities * (audio.abs().amax(2) > _SILENT_PEAK)


def _dense(weight: Tensor, bias: Tensor, stride: int, steps: int) -> tuple[Tensor, Tensor]:
    """A padded convolution as one matrix over all of its few steps: a product is much cheaper to start."""
    outputs, inputs, _ = weight.shape
    matrix = weight.new_zeros(-(-steps // stride), outputs, steps + 2, inputs)
    for step, rows in enumerate(matrix):
        rows[:, step * stride : step * stride + 3] = weight.transpose(1, 2)
    return matrix[:, :, 1:-1].reshape(-1, steps * inputs), bias.repeat(len(matrix))


def packaged_file() -> Path:
    spec = find_spec("silero_vad")  # not imported: that would set torch's thread count to 1 for the whole process
    if not spec or not spec.origin:
        raise WeightsError("voice activity needs the weights in the silero-vad package, which is not installed")
    return Path(spec.origin).parent / "data" / "silero_vad_16k.safetensors"
