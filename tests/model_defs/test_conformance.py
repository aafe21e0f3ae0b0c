"""What every model must do, on tiny weights in float32. `--model package.module:Class` runs it on your own."""

from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import (
    COMMIT,
    assert_same,
    conversation,
    held,
    is_picture,
    load,
    read,
    resources,
    run,
    run_together,
    send,
    sound,
    wait_for,
    wait_until_idle,
    watching,
)

import antiphon
from antiphon.engine.batches import collate
from antiphon.engine.runner import Runner
from antiphon.model_defs.base.memory import KvCache, Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.base.sampler import Step
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.registry import MODELS, find_model
from antiphon.profiling.gpu_check.graph_check import rerun
from antiphon.scheduler.session import Kind

LIMITS = {"minicpm-o": {"context_tokens": 224}}  # so that one conversation slides its window
EARED = ("minicpm-o", "moshi")  # which run here with Whisper beside them
SEEDED = MODELS.keys() - {"mimi"}  # whose output is known to depend on the seed
SHARED = {"talker.prefill", "talker.prompt"}  # stages whose work later callers inherit


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.option.model
    metafunc.parametrize("model", [chosen] if chosen else [*MODELS, "echo:Echo"])


def load_whole(model, **arguments):
    weights = {"model": "tiny", "ear": "tiny"} if model in EARED else "tiny"
    return load(model, weights, **arguments, **LIMITS.get(model, {}))


@cache
def has_pages(model):
    memory = Memory(1, torch.device("meta"))
    find_model(model)(Setup("tiny", Precision.FLOAT32, antiphon.Limits(sessions=1), memory))
    return bool(memory.caches)


@pytest.fixture(autouse=True)
def _batches_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Setup, "heavy_batch", 32)


@pytest.fixture(params=[None, *(pytest.param(kind, marks=pytest.mark.full) for kind in KvCache)], ids=str)
def kv_cache(request, model, monkeypatch):
    """A batch's size changes a product's last bit, which narrow pages can round to a whole step. Not in float64."""
    if request.param and not has_pages(model):
        pytest.skip("it has no pages")
    for name in ("linear", "conv1d") if request.param else ():
        monkeypatch.setattr(F, name, partial(in_float64, getattr(F, name)))
    return request.param


def in_float64(product, x, *rest, **options):
    return product(x.double(), *(part.double() if torch.is_tensor(part) else part for part in rest), **options).to(x)


@pytest.fixture
def runtime(model, kv_cache):
    with load_whole(model, kv_cache=kv_cache, sessions=6) as runtime:
        yield runtime


TOOL_CALL = {"instructions": "", "tools": [{"name": "clock"}], "tool_choice": "required"}


def callers(runtime, count=5):
    return [(conversation(runtime, variant), {"seed": variant}) for variant in range(count)]


def test_the_harness_conversation_uses_every_stage_and_the_seed(model, runtime):
    with watching(runtime) as waves:
        result = run(runtime, *conversation(runtime))
        if runtime._backend.model.takes("tool_choice"):
            run(runtime, "Go", **TOOL_CALL)
    assert {stage for stage, _ in waves} == set(runtime._backend.model.stages)
    assert len(result.ends) == 2
    assert result.audio.std() > 0.01
    assert np.isfinite(result.audio).all()
    if model in SEEDED:
        with pytest.raises(AssertionError):
            assert_same(result, run(runtime, *conversation(runtime), seed=1))


@pytest.mark.parametrize("seed", range(3))
def test_streamed_equals_whole(runtime, seed):
    rng, script = np.random.default_rng(seed), conversation(runtime, seed)
    with runtime.open(seed=0) as session:
        for piece in script:
            if piece is COMMIT or is_picture(piece):
                send(session, [piece])
                continue
            cuts = [0, *np.sort(rng.integers(0, len(piece), 9)), len(piece)]
            for start, end in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
                session.send(piece[start:end])
                if rng.random() < 0.5:
                    wait_until_idle(runtime)
        session.send(None)
        assert_same(read(session), run(runtime, *script))


def test_batched_equals_alone(runtime):
    with watching(runtime) as waves:
        together = run_together(runtime, callers(runtime))
    assert max(len(slots) for _, slots in waves) > 1
    for result, (script, settings) in zip(together, callers(runtime), strict=True):
        assert_same(result, run(runtime, *script, **settings))


def test_graphs_padded_to_buckets_equal_plain_batches(runtime):
    plain, engine = run_together(runtime, callers(runtime)), runtime._backend.engine
    engine.runner, engine.scheduler.lookahead = Runner(torch.device("cpu"), rerun), True
    with torch.inference_mode():
        engine.runner.warm_up(runtime._backend.model.stages, runtime.limits.sessions)
    captured = len(engine.runner.graphs)
    for one, other in zip(plain, run_together(runtime, callers(runtime)), strict=True):
        assert_same(one, other)
    assert len(engine.runner.graphs) == captured > 0


def test_steps_that_ran_ahead_and_were_discarded_change_nothing(runtime):
    if not any(isinstance(stage, Step) for stage in runtime._backend.model.stages):
        pytest.skip("it has no stage that can run ahead")
    results, rows = [], []
    for lookahead in (False, True):
        runtime._backend.engine.scheduler.lookahead = lookahead
        with watching(runtime) as waves:
            results.append(run_together(runtime, callers(runtime)))
        rows.append(sum(len(slots) for stage, slots in waves if isinstance(stage, Step)))
    assert rows[1] > rows[0]
    for one, other in zip(*results, strict=True):
        assert_same(one, other)


def test_a_reused_slot_equals_a_fresh_one(model, kv_cache):
    with load_whole(model, kv_cache=kv_cache, sessions=1) as runtime:
        fresh = run(runtime, *conversation(runtime))
        for stage in runtime._backend.model.stages:  # each caller leaves the slot in the middle of a different stage
            own = {"instructions": f"Be {stage.name}."} if runtime._backend.model.takes("instructions") else {}
            own = TOOL_CALL if stage.name == "thinker.call" else own
            with held(runtime, stage.name) as reached:
                session = runtime.open(seed=9, **own)
                send(session, [*conversation(runtime, 3), None])
                wait_for(lambda: reached.is_set() or session.done)  # noqa: B023
                assert reached.is_set() or stage.name in SHARED
                session._ask_to_close()
            session.close()
            assert_same(fresh, run(runtime, *conversation(runtime)))


def test_a_step_leaves_every_other_slot_untouched(runtime):
    memory, saved, checked = runtime._backend.engine.memory, [], []

    def others(slots):
        rest = [slot for slot in range(1, memory.sessions + 1) if slot not in slots]
        tensors = [state.values[rest] for state in memory.states]
        for kv in memory.caches:
            pages = kv.table[rest].unique()
            tensors.append(kv.pages[:, :, pages[pages > 0]])
        return tensors

    def after(stage, slots):
        checked.append((stage.name, all(map(torch.equal, saved.pop(), others(slots)))))

    runtime._backend.engine.scheduler.lookahead = True
    with watching(runtime, lambda stage, slots: saved.append(others(slots)), after):
        with_a_tool = [(["Go"], TOOL_CALL)] * runtime._backend.model.takes("tool_choice")
        run_together(runtime, callers(runtime, 3) + with_a_tool)
    assert set(checked) == {(stage.name, True) for stage in runtime._backend.model.stages}


@pytest.mark.parametrize("ending", ["sentinel", "close", "max_seconds", "cancel", "error", "runtime closed"])
def test_every_ending_frees_every_slot_and_page(runtime, ending):
    def fail(stage, slots):
        if ending == "error" and stage is runtime._backend.model.stages[-1]:
            raise ZeroDivisionError

    before = resources(runtime)
    with watching(runtime, fail):
        session = runtime.open(seed=0, max_seconds=0.1 if ending == "max_seconds" else None)
        session.send(sound(0.5) if runtime._backend.model.kind is Kind.FRAME else "Hello to you. And")
        if runtime._backend.model.kind is Kind.TURN:
            session.commit()
        assert resources(runtime) != before
        first = read(session, antiphon.Audio)
        if ending in ("close", "runtime closed"):
            (session if ending == "close" else runtime).close()
        else:
            session.cancel() if ending == "cancel" else None
            session.send(None)
        done = (first if first.of(antiphon.Done) else read(session)).done
    expected = {"close": "closed", "runtime closed": "closed", "max_seconds": "max_seconds", "error": "error"}
    assert done.reason in ([expected[ending]] if ending in expected else ["complete", "capped"])
    assert resources(runtime) == before
    assert session.receive() is None


@pytest.mark.parametrize(
    ("precision", "pages"), [("fp8", "int4"), pytest.param("bfloat16", "fp8", marks=pytest.mark.full)]
)
def test_it_runs_in_a_gpus_precision_and_with_narrow_pages(model, precision, pages, monkeypatch):
    monkeypatch.setattr("antiphon.engine.devices.choose_precision", lambda *_: Precision(precision))
    monkeypatch.setattr(Weights, "least_fp8", 0)
    with load_whole(model, kv_cache=pages if has_pages(model) else None) as runtime:
        assert all(kv.pages.element_size() == 1 for kv in runtime._backend.engine.memory.caches)
        audio = run(runtime, *conversation(runtime)).audio
    assert 0.01 < audio.std() < 1


def test_every_stage_runs_on_meta_tensors_at_full_size(model):
    setup = Setup("random", Precision.FLOAT32, antiphon.Limits(sessions=2), Memory(2, torch.device("meta")))
    stages = find_model(model)(setup).stages
    setup.memory.allocate_pages()
    for stage in stages:
        for example in stage.examples():
            columns = [torch.from_numpy(column).to("meta") for column in collate(stage, [1, 2], [example] * 2)]
            outputs = stage.forward(*columns, **({"counts": (len(example[0]),) * 2} if stage.packed else {}))
            for output in outputs if isinstance(outputs, tuple) else [outputs]:
                assert output.is_meta
                assert len(output) == 2
