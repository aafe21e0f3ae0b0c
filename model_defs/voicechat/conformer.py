"""The layers of NeMo's cache-aware conformer, one frame at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.conformer import EPS, gated_conv, relative_attention
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.voicechat.config import PerceptionConfig


class Conformer:
    def __init__(self, c: PerceptionConfig, weights: Weights, memory: Memory) -> None:
        keys, dtype = c.past_frames + 1, weights.precision.dtype
        angles = torch.arange(keys)[:, None] * 1e4 ** (torch.arange(0, c.width, 2) / -c.width)
        distances = torch.stack([angles.sin(), angles.cos()], 2).flatten(1).to(weights.device)
        rings = memory.slot_state(c.layers, keys, 2, c.heads, c.width // c.heads, dtype=dtype)
        tails = memory.slot_state(c.layers, c.taps, c.width, dtype=dtype)
        self._layers = [_Layer(c, weights / i, distances, rings[:, i], tails[:, i]) for i in range(c.layers)]

    def __call__(self, x: Tensor, slots: Tensor, frames: Tensor) -> Tensor:
        """Runs the layers on one frame. It overwrites x."""
        for layer in self._layers:
            x = layer(x, slots, frames)
        return x


class _Norm:
    def __init__(self, weights: Weights, name: str, width: int) -> None:
        self._gain, self._bias = weights.affine(name, width)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self._gain.shape, self._gain, self._bias, EPS)


class _HalfStep:
    def __init__(self, c: PerceptionConfig, weights: Weights, name: str) -> None:
        self._norm = _Norm(weights, f"norm_{name}", c.width)
        self._up = weights.linear(weights.get(f"{name}.linear1.weight", c.mlp_width, c.width))
        self._down = weights.residual(weights.get(f"{name}.linear2.weight", c.width, c.mlp_width) / 2)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(x, F.silu(self._up(self._norm(x))))


class _Layer:
    def __init__(self, c: PerceptionConfig, weights: Weights, distances: Tensor, ring: Tensor, tail: Tensor) -> None:
        width, head = c.width, (c.heads, c.width // c.heads)
        attention, conv = weights / "self_attn", weights / "conv"
        self._ring, self._tail = ring, tail
        self._first, self._second = _HalfStep(c, weights, "feed_forward1"), _HalfStep(c, weights, "feed_forward2")
        self._norms = [_Norm(weights, f"norm_{name}", width) for name in ("self_att", "conv", "out")]

        self._qkv = weights.linear(torch.cat([attention.get(f"linear_{n}.weight", width, width) for n in "qkv"]))
        self._positions = F.linear(distances, attention.exact("linear_pos.weight", width, width)).unflatten(1, head)
        self._biases = torch.stack([attention.exact(f"pos_bias_{name}", *head) for name in "uv"])
        self._out = weights.residual(attention.get("linear_out.weight", width, width))

        self._widen = weights.linear(conv.get("pointwise_conv1.weight", 2 * width, width, 1)[..., 0])
        self._taps = conv.exact("depthwise_conv.weight", width, 1, c.taps)[:, 0].T.flip(0).contiguous()
        # A LayerNorm, despite its name.
        self._conv_norm = torch.stack([conv.exact(f"batch_norm.{name}", width) for name in ("weight", "bias")])
        self._mix = weights.residual(conv.get("pointwise_conv2.weight", width, width, 1)[..., 0])

    def __call__(self, x: Tensor, slots: Tensor, frames: Tensor) -> Tensor:
        before_attention, before_conv, after = self._norms
        x = self._first(x)
        qkv = self._qkv(before_attention(x))
        self._out(x, relative_attention(qkv, self._ring, slots, frames, self._positions, self._biases))
        self._mix(x, gated_conv(self._widen(before_conv(x)), self._tail, slots, frames, self._taps, self._conv_norm))
        return after(self._second(x))
