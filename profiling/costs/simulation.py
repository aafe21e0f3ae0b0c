"""The most live calls that a simulated card holds, under the callers of `antiphon bench capacity`."""

from contextlib import closing
from typing import Any

from antiphon.engine.sizing import MOST_SESSIONS
from antiphon.model_defs.base.notes import TurnDetection
from antiphon.profiling.costs.simulated_card import SimulatedCard
from antiphon.profiling.costs.stage_costs import StageCosts
from antiphon.profiling.load import capacity
from antiphon.profiling.load.dialers import Dial
from antiphon.profiling.tables import Row
from antiphon.scheduler.errors import ContextFull
from antiphon.scheduler.waves import Waves

PROBE_SECONDS = 10
FIRST_AUDIO_MS = 1000  # the limit at p99, beyond any pause that ends the caller's turn


def simulate(costs: StageCosts, seconds: float | None, order: type[Waves] = Waves) -> dict[str, Any]:
    """Searches for the most calls of this `max_seconds` that hold, from what memory allows down to within 5%."""
    bound = costs.loaded.most_calls(seconds, costs.card.memory_bytes)
    most, probes = min(bound, MOST_SESSIONS), dict[int, Row]()
    try:
        while callers := capacity.next_count({count: row["holds"] for count, row in probes.items()}, most, most):
            probes[callers] = probe(costs, seconds, callers, most, order)
        held = capacity.best(list(probes.values())) or {}
        calls = held.get("callers", 0)
        alone = probe(costs, seconds, 1, most, order) if calls else {}
        limit = "time" if calls < most else "memory" if most == bound else "the largest batch"
    except ContextFull:  # the callers' own prompts and questions do not fit
        calls, held, alone, limit = 0, {}, {}, "context"
    return {
        "calls": calls,
        "first_audio_p50_ms": held.get("first_audio_p50_ms"),
        "first_audio_p99_ms": held.get("first_audio_p99_ms"),
        "first_audio_alone_ms": alone.get("first_audio_p50_ms"),
        "limited_by": limit,
        "stages": held.get("stages", []),
        "measured_stages": costs.measured_stages,
    }


def probe(costs: StageCosts, seconds: float | None, callers: int, sessions: int, order: type[Waves] = Waves) -> Row:
    """A row as `bench capacity` gives it, for the last seconds of the calls, and each stage's share of the card."""
    model = costs.loaded.model
    length = min(filter(None, (seconds, model.workload().full_seconds)), default=PROBE_SECONDS)
    duration = max(1, min(PROBE_SECONDS, length))
    limit = FIRST_AUDIO_MS + (1000 * TurnDetection.silence_seconds if model.takes("detection") else 0)
    with closing(SimulatedCard(costs, sessions, order)) as card:
        age, pictures = max(0, length - duration) if card.ages else None, costs.loaded.pictures_per_second or None
        dial = Dial(max_seconds=seconds, age_seconds=age, pictures_per_second=pictures)
        capacity.warm_up(card, duration, dial)
        row = capacity.probe(card, callers, duration, dial, limit)
    stages = [
        {"stage": name, "share": u.seconds / card.seconds, "rows": u.rows / u.steps, "ms": 1000 * u.seconds / u.steps}
        for name, u in card.usage.items()
    ]
    return row | {"stages": stages}
