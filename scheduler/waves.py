"""Who runs next: the stage that the most urgent call waits on, for everyone who waits on it."""

from collections import defaultdict
from heapq import heappop, heappush

from numpy import ndarray

from antiphon.scheduler.tasks import Call

NO_DEADLINE = 1e9  # added to the time of a call that is not live: those run after all live calls, oldest first

_Lane = list[tuple[float, int, Call]]  # a heap, by due time and then by arrival


class Waves:
    """Calls wait in lanes. Those in one lane have the same stage and shape, so they can share a batch."""

    def __init__(self, prefill_tokens: int) -> None:
        self._lanes: defaultdict[object, _Lane] = defaultdict(list)
        self._arrivals = 0
        self._prefill_tokens = prefill_tokens
        self._owed: set[object] = set()  # live lanes that get their step before any more prefill

    def add(self, call: Call, now: float) -> None:
        stage, inputs, task = call.stage, call.inputs, call.task
        due = now  # for listening, or barge-in would wait behind the answer that it interrupts
        if not task.session.live:
            due += NO_DEADLINE
        elif task.request:
            due = task.session.deadline
        key = (stage, inputs[0].shape) if inputs and type(inputs[0]) is ndarray and not stage.packed else stage
        self._arrivals += 1
        call.queued = True
        heappush(self._lanes[key], (due, self._arrivals, call))

    def take(self, only: object = None) -> list[Call]:
        """The next wave, most urgent first. With `only`, nothing unless that stage is next."""
        heads = self._heads()
        self._owed &= heads.keys()
        ready = [key for key, head in heads.items() if not (self._owed and head.stage.prefill)]
        if not ready:
            return []
        key = min(ready, key=lambda key: self._lanes[key][0])
        stage, lane = heads[key].stage, self._lanes[key]
        if only is not None and stage is not only:
            return []
        self._owed.discard(key)
        if stage.prefill:
            self._owed = {key for key, head in heads.items() if head.task.session.live and not head.stage.prefill}
        entries = [entry for entry in _pop(lane, stage.max_batch) if entry[2].queued]
        while stage.prefill and len(entries) > 1 and _tokens(entries) > self._prefill_tokens:
            heappush(lane, entries.pop())
        wave = [entry[2] for entry in entries]
        for call in wave:
            call.queued = False
        return wave

    def _heads(self) -> dict[object, Call]:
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


def _tokens(entries: _Lane) -> float:
    return sum(len(call.inputs[0]) / call.stage.rows_per_token for _, _, call in entries)
