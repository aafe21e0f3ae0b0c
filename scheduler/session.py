"""One conversation. The first half of `SessionCore` faces the caller, and the second half the model's coroutine."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Hashable, Mapping, Sized
from dataclasses import dataclass, field
from enum import Enum, auto
from types import coroutine
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from numpy import ndarray

from antiphon.scheduler.errors import AntiphonError
from antiphon.scheduler.events import Audio, Done, Event, Heard, Listened, Reason, ResponseEnd, Samples, Text, ToolCall
from antiphon.scheduler.inputs import InputQueue, PictureFormat, Piece, Request
from antiphon.scheduler.limits import Limits, Pace
from antiphon.scheduler.outputs import OutputBuffer
from antiphon.scheduler.pages import PagePool, PageTable, Prefix
from antiphon.scheduler.sharing import Debt, PrefillBudget
from antiphon.scheduler.tasks import Alarm, Condition, Repeat, Schedulable, StageCall, Task, Work

if TYPE_CHECKING:
    from concurrent.futures import Future

Result = TypeVar("Result")

HOST_CHARACTERS = 1024
_EPSILON = 1e-7  # seconds: more than rounding, and less than a sample


class Kind(Enum):
    """How a model's output follows from its input."""

    SPEECH = auto()  # text to audio: the response begins with a request's first piece
    TURN = auto()  # speech or text, answered once it is committed
    FRAME = auto()  # audio alone, with a frame out for each frame in


@dataclass(frozen=True)
class SessionPlan:
    """What a session will run, and what admission must reserve for it."""

    converse: Callable[[SessionCore], Work]
    kind: Kind
    input_rate: int = 16_000
    pages: Mapping[PagePool, int] = field(default_factory=dict)
    seed: int = 0
    live: bool = False
    max_seconds: float | None = None
    prefixes: Mapping[PagePool, Prefix] = field(default_factory=dict)  # each must be read through `SessionCore.prompt`
    picture_format: PictureFormat | None = None


class KeyedLocks(NamedTuple):
    """Locks by key, which all sessions share, so that one can wait for another."""

    waiting: dict[Hashable, list[SessionCore]]  # behind the one whose turn it is
    touch: Callable[[SessionCore], None]


class SessionCore:
    """A session's state in the scheduler, and the interface through which a model's coroutine receives and sends."""

    def __init__(
        self, plan: SessionPlan, slot: int, limits: Limits, locks: KeyedLocks, pace: Pace, budget: PrefillBudget
    ) -> None:
        self.kind = plan.kind
        self.live = plan.live
        self.slot = slot
        self.pages = {pool: PageTable(pool, slot, n, plan.prefixes.get(pool)) for pool, n in plan.pages.items()}
        self.input = InputQueue(limits, plan.input_rate)
        self.output = OutputBuffer(limits)
        self.played_seconds: float | None = None  # None until the caller reports it
        self.reason = Reason.COMPLETE  # what Done will say if the coroutine returns
        self.ending: Done | None = None  # an ending that was asked for
        self.done: Done | None = None
        self.now = 0.0
        self.deadline = 0.0  # when its playback needs more audio
        self.dry_at = 0.0  # when the audio that it has generated will have been played
        self.paused = 0  # tasks that wait for room in its output buffer
        self.stalled_samples = 0  # taken in while paused, since the caller last read
        self.tool_calls: set[str] = set()  # that have had no reply
        self.reading: Request | None = None  # what the event that was read last answers
        self.parked: dict[Task, Condition] = {}
        self.wake: Callable[[], None] = lambda: None  # any thread may call it, to have its conditions tested again
        self.debt = Debt(pace)
        self._locks, self._budget = locks, budget
        self._first_audio_seconds = pace.first_audio_seconds
        self._max_seconds = plan.max_seconds or math.inf
        self._received_samples = 0
        self._spent = 0
        self._read_out: deque[Request] = deque(maxlen=64)  # responses that were read whole and may still be playing
        self._may_cancel = True
        self.root = self.running = Task(self, plan.converse(self), None)
        self.parked[self.root] = lambda: True

    # The caller's side. After each of these, the scheduler must be told with `touch`.

    def put(self, piece: Piece, now: float) -> None:
        """Queues a piece for which `input.check_open` and `input.check_room` have passed."""
        self._may_cancel = True
        if isinstance(piece, ndarray) and self._max_seconds < math.inf:
            room = round(self._max_seconds * self.input.rate) - self._received_samples
            self._received_samples += len(piece)
            if len(piece) > room:
                self.input.put(piece[:room], now)
                self.commit(sentinel=True)
                self.reason = Reason.MAX_SECONDS
                return
        self.input.put(piece, now)

    def commit(self, sentinel: bool = False) -> None:
        if self.input.requests and not self.input.requests[-1].committed:
            self.input.requests[-1].committed = True
            self._may_cancel = True
        self.input.ended |= sentinel

    def cancel(self) -> None:
        """Drops the oldest response whose end the caller has not read, whether or not it has begun."""
        if not self._may_cancel:  # nothing was sent or read since the last cancel, so this one means the same response
            return
        self._stop_playing()
        for request in self.input.requests:
            if not request.cancelled and (request.committed or self.kind is not Kind.TURN):
                self.drop(request)
                self._may_cancel = False
                return

    def played(self, seconds: float) -> None:
        self.played_seconds = max(self.played_seconds or 0.0, min(seconds, self.output.sent_seconds))

    def read(self) -> Event:
        event, request = self.output.pop()
        self.stalled_samples, self.reading = 0, request
        if request and isinstance(event, ResponseEnd):
            self.input.requests.remove(request)
            self._may_cancel = True
            if request.sent_seconds:
                self._read_out.append(request)
        return event

    def end(self, reason: Reason, error: AntiphonError | None = None) -> None:
        """Asks for an ending without draining. The first one asked for stands."""
        self.input.ended = True
        self.ending = self.ending or Done(reason, error)

    def _stop_playing(self) -> None:
        while self._read_out:
            self._read_out.pop().cancelled = True

    def drop(self, request: Request) -> None:
        request.cancelled = True
        self.dry_at = 0.0
        self.output.drop(request)
        if self.kind is Kind.SPEECH:  # a turn's words stay: they are part of the conversation
            self.input.discard(request)

    # The model's side.

    def call(self, stage: Schedulable, *inputs: Any) -> StageCall:
        """A call of a stage. Await it for this session's row of the stage's outputs."""
        return StageCall(stage, self.running, inputs)

    @property
    def others_are_live(self) -> bool:
        """Whether another session is live, and would have to wait for a long step of this one's."""
        return self._budget.others_are_live(self)

    def chunk_tokens(self, stage: Schedulable, left: int = 0) -> int:
        """How many tokens its next call of a prefill stage may take, of the `left` that a prompt still has."""
        self.debt.foresee(self._budget.seconds(stage, left), self.now)
        return self._budget.tokens(stage, self, left)

    def repeat(self, stage: Schedulable, first: tuple[Any, bool] | None = None) -> Repeat:
        """The steps of a stage that gives (value, stop), after a prefill's `first`. To stop early, `leave` it."""
        repeat = Repeat(stage, self.running)
        if first:
            value, repeat.stopped = first
            repeat.results.append(value)
        return repeat

    @coroutine
    def until(self, condition: Condition) -> Generator[Condition, None, None]:
        """Waits, at no cost, for something that the caller or another task of this session brings about."""
        if not condition():
            yield condition

    @coroutine
    def until_at_most(self, at: float, condition: Condition) -> Generator[Alarm, None, None]:
        """Waits for the condition, but not past the time `at`. Only live sessions have a clock."""
        assert self.live
        if self.now < at and not condition():
            yield Alarm(condition, at)

    @coroutine
    def spend(self, characters: int) -> Generator[None, None, None]:
        """Counts text worked through on the host, and now and then lets other sessions and their callers go first."""
        self._spent += characters
        if self._spent >= HOST_CHARACTERS:
            self._spent = 0
            yield

    async def result(self, future: Future[Result]) -> Result:
        """Waits for work on another thread. It is cancelled if this task is stopped first."""
        future.add_done_callback(lambda _: self.wake())
        try:
            await self.until(future.done)
        finally:
            future.cancel()
        return future.result()

    def spawn(self, work: Work) -> Task:
        task = Task(self, work, self.running)
        self.parked[task] = lambda: True
        return task

    async def more(self, items: Sized, producer: Task) -> bool:
        """Waits for `items` to hold something. False if it is empty and its producer has ended."""
        await self.until(lambda: len(items) or producer.done)
        return len(items) > 0

    async def locked(self, key: Hashable, work: Callable[[], Awaitable[None]]) -> None:
        """Runs `work` once no other session is running any under this key. Live ones wait only for live ones."""
        (waiting, touch), key = self._locks, (key, self.live)
        while (queue := waiting.get(key)) is not None:
            queue.append(self)
            await self.until(lambda: waiting.get(key) is not queue)
        waiting[key] = []
        try:
            await work()
        finally:
            for session in waiting.pop(key):
                touch(session)

    async def prompt(self, pool: PagePool, key: Hashable, tokens: int, read: Callable[[], Awaitable[object]]) -> None:
        """Starts its pages from a shared prompt of `tokens`. Only the first session to want it calls `read`."""

        async def adopt_or_read() -> None:
            if not self.pages[pool].adopt(key):
                await read()
                self.pages[pool].share(key, tokens)

        await self.locked((pool, key), adopt_or_read)

    async def request(self) -> Request | None:
        """The next request, as soon as it has begun. None once the sentinel is all that is left."""
        await self.until(lambda: self.input.unclaimed or self.input.ended)
        return self.input.unclaimed.popleft() if self.input.unclaimed else None

    async def receive(self, request: Request) -> Piece | None:
        """The request's next piece, or None at its commit. An empty queue means wait.

        So does a full buffer, unless the session is live: a long answer must not make it deaf to a barge-in.
        """
        await self.spend(1)
        if self.paused or not request.pieces:
            await self.until(lambda: (self.live or not self.paused) and (request.pieces or request.committed))
        piece = self.input.take(request, joined=self.live) if request.pieces else None
        if self.paused and isinstance(piece, ndarray):
            self.stalled_samples += len(piece)
        return piece

    def expect_response(self) -> None:
        """Sets the deadline of a response that begins now."""
        self.deadline = max(self.dry_at, self.now + self._first_audio_seconds)

    async def respond(self, request: Request, work: Work) -> None:
        """Runs `work`, which returns a Reason, as the response that cancel and barge-in stop."""
        self.expect_response()
        task = self.spawn(work)
        task.request = request
        await self.until(lambda: task.done or request.cancelled)
        task.stop()
        await self.until(self.output.fits_control)
        reason = Reason.CANCELLED if request.cancelled else task.result
        self.output.push(ResponseEnd(reason, report=request.report, error=request.error), request)
        if reason is not Reason.EMPTY and self.reason is not Reason.MAX_SECONDS:
            self.reason = Reason.CAPPED if reason is Reason.CAPPED else Reason.COMPLETE

    async def accompany(self, request: Request, work: Work) -> None:
        """Runs `work` as a frame model's response. A cancel ends that and begins another, and `work` goes on."""
        self.deadline = max(self.dry_at, self.now)
        task = self.spawn(work)
        task.request = request
        while True:
            await self.until(lambda: (task.done or request.cancelled) and self.output.fits_control())
            if not request.cancelled:
                break
            self.output.drop(request)
            self.output.push(ResponseEnd(Reason.CANCELLED), self.input.split(request))
            request.cancelled = False
        self.output.push(ResponseEnd(Reason.COMPLETE), request)

    def barge_in(self, request: Request) -> None:
        """Drops every response to what came before `request`."""
        self._stop_playing()
        for earlier in self.input.requests:
            if earlier is request:
                break
            self.drop(earlier)

    @property
    def playing(self) -> bool:
        """Whether the caller of a live session is still hearing audio: by the clock, unless it has reported the end."""
        return self.now < self.dry_at and (self.played_seconds or 0.0) < self.output.generated_seconds - _EPSILON

    def heard_seconds(self, request: Request) -> float:
        """How much of a response was played. Unless the caller reports it, all that it has read."""
        played = math.inf if self.played_seconds is None else max(self.played_seconds - request.start_seconds, 0.0)
        return min(played, request.truncated_seconds, request.sent_seconds)

    async def emit(self, event: Event) -> None:
        """Sends any event but audio, waiting for room."""
        size = 0
        if isinstance(event, Text | Heard):
            await self._room_for(size := len(event.text.encode()))
        elif isinstance(event, ToolCall):
            await self._room_for(0)
            self.tool_calls.add(event.id)
        elif isinstance(event, Listened):
            await self._room_for(0)
        else:
            await self.until(self.output.fits_control)
        self.output.push(event, self.running.request, size)

    async def speak(self, samples: Samples, rate: int) -> None:
        """Sends audio, waiting for room."""
        output, count = self.output, len(samples)
        seconds = count / rate
        if count > output.largest_chunk:
            for start in range(0, count, output.largest_chunk):
                await self.speak(samples[start : start + output.largest_chunk], rate)
        elif output.generated_seconds + seconds > self._max_seconds + _EPSILON:
            await self.speak(samples[: int((self._max_seconds + _EPSILON / 2 - output.generated_seconds) * rate)], rate)
            await self.emit(ResponseEnd(Reason.MAX_SECONDS))
            self.end(Reason.MAX_SECONDS)
            await self.until(lambda: False)
        elif count:
            if not output.fits(4 * count):
                await self._room_for(4 * count)
            output.push(Audio(samples, rate), self.running.request, 4 * count)
            output.generated_seconds += seconds
            self.deadline = self.dry_at = (self.dry_at if self.dry_at > self.now else self.now) + seconds

    async def _room_for(self, size: int) -> None:
        try:
            self.paused += 1
            await self.until(lambda: self.output.fits(size))
        finally:
            self.paused -= 1
