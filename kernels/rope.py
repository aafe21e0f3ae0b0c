"""All that lies between the QKV projection and attention: head norms, rotation and the write to the pages."""

import torch
from torch import Tensor

from antiphon.kernels.norm import normalise, normalised
from antiphon.kernels.pages import INT4, Pages, narrow_heads, turn_heads, turn_size
from antiphon.kernels.support import cpu_ops
from antiphon.kernels.support.checking import CHECKED_PAGES, checked
from antiphon.kernels.support.triton_api import cdiv, jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import tuned

Rotation = tuple[Tensor, Tensor]  # cos and sin, float32 [N, D], half-split, with sin's first half negated
HeadNorms = tuple[Tensor, Tensor, float]  # the weights of Q and of K, [D], and eps


@checked("pages", rows=CHECKED_PAGES)
def rope_write(
    qkv: Tensor, cells: Tensor, pages: Pages, rotation: Rotation | None = None, norms: HeadNorms | None = None
) -> Tensor:
    """Writes each token's K and V to its cell (page * page_size + offset), and returns Q as `pages.turn` makes it.

    `qkv` is [N, (H + 2 KV) D], where H may be 0, and Q is [N, H, stored_dim]. It may have a row for each of several
    branches of a token, in turn. Their heads then lie side by side, in Q and in the pages.
    """
    if not (pages.keys[0].is_contiguous() and pages.keys.stride() == pages.values.stride()):
        raise ValueError("each page must be contiguous")
    tokens, branches, stored = len(cells), len(qkv) // len(cells), pages.stored_dim
    if not use_triton(qkv):
        plain = not norms and branches == 1 and stored == pages.dim
        if plain and cpu_ops.serves(qkv, pages.keys, pages.values, *rotation or ()):
            return cpu_ops.rope_write(qkv, cells, pages.keys, pages.values, rotation)
        return rope_write_reference(qkv, cells, pages, rotation, norms)
    page_size, kv_heads = pages.keys.shape[1], pages.keys.shape[2] // branches
    heads = qkv.shape[1] // pages.dim - 2 * kv_heads
    q = qkv.new_empty((tokens, branches * heads, stored))
    cos, sin = (None, None) if rotation is None else (table.contiguous() for table in rotation)
    _rope_write[lambda s: (len(qkv), cdiv(heads + 2 * kv_heads, s["BLOCK_HEADS"]))](
        qkv.contiguous(),
        cells.contiguous(),
        q if heads else None,
        pages.keys,
        pages.values,
        *((None, None) if pages.scales is None else pages.scales),
        cos,
        sin,
        *(norms or (None, None, 0.0)),
        BRANCHES=branches,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=pages.dim,
        STORED=stored,
        BLOCK_DIM=next_power_of_2(stored),
        TURN_STAGES=turn_size(stored).bit_length() - 1 if pages.dtype == INT4 else 0,
        PAGE_SIZE=page_size,
        PAGE_STRIDE=pages.keys.stride(0),
        SCALES_STRIDE=0 if pages.scales is None else pages.scales.stride(1),
    )
    return q


def rope_write_reference(
    qkv: Tensor, cells: Tensor, pages: Pages, rotation: Rotation | None = None, norms: HeadNorms | None = None
) -> Tensor:
    dim, branches = pages.dim, len(qkv) // len(cells)
    kv_heads = pages.keys.shape[2] // branches
    heads = qkv.shape[1] // dim - 2 * kv_heads
    qk, v = qkv.view(len(cells), branches, -1, dim).split_with_sizes((heads + kv_heads, kv_heads), 2)
    if norms is not None:
        q_weight, k_weight, eps = norms
        qk = normalised(qk, torch.cat((q_weight.expand(heads, dim), k_weight.expand(kv_heads, dim))), eps)
    if rotation is not None:
        cos, sin = rotation
        qk = (qk * cos[:, None, None]).add_(qk.roll(dim // 2, -1) * sin[:, None, None]).to(qkv.dtype)
    q, k = qk.split_with_sizes((heads, kv_heads), 2)
    pages.write(cells, k.flatten(1, 2), v.flatten(1, 2))
    return pages.turn(q.flatten(1, 2))


@tuned(sm_100=1, BLOCK_HEADS=(8, 16), num_warps=(4, 8))
@jit(varying=["cells_ptr"])
def _rope_write(
    qkv_ptr: tl.tensor,
    cells_ptr: tl.tensor,
    q_ptr: tl.tensor | None,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_scales_ptr: tl.tensor | None,
    v_scales_ptr: tl.tensor | None,
    cos_ptr: tl.tensor | None,
    sin_ptr: tl.tensor | None,
    q_weight_ptr: tl.tensor | None,
    k_weight_ptr: tl.tensor | None,
    eps: tl.tensor,
    BRANCHES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STORED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    TURN_STAGES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = row // BRANCHES
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]  # of Q, then K, then V
    column = tl.arange(0, BLOCK_DIM)[None, :]
    partner = (column + DIM // 2) % DIM
    in_head, real = column < DIM, head < HEADS + 2 * KV_HEADS
    inside = in_head & real
    is_q = head < HEADS
    is_v = head >= HEADS + KV_HEADS

    source = qkv_ptr + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    raw = tl.load(source + column, inside, 0.0)
    x = raw
    if q_weight_ptr is not None:
        x = normalise(x, _head_weight(q_weight_ptr, k_weight_ptr, is_q, column, in_head), eps, DIM)
    if cos_ptr is not None:
        rolled = tl.load(source + partner, inside, 0.0)
        if q_weight_ptr is not None:
            rolled = normalise(rolled, _head_weight(q_weight_ptr, k_weight_ptr, is_q, partner, in_head), eps, DIM)
        cos = tl.load(cos_ptr + token * DIM + column, in_head, 0.0)
        sin = tl.load(sin_ptr + token * DIM + column, in_head, 0.0)
        x = (x.to(tl.float32) * cos + rolled.to(tl.float32) * sin).to(raw.dtype)
    x = turn_heads(tl.where(is_v, raw, x).to(tl.float32), TURN_STAGES)

    if q_ptr is not None:
        tl.store(q_ptr + (row * HEADS + head) * STORED + column, x, is_q & (column < STORED))
    cell = tl.load(cells_ptr + token)
    page, offset = cell // PAGE_SIZE, cell % PAGE_SIZE
    own = row % BRANCHES * KV_HEADS + head - tl.where(is_v, HEADS + KV_HEADS, HEADS)
    stored, scales = narrow_heads(x * 0.5**TURN_STAGES, k_ptr.dtype.element_ty)
    elements: tl.constexpr = STORED // 2 if TURN_STAGES else STORED
    element = tl.arange(0, stored.shape[1])[None, :]
    at = page * PAGE_STRIDE + (offset * BRANCHES * KV_HEADS + own) * elements + element
    tl.store(k_ptr + at, stored, ~is_q & ~is_v & (element < elements))
    tl.store(v_ptr + at, stored, is_v & real & (element < elements))
    if k_scales_ptr is not None:
        scale_at = page * SCALES_STRIDE + own * PAGE_SIZE + offset
        tl.store(k_scales_ptr + scale_at, scales, ~is_q & ~is_v)
        tl.store(v_scales_ptr + scale_at, scales, is_v & real)


@jit()
def _head_weight(q_ptr: tl.tensor, k_ptr: tl.tensor, is_q: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_q, tl.load(q_ptr + column, mask, 0.0), tl.load(k_ptr + column, mask, 0.0))
