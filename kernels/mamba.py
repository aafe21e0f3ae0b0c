"""Mamba-2 between its two projections: a short convolution, the scan, and the gated norm, over state in slots.

One path serves a step and a chunk of a prompt. A row at position 0 reads no state, and slot 0 is never written.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.triton_api import cdiv, jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import row_warps, tuned

_VARIES = ["slots_ptr", "starts_ptr", "positions_ptr"]


@dataclass(frozen=True, eq=False)
class MambaWeights:
    """A layer's float32 constants. H heads of P, and G groups with a state of N, make C = H P + 2 G N channels."""

    taps: Tensor  # [K, C]
    conv_bias: Tensor  # [C]
    decay: Tensor  # [H], negative
    step_bias: Tensor  # [H]
    skip: Tensor  # [H]
    gain: Tensor  # [H P]
    groups: int
    eps: float


class Rows(NamedTuple):
    """The sessions that a batch's tokens belong to. The tokens are packed end to end."""

    slots: Tensor  # [B]
    starts: Tensor  # [B + 1]
    positions: Tensor  # [tokens]
    counts: tuple[int, ...] | None  # None if only `starts` tells, for which the reference waits for the device


@checked("tails", "state")
def mamba(projected: Tensor, w: MambaWeights, tails: Tensor, state: Tensor, rows: Rows) -> Tensor:
    """Runs Mamba-2 on [tokens, H P + C + H], which is the gate, the convolution's input and the step, to [tokens, H P].

    `tails` [S, K - 1, C] and `state`, float32 [S, H, P, N], are updated in place. Each slot's part is contiguous.
    """
    if not use_triton(projected):
        return mamba_reference(projected, w, tails, state, rows)
    _, heads, dim, size = state.shape
    (taps, channels), tokens, inner = w.taps.shape, len(projected), heads * dim
    projected = projected.contiguous()
    mixed = projected.new_empty((tokens, channels), dtype=torch.float32)
    scanned, out = mixed.new_empty((tokens, inner)), projected.new_empty((tokens, inner))
    whose = rows.slots.contiguous(), rows.starts.contiguous(), rows.positions.contiguous()
    sizes = {"INNER": inner, "CHANNELS": channels, "WIDTH": projected.shape[1]}
    _mix[lambda s: (len(rows.slots), cdiv(channels, s["BLOCK"]))](
        *(projected, w.taps, w.conv_bias, tails, tails.stride(0), mixed, *whose),
        **sizes,
        TAPS=taps,
        BLOCK_TAPS=next_power_of_2(taps),
    )
    _scan[lambda s: (len(rows.slots), heads, cdiv(dim, s["BLOCK_DIM"]))](
        *(projected, mixed, w.decay, w.step_bias, w.skip, state, state.stride(0), scanned, *whose),
        **sizes,
        DIM=dim,
        SIZE=size,
        GROUP_HEADS=heads // w.groups,
        BLOCK_SIZE=next_power_of_2(size),
    )
    group = inner // w.groups
    _gate[(tokens, w.groups)](
        projected, scanned, w.gain, out, float(w.eps), inner, projected.shape[1], group, next_power_of_2(group)
    )
    return out


def mamba_reference(projected: Tensor, w: MambaWeights, tails: Tensor, state: Tensor, rows: Rows) -> Tensor:
    counts = rows.counts or tuple(rows.starts.diff().tolist())
    if len(set(counts)) > 1:
        parts = zip(projected.split(counts), rows.slots.split(1), rows.positions.split(counts), strict=True)
        outs = [mamba_reference(x, w, tails, state, Rows(slot, slot, at, (len(x),))) for x, slot, at in parts]
        return torch.cat(outs)
    (_, heads, dim, size), slots, count = state.shape, rows.slots, counts[0]
    gate, mixed, steps = projected.float().view(len(slots), count, -1).split([heads * dim, len(w.conv_bias), heads], 2)
    fresh, scratch = (rows.positions[::count] == 0)[:, None, None], (slots == 0)[:, None, None]

    window = torch.cat([tails[slots].float().masked_fill_(fresh, 0), mixed], 1)
    tails[slots] = window[:, count:].masked_fill(scratch, 0).to(tails.dtype)
    mixed = F.silu(sum((window[:, tap : tap + count] * weight for tap, weight in enumerate(w.taps)), w.conv_bias))
    x, writes, reads = mixed.split([heads * dim, w.groups * size, w.groups * size], 2)
    x = x.unflatten(2, (w.groups, -1, dim))  # [B, T, G, heads of a group, P]
    writes, reads = (part.unflatten(2, (w.groups, 1, 1, size)) for part in (writes, reads))
    steps = F.softplus(steps + w.step_bias).view(*x.shape[:4], 1)
    decays, inputs = (steps * w.decay.view(w.groups, -1, 1)).exp(), steps * x

    held, outs = state[slots].masked_fill_(fresh[..., None], 0).unflatten(1, (w.groups, -1)), []
    for t in range(count):
        held.mul_(decays[:, t, ..., None]).addcmul_(inputs[:, t, ..., None], writes[:, t])
        outs.append((held @ reads[:, t].mT)[..., 0])
    state[slots] = held.flatten(1, 2).masked_fill_(scratch[..., None], 0)
    y = (torch.stack(outs, 1) + x * w.skip.view(w.groups, -1, 1)).flatten(3) * F.silu(gate).unflatten(2, (w.groups, -1))
    return (torch.rms_norm(y, y.shape[-1:], None, w.eps).flatten(2) * w.gain).flatten(0, 1).to(projected.dtype)


@jit()
def _whose(
    slots_ptr: tl.tensor, starts_ptr: tl.tensor, positions_ptr: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's slot, its first token, how many it has, and 1 if any came before, or else 0."""
    row = tl.program_id(0)
    start = tl.load(starts_ptr + row)
    count = tl.load(starts_ptr + row + 1) - start
    return tl.load(slots_ptr + row), start.to(tl.int64), count, tl.minimum(tl.load(positions_ptr + start), 1)


@tuned(sm_100=1, BLOCK=(256, 512), num_warps=(4, 4))
@jit(varying=_VARIES)
def _mix(
    projected_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    tails_ptr: tl.tensor,
    slot_stride: tl.tensor,
    mixed_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    INNER: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot, start, count, begun = _whose(slots_ptr, starts_ptr, positions_ptr)
    tap, channel = tl.arange(0, BLOCK_TAPS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (channel < CHANNELS) & (tap < TAPS)
    weights = tl.load(taps_ptr + tap * CHANNELS + channel, inside, 0.0)
    bias = tl.load(bias_ptr + channel, channel < CHANNELS, 0.0)
    tail, fresh = tails_ptr + slot * slot_stride + channel, projected_ptr + start * WIDTH + INNER + channel
    for t in range(count):
        x = _window(tail, fresh, t + tap, inside, begun, CHANNELS, WIDTH, TAPS).to(tl.float32)
        y = tl.sum(x * weights, 0, keep_dims=True) + bias
        tl.store(mixed_ptr + (start + t) * CHANNELS + channel, y * tl.sigmoid(y), channel < CHANNELS)
    inside &= tap < TAPS - 1
    kept = _window(tail, fresh, count + tap, inside, begun, CHANNELS, WIDTH, TAPS)
    tl.debug_barrier()  # one thread overwrites what another reads
    tl.store(tail + tap * CHANNELS, kept, inside & (tap < TAPS * slot))  # never for slot 0


@jit()
def _window(
    tail: tl.tensor,
    fresh: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    begun: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Reads the convolution's window, which is the slot's tail followed by the new tokens."""
    old = tl.load(tail + index * CHANNELS, inside & (index < (TAPS - 1) * begun), 0.0)
    new = tl.load(fresh + (index - (TAPS - 1)) * WIDTH, inside & (index >= TAPS - 1), 0.0)
    return tl.where(index < TAPS - 1, old, new)


@tuned(BLOCK_DIM=(16,), num_warps=(4,))  # scratch rows move no state, which is most of its time
@jit(varying=_VARIES)
def _scan(
    projected_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    step_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    state_ptr: tl.tensor,
    slot_stride: tl.tensor,
    scanned_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    INNER: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Scans a row's tokens with one tile of a head's state, which is read once, kept in registers and written once."""
    slot, start, count, begun = _whose(slots_ptr, starts_ptr, positions_ptr)
    head = tl.program_id(1)
    part, cell = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM), tl.arange(0, BLOCK_SIZE)
    channel = head * DIM + part
    inside = (part < DIM)[:, None] & (cell < SIZE)[None, :]
    own = state_ptr + slot * slot_stride + channel[:, None] * SIZE + cell[None, :]
    held = tl.load(own, inside & (cell < SIZE * begun)[None, :], 0.0)
    decay, step_bias, skip = tl.load(decay_ptr + head), tl.load(step_bias_ptr + head), tl.load(skip_ptr + head)
    for t in range(count):
        mixed = mixed_ptr + (start + t) * CHANNELS
        shared = mixed + INNER + head // GROUP_HEADS * SIZE + cell
        writes, reads = tl.load(shared, cell < SIZE, 0.0), tl.load(shared + (CHANNELS - INNER) // 2, cell < SIZE, 0.0)
        x = tl.load(mixed + channel, part < DIM, 0.0)
        step = _softplus(
            tl.load(projected_ptr + (start + t) * WIDTH + INNER + CHANNELS + head).to(tl.float32) + step_bias
        )
        held = held * tl.exp(step * decay) + (step * x)[:, None] * writes[None, :]
        tl.store(scanned_ptr + (start + t) * INNER + channel, tl.sum(held * reads[None, :], 1) + skip * x, part < DIM)
    tl.store(own, held, inside & (cell < SIZE * slot)[None, :])  # never for slot 0


@jit()
def _softplus(x: tl.tensor) -> tl.tensor:
    """Softplus, with a series for small results: steps are often near 0.001, where log(1 + y) loses most digits."""
    y = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0) + tl.where(y < 0.02, y * (1 - y * (1 / 2 - y * (1 / 3 - y / 4))), tl.log(1 + y))


@tuned(num_warps=row_warps("BLOCK", 16, 8))
@jit()
def _gate(
    projected_ptr: tl.tensor,
    scanned_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Applies the gate, and then an RMSNorm over each group."""
    token, inside = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK) < GROUP
    channel = tl.program_id(1) * GROUP + tl.arange(0, BLOCK)
    gate = tl.load(projected_ptr + token * WIDTH + channel, inside, 0.0).to(tl.float32)
    y = tl.load(scanned_ptr + token * INNER + channel, inside, 0.0) * gate * tl.sigmoid(gate)
    y *= tl.rsqrt(tl.sum(y * y) / GROUP + eps) * tl.load(gain_ptr + channel, inside, 0.0)
    tl.store(out_ptr + token * INNER + channel, y, inside)
