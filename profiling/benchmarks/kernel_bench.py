"""Times each kernel against the way one would write it in plain torch, and sampling against FlashInfer."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon import kernels
from antiphon.engine.devices import card_name
from antiphon.kernels.support.tuning import graph_ms, tuning
from antiphon.model_defs.base.model import computing_on

Work = Callable[[], object]

_CPU_SECONDS = 0.5  # per case
_PAGE_SIZE = 16


class _Case(NamedTuple):
    name: str
    ours: Work
    peer: str
    theirs: Work | None  # None where the peer is not installed


def run(device: torch.device) -> list[dict[str, Any]]:
    """One row per kernel and shape: name, ours_ms, peer, peer_ms and ratio (above 1, ours is faster)."""
    cuda = device.type == "cuda"
    rows = []
    with computing_on(device), torch.random.fork_rng([device] if cuda else []):
        torch.manual_seed(0)
        for case in _cases(device):
            works = [case.ours] if case.theirs is None else [case.ours, case.theirs]
            if cuda:
                with tuning(card_name(device)):  # as a runtime would
                    case.ours()
            ours_ms, *others = [graph_ms(work) for work in works] if cuda else _time_in_turns(works)
            peer_ms = others[0] if others else None
            ratio = None if peer_ms is None else peer_ms / ours_ms
            rows.append({"name": case.name, "ours_ms": ours_ms, "peer": case.peer, "peer_ms": peer_ms, "ratio": ratio})
    return rows


def _time_in_turns(works: list[Work]) -> list[float]:
    """Each one's best time. They alternate, so that a busy spell slows them alike."""
    times: list[list[float]] = [[] for _ in works]
    end = time.perf_counter() + _CPU_SECONDS
    while len(times[0]) < 3 or time.perf_counter() < end:
        for work, own in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            own.append(time.perf_counter() - start)
    return [1000 * min(own) for own in times]


def _cases(device: torch.device) -> Iterator[_Case]:
    if device.type == "cuda":
        yield from _glue(device, torch.bfloat16, 64, 4096, 12288, 32, 8)
        yield from _attention(device, torch.bfloat16, 64, 1024, 32, 8, 128)
        yield from _sampling(device, torch.bfloat16, 128, 151_748)
    else:
        yield from _glue(device, torch.float32, 1, 960, 2560, 15, 5)
        yield from _attention(device, torch.float32, 1, 320, 15, 5, 64)
        yield from _sampling(device, torch.float32, 1, 49_152)
    rows = 64 if device.type == "cuda" else 1
    yield _upsampler(device, rows, 32, 256, 128, 8)
    yield _upsampler(device, rows, 2048, 64, 32, 4)
    yield _residual_block(device, rows, 256, 128, 7, 3)
    yield _residual_block(device, rows, 2048, 64, 5, 6)
    yield _residual_block(device, rows, 8192, 32, 7, 12)


def _glue(
    device: torch.device, dtype: torch.dtype, rows: int, width: int, hidden: int, heads: int, kv_heads: int
) -> Iterator[_Case]:
    dim = width // heads
    x, residual, weight, gate_up, qkv, pages = (
        torch.randn(shape, device=device, dtype=dtype)
        for shape in (
            (rows, width),
            (rows, width),
            (width,),
            (rows, 2 * hidden),
            (rows, (heads + 2 * kv_heads) * dim),
            (2, rows, _PAGE_SIZE, kv_heads, dim),
        )
    )
    k_pages, v_pages = pages
    cos, sin = torch.randn(2, rows, dim, device=device)
    cells = torch.arange(rows, device=device) * _PAGE_SIZE

    def rotate(part: Tensor) -> Tensor:
        turned = torch.cat((-part[..., dim // 2 :], part[..., : dim // 2]), -1)
        return torch.addcmul(part * cos[:, None], turned, sin[:, None]).to(dtype)

    def rope_write() -> Tensor:
        q, k, v = qkv.view(rows, -1, dim).split_with_sizes((heads, kv_heads, kv_heads), 1)
        k_pages.flatten(0, 1)[cells] = rotate(k)
        v_pages.flatten(0, 1)[cells] = v
        return rotate(q)

    yield _Case(
        f"rms_norm {rows}x{width}",
        lambda: kernels.rms_norm(x, weight, 1e-5, residual),
        "torch",
        lambda: F.rms_norm(x + residual, (width,), weight, 1e-5),
    )
    yield _Case(
        f"swiglu {rows}x{hidden}",
        lambda: kernels.swiglu(gate_up),
        "torch",
        lambda: F.silu(gate_up[:, :hidden]) * gate_up[:, hidden:],
    )
    yield _Case(
        f"rope_write {rows}x{heads}+{kv_heads}x{dim}",
        lambda: kernels.rope_write(qkv, cells, kernels.Pages(k_pages, v_pages, dim), (cos, sin)),
        "torch",
        rope_write,
    )


def _attention(
    device: torch.device, dtype: torch.dtype, rows: int, length: int, heads: int, kv_heads: int, dim: int
) -> Iterator[_Case]:
    if kernels.backends(device, dtype)["paged_attention"].startswith("missing"):
        return
    table = torch.randperm(rows * length // _PAGE_SIZE, device=device, dtype=torch.int32).view(rows, -1)
    k_pages, v_pages = torch.randn(2, table.numel(), _PAGE_SIZE, kv_heads, dim, device=device, dtype=dtype)
    q = torch.randn(rows, heads, dim, device=device, dtype=dtype)
    starts = torch.arange(rows + 1, device=device, dtype=torch.int32)
    layout = kernels.PageLayout(table, table.new_full((rows,), length), starts, (1,) * rows)

    def gathered() -> Tensor:
        k, v = (pages[table].flatten(1, 2).transpose(1, 2) for pages in (k_pages, v_pages))
        return F.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)

    name = f"paged_attention {rows}x{length} keys"
    ours = partial(kernels.paged_attention, q, kernels.Pages(k_pages, v_pages, dim))
    yield _Case(name, partial(ours, layout), "torch", gathered)
    if device.type == "cuda":
        missing = kernels.backends(device, dtype, flashinfer=True)["paged_attention"].startswith("missing")
        theirs = None if missing else partial(ours, replace(layout, flashinfer=True))
        yield _Case(name, partial(ours, layout), "flashinfer", theirs)


def _sampling(device: torch.device, dtype: torch.dtype, rows: int, vocab: int) -> Iterator[_Case]:
    logits = 3 * torch.randn(rows, vocab, device=device, dtype=dtype)
    for top_k, top_p in ((50, 0.9), (250, 1.0), (0, 0.9)):
        yield from _sampling_with(logits, top_k, top_p)


def _sampling_with(logits: Tensor, top_k: int, top_p: float) -> Iterator[_Case]:
    rows, vocab = logits.shape
    slots = torch.arange(rows, device=logits.device)
    settings = torch.tensor([[1.0, top_k, top_p, 1.0]] * rows, device=logits.device)

    def ours() -> Tensor:
        return kernels.sample(logits, slots, settings, slots, slots)

    def plain() -> Tensor:
        values, ids = logits.topk(top_k) if top_k else logits.sort(descending=True)
        chances = values.float().softmax(1)
        if top_p < 1:
            chances = chances.masked_fill(chances.cumsum(1) - chances >= top_p, 0)
        return ids.gather(1, (chances / torch.empty_like(chances).exponential_()).argmax(1, keepdim=True))

    name = f"sample {rows}x{vocab} top_k={top_k} top_p={top_p}"
    yield _Case(name, ours, "torch", plain)
    if logits.is_cuda:
        yield _Case(name, ours, "flashinfer", _flashinfer(logits, top_k, top_p))


def _flashinfer(logits: Tensor, top_k: int, top_p: float) -> Work | None:
    try:
        from flashinfer import sampling
    except ImportError:
        return None
    wide = logits.float()  # the dtype it samples from; the conversion is not charged to it
    noise = {"seed": 0, "offset": 0}  # without both it sets the state of torch's generator, which a graph cannot hold
    if not top_k:
        return lambda: sampling.top_p_sampling_from_probs(sampling.softmax(wide), top_p, **noise)
    if top_p == 1:
        return lambda: sampling.top_k_sampling_from_probs(sampling.softmax(wide), top_k, **noise)
    return lambda: sampling.top_k_top_p_sampling_from_logits(wide, top_k, top_p, **noise)


def _stream(x: Tensor, conv: kernels.ConvWeight, skip: int | None) -> tuple[Work, Callable[[], Tensor]]:
    """Our step, and the window that a channels-first streaming layer builds for its own."""
    rows, _, channels = x.shape
    slots, state = torch.arange(rows, device=x.device), x.new_zeros((rows, conv.reach, channels))
    x_first, state_first = x.mT.contiguous(), state.mT.contiguous()

    def window() -> Tensor:
        joined = torch.cat((state_first[slots], x_first), 2)
        state_first[slots] = joined[..., -conv.reach :]
        return joined

    return lambda: kernels.stream_conv(x, conv, state, slots, slope=0.1, skip=skip), window


def _upsampler(device: torch.device, rows: int, steps: int, inputs: int, outputs: int, stride: int) -> _Case:
    weight, bias = torch.randn(inputs, outputs, 2 * stride, device=device), torch.randn(outputs, device=device)
    x = torch.randn(rows, steps, inputs, device=device)
    ours, window = _stream(x, kernels.pack_conv_transpose(weight, bias, stride), None)

    def plain() -> Tensor:
        return F.conv_transpose1d(F.leaky_relu(window(), 0.1), weight, bias, stride, padding=stride)

    return _Case(f"stream_conv {rows}x{steps} {inputs}->{outputs} stride={stride}", ours, "torch", plain)


def _residual_block(device: torch.device, rows: int, steps: int, channels: int, size: int, dilation: int) -> _Case:
    weight, bias = torch.randn(channels, channels, size, device=device), torch.randn(channels, device=device)
    conv = kernels.pack_conv(weight, bias, dilation)
    skip = conv.reach // 2
    ours, window = _stream(torch.randn(rows, steps, channels, device=device), conv, skip)

    def plain() -> Tensor:
        joined = window()
        return F.conv1d(F.leaky_relu(joined, 0.1), weight, bias, dilation=dilation) + joined[..., skip:-skip]

    name = f"stream_conv {rows}x{steps} {channels}->{channels} size={size} dilation={dilation}"
    return _Case(name, ours, "torch", plain)
