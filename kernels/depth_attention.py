"""Attention for a transformer over the few steps within one frame. Its keys last for that frame, so need no pages."""

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.root_mean import Unnormed, norm_factor, norm_factors, unnormed_arguments
from antiphon.kernels.support.triton_api import jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import tuned


@checked("cache")
def depth_attention(qkv: Tensor, cache: Tensor, step: int, unnormed: Unnormed | None = None) -> Tensor:
    """Attends from one step, [B, 3 H D] to [B, H D], without positions. `cache` is contiguous, [B, steps, 2, H, D].

    It stores this `step`'s key and value, and reads only the steps before it. With `unnormed`, `qkv` is normed first.
    """
    if not use_triton(qkv):
        return depth_attention_reference(qkv, cache, step, unnormed)
    rows, steps, _, heads, dim = cache.shape
    if not (cache.is_contiguous() and 0 <= step < steps):
        raise ValueError("the cache must be contiguous and hold the step")
    out = qkv.new_empty((rows, heads * dim))
    _attend_depth[(rows, heads)](
        qkv.contiguous(),
        cache,
        out,
        step,
        **unnormed_arguments(unnormed),
        STEPS=steps,
        HEADS=heads,
        DIM=dim,
        BLOCK_STEPS=next_power_of_2(steps),
        BLOCK_DIM=next_power_of_2(dim),
    )
    return out


def depth_attention_reference(qkv: Tensor, cache: Tensor, step: int, unnormed: Unnormed | None = None) -> Tensor:
    if unnormed is not None:
        qkv = torch.mul(qkv, norm_factors(unnormed)).to(qkv.dtype)
    parts = qkv.unflatten(1, (3, *cache.shape[3:]))
    cache[:, step] = parts[:, 1:]
    keys, values = cache[:, : step + 1].permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(parts[:, 0, :, None], keys, values).flatten(1)


@tuned(num_warps=(4, 2, 1))
@jit(varying=["step"])
def _attend_depth(
    qkv_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    step: tl.tensor,
    unnormed_ptr: tl.tensor | None,
    eps: tl.tensor,
    UNNORMED: tl.constexpr,
    BLOCK_UNNORMED: tl.constexpr,
    STEPS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    width: tl.constexpr = HEADS * DIM
    depth, column = tl.arange(0, BLOCK_STEPS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    in_head = column < DIM
    own = qkv_ptr + row * 3 * width + head * DIM + column
    q, k, v = tl.load(own, in_head, 0.0), tl.load(own + width, in_head, 0.0), tl.load(own + 2 * width, in_head, 0.0)
    if unnormed_ptr is not None:
        factor = norm_factor(unnormed_ptr + row * UNNORMED, eps, UNNORMED, BLOCK_UNNORMED)
        q, k, v = (q * factor).to(q.dtype), (k * factor).to(q.dtype), (v * factor).to(q.dtype)

    cache = cache_ptr + row * STEPS * 2 * width + head * DIM + column
    past, written = cache + depth * 2 * width, in_head & (depth < step)
    keys = tl.where(depth == step, k, tl.load(past, written, 0.0)).to(tl.float32)
    values = tl.where(depth == step, v, tl.load(past + width, written, 0.0)).to(tl.float32)
    tl.store(cache + step * 2 * width, k, in_head)
    tl.store(cache + (step * 2 + 1) * width, v, in_head)
    scores = tl.where(depth <= step, tl.sum(q.to(tl.float32) * keys, 1, keep_dims=True) * DIM**-0.5, float("-inf"))
    weights = tl.exp(scores - tl.max(scores))
    mixed = tl.sum(weights * values, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out_ptr + row * width + head * DIM + column, mixed, in_head)
