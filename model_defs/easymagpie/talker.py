"""One step: a text token, the last phoneme and the last row of codes in; the next phoneme and row out."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels import sample
from antiphon.kernels.depth_attention import depth_attention
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.base.sampler import EVERY_RULE, stream_keys, token_mask
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.easymagpie.config import SPECIAL_CODES, Config
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.nemotron import Nemotron

ABSENT = -1  # a channel that adds nothing


class Lead(Stage):
    """The stage of a step before the speech, which draws no codes. Its input is a token for each channel's columns."""

    name = "talker.lead"
    graphed = True

    def __init__(self, c: Config, weights: Weights, code_tables: list[Tensor], setup: Setup, tokens: int) -> None:
        p, width, dtype = c.phonemes, c.backbone.width, setup.precision.dtype
        self.backbone = Nemotron(c.backbone, weights / "decoder", setup, "talker", tokens)
        # One table for all channels, each a mean of its columns. Row 0 is zeros.
        tables = [weights.get("text_embedding.weight", c.texts, width)]
        tables += [weights.get(f"phoneme_embeddings.{n}.weight", p.size, width) / p.stack for n in range(p.stack)]
        tables += [(table / c.columns).to(dtype) for table in code_tables]
        self._table = torch.cat([tables[0].new_zeros(1, width), *tables])
        self._starts = torch.tensor(np.cumsum([1, *map(len, tables[:-1])]), device=setup.device)
        self._head = weights.linear(*weights.affine("phoneme_final_proj", p.stack * p.size, width)) if p.stack else None
        self._phonemes = p

    def embed(self, tokens: Tensor) -> Tensor:
        """Embeds the first columns of the channels, or all of them."""
        return self._table[(tokens + self._starts[: tokens.shape[1]]) * (tokens != ABSENT)].sum(1)

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros(len(self._starts), np.int64), 20)]

    def forward(self, slots: Tensor, tokens: Tensor, position: Tensor) -> Tensor:
        return self.advance(slots, tokens, position)[1]

    def advance(self, slots: Tensor, tokens: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """Steps the backbone. Returns the hidden state, and the phonemes, which are chosen greedily."""
        p, kv = self._phonemes, self.backbone.kv
        kv.lengths[slots] = position
        hidden = self.backbone(self.embed(tokens), kv.append(slots, (1,) * len(slots)))
        if not self._head:
            return hidden, tokens[:, :1]
        logits = self._head(hidden).view(len(slots), p.stack, p.size)
        phonemes = logits.argmax(2)
        if p.confidence:
            unsure = (logits.float().softmax(2).amax(2) < p.confidence).any(1) & (phonemes != p.eos).all(1)
            phonemes.masked_fill_(unsure[:, None], p.unknown)
        return hidden, phonemes


class Talker(Stage):
    """The stage of a whole step, in which a small transformer draws the row's codes, one after another."""

    name = "talker"
    graphed = True

    def __init__(self, c: Config, weights: Weights, setup: Setup, tokens: int) -> None:
        size, width, dtype = c.codes + SPECIAL_CODES, c.local_width, setup.precision.dtype
        tables = [weights.exact(f"audio_embeddings.{n}.weight", size, c.code_width) for n in range(c.columns)]
        if audio_in := _projection(weights, "audio_in_projection", c.backbone.width, c.code_width):
            tables = [F.linear(table, *audio_in) for table in tables]
        self.lead = Lead(c, weights, tables, setup, tokens)

        # Projections between widths, and the positions, are folded into the tables and the heads.
        into = _projection(weights, "local_transformer_in_projection", width, c.backbone.width)
        back = _projection(weights, "local_transformer_audio_out_projection", c.code_width, width)
        positions = weights.exact("local_transformer.position_embeddings.weight", c.columns + 2, width)
        self._into = into and weights.linear(*(part.to(dtype) for part in into))
        self._first = positions[0].to(dtype)
        tables = [F.linear(table, *into) if into else table for table in tables[:-1]]
        self._tables = [(table + positions[1 + n]).to(dtype) for n, table in enumerate(tables)]
        self.heads = []
        for n in range(c.columns):
            own = weights / "local_transformer_out_projections" / n
            weight, bias = own.exact("weight", size, c.code_width), own.exact("bias", size)
            weight, bias = (weight @ back[0], weight @ back[1] + bias) if back else (weight, bias)
            self.heads.append(weights.linear(weight.to(dtype), bias.to(dtype)))
        self._layers = [_Layer(width, weights / "local_transformer.layers" / n) for n in range(c.local_layers)]

        special = set(range(c.codes, size))
        self._banned = torch.stack([token_mask(size, ids, setup.device) for ids in (special, special - {c.audio_eos})])
        self._cache_shape = c.columns, 2, c.local_heads, width // c.local_heads
        self._counting = torch.arange(max(self.max_batch, c.columns), device=setup.device)
        self._memory = setup.memory

    def examples(self) -> list[tuple[Any, ...]]:
        return [(*self.lead.examples()[0], 0, 0, np.array(EVERY_RULE, np.float32))]

    def forward(
        self, slots: Tensor, tokens: Tensor, position: Tensor, drawn: Tensor, may_end: Tensor, settings: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Runs a step. `drawn` counts the rows of this response, for the noise. EOS is masked unless `may_end` is 1."""
        hidden, phonemes = self.lead.advance(slots, tokens, position)
        x, count, columns = (self._into(hidden) if self._into else hidden) + self._first, len(slots), len(self.heads)
        caches = x.new_empty(len(self._layers), count, *self._cache_shape)
        keys, counters = stream_keys(self._memory, slots, self.name), drawn * columns + self._counting[:columns, None]
        banned, row = self._banned[may_end], list[Tensor]()
        for column, head in enumerate(self.heads):
            x = self._tables[column - 1][row[-1]] if row else x
            for layer, cache in zip(self._layers, caches, strict=True):
                layer(x, cache, column)
            row.append(sample(head(x), self._counting[:count], settings, keys, counters[column], banned=banned))
        return phonemes, torch.stack(row, 1)


class _Layer:
    def __init__(self, width: int, weights: Weights) -> None:
        self._norms = weights.get("norm_self.weight", width), weights.get("norm_pos_ff.weight", width)
        self._qkv = weights.linear(weights.get("self_attention.qkv_net.weight", 3 * width, width))
        self._out = weights.residual(weights.get("self_attention.o_net.weight", width, width))
        self._up = weights.linear(weights.get("pos_ff.proj.conv.weight", 4 * width, width, 1)[..., 0])
        self._down = weights.residual(weights.get("pos_ff.o_net.conv.weight", width, 4 * width, 1)[..., 0])

    def __call__(self, x: Tensor, cache: Tensor, column: int) -> None:
        """Applies the layer to x, in place."""
        self._out(x, depth_attention(self._qkv(F.layer_norm(x, x.shape[1:], self._norms[0])), cache, column))
        self._down(x, F.gelu(self._up(F.layer_norm(x, x.shape[1:], self._norms[1])), approximate="tanh"))


def _projection(weights: Weights, name: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor] | None:
    """Loads a projection. A checkpoint has none between equal widths."""
    if outputs == inputs:
        return None
    return weights.exact(f"{name}.weight", outputs, inputs), weights.exact(f"{name}.bias", outputs)
