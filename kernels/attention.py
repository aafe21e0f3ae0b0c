"""Attention over paged keys and values: vLLM's or FlashInfer's kernels on CUDA, torch over the same pages elsewhere."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _numpy
from ._checking import checked
from ._triton import cdiv, next_power_of_2, use_triton

FLASH = "vllm flash-attention "  # and its version

# vLLM's Triton kernel runs one program per row and KV head. Below this many it pays to split each context as well.
_ENOUGH_PROGRAMS = 128
_SEGMENTS = 16
_WORKSPACE_BYTES = 256 * 2**20
_PROBE_KEYS = 150


class _Row(NamedTuple):
    pages: Tensor  # [P]
    mask: Tensor  # additive, [queries, P * page_size]


@dataclass(frozen=True, eq=False)
class PageLayout:
    """Where one step's keys are. Make a new one each step: what the layers share is derived once and kept."""

    table: Tensor  # int32 [B, P]
    lengths: Tensor  # int32 [B]: keys, the new ones included
    starts: Tensor  # int32 [B + 1]: cumulative queries
    queries: tuple[int, ...]  # in each row
    flashinfer: bool = False  # for steps of one query a row, where it has a kernel
    bounded: bool = False  # `queries` are only upper bounds, as in a graph that serves prompts of any lengths
    _rows: dict[tuple[object, ...], list[_Row]] = field(default_factory=dict, init=False, repr=False)

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        """The exact `queries`, which the torch references need. If those are `bounded`, this waits for the device."""
        return tuple(self.starts.diff().tolist()) if self.bounded else self.queries


def _probe(q: Tensor, k_pages: Tensor, layout: PageLayout, **_: object) -> tuple[str, dict[str, Any]]:
    """A model's first step has a key or two. This has the same heads and dtypes, over longer and shuffled contexts."""
    width, (_count, page_size, *heads) = layout.table.shape[1], k_pages.shape
    queries = (min(max(layout.queries), 9), 1)
    lengths = [min(length, width * page_size) for length in (_PROBE_KEYS, 7)]
    seeded, used = torch.Generator().manual_seed(0), cdiv(lengths[0], page_size)
    table = F.pad(torch.randperm(2 * used, generator=seeded).view(2, used), (0, width - used))
    parts = (table, torch.tensor(lengths), torch.tensor((0, *queries)).cumsum(0))
    table, keys, starts = (part.to(q.device, torch.int32) for part in parts)
    k, v = torch.randn(2, 2 * used, page_size, *heads, generator=seeded).to(k_pages)
    q = torch.randn(sum(queries), *q.shape[1:], generator=seeded).to(q)
    layout = PageLayout(table, keys, starts, queries, layout.flashinfer)
    return _backend(q, k, layout), {"q": q, "k_pages": k, "v_pages": v, "layout": layout}


@checked(probe=_probe)
def paged_attention(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, layout: PageLayout, *, causal: bool = True, window: int = 0
) -> Tensor:
    """[N, H, D] to [N, H, D]. A row's queries are its last positions; `window` counts the query's own key."""
    if window and not causal:
        raise ValueError("a window needs causal attention")
    backend = _backend(q, k_pages, layout)
    if backend == "torch":
        return _by_row(q, k_pages, v_pages, layout, causal, window, numpy=_numpy.serves(q, k_pages))
    out, scale = q.new_empty(q.shape), q.shape[2] ** -0.5
    most_keys = layout.table.shape[1] * k_pages.shape[1]  # a bound that holds for every replay of a graph
    if backend == "flashinfer":
        flashinfer_decode()(
            query=q.contiguous(),
            kv_cache=(k_pages, v_pages),
            workspace_buffer=_workspace(q.device),
            block_tables=layout.table.contiguous(),
            seq_lens=layout.lengths,
            max_seq_len=most_keys,
            bmm1_scale=scale,
            window_left=window - 1,
            out=out,
            kv_layout="NHD",
        )
        return out
    shared = {
        "q": q,
        "k": k_pages,
        "v": v_pages,
        "out": out,
        "cu_seqlens_q": layout.starts,
        "max_seqlen_q": max(layout.queries),
        "seqused_k": layout.lengths,
        "max_seqlen_k": most_keys,
        "softmax_scale": scale,
        "causal": causal,
        "window_size": (window - 1, 0) if window else (-1, -1),
        "block_table": layout.table,
    }
    if backend == "vllm triton":
        segments = _segment_buffers(q, k_pages.shape[2], layout)
        unified_attention()(**shared, **segments, softcap=0.0, q_descale=None, k_descale=None, v_descale=None)
    else:
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        flash_attn_varlen_func(**shared, fa_version=int(backend.removeprefix(FLASH)))
    return out


def _backend(q: Tensor, k_pages: Tensor, layout: PageLayout) -> str:
    if not use_triton(q):
        return "torch"
    (_, page_size, _, dim), decoding = k_pages.shape, max(layout.queries) == 1
    if layout.flashinfer and decoding and page_size in (16, 32, 64) and dim in (64, 128):
        return "flashinfer"
    # FlashAttention would want the queries in fp8 as well. The Triton kernel widens the keys and values instead.
    version = flash_version(q.device, k_pages.dtype)
    if not version or page_size % 16 or dim % 8 or dim > 128:
        return "vllm triton"
    # Version 4 compiles a kernel when it first meets a new kind of batch, which for a prompt would be during a call.
    return f"{FLASH}{2 if version == 4 and not decoding else version}"


@functools.cache
def flash_version(device: torch.device, dtype: torch.dtype) -> int | None:
    """The FlashAttention that vLLM would pick for this card, or None where its compiled parts cannot serve."""
    if device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16):
        return None
    try:
        from vllm.vllm_flash_attn import is_fa_version_supported
    except ImportError:
        return None
    preferred = {9: 3, 10: 4}.get(torch.cuda.get_device_capability(device)[0], 2)
    return next((version for version in (preferred, 2) if is_fa_version_supported(version)), None)


def unified_attention() -> Any:
    """vLLM's Triton attention, imported on first use as that takes seconds."""
    try:
        from vllm.v1.attention.ops import triton_unified_attention
    except ImportError as error:
        raise ImportError(f"attention on a GPU needs vLLM ({error}): pip install 'antiphon[cuda]'") from error
    return triton_unified_attention.unified_attention


def flashinfer_decode() -> Any:
    """XQA on an H100 and trtllm-gen on a GB200. FlashInfer's other kernels plan each step on the host."""
    try:
        from flashinfer.decode import trtllm_batch_decode_with_kv_cache
    except ImportError as error:
        raise ImportError(f"FlashInfer cannot be imported ({error}): pip install 'antiphon[cuda]'") from error
    return trtllm_batch_decode_with_kv_cache


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    """It begins with semaphores, which must start at zero, and which each kernel leaves so."""
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _segment_buffers(q: Tensor, kv_heads: int, layout: PageLayout) -> dict[str, Tensor | int]:
    rows, heads, dim = q.shape
    if max(layout.queries) > 1 or rows * kv_heads > _ENOUGH_PROGRAMS:
        return {}
    # Allocated per call, so that a captured graph owns its buffers.
    empty = functools.partial(q.new_empty, dtype=torch.float32)
    return {
        "seq_threshold_3D": rows,
        "num_par_softmax_segments": _SEGMENTS,
        "softmax_segm_output": empty((rows, heads, _SEGMENTS, next_power_of_2(dim))),
        "softmax_segm_max": empty((rows, heads, _SEGMENTS)),
        "softmax_segm_expsum": empty((rows, heads, _SEGMENTS)),
    }


def paged_attention_reference(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, layout: PageLayout, *, causal: bool = True, window: int = 0
) -> Tensor:
    return _by_row(q, k_pages, v_pages, layout, causal, window, numpy=False)


def _by_row(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, layout: PageLayout, causal: bool, window: int, numpy: bool
) -> Tensor:
    _, page_size, kv_heads, dim = k_pages.shape
    most_keys = numpy * _numpy.ONE_THREAD * kv_heads // (q.shape[1] * dim)
    key = (page_size, causal, window, q.dtype)
    if key not in layout._rows:
        layout._rows[key] = _plan(layout, *key)
    outs = []
    for own, (pages, mask) in zip(q.split_with_sizes(layout.counts), layout._rows[key], strict=True):
        if own.shape[0] == 1 and mask.shape[1] <= most_keys:
            outs.append(_numpy.attend_once(own, k_pages, v_pages, pages, mask))
            continue
        k = k_pages.index_select(0, pages).to(q.dtype).view(1, -1, kv_heads, dim).transpose(1, 2)
        v = v_pages.index_select(0, pages).to(q.dtype).view(1, -1, kv_heads, dim).transpose(1, 2)
        if own.shape[0] == 1:  # the heads that share a KV head stand in as its queries, so K and V are read once
            out = F.scaled_dot_product_attention(own.view(1, kv_heads, -1, dim), k, v, mask).reshape(own.shape)
        else:
            out = F.scaled_dot_product_attention(own.transpose(0, 1)[None], k, v, mask, enable_gqa=True)
            out = out[0].transpose(0, 1)
        outs.append(out)
    return outs[0].contiguous() if len(outs) == 1 else torch.cat(outs)


def _plan(layout: PageLayout, page_size: int, causal: bool, window: int, dtype: torch.dtype) -> list[_Row]:
    rows = []
    for pages, length, queries in zip(layout.table, layout.lengths, layout.counts, strict=True):
        if pages.is_cpu:
            pages = pages[: max(1, cdiv(int(length), page_size))]
        keys = torch.arange(len(pages) * page_size, device=pages.device)
        last = length - 1 - (torch.arange(queries - 1, -1, -1, device=pages.device)[:, None] if causal else 0)
        hidden = (keys > last) | (keys <= last - window) if window else keys > last
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        rows.append(_Row(pages, mask.view(-1, len(keys))))
    return rows
