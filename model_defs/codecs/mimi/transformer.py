"""The transformer on each side of the quantiser, with its window as a ring in the slot."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels import pack_conv, stream_conv
from antiphon.kernels.modulated_norm import modulated_norm
from antiphon.kernels.ring_attention import RingStep, ring_attention, rotate_pairs
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.codecs.mimi.config import FRAME_STEPS, ROPE_BASE, Config
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.conv_stack import as_product
from antiphon.scheduler.pages import SCRATCH

_EPS = 1e-5


class _Layer:
    def __init__(self, weights: Weights, config: Config, memory: Memory, dtype: torch.dtype) -> None:
        def matrix(name: str, *shape: int) -> Tensor:
            return weights.get(name, *shape).to(dtype)

        width = config.width
        self.norm1, self.norm2 = weights.affine("norm1", width), weights.affine("norm2", width)
        self.scale1, self.scale2 = (weights.get(f"layer_scale_{index}.scale", width) for index in (1, 2))
        self.qkv = weights.linear(matrix("self_attn.in_proj_weight", 3 * width, width))
        self.out = weights.linear(matrix("self_attn.out_proj.weight", width, width))
        # As a convolution of one tap, which takes its GELU along.
        self.up = as_product(pack_conv(matrix("linear1.weight", config.hidden, width)[..., None], None))
        self.down = weights.linear(matrix("linear2.weight", width, config.hidden))
        self.ring = memory.slot_state(config.window, 2, config.heads, width // config.heads, dtype=dtype, fill=None)


class Transformer:
    """Mimi's transformer. A frame's two steps are written before either attends, so the first sees one key fewer.

    The products and the ring are in `dtype`, and the residual stream is float32.
    """

    def __init__(self, weights: Weights, config: Config, memory: Memory, hidden_keys: int, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._layers = [
            _Layer(weights / f"transformer.layers.{n}", config, memory, dtype) for n in range(config.layers)
        ]
        self._heads, self._window, self._span = config.heads, config.window, config.window - hidden_keys
        dim = config.width // config.heads
        self._frequencies = (torch.arange(dim // 2) * (-2 * math.log(ROPE_BASE) / dim)).exp().to(memory.device)
        self._unit = torch.ones_like(self._frequencies)
        self._steps = torch.arange(FRAME_STEPS, device=memory.device)
        self._positions = memory.slot_state(dtype=torch.int64)

    def advance(self, slots: Tensor) -> RingStep:
        """Makes room for a frame. Scratch stays at position 0, so that padding reads no ring."""
        starts = self._positions.index_select(0, slots)
        self._positions.index_copy_(0, slots, (starts + FRAME_STEPS) * (slots != SCRATCH))
        return RingStep(slots, starts, self._turns(starts[:, None] + self._steps), self._window, self._span)

    def __call__(self, x: Tensor, step: RingStep) -> Tensor:
        """Transforms one frame of each row, [B, 2, width]."""
        return self._run(x, step.slots, lambda qkv, ring: ring_attention(qkv, ring, step))

    def whole(self, x: Tensor) -> Tensor:
        """Transforms a stream from its start, [1, T, width], masked as the ring would be. It touches no slot."""
        key = torch.arange(x.shape[1], device=x.device)
        query, turns = key[:, None], self._turns(key)[:, None, None]
        seen = (key <= query) & (key >= query - query % FRAME_STEPS + FRAME_STEPS - self._span)

        def attend(qkv: Tensor, _: Tensor) -> Tensor:
            q, k = rotate_pairs(qkv[:, :, :2], turns).permute(2, 0, 3, 1, 4)
            return F.scaled_dot_product_attention(q, k, qkv[:, :, 2].transpose(1, 2), seen).transpose(1, 2).flatten(2)

        return self._run(x, key[:1], attend)

    def _turns(self, positions: Tensor) -> Tensor:
        return torch.polar(self._unit, positions[..., None] * self._frequencies)

    def _run(self, x: Tensor, slots: Tensor, attend: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        gated = None
        for layer in self._layers:
            normed, x = modulated_norm(x, layer.norm1, _EPS, gated, self._dtype)
            mixed = attend(layer.qkv(normed).unflatten(2, (3, self._heads, -1)), layer.ring)
            normed, x = modulated_norm(x, layer.norm2, _EPS, (layer.scale1, layer.out(mixed)), self._dtype)
            gated = layer.scale2, layer.down(stream_conv(normed, layer.up, None, slots, gelu=True))
        return x if gated is None else torch.addcmul(x, *gated)
