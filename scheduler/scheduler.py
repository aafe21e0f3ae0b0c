"""Admits sessions, runs their coroutines, and ends them. Time is an argument, and stages are run by the caller."""

import math
from collections.abc import Hashable, Iterable
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter
from typing import Any

from antiphon.scheduler.errors import AntiphonError, AtCapacity, FellBehind, ModelError
from antiphon.scheduler.events import Done, Reason
from antiphon.scheduler.limits import CPU_PACE, Limits, Pace
from antiphon.scheduler.pages import SCRATCH
from antiphon.scheduler.session import KeyedLocks, SessionCore, SessionPlan
from antiphon.scheduler.sharing import PrefillBudget
from antiphon.scheduler.tasks import Alarm, Repeat, StageCall, Task
from antiphon.scheduler.waves import Waves, is_live_frame

LAG_CHECK_SECONDS = 0.25

_nesting = attrgetter("depth")


class Scheduler:
    """Runs sessions' coroutines. Call `wave = next_wave(now)`, run it, then call `complete(wave, rows, now)`."""

    def __init__(
        self, limits: Limits, *, lookahead: bool = False, pace: Pace = CPU_PACE, order: type[Waves] = Waves
    ) -> None:
        assert limits.sessions
        self.limits = limits
        self.sessions: set[SessionCore] = set()
        self.live: set[SessionCore] = set()
        self.free_slots = list(range(limits.sessions, SCRATCH, -1))
        self.fresh: dict[int, int] = {}  # slot -> seed, for slots to be reset before the next launch
        self.finished: list[SessionCore] = []  # for the driver to take and announce
        self.lookahead = lookahead
        self._pace = pace
        self._budget = PrefillBudget(limits.prefill_tokens, pace, self.live)
        self._waves = order(self._budget, pace)
        self._busy_since = 0.0  # when the device began the wave that lands next
        self._touched: dict[SessionCore, None] = {}
        self._yielded: list[Task] = []  # they go on at the next step
        self._alarms: list[
            tuple[float, int, SessionCore]
        ] = []  # a heap; one that is no longer awaited rings harmlessly
        self._locks: dict[Hashable, list[SessionCore]] = {}
        self._serial = count()
        self._now = 0.0
        self._lag_checked = -math.inf

    def check_room(self, live: bool) -> None:
        if not self.free_slots:
            raise AtCapacity(f"all {self.limits.sessions} sessions are in use (limit: sessions)")
        if live and len(self.live) >= (self.limits.live_sessions or math.inf):
            raise AtCapacity(f"all {len(self.live)} live sessions are in use (limit: live_sessions)")

    def open(self, plan: SessionPlan) -> SessionCore:
        """Reserves a slot, pages and, for a live session, a place among the live ones; or refuses."""
        self.check_room(plan.live)
        for pool, needed in plan.pages.items():
            pages = pool.unshared(needed, plan.prefixes.get(pool))
            if pages > (left := pool.size - pool.reserved):
                raise AtCapacity(f"the {pool.name} has {left} pages left and the session needs {pages} (limit: pages)")
        locks = KeyedLocks(self._locks, self.touch)
        session = SessionCore(plan, self.free_slots.pop(), self.limits, locks, self._pace, self._budget)
        self.sessions.add(session)
        if plan.live:
            self.live.add(session)
        self.fresh[session.slot] = plan.seed
        self.touch(session)
        return session

    def touch(self, session: SessionCore) -> None:
        """Notes that a caller has sent, read, cancelled or closed. That takes effect before the session next runs."""
        self._touched[session] = None

    def wake_at(self) -> float:
        """When to call `next_wave` again if nothing is touched before then."""
        if self._yielded or self._touched:
            return self._now
        waiting = any(session.input.samples or session.stalled_samples for session in self.live)
        alarm = self._alarms[0][0] if self._alarms else math.inf
        return min(alarm, self._lag_checked + LAG_CHECK_SECONDS) if waiting else alarm

    def next_wave(self, now: float, in_flight: list[StageCall] | None = None, landed: bool = False) -> list[StageCall]:
        """Calls to run as one batch. Until a wave is completed, only its own stage may follow it, in two cases.

        A repeat's lookahead follows at once. And once a frame of live calls has `landed`, other calls' frames follow,
        as none of its own is due again before the caller's next. Any other wave would split a batch for good.
        """
        self._advance(now)
        if in_flight and not (
            self.lookahead and (isinstance(in_flight[0], Repeat) or (landed and is_live_frame(in_flight[0])))
        ):
            return []
        wave = self._waves.take(now, in_flight[0].stage if in_flight else None)
        if not in_flight:
            self._busy_since = now
        if wave and isinstance(wave[0], Repeat):
            for call in wave:
                assert isinstance(call, Repeat)
                call.in_flight += 1
                self._queue_step(call)
        return wave

    def complete(self, wave: list[StageCall], rows: Iterable[Any], now: float) -> None:
        if wave:
            self._waves.record(wave, now - self._busy_since, now)
        self._busy_since = now
        self._advance(now)
        for call, row in zip(wave, rows, strict=True):
            task = call.task
            if type(call) is Repeat:
                call.in_flight -= 1
                if call.stopped or task.done:  # a discarded lookahead
                    continue
                value, call.stopped = row
                call.results.append(value)
                if call.stopped:
                    call.queued = False
            if task.waits_for is call:
                self._resume(task, row)
                if (session := task.session).parked or session.ending:
                    self._settle(session)

    def fail(self, wave: list[StageCall], error: Exception) -> None:
        """Ends the sessions of a batch whose stage raised, and no others."""
        for call in wave:
            self._abort(call.task.session, error)
            self._settle(call.task.session)

    def _advance(self, now: float) -> None:
        self._now = now
        if now >= self._lag_checked + LAG_CHECK_SECONDS:
            self._lag_checked = now
            for session in self.live:
                self._check_lag(session)
        while self._alarms and self._alarms[0][0] <= now:
            self.touch(heappop(self._alarms)[2])
        while self._yielded:
            task = self._yielded.pop()
            if not task.done:
                task.session.parked[task] = lambda: True
                self.touch(task.session)
        touched, self._touched = self._touched, {}
        for session in touched:
            self._settle(session)

    def _check_lag(self, session: SessionCore) -> None:
        queue, most = session.input, self.limits.lag_seconds
        if not (unanswered := queue.samples + session.stalled_samples):
            return
        if self._now - queue.oldest_audio() > most or (session.paused and unanswered / queue.rate > most):
            cause = "its events are not being read" if session.paused else "the engine cannot keep up"
            session.end(Reason.ERROR, FellBehind(f"the live session fell {most:g} s behind its input: {cause}"))
            self.touch(session)

    def _settle(self, session: SessionCore) -> None:
        """Resumes parked tasks, parents first, until none can go on."""
        while not session.ending:
            try:
                tasks = [task for task, ready in session.parked.items() if ready()]
            except Exception as error:
                self._abort(session, error)
                break
            if not tasks:
                return
            task = min(tasks, key=_nesting) if len(tasks) > 1 else tasks[0]
            del session.parked[task]
            self._resume(task, None)
        if session.ending and not session.done:
            self._finish(session, session.ending)

    def _resume(self, task: Task, value: Any) -> None:
        session = task.session
        session.running, session.now = task, self._now
        try:
            try:
                task.waits_for = wanted = task.work.send(value)
            except StopIteration as stop:
                task.result, task.waits_for = stop.value, None
                task.stop()
                if task is session.root:
                    session.end(session.reason)
                return
            if type(wanted) is StageCall:
                self._waves.add(wanted, self._now)
            elif type(wanted) is Repeat:
                self._queue_step(wanted)
            elif wanted is None:
                self._yielded.append(task)
            elif type(wanted) is Alarm:
                heappush(self._alarms, (wanted.at, next(self._serial), session))
                session.parked[task] = lambda: self._now >= wanted.at or wanted.condition()
            else:
                session.parked[task] = wanted
        except Exception as error:
            self._abort(session, error)

    def _queue_step(self, repeat: Repeat) -> None:
        if not repeat.queued and repeat.in_flight + len(repeat.results) <= self.lookahead:  # one step deep
            repeat.task.ahead = repeat
            self._waves.add(repeat, self._now)

    def _abort(self, session: SessionCore, error: Exception) -> None:
        if not isinstance(error, AntiphonError):
            cause, error = error, ModelError(f"{type(error).__name__}: {error}")
            error.__cause__ = cause
        session.end(Reason.ERROR, error)

    def _finish(self, session: SessionCore, done: Done) -> None:
        """Ends a session: stops its tasks, frees what it holds, and sends its `Done`. Every ending comes here."""
        try:
            session.root.stop()
        except Exception as error:  # raised by the model's own clean-up
            done = Done(Reason.ERROR, done.error or ModelError(f"{type(error).__name__}: {error}"))
        self._release(session)
        if done.reason is Reason.CLOSED:
            session.output.clear()
        session.done = done
        session.output.push(done)
        self.finished.append(session)

    def _release(self, session: SessionCore) -> None:
        """Frees a session's slot and pages. A step in flight may still write there, but any reuse runs later."""
        for table in session.pages.values():
            table.release()
        for request in session.input.requests:
            session.input.discard(request)
        session.wake = lambda: None  # this and its tasks refer back to it, and would keep it until a collection
        del session.root, session.running
        self.free_slots.append(session.slot)
        self.sessions.remove(session)
        self.live.discard(session)
