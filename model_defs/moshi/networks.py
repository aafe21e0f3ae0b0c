"""The temporal transformer, which steps once a frame, and the depth transformer, which steps once a codebook."""

from collections.abc import Callable

import torch
from torch import Tensor

from antiphon.kernels.depth_attention import depth_attention
from antiphon.kernels.feed_forward import Activation, activate
from antiphon.kernels.linear import Linear
from antiphon.model_defs.base.memory import PagedKV
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.moshi.config import CODEBOOKS, CODES, STREAMS, Config
from antiphon.model_defs.networks.llama import Layer, Llama, LlamaConfig


class Temporal:
    def __init__(self, c: LlamaConfig, weights: Weights, kv: PagedKV, window: int) -> None:
        layers = [_temporal_layer(c, weights / "transformer.layers" / index) for index in range(c.layers)]
        self.llama = Llama(c, layers, _gain(c, weights, "out_norm"), kv, window)
        self.head = weights.linear(weights.get("text_linear.weight", c.vocabulary - 1, c.width))
        tables = [weights.get(f"emb.{index}.weight", CODES + 1, c.width) for index in range(STREAMS - 1)]
        self._table = torch.cat([weights.get("text_emb.weight", c.vocabulary, c.width), *tables])
        starts = [0, *range(c.vocabulary, len(self._table), CODES + 1)]
        self._starts = torch.tensor(starts, device=weights.device)

    def embed(self, rows: Tensor) -> Tensor:
        """Embeds a token of each stream, [N, STREAMS], to [N, width]."""
        return self._table[rows + self._starts].sum(1)


class Depth:
    """The depth transformer, which has weights of its own for each step."""

    def __init__(self, config: Config, weights: Weights) -> None:
        c, outer, steps = config.depth, config.temporal, range(CODEBOOKS)
        layers = [_depth_layers(config, weights / "depformer.layers" / index) for index in range(c.layers)]
        self._steps = list(zip(*layers, strict=True))
        inputs = [weights.get(f"depformer_in.{step}.weight", c.width, outer.width) for step in steps]
        self._inputs = weights.linear(torch.cat(inputs))
        self._tables = [weights.get("depformer_text_emb.weight", outer.vocabulary, c.width)]
        self._tables += [weights.get(f"depformer_emb.{step}.weight", CODES + 1, c.width) for step in steps[:-1]]
        self.heads = [weights.linear(weights.get(f"linears.{step}.weight", CODES, c.width)) for step in steps]
        self._c = c

    def __call__(self, hidden: Tensor, token: Tensor, choose: Callable[[int, Tensor], Tensor]) -> list[Tensor]:
        """The codes that follow a text token. `choose(step, logits)` gives each."""
        c, codes = self._c, []
        caches = hidden.new_empty(c.layers, len(hidden), CODEBOOKS, 2, c.heads, c.head_dim)
        inputs = self._inputs(hidden).chunk(CODEBOOKS, 1)
        for step, layers in enumerate(self._steps):
            x = self._tables[step][token].add_(inputs[step])
            for layer, cache in zip(layers, caches, strict=True):
                layer(x, cache, step)
            codes.append(token := choose(step, self.heads[step](x)))
        return codes


class _DepthLayer:
    """A layer in six launches, with no norm: each gain is in the next matrix, and the next kernel divides."""

    def __init__(self, c: LlamaConfig, weights: Weights, step: int, qkv: Tensor, out: Tensor) -> None:
        def after(norm: str, matrix: Tensor) -> Linear:
            return weights.linear((matrix * weights.exact(f"{norm}.alpha", 1, 1, c.width)[0]).to(matrix.dtype))

        gate_up, down = _gating(c, weights / "gating" / step)
        self._qkv, self._out = after("norm1", qkv), weights.residual(out.clone())
        self._gate_up, self._down = after("norm2", gate_up), weights.residual(down)
        self._eps = c.eps

    def __call__(self, x: Tensor, cache: Tensor, step: int) -> None:
        """Applies the layer to x, in place."""
        self._out(x, depth_attention(self._qkv(x), cache, step, (x, self._eps)))
        self._down(x, activate(self._gate_up(x), Activation.SILU, gated=True, unnormed=(x, self._eps)))


def _temporal_layer(c: LlamaConfig, weights: Weights) -> Layer:
    qkv = weights.get("self_attn.in_proj_weight", 3 * c.width, c.width)
    # It was trained to rotate neighbouring channels of a head together, and we rotate its two halves.
    qk = qkv[: 2 * c.width].view(2 * c.heads, c.head_dim // 2, 2, c.width).transpose(1, 2).flatten(0, 2)
    out = weights.get("self_attn.out_proj.weight", c.width, c.width)
    gate_up, down = _gating(c, weights / "gating")
    return Layer(
        _gain(c, weights, "norm1"),
        weights.layer_linear(torch.cat([qk, qkv[2 * c.width :]])),
        weights.layer_linear(out),
        _gain(c, weights, "norm2"),
        weights.layer_linear(gate_up),
        weights.layer_linear(down),
        c.eps,
    )


def _depth_layers(config: Config, weights: Weights) -> list[_DepthLayer]:
    c, stored = config.depth, config.stored_steps
    qkv = weights.get("self_attn.in_proj_weight", stored * 3 * c.width, c.width).chunk(stored)
    out = weights.get("self_attn.out_proj.weight", stored * c.width, c.width).chunk(stored)
    return [_DepthLayer(c, weights, step, qkv[step], out[step]) for step in range(CODEBOOKS)]


def _gating(c: LlamaConfig, weights: Weights) -> tuple[Tensor, Tensor]:
    gate_up = weights.get("linear_in.weight", 2 * c.mlp_width, c.width)
    return gate_up, weights.get("linear_out.weight", c.width, c.mlp_width)


def _gain(c: LlamaConfig, weights: Weights, name: str) -> Tensor:
    return weights.get(f"{name}.alpha", 1, 1, c.width).flatten()
