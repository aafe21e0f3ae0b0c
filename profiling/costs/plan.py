"""Two upper bounds on the live calls of one card: what its memory holds, and what its peak rates allow.

Both come from the full-size model on meta tensors. Nothing is measured, and docs/reference/costs.md states the method.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from antiphon.model_defs.base.memory import PagedKV
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import StageRate
from antiphon.profiling.costs.cards import Card, find_card
from antiphon.profiling.costs.dry_run import DryRun, Step
from antiphon.profiling.costs.memory_bound import FullSize
from antiphon.scheduler.pages import PAGE_TOKENS, PagePool

COUNTED_ROWS = 32
_MOST_CALLS = 10**7

_Contexts = Mapping[PagedKV | None, float]


class Planner:
    """Counts one model's steps once, and gives its bounds for any GPU and any length of call."""

    def __init__(self, loaded: FullSize) -> None:
        self.loaded, workload = loaded, loaded.model.workload()
        shown = StageRate(loaded.pictures_per_second)
        self._rates = {**workload.rates, **dict.fromkeys(workload.picture_stages if shown.per_second else (), shown)}

    @cached_property
    def steps(self) -> dict[Stage, Step]:
        run = DryRun(self.loaded.model, self.loaded.memory)
        return {s: run(s, [s.examples()[rate.example]] * COUNTED_ROWS) for s, rate in self._rates.items()}

    def report(self, gpu: str, seconds: float | None = None) -> dict[str, Any]:
        card, loaded = find_card(gpu), self.loaded
        pages = loaded.pages(seconds)
        contexts = self._contexts(pages, seconds)

        def late(calls: int) -> bool:
            return sum(self._seconds(card, calls + 1, contexts)) > 1

        bounds, set_by = {"memory": loaded.most_calls(seconds, card.memory_bytes)}, None
        if card.flops:
            bounds["roofline"] = bisect_left(range(_MOST_CALLS), True, key=late)
            moving, computing = self._seconds(card, bounds["roofline"], contexts)
            set_by = "bandwidth" if moving >= computing else "arithmetic"
        return {
            "model": loaded.name,
            "gpu": gpu,
            "seconds": seconds,
            "precision": loaded.precision,
            "kv_cache": loaded.memory.kv_cache,
            "context_tokens": loaded.limits.context_tokens,
            "pictures_per_second": loaded.pictures_per_second,
            "measured": False,
            "upper_bounds": bounds,
            "binds": min(bounds, key=bounds.__getitem__),
            "roofline_set_by": set_by,
            "fixed_bytes": loaded.fixed_bytes,
            "slot_bytes": loaded.slot_bytes,
            "page_bytes": sum(cache.page_bytes * pages[cache.pool] for cache in loaded.memory.caches),
            "stages": [self._costs(stage, step, contexts) for stage, step in self.steps.items()],
        }

    def _contexts(self, pages: Mapping[PagePool, int], seconds: float | None) -> _Contexts:
        """Each cache's mean context, over a call that grows into its reservation or for as long as it lasts."""
        contexts: dict[PagedKV | None, float] = {None: 1}
        for cache in self.loaded.memory.caches:
            growth = sum(self._rates[s].per_second * step.appended.get(cache, 0) for s, step in self.steps.items())
            contexts[cache] = min(pages[cache.pool] * PAGE_TOKENS, growth * (seconds or math.inf)) / 2
        return contexts

    def _seconds(self, card: Card, calls: int, contexts: _Contexts) -> tuple[float, float]:
        """The least time for a second of every call: in operations bound by bandwidth, and in the others."""
        totals = [0.0, 0.0]
        for stage, step in self.steps.items():
            waves, rate = math.ceil(calls / stage.max_batch), self._rates[stage].per_second
            for operation in step.operations:
                scale = calls / step.rows * min(contexts[operation.cache], operation.window or math.inf)
                moving = (waves * operation.weight_bytes + scale * operation.state_bytes) / card.bytes_per_second
                computing = scale * operation.flops / card.flops[operation.arithmetic]
                totals[computing > moving] += rate * max(moving, computing)
        return totals[0], totals[1]

    def _costs(self, stage: Stage, step: Step, contexts: _Contexts) -> dict[str, Any]:
        scaled = [(each, min(contexts[each.cache], each.window or math.inf) / step.rows) for each in step.operations]
        return {
            "stage": stage.name,
            "steps_per_second": self._rates[stage].per_second,
            "launches": step.launches,
            "host_syncs": step.syncs,
            "bytes_per_batch": round(sum(each.weight_bytes for each in step.operations)),
            "bytes_per_call": round(sum(each.state_bytes * scale for each, scale in scaled)),
            "flops_per_call": round(sum(each.flops * scale for each, scale in scaled)),
        }


def stage_rows(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A row for one step of each stage, for `markdown`."""
    return [
        {
            "Stage": stage["stage"],
            "Steps a second": float(stage["steps_per_second"]),
            "Launches": f"{stage['launches']:,}",
            "Host syncs": stage["host_syncs"],
            "MB a batch": stage["bytes_per_batch"] / 1e6,
            "MB a call": stage["bytes_per_call"] / 1e6,
            "GFLOP a call": stage["flops_per_call"] / 1e9,
        }
        for stage in report["stages"]
    ]
