"""Codes at 25 Hz to a rough mel at 50 Hz. A chunk attends to all of itself and to the cache, by relative position."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels import pack_conv
from antiphon.kernels.modulated_norm import modulated_norm
from antiphon.model_defs.codecs.token2wav.caches import SPARE_FRAMES, Caches, Edge, Progress, twice
from antiphon.model_defs.codecs.token2wav.config import CODES, FRAMES_PER_CODE, LOOKAHEAD_CODES, MELS, FlowConfig
from antiphon.model_defs.codecs.token2wav.layers import Gated, joined, narrowed
from antiphon.model_defs.loading.weights import Weights

_BLOCK_EPS = 1e-12


class Encoder:
    """The flow's encoder. Products and the output are in `dtype`, and the residual stream is float32."""

    def __init__(self, c: FlowConfig, weights: Weights, dtype: torch.dtype) -> None:
        self._dtype = dtype
        width, own = c.encoder_width, weights / "encoder"
        # What the first layer makes of a code depends on nothing else.
        self._codes = _Entry(own / "embed", width, torch.float32)(weights.get("input_embedding.weight", CODES, width))
        weight, bias = own.affine("pre_lookahead_layer.conv1", width, width, LOOKAHEAD_CODES + 1)
        self._ahead = narrowed((weight.flatten(1), bias), dtype)
        self._behind = pack_conv(*own.affine("pre_lookahead_layer.conv2", width, width, 3)).multiplying_in(dtype)
        self._code_blocks = _Stack(c, own / "encoders", c.code_blocks, FRAMES_PER_CODE, dtype)
        smooth = pack_conv(*own.affine("up_layer.conv", width, width, 2 * FRAMES_PER_CODE + 1))
        self._smooth = smooth.multiplying_in(dtype)
        self._frame_entry = _Entry(own / "up_embed", width, dtype)
        self._frame_blocks = _Stack(c, own / "up_encoders", c.frame_blocks, 1, dtype)
        self._norm = own.affine("after_norm", width)
        self._out = narrowed(weights.affine("encoder_proj", MELS, width), dtype)

    def __call__(self, codes: Tensor, known: Tensor, caches: Caches, at: Progress) -> Tensor:
        """Encodes codes [B, N + lookahead] to [B, 2N, MELS]. Past its first `known` codes, a row sees zeros ahead."""
        unknown = torch.arange(codes.shape[1], device=codes.device) >= known[:, None]
        x = F.embedding(codes, self._codes).masked_fill_(unknown[..., None], 0)
        ahead = F.leaky_relu(F.linear(x.to(self._dtype).unfold(1, LOOKAHEAD_CODES + 1, 1).flatten(2), *self._ahead))
        edge = Edge(at.slots, at.counts // FRAMES_PER_CODE, self._behind.reach)
        x = edge.convolve(ahead, self._behind, caches.code_edge, residual=x[:, :-LOOKAHEAD_CODES])
        x, gated = self._code_blocks(x, caches.code_attention, at)
        x = torch.addcmul(x, *gated)
        x = Edge(at.slots, at.counts, self._smooth.reach).convolve(twice(x, 1), self._smooth, caches.frame_edge)
        x, gated = self._frame_blocks(self._frame_entry(x), caches.frame_attention, at)
        return F.linear(modulated_norm(x, self._norm, 1e-5, gated, self._dtype)[0], *self._out)


class _Entry:
    def __init__(self, weights: Weights, width: int, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._linear = narrowed(weights.affine("out.0", width, width), dtype)
        gain, shift = weights.affine("out.1", width)
        self._norm = gain * math.sqrt(width), shift * math.sqrt(width)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(F.linear(x.to(self._dtype), *self._linear).float(), x.shape[-1:], *self._norm)


class _View(NamedTuple):
    """What a stack's blocks share. The K keys are the cache's cells and then the chunk."""

    slots: Tensor
    hidden: Tensor  # [B, 1, 1, K]
    span: slice  # of the table of distances
    distances: Tensor  # [B, H, T, K], as indices into that span
    survivors: tuple[Tensor, Tensor]  # rows, and keys


class _Stack:
    """Blocks at one rate: an entry spans `stride` frames."""

    def __init__(self, c: FlowConfig, weights: Weights, count: int, stride: int, dtype: torch.dtype) -> None:
        self._stride, self._heads = stride, c.encoder_heads
        self._longest = c.prompt_codes * FRAMES_PER_CODE // stride  # no chunk is longer than the longest voice
        distances = torch.arange(-self._longest, 2 * self._longest + SPARE_FRAMES // stride)
        rates = torch.exp(torch.arange(0, c.encoder_width, 2) * (-math.log(10_000) / c.encoder_width))
        angles = distances[:, None] * rates
        waves = torch.stack((angles.sin(), angles.cos()), 2).flatten(1).to(weights.device)
        self._blocks = [_Block(c, weights / index, waves, dtype) for index in range(count)]

    def __call__(self, x: Tensor, cache: Tensor, at: Progress) -> tuple[Tensor, Gated]:
        """Returns the residual stream, and the last branch, which is yet to be added to it."""
        rows, steps, cells = len(x), x.shape[1], cache.shape[2]
        cached, counts = at.cached[:, None] // self._stride, at.counts[:, None] // self._stride
        key = torch.arange(cells + steps, device=x.device)
        hidden = torch.where(key < cells, key >= cached, key >= cells + counts)
        lead = torch.where(key < cells, cached - key, cells - key)  # of the chunk's first query over each key
        distances = (lead[:, None] + key[:steps, None] + steps).clamp_min(0)  # only hidden keys are clamped
        view = _View(
            at.slots,
            hidden[:, None, None],
            slice(self._longest - steps, self._longest + cells + steps),
            distances[:, None].expand(-1, self._heads, -1, -1),
            (torch.arange(rows, device=x.device)[:, None], at.encoder_survivors(self._stride, cells)),
        )
        gated = None
        for block, own in zip(self._blocks, cache.unbind(1), strict=True):
            x, gated = block(x, gated, own, view)
        assert gated
        return x, gated


class _Block:
    def __init__(self, c: FlowConfig, weights: Weights, waves: Tensor, dtype: torch.dtype) -> None:
        width, attention = c.encoder_width, weights / "self_attn"
        self._dtype, self._heads = dtype, (c.encoder_heads, width // c.encoder_heads)
        self._gate = waves.new_ones(width)
        self._attention_norm = weights.affine("norm_mha", width)
        # The query comes twice, with the biases for content and for distance. Scaling it keeps float16 scores small.
        (weight, bias), scale = attention.affine("linear_q", width, width), self._heads[1] ** -0.5
        biases = [bias + attention.get(f"pos_bias_{name}", *self._heads).flatten() for name in "uv"]
        self._queries = narrowed(joined(*((weight * scale, own * scale) for own in biases)), dtype)
        self._kv = narrowed(joined(*(attention.affine(f"linear_{name}", width, width) for name in "kv")), dtype)
        table = F.linear(waves, attention.get("linear_pos.weight", width, width)).to(dtype)
        self._table = table.unflatten(1, self._heads).transpose(0, 1).contiguous()  # [H, distances, D]
        self._out = narrowed(attention.affine("linear_out", width, width), dtype)
        self._mlp_norm = weights.affine("norm_ff", width)
        self._up = narrowed(weights.affine("feed_forward.w_1", c.encoder_hidden, width), dtype)
        self._down = narrowed(weights.affine("feed_forward.w_2", width, c.encoder_hidden), dtype)

    def __call__(self, x: Tensor, gated: Gated | None, cache: Tensor, view: _View) -> tuple[Tensor, Gated]:
        y, x = modulated_norm(x, self._attention_norm, _BLOCK_EPS, gated, self._dtype)
        for_content, for_distance = F.linear(y, *self._queries).unflatten(2, (2, *self._heads)).permute(2, 0, 3, 1, 4)
        window = torch.cat((cache[view.slots], F.linear(y, *self._kv)), 1)
        cache[view.slots] = window[view.survivors]
        k, v = window.unflatten(2, (2, *self._heads)).permute(2, 0, 3, 1, 4)
        by_distance = torch.einsum("bhtd,hnd->bhtn", for_distance, self._table[:, view.span])
        scores = for_content @ k.mT + by_distance.gather(3, view.distances)
        shares = scores.masked_fill_(view.hidden, -torch.inf).softmax(3)
        y = F.linear((shares @ v).transpose(1, 2).flatten(2), *self._out)
        y, x = modulated_norm(x, self._mlp_norm, _BLOCK_EPS, (self._gate, y), self._dtype)
        return x, (self._gate, F.linear(F.silu(F.linear(y, *self._up)), *self._down))
