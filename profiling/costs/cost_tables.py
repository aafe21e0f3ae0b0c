"""Writes the tables of docs/reference/costs.md. Run this module with that page's path to bring them up to date."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

from antiphon.model_defs.base.memory import KvCache
from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.registry import MODELS
from antiphon.profiling.costs.cards import CARDS
from antiphon.profiling.costs.memory_bound import FullSize
from antiphon.profiling.costs.plan import Planner, stage_rows
from antiphon.profiling.costs.simulation import simulate
from antiphon.profiling.costs.stage_costs import StageCosts
from antiphon.profiling.tables import Row, markdown

BF16, FP8, INT8, INT4 = Precision.BFLOAT16, Precision.FP8, KvCache.INT8, KvCache.INT4


class Case(NamedTuple):
    model: str
    seconds: int | None = 30  # None is full length
    kv_cache: KvCache | None = None
    precision: Precision = BF16
    gpu: str = "h100"
    pictures_per_second: float = 0
    measured: int | None = None  # calls, by `make gpu-check` on that card


CASES = (
    Case("personaplex"),
    Case("personaplex", 30, INT8, FP8),
    Case("personaplex", None),
    Case("personaplex", None, INT4, FP8),
    Case("personaplex", None, INT8, FP8, "h200"),
    Case("personaplex", None, INT8, FP8, "gb200"),
    Case("moshi", 30, INT8, FP8),
    Case("minicpm-o"),
    Case("minicpm-o", 30, INT8),
    Case("minicpm-o", 30, INT8, FP8),
    Case("minicpm-o", 30, INT8, pictures_per_second=1),
    Case("minicpm-o", None, INT8, FP8),
    Case("minicpm-o", None, INT8, pictures_per_second=1),
    Case("minicpm-o", 30, INT8, FP8, "l40s"),
    Case("minicpm-o", 30, INT8, FP8, "gb200"),
    Case("voicechat", 120),
    Case("voicechat", 120, INT8),
    Case("voicechat", None, INT8),
    Case("voicechat", 120, INT8, BF16, "gb200"),
    Case("easymagpie"),
    Case("cascade"),
    Case("piper"),
    Case("mimi"),
)


def calls_row(case: Case) -> Row:
    loaded = FullSize(case.model, case.precision, case.kv_cache, pictures_per_second=case.pictures_per_second)
    report = Planner(loaded).report(case.gpu, case.seconds)
    simulated = simulate(StageCosts(loaded, CARDS[case.gpu]), case.seconds)
    waits = (simulated[f"first_audio_{name}_ms"] for name in ("alone", "p50", "p99"))
    return {
        "Model": case.model + ", camera" * bool(case.pictures_per_second),
        "GPU": case.gpu.upper(),
        "Calls of": f"{case.seconds} s" if case.seconds else "Full length",
        "Pages": case.kv_cache or (BF16 if report["page_bytes"] else "none"),
        "Weights": case.precision,
        "MiB a call": (report["slot_bytes"] + report["page_bytes"]) / 2**20,
        "Bound": " / ".join(f"{bound:,}" for bound in report["upper_bounds"].values()),
        "Simulated": simulated["calls"],
        "Limited by": simulated["limited_by"],
        "Simulated first audio, ms": " / ".join(f"{ms:,.0f}" for ms in waits),
        "Measured": case.measured,
    }


def stage_table(model: str) -> str:
    return markdown(stage_rows(Planner(FullSize(model)).report("h100", 30)))


def replaced(page: str, name: str, table: str) -> str:
    """The page, with this table between the two marks of that name."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, after = re.split(f"{opening}|{closing}", page)
    return f"{before}{opening}\n{table}\n{closing}{after}"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    for name in MODELS:
        path.write_text(replaced(path.read_text(), name, stage_table(name)))
    path.write_text(replaced(path.read_text(), "calls", markdown(list(map(calls_row, CASES)))))
