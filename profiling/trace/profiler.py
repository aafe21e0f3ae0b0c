"""Runs a warmed-up load in a process of its own, under Nsight Systems or torch's profiler, and reads the trace."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from antiphon.api.backend import Backend
from antiphon.engine.tracing import nvtx_range, ranges_to
from antiphon.profiling.load.callers import crowd
from antiphon.profiling.load.dialers import Local
from antiphon.profiling.trace import traces
from antiphon.scheduler.errors import AntiphonError, InvalidInput, Unsupported
from antiphon.scheduler.limits import Limits

REPORT, EXPORT, TORCH_TRACE, OUTCOME = "report.nsys-rep", "report.sqlite", "trace.json", "load.json"
WARM_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class Load:
    """The model and the callers to profile."""

    model: str
    weights: str | dict[str, str] | None
    device: str
    precision: str | None = None
    kv_cache: str | None = None
    sessions: int = 1
    seconds: float = 10
    call_seconds: float | None = None
    attention: str | None = None
    eager: bool | None = None
    unchecked: bool | None = None


def find_nsys(given: str | None) -> str | None:
    if given and not shutil.which(given):
        raise InvalidInput(f"--nsys {given!r} is not a program")
    if find_spec("nvtx") or torch.cuda.is_available():
        return shutil.which(given or "nsys")
    if given:
        raise Unsupported("without CUDA, nsys sees the ranges only through the `nvtx` package, which is not installed")
    return None


def run(load: Load, folder: Path, nsys: str | None) -> tuple[traces.Trace, dict[str, Any]]:
    """Profiles a load. Returns the trace, and the model's stages with how its callers fared."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:  # a failed run keeps the last report, and nsys sees no % to expand
        result = _run(load, Path(scratch), nsys)
        for name in (REPORT, EXPORT) if nsys else (TORCH_TRACE,):
            shutil.move(Path(scratch, name), folder / name)
    return result


def _run(load: Load, folder: Path, nsys: str | None) -> tuple[traces.Trace, dict[str, Any]]:
    command = [sys.executable, "-P", "-m", __name__, json.dumps(asdict(load)), str(folder), "nsys" if nsys else "torch"]
    if nsys:
        # A graph's replay would hide its kernels. Sampling the CPU needs rights that few containers have.
        traced = ["--trace=nvtx,cuda", "--cuda-graph-trace=node"] if "cuda" in load.device else ["--trace=nvtx"]
        window = ["--capture-range=nvtx", f"--nvtx-capture={traces.LOAD}", "--capture-range-end=none"]
        flags = [*traced, *window, "--sample=none", "--cpuctxsw=none", "--export=sqlite", f"--output={folder / REPORT}"]
        command = [nsys, "profile", *flags, *command]
    environment = os.environ | {"NSYS_NVTX_PROFILER_REGISTER_ONLY": "0"}
    ran = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if not (folder / OUTCOME).exists():
        raise AntiphonError(f"the profiled load ended with status {ran.returncode}: {ran.stdout.strip()[-1000:]}")
    outcome = json.loads((folder / OUTCOME).read_text())
    if "error" in outcome:
        raise AntiphonError(outcome["error"])
    if nsys and not (folder / EXPORT).exists():
        raise AntiphonError(f"nsys wrote no report: {ran.stdout.strip()[-1000:]}")
    if nsys:
        return traces.read_nsys(folder / EXPORT, outcome["stages"]), outcome
    return traces.read_torch(folder / TORCH_TRACE, outcome["stages"]), outcome


def _profiled(load: Load, folder: Path, by_torch: bool) -> dict[str, Any]:
    limits = Limits(sessions=load.sessions, lag_seconds=3600)  # an overload is worth a profile too
    with Backend(
        load.model,
        weights=load.weights,
        device=load.device,
        precision=load.precision,
        kv_cache=load.kv_cache,
        limits=limits,
        attention=load.attention,
        eager=load.eager,
        unchecked=load.unchecked,
    ) as backend:
        dialer = Local(backend)
        dial = dialer.ending(load.call_seconds, load.seconds)
        crowd(dialer, 1, min(load.seconds, WARM_SECONDS))
        profiler = _torch_profiler(folder / TORCH_TRACE) if by_torch else nullcontext()
        with profiler, nvtx_range(traces.LOAD):
            callers = crowd(dialer, load.sessions, load.seconds, dial)
        if failure := next((caller.failure for caller in callers if caller.failure), None):
            raise failure
        return {
            "stages": list(dict.fromkeys([*(stage.name for stage in backend.model.stages), *backend.engine.usage])),
            "responses": sum(len(caller.player.waits) for caller in callers),
            "served": sum(caller.served for caller in callers),
        }


@contextmanager
def _torch_profiler(path: Path) -> Iterator[None]:
    everywhere = torch.profiler._ExperimentalConfig(profile_all_threads=True)  # type: ignore[attr-defined]
    with (
        torch.profiler.profile(experimental_config=everywhere) as profiler,
        ranges_to(lambda name, rows: torch.profiler.record_function(traces.torch_label(name, rows))),
    ):
        yield
    profiler.export_chrome_trace(str(path))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    try:
        result = _profiled(Load(**json.loads(sys.argv[1])), Path(sys.argv[2]), sys.argv[3] == "torch")
    except AntiphonError as refusal:
        result = {"error": str(refusal)}
    (Path(sys.argv[2]) / OUTCOME).write_text(json.dumps(result))
