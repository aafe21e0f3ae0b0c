"""`antiphon profile` and `antiphon bench capacity`."""

import json
import sys
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

from antiphon.api.backend import Backend
from antiphon.cli.model_arguments import runtime_arguments
from antiphon.cli.progress import progress
from antiphon.engine.devices import choose_device, describe
from antiphon.profiling import plots
from antiphon.profiling.costs.measured_costs import StageTimer
from antiphon.profiling.load import capacity as search
from antiphon.profiling.load.dialers import Dialer, Local
from antiphon.profiling.load.remote_dialer import Remote
from antiphon.profiling.tables import Row, markdown
from antiphon.profiling.trace import profiler, traces
from antiphon.scheduler.limits import Limits

MOST_ON_A_CPU = 64
MOST_OF_A_SERVER = 1000


def profile(arguments: Namespace) -> None:
    device, folder, nsys = choose_device(arguments.device), Path(arguments.output), profiler.find_nsys(arguments.nsys)
    if not nsys:
        print(f"nsys is not at hand: writing torch's {profiler.TORCH_TRACE}, which Perfetto opens", file=sys.stderr)
    given: dict[str, Any] = vars(arguments) | runtime_arguments(arguments) | {"device": str(device)}
    load = profiler.Load(**{field.name: given[field.name] for field in fields(profiler.Load)})
    trace, outcome = profiler.run(load, folder, nsys)
    title = f"{load.model}, {load.sessions} callers on {describe(device)['device']}"
    plots.timeline(trace, title, folder / "timeline.png")
    fared = f"{outcome['responses']} responses began, and {outcome['served']} of {load.sessions} callers heard no gap"
    _report(arguments, folder / "report.json", title, traces.summary(trace, outcome["stages"]), fared)
    kept = profiler.REPORT if nsys else profiler.TORCH_TRACE
    print(f"wrote {kept}, timeline.png and report.json to {folder}", file=sys.stderr)


def capacity(arguments: Namespace) -> None:
    (folder := Path(arguments.output)).mkdir(parents=True, exist_ok=True)
    with progress(), ExitStack() as stack:
        dialer: Dialer
        timer = None
        if arguments.url:
            dialer = Remote(arguments.url, arguments.model, arguments.api_key)
            most, place = arguments.most or MOST_OF_A_SERVER, arguments.url
        else:
            device = choose_device(arguments.device)
            limits = Limits(sessions=arguments.most or (MOST_ON_A_CPU if device.type == "cpu" else None))
            backend = stack.enter_context(Backend(arguments.model, limits=limits, **runtime_arguments(arguments)))
            dialer, timer = Local(backend), StageTimer(backend)
            most, place = backend.limits.sessions, describe(device)["device"]
        dial = dialer.ending(arguments.call_seconds, arguments.seconds)
        rows = search.run(dialer, arguments.seconds, most, arguments.start, dial)
    title = f"{dialer.name}{' with generated weights' if dialer.generated else ''} on {place}"
    plots.capacity(rows, title, folder / "capacity.png")
    _report(arguments, folder / "report.json", title, rows, search.verdict(rows))
    if timer:
        timer.write(folder / "costs.json")
    print(f"wrote capacity.png{', costs.json' if timer else ''} and report.json to {folder}", file=sys.stderr)


def _report(arguments: Namespace, path: Path, title: str, rows: list[Row], verdict: str) -> None:
    report = {"title": title, "seconds": arguments.seconds, "rows": rows, "verdict": verdict}
    path.write_text(json.dumps(report, indent=2) + "\n")
    print(json.dumps(report) if arguments.json else f"{title}\n\n{markdown(rows)}\n\n{verdict}")
