"""Attention over paged keys and values: vLLM's or FlashInfer's kernels on CUDA, and torch elsewhere."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.pages import INT4, Pages, page_elements
from antiphon.kernels.support import cpu_ops
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.overrides import recorder
from antiphon.kernels.support.triton_api import cdiv, next_power_of_2, use_triton

FLASH = "vllm flash-attention "  # and its version

# vLLM's Triton kernel runs one program per row and KV head. Below this many it pays to split each context as well.
_ENOUGH_PROGRAMS = 128
_SEGMENTS = 16
_WORKSPACE_BYTES = 256 * 2**20
_PROBE_KEYS = 150
_VLLM_INT8 = 2  # KVQuantMode.INT8_PER_TOKEN_HEAD
_UNUSED_IN_INT4 = dict.fromkeys(("sinks", "alibi_slopes", "qq_bias", "output_scale", "mm_prefix_range"))


class _Row(NamedTuple):
    pages: Tensor  # [P]
    mask: Tensor  # additive, [queries, P * page_size]


@dataclass(frozen=True, eq=False)
class PageLayout:
    """The page tables and lengths of one step's rows. Make a new one each step: it caches what the layers share."""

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


def _probe(q: Tensor, pages: Pages, layout: PageLayout, **_: object) -> tuple[str, dict[str, Any]]:
    """Makes harder arguments for the start-up check: the same heads and dtypes, over longer and shuffled contexts."""
    width, (page_size, heads), dim = layout.table.shape[1], pages.keys.shape[1:3], pages.dim
    queries = (min(max(layout.queries), 9), 1)
    lengths = [min(length, width * page_size) for length in (_PROBE_KEYS, 7)]
    seeded, used = torch.Generator().manual_seed(0), cdiv(lengths[0], page_size)
    table = F.pad(torch.randperm(2 * used, generator=seeded).view(2, used), (0, width - used))
    parts = (table, torch.tensor(lengths), torch.tensor((0, *queries)).cumsum(0))
    table, keys, starts = (part.to(q.device, torch.int32) for part in parts)
    block = pages.keys.new_empty(2, 2 * used, page_elements(page_size, heads, dim, pages.dtype))
    pages, cells = Pages.within(block, page_size, heads, dim), torch.arange(2 * used * page_size, device=q.device)
    pages.write(cells, *torch.randn(2, len(cells), heads, dim, generator=seeded).to(q))
    q = pages.turn(torch.randn(sum(queries), q.shape[1], dim, generator=seeded).to(q))
    layout = PageLayout(table, keys, starts, queries, layout.flashinfer)
    return _backend(q, pages, layout), {"q": q, "pages": pages, "layout": layout}


@checked(probe=_probe)
def paged_attention(q: Tensor, pages: Pages, layout: PageLayout, *, causal: bool = True, window: int = 0) -> Tensor:
    """Attends from queries [N, H, stored_dim], as `rope_write` returns them, over their pages. Returns [N, H, dim].

    A row's queries are its last positions. `window` counts the query's own key.
    """
    if not causal and (window or pages.dtype == INT4):
        raise ValueError("a window needs causal attention, and so do int4 pages")
    if counting := recorder.get():
        return counting.attention(q, pages, layout, window)
    backend = _backend(q, pages, layout)
    if backend == "torch":
        served = pages.dim == pages.stored_dim and cpu_ops.serves(q := q.contiguous(), pages.keys, pages.values)
        return (_on_cpu if served else _by_row)(q, pages, layout, causal, window)
    out, scale = q.new_empty(q.shape), pages.dim**-0.5
    most_keys = layout.table.shape[1] * pages.keys.shape[1]  # a bound that holds for every replay of a graph
    if backend == "flashinfer":
        flashinfer_decode()(
            query=q.contiguous(),
            kv_cache=(pages.keys, pages.values),
            workspace_buffer=_workspace(q.device),
            block_tables=layout.table.contiguous(),
            seq_lens=layout.lengths,
            max_seq_len=most_keys,
            bmm1_scale=scale,
            window_left=window - 1,
            out=out,
            kv_layout="NHD",
        )
        return pages.restore(out)
    shared = {
        "q": q,
        "out": out,
        "cu_seqlens_q": layout.starts,
        "max_seqlen_q": max(layout.queries),
        "seqused_k": layout.lengths,
        "softmax_scale": scale,
        "window_size": (window - 1, 0) if window else (-1, -1),
        "block_table": layout.table,
    }
    general = {"k": pages.keys, "v": pages.values, "max_seqlen_k": most_keys, "causal": causal}
    if backend != "vllm triton":
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        flash_attn_varlen_func(**shared, **general, fa_version=int(backend.removeprefix(FLASH)))
        return pages.restore(out)
    shared |= _segment_buffers(q, pages.keys.shape[2], layout) | {"softcap": 0.0}
    if pages.scales is not None:
        shared["k_scale_cache"], shared["v_scale_cache"] = pages.scales.mT
        general["kv_quant_mode"] = _VLLM_INT8
    if pages.dtype == INT4:
        _int4_attention(pages, shared)
    else:
        unified_attention()(**shared, **general, q_descale=None, k_descale=None, v_descale=None)
    return pages.restore(out)


def _int4_attention(pages: Pages, shared: dict[str, Any]) -> None:
    """Launches vLLM's int4 kernel directly. vLLM's own entry point would spend a dozen launches on rotations."""
    from vllm.v1.attention.ops.int4_per_token_head import _launch_packed_attn

    with _plain_tf32():
        _launch_packed_attn(
            **shared,
            **_UNUSED_IN_INT4,
            k_cache=pages.keys,
            v_cache=pages.values,
            use_alibi_sqrt=False,
            packing_factor=2,
        )


@contextmanager
def _plain_tf32() -> Iterator[None]:
    """Makes Triton multiply float32 in plain TF32, in which four bits are exact: one product in place of three."""
    from triton import knobs

    with knobs.language.scope():
        knobs.language.fp32_default = "tf32"
        yield


def _backend(q: Tensor, pages: Pages, layout: PageLayout) -> str:
    if not use_triton(q):
        return "torch"
    if pages.scales is not None:
        return "vllm triton"
    (_, page_size, _, dim), decoding = pages.keys.shape, max(layout.queries) == 1
    if layout.flashinfer and decoding and page_size in (16, 32, 64) and dim in (64, 128):
        return "flashinfer"
    # FlashAttention would want the queries in fp8 as well. The Triton kernel widens the keys and values instead.
    version = flash_version(q.device, pages.dtype)
    if not version or page_size % 16 or dim > 128:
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
    """Imports FlashInfer's decoding kernel: XQA on H100, trtllm-gen on GB200. Its others plan each step on the host."""
    try:
        from flashinfer.decode import trtllm_batch_decode_with_kv_cache
    except ImportError as error:
        raise ImportError(f"FlashInfer cannot be imported ({error}): pip install 'antiphon[cuda]'") from error
    return trtllm_batch_decode_with_kv_cache


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    """FlashInfer's scratch buffer. It begins with semaphores, which must start at zero and are left so."""
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _segment_buffers(q: Tensor, kv_heads: int, layout: PageLayout) -> dict[str, Any]:
    rows, heads, dim = q.shape
    split = max(layout.queries) == 1 and rows * kv_heads <= _ENOUGH_PROGRAMS

    def buffer(*shape: int) -> Tensor | None:
        """A buffer for partial results. It is allocated per call, so that a captured graph owns it."""
        return q.new_empty((rows, heads, _SEGMENTS, *shape), dtype=torch.float32) if split else None

    return {
        "seq_threshold_3D": rows,
        "num_par_softmax_segments": _SEGMENTS,
        "softmax_segm_output": buffer(next_power_of_2(dim)),
        "softmax_segm_max": buffer(),
        "softmax_segm_expsum": buffer(),
    }


def paged_attention_reference(
    q: Tensor, pages: Pages, layout: PageLayout, *, causal: bool = True, window: int = 0
) -> Tensor:
    return _by_row(q, pages, layout, causal, window)


def _on_cpu(q: Tensor, pages: Pages, layout: PageLayout, causal: bool, window: int) -> Tensor:
    """Takes a compiled loop for each short row, and the reference for the others."""
    queries, keys, values, table = map(cpu_ops.array, (q, pages.keys, pages.values, layout.table))
    out, start = np.zeros(queries.shape, np.float32), 0
    for row, (count, length) in enumerate(zip(layout.counts, cpu_ops.array(layout.lengths).tolist(), strict=True)):
        own, start = slice(start, start + count), start + count
        if count * length * queries.shape[1] <= cpu_ops.MOST_SCORES:
            cpu_ops.loops().attend(queries[own], keys, values, table[row], length, causal, window, out[own])
        else:
            out[own] = _attend_row(q[own], pages, _rows(layout, pages, causal, window, q.dtype)[row]).numpy()
    return cpu_ops.tensor(out)


def _by_row(q: Tensor, pages: Pages, layout: PageLayout, causal: bool, window: int) -> Tensor:
    rows = zip(q.split_with_sizes(layout.counts), _rows(layout, pages, causal, window, q.dtype), strict=True)
    return pages.restore(torch.cat([_attend_row(own, pages, row) for own, row in rows]))


def _attend_row(q: Tensor, pages: Pages, row: _Row) -> Tensor:
    kv_heads, dim, scale = pages.keys.shape[2], pages.stored_dim, pages.dim**-0.5
    k, v = (side.reshape(1, -1, kv_heads, dim).transpose(1, 2) for side in pages.select(row.pages).widened(q.dtype))
    if len(q) == 1:  # the heads that share a KV head stand in as its queries, so K and V are read once
        out = F.scaled_dot_product_attention(q.view(1, kv_heads, -1, dim), k, v, row.mask, scale=scale)
        return out.reshape(q.shape)
    out = F.scaled_dot_product_attention(q.transpose(0, 1)[None], k, v, row.mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def _rows(layout: PageLayout, pages: Pages, causal: bool, window: int, dtype: torch.dtype) -> list[_Row]:
    if (key := (pages.keys.shape[1], causal, window, dtype)) not in layout._rows:
        layout._rows[key] = _plan(layout, *key)
    return layout._rows[key]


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
