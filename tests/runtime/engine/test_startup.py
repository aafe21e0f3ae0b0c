"""A card's start-up, on the CPU. `rerun` stands in for a graph, and plain functions for faulty kernels."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from harness import assert_same, conversation, load, run

import antiphon
from antiphon.engine.runner import Runner
from antiphon.engine.startup import check_graphs, check_kernels, prepare
from antiphon.kernels import attention, sampling, stream_history
from antiphon.kernels import ring_attention as ring
from antiphon.kernels.support.checking import checking, difference
from antiphon.model_defs.registry import MODELS
from antiphon.profiling.gpu_check.graph_check import rerun

CPU = torch.device("cpu")


def stale(forward):
    output = forward()
    return lambda: output


@torch.inference_mode()
def start(runtime, capture=rerun, check=True):
    prepare(Runner(CPU, capture), runtime._backend.model.stages, runtime._backend.engine.memory, nullcontext(), check)


@pytest.mark.parametrize("model", MODELS)
def test_it_passes_and_leaves_no_trace_and_names_every_graph_that_does_nothing(model):
    with load(model, sessions=1) as runtime, torch.inference_mode():
        memory, stages = runtime._backend.engine.memory, runtime._backend.model.stages

        def state():
            return [s.values[1:].clone() for s in memory.states] + [c.pages[:, :, 1:].clone() for c in memory.caches]

        before = state()
        start(runtime)
        assert all(map(torch.equal, before, state()))
        broken = Runner(CPU, stale)
        found = check_graphs(broken, stages, memory)
        assert len(found) == len(broken.graphs)
        assert all(any(f"stage {stage.name}," in line for line in found) for stage in stages if stage.graphed)


def test_one_wrong_graph_stops_the_start_by_name_unless_the_check_is_off():
    def capture(forward):
        step = forward.__self__
        return (stale if len(step.inputs.views(step.inbox)[0]) == 2 else rerun)(forward)

    with load("moshi", sessions=3) as runtime:
        with pytest.raises(antiphon.ModelError, match=r"failed: the graph of the stage tick, for 2 rows[^;]*$"):
            start(runtime, capture)
        start(runtime, capture, check=False)


def test_a_session_is_the_same_after_it():
    with load("cascade", sessions=2) as plain, load("cascade", sessions=2) as started:
        start(started)
        assert_same(run(plain, *conversation(plain)), run(started, *conversation(started)))


class Launch:
    def __init__(self, work):
        self.work = work

    def __getitem__(self, grid):
        return self.work


def test_a_wrong_kernel_is_named(monkeypatch):
    monkeypatch.setattr(ring, "use_triton", lambda _: True)
    monkeypatch.setattr(ring, "_attend_ring", Launch(lambda *arguments, **_: arguments[5].fill_(1)))
    with load("moshi", sessions=1) as runtime, pytest.raises(antiphon.ModelError) as raised:
        start(runtime)
    assert "the kernel ring_attention, in the stage tick, differs" in str(raised.value)
    assert str(raised.value).count("the kernel") == 1


def test_a_kernel_that_only_leaves_its_state_wrong_is_named(monkeypatch):
    monkeypatch.setattr(stream_history, "use_triton", lambda _: True)
    monkeypatch.setattr(stream_history, "_delay", Launch(lambda y_ptr, **_: y_ptr.zero_()))
    monkeypatch.setattr(stream_history, "_advance", Launch(lambda **_: None))
    with checking() as found:
        stream_history.stream_delay(torch.ones(1, 2, 4), torch.zeros(3, 2, 4), torch.tensor([1]))
    assert list(found) == ["stream_delay"]


def test_a_kernel_that_is_wrong_only_once_its_slot_has_a_history_is_named(monkeypatch):
    def forgetful(qkv, turns, rings, slots, starts, out, span, **_):
        step = ring.RingStep(slots, starts, torch.view_as_complex(turns), rings.shape[1], span)
        out.copy_(ring.ring_attention_reference(qkv, rings.zero_(), step))

    with load("moshi", sessions=1) as runtime, torch.inference_mode():
        monkeypatch.setattr(ring, "use_triton", lambda _: True)
        monkeypatch.setattr(ring, "_attend_ring", Launch(forgetful))
        (found,) = check_kernels(runtime._backend.model.stages, runtime._backend.engine.memory)
    assert found.startswith("the kernel ring_attention, in the stage tick")


@pytest.mark.parametrize("model", ["cascade", "personaplex", "easymagpie"])
def test_the_check_samples(model, monkeypatch):
    temperatures, reference = [], sampling.sample_reference

    def noting(logits, slots, settings, *rest, **named):
        temperatures.append(float(settings[slots[0], 0]))
        return reference(logits, slots, settings, *rest, **named)

    with load(model, sessions=1) as runtime, torch.inference_mode():
        monkeypatch.setattr(sampling, "sample_reference", noting)
        check_kernels(runtime._backend.model.stages, runtime._backend.engine.memory)
    assert max(temperatures) > 0


def test_a_card_gets_float32_sums_and_no_attention_plans_in_mid_call():
    script = """
import torch, triton
from antiphon.engine.startup import set_cuda_arithmetic
set_cuda_arithmetic()
cuda = torch.backends.cuda
print(torch.backends.cudnn.allow_tf32, cuda.matmul.allow_fp16_reduced_precision_reduction, cuda.cudnn_sdp_enabled())
print(triton.knobs.language.fp32_default)
"""
    assert subprocess.check_output([sys.executable, "-Pc", script], text=True).split() == ["False"] * 3 + ["tf32x3"]


def test_attention_that_is_wrong_only_past_the_first_page_is_named_with_its_back_end(monkeypatch):
    def first_page_only(q, k, v, out, cu_seqlens_q, seqused_k, block_table, **_):
        queries = tuple(cu_seqlens_q.diff().tolist())
        layout = attention.PageLayout(block_table, seqused_k.clamp_max(16), cu_seqlens_q, queries)
        out.copy_(attention.paged_attention_reference(q, attention.Pages(k, v, q.shape[2]), layout))

    with load("moshi", sessions=1) as runtime, torch.inference_mode():
        monkeypatch.setattr(attention, "use_triton", lambda _: True)
        monkeypatch.setattr(attention, "unified_attention", lambda: first_page_only)
        (found,) = check_kernels(runtime._backend.model.stages, runtime._backend.engine.memory)
    assert found.startswith("the kernel paged_attention (vllm triton), in the stage tick")


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [
        ([1.0, 3.0], [1.0, 4.0], 0.25),
        ([1, 3], [1, 4], torch.inf),
        ([torch.nan, 1.0], [0.0, 1.0], torch.inf),
        ([0.0, 1.0], [torch.nan, 1.0], torch.inf),
        ([torch.nan, -torch.inf, 0.0], [torch.nan, -torch.inf, 0.0], 0),
        ([1.0], [0.0], torch.inf),
    ],
)
def test_the_measure_of_a_difference(got, expected, error):
    assert difference([torch.tensor(got)], [torch.tensor(expected)]) == error
