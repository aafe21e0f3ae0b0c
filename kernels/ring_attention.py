"""Attention of a few new steps over a short ring in the slot, with their rotation and their write.

The inputs and the ring may be float16. The arithmetic is float32.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.triton_api import jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import tuned


@dataclass(frozen=True, eq=False)
class RingStep:
    """The cells of the ring for each row's T new steps. Make a new one each call: it caches what the layers share."""

    slots: Tensor  # int64 [B]
    starts: Tensor  # int64 [B]: the position of the first new step
    turns: Tensor  # complex64 [B, T, D / 2]: each step's rotation of a head's adjacent pairs
    capacity: int  # cells in a ring. Position p is in cell p % capacity
    span: int  # every new step sees back to the oldest of the last `span` positions. From T to `capacity`

    @cached_property
    def positions(self) -> Tensor:
        """The position of each new step, [B, T]."""
        return self.starts[:, None] + torch.arange(self.turns.shape[1], device=self.starts.device)

    @cached_property
    def writes(self) -> tuple[Tensor, Tensor]:
        """The slots and cells of the new steps."""
        return self.slots[:, None], self.positions % self.capacity

    @cached_property
    def held(self) -> Tensor:
        """The position in each cell after the write, [B, capacity], or a negative number where there is none yet."""
        last = self.positions[:, -1:]
        return last - (last - torch.arange(self.capacity, device=last.device)) % self.capacity

    @cached_property
    def mask(self) -> Tensor:
        """The additive attention mask, [B, 1, T, capacity]."""
        keys, queries = self.held[:, None], self.positions[..., None]
        hidden = (keys < 0) | (keys > queries) | (keys <= queries[:, -1:] - self.span)
        return torch.where(hidden, -torch.inf, 0.0)[:, None]


def rotate_pairs(x: Tensor, turns: Tensor) -> Tensor:
    """Multiplies the adjacent pairs of x [..., D], as complex numbers, by `turns` [..., D / 2]."""
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


@checked("ring")
def ring_attention(qkv: Tensor, ring: Tensor, step: RingStep) -> Tensor:
    """Attends causally from [B, T, 3, H, D] to [B, T, H * D], and stores keys and values in `ring` [S, cells, 2, H, D].

    Cells that the stream has not written are never read.
    """
    rows, steps, _, heads, dim = qkv.shape
    if not (ring.is_contiguous() and steps <= step.span <= step.capacity == ring.shape[1]):
        raise ValueError("the ring must be contiguous and hold the span, and the span must hold the new steps")
    if not use_triton(qkv):
        return ring_attention_reference(qkv, ring, step)
    out = qkv.new_empty((rows, steps, heads * dim))
    _attend_ring[(rows * steps, heads)](
        qkv.contiguous(),
        torch.view_as_real(step.turns.contiguous()),
        ring,
        step.slots.contiguous(),
        step.starts.contiguous(),
        out,
        step.span,
        STEPS=steps,
        HEADS=heads,
        DIM=dim,
        CAPACITY=step.capacity,
        BLOCK_STEPS=next_power_of_2(steps),
        BLOCK_DIM=next_power_of_2(dim),
    )
    return out


def ring_attention_reference(qkv: Tensor, ring: Tensor, step: RingStep) -> Tensor:
    q, k = rotate_pairs(qkv[:, :, :2].float(), step.turns[:, :, None, None]).unbind(2)
    ring[step.writes] = torch.stack((k.to(ring.dtype), qkv[:, :, 2]), 2)
    q, rings = q.transpose(1, 2), ring.permute(2, 0, 3, 1, 4)  # [2, S, H, capacity, D]
    if not ring.is_cpu:
        keys, values = rings[:, step.slots].masked_fill(step.held[:, None, :, None] < 0, 0).float()
        return F.scaled_dot_product_attention(q, keys, values, step.mask).transpose(1, 2).flatten(2).to(qkv.dtype)
    # Row by row reads each ring where it lies. Gathering them takes five times as long as attending.
    mixed = []
    for row, (slot, start) in enumerate(zip(step.slots.tolist(), step.starts.tolist(), strict=True)):
        end = start + qkv.shape[1]
        keys, values = rings[:, slot : slot + 1, :, :end].float().unbind()
        mixed.append(F.scaled_dot_product_attention(q[row : row + 1], keys, values, step.mask[row, None, ..., :end]))
    return torch.cat(mixed).transpose(1, 2).flatten(2).to(qkv.dtype)


@jit()
def _rotated(head: tl.tensor, turns: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Loads a head, rotated. Both point to a step's first column. `turns` has each pair's cosine, then its sine."""
    cos, sin = tl.load(turns + column // 2 * 2, inside, 0.0), tl.load(turns + (column | 1), inside, 0.0)
    partner = tl.load(head + (column ^ 1), inside, 0.0)
    return tl.load(head + column, inside, 0.0) * cos + tl.where(column % 2 == 0, -partner, partner) * sin


@tuned(BLOCK_KEYS=(64,), num_warps=(8,))  # the scratch slot's ring is nearly empty, so it cannot be timed
@jit(varying=["slots_ptr", "starts_ptr", "span"])
def _attend_ring(
    qkv_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    ring_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    span: tl.tensor,
    STEPS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One query's attention, for one head.

    New keys come from `qkv`: the cells replaced are out of every query's span.
    """
    # A row's steps are neighbours in the grid, so that they read its ring together, and from the cache.
    row, step = (tl.program_id(0) // STEPS).to(tl.int64), tl.program_id(0) % STEPS
    head = tl.program_id(1)
    width: tl.constexpr = HEADS * DIM
    column = tl.arange(0, BLOCK_DIM)[None, :]
    in_head = column < DIM
    own, turns = qkv_ptr + row * STEPS * 3 * width + head * DIM, turns_ptr + row * STEPS * DIM
    ring = ring_ptr + tl.load(slots_ptr + row) * CAPACITY * 2 * width + head * DIM
    start = tl.load(starts_ptr + row).to(tl.int32)
    q = _rotated(own + step * 3 * width, turns + step * DIM, column, in_head) * DIM**-0.5

    new = tl.arange(0, BLOCK_STEPS)[:, None]
    seen = (new <= step) & in_head
    k = _rotated(own + (new * 3 + 1) * width, turns + new * DIM, column, seen)
    v = tl.load(own + (new * 3 + 2) * width + column, seen, 0.0)
    target = ring + (start + new) % CAPACITY * 2 * width + column
    tl.store(target, k, (new == step) & in_head)
    tl.store(target + width, v, (new == step) & in_head)
    scores = tl.where(new <= step, tl.sum(q * k, 1, keep_dims=True), float("-inf"))
    peak = tl.max(scores)
    weights = tl.exp(scores - peak)
    mass, mixed = tl.sum(weights), tl.sum(weights * v, 0, keep_dims=True)

    for base in range(tl.maximum(start + STEPS - span, 0), start, BLOCK_KEYS):
        key = base + tl.arange(0, BLOCK_KEYS)[:, None]
        source, written = ring + (key % CAPACITY * 2 * width + column), (key < start) & in_head
        old = tl.where(key < start, tl.sum(q * tl.load(source, written, 0.0), 1, keep_dims=True), float("-inf"))
        higher = tl.maximum(peak, tl.max(old))
        shares, fade = tl.exp(old - higher), tl.exp(peak - higher)
        mixed = mixed * fade + tl.sum(shares * tl.load(source + width, written, 0.0), 0, keep_dims=True)
        peak, mass = higher, mass * fade + tl.sum(shares)
    tl.store(out_ptr + (row * STEPS + step) * width + head * DIM + column, mixed / mass, in_head)
