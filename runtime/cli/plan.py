"""`antiphon plan`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from antiphon.cli.progress import progress
from antiphon.engine.devices import choose_kv_cache
from antiphon.model_defs.base.model import Precision
from antiphon.profiling.costs.cards import find_card
from antiphon.profiling.costs.measured_costs import read_costs
from antiphon.profiling.costs.memory_bound import FullSize
from antiphon.profiling.costs.plan import Planner, stage_rows
from antiphon.profiling.costs.simulation import simulate
from antiphon.profiling.costs.stage_costs import StageCosts
from antiphon.profiling.tables import markdown


def plan(arguments: Namespace) -> None:
    card, precision = find_card(arguments.gpu), Precision(arguments.precision)
    with progress():
        loaded = FullSize(arguments.model, precision, choose_kv_cache(arguments.kv_cache), arguments.context_tokens)
        measured, source = read_costs(Path(arguments.costs), loaded) if arguments.costs else ([], None)
        report = Planner(loaded).report(arguments.gpu, arguments.seconds)
        report["simulated"] = simulate(StageCosts(loaded, card, measured), arguments.seconds) | {"measured_on": source}
    if arguments.json:
        print(json.dumps(report))
        return
    length = f"{arguments.seconds:,} s" if arguments.seconds else "full length"
    pages = f", with {arguments.kv_cache or str(precision.dtype).removeprefix('torch.')} pages"
    bounds, slot, paged = report["upper_bounds"], report["slot_bytes"] / 2**20, report["page_bytes"] / 2**20
    print(
        f"{arguments.model} in {precision} on {card.name}: live calls of {length}{pages if paged else ''}",
        "",
        f"memory    at most {bounds['memory']:,} calls: of {card.memory_bytes / 2**30:.0f} GiB, the model takes "
        f"{report['fixed_bytes'] / 2**30:.1f}, and a call {slot:,.1f} MiB of slot and {paged:,.0f} MiB of pages",
        f"roofline  at most {bounds['roofline']:,} calls: set mostly by {report['roofline_set_by']}",
        f"binds     {report['binds']}",
        "",
        markdown(stage_rows(report)),
        "",
        *_simulated(report["simulated"]),
        "",
        "The first two are upper bounds, counted on meta tensors. The last is a simulation, from "
        + (f"stage costs measured on {source}." if measured else "counted operations."),
        "No calls were measured. `antiphon bench capacity` measures.",
        sep="\n",
    )


def _simulated(result: dict[str, Any]) -> list[str]:
    headline = f"simulated {result['calls']:,} calls: limited by {result['limited_by']}"
    if not result["calls"]:
        return [headline]
    waits = "first audio in {:,.0f} ms at p50 and {:,.0f} ms at p99; {:,.0f} ms for one caller"
    rows = [
        {"Stage": s["stage"], "Share of the card": f"{s['share']:.1%}", "Mean rows": s["rows"], "Mean ms": s["ms"]}
        for s in result["stages"]
    ]
    times = (result[f"first_audio_{name}_ms"] for name in ("p50", "p99", "alone"))
    return [headline, f"          {waits.format(*times)}", "", markdown(rows)]
