"""Who runs next: the stage that the most urgent call waits on, for everyone who waits on it."""

from operator import attrgetter

from antiphon.scheduler.tasks import Call

NO_DEADLINE = 1e9  # added to the time of a call that is not live: those run after all live calls, oldest first

_due = attrgetter("due")


class Waves:
    """Calls wait in lanes. Those in one lane have the same stage and shape, so they can share a batch."""

    def __init__(self, prefill_tokens: int) -> None:
        self._lanes: dict[object, dict[Call, None]] = {}  # dicts as ordered sets
        self._prefill_tokens = prefill_tokens
        self._owed: set[object] = set()  # live lanes that get their step before any more prefill

    def add(self, call: Call) -> None:
        stage, inputs = call.stage, call.inputs
        key = (stage, getattr(inputs[0], "shape", ())) if inputs and not stage.packed else stage
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = {}
        lane[call] = None
        call.lane = lane

    def take(self, only: object = None) -> list[Call]:
        """The next wave, most urgent first. With `only`, nothing unless that stage is next."""
        self._lanes = lanes = {key: lane for key, lane in self._lanes.items() if lane}
        self._owed &= lanes.keys()
        heads = {key: min(lane, key=_due) for key, lane in lanes.items()}
        ready = [key for key, head in heads.items() if not (self._owed and head.stage.prefill)]
        if not ready:
            return []
        key = min(ready, key=lambda key: heads[key].due)
        stage, lane = heads[key].stage, lanes[key]
        if only is not None and stage is not only:
            return []
        calls = sorted(lane, key=_due)[: stage.max_batch]
        self._owed.discard(key)
        if stage.prefill:
            calls = self._within_budget(calls)
            self._owed = {key for key, head in heads.items() if head.task.session.live and not head.stage.prefill}
        for call in calls:
            del lane[call]
            call.lane = None
        return calls

    def _within_budget(self, calls: list[Call]) -> list[Call]:
        tokens = 0
        for count, call in enumerate(calls):
            tokens += len(call.inputs[0])
            if count and tokens > self._prefill_tokens:
                return calls[:count]
        return calls
