"""What each part of the GPU check runs, in a process of its own."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import torch

from antiphon.engine.devices import choose_device, describe
from antiphon.profiling.benchmarks import host_bench, kernel_bench, policy_bench
from antiphon.profiling.costs.cards import CARDS
from antiphon.profiling.costs.measured_costs import read_costs
from antiphon.profiling.costs.plan import Planner
from antiphon.profiling.costs.simulation import simulate
from antiphon.profiling.costs.stage_costs import StageCosts
from antiphon.profiling.gpu_check import graph_check, targets, voice_bundle
from antiphon.profiling.gpu_check.main import CALL_PARTS, CODEC_PARTS, MODEL_PARTS, NOT_MEASURED, ROOT
from antiphon.profiling.tables import Row, markdown
from antiphon.profiling.trace import profiler, traces
from antiphon.scheduler.errors import Unsupported, WeightsError

PROFILED_CALLS = 64


def run(part: str, root: Path, folder: Path) -> int:
    """Prints the part's section, and leaves its targets in `folder`. A missed target is no failure."""
    device = choose_device(None)
    facts, cuda = describe(device), device.type == "cuda"
    print(f"{facts['device']}, torch {facts['torch']}, Triton {facts['triton']}.")
    print(f"Attention: {facts['kernels']['paged_attention']}." if cuda else "NO GPU: this is only a rehearsal.", "\n")
    if part in ("kernels", "session"):
        os.environ |= {} if cuda else {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        folders = ["kernels"] if part == "kernels" else ["model_defs", "runtime"]
        files = sorted(file for name in folders for file in (root / "tests" / name).rglob("test_triton_*.py"))
        files = [file for file in files if file.stem != "test_triton_trained"]  # it downloads; `speech` stands for it
        light = [] if cuda else ["-m", "not full"]
        sys.stdout.flush()
        os.execv(
            sys.executable, [sys.executable, "-P", "-u", "-m", "pytest", "-q", "--tb=short", *light, *map(str, files)]
        )
    if not cuda and part in (*CODEC_PARTS, "voice"):
        print(f"On a CPU, run `antiphon bench {part}`.")
        return NOT_MEASURED
    if part == "probe" or part in CALL_PARTS:
        _live_calls(part, device, folder)
        return 0
    if part == "speech" and not (root / "build" / "voice").is_dir():
        print("It needs build/voice, from `make gpu-bundle`.")
        return NOT_MEASURED
    if part == "flashinfer":
        os.environ["ANTIPHON_ATTENTION"] = "flashinfer"
        if not (backend := describe(device)["kernels"]["paged_attention"]).startswith("flashinfer"):
            print(f"It needs FlashInfer and a card. Attention would be {backend}.")
            return NOT_MEASURED
        part = "personaplex"
    try:
        rows = _rows(part, device, root, folder)
    except (ImportError, Unsupported, WeightsError) as error:
        if part != "voice":
            raise
        print(f"It needs real weights and the `bench` extra: {error}")
        return NOT_MEASURED
    print(markdown(rows))
    if figures := [row for row in rows if "figure" in row]:
        (folder / f"{part}.json").write_text(json.dumps(figures))
    return int(not all(row.get("passed", True) for row in rows))


def _live_calls(part: str, device: torch.device, folder: Path) -> None:
    """Probes a target's live calls, and writes each as it ends. `probe` tries only the first target's own number."""
    name = CALL_PARTS[0] if part == "probe" else part
    costs = folder / f"{name}.costs.json"
    for target, probe in targets.live_calls(device, targets.CALLS[name], costs, search=part != "probe"):
        print(markdown([probe]), "\n")
        (folder / f"{part}.json").write_text(json.dumps([target]))
    print(f"Each stage's costs are in {costs.name}, for `antiphon plan --costs`.")


def _rows(part: str, device: torch.device, root: Path, folder: Path) -> list[Row]:
    cuda = device.type == "cuda"
    if part in ("graphs", *MODEL_PARTS):
        model = "cascade" if part == "graphs" else part
        runs = [("random", None), ("random", "int8")] if cuda else []
        return [row for how in [("tiny", None), *runs] for row in graph_check.run(device, model, *how)]
    match part:
        case "speech":
            return [voice_bundle.check(root / "build" / "voice", device, folder / "speech.wav")]
        case "first-audio":
            return [targets.first_audio(device, model) for model in targets.FIRST_AUDIO_MS]
        case "bench":
            kernels = kernel_bench.run(device)
            return [targets.sampling(device, kernels), *kernels, *host_bench.run(torch.device("cpu"))]
        case "decoding":
            return [targets.codec_decoding(device)]
        case "profile":
            weights, sessions = ("random", PROFILED_CALLS) if cuda else ("tiny", 2)
            load = profiler.Load(model="personaplex", weights=weights, device=str(device), sessions=sessions, seconds=2)
            trace, outcome = profiler.run(load, folder / "profile", profiler.find_nsys(None))
            return traces.summary(trace, outcome["stages"])
        case "plan":
            return [_planned(targets.CALLS[name], folder / f"{name}.costs.json", cuda) for name in CALL_PARTS]
        case "policy":
            return policy_bench.run(device, required=False)
        case "voice":
            return list(import_module("antiphon.profiling.benchmarks.voice_bench").run(device, rounds=1))
    return list(import_module(f"antiphon.profiling.benchmarks.{part}_bench").run(device, required=False))


def _planned(calls: targets.Calls, costs: Path, cuda: bool) -> Row:
    """A target's bounds and simulation on an H100, with the stage costs that this GPU has measured, if it has."""
    loaded = calls.full_size()
    measured = read_costs(costs, loaded)[0] if cuda and costs.exists() else []
    bounds = Planner(loaded).report("h100", calls.seconds)["upper_bounds"]
    return calls._asdict() | {
        **{f"upper bound by {name}": bound for name, bound in bounds.items()},
        "simulated": simulate(StageCosts(loaded, CARDS["h100"], measured), calls.seconds)["calls"],
        "from costs": "measured" if measured else "counted",
    }


if __name__ == "__main__":
    sys.exit(run(sys.argv[1], ROOT, Path(sys.argv[2])))
