"""Gemma's layers, and the talker's Gemma 3 backbone on pages."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels import paged_attention, rms_norm, rope_write
from antiphon.kernels.linear import Linear
from antiphon.kernels.rope import Rotation
from antiphon.model_defs.memory import Memory, PagedKV, Span
from antiphon.model_defs.voicechat.config import GemmaConfig, TalkerConfig
from antiphon.model_defs.weights import Weights

EPS = 1e-6
SCORE_SCALE = 256**-0.5  # whatever the head's size
LOCAL_THETA, GLOBAL_THETA = 1e4, 1e6


def gain(weights: Weights, name: str, width: int) -> Tensor:
    """A norm stores its gain less one. The sum stays float32, as bfloat16 would round small weights away."""
    return weights.exact(f"{name}.weight", width) + 1


def frequencies(theta: float, head_dim: int, device: torch.device) -> Tensor:
    """[head_dim], the first half negated: the cosine and the sine of a multiple are then a `Rotation`."""
    half: Tensor = 1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)
    return torch.cat([-half, half]).to(device)


def rotation(positions: Tensor, frequencies: Tensor) -> Rotation:
    angles = positions[:, None] * frequencies
    return angles.cos(), angles.sin()


class FeedForward:
    """A gated MLP between two norms. The stream is x + residual, both going in and coming out."""

    def __init__(
        self,
        weights: Weights,
        width: int,
        mlp_width: int,
        norms: tuple[str, str] = ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        *,
        float32: bool = False,
    ) -> None:
        def linear(names: list[str], *shape: int) -> Linear:
            get = weights.exact if float32 else weights.get
            parts = [get(f"mlp.{n}_proj.weight", *shape) for n in names]
            return Linear(torch.cat(parts)) if float32 else weights.linear(torch.cat(parts))

        self._before, self._after = (gain(weights, name, width) for name in norms)
        self._gate_up, self._down = linear(["gate", "up"], mlp_width, width), linear(["down"], width, mlp_width)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        x, residual = rms_norm(x, self._before, EPS, residual)
        gate, up = self._gate_up(x).chunk(2, 1)
        return rms_norm(self._down(F.gelu(gate, approximate="tanh").mul_(up)), self._after, EPS)[0], residual


class Layer:
    """All but attention itself. `norms` names the two around it."""

    def __init__(self, c: GemmaConfig, weights: Weights, norms: tuple[str, str]) -> None:
        attention, inner = weights / "self_attn", c.heads * c.head_dim
        self._before, self._after = (gain(weights, name, c.width) for name in norms)
        self._qkv = weights.linear(torch.cat([attention.get(f"{n}_proj.weight", inner, c.width) for n in "qkv"]))
        self._out = weights.linear(attention.get("o_proj.weight", c.width, inner))
        self._feed_forward = FeedForward(weights, c.width, c.mlp_width)

    def __call__(self, x: Tensor, residual: Tensor | None, attend: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        x, residual = rms_norm(x, self._before, EPS, residual)
        x, _ = rms_norm(self._out(attend(self._qkv(x))), self._after, EPS)
        return self._feed_forward(x, residual)


class Backbone:
    """Runs `branches` sequences in step: with guidance, one that has the text and one that has not.

    A page holds their heads side by side, so to attention they are one sequence with that many times the heads.
    """

    def __init__(self, c: TalkerConfig, weights: Weights, memory: Memory, tokens: int, branches: int) -> None:
        g, device = c.backbone, weights.device
        self.kv = PagedKV(
            memory,
            "talker",
            layers=g.layers,
            heads=branches * g.heads,
            head_dim=g.head_dim,
            tokens=tokens,
            dtype=weights.precision.dtype,
        )
        parts = [weights / "layers" / index for index in range(g.layers)]
        self._layers = [Layer(g, part, ("input_layernorm", "post_attention_layernorm")) for part in parts]
        rescale = SCORE_SCALE * g.head_dim**0.5  # paged attention divides by the root of the head's size
        self._head_norms = [
            (gain(part, "self_attn.q_norm", g.head_dim) * rescale, gain(part, "self_attn.k_norm", g.head_dim), EPS)
            for part in parts
        ]
        self._windows = [c.window if (index + 1) % c.global_every else 0 for index in range(g.layers)]
        self._frequencies = {
            c.window: frequencies(LOCAL_THETA, g.head_dim, device),
            0: frequencies(GLOBAL_THETA, g.head_dim, device),
        }
        self._norm = gain(weights, "norm", g.width)
        self._branches, self._head = torch.arange(branches, device=device), (g.heads, g.head_dim)

    def __call__(self, x: Tensor, span: Span) -> Tensor:
        """[N, branches, width] to the same."""
        tokens, branches, width = x.shape
        cells = (span.cells[:, None] * branches + self._branches).flatten()
        positions = span.positions[:, None].expand(-1, branches).flatten()
        rotations = {window: rotation(positions, own) for window, own in self._frequencies.items()}

        def attention(index: int) -> Callable[[Tensor], Tensor]:
            (keys, values), window = self.kv.layers[index], self._windows[index]
            # For the write, each branch of a token is a token of its own.
            split = len(keys), -1, *self._head

            def attend(qkv: Tensor) -> Tensor:
                q = rope_write(
                    qkv, cells, keys.view(split), values.view(split), rotations[window], self._head_norms[index]
                )
                q = q.reshape(tokens, *keys.shape[2:])
                return paged_attention(q, keys, values, span.layout, window=window).view(len(qkv), -1)

            return attend

        x, residual = x.reshape(-1, width), None
        for index, layer in enumerate(self._layers):
            x, residual = layer(x, residual, attention(index))
        return rms_norm(x, self._norm, EPS, residual)[0].view(tokens, branches, width)
