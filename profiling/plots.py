"""The pictures of a profile and of a search for capacity."""

from pathlib import Path

from matplotlib.figure import Figure

from antiphon.profiling.load.capacity import SHARE, verdict
from antiphon.profiling.tables import Row
from antiphon.profiling.trace.traces import Trace

_MOST_KERNELS = 200_000  # that are drawn


def timeline(trace: Trace, title: str, path: Path) -> None:
    lanes: dict[str, list[tuple[float, float]]] = {}
    for span in trace.stages:
        lanes.setdefault(span.name, []).append((span.start - trace.load.start, span.end - span.start))
    if trace.kernels:
        lanes["device"] = [(k.start - trace.load.start, k.end - k.start) for k in trace.kernels[:_MOST_KERNELS]]
    figure = Figure(figsize=(12, 1.2 + 0.35 * len(lanes)), layout="constrained")
    axes = figure.subplots()
    for place, spans in enumerate(lanes.values()):
        axes.broken_barh(spans, (place - 0.4, 0.8), color=f"C{place % 10}", linewidth=0.2)
    axes.set_yticks(range(len(lanes)), list(lanes))
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="seconds", xlim=(0, trace.load.end - trace.load.start))
    axes.invert_yaxis()
    figure.savefig(path, dpi=130)


def capacity(rows: list[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    figure.suptitle(f"{title}: {verdict(rows)}", parse_math=False)
    served, *latencies = figure.subplots(1, 3)
    callers = [row["callers"] for row in rows]
    served.plot(callers, [100 * row["served"] for row in rows], "o-")
    served.axhline(100 * SHARE, color="grey", linestyle=":")
    served.set(xlabel="callers", ylabel="% who heard no gap", ylim=(-3, 103))
    for axes, name in zip(latencies, ("first_audio", "tick"), strict=True):
        for rank in ("p50", "p99"):
            axes.plot(callers, [row[f"{name}_{rank}_ms"] for row in rows], "o-", label=rank)
        axes.set(xlabel="callers", ylabel=f"{name.replace('_', ' ')}, ms", ylim=(0, None))
        axes.legend()
    figure.savefig(path, dpi=130)
