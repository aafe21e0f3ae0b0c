"""Checks antiphon on a GPU, from a plain copy of the tree: no pip, no network and no checkpoints.

Each part runs in a process of its own, so that a fault in one kernel cannot hide the others' results. Parts may be
run one at a time: the report holds the latest result of each. Without a GPU it is a rehearsal, and says so.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL_PARTS = ("minicpm-o", "personaplex", "easymagpie", "voicechat")
CODEC_PARTS = ("token2wav", "mimi", "codecs")
PARTS = ("kernels", "session", "graphs", *MODEL_PARTS, "bench", "policy", *CODEC_PARTS, "voice")
PART_SECONDS = 470
_NOT_MEASURED = 77  # a part's exit status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help=f"some of {','.join(PARTS)}")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return _part(arguments.inside)
    parts = arguments.only.split(",") if arguments.only else PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}: the parts are {', '.join(PARTS)}")

    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        environment = _environment(Path(scratch))
        passed = [_run_part(part, environment, scratch, arguments.folder / f"{part}.part") for part in parts]
    sections = (arguments.folder / f"{part}.part" for part in PARTS)
    report = arguments.folder / "report.md"
    report.write_text("\n".join(s.read_text() if s.exists() else f"## {s.stem}: not run\n" for s in sections))
    print(f"wrote {report}")
    return int(not all(passed))


def _environment(scratch: Path) -> dict[str, str]:
    """Lays the folders out as the one package that pip would install."""
    (scratch / "antiphon").mkdir()
    for entry in [
        *(ROOT / "runtime").iterdir(),
        *(ROOT / n for n in ("kernels", "model_defs", "profiling", "scheduler")),
    ]:
        (scratch / "antiphon" / entry.name).symlink_to(entry)
    paths = [str(scratch), os.environ.get("PYTHONPATH", ""), "" if find_spec("vllm") else str(ROOT / "build" / "vllm")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _run_part(part: str, environment: dict[str, str], folder: str, section: Path) -> bool:
    print(f"running {part} ...", flush=True)
    started, command = time.monotonic(), [sys.executable, "-P", str(Path(__file__).resolve()), "--inside", part]
    with subprocess.Popen(command, env=environment, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=PART_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            output = f"Stopped after {PART_SECONDS} s.\n"
    verdict = {0: "done", _NOT_MEASURED: "not measured"}.get(process.returncode, "FAILED")
    section.write_text(f"## {part}: {verdict} ({time.monotonic() - started:.0f} s)\n\n{output}")
    print(section.read_text(), flush=True)
    return verdict != "FAILED"


def _part(part: str) -> int:
    import torch

    from antiphon._devices import choose_device, describe
    from antiphon.profiling import graph_check, host_bench, kernel_bench, policy_bench, voice_bench
    from antiphon.profiling.tables import markdown
    from antiphon.scheduler.errors import WeightsError

    device = choose_device(None)
    facts, cuda = describe(device), device.type == "cuda"
    print(f"{facts['device']}, torch {facts['torch']}, Triton {facts['triton']}.")
    print(f"Attention: {facts['kernels']['paged_attention']}." if cuda else "NO GPU: this is only a rehearsal.", "\n")
    if part in ("kernels", "session"):
        os.environ |= {} if cuda else {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        folders = ["kernels"] if part == "kernels" else ["model_defs", "runtime"]
        files = sorted(file for name in folders for file in (ROOT / "tests" / name).glob("test_triton_*.py"))
        sys.stdout.flush()
        os.execv(sys.executable, [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", *map(str, files)])
    if part in ("graphs", *MODEL_PARTS):
        model = "cascade" if part == "graphs" else part
        runs = [("tiny", None), *[("random", None), ("random", "fp8")] * cuda]
        rows = [row for weights, kv_cache in runs for row in graph_check.run(device, model, weights, kv_cache)]
        print(markdown(rows))
        return int(not all(row["passed"] for row in rows))
    if part == "bench":
        print(markdown(kernel_bench.run(device) + host_bench.run(torch.device("cpu"))))
        return 0
    if part == "policy":
        print(markdown(policy_bench.run(device, required=False)))
        return 0
    if not cuda:
        print(f"On a CPU, run `antiphon bench {part}`.")
        return _NOT_MEASURED
    if part in CODEC_PARTS:
        print(markdown(import_module(f"antiphon.profiling.{part}_bench").run(device, required=False)))
        return 0
    try:
        print(markdown(voice_bench.run(device, rounds=1)))
    except (ImportError, WeightsError) as error:
        print(f"It needs real weights and the `bench` extra: {error}")
        return _NOT_MEASURED
    return 0


if __name__ == "__main__":
    sys.exit(main())
