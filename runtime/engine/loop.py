"""The one thread that runs coroutines and stages: schedule, launch, deliver."""

import atexit
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple, cast

from antiphon.engine.process import short_collections
from antiphon.engine.runner import Rows, Runner
from antiphon.engine.threads import ThreadGovernor
from antiphon.engine.tracing import STEP, WAIT, nvtx_range
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import computing_on
from antiphon.model_defs.base.stage import Stage
from antiphon.scheduler.errors import Closed, ModelError
from antiphon.scheduler.events import Reason
from antiphon.scheduler.scheduler import Scheduler
from antiphon.scheduler.session import SessionCore, SessionPlan
from antiphon.scheduler.tasks import StageCall

BREATH_SECONDS = 1e-4  # Python's locks are not fair: a caller gets in only if this thread really sleeps

log = logging.getLogger("antiphon")


@dataclass
class Usage:
    """One stage's totals. Seconds are the host's: launching it and waiting for it."""

    steps: int = 0
    rows: int = 0
    seconds: float = 0.0


class _Mail(NamedTuple):
    session: SessionCore
    close: bool  # or else it only has something new to look at


class _Flight(NamedTuple):
    wave: list[StageCall]
    result: Callable[[], Rows]
    stage: str
    seconds: float  # to launch it


class Engine:
    """Runs the scheduler's waves on a thread. `lock` guards it and its sessions, and no stage runs under it."""

    def __init__(
        self, scheduler: Scheduler, runner: Runner, memory: Memory, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.memory = memory
        self.lock = threading.Lock()
        self.usage: defaultdict[str, Usage] = defaultdict(Usage)
        self.observe: Callable[[str, int, float], object] | None = None  # each step: its stage, rows and seconds
        self.governor: ThreadGovernor | None = None  # on a CPU
        self.turns = 0  # of its thread's loop: after a `wake`, this rises unless the thread has hung
        self._clock = clock
        self._on_finish: dict[SessionCore, Callable[[], None]] = {}
        self._flight: _Flight | None = None
        self._stopping = False
        self._settings = ExitStack()
        self._mail: SimpleQueue[_Mail | None] = SimpleQueue()  # safe to fill from a finalizer, unlike the lock
        self._thread = threading.Thread(target=self._run, name="antiphon-engine", daemon=True)

    def start(self) -> None:
        atexit.register(self.close)  # torch aborts the process if a thread is inside it at exit
        self._settings.enter_context(short_collections())  # before any session exists
        self._thread.start()

    def open(self, plan: SessionPlan, on_finish: Callable[[], None]) -> SessionCore:
        with self.lock:
            if self._stopping:
                raise Closed("the runtime is closed")
            session = self.scheduler.open(plan)
            session.wake = partial(self._mail.put, _Mail(session, close=False))
            self._on_finish[session] = on_finish
        self.wake()
        return session

    @contextmanager
    def changing(self, session: SessionCore) -> Iterator[None]:
        """Holds the lock while a caller changes a session, and then wakes the engine."""
        with self.lock:
            self.scheduler.touch(session)
            try:
                yield
            finally:
                self.wake()

    def wake(self) -> None:
        if self._mail.empty():
            self._mail.put(None)

    def abandon(self, session: SessionCore) -> None:
        """Closes a session without taking the lock."""
        self._mail.put(_Mail(session, close=True))

    def stop(self) -> None:
        self._stopping = True
        self._mail.put(None)

    def close(self) -> None:
        self.stop()
        self.join()

    def join(self) -> None:
        self._thread.join()

    def step(self) -> bool:
        """Launches the next wave, then delivers the one before it. False if it did neither."""
        previous = self._flight
        self._flight = self._launch_next(previous)
        if not previous:
            return self._flight is not None
        try:
            rows = self._land(previous)
        except ModelError as error:  # any other is the device's, and stops the engine
            self._fail(previous.wave, error)
            return True
        if not self._flight and self.scheduler.lookahead:  # so that the device works while these rows are delivered
            self._flight = self._launch_next(previous, landed=True)
        with self.lock:
            self.scheduler.complete(previous.wave, rows, self._clock())
        return True

    def _launch_next(self, previous: _Flight | None, landed: bool = False) -> _Flight | None:
        with self.lock:
            wave = self.scheduler.next_wave(self._clock(), previous.wave if previous else None, landed)
            fresh = self.scheduler.fresh
            if wave:
                self.scheduler.fresh = {}
        self._announce()
        return self._launch(wave, fresh) if wave else None

    def _launch(self, wave: list[StageCall], fresh: dict[int, int]) -> _Flight | None:
        stage, started = cast(Stage, wave[0].stage), time.perf_counter()
        if self.governor:
            self.governor.adjust()
        self.memory.follow(fresh)
        try:
            with nvtx_range(stage.name, len(wave)):
                slots = [call.task.session.slot for call in wave]
                result = self.runner.launch(stage, slots, [call.inputs for call in wave])
        except Exception as error:
            self._fail(wave, error)
            return None
        usage = self.usage[stage.name]
        usage.steps += 1
        usage.rows += len(wave)
        return _Flight(wave, result, stage.name, time.perf_counter() - started)

    def _fail(self, wave: list[StageCall], error: Exception) -> None:
        with self.lock:
            self.scheduler.fail(wave, error)
        self.wake()

    def _land(self, flight: _Flight) -> Rows:
        started = time.perf_counter()
        with nvtx_range(WAIT):
            rows = flight.result()
        seconds = flight.seconds + time.perf_counter() - started
        self.usage[flight.stage].seconds += seconds
        if self.observe:
            self.observe(flight.stage, len(flight.wave), seconds)
        return rows

    def _announce(self) -> None:
        while self.scheduler.finished:  # only this thread ends sessions
            self._on_finish.pop(self.scheduler.finished.pop())()

    def _run(self) -> None:
        reason, failure = Reason.CLOSED, None
        try:
            with self._settings, computing_on(self.memory.device):
                while not self._stopping:
                    with nvtx_range(STEP):
                        busy = self.step()
                    self.turns += 1
                    self._read_mail(wait=not busy)
        except Exception as error:  # such as a lost device: no session can go on, and none may hang
            log.exception("the engine has stopped")
            reason, failure = Reason.ERROR, ModelError(f"the engine has stopped: {type(error).__name__}: {error}")
        with self.lock:
            self._stopping = True
            for session in self.scheduler.sessions:
                session.end(reason, failure)
                self.scheduler.touch(session)
            self.scheduler.next_wave(self._clock())
        self._announce()
        atexit.unregister(self.close)

    def _read_mail(self, wait: bool) -> None:
        seconds = 0.0
        if wait:
            with self.lock:
                seconds = max(BREATH_SECONDS, self.scheduler.wake_at() - self._clock())
        with suppress(Empty):
            while True:
                if mail := self._mail.get(timeout=None if seconds == math.inf else seconds):
                    with self.lock:
                        if mail.close:
                            mail.session.end(Reason.CLOSED)
                        self.scheduler.touch(mail.session)
                if self._mail.empty():
                    return
                seconds = 0.0
