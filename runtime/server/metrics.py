"""The Prometheus metrics: some of each worker's, and some of the engine's."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import add
from types import SimpleNamespace
from typing import TYPE_CHECKING

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.samples import Sample

if TYPE_CHECKING:
    from antiphon.api.backend import Backend

_FIRST_AUDIO_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2, 4, 8)
_TICK_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12, 0.25, 0.5, 1, 2)
_NOT_SUMMED = "process_start_time_seconds", "process_max_fds"

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self) -> None:
        own = self._registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self.opened = Counter("antiphon_sessions_opened", "Sessions so far", ["route"], registry=own)
        self.refusals = Counter("antiphon_refusals", "Errors sent to clients", ["reason"], registry=own)
        self.client_bytes = Gauge("antiphon_client_bytes", "Held for clients, outside the engine", registry=own)
        self.underruns = Counter("antiphon_underruns", "Times that a 100 ms buffer would have run dry", registry=own)
        self.tokens = Counter("antiphon_tokens", "Of the thinker's prompts and replies", ["kind"], registry=own)
        self.turn_steps = Histogram(
            "antiphon_turn_seconds",
            "From the end of a caller's input to a step of its answer",
            ["step"],
            buckets=_FIRST_AUDIO_BUCKETS,
            registry=own,
        )
        self.first_audio = Histogram(
            "antiphon_first_audio_seconds", "From a request to its audio", buckets=_FIRST_AUDIO_BUCKETS, registry=own
        )

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())


class EngineMetrics:
    def __init__(self, backend: Backend) -> None:
        own = self._registry = CollectorRegistry()
        ProcessCollector("antiphon_engine", registry=own)
        Gauge("antiphon_sessions", "Open now", registry=own).set_function(lambda: backend.stats().sessions)
        Gauge("antiphon_slots_free", "For more sessions", registry=own).set_function(lambda: backend.stats().free_slots)
        Gauge("antiphon_pages_free", "Held by no session", registry=own).set_function(
            lambda: backend.stats().free_pages
        )
        Gauge("antiphon_live_sessions_limit", "Measured or given", registry=own).set(backend.limits.live_sessions or 0)
        ticks = Histogram(
            "antiphon_tick_seconds", "One batch of a stage", ["stage"], buckets=_TICK_BUCKETS, registry=own
        )
        backend.observe(lambda stage, rows, seconds: ticks.labels(stage).observe(seconds))

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())


def summed(families: Iterable[Metric]) -> bytes:
    """Several processes' metrics in Prometheus' text format. Samples with the same name and labels become one."""
    merged: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for family in families:
        _, samples = merged.setdefault(family.name, (family, {}))
        combine: Callable[[float, float], float] = min if family.name in _NOT_SUMMED else add
        for sample in family.samples:
            if other := samples.get(key := (sample.name, *sample.labels.items())):
                sample = sample._replace(value=combine(sample.value, other.value))
            samples[key] = sample
    for family, samples in merged.values():
        family.samples = list(samples.values())
    return generate_latest(SimpleNamespace(collect=lambda: [family for family, _ in merged.values()]))
