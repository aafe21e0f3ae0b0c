"""Layers over a whole phrase, channels last: [B, T, C]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.piper.config import VoiceConfig


class Conv:
    """A zero-padded convolution as one matrix product, which needs no plan for each new length of phrase."""

    def __init__(self, weights: Weights, name: str, outputs: int, inputs: int, size: int = 1) -> None:
        weight, self._bias = weights.affine(name, outputs, inputs, size)
        self._weight = weight.transpose(1, 2).flatten(1).contiguous()
        self._size = size

    def __call__(self, x: Tensor) -> Tensor:
        if self._size > 1:
            padded = F.pad(x, (0, 0, self._size // 2, self._size // 2)).flatten(1)
            x = padded.unfold(1, self._size * x.shape[2], x.shape[2]).contiguous()
        return F.linear(x, self._weight, self._bias)


class Norm:
    def __init__(self, weights: Weights, width: int) -> None:
        self._affine = weights.get("gamma", width), weights.get("beta", width)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self._affine)


class SpeakerBias:
    """What each speaker adds to a layer's output: a projection of its embedding, computed once at load."""

    def __init__(self, c: VoiceConfig, weights: Weights, name: str, outputs: int) -> None:
        self._table = None
        if c.speakers > 1:
            embeddings = weights.get("emb_g.weight", c.speakers, c.speaker_width)
            self._table = Conv(weights, name, outputs, c.speaker_width)(embeddings[:, None])

    def __call__(self, speakers: Tensor | None) -> Tensor | None:
        """The bias of each row, [B, 1, outputs], or None for a voice with one speaker."""
        return None if self._table is None else self._table[speakers]


def speaker_inputs(c: VoiceConfig, speaker: int) -> tuple[int, ...]:
    """The last inputs of every stage call. The stages of a voice with one speaker take none."""
    return (speaker,) if c.speakers > 1 else ()


def length_mask(lengths: Tensor, steps: int) -> Tensor:
    """A mask, [B, steps, 1], that is one inside each row's length, and zero in its padding."""
    return (torch.arange(steps, device=lengths.device) < lengths[:, None]).float()[..., None]
