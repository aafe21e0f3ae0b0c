import json
from contextlib import suppress
from functools import cache
from itertools import count

import pytest
import torch
import torch.nn.functional as F

from antiphon import kernels
from antiphon.cli import main
from antiphon.engine.devices import WORKING_BYTES
from antiphon.engine.sizing import held_storages, short_call
from antiphon.model_defs.base.memory import KvCache, Memory, PagedKV
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.registry import MODELS, find_model
from antiphon.profiling.costs.cards import CARDS, find_card
from antiphon.profiling.costs.dry_run import DryRun
from antiphon.profiling.costs.memory_bound import FullSize
from antiphon.profiling.costs.plan import Planner
from antiphon.profiling.load.callers import PERSONA
from antiphon.scheduler.errors import AtCapacity
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.scheduler import Scheduler

META = torch.device("meta")


@cache
def planner(model, *settings):
    return Planner(FullSize(model, *settings))


class Toy(Stage):
    def __init__(self, extra):
        self.memory, self.extra = Memory(2, META), extra
        self.weight = torch.empty(64, 32, dtype=torch.bfloat16, device=META)
        self.state = self.memory.slot_state(32, dtype=torch.bfloat16)
        self.kv = PagedKV(self.memory, "toy", layers=1, heads=2, head_dim=16, tokens=32, dtype=torch.bfloat16)
        self.memory.allocate_pages()
        self.layout = self.kv.read(torch.ones(2, dtype=torch.int64, device=META), (1, 1))

    def forward(self, slots):
        x = F.linear(kernels.rms_norm(self.state[slots], self.weight[0], 1e-5)[0], self.weight)
        self.extra(x)
        return kernels.paged_attention(x.view(2, 4, 16), self.kv.layers[0], self.layout)


def toy_step(extra=lambda x: x):
    toy = Toy(extra)
    return DryRun(toy, toy.memory)(toy, [()] * 2)


def test_a_small_stage_costs_what_it_does_by_hand():
    step = toy_step()
    assert (step.launches, step.syncs) == (9, 1)
    assert [(o.name, o.weight_bytes, o.state_bytes, o.flops) for o in step.operations[1:-2]] == [
        ("index", 0, 2 * 32 * 2, 0),
        ("_rms_norm", 32 * 2, 0, 0),
        ("mm", 64 * 32 * 2, 0, 2 * 2 * 64 * 32),
        ("attention", 0, 2 * 2 * 32 * 2, 2 * 4 * 64),
    ]
    norm, product = step.operations[2:4]
    assert (norm.programs, product.programs, product.activation_bytes) == (2, 1, 2 * (32 + 64) * 2)
    assert kernels.rms_norm(torch.ones(1, 4), torch.ones(4), 0)[0].tolist() == [[1] * 4]  # itself again


@pytest.mark.parametrize(
    "sync",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: bool(x.any()),
        lambda x: x.cpu(),
        lambda x: torch.ones(3).to(x.device),
        lambda x: torch.tensor([1, 2], device=x.device),
    ],
)
def test_a_host_sync_is_noticed(sync):
    assert toy_step(sync).syncs == 2


@pytest.mark.parametrize("model", MODELS)
def test_every_step_has_one_host_sync(model):
    assert {step.syncs for step in planner(model).steps.values()} == {1}


def test_personaplexs_tick_stays_within_its_budget_of_launches():
    (tick,) = planner("personaplex").steps.values()
    assert tick.launches <= 963


@pytest.mark.parametrize("model", ["personaplex", pytest.param("minicpm-o", marks=pytest.mark.full)])
def test_admission_takes_as_many_calls_as_the_memory_bound_and_no_more(model):
    def admitted(sessions):
        limits, memory = Limits(sessions=sessions), Memory(sessions, META, kv_cache=KvCache.INT8)
        loaded = find_model(model)(Setup("random", Precision.BFLOAT16, limits, memory))
        held = sum(storage.nbytes() for storage in held_storages(loaded).values())
        memory.allocate_pages(CARDS["h100"].memory_bytes - WORKING_BYTES - held, short_call(loaded))
        scheduler = Scheduler(limits)
        with suppress(AtCapacity):
            for number in count():
                scheduler.open(
                    loaded.plan(loaded.settings_type(max_seconds=30, instructions=PERSONA.format(number)))
                ).root.stop()
        return len(scheduler.sessions)

    bound = planner(model, Precision.BFLOAT16, KvCache.INT8).report("h100", 30)["upper_bounds"]["memory"]
    assert admitted(bound) == bound >= admitted(bound + 1)


def test_the_roofline_is_within_what_the_totals_allow():
    """Overlapping all bytes with all FLOPs would be faster, and running one after the other slower."""
    report, card = planner("personaplex").report("h100"), CARDS["h100"]
    (tick,), calls = report["stages"], report["upper_bounds"]["roofline"]

    def moving(calls):
        return (tick["bytes_per_batch"] + calls * tick["bytes_per_call"]) / card.bytes_per_second

    assert moving(calls) <= 0.08 < moving(calls + 1) + (calls + 1) * tick["flops_per_call"] / card.flops["float32"]
    assert tick["bytes_per_call"] == pytest.approx(1500 * 512 * 1024, rel=0.05)  # half of the window


def test_the_command_labels_its_bounds_and_its_simulation(capsys):
    assert main(["plan", "--model", "mimi", "--gpu", "GB200", "--seconds", "1"]) == 0
    text = capsys.readouterr().out
    assert all(words in text for words in ("upper bounds", "is a simulation", "Share of the card"))
    assert main(["plan", "--model", "mimi", "--seconds", "1", "--precision", "float32", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    simulated = report["simulated"]
    assert report["upper_bounds"][report["binds"]] == min(report["upper_bounds"].values()) >= simulated["calls"] > 0
    assert 0 < simulated["first_audio_p50_ms"] <= simulated["first_audio_p99_ms"] < 1000
    assert [(stage["stage"], 0 < stage["share"] <= 1) for stage in simulated["stages"]] == [("tick", True)]
    assert (report["measured"], report["precision"]) == (False, "float32")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "nobody"], "the models are"),
        (["--model", "piper", "--gpu", "v100"], "h100, h200, gb200"),
        (["--model", "piper", "--kv-cache", "fp8"], "has no pages"),
        (["--model", "personaplex", "--context-tokens", "64"], "context_tokens"),
    ],
)
def test_the_command_refuses_by_name(capsys, arguments, message):
    assert main(["plan", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("gpu", "fitting"), [("24GiB", [False] * 3 + [True] * 3), ("12", [False] * 6)])
def test_plan_says_which_settings_fit_a_size(capsys, gpu, fitting):
    assert main(["plan", "--model", "voicechat", "--gpu", gpu, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (
        [each["fits"] for each in report["settings"]] == fitting == [each["calls"] > 0 for each in report["settings"]]
    )
    assert (report["simulated"], list(report["upper_bounds"])) == (None, ["memory"])


def test_plan_knows_the_smaller_cards_and_that_an_a100_has_no_fp8(capsys):
    assert [find_card(name).name for name in ("RTX 4090", "rtx-4090", "4090", "L4", "l40s")] == ["RTX 4090"] * 3 + [
        "L4",
        "L40S",
    ]
    assert main(["plan", "--model", "mimi", "--gpu", "A100", "--seconds", "1"]) == 0
    assert "fp8" not in capsys.readouterr().out
    assert main(["plan", "--model", "moshi", "--gpu", "a100", "--kv-cache", "fp8"]) == 1
    assert "has no fp8" in capsys.readouterr().err
