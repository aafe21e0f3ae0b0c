"""The temporal transformer, which steps once a frame, and the depth transformer, which steps once a codebook."""

from collections.abc import Callable

import torch
from torch import Tensor

from antiphon.model_defs.llama import Layer, Llama, LlamaConfig
from antiphon.model_defs.memory import PagedKV, RowPages
from antiphon.model_defs.moshi.config import CODEBOOKS, CODES, STREAMS, Config
from antiphon.model_defs.weights import Weights

MOST_ROWS = 512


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
        """[N, STREAMS] to [N, width]."""
        return self._table[rows + self._starts].sum(1)


class Depth:
    """Each step has weights of its own."""

    def __init__(self, config: Config, weights: Weights) -> None:
        c, outer, steps = config.depth, config.temporal, range(CODEBOOKS)
        layers = [_depth_layers(config, weights / "depformer.layers" / index) for index in range(c.layers)]
        self._steps = list(zip(*layers, strict=True))
        inputs = [weights.get(f"depformer_in.{step}.weight", c.width, outer.width) for step in steps]
        self._inputs = weights.linear(torch.cat(inputs))
        self._tables = [weights.get("depformer_text_emb.weight", outer.vocabulary, c.width)]
        self._tables += [weights.get(f"depformer_emb.{step}.weight", CODES + 1, c.width) for step in steps[:-1]]
        self.heads = [weights.linear(weights.get(f"linears.{step}.weight", CODES, c.width)) for step in steps]
        self._pages, self._c = RowPages(MOST_ROWS, CODEBOOKS, weights.device), c

    def __call__(self, hidden: Tensor, token: Tensor, choose: Callable[[int, Tensor], Tensor]) -> list[Tensor]:
        """The codes that follow a text token. `choose(step, logits)` gives each."""
        count, codes = len(hidden), []
        cache = self._pages.allocate(hidden, self._c.layers, self._c.heads, self._c.head_dim)
        inputs = self._inputs(hidden).view(count, CODEBOOKS, -1).transpose(0, 1).contiguous()
        for step, layers in enumerate(self._steps):
            x, residual, span = inputs[step], self._tables[step][token], self._pages.span(count, step)
            for layer, pages in zip(layers, cache, strict=True):
                x, residual = layer(x, residual, pages, span)
            codes.append(token := choose(step, self.heads[step](x + residual)))
        return codes


def _temporal_layer(c: LlamaConfig, weights: Weights) -> Layer:
    qkv = weights.get("self_attn.in_proj_weight", 3 * c.width, c.width)
    # It was trained to rotate neighbouring channels of a head together, and we rotate its two halves.
    qk = qkv[: 2 * c.width].view(2 * c.heads, c.head_dim // 2, 2, c.width).transpose(1, 2).flatten(0, 2)
    out = weights.get("self_attn.out_proj.weight", c.width, c.width)
    return _layer(c, weights, torch.cat([qk, qkv[2 * c.width :]]), out, "gating")


def _depth_layers(config: Config, weights: Weights) -> list[Layer]:
    c, stored = config.depth, config.stored_steps
    qkv = weights.get("self_attn.in_proj_weight", stored * 3 * c.width, c.width).chunk(stored)
    out = weights.get("self_attn.out_proj.weight", stored * c.width, c.width).chunk(stored)
    return [_layer(c, weights, qkv[step].clone(), out[step].clone(), f"gating.{step}") for step in range(CODEBOOKS)]


def _layer(c: LlamaConfig, weights: Weights, qkv: Tensor, out: Tensor, mlp: str) -> Layer:
    return Layer(
        _gain(c, weights, "norm1"),
        weights.linear(qkv),
        weights.linear(out),
        _gain(c, weights, "norm2"),
        weights.linear(weights.get(f"{mlp}.linear_in.weight", 2 * c.mlp_width, c.width)),
        weights.linear(weights.get(f"{mlp}.linear_out.weight", c.width, c.mlp_width)),
        c.eps,
    )


def _gain(c: LlamaConfig, weights: Weights, name: str) -> Tensor:
    return weights.get(f"{name}.alpha", 1, 1, c.width).flatten()
