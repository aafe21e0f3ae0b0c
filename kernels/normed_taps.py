"""The DiT's norm before a causal convolution, written out tap by tap, so that the convolution is a plain product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.chunk_attention import Chunk
from antiphon.kernels.modulated_norm import Affine, modulated_norm_reference
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.layer_norm import layer_normed
from antiphon.kernels.support.triton_api import jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import row_warps, tuned


@checked("edges")
def normed_taps(
    x: Tensor,
    affine: Affine,
    eps: float,
    edges: Tensor,
    chunk: Chunk,
    gated: tuple[Tensor, Tensor] | None = None,
    mish: bool = False,
) -> tuple[Tensor, Tensor]:
    """`modulated_norm` of [R, T, C], Mish if asked, and each frame after the E before it: [R, T, (E + 1) C].

    `edges` [lanes, E, C] holds the frames before the chunk, and is left with the row's last real ones. A row has E or
    more of those. The first result has the dtype of `edges`. The second is the sum, as from `modulated_norm`.
    """
    if not use_triton(x):
        return normed_taps_reference(x, affine, eps, edges, chunk, gated, mish)
    if not edges[0].is_contiguous():
        raise ValueError("each lane's edge must be contiguous")
    x, (rows, frames, dim), reach = x.contiguous(), x.shape, edges.shape[1]
    taps, summed = edges.new_empty((rows, frames, (reach + 1) * dim)), x if gated is None else torch.empty_like(x)
    gate, branch = (None, None) if gated is None else (gated[0], gated[1].contiguous())
    _normed_taps[(frames, rows)](
        *(x, gate, branch, *affine, edges, chunk.lanes.contiguous(), chunk.counts.contiguous(), taps, summed),
        *(frames, edges.stride(0), float(eps)),
        MISH=mish,
        REACH=reach,
        DIM=dim,
        BLOCK=next_power_of_2(dim),
    )
    return taps, summed


def normed_taps_reference(
    x: Tensor,
    affine: Affine,
    eps: float,
    edges: Tensor,
    chunk: Chunk,
    gated: tuple[Tensor, Tensor] | None = None,
    mish: bool = False,
) -> tuple[Tensor, Tensor]:
    (y, summed), (_, reach, dim) = modulated_norm_reference(x.float(), affine, eps, gated), edges.shape
    window = torch.cat((edges.index_select(0, chunk.lanes), (F.mish(y) if mish else y).to(edges.dtype)), 1)
    last = chunk.counts[:, None] + torch.arange(reach, device=x.device)
    edges.index_copy_(0, chunk.lanes, window.take_along_dim(last[..., None], 1))
    return window.flatten(1).unfold(1, (reach + 1) * dim, dim).contiguous(), summed.to(x.dtype)


@jit()
def _spread(
    taps: tl.tensor,
    y: tl.tensor,
    frame: tl.tensor,
    frames: tl.tensor,
    inside: tl.tensor,
    REACH: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Writes one frame to each of the frames that read it."""
    for tap in tl.static_range(REACH + 1):
        reader = frame + REACH - tap
        if (reader >= 0) & (reader < frames):
            tl.store(taps + (reader * (REACH + 1) + tap) * DIM, y, inside)


@tuned(num_warps=row_warps("BLOCK", 8, 4, 16))
@jit(varying=["lanes_ptr", "counts_ptr", "frames"])
def _normed_taps(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor | None,
    branch_ptr: tl.tensor | None,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    lanes_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    summed_ptr: tl.tensor,
    frames: tl.tensor,
    lane_stride: tl.tensor,
    eps: tl.tensor,
    MISH: tl.constexpr,
    REACH: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The norm and the taps. Only the program that replaces a cell of the edge reads it, so one launch does."""
    frame, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < DIM
    at = (row * frames + frame) * DIM + column
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    if gate_ptr is not None:
        x += tl.load(gate_ptr + column, inside, 0.0) * tl.load(branch_ptr + at, inside, 0.0)
        tl.store(summed_ptr + at, x, inside)
    y = layer_normed(x, gain_ptr, shift_ptr, column, eps, DIM)
    if MISH:  # tanh(softplus(y)) is n / (n + 2), where n = e^y (e^y + 2)
        grown = tl.exp(tl.minimum(y, 20.0))
        grown *= grown + 2
        y *= grown / (grown + 2)
    taps = taps_ptr + row * frames * (REACH + 1) * DIM + column
    _spread(taps, y, frame, frames, inside, REACH, DIM)

    cell = frame + REACH - tl.load(counts_ptr + row).to(tl.int32)
    if (cell >= 0) & (cell < REACH):
        edge = edges_ptr + tl.load(lanes_ptr + row) * lane_stride + cell * DIM + column
        _spread(taps, tl.load(edge, inside, 0.0), cell - REACH, frames, inside, REACH, DIM)
        tl.debug_barrier()  # threads may share a column
        tl.store(edge, y, inside)
