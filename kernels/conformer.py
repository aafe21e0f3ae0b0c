"""What a streaming conformer does between its matrix products, for one new frame a row, with its past in the slot.

A ring is [S, cells, ...], contiguous within a slot. Frame f is in cell f % cells. Arithmetic is in float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.layer_norm import layer_normed
from antiphon.kernels.support.triton_api import jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import tuned

EPS = 1e-5  # of every LayerNorm


@checked("ring")
def relative_attention(
    qkv: Tensor, ring: Tensor, slots: Tensor, frames: Tensor, positions: Tensor, biases: Tensor
) -> Tensor:
    """Attends from one new frame, [B, 3 H D] to [B, H D], over the frames in `ring` [S, cells, 2, H, D] and itself.

    The key at a distance d scores ((q + biases[0]) . k + (q + biases[1]) . positions[d]) / sqrt(D). `positions` is
    [cells, H, D] and `biases` [2, H, D], both float32. `frames` [B] counts the frames before this one.
    """
    if not use_triton(qkv):
        return relative_attention_reference(qkv, ring, slots, frames, positions, biases)
    cells, heads, dim = positions.shape
    out = qkv.new_empty((len(qkv), heads * dim))
    _attend_relative[(len(qkv), heads)](
        qkv.contiguous(),
        ring,
        slots.contiguous(),
        frames.contiguous(),
        positions.contiguous(),
        biases.contiguous(),
        out,
        SLOT_STRIDE=ring.stride(0),
        CELLS=cells,
        HEADS=heads,
        DIM=dim,
        BLOCK_CELLS=next_power_of_2(cells),
        BLOCK_DIM=next_power_of_2(dim),
    )
    return out


def relative_attention_reference(
    qkv: Tensor, ring: Tensor, slots: Tensor, frames: Tensor, positions: Tensor, biases: Tensor
) -> Tensor:
    parts = qkv.unflatten(1, (3, *positions.shape[1:]))
    past, unborn = _push(parts[:, 1:], ring, slots, frames)
    q = parts[:, :1] + biases
    scores: Tensor = (q[:, :1] * past[:, :, 0] + q[:, 1:] * positions).sum(3) * positions.shape[2] ** -0.5
    shares = scores.masked_fill_(unborn[..., None], -torch.inf).softmax(1)
    return (shares[..., None] * past[:, :, 1]).sum(1).flatten(1).to(qkv.dtype)


@checked("ring")
def gated_conv(x: Tensor, ring: Tensor, slots: Tensor, frames: Tensor, taps: Tensor, norm: Tensor) -> Tensor:
    """The conformer's convolution module, [B, 2 C] to [B, C]: a GLU, a causal depthwise convolution, LayerNorm, SiLU.

    `ring` is [S, cells, C]. `taps` [cells, C], newest first, and `norm` [2, C], the gain and the bias, are float32.
    """
    if not use_triton(x):
        return gated_conv_reference(x, ring, slots, frames, taps, norm)
    cells, channels = taps.shape
    out = x.new_empty((len(x), channels))
    _convolve_gated[(len(x),)](
        x.contiguous(),
        ring,
        slots.contiguous(),
        frames.contiguous(),
        taps.contiguous(),
        norm.contiguous(),
        out,
        EPS,
        SLOT_STRIDE=ring.stride(0),
        CELLS=cells,
        CHANNELS=channels,
        BLOCK=next_power_of_2(channels),
    )
    return out


def gated_conv_reference(x: Tensor, ring: Tensor, slots: Tensor, frames: Tensor, taps: Tensor, norm: Tensor) -> Tensor:
    past, unborn = _push(F.glu(x), ring, slots, frames)
    y = (past.masked_fill_(unborn[..., None], 0) * taps).sum(1)
    return F.silu(F.layer_norm(y, y.shape[1:], norm[0], norm[1], EPS)).to(x.dtype)


def _push(new: Tensor, ring: Tensor, slots: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    """Stores a frame. Returns the rings, newest first, and where they lie before the start, bool [B, cells]."""
    held = frames[:, None] - torch.arange(ring.shape[1], device=frames.device)
    cells = held % ring.shape[1]
    ring[slots, cells[:, 0]] = new
    return ring[slots[:, None], cells].float(), held < 0


@tuned(num_warps=(16,))  # the scratch slot's ring is nearly empty, so it cannot be timed
@jit(varying=["slots_ptr", "frames_ptr"])
def _attend_relative(
    qkv_ptr: tl.tensor,
    ring_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    frames_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    CELLS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    width: tl.constexpr = HEADS * DIM
    row = tl.program_id(0).to(tl.int64)
    in_head = tl.arange(0, BLOCK_DIM)[None, :] < DIM
    column = tl.program_id(1) * DIM + tl.arange(0, BLOCK_DIM)[None, :]
    frame = tl.load(frames_ptr + row)
    newest = (frame % CELLS).to(tl.int32)
    distance = tl.arange(0, BLOCK_CELLS)[:, None]
    seen = (distance < CELLS) & (distance <= frame)
    stored = seen & (distance > 0) & in_head  # the new frame comes from registers, so its cell is never read
    ring = ring_ptr + tl.load(slots_ptr + row) * SLOT_STRIDE + column
    past = ring + (newest + CELLS - distance) % CELLS * (2 * width)

    new = qkv_ptr + row * 3 * width + column
    q = tl.load(new, in_head, 0.0).to(tl.float32)
    k, v = tl.load(new + width, in_head, 0.0), tl.load(new + 2 * width, in_head, 0.0)
    keys = tl.where(distance == 0, k, tl.load(past, stored, 0.0)).to(tl.float32)
    positions = tl.load(positions_ptr + distance * width + column, seen & in_head, 0.0)
    by_content = (q + tl.load(biases_ptr + column, in_head, 0.0)) * keys
    by_distance = (q + tl.load(biases_ptr + width + column, in_head, 0.0)) * positions
    scores = tl.where(seen, tl.sum(by_content + by_distance, 1, keep_dims=True) * DIM**-0.5, -float("inf"))
    shares = tl.exp(scores - tl.max(scores))
    values = tl.where(distance == 0, v, tl.load(past + width, stored, 0.0)).to(tl.float32)
    tl.store(out_ptr + row * width + column, tl.sum(shares * values, 0, keep_dims=True) / tl.sum(shares), in_head)
    tl.store(ring + newest * 2 * width, k, in_head)
    tl.store(ring + (newest * 2 + 1) * width, v, in_head)


@tuned(num_warps=(8, 16))
@jit(varying=["slots_ptr", "frames_ptr"])
def _convolve_gated(
    x_ptr: tl.tensor,
    ring_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    frames_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    CELLS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    frame = tl.load(frames_ptr + row)
    newest = (frame % CELLS).to(tl.int32)
    ring = ring_ptr + tl.load(slots_ptr + row) * SLOT_STRIDE + channel

    x = tl.load(x_ptr + row * 2 * CHANNELS + channel, inside, 0.0)
    gate = tl.load(x_ptr + (row * 2 + 1) * CHANNELS + channel, inside, 0.0).to(tl.float32)
    x = (x.to(tl.float32) * tl.sigmoid(gate)).to(x.dtype)
    y = x.to(tl.float32) * tl.load(taps_ptr + channel, inside, 0.0)
    for distance in tl.static_range(1, CELLS):
        past = tl.load(ring + (newest + CELLS - distance) % CELLS * CHANNELS, inside, 0.0).to(tl.float32)
        y += tl.where(frame >= distance, past, 0.0) * tl.load(taps_ptr + distance * CHANNELS + channel, inside, 0.0)
    tl.store(ring + newest * CHANNELS, x, inside)

    y = layer_normed(y, norm_ptr, norm_ptr + CHANNELS, channel, eps, CHANNELS)
    tl.store(out_ptr + row * CHANNELS + channel, y * tl.sigmoid(y), inside)
