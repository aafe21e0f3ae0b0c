"""`antiphon plan`."""

import json
from argparse import Namespace
from functools import cache
from pathlib import Path
from typing import Any

from antiphon.api.backend import check_options
from antiphon.api.checks import check_number
from antiphon.cli.model_arguments import parse_options
from antiphon.cli.progress import progress
from antiphon.engine.devices import WORKING_BYTES, choose_kv_cache
from antiphon.engine.sizing import narrow_settings
from antiphon.model_defs.base.memory import KvCache
from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.registry import find_model
from antiphon.profiling.costs.cards import Card, find_card
from antiphon.profiling.costs.measured_costs import read_costs
from antiphon.profiling.costs.memory_bound import FullSize
from antiphon.profiling.costs.plan import Planner, stage_rows
from antiphon.profiling.costs.simulation import simulate
from antiphon.profiling.costs.stage_costs import StageCosts
from antiphon.profiling.tables import markdown
from antiphon.scheduler.errors import Unsupported


def plan(arguments: Namespace) -> None:
    card, precision, kv_cache = (
        find_card(arguments.gpu),
        Precision(arguments.precision),
        choose_kv_cache(arguments.kv_cache),
    )
    if not card.has_fp8 and "fp8" in (precision, kv_cache):
        raise Unsupported(f"the {card.name} has no fp8: use --precision bfloat16, and --kv-cache int8")
    if arguments.costs and not card.flops:
        raise Unsupported("--costs needs a GPU by its name")
    options = check_options(find_model(arguments.model), parse_options(arguments))
    pictures = check_number("--pictures-per-second", arguments.pictures_per_second, most=4)

    @cache
    def load(precision: Precision, kv_cache: KvCache | None) -> FullSize:
        return FullSize(arguments.model, precision, kv_cache, arguments.context_tokens, options, pictures)

    with progress():
        loaded = load(precision, kv_cache)
        measured, source = read_costs(Path(arguments.costs), loaded) if arguments.costs else ([], None)
        report = Planner(loaded).report(arguments.gpu, arguments.seconds)
        report["settings"] = [
            _fit(load(*each), card, arguments.seconds)
            for each in narrow_settings(card.has_fp8, bool(loaded.memory.caches))
        ]
        report["simulated"] = None
        if card.flops:
            report["simulated"] = simulate(StageCosts(loaded, card, measured), arguments.seconds) | {
                "measured_on": source
            }
    if arguments.json:
        print(json.dumps(report))
        return
    length = f"{arguments.seconds:,} s" if arguments.seconds else "full length"
    pages = f", with {arguments.kv_cache or str(precision.dtype).removeprefix('torch.')} pages"
    bounds, slot, paged = report["upper_bounds"], report["slot_bytes"] / 2**20, report["page_bytes"] / 2**20
    camera = f", and {pictures:g} pictures a second" if pictures else ""
    lines = [
        f"{arguments.model} in {precision} on {card.name}: live calls of {length}{pages if paged else ''}{camera}",
        "",
        f"memory    at most {bounds['memory']:,} calls: of {card.memory_bytes / 2**30:.0f} GiB, the model takes "
        f"{report['fixed_bytes'] / 2**30:.1f}, and a call {slot:,.1f} MiB of slot and {paged:,.0f} MiB of pages",
    ]
    basis = "That is an upper bound, counted on meta tensors. Name a GPU for a simulation of its speed."
    if card.flops:
        lines += [
            f"roofline  at most {bounds['roofline']:,} calls: set mostly by {report['roofline_set_by']}",
            f"binds     {report['binds']}",
            "",
            markdown(stage_rows(report)),
            "",
            *_simulated(report["simulated"]),
        ]
        basis = "The first two are upper bounds, counted on meta tensors. The last is a simulation, from " + (
            f"stage costs measured on {source}." if measured else "counted operations."
        )
    rows = [
        {
            "--precision": each["precision"],
            "--kv-cache": each["kv_cache"] or "",
            "GiB to load": each["least_bytes"] / 2**30,
            "Calls in memory": f"{each['calls']:,}" if each["fits"] else "does not fit",
        }
        for each in report["settings"]
    ]
    print(
        *lines, "", basis, "No calls were measured. `antiphon bench capacity` measures.", "", markdown(rows), sep="\n"
    )


def _fit(loaded: FullSize, card: Card, seconds: float | None) -> dict[str, Any]:
    """Whether a runtime with these settings would load on the card, and how many calls its memory would hold."""
    least = loaded.least_bytes + WORKING_BYTES
    fits = least <= card.memory_bytes
    settings = {"precision": loaded.precision, "kv_cache": loaded.memory.kv_cache}
    return settings | {
        "least_bytes": least,
        "fits": fits,
        "calls": loaded.most_calls(seconds, card.memory_bytes) if fits else 0,
    }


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
