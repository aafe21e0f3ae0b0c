"""All that lies between the QKV projection and attention: head norms, rotation and the write to the pages."""

import torch
from torch import Tensor

from .norm import rms_norm_reference

Rotation = tuple[Tensor, Tensor]  # cos and sin, float32 [N, D], half-split, with sin's first half negated
HeadNorms = tuple[Tensor, Tensor, float]  # the weights of Q and of K, [D], and eps


def rope_write(
    qkv: Tensor,
    cells: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    rotation: Rotation | None = None,
    norms: HeadNorms | None = None,
) -> Tensor:
    """Writes each token's K and V to its cell (page * page_size + offset) and returns Q, [N, H, D].

    `qkv` is [N, (H + 2 KV) D], where H may be 0. The pages are contiguous, [pages, page_size, KV, D].
    """
    return rope_write_reference(qkv, cells, k_pages, v_pages, rotation, norms)


def rope_write_reference(
    qkv: Tensor,
    cells: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    rotation: Rotation | None = None,
    norms: HeadNorms | None = None,
) -> Tensor:
    _, _, kv_heads, dim = k_pages.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    qk, v = qkv.view(-1, heads + 2 * kv_heads, dim).split_with_sizes((heads + kv_heads, kv_heads), 1)
    if norms is not None:
        q_weight, k_weight, eps = norms
        qk, _ = rms_norm_reference(qk, torch.cat((q_weight.expand(heads, dim), k_weight.expand(kv_heads, dim))), eps)
    if rotation is not None:
        cos, sin = rotation
        qk = (qk * cos.unsqueeze(1)).add_(qk.roll(dim // 2, -1) * sin.unsqueeze(1)).to(qkv.dtype)
    q, k = qk.split_with_sizes((heads, kv_heads), 1)
    k_pages.view(-1, kv_heads, dim).index_copy_(0, cells, k)
    v_pages.view(-1, kv_heads, dim).index_copy_(0, cells, v)
    return q
