"""Phonemes to the distribution of each one's sound, and to how long each lasts."""

import math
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
from antiphon.model_defs.piper.durations import Durations
from antiphon.model_defs.piper.layers import Conv, Norm, SpeakerBias, length_mask, speaker_inputs

NEAR = 4  # relative positions have embeddings out to this distance


class TextEncoder(Stage):
    """The text stage.

    It maps (ids [N], length, noise counter, speed, speaker) to (means and log deviations [N, 2 * width], frames [N]).
    """

    name = "voice.text"
    prefill = True
    rows_per_token = 32

    def __init__(self, c: VoiceConfig, weights: Weights, setup: Setup) -> None:
        self.max_batch = setup.heavy_batch
        self._config, self._memory = c, setup.memory
        self._embedding = weights.get("enc_p.emb.weight", c.symbols, c.width) * math.sqrt(c.width)
        self._layers = [_Layer(c, weights / "enc_p.encoder", index) for index in range(c.layers)]
        self._prior = Conv(weights, "enc_p.proj", 2 * c.width, c.width)
        self._durations = Durations(c.width, weights / "dp")
        self._speaker_bias = SpeakerBias(c, weights, "dp.cond", c.width)

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros(16, np.int64), 9, 0, 1.0, *speaker_inputs(self._config, 1))]

    def forward(
        self,
        slots: Tensor,
        ids: Tensor,
        lengths: Tensor,
        counters: Tensor,
        speeds: Tensor | None = None,
        speakers: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        c, count = self._config, ids.shape[1]
        mask = length_mask(lengths, count)
        places = torch.arange(count, device=ids.device)
        near = places[:, None] + torch.arange(-NEAR, NEAR + 1, device=ids.device)  # [N, 9] keys beside each query
        exists = (near >= 0) & (near < count)
        x = self._embedding[ids] * mask
        for layer in self._layers:
            x = layer(x, mask, near.clamp(0, count - 1), exists)
        index = torch.arange(2 * count, device=ids.device)
        noise = normal(stream_keys(self._memory, slots, self.name), counters, index).unflatten(1, (count, 2))
        log_frames = self._durations(x, mask, noise * c.duration_noise, self._speaker_bias(speakers))
        frames = (log_frames.exp() * c.length_scale).clamp(max=c.longest_phoneme_frames)
        if speeds is not None:
            frames /= speeds[:, None]
        return self._prior(x), frames.ceil().nan_to_num(0, posinf=0).long()  # a padding row's speed is 0


class _Layer:
    def __init__(self, c: VoiceConfig, weights: Weights, index: int) -> None:
        attention, mlp = weights / "attn_layers" / index, weights / "ffn_layers" / index
        self._qkv = [Conv(attention, f"conv_{name}", c.width, c.width) for name in "qkv"]
        self._out = Conv(attention, "conv_o", c.width, c.width)
        self._near_keys = attention.get("emb_rel_k", 1, 2 * NEAR + 1, c.head_dim)[0].T
        self._near_values = attention.get("emb_rel_v", 1, 2 * NEAR + 1, c.head_dim)[0]
        self._up = Conv(mlp, "conv_1", c.mlp_width, c.width, 3)
        self._down = Conv(mlp, "conv_2", c.width, c.mlp_width, 3)
        self._norms = [Norm(weights / f"norm_layers_{number}" / index, c.width) for number in (1, 2)]
        self._head_dim = c.head_dim

    def __call__(self, x: Tensor, mask: Tensor, near: Tensor, exists: Tensor) -> Tensor:
        q, k, v = (project(x).unflatten(2, (-1, self._head_dim)).transpose(1, 2) for project in self._qkv)
        q = q * self._head_dim**-0.5
        near = near.expand(*q.shape[:2], -1, -1)
        scores = (q @ k.transpose(2, 3)).scatter_add_(3, near, (q @ self._near_keys) * exists)
        shares = scores.add_((mask[:, None, None, :, 0] - 1) * 1e9).softmax(3)
        mixed = shares @ v + (shares.gather(3, near) * exists) @ self._near_values
        x = self._norms[0](x + self._out(mixed.transpose(1, 2).flatten(2))) * mask
        return self._norms[1](x + self._down(self._up(x).relu_().mul_(mask))) * mask
