"""The order of batches: next is the stage that the most urgent call waits on, for every call that waits on it."""

import math
from collections import defaultdict
from heapq import heappop, heappush

from numpy import ndarray

from antiphon.scheduler.limits import Pace
from antiphon.scheduler.session import Kind
from antiphon.scheduler.sharing import PrefillBudget
from antiphon.scheduler.tasks import Repeat, StageCall

NO_DEADLINE = 1e9  # added to the time of a call that no live caller waits for: those run last, oldest first
LONG_BACKLOG_SECONDS = 15  # of waiting audio: more than a usual turn, or than a caller in real time can be behind

_Lane = list[tuple[float, int, StageCall]]  # a heap, by due time and then by arrival


def is_live_frame(call: StageCall) -> bool:
    return _is_pressing(call) and call.task.session.kind is Kind.FRAME and not call.stage.prefill


def _is_pressing(call: StageCall) -> bool:
    """Whether a live caller is waiting for this call."""
    return call.task.session.live and not call.stage.background


def _gives_way(call: StageCall, now: float) -> bool:
    """Whether its session's debt is so heavy that even its response waits for other callers' first audio."""
    session = call.task.session
    return session.kind is not Kind.FRAME and call.stage.phase is None and session.debt.is_heavy(now)


def _is_owed_a_step(call: StageCall, now: float) -> bool:
    """Whether it goes between one prefill wave and the next."""
    return _is_pressing(call) and not call.stage.prefill and (call.stage.urgent or not _gives_way(call, now))


def _is_long_work(call: StageCall) -> bool:
    """Whether its caller decides how much of it there is: a prompt, a transcript, or a backlog of audio."""
    session, stage = call.task.session, call.stage
    if stage.phase is not None or session.kind is Kind.FRAME:
        return stage.prefill
    if call.task.request:
        return stage.prefill and session.now >= session.dry_at
    return stage.prefill or type(call) is Repeat or session.input.samples > session.input.rate


class Waves:
    """Picks each wave. Calls wait in lanes, and those in one lane have the same stage and shape, so they can batch."""

    def __init__(self, budget: PrefillBudget, pace: Pace) -> None:
        self._lanes: defaultdict[object, _Lane] = defaultdict(list)
        self._arrivals = 0
        self._budget, self._pace = budget, pace
        self._owed: set[object] = set()  # live lanes that get their step before any more prefill
        self._owed_since = -math.inf
        self._overtaken = False  # the present cohort has already waited for a newcomer

    def add(self, call: StageCall, now: float) -> None:
        stage, inputs = call.stage, call.inputs
        key = (stage, inputs[0].shape) if inputs and type(inputs[0]) is ndarray and not stage.packed else stage
        self._arrivals += 1
        call.queued = True
        heappush(self._lanes[key], (self._due(call, now), self._arrivals, call))

    def take(self, now: float, only: object = None) -> list[StageCall]:
        """The next wave, most urgent first. With `only`, nothing unless that stage is next."""
        everyone = self._heads()
        heads = self._not_held(everyone, now)
        self._owed &= heads.keys()
        may_prefill = self._may_prefill(heads, now)
        ready = [key for key, head in heads.items() if may_prefill or not head.stage.prefill]
        if not ready:
            return []
        key = min(ready, key=lambda key: self._lanes[key][0])
        stage, lane = heads[key].stage, self._lanes[key]
        if only is not None and stage is not only:
            return []
        self._owed.discard(key)
        if stage.phase == 0:
            self._overtaken = any(head.stage.phase and head.task.session.live for head in everyone.values())
        if stage.prefill:
            self._owed_since = self._owed_since if self._owed else now
            self._owed = {key for key, head in heads.items() if _is_owed_a_step(head, now)}
        entries = [entry for entry in _pop(lane, stage.max_batch) if entry[2].queued]
        while stage.prefill and len(entries) > 1 and self._over_budget([entry[2] for entry in entries]):
            heappush(lane, entries.pop())
        wave = [entry[2] for entry in entries]
        for call in wave:
            call.queued = False
        return wave

    def record(self, wave: list[StageCall], seconds: float, now: float) -> None:
        """Charges a wave's time to the sessions whose long work it was."""
        stage = wave[0].stage
        if stage.prefill and stage.packed:
            self._budget.record(stage, _tokens(wave), seconds)
        if stage.prefill or wave[0].task.session.kind is not Kind.FRAME:
            for call in filter(_is_long_work, wave):
                call.task.session.debt.add(seconds / len(wave), now)

    def _over_budget(self, wave: list[StageCall]) -> bool:
        return _tokens(wave) > self._budget.tokens(wave[0].stage, wave[0].task.session)

    def _due(self, call: StageCall, now: float) -> float:
        session, stage, pace = call.task.session, call.stage, self._pace
        if not _is_pressing(call):
            return now + NO_DEADLINE
        if stage.phase is not None:
            return max(now, session.dry_at)
        if _is_long_work(call):
            if session.input.samples > LONG_BACKLOG_SECONDS * session.input.rate:
                session.debt.foresee(math.inf, now)
            if delay := session.debt.delay(now):
                return now + pace.cushion_seconds + delay
        if not call.task.request or stage.urgent:  # or barge-in would wait behind the answer that it interrupts
            return now + pace.cushion_seconds * stage.prefill
        due = session.deadline
        if _gives_way(call, now):
            return max(due, now + pace.first_audio_seconds)
        if session.kind is Kind.TURN and pace.round_robin_seconds:
            # By deadline alone, the oldest answer's thinker would take step after step, with few others in its batch.
            return max(now, due - pace.round_robin_seconds)
        if pace.cushion_seconds and session.kind is not Kind.FRAME and now >= session.dry_at:
            return max(due, now + pace.cushion_seconds)
        return due

    def _may_prefill(self, heads: dict[object, StageCall], now: float) -> bool:
        """Whether a prefill wave may run. A frame is one step, so it can wait for several; a cohort cannot."""
        if now < self._owed_since + self._pace.prefill_seconds:
            cohort = any(head.stage.phase is not None and head.task.session.live for head in heads.values())
            return not cohort and all(is_live_frame(heads[key]) for key in self._owed)
        return not self._owed

    def _not_held(self, heads: dict[object, StageCall], now: float) -> dict[object, StageCall]:
        """The lanes that may run: those outside a cohort, and one of each cohort. Live calls form their own."""
        free = {key: head for key, head in heads.items() if head.stage.phase is None}
        for live in (True, False):
            if cohort := {k: head for k, head in heads.items() if k not in free and head.task.session.live is live}:
                key = self._next_of(cohort, now)
                free[key] = heads[key]
        return free

    def _next_of(self, cohort: dict[object, StageCall], now: float) -> object:
        """A cohort's lane of the earliest phase, so that no call runs ahead. Calls at phase 0 wait for the next cohort.

        But one with nothing playing need not wait for calls that all have audio in hand. They wait for it, once.
        """
        silent = {head.stage.phase for key, head in cohort.items() if self._lanes[key][0][0] <= now}
        entry = 0 if silent == {0} and not self._overtaken else math.inf
        return min(cohort, key=lambda key: (cohort[key].stage.phase or entry, self._lanes[key][0]))

    def _heads(self) -> dict[object, StageCall]:
        """The most urgent call of each lane. Withdrawn calls are left in place until they come to the top."""
        for key, lane in list(self._lanes.items()):
            while lane and not lane[0][2].queued:
                heappop(lane)
            if not lane:
                del self._lanes[key]
        return {key: lane[0][2] for key, lane in self._lanes.items()}


def _pop(lane: _Lane, count: int) -> _Lane:
    if len(lane) > 4 * count:
        return [heappop(lane) for _ in range(count)]
    lane.sort()  # a sorted list is a heap, and this is several times cheaper than popping most of it
    first, lane[:count] = lane[:count], []
    return first


def _tokens(wave: list[StageCall]) -> float:
    return sum(len(call.inputs[0]) / call.stage.rows_per_token for call in wave)
