"""The real engine, scheduler and coroutines on a virtual clock. Only the device is replaced, by a cost a batch."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any, cast

from antiphon.engine.batches import Inputs
from antiphon.engine.loop import Engine, Usage
from antiphon.engine.runner import Rows, Runner
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.stage import Stage
from antiphon.profiling.costs.cards import EAGER_LAUNCH_SECONDS, WAVE_HOST_SECONDS
from antiphon.profiling.costs.stage_costs import Batch, StageCosts
from antiphon.profiling.costs.virtual_time import VirtualLoop
from antiphon.profiling.load.dialers import Call, Dial, Dialer, Input, Result
from antiphon.scheduler.events import Done, Event, Reason
from antiphon.scheduler.limits import GPU_PACE
from antiphon.scheduler.scheduler import Scheduler
from antiphon.scheduler.session import SessionCore
from antiphon.scheduler.waves import Waves

_IDLE_SECONDS = 1e-4, 1.0  # the least and the most that an idle engine sleeps
_UPKEEP_LAUNCHES = 3  # an upload, a cast and a store: for new slots' seeds, or for the changes to one page table


class _Device:
    """Stands in for the engine's runner and its memory. Work runs in order, as on one CUDA stream."""

    def __init__(self, costs: StageCosts, loop: VirtualLoop) -> None:
        self.sessions: dict[int, SessionCore] = {}  # by slot
        self.usage: defaultdict[str, Usage] = defaultdict(Usage)
        self.ticks: list[float] = []
        self.scripts = costs.loaded.model.workload().scripts
        self._costs, self._loop = costs, loop
        self._free_at = self._upkeep_seconds = 0.0

    def follow(self, fresh: dict[int, int]) -> None:
        memory = self._costs.loaded.memory
        launches = _UPKEEP_LAUNCHES + sum(state.fill is not None for state in memory.states) if fresh else 0
        for pool in (cache.pool for cache in memory.caches):
            launches += len(pool.copies) + (_UPKEEP_LAUNCHES if pool.edits else 0)
            pool.copies.clear()
            pool.edits.clear()
        self._upkeep_seconds = launches * EAGER_LAUNCH_SECONDS

    def launch(self, stage: Stage, slots: list[int], inputs: Inputs) -> Callable[[], Rows]:
        costs, loop, example = self._costs, self._loop, inputs[0]
        seconds = costs.seconds(stage, example, Batch.of(stage, [self.sessions[slot] for slot in slots], inputs))
        if script := self.scripts.get(stage):
            rows = [script(slot, *row) for slot, row in zip(slots, inputs, strict=True)]
        else:
            rows = [costs.blank_row(stage, example)] * len(slots)
        started = loop.time() + WAVE_HOST_SECONDS + self._upkeep_seconds
        done_at = self._free_at = max(self._free_at, started) + seconds
        loop.run_until(started + costs.host_seconds(stage, example))
        usage = self.usage[stage.name]
        usage.steps, usage.rows, usage.seconds = usage.steps + 1, usage.rows + len(slots), usage.seconds + seconds
        self.ticks.append(seconds)

        def result() -> Rows:
            loop.run_until(done_at)
            return rows

        return result


class SimulatedCard(Dialer):
    """A simulated runtime with this many slots, and the pages that they leave. Only one at a time may use a model."""

    def __init__(self, costs: StageCosts, sessions: int, order: type[Waves] = Waves) -> None:
        loaded = costs.loaded
        super().__init__(loaded.name, generated=True)
        self.picture_format = loaded.model.picture_format
        self.ages = loaded.model.workload().full_seconds is not None
        self.seconds = 0.0  # of the latest crowd
        for cache, count in zip(
            loaded.memory.caches, loaded.page_counts(sessions, costs.card.memory_bytes), strict=True
        ):
            cache.pool.extend(max(0, count - cache.pool.size))
        self._model, self._loop = loaded.model, VirtualLoop()
        self._device = _Device(costs, self._loop)
        scheduler = Scheduler(replace(loaded.limits, sessions=sessions), lookahead=True, pace=GPU_PACE, order=order)
        self._engine = Engine(scheduler, cast(Runner, self._device), cast(Memory, self._device), self._loop.time)
        self._idle = False

    @property
    def usage(self) -> dict[str, Usage]:
        """Each stage's usage under the latest crowd. Seconds are the simulated GPU's."""
        return dict(self._device.usage)

    def close(self) -> None:
        self._loop.close()

    def run(self, calls: Coroutine[Any, Any, Result]) -> Result:
        """Runs the engine's loop. The callers run whenever it waits: for the device, or for them."""
        loop, engine = self._loop, self._engine
        task, started = loop.create_task(calls), loop.time()
        task.add_done_callback(lambda _: self._wake())
        self._device.usage.clear()
        while (busy := engine.step()) or not task.done() or engine.scheduler.sessions:
            if not busy:
                least, most = _IDLE_SECONDS
                self._idle = True
                loop.run_until(min(max(engine.scheduler.wake_at(), loop.time() + least), loop.time() + most))
                self._idle = False
        self.seconds = loop.time() - started
        return task.result()

    @asynccontextmanager
    async def call(self, dial: Dial) -> AsyncIterator[Call]:
        settings = self._model.settings_type.where_declared(live=True, **vars(dial))
        session = self._engine.open(self._model.plan(settings), lambda: None)
        self._device.sessions[session.slot] = session
        self._wake()

        async def send(piece: Input) -> None:
            if not session.input.ended:
                session.put(piece, self._loop.time())
                if isinstance(piece, str):
                    session.commit()
                self._touch(session)

        try:
            yield Call(send, self._events(session))
        finally:
            session.end(Reason.CLOSED)
            self._touch(session)

    @contextmanager
    def ticks(self) -> Iterator[list[float]]:
        self._device.ticks = []
        yield self._device.ticks

    async def _events(self, session: SessionCore) -> AsyncIterator[Event]:
        arrived, event = asyncio.Event(), None
        while not isinstance(event, Done):
            if not session.output.entries:
                arrived.clear()
                session.output.readers.append(arrived.set)
                await arrived.wait()
            if session.paused:
                self._touch(session)
            yield (event := session.read())

    def _touch(self, session: SessionCore) -> None:
        self._engine.scheduler.touch(session)
        self._wake()

    def _wake(self) -> None:
        if self._idle:
            self._loop.stop()
