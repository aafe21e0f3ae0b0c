"""Gemma's layers, and the talker's Gemma 3 backbone on pages."""

from collections.abc import Callable

import torch
from torch import Tensor

from antiphon.kernels import paged_attention, rope_write
from antiphon.kernels.feed_forward import Activation, activate, activate_to_fp8
from antiphon.kernels.linear import Linear
from antiphon.kernels.sandwich_norm import Branch, sandwich_norm
from antiphon.model_defs.base.memory import Memory, PagedKV, Span
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.rotary import Rotary, frequencies
from antiphon.model_defs.voicechat.config import GemmaConfig, TalkerConfig

EPS = 1e-6
SCORE_SCALE = 256**-0.5  # whatever the head's size
LOCAL_THETA, GLOBAL_THETA = 1e4, 1e6


def gain(weights: Weights, name: str, width: int) -> Tensor:
    """Loads a norm's gain, which is stored less one. The sum stays float32, as bfloat16 would lose small weights."""
    return weights.exact(f"{name}.weight", width) + 1


class FeedForward:
    """A gated MLP between two norms. The last branch joins the stream only in the next `sandwich_norm`."""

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
            return Linear(torch.cat(parts)) if float32 else weights.layer_linear(torch.cat(parts))

        self._before, self._after = (gain(weights, name, width) for name in norms)
        self._gate_up, self._down = linear(["gate", "up"], mlp_width, width), linear(["down"], width, mlp_width)

    def __call__(self, stream: Tensor, branch: Branch | None) -> tuple[Tensor, Branch]:
        x, stream = sandwich_norm(stream, self._before, EPS, branch, self._gate_up.fp8)
        inner = (activate_to_fp8 if self._down.fp8 else activate)(self._gate_up(x), Activation.GELU_TANH, gated=True)
        return stream, (self._down(inner), self._after)


class Layer:
    """A Gemma layer, apart from attention itself. `norms` names the two around that."""

    def __init__(self, c: GemmaConfig, weights: Weights, norms: tuple[str, str]) -> None:
        attention, inner = weights / "self_attn", c.heads * c.head_dim
        self._before, self._after = (gain(weights, name, c.width) for name in norms)
        self._qkv = weights.layer_linear(torch.cat([attention.get(f"{n}_proj.weight", inner, c.width) for n in "qkv"]))
        self._out = weights.layer_linear(attention.get("o_proj.weight", c.width, inner))
        self._feed_forward = FeedForward(weights, c.width, c.mlp_width)

    def __call__(
        self, stream: Tensor, branch: Branch | None, attend: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Branch]:
        x, stream = sandwich_norm(stream, self._before, EPS, branch, self._qkv.fp8)
        return self._feed_forward(stream, (self._out(attend(self._qkv(x))), self._after))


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
        thetas = {c.window: LOCAL_THETA, 0: GLOBAL_THETA}
        self._rotaries = {window: Rotary(frequencies(theta, g.head_dim), device) for window, theta in thetas.items()}
        self._norm = gain(weights, "norm", g.width)

    def __call__(self, x: Tensor, span: Span) -> Tensor:
        """Runs the layers on [N, branches, width]."""
        tokens, branches, width = x.shape
        rotations = {window: rotary(span.positions) for window, rotary in self._rotaries.items()}

        def attention(index: int) -> Callable[[Tensor], Tensor]:
            pages, window = self.kv.layers[index], self._windows[index]

            def attend(qkv: Tensor) -> Tensor:
                q = rope_write(qkv, span.cells, pages, rotations[window], self._head_norms[index])
                return paged_attention(q, pages, span.layout, window=window).reshape(len(qkv), -1)

            return attend

        x, branch = x.reshape(-1, width), None
        for index, layer in enumerate(self._layers):
            x, branch = layer(x, branch, attention(index))
        return sandwich_norm(x, self._norm, EPS, branch)[0].view(tokens, branches, width)
