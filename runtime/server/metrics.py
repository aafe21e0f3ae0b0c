"""The Prometheus metrics: some of the server's process, and some of the worker's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

if TYPE_CHECKING:
    from antiphon.api.backend import Backend

_FIRST_AUDIO_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2, 4, 8)
_TICK_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12, 0.25, 0.5, 1, 2)

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self) -> None:
        own = self._registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self.opened = Counter("antiphon_sessions_opened", "Sessions so far", ["route"], registry=own)
        self.refusals = Counter("antiphon_refusals", "Errors sent to clients", ["reason"], registry=own)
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

    def text(self) -> bytes:
        return generate_latest(self._registry)


class EngineMetrics:
    def __init__(self, backend: Backend) -> None:
        own = self._registry = CollectorRegistry()
        ProcessCollector("antiphon_engine", registry=own)
        Gauge("antiphon_sessions", "Open now", registry=own).set_function(lambda: backend.stats().sessions)
        Gauge("antiphon_slots_free", "For more sessions", registry=own).set_function(lambda: backend.stats().free_slots)
        Gauge("antiphon_pages_free", "Held by no session", registry=own).set_function(
            lambda: backend.stats().free_pages
        )
        ticks = Histogram(
            "antiphon_tick_seconds", "One batch of a stage", ["stage"], buckets=_TICK_BUCKETS, registry=own
        )
        backend.observe(lambda stage, rows, seconds: ticks.labels(stage).observe(seconds))

    def text(self) -> bytes:
        return generate_latest(self._registry)
