"""Starts the engine's process and the workers, watches them, and drains them. No call's data passes through it."""

import asyncio
import logging
import math
import os
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import TypeVar

from antiphon.scheduler.errors import AntiphonError, ModelError
from antiphon.server.channel import stub
from antiphon.server.children import Child
from antiphon.server.config import Config
from antiphon.server.engine.client import FAREWELL_SECONDS, LAST_WORDS_SECONDS
from antiphon.server.engine.interface import EngineControl, Loaded
from antiphon.server.metrics import summed
from antiphon.server.peers import Folder
from antiphon.server.tasks import until_first, within
from antiphon.server.worker_interface import SupervisorRequests, WorkerControl, WorkerStart

Result = TypeVar("Result")

CALLS_PER_WORKER = 150  # under half of what one core carries, so that frames seldom wait
MOST_DEFAULT_WORKERS = 8
PULSE_SECONDS = 0.5
SLOW_STEPS = 4  # the engine has hung only after this many times the slowest step of its warm-up
WORKER_HANG_SECONDS = 20
RESTART_SECONDS = 1.0  # before a worker's second and later replacements, in case none of them can start
ANSWER_SECONDS = 3.0  # a process that takes longer is left out
MEASURE_REST_SECONDS = 0.03  # /metrics needs no key, so it must not keep the other processes busy

log = logging.getLogger("antiphon")


class Supervisor(SupervisorRequests):
    """Use it in this order: `running`, and within that `load`, `watch` and `drain`."""

    def __init__(self, config: Config, listener: socket.socket) -> None:
        self.failure: AntiphonError | None = None
        self._config, self._listener = config, listener
        self._workers: dict[int, Child] = {}
        self._count = config.workers or 1
        self._loaded: Loaded | None = None
        self._measuring = asyncio.Lock()
        self._next_measure: asyncio.Task[bytes] | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Runs the processes for the length of the block. The port answers before the model has loaded."""
        with tempfile.TemporaryDirectory(prefix="antiphon-") as path:
            self._folder = Folder.create(path)
            self._engine = await Child.start("antiphon.server.engine.process", "the engine", self)
            self._control: EngineControl = stub(self._engine.channel.request)
            try:
                await self._start_workers()
                yield
            finally:
                await asyncio.gather(*(worker.stop() for worker in self._workers.values()))
                await self._engine.stop()

    async def load(self) -> str:
        """Waits until every worker serves the model, and returns its name. Raises what kept it from loading."""
        self._loaded = await self._control.load(self._config, self._folder.engine)
        self._count = self._config.workers or default_workers(self._loaded.model.limits.live_sessions or 1)
        await self._start_workers()
        await asyncio.gather(*map(self._attach, self._workers.values()))
        return self._loaded.model.name

    async def watch(self) -> None:
        """Replaces a worker that dies or hangs. Returns once the engine has, and the callers have been told."""
        try:
            await until_first(self._watch_engine(), *map(self._keep_worker, self._workers))
        except AntiphonError as error:
            self.failure = error
        await _each(_control(worker).fail(str(self.failure)) for worker in self._workers.values())
        self._engine.kill()

    async def drain(self) -> None:
        """Refuses new sessions, and waits for the rest. Every worker answers until the last is done."""
        workers = [_control(worker) for worker in self._workers.values()]
        counts = await _each(worker.refuse_sessions() for worker in workers)
        if not self.failure:
            log.info("draining %d sessions", sum(counts))
        patience = self._config.limits.drain_seconds + LAST_WORDS_SECONDS + FAREWELL_SECONDS + ANSWER_SECONDS
        await _each((worker.drain() for worker in workers), patience)

    async def measure(self) -> bytes:
        """The metrics of all processes. Requests that arrive together share one reading, which is later than each."""
        self._next_measure = self._next_measure or asyncio.create_task(self._measure())
        return await asyncio.shield(self._next_measure)

    async def _measure(self) -> bytes:
        await self._measuring.acquire()
        try:
            self._next_measure = None
            readings = [_control(worker).measure() for worker in self._workers.values()]
            parts = await _each([*readings, self._control.measure()] if self._loaded else readings)
            return summed(family for part in parts for family in part)
        finally:
            asyncio.get_running_loop().call_later(MEASURE_REST_SECONDS, self._measuring.release)

    async def _start_workers(self) -> None:
        for index in range(len(self._workers), self._count):
            await self._start_worker(index)

    async def _start_worker(self, index: int) -> None:
        descriptor = self._listener.fileno()
        worker = self._workers[index] = await Child.start("antiphon.server.worker", "a worker", self, descriptor)
        start: WorkerStart = stub(worker.channel.send)
        start.start(replace(self._config, load=None), index, self._folder.path, descriptor)

    async def _attach(self, worker: Child) -> None:
        assert self._loaded
        await _control(worker).attach(self._loaded.model, self._count)

    async def _keep_worker(self, index: int) -> None:
        replaced = False
        while True:
            worker = self._workers[index]
            hung = _until_hung(_control(worker).pulse, WORKER_HANG_SECONDS)
            await until_first(self._until_exit(worker, replaced), hung)
            worker.kill()
            await worker.process.wait()
            log.warning("a worker has died or hung, and its calls with it: starting another")
            await asyncio.sleep(RESTART_SECONDS * replaced)
            await self._start_worker(index)
            replaced = True

    async def _until_exit(self, worker: Child, attach: bool) -> None:
        with suppress(ModelError):  # it has died as it started
            if attach:
                await self._attach(worker)
            await worker.process.wait()

    async def _watch_engine(self) -> None:
        assert self._loaded
        patience = max(self._config.limits.hang_seconds, SLOW_STEPS * self._loaded.slowest_step_seconds)
        await until_first(_until_hung(self._control.pulse, patience), self._engine.channel.lost.wait())
        if self._engine.channel.lost.is_set():
            raise self._engine.channel.stopped()
        raise ModelError(f"the engine has made no progress for {patience:.3g} s (limit: hang_seconds)")


async def _until_hung(pulse: Callable[[], Awaitable[int]], patience: float) -> None:
    """Returns once a count has stood still for that long. It counts its own sleeps, so a pause of all is no hang."""
    last, missed = None, 0

    async def feel() -> None:
        nonlocal last, missed
        with suppress(ModelError):  # the process has gone
            while True:
                if (count := await pulse()) != last:
                    last, missed = count, 0
                await asyncio.sleep(PULSE_SECONDS)

    async def wait() -> None:
        nonlocal missed
        while (missed := missed + 1) <= 1 + patience / PULSE_SECONDS:
            await asyncio.sleep(PULSE_SECONDS)

    await until_first(feel(), wait())


def default_workers(live_sessions: int) -> int:
    """As many as a full engine needs, with at least half of the cores left to the engine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(math.ceil(live_sessions / CALLS_PER_WORKER), cores // 2, MOST_DEFAULT_WORKERS))


def _control(worker: Child) -> WorkerControl:
    control: WorkerControl = stub(worker.channel.request)
    return control


async def _each(requests: Iterable[Awaitable[Result]], seconds: float = ANSWER_SECONDS) -> list[Result]:
    """The results of the requests whose processes answered in time."""
    results = await asyncio.gather(*(within(seconds, each) for each in requests), return_exceptions=True)
    return [result for result in results if not isinstance(result, BaseException)]
