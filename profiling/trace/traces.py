"""Reads a trace of the engine, from Nsight Systems or torch's profiler, and says where its time went."""

import json
import re
import sqlite3
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from antiphon.engine.tracing import STEP, WAIT
from antiphon.profiling.tables import Row
from antiphon.scheduler.errors import InvalidInput

LOAD = "load"  # the range around the part that is profiled
TOP_KERNELS = 15

_RANGES = """
    SELECT coalesce(text, value), start / 1e9, end / 1e9, coalesce(int64Value, uint64Value)
    FROM NVTX_EVENTS LEFT JOIN StringIds ON textId = id WHERE end IS NOT NULL
"""
# The nodes of a graph have the correlation id of its launch.
_KERNELS = """
    SELECT value, k.start / 1e9, k.end / 1e9, r.start / 1e9
    FROM CUPTI_ACTIVITY_KIND_KERNEL AS k JOIN StringIds ON k.shortName = id
    LEFT JOIN (SELECT correlationId, min(start) AS start FROM CUPTI_ACTIVITY_KIND_RUNTIME GROUP BY 1) AS r
    USING (correlationId)
"""


class Range(NamedTuple):
    name: str
    start: float  # seconds
    end: float
    rows: int | None


class Kernel(NamedTuple):
    name: str
    start: float
    end: float
    launched: float | None


@dataclass
class Trace:
    """The steps, stages and kernels within the range LOAD, in order of time."""

    load: Range
    steps: list[Range]
    waits: list[Range]
    stages: list[Range]
    kernels: list[Kernel]


def read_nsys(path: Path, stages: Iterable[str]) -> Trace:
    """Reads a report's export to SQLite."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as report:
            tables = {name for (name,) in report.execute("SELECT name FROM sqlite_master")}
            ranges = [Range(*row) for row in report.execute(_RANGES)] if "NVTX_EVENTS" in tables else []
            traced = {"CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME"} <= tables
            kernels = [Kernel(*row) for row in report.execute(_KERNELS)] if traced else []
    except sqlite3.Error as error:
        raise InvalidInput(f"cannot read {path} as an export of Nsight Systems: {error}") from error
    return _trace(path, ranges, kernels, set(stages))


def torch_label(name: str, rows: int | None) -> str:
    return name if rows is None else f"{name} [{rows}]"


def read_torch(path: Path, stages: Iterable[str]) -> Trace:
    events: defaultdict[str, list[Row]] = defaultdict(list)
    for event in json.loads(path.read_text())["traceEvents"]:
        if event.get("ph") == "X":
            events[event.get("cat")].append(event | {"span": (event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6)})
    ranges = []
    for event in events["user_annotation"]:
        (start, end), sized = event["span"], re.fullmatch(r"(.*) \[(\d+)]", event["name"])
        ranges.append(Range(sized[1], start, end, int(sized[2])) if sized else Range(event["name"], start, end, None))
    launches = {e["args"].get("correlation"): e["span"][0] for e in events["cuda_runtime"] + events["cuda_driver"]}
    kernels = [
        Kernel(e["name"], e["span"][0], e["span"][1], launches.get(e["args"].get("correlation")))
        for e in events["kernel"]
    ]
    return _trace(path, ranges, kernels, set(stages))


def _trace(path: Path, ranges: list[Range], kernels: list[Kernel], stages: set[str]) -> Trace:
    if not (load := next((span for span in ranges if span.name == LOAD), None)):
        raise InvalidInput(f"{path} has no range named {LOAD!r}: was the `nvtx` package installed?")
    inside = sorted(
        (span for span in ranges if load.start <= span.start and span.end <= load.end), key=lambda s: s.start
    )
    steps, waits, ran = ([span for span in inside if span.name in names] for names in ({STEP}, {WAIT}, stages))
    kernels = sorted((k for k in kernels if load.start <= k.start and k.end <= load.end), key=lambda k: k.start)
    return Trace(load, steps, waits, ran, kernels)


def summary(trace: Trace, stages: Iterable[str]) -> list[Row]:
    """The profile's tables. On a GPU a stage's range is only its launch, and `device_ms` is the time of its kernels."""
    whole, device = trace.load.end - trace.load.start, _device_seconds(trace)
    rows = []
    for name in stages:
        ran = [span for span in trace.stages if span.name == name]
        sizes = [span.rows for span in ran if span.rows is not None]
        rows.append(
            {"stage": name, **_times([span.end - span.start for span in ran], whole)}
            | {"mean_batch": float(np.mean(sizes)) if sizes else None, "max_batch": max(sizes, default=None)}
            | ({"device_ms": 1000 * device[name]} if trace.kernels else {})
        )
    idle = np.diff([trace.load.start, *(edge for step in trace.steps for edge in step[1:3]), trace.load.end])[::2]
    rows += [
        {"host": "gaps: scheduling and coroutines", **_times(_gaps(trace), whole)},
        {"host": "waiting for results", **_times([wait.end - wait.start for wait in trace.waits], whole)},
        {"host": "between steps: no work, or callers' turn", **_times(idle.tolist(), whole)},
    ]
    return rows + _kernel_rows(trace.kernels, whole)


def _gaps(trace: Trace) -> list[float]:
    """The host's time in each step, without its stage and its wait."""
    starts, gaps = [step.start for step in trace.steps], [step.end - step.start for step in trace.steps]
    for span in trace.stages + trace.waits:
        if (index := bisect_right(starts, span.start) - 1) >= 0 and span.start < trace.steps[index].end:
            gaps[index] -= span.end - span.start
    return gaps


def _device_seconds(trace: Trace) -> defaultdict[str, float]:
    starts, seconds = [span.start for span in trace.stages], defaultdict[str, float](float)
    for kernel in trace.kernels:
        if kernel.launched is not None and (index := bisect_right(starts, kernel.launched) - 1) >= 0:
            stage = trace.stages[index]
            seconds[stage.name] += kernel.end - kernel.start if kernel.launched <= stage.end else 0
    return seconds


def _kernel_rows(kernels: list[Kernel], whole: float) -> list[Row]:
    if not kernels:
        return []
    by_name, busy, reached = defaultdict[str, list[float]](list), 0.0, kernels[0].start
    for kernel in kernels:
        by_name[kernel.name].append(kernel.end - kernel.start)
        busy, reached = busy + max(0.0, kernel.end - max(kernel.start, reached)), max(reached, kernel.end)
    top = sorted(by_name, key=lambda name: -sum(by_name[name]))[:TOP_KERNELS]
    rows = [{"kernel": name[:60], **_times(by_name[name], whole)} for name in top]
    return [*rows, {"kernels": len(kernels), "device_idle_percent": 100 * (1 - busy / whole)}]


def _times(seconds: list[float], whole: float) -> Row:
    ranks = {f"p{rank}_ms": 1000 * float(np.percentile(seconds, rank)) if seconds else None for rank in (50, 99)}
    return {"count": len(seconds), "total_ms": 1000.0 * sum(seconds), "percent": 100 * sum(seconds) / whole, **ranks}
