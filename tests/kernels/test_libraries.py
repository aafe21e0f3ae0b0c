"""Our calls to FlashAttention and FlashInfer, through those libraries' own Python.

Their modules import only beside compiled parts, so single functions are taken from the source. Where one would enter
compiled code, our reference computes the attention that the arguments arriving there describe.
"""

import __future__

import ast
import inspect
import re
import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import antiphon
from antiphon.engine.devices import choose_attention
from antiphon.kernels import PageLayout, Pages, attention, backend_report, backends, paged_attention
from antiphon.kernels.attention import paged_attention_reference
from antiphon.model_defs.base.memory import KvCache, Memory, PagedKV
from antiphon.profiling.benchmarks import kernel_bench
from antiphon.profiling.costs.counting import count
from antiphon.profiling.peers.references import reference_path

DECODE, MIXED = [(1, 70), (1, 21), (1, 1)], [(1, 70), (9, 40), (18, 18)]
FLASH = "vllm.vllm_flash_attn.flash_attn_interface"


@cache
def definitions(module):
    tree = ast.parse(reference_path(module).read_text())
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


def real(module, name, **scope):
    node = definitions(module)[name]
    node.decorator_list = []
    scope = {"torch": torch} | scope
    exec(compile(ast.Module([node], []), module, "exec", __future__.annotations.compiler_flag), scope)
    return scope[name]


def bound(function, then):
    """Takes what `function` takes, and gives `then` every argument by name."""

    def call(*args, **named):
        given = inspect.signature(function).bind(*args, **named)
        given.apply_defaults()
        return then(SimpleNamespace(**given.arguments))

    return call


def attend(out, q, k, v, table, lengths, starts, scale, causal=True, window=0):
    assert table.dtype == lengths.dtype == starts.dtype == torch.int32
    layout = PageLayout(table, lengths, starts, tuple(starts.diff().tolist()))
    q = q * scale * q.shape[-1] ** 0.5
    return out.copy_(paged_attention_reference(q, Pages(k, v, q.shape[-1]), layout, causal=causal, window=window))


@pytest.fixture(autouse=True)
def _as_on_a_card(monkeypatch):
    monkeypatch.setattr(attention, "use_triton", lambda _: True)


def assert_right(arguments, options):
    expected = paged_attention_reference(*arguments, **options)
    torch.testing.assert_close(paged_attention(*arguments, **options), expected)


@pytest.mark.parametrize("options", [{}, {"window": 20}, {"causal": False}])
@pytest.mark.parametrize(("card", "rows", "version"), [(3, DECODE, 3), (3, MIXED, 3), (4, DECODE, 4), (4, MIXED, 2)])
@pytest.mark.parametrize("dim", [64, 72])
def test_flash_attention(paged, monkeypatch, card, rows, version, options, dim):
    entered = []

    def fa2(q, k, v, out, starts, _, lengths, __, table, *rest):
        entered.append(2)
        return attend(out, q, k, v, table, lengths, starts, rest[4], rest[6], rest[7] + 1), None

    def fa3(q, k, v, *rest):
        entered.append(3)
        assert rest[9:11] == (max(queries for queries, _ in rows), 80)
        return attend(rest[3], q, k, v, rest[11], rest[8], rest[4], rest[20], rest[21], rest[22] + 1), None, None, None

    def fa4(a):
        entered.append(4)
        assert a.k.shape[-1] % 16 == 0  # as its compiled kernel does, in flash_fwd_sm100.py
        window = 0 if a.window_size_left is None else a.window_size_left + 1
        out = attend(a.out, a.q, a.k, a.v, a.page_table, a.seqused_k, a.cu_seqlens_q, a.softmax_scale, a.causal, window)
        return out, None, None, None

    cute = "vllm.vllm_flash_attn.cute.interface"
    monkeypatch.setitem(sys.modules, cute, SimpleNamespace(_flash_attn_fwd=bound(real(cute, "_flash_attn_fwd"), fa4)))
    monkeypatch.setattr(torch.ops, "_vllm_fa2_C", SimpleNamespace(varlen_fwd=fa2))
    monkeypatch.setattr(torch.ops, "_vllm_fa3_C", SimpleNamespace(fwd=fa3))
    varlen = real(
        FLASH, "flash_attn_varlen_func", DEFAULT_FA_VERSION=2, maybe_contiguous=real(FLASH, "maybe_contiguous")
    )
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", SimpleNamespace(flash_attn_varlen_func=varlen))
    monkeypatch.setattr(attention, "flash_version", lambda *_: card)
    assert_right(paged(rows, 4, 2, dim), options)
    assert entered == [version]


def flashinfer_on(major, monkeypatch, attend=attend):
    def xqa(_, __, heads, window, q_scale, out, rcp, q, sinks, k, v, ___, ____, table, most, lengths, rows, kv, *rest):
        assert (heads, most, rcp, kv) == (k.shape[2], 16 * table.shape[1], 1, 1)
        assert rest[0].dtype == torch.uint8
        starts, scale = torch.arange(rows + 1, dtype=torch.int32), q_scale * q.shape[-1] ** -0.5
        attend(out[:, 0], q[:, 0], k, v, table, lengths[:, 0], starts, scale, window=window)

    def trtllm(out, _, q, k, v, workspace, __, table, lengths, queries, most, scale, after, *rest):
        assert (queries, most, after) == (1, 16 * table.shape[1], 1)
        starts = torch.arange(rest[3] + 1, dtype=torch.int32)
        attend(out, q, k.transpose(1, 2), v.transpose(1, 2), table, lengths, starts, scale, window=rest[4] + 1)

    card = {
        "device_support_pdl": bool,
        "get_compute_capability": lambda _: (major, 0),
        "get_device_sm_count": lambda _: 132,
        "FP4Tensor": type("FP4Tensor", (), {}),
        "get_xqa_module": lambda *_: SimpleNamespace(xqa=xqa),
        "get_trtllm_gen_fmha_module": lambda: SimpleNamespace(trtllm_paged_attention_decode=trtllm),
        "_resolve_trtllm_gen_multi_ctas_kv_counter_buffer": mock.Mock(),
    }
    for module, name in [
        ("utils", "check_shape_dtype_device"),
        ("utils", "_check_block_tables_shape"),
        ("xqa", "xqa"),
        ("decode", "_get_trtllm_gen_bmm1_scale_arg"),
        ("decode", "xqa_batch_decode_with_kv_cache"),
        ("decode", "trtllm_batch_decode_with_kv_cache"),
    ]:
        card[name] = real(f"flashinfer.{module}", name, **card)
    monkeypatch.setitem(sys.modules, "flashinfer.decode", SimpleNamespace(**card))
    monkeypatch.setattr(attention, "_workspace", lambda device: torch.zeros(16, dtype=torch.uint8))


@pytest.mark.parametrize("options", [{}, {"window": 20}, {"window": 1}, {"causal": False}])
@pytest.mark.parametrize("major", [9, 10])
def test_flashinfer(paged, monkeypatch, major, options):
    flashinfer_on(major, monkeypatch)
    *tensors, layout = paged(DECODE, 4, 2, 64)
    assert_right((*tensors, replace(layout, flashinfer=True)), options)


@pytest.mark.parametrize("major", [9, 10])
def test_flashinfer_reads_nothing_on_the_host_so_a_graph_can_hold_it(paged, monkeypatch, major):
    flashinfer_on(major, monkeypatch, attend=(entered := mock.Mock()))
    *tensors, layout = paged(DECODE, 4, 2, 64, "meta")
    assert count(lambda: paged_attention(*tensors, replace(layout, flashinfer=True))).syncs == 0
    assert entered.call_count == 1


@pytest.mark.parametrize(
    ("chosen", "counts", "dim", "backend"),
    [
        (True, (1, 1), 128, "flashinfer"),
        (True, (5, 1), 128, "vllm triton"),
        (True, (1, 1), 72, "vllm triton"),
        (False, (1, 1), 128, "vllm triton"),
    ],
)
def test_the_choice_reaches_each_step_that_flashinfer_has_a_kernel_for(chosen, counts, dim, backend):
    memory = Memory(2, torch.device("cpu"), flashinfer=chosen)
    kv = PagedKV(memory, "cache", layers=1, heads=1, head_dim=dim, tokens=32, dtype=torch.bfloat16)
    memory.allocate_pages()
    layout = kv.append(torch.tensor([1, 2]), counts).layout
    assert attention._backend(torch.empty(0), kv.layers[0], layout) == backend


def test_flashinfer_is_chosen_by_argument_or_environment_and_refused_where_it_cannot_run(monkeypatch):
    cuda = torch.device("cuda")
    monkeypatch.setenv("ANTIPHON_ATTENTION", "flashinfer")
    assert (choose_attention(None, cuda), choose_attention("vllm", cuda)) == ("flashinfer", "vllm")
    assert choose_attention(None, torch.device("cpu")) == "torch"
    assert choose_attention(None, cuda, KvCache.FP8) == "flashinfer"
    with pytest.raises(antiphon.Unsupported, match="cannot read int8 pages"):
        choose_attention(None, cuda, KvCache.INT8)
    with pytest.raises(antiphon.Unsupported, match="needs a CUDA device"):
        antiphon.Runtime("piper", device="cpu", attention="flashinfer")
    monkeypatch.setenv("ANTIPHON_ATTENTION", "flash")
    assert choose_attention(None, torch.device("cpu")) == "torch"
    with pytest.raises(antiphon.Unsupported, match="ANTIPHON_ATTENTION 'flash' is not supported"):
        choose_attention(None, cuda)

    def reported(dtype=torch.bfloat16, card=90):
        monkeypatch.setattr(backend_report, "architecture", lambda _: card)
        return backends(cuda, dtype, flashinfer=True)["paged_attention"]

    monkeypatch.setattr(backend_report, "flash_version", lambda *_: 3)
    flashinfer_on(9, monkeypatch)
    assert reported() == "flashinfer for decoding, and otherwise vllm flash-attention 3"
    assert reported(torch.float32) == reported(card=80)
    assert reported(card=80).startswith("missing: FlashInfer needs bfloat16")
    monkeypatch.setitem(sys.modules, "flashinfer.decode", None)
    assert re.match(r"missing: .*antiphon\[cuda\]", reported())


@pytest.mark.parametrize(("top_k", "top_p"), [(50, 0.9), (250, 1.0), (0, 0.9)])
def test_the_samplers_baseline_fits_flashinfer_and_leaves_torchs_generator_alone(monkeypatch, top_k, top_p):
    sampling = SimpleNamespace(softmax=bound(real("flashinfer.sampling", "softmax"), lambda given: given.logits))
    for name in ("top_p_sampling_from_probs", "top_k_sampling_from_probs", "top_k_top_p_sampling_from_logits"):
        setattr(sampling, name, bound(real("flashinfer.sampling", name), vars))
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(sampling=sampling))
    given = kernel_bench._flashinfer(torch.zeros(2, 300), top_k, top_p)()
    assert (given.get("top_k", 0), given.get("top_p", 1.0)) == (top_k, top_p)
    assert None not in (given["seed"], given["offset"])


def test_this_is_the_flashinfer_that_vllm_pins():
    (metadata,) = reference_path("vllm").parent.glob("vllm-*.dist-info/METADATA")
    pinned = re.search(r"flashinfer-python==(\S+)", metadata.read_text())[1]
    assert (reference_path("flashinfer").parent / f"flashinfer_python-{pinned}.dist-info").is_dir()
