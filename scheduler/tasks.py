"""The coroutines of a session, and the two things they wait for: a stage, or a condition."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from antiphon.scheduler.inputs import Request
    from antiphon.scheduler.session import SessionCore

Condition = Callable[[], object]
Work = Coroutine[Any, Any, Any]


class Schedulable(Protocol):
    """What the scheduler knows of a stage."""

    max_batch: int
    prefill: bool  # long work, which is given a budget per tick
    urgent: bool  # due at once, whatever its session's deadline
    background: bool  # it runs only when no live call waits for another stage
    phase: int | None  # its place, from 0, among stages that calls move through as a cohort
    rows_per_token: int
    packed: bool  # its calls' first inputs are joined end to end, so they may differ in length


class Alarm(NamedTuple):
    """A condition that also comes true at a time."""

    condition: Condition
    at: float


class StageCall:
    """One session's call of a stage: a row of a coming batch."""

    __slots__ = ("inputs", "queued", "stage", "task")

    def __init__(self, stage: Schedulable, task: Task, inputs: tuple[Any, ...]) -> None:
        self.stage = stage
        self.task = task
        self.inputs = inputs
        self.queued = False  # until it is launched or withdrawn

    def __await__(self) -> Generator[StageCall, Any, Any]:
        return (yield self)


class Repeat(StageCall):
    """Steps a stage until the stage itself says stop. Its next input stays on the device, so it can run ahead."""

    __slots__ = ("in_flight", "results", "stopped")

    def __init__(self, stage: Schedulable, task: Task) -> None:
        super().__init__(stage, task, ())
        self.results: deque[Any] = deque()
        self.in_flight = 0
        self.stopped = False

    def leave(self) -> None:
        """Ends the `async for` early, and discards the results of steps that were queued or running ahead of it."""
        self.stopped, self.queued = True, False
        self.results.clear()

    def __aiter__(self) -> Repeat:
        return self

    async def __anext__(self) -> Any:
        if not self.results:
            if self.stopped:
                raise StopAsyncIteration
            await self
        return self.results.popleft()


class Task:
    """A coroutine of one session. It never outlives the task that spawned it."""

    __slots__ = ("ahead", "children", "depth", "done", "request", "result", "session", "waits_for", "work")

    def __init__(self, session: SessionCore, work: Work, parent: Task | None) -> None:
        self.session = session
        self.work = work
        self.depth: int = parent.depth + 1 if parent else 0
        self.request: Request | None = parent.request if parent else None  # what it helps to answer
        self.ahead: Repeat | None = None  # its latest repeat, which may have a step queued while it waits elsewhere
        self.waits_for: StageCall | Condition | Alarm | None = None
        self.children: list[Task] = []
        self.done = False
        self.result: Any = None
        if parent:
            parent.children = [*(child for child in parent.children if not child.done), self]

    def stop(self) -> None:
        """Unwinds it and its children. A step of theirs that is in flight is discarded when it lands."""
        self.done = True
        for call in (self.waits_for, self.ahead):
            if isinstance(call, StageCall):
                call.queued = False
        self.waits_for = self.ahead = None
        self.session.parked.pop(self, None)
        with ExitStack() as unwinding:  # goes on to the rest if one of them raises
            unwinding.callback(self.work.close)
            while self.children:
                unwinding.callback(self.children.pop().stop)
