"""The temporal transformer, which steps once a frame, and the depth transformer, which steps once a codebook."""

from collections.abc import Callable

import torch
from torch import Tensor

from antiphon.kernels import PageLayout
from antiphon.model_defs.llama import Layer, Llama, LlamaConfig
from antiphon.model_defs.memory import PagedKV, Span
from antiphon.model_defs.moshi.config import CODEBOOKS, CODES, STREAMS, Config
from antiphon.model_defs.weights import Weights
from antiphon.scheduler.pages import PAGE_TOKENS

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
    """Each step has weights of its own. Its keys last for one frame, in a page for each row of the batch."""

    def __init__(self, config: Config, weights: Weights) -> None:
        c, outer, steps = config.depth, config.temporal, range(CODEBOOKS)
        layers = [_depth_layers(config, weights / "depformer.layers" / index) for index in range(c.layers)]
        self._steps = list(zip(*layers, strict=True))
        inputs = [weights.get(f"depformer_in.{step}.weight", c.width, outer.width) for step in steps]
        self._inputs = weights.linear(torch.cat(inputs))
        self._tables = [weights.get("depformer_text_emb.weight", outer.vocabulary, c.width)]
        self._tables += [weights.get(f"depformer_emb.{step}.weight", CODES + 1, c.width) for step in steps[:-1]]
        self.heads = [weights.linear(weights.get(f"linears.{step}.weight", CODES, c.width)) for step in steps]
        self._page = (PAGE_TOKENS, c.heads, c.head_dim)

        rows, depths = torch.arange(MOST_ROWS + 1), torch.arange(CODEBOOKS)[:, None]
        self._rows = rows.int().to(weights.device)
        self._cells = (rows[:-1] * PAGE_TOKENS + depths).to(weights.device)
        self._lengths = (depths + 1).repeat(1, MOST_ROWS).int().to(weights.device)

    def __call__(self, hidden: Tensor, token: Tensor, choose: Callable[[int, Tensor], Tensor]) -> list[Tensor]:
        """The codes that follow a text token. `choose(step, logits)` gives each."""
        count, codes = len(hidden), []
        cache = hidden.new_zeros(len(self._steps[0]), 2, count, *self._page)
        inputs = self._inputs(hidden).view(count, CODEBOOKS, -1).transpose(0, 1).contiguous()
        for step, layers in enumerate(self._steps):
            rows, lengths = self._rows[: count + 1], self._lengths[step, :count]
            span = Span(lengths, self._cells[step, :count], PageLayout(rows[:-1, None], lengths, rows, (1,) * count))
            x, residual = inputs[step], self._tables[step][token]
            for layer, (keys, values) in zip(layers, cache, strict=True):
                x, residual = layer(x, residual, (keys, values), span)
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
