import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import soundfile
import torch
from harness import run
from packaging.requirements import Requirement

import antiphon
from antiphon.cli import main
from antiphon.model_defs.base.memory import KvCache
from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.piper import phonemes
from antiphon.profiling.benchmarks import host_bench, policy_bench, precision_bench
from antiphon.profiling.costs.counting import count
from antiphon.profiling.gpu_check import graph_check, voice_bundle
from antiphon.profiling.gpu_check import main as gpu_check
from antiphon.profiling.tables import markdown

ROOT = Path(__file__).parents[2]


def test_a_missing_figure_is_never_a_pass():
    table = markdown([{"peer_ms": None, "met": False}, {"other": 1234.5}])
    assert table.split("\n\n")[0].splitlines()[-1] == "| not measured | NO  |"
    assert "1,234" in table


def test_the_host_benchmark_reports_each_size(capsys, monkeypatch):
    monkeypatch.setattr(host_bench, "SESSIONS", (4, 300))
    assert main(["bench", "host", "--json"]) == 0
    *rows, ranges = json.loads(capsys.readouterr().out)["rows"]
    assert ranges["ranges_of_a_tick_us"] > 0
    assert [(row["sessions"], row["tick_ms"] > 0) for row in rows] == [(4, True), (300, True)]


def test_the_graph_check_catches_a_replay_that_does_nothing(monkeypatch):
    def stale(forward):
        output = forward()
        return lambda: output

    original = graph_check.rerun
    monkeypatch.setattr(graph_check, "rerun", lambda f: (stale if "vocoder" in f.__self__._stage.name else original)(f))
    passed = {row["stage"]: row["passed"] for row in graph_check.run(torch.device("cpu"), "cascade", "tiny")}
    sound = ["vad", "ear", "thinker.prefill", "thinker", "thinker.call"]
    assert passed == dict.fromkeys(sound, True) | {"voice.vocoder": False}


@pytest.mark.parametrize("model", gpu_check.MODEL_PARTS)
def test_the_graph_check_passes_on_each_model_with_fp8_pages(model):
    passed = [row["passed"] for row in graph_check.run(torch.device("cpu"), model, "tiny", "fp8")]
    assert set(passed) == {True}


def test_operators_and_syncs_are_counted():
    x = torch.arange(4)
    assert count(lambda: (x + 1).view(2, 2).sum()) == (2, 0)
    assert count(lambda: (x[0].item(), x.tolist(), bool(x[1]), x[x > 1])).syncs == 4


def test_the_policy_benchmark_counts_a_loop_that_grows_with_the_batch_and_ours_that_does_not():
    one, three = policy_bench.run(torch.device("cpu"), (1, 3))
    assert one["ours_operators"] == three["ours_operators"] > 0
    assert three["peer_syncs"] == 3 * one["peer_syncs"] > 0
    assert three["ratio"] == three["peer_ms"] / three["ours_ms"]


def test_the_gpu_check_runs_from_a_plain_copy_and_writes_one_report(tmp_path):
    for name in ("runtime", "kernels", "model_defs", "profiling", "scheduler"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    with open(tmp_path / "profiling" / "tables.py", "a") as file:
        file.write("print('from the copy')")
    subprocess.run([sys.executable, "profiling/gpu_check/main.py", "--only", "graphs"], cwd=tmp_path, check=True)
    report = (tmp_path / "build" / "gpu-check" / "report.md").read_text()
    assert "## graphs: done" in report
    assert "## kernels: not run" in report
    assert "from the copy" in report
    assert ("NO GPU" in report) != torch.cuda.is_available()


def test_a_part_that_is_stopped_keeps_what_it_had_found(tmp_path, monkeypatch):
    def hang(command, stdout, **_):
        stdout.write("a first probe\n")
        stdout.flush()
        assert "UNFINISHED\n\na first probe" in (tmp_path / "probe.part").read_text()
        raise subprocess.TimeoutExpired(command, 1)

    monkeypatch.setattr(gpu_check.subprocess, "run", hang)
    assert not gpu_check._run_part(1, {}, str(tmp_path), tmp_path, "probe")
    assert re.fullmatch(r"## probe: STOPPED \(\d+ s\)\n\na first probe\n", (tmp_path / "probe.part").read_text())


def test_first_ends_within_eight_minutes_and_all_that_it_needs_fits_in_64_mib():
    assert sum(seconds for _, seconds in gpu_check.FIRST) < 8 * 60
    folders = [
        "build/vllm",
        "build/voice",
        "docs",
        "kernels",
        "model_defs",
        "profiling",
        "runtime",
        "scheduler",
        "tests",
    ]
    files = [file for name in folders for file in (ROOT / name).rglob("*") if file.is_file()]
    assert 30 * 2**20 < sum(file.stat().st_size for file in files if "__pycache__" not in file.parts) < 60 * 2**20


@pytest.mark.full
def test_the_bundled_voice_speaks_its_sentence_from_ready_phonemes(tmp_path, monkeypatch):
    with monkeypatch.context() as without_espeak:
        without_espeak.setattr(phonemes, "_phonemizer", None)
        row = voice_bundle.check(ROOT / "build" / "voice", torch.device("cpu"), tmp_path / "speech.wav")
    assert row["passed"]
    with antiphon.Runtime("cascade", device="cpu") as agent:
        heard = run(agent, soundfile.read(tmp_path / "speech.wav", dtype="float32"), audio=False).heard
    assert "small boats" in heard
    assert "open sea" in heard


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="this is the rehearsal; with a card, run `make gpu-check`")
def test_the_whole_gpu_check_runs_with_only_what_a_bare_machine_has(tmp_path):
    tree, python = tmp_path / "tree", tmp_path / "env" / "bin" / "python"
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"))
    for name in ("vllm", "voice"):
        shutil.copytree(ROOT / "build" / name, tree / "build" / name)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    wanted, seen = (
        ["torch", "triton", "numpy", "safetensors", "transformers", "onnx", "aiohttp", "rich", "pytest"],
        set(),
    )
    while wanted:
        if (distribution := metadata.distribution(wanted.pop())).name not in seen:
            seen.add(distribution.name)
            needs = map(Requirement, distribution.requires or ())
            wanted += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
            for top in {file.parts[0] for file in distribution.files} - {"..", *(p.name for p in packages.iterdir())}:
                (packages / top).symlink_to(distribution.locate_file(top))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(["make", "gpu-check", f"PYTHON={python}"], cwd=tree, env=environment, check=True)
    report = (tree / "build" / "gpu-check" / "report.md").read_text()
    verdicts = dict(re.findall(r"^## (\S+): (done|not measured) \(", report, re.MULTILINE))
    assert list(verdicts) == list(gpu_check.PARTS)
    assert {part for part in verdicts if verdicts[part] != "done"} == {"flashinfer", "voice", *gpu_check.CODEC_PARTS}
    assert len(re.findall(r"\| not measured +\|$", report.split("## kernels")[0], re.MULTILINE)) == 12


@pytest.mark.full
def test_the_voice_benchmark_measures_both_sides():
    from antiphon.profiling.benchmarks import voice_bench

    rows = [row for row in voice_bench.run(torch.device("cpu"), rounds=1, turns=4) if "peer" in row]
    assert len(rows) == 7
    assert all(row["ours"] > 0 and row["peer"] > 0 for row in rows)


def test_the_vllm_bundle_imports_where_there_is_a_card(tmp_path):
    script = f"""
import sys, types
sys.path.insert(0, {str(ROOT / "build" / "vllm")!r})
nvml = types.SimpleNamespace(nvmlInit=int, nvmlShutdown=int, nvmlDeviceGetCount=lambda: 1)
sys.modules["vllm.third_party"] = types.SimpleNamespace(__path__=[], pynvml=nvml)
sys.modules["vllm.third_party.pynvml"] = nvml
import vllm.v1.attention.ops.int4_per_token_head
print("vllm.platforms.cuda" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).endswith("True\n")


@pytest.mark.full
def test_narrower_pages_cost_a_trained_thinker_more():
    settings = [(Precision.FLOAT32, pages) for pages in (KvCache.INT8, KvCache.FP8, KvCache.INT4)]
    rows = precision_bench.thinker_rows(torch.device("cpu"), settings, "HuggingFaceTB/SmolLM2-135M-Instruct")
    int8, fp8, int4 = (row["KL"] for row in rows)
    assert 0 < int8 < 0.003 < fp8 < int4 < 0.15
    assert rows[0]["same top token, %"] > 96
