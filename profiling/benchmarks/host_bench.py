"""The engine's own cost: the time of a tick in which every session steps an empty stage and emits its audio."""

import asyncio
import statistics
import time
from collections import deque

import numpy as np
import torch
from torch import Tensor

from antiphon.engine.loop import Engine
from antiphon.engine.process import short_collections
from antiphon.engine.runner import Runner
from antiphon.engine.tracing import STEP, WAIT, nvtx_range
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.stage import Stage
from antiphon.profiling.tables import Row
from antiphon.scheduler.events import Audio
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.scheduler import Scheduler
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

SESSIONS = (256, 512, 1280, 2560)  # whole waves, so that a tick steps each session exactly once
TARGET_MS = 1.5  # per 256 sessions
_FRAME = np.zeros(1920, np.float32)  # 80 ms at 24 kHz


class _Empty(Stage):
    name = "empty"

    def forward(self, slots: Tensor, tokens: Tensor) -> Tensor:
        return tokens


@short_collections()
def run(device: torch.device, rounds: int = 10, ticks: int = 30) -> list[Row]:
    """One row per number of sessions, the same on any device. Callers' reading is their own work, and is not timed."""
    rows = []
    measured: dict[int, list[float]] = {sessions: [] for sessions in SESSIONS}
    yardstick: dict[int, list[float]] = {sessions: [] for sessions in SESSIONS}
    for _ in range(rounds):  # the sizes take turns, so that a busy spell of the machine falls on all of them
        for sessions, times in measured.items():
            times += _tick_times(sessions, ticks)
            yardstick[sessions] += asyncio.run(_asyncio_tick_times(sessions, ticks))
    for sessions, times in measured.items():
        times.sort()
        median = statistics.median(times)
        rows.append(
            {
                "sessions": sessions,
                "tick_ms": median * 1e3,
                "tick_p99_ms": times[len(times) * 99 // 100] * 1e3,
                "us_per_session": median / sessions * 1e6,
                "bare_asyncio_ms": statistics.median(yardstick[sessions]) * 1e3,
                "target_ms": TARGET_MS * sessions / 256,
                "met": median * 1e3 < TARGET_MS * sessions / 256,
            }
        )
    ranges_us, tick_ms = _range_seconds() * 1e6, rows[0]["tick_ms"]
    share = ranges_us / (10 * tick_ms)
    return [*rows, {"ranges_of_a_tick_us": ranges_us, "percent_of_the_first_tick": share, "met": share < 1}]


def _range_seconds(ticks: int = 10_000) -> float:
    """The cost of one wave's NVTX ranges, with no profiler attached: a step that launches it, and one that waits."""
    started = time.perf_counter()
    for _ in range(ticks):
        with nvtx_range(STEP), nvtx_range(_Empty.name, 256):
            pass
        with nvtx_range(STEP), nvtx_range(WAIT):
            pass
    return (time.perf_counter() - started) / ticks


def _tick_times(sessions: int, ticks: int) -> list[float]:
    stage, cpu = _Empty(), torch.device("cpu")

    async def converse(s: SessionCore) -> None:
        token = 0
        while True:
            token = await s.call(stage, token)
            await s.speak(_FRAME, 24_000)

    engine = Engine(Scheduler(Limits(sessions=sessions)), Runner(cpu, None), Memory(sessions, cpu))
    calls = [engine.open(SessionPlan(converse, Kind.SPEECH, live=True), lambda: None) for _ in range(sessions)]
    times = []
    for _ in range(ticks + 1):
        started = time.perf_counter()
        for _ in range(2 * -(-sessions // stage.max_batch)):  # each wave is launched, then delivered
            engine.step()
        times.append(time.perf_counter() - started)
        for call in calls:
            while call.output.entries:
                call.read()
    if (emitted := sum(call.output.sent_events for call in calls)) < sessions * (ticks + 1):
        raise RuntimeError(f"{sessions} sessions emitted only {emitted} frames in {ticks + 1} ticks")
    return times[1:]  # the first starts the coroutines


async def _asyncio_tick_times(sessions: int, ticks: int) -> list[float]:
    """A yardstick for the machine: tasks that await a future and queue a frame, with no batch, bound or deadline."""
    loop = asyncio.get_running_loop()
    waiting: list[asyncio.Future[int]] = []

    async def converse(events: deque[Audio]) -> None:
        while True:
            waiting.append(future := loop.create_future())
            await future
            events.append(Audio(_FRAME, 24_000))

    queues: list[deque[Audio]] = [deque() for _ in range(sessions)]
    tasks = [asyncio.create_task(converse(events)) for events in queues]
    times = []
    for _ in range(ticks + 1):
        started = time.perf_counter()
        for _ in range(len(waiting)):
            waiting.pop().set_result(0)
        await asyncio.sleep(0)
        times.append(time.perf_counter() - started)
        for events in queues:
            events.clear()
    for task in tasks:
        task.cancel()
    return times[1:]
