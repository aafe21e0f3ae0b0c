"""The scheduler's order against two simpler ones, on a simulated H100."""

import torch

from antiphon.model_defs.base.memory import KvCache
from antiphon.profiling.costs.cards import CARDS
from antiphon.profiling.costs.memory_bound import FullSize
from antiphon.profiling.costs.simulation import simulate
from antiphon.profiling.costs.stage_costs import StageCosts
from antiphon.profiling.tables import Row
from antiphon.scheduler.tasks import StageCall
from antiphon.scheduler.waves import NO_DEADLINE, Waves

MODELS = ("minicpm-o", "cascade", "easymagpie")
SECONDS = 30


class NoCohorts(Waves):
    """The order of deadlines alone: listening is due at once, and a response when its audio runs out."""

    def _due(self, call: StageCall, now: float) -> float:
        session = call.task.session
        return (session.deadline if call.task.request else now) if session.live else now + NO_DEADLINE

    def _not_held(self, heads: dict[object, StageCall], now: float) -> dict[object, StageCall]:
        return heads

    def _may_prefill(self, heads: dict[object, StageCall], now: float) -> bool:
        return not self._owed


class FirstCome(NoCohorts):
    """The same lanes and batches, but the oldest call picks the lane and has the first place in it."""

    def _due(self, call: StageCall, now: float) -> float:
        return now


def run(device: torch.device, models: tuple[str, ...] = MODELS) -> list[Row]:
    rows = []
    for model in models:
        costs = StageCosts(FullSize(model, kv_cache=KvCache.INT8), CARDS["h100"])
        ours, plain, first = (simulate(costs, SECONDS, order) for order in (Waves, NoCohorts, FirstCome))
        rows.append(
            {
                "simulated": model,
                "deadline_waves": ours["calls"],
                "without_cohorts": plain["calls"],
                "first_come": first["calls"],
                "ratio": ours["calls"] / first["calls"],
                "first_audio_p99_ms": ours["first_audio_p99_ms"],
                "without_cohorts_p99_ms": plain["first_audio_p99_ms"],
                "first_come_p99_ms": first["first_audio_p99_ms"],
            }
        )
    return rows
