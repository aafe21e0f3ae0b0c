"""The simulated card. Its clock is virtual, so nothing here depends on how fast the machine is."""

import asyncio
import json
from contextlib import closing
from functools import cache

import pytest
import torch
from harness import load, run

from antiphon.cli import main
from antiphon.model_defs.base.memory import KvCache
from antiphon.model_defs.base.model import Precision
from antiphon.profiling.benchmarks import waves_bench
from antiphon.profiling.benchmarks.waves_bench import NoCohorts
from antiphon.profiling.costs import simulation
from antiphon.profiling.costs.cards import CARDS
from antiphon.profiling.costs.measured_costs import StageTimer, read_costs
from antiphon.profiling.costs.memory_bound import FullSize
from antiphon.profiling.costs.stage_costs import Batch, Measurement, StageCosts
from antiphon.profiling.costs.virtual_time import VirtualLoop
from antiphon.profiling.gpu_check import targets

H100 = CARDS["h100"]


@cache
def costs(model, precision=Precision.BFLOAT16, kv_cache=None, pictures=0):
    return StageCosts(FullSize(model, precision, kv_cache, pictures_per_second=pictures), H100)


def minicpm(callers, **order):
    return simulation.probe(costs("minicpm-o", Precision.BFLOAT16, KvCache.INT8), 30, callers, 100, **order)


def test_minicpm_o_holds_100_calls_in_cohorts_and_not_by_deadlines_alone():
    ours, plain = minicpm(100), minicpm(100, order=NoCohorts)
    assert (ours["holds"], ours["refused"], plain["holds"]) == (True, 0, False)
    rows = [{stage["stage"]: stage["rows"] for stage in side["stages"]}["thinker.unit"] for side in (ours, plain)]
    assert rows[0] > 2 * rows[1]
    assert 0.8 < sum(stage["share"] for stage in ours["stages"]) <= 1


@pytest.mark.parametrize("callers", [1, 4, 16])
def test_cohorts_do_not_delay_first_audio(callers):
    ours, plain = minicpm(callers), minicpm(callers, order=NoCohorts)
    for figure in ("first_audio_p50_ms", "first_audio_p99_ms"):
        assert ours[figure] <= plain[figure] + 0.01


@pytest.mark.parametrize("model", targets.FIRST_AUDIO_MS)
def test_one_caller_has_first_audio_within_the_target(model):
    row = minicpm(1) if model == "minicpm-o" else simulation.probe(costs(model), 30, 1, 1)
    assert targets.FIRST_AUDIO_MS[model] / 2 < row["first_audio_p99_ms"] <= targets.FIRST_AUDIO_MS[model]


@pytest.mark.full
@pytest.mark.parametrize("name", targets.CALLS)
def test_each_target_of_calls_holds(name):
    calls = targets.CALLS[name]
    own = costs(calls.model, calls.precision, calls.kv_cache, calls.pictures_per_second)
    assert own.loaded.most_calls(calls.seconds, H100.memory_bytes) >= calls.target
    row = simulation.probe(own, calls.seconds, calls.target, calls.target)
    assert row["holds"]
    assert ("vision" in [stage["stage"] for stage in row["stages"]]) == bool(calls.pictures_per_second)


@pytest.mark.full
def test_the_waves_benchmark_ranks_the_orders():
    (row,) = waves_bench.run(torch.device("cpu"), ("minicpm-o",))
    assert row["deadline_waves"] > 1.5 * row["without_cohorts"] > 0
    assert row["ratio"] == row["deadline_waves"] / row["first_come"]


def test_the_virtual_loop_runs_timers_in_order_and_never_sleeps():
    woke = []

    async def sleeper(seconds):
        await asyncio.sleep(seconds)
        woke.append(loop.time())

    with closing(VirtualLoop()) as loop:
        tasks = [loop.create_task(sleeper(seconds)) for seconds in (7200, 60)]
        loop.run_until(3600)
        assert (woke, loop.time()) == ([60], 3600)
        loop.run_until_complete(tasks[0])
    assert woke == [60, 7200]


@pytest.mark.parametrize(
    ("moved", "flops", "arithmetic", "programs", "seconds"),
    [
        (0.85 * 3.35e12, 1e12, "16-bit", 132, 1),
        (0, 650e12, "16-bit", 1000, 1),
        (0, 650e12, "fp8", 1000, 0.5),
        (0, 60e12, "tf32x3", 132, 1),
        (0, 45e12, "float32", 33, 4),
    ],
)
def test_a_kernel_costs_what_the_stated_rates_give(moved, flops, arithmetic, programs, seconds):
    assert H100.seconds(moved, flops, arithmetic, programs) == pytest.approx(seconds)


def test_a_tick_costs_its_weights_its_launches_and_the_keys_that_it_reads():
    own = costs("moshi")
    tick = own.loaded.model.tick

    def seconds(rows, keys):
        return own.seconds(tick, tick.examples()[0], Batch("tick", (1920,), rows, {"thinker's cache": keys}))

    bandwidth = 0.85 * 3.35e12
    assert seconds(1, 0) == pytest.approx(15e9 / bandwidth + 1000 * 2.5e-6, rel=0.15)
    assert seconds(64, 1000) - seconds(64, 0) == pytest.approx(64 * 1000 * 512 * 1024 / bandwidth)
    assert seconds(64, 10**6) == seconds(64, 3000)  # the window
    assert seconds(64, 0) < seconds(96, 0) < seconds(128, 0)


def test_measured_costs_take_the_place_of_counted_ones():
    counted = costs("mimi")
    tick, measured = counted.loaded.model.tick, Batch("tick", (1920,), 4, {})
    slow = StageCosts(counted.loaded, H100, [Measurement(measured, 0.1)])
    assert slow.seconds(tick, tick.examples()[0], measured) == pytest.approx(0.1)
    assert simulation.probe(counted, 2, 4, 4)["holds"]
    result = simulation.simulate(slow, 2)
    assert (result["calls"], result["limited_by"], result["measured_stages"]) == (0, "time", ["tick"])


def test_a_real_runtime_writes_the_costs_that_plan_takes(tmp_path, capsys):
    path = tmp_path / "costs.json"
    with load("piper") as runtime:
        timer = StageTimer(runtime._backend)
        run(runtime, "Hello there.")
        timer.write(path)
    measured, source = read_costs(path, FullSize("piper", Precision.FLOAT32))
    assert (source[:3], source.endswith("with tiny weights")) == ("cpu", True)
    assert {each.batch.stage for each in measured} == {"voice.text", "voice.flow", "voice.vocoder"}
    assert all(each.batch.size == 1 and each.seconds > 0 for each in measured)
    assert main(["plan", "--model", "piper", "--costs", str(path)]) == 1
    assert "measured with the precision float32, and this plan has bfloat16" in capsys.readouterr().err


@pytest.mark.parametrize("damage", [{"batches": 3}, {"batches": [{"stage": "tick"}]}, {"model": "moshi"}, None])
def test_a_bad_file_of_costs_is_refused_by_name(tmp_path, capsys, damage):
    path = tmp_path / "costs.json"
    whole = {"model": "piper", "precision": "bfloat16", "kv_cache": None, "source": "a card", "batches": []}
    path.write_text(json.dumps(whole | damage) if damage else "{")
    assert main(["plan", "--model", "piper", "--costs", str(path)]) == 1
    assert str(path) in capsys.readouterr().err


def test_plan_says_what_its_costs_were_measured_on(tmp_path, capsys):
    path, batch = tmp_path / "costs.json", {"stage": "tick", "shape": [1920], "size": 1, "keys": {}, "ms": 0.5}
    facts = {"model": "mimi", "precision": "bfloat16", "kv_cache": None, "source": "a card"}
    path.write_text(json.dumps(facts | {"batches": [batch]}))
    assert main(["plan", "--model", "mimi", "--seconds", "1", "--costs", str(path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)["simulated"]
    assert (result["measured_on"], result["measured_stages"]) == ("a card", ["tick"])
    assert result["first_audio_alone_ms"] == pytest.approx(0.5 + 0.15, abs=0.11)  # and the host's time, and its sleep


def test_a_context_too_small_for_the_callers_is_a_result_and_no_error():
    small = StageCosts(FullSize("voicechat", context_tokens=64), H100)
    result = simulation.simulate(small, None)
    assert (result["calls"], result["limited_by"]) == (0, "context")
