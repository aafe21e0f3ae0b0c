"""Noise to mel: a diffusion transformer, and the guided Euler steps through it. Each step has caches of its own."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.chunk_attention import Chunk, chunk_attention
from antiphon.kernels.gelu_linear import gelu_linear
from antiphon.kernels.guided_euler import guided_euler
from antiphon.kernels.modulated_norm import Affine, modulated_norm
from antiphon.kernels.normed_taps import normed_taps
from antiphon.model_defs.codecs.token2wav.caches import Caches, Progress
from antiphon.model_defs.codecs.token2wav.config import MELS, FlowConfig
from antiphon.model_defs.codecs.token2wav.layers import Gated, joined, narrowed
from antiphon.model_defs.loading.weights import Weights

_EPS = 1e-6
_TIME_WAVES = 128
_CONV_SIZE = 3


class _Modulation(NamedTuple):
    """The modulation vectors of one branch at one Euler step."""

    affine: Affine
    gate: Tensor


class Dit:
    """The transformer and its solver. Products are in `dtype`; the residual stream and the mel are float32.

    The times are fixed, so all that depends on time alone is worked out at load, and its weights are let go.
    """

    def __init__(self, c: FlowConfig, weights: Weights, dtype: torch.dtype) -> None:
        self._dtype = dtype
        times = 1 - torch.cos(torch.linspace(0, 1, c.steps + 1) * (math.pi / 2))
        self._dts: list[float] = times.diff().tolist()
        self._guidance = c.guidance
        angles = 1000 * times[:-1, None] * torch.exp(-math.log(10_000) * torch.arange(_TIME_WAVES) / _TIME_WAVES)
        waves = torch.cat((angles.cos(), angles.sin()), 1).to(weights.device)
        clock = F.silu(F.linear(waves, *weights.affine("t_embedder.mlp.0", c.width, 2 * _TIME_WAVES)))
        clock = F.silu(F.linear(clock, *weights.affine("t_embedder.mlp.2", c.width, c.width)))

        weight, self._in_bias = weights.affine("in_proj", c.width, 4 * MELS)
        self._in_noisy, self._in_condition = weight[:, :MELS].contiguous(), weight[:, MELS:].contiguous()
        self._blocks = [_Block(c, weights / "blocks" / index, clock, dtype) for index in range(c.blocks)]
        last = F.linear(clock, *weights.affine("final_layer.adaLN_modulation.1", 2 * c.width, c.width))
        self._last_norms = [(1 + scale, shift) for shift, scale in last.unflatten(1, (2, -1))]
        self._out = narrowed(weights.affine("final_layer.linear", MELS, c.width), dtype)

    def __call__(self, x: Tensor, condition: Tensor, caches: Caches, at: Progress) -> Tensor:
        """Solves from noise [B, T, MELS]. `condition` is [B, T, 3 * MELS]: the encoding, the speaker, a known mel."""
        chunk = at.dit_chunk(x.shape[1], caches.dit_attention.shape[-2])
        attention, edges = caches.dit_attention.flatten(0, 1), caches.dit_edges.flatten(0, 1)
        guided = F.linear(condition.float(), self._in_condition, self._in_bias)
        fixed = torch.stack((guided, self._in_bias.expand_as(guided)), 1)
        for step, dt in enumerate(self._dts):
            stream, gated = (fixed + F.linear(x, self._in_noisy)[:, None]).flatten(0, 1), None
            for index, block in enumerate(self._blocks):
                stream, gated = block(stream, gated, step, attention[:, step, index], edges[:, step, index], chunk)
            y, _ = modulated_norm(stream, self._last_norms[step], _EPS, gated, self._dtype)
            x = guided_euler(x, F.linear(y, *self._out), self._guidance, dt)
        return x


class _Block:
    def __init__(self, c: FlowConfig, weights: Weights, clock: Tensor, dtype: torch.dtype) -> None:
        self._dtype = dtype
        inner = c.heads * c.head_dim
        self._heads = 3, c.heads, c.head_dim
        self._qkv = narrowed(joined(*(weights.affine(f"attn.to_{name}", inner, c.width) for name in "qkv")), dtype)
        self._q_norm, self._k_norm = (weights.affine(f"attn.{name}_norm", c.head_dim) for name in "qk")
        self._out = narrowed(weights.affine("attn.proj", c.width, inner), dtype)
        convs = [weights.affine(f"conv.block.{n}", c.width, c.width, _CONV_SIZE) for n in (1, 6)]
        self._convs = [narrowed((weight.mT.flatten(1), bias), dtype) for weight, bias in convs]  # over `normed_taps`
        self._conv_norm = weights.affine("conv.block.3", c.width)
        self._up = narrowed(weights.affine("mlp.fc1", c.hidden, c.width), dtype)
        self._down = narrowed(weights.affine("mlp.fc2", c.width, c.hidden), dtype)
        vectors = F.linear(clock, *weights.affine("adaLN_modulation.1", 9 * c.width, c.width))
        self._modulations = [
            [_Modulation((1 + scale, shift), gate) for shift, scale, gate in step]
            for step in vectors.unflatten(1, (3, 3, -1))
        ]

    def __call__(
        self, x: Tensor, gated: Gated | None, step: int, cache: Tensor, edges: Tensor, chunk: Chunk
    ) -> tuple[Tensor, Gated]:
        attention, mlp, conv = self._modulations[step]  # stored in another order than they run in
        y, x = modulated_norm(x, attention.affine, _EPS, gated, self._dtype)
        qkv = F.linear(y, *self._qkv).unflatten(2, self._heads)
        y = F.linear(chunk_attention(qkv, self._q_norm, self._k_norm, cache, chunk), *self._out)

        y, x = normed_taps(x, conv.affine, _EPS, edges[:, 0], chunk, (attention.gate, y))
        y = F.linear(y, *self._convs[0])
        y, _ = normed_taps(y, self._conv_norm, 1e-5, edges[:, 1], chunk, mish=True)
        y = F.linear(y, *self._convs[1])

        y, x = modulated_norm(x, mlp.affine, _EPS, (conv.gate, y), self._dtype)
        return x, (mlp.gate, F.linear(gelu_linear(y, *self._up), *self._down))
