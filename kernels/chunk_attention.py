"""Attention of a chunk of frames over itself and a cache, for a flow-matching transformer. The sums are float32."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.modulated_norm import Affine
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.layer_norm import layer_normed
from antiphon.kernels.support.triton_api import jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import tuned

_HEAD_EPS = 1e-5


@dataclass(frozen=True, eq=False)
class Chunk:
    """Each row's frames and their cells in the cache. Make a new one each step: it caches what the layers share."""

    lanes: Tensor  # int64 [R]: the row's part of the cache
    counts: Tensor  # int64 [R]: its frames, at least 1. The rest of the row is padding
    lengths: Tensor  # int64 [R]: the leading cells of its lane that are in use
    cells: Tensor  # int64 [R, T]: the cell that each frame replaces. A row names none twice
    capacity: int  # cells in a lane

    @cached_property
    def mask(self) -> Tensor:
        """The additive attention mask, [R, 1, 1, capacity + T]."""
        key = torch.arange(self.capacity + self.cells.shape[1], device=self.cells.device)
        unused = (key >= self.lengths[:, None]) & (key < self.capacity)
        hidden = unused | (key >= self.capacity + self.counts[:, None])
        return torch.where(hidden, -torch.inf, 0.0)[:, None, None]

    @cached_property
    def writes(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows, frames and cells to store. Padding repeats its row's last frame, which keeps the shape fixed."""
        rows, frames = (torch.arange(size, device=self.cells.device) for size in self.cells.shape)
        frames = torch.minimum(frames, self.counts[:, None] - 1)
        return rows[:, None], frames, self.cells.gather(1, frames)


@checked("cache")
def chunk_attention(qkv: Tensor, q_norm: Affine, k_norm: Affine, cache: Tensor, chunk: Chunk) -> Tensor:
    """Attends from `qkv` [R, T, 3, H, D] over its chunk and its lane of `cache` [S, 2, H, cells, D], to [R, T, H * D].

    Queries and keys get a LayerNorm per head, and no position. Afterwards the chunk's keys and values are stored,
    rounded to the cache's dtype. The products are in `qkv`'s dtype. Unused cells and padding frames must be finite.
    """
    if not use_triton(qkv):
        return chunk_attention_reference(qkv, q_norm, k_norm, cache, chunk)
    if not cache[0].is_contiguous():
        raise ValueError("each lane of the cache must be contiguous")
    rows, frames, _, heads, dim = qkv.shape
    out = qkv.new_empty((rows, frames, heads * dim))
    _attend[(rows, heads)](
        *(qkv.contiguous(), *q_norm, *k_norm, cache),
        *(part.contiguous() for part in (chunk.lanes, chunk.counts, chunk.lengths, chunk.cells)),
        *(out, frames, cache.stride(0), _HEAD_EPS),
        HEADS=heads,
        DIM=dim,
        CELLS=cache.shape[3],
        BLOCK_DIM=max(next_power_of_2(dim), 16),
    )
    return out


def chunk_attention_reference(qkv: Tensor, q_norm: Affine, k_norm: Affine, cache: Tensor, chunk: Chunk) -> Tensor:
    q, k, v = qkv.float().unbind(2)
    q = F.layer_norm(q, q.shape[-1:], *q_norm, _HEAD_EPS)
    fresh = torch.stack((F.layer_norm(k, k.shape[-1:], *k_norm, _HEAD_EPS), v), 2)  # [R, T, 2, H, D]
    window = torch.cat((cache.index_select(0, chunk.lanes), fresh.permute(0, 2, 3, 1, 4)), 3)
    out = F.scaled_dot_product_attention(q.transpose(1, 2), window[:, 0], window[:, 1], chunk.mask)
    rows, frames, cells = chunk.writes
    cache[chunk.lanes[:, None], :, :, cells] = fresh[rows, frames].to(cache.dtype)
    return out.transpose(1, 2).flatten(2).to(qkv.dtype)


@jit()
def _absorb(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, seen: tl.tensor, peak: tl.tensor, mass: tl.tensor, mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds one tile of keys to a running softmax. At least one of them is `seen`."""
    scores = tl.where(seen[None, :], tl.dot(q, tl.trans(k), input_precision="tf32x3"), float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="tf32x3")
    return higher, mass * fade + tl.sum(weights, 1), mixed


@jit()
def _head_normed(
    source: tl.tensor,
    inside: tl.tensor,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    column: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    return layer_normed(tl.load(source, inside, 0.0).to(tl.float32), gain_ptr, shift_ptr, column, eps, DIM)


@tuned(  # the scratch slot's cache says nothing of a real one's length, so it cannot be timed
    BLOCK_FRAMES=(64,),
    BLOCK_KEYS=lambda s: (64 if s["qkv_ptr"].element_size() == 2 else 16,),
    num_warps=lambda s: (2 * s["qkv_ptr"].element_size(),),
    num_stages=(2,),
)
@jit(varying=["lanes_ptr", "counts_ptr", "lengths_ptr", "cells_ptr", "frames"])
def _attend(
    qkv_ptr: tl.tensor,
    q_gain_ptr: tl.tensor,
    q_shift_ptr: tl.tensor,
    k_gain_ptr: tl.tensor,
    k_shift_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    lanes_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    cells_ptr: tl.tensor,
    out_ptr: tl.tensor,
    frames: tl.tensor,
    lane_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_FRAMES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Attends with one head of one row, and then stores the chunk: no other program reads its part of the cache."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    width: tl.constexpr = HEADS * DIM
    operand: tl.constexpr = qkv_ptr.dtype.element_ty
    column = tl.arange(0, BLOCK_DIM)[None, :]
    own = qkv_ptr + row * frames * 3 * width + head * DIM
    past = cache_ptr + tl.load(lanes_ptr + row) * lane_stride + head * CELLS * DIM
    length, count = tl.load(lengths_ptr + row).to(tl.int32), tl.load(counts_ptr + row).to(tl.int32)

    for start in range(0, frames, BLOCK_FRAMES):  # one turn, except for a whole voice
        frame = start + tl.arange(0, BLOCK_FRAMES)[:, None]
        asked = (frame < frames) & (column < DIM)
        q = _head_normed(own + frame * 3 * width + column, asked, q_gain_ptr, q_shift_ptr, column, eps, DIM)
        q = (q * DIM**-0.5).to(operand)
        peak = tl.full((BLOCK_FRAMES,), float("-inf"), tl.float32)
        mass = tl.zeros((BLOCK_FRAMES,), tl.float32)
        mixed = tl.zeros((BLOCK_FRAMES, BLOCK_DIM), tl.float32)
        for base in range(0, length, BLOCK_KEYS):
            key = base + tl.arange(0, BLOCK_KEYS)
            at, inside = key[:, None] * DIM + column, (key[:, None] < length) & (column < DIM)
            k = tl.load(past + at, inside, 0.0).to(operand)
            v = tl.load(past + CELLS * width + at, inside, 0.0).to(operand)
            peak, mass, mixed = _absorb(q, k, v, key < length, peak, mass, mixed)
        for base in range(0, count, BLOCK_KEYS):
            key = base + tl.arange(0, BLOCK_KEYS)
            at, inside = key[:, None] * 3 * width + column, (key[:, None] < count) & (column < DIM)
            k = _head_normed(own + width + at, inside, k_gain_ptr, k_shift_ptr, column, eps, DIM).to(operand)
            v = tl.load(own + 2 * width + at, inside, 0.0)
            peak, mass, mixed = _absorb(q, k, v, key < count, peak, mass, mixed)
        tl.store(out_ptr + row * frames * width + head * DIM + (frame * width + column), mixed / mass[:, None], asked)

    tl.debug_barrier()  # one thread replaces a cell that another has read
    for base in range(0, count, BLOCK_KEYS):
        new = base + tl.arange(0, BLOCK_KEYS)[:, None]
        source, real = own + (new * 3 * width + column), (new < count) & (column < DIM)
        target = past + (tl.load(cells_ptr + row * frames + new, new < count, 0).to(tl.int32) * DIM + column)
        tl.store(target, _head_normed(source + width, real, k_gain_ptr, k_shift_ptr, column, eps, DIM), real)
        tl.store(target + CELLS * width, tl.load(source + 2 * width, real, 0.0), real)
