"""Draws each frame from its phoneme's distribution, and carries it through VITS's flow to the vocoder's input."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels import normal
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.base.sampler import stream_keys
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.piper.config import VoiceConfig
from antiphon.model_defs.piper.layers import Conv, SpeakerBias, length_mask, speaker_inputs

_SIZE = 5
_COUPLINGS = (6, 4, 2, 0)


class Flow(Stage):
    """The flow's stage: (prior [T, 2 * width], length, first frame, noise counter, speaker) to latents [T, width].

    It keeps no state: a window gives exact frames except within `reach` of a cut.
    """

    name = "voice.flow"

    def __init__(self, c: VoiceConfig, weights: Weights, setup: Setup) -> None:
        self.max_batch = setup.heavy_batch
        self.reach = len(_COUPLINGS) * c.flow_layers * (_SIZE // 2)
        self._config, self._memory = c, setup.memory
        self._couplings = [_Coupling(c, weights / "flow.flows" / index) for index in _COUPLINGS]
        self._speaker_biases = [
            SpeakerBias(c, weights, f"flow.flows.{index}.enc.cond_layer", 2 * c.width * c.flow_layers)
            for index in _COUPLINGS
        ]

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros((16, 2 * self._config.width), np.float32), 9, 0, 0, *speaker_inputs(self._config, 1))]

    def forward(
        self,
        slots: Tensor,
        prior: Tensor,
        lengths: Tensor,
        first: Tensor,
        counters: Tensor,
        speakers: Tensor | None = None,
    ) -> Tensor:
        means, log_deviations = prior.chunk(2, 2)
        _, frames, width = means.shape
        index = first[:, None] * width + torch.arange(frames * width, device=prior.device)
        noise = normal(stream_keys(self._memory, slots, self.name), counters, index).view(means.shape)
        z = torch.addcmul(means, noise, log_deviations.exp(), value=self._config.noise)
        mask = length_mask(lengths, frames)
        for coupling, speaker_bias in zip(self._couplings, self._speaker_biases, strict=True):
            z = z.flip(2)
            z[..., width // 2 :] -= coupling(z[..., : width // 2], mask, speaker_bias(speakers))
        return z


class _Coupling:
    """A WaveNet that reads one half of the channels and shifts the other."""

    def __init__(self, c: VoiceConfig, weights: Weights) -> None:
        self._pre = Conv(weights, "pre", c.width, c.width // 2)
        self._post = Conv(weights, "post", c.width // 2, c.width)
        self._layers = []
        for index in range(c.flow_layers):
            outputs = c.width if index == c.flow_layers - 1 else 2 * c.width  # the last has no residual half
            gated = Conv(weights, f"enc.in_layers.{index}", 2 * c.width, c.width, _SIZE)
            self._layers.append((gated, Conv(weights, f"enc.res_skip_layers.{index}", outputs, c.width)))

    def __call__(self, x: Tensor, mask: Tensor, speaker_bias: Tensor | None) -> Tensor:
        x = self._pre(x)
        width, total = x.shape[2], torch.zeros_like(x)
        for index, (gated, split) in enumerate(self._layers):
            y = gated(x.mul_(mask))
            if speaker_bias is not None:
                y += speaker_bias.chunk(len(self._layers), 2)[index]
            signal, gate = y.chunk(2, 2)
            y = split(signal.tanh().mul_(gate.sigmoid()))
            total += y[..., -width:]
            if y.shape[2] > width:
                x += y[..., :width]
        return self._post(total)
