"""A session as the protocols see it, from the sockets' process."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from antiphon.api.checks import check_text
from antiphon.audio.intake import Intake
from antiphon.scheduler.errors import AntiphonError, Closed, QueueFull, Unsupported
from antiphon.scheduler.events import Audio, Done, Event, Reason, ResponseEnd, Samples, SpeechBoundary, Text
from antiphon.scheduler.inputs import Note
from antiphon.scheduler.session import Kind
from antiphon.server.metrics import Metrics
from antiphon.server.worker.channel import WINDOW, Channel, ModelInfo, Refused

QUICK_BYTES = 2**17  # of audio: more is resampled on a thread
REPLAY_SECONDS = 10  # of input, kept for a session that is opened again with other settings
PLAYER_SECONDS = 0.1  # the buffer of the player that underruns are counted for


class RemoteSession:
    """Iterate it for the library's events, up to `Done`, with `Asked` and `Refused` among them.

    A refusal that only the engine can know of, such as a full queue, comes as a `Refused` and is not raised.
    """

    def __init__(
        self,
        key: int,
        kind: Kind,
        model: ModelInfo,
        pipe: Channel,
        call: Callable[..., Awaitable[Any]],
        metrics: Metrics,
    ) -> None:
        self.key, self.kind = key, kind
        self.done: Done | None = None  # once it has arrived
        self.finished = False  # it has had its sentinel
        self.response = 0  # the number of the response that is being read
        self.heard_seconds = self.spoken_seconds = 0.0
        self.underruns = 0
        self.seed: int | None = None
        self.first_audio_seconds: float | None = None  # of its first response
        self._model, self._pipe, self._call, self._metrics = model, pipe, call, metrics
        self._intake = Intake(model.input_rate)
        self._events: deque[Event] = deque()
        self._arrived = asyncio.Event()
        self._owed = 0  # credit
        self._cancels = 0
        self._dropping = False  # between a cancel and the engine's word that it has taken effect
        self._read_seconds = 0.0  # of the present response
        self._asked_at: float | None = None
        self._dry_at: float | None = None
        self._replay: list[tuple[Any, ...]] | None = []  # None once it is too late to start afresh
        self._replay_seconds = 0.0
        self._due = 0  # responses that were asked for and have not ended

    async def send_audio(self, data: NDArray[Any] | bytes, rate: int) -> None:
        """Samples, or bytes of 16-bit PCM."""
        self._check_open()
        if self.kind is Kind.SPEECH:
            raise Unsupported("this model speaks text, and takes no audio")
        if (data.nbytes if isinstance(data, np.ndarray) else len(data)) > QUICK_BYTES:
            intake, self._intake = self._intake, Intake(self._model.input_rate)  # a drain may flush it meanwhile
            try:
                samples = await asyncio.to_thread(intake.push, data, rate, self._check_length)
            finally:
                self._intake = intake
        else:
            samples = self._intake.push(data, rate, self._check_length)
        self._put_audio(samples)
        await self._pipe.writable.wait()

    def send_text(self, text: str) -> None:
        """A segment, which never ends a turn by itself."""
        self._check_open()
        check_text("text", text, self._model.limits.input_characters)
        if self.kind is Kind.FRAME:
            raise Unsupported("this model only listens, and takes no text from the user")
        self._mark("text", text)
        if self.kind is Kind.SPEECH and not self._read_seconds:
            self._asked_at = self._asked_at or time.monotonic()

    def note(self, note: Note, flush: bool = True) -> None:
        """Does nothing if the model takes no such note. Without `flush`, it may overtake a few ms of audio."""
        self._check_open()
        if type(note) in self._model.notes:
            (self._mark if flush else self._input)("note", note)

    def commit(self) -> None:
        self._check_open()
        self._mark("commit")
        self._start_clock()

    def ask(self, tag: object) -> None:
        """A commit that always gets a response, which begins with `Asked(tag)`. Not for frame models."""
        self._check_open()
        self._mark("ask", tag)
        self._due += 1
        self._start_clock()

    def finish(self) -> None:
        """The terminal sentinel."""
        if not self.finished:
            self._mark("finish")
            self.finished = True

    def reply(self, call_id: str, result: object) -> None:
        self._check_open()
        self._do("reply", call_id, result)

    def cancel(self) -> None:
        """As the library's. What was on its way here is dropped too, and the model does not remember saying it."""
        self.truncate(self.response, self._read_seconds)
        self._asked_at = None
        kept, self._dropping = deque[Event](), True
        for event in self._events:
            if self._keeps(event):
                kept.append(event)
        self._events = kept
        if self._dropping:
            self._cancels += 1
            self._do("cancel", self.response, self._cancels)

    def truncate(self, response: int, seconds: float) -> None:
        """Only this much of that response was played."""
        self._do("truncate", response, seconds)

    async def revise(self, **settings: Any) -> bool:
        """Gives it these settings in place of those it has. False if it is too late for its model to change them."""
        self._check_open()
        idle = self.kind is Kind.SPEECH and not self._due
        in_place = self._model.revises and settings.get("seed") == self.seed  # a seed belongs to the slot
        if not (in_place or idle or (self._replay is not None and not self._due)):
            return False
        if in_time := await self._call("revise", self.key, settings, None if in_place else list(self._replay or ())):
            self.seed = settings.get("seed")
        return bool(in_time)

    def abort(self, error: AntiphonError) -> None:
        """Ends it from this side, after what has already arrived."""
        self.deliver(Done(Reason.ERROR, error))
        self.close()

    def close(self) -> None:
        self._pipe.send("close", self.key)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            if self.done:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        event = self._events.popleft()
        self._give_credit()
        match event:
            case Audio():
                self._time(len(event.samples) / event.rate)
                if self.kind is not Kind.FRAME:
                    self._replay = None
                elif self._replay is not None:  # what it has answered is not answered again
                    self._replay, self._replay_seconds = [], 0.0
            case Text():
                self._replay = None
            case Refused() if event.tag is not None:
                self._due -= 1
            case SpeechBoundary(speaking=False):
                self._start_clock()
            case ResponseEnd():
                self.response += 1
                self._due = max(0, self._due - 1)
                self._read_seconds, self._dry_at = 0.0, None
                self._asked_at = self._asked_at if self._due else None
                if self.kind is not Kind.FRAME:
                    self._replay = None
        return event

    # From the worker.

    def deliver(self, event: Event) -> None:
        if not self.done and self._keeps(event):
            self._events.append(event)
            self._arrived.set()
            if isinstance(event, Done):
                self.done, self.finished = event, True

    def cancelled(self, serial: int) -> None:
        self._dropping &= serial != self._cancels

    def _keeps(self, event: Event) -> bool:
        if self._dropping and isinstance(event, Audio | Text):
            self._give_credit()
            return False
        if self._dropping and isinstance(event, ResponseEnd):
            event.reason, self._dropping = Reason.CANCELLED, False
        return True

    def _give_credit(self) -> None:
        self._owed += 1
        if self._owed >= WINDOW // 2:
            self._do("credit", self._owed)
            self._owed = 0

    def _start_clock(self) -> None:
        if self.kind is Kind.TURN or not (self._asked_at or self._read_seconds):
            self._asked_at = time.monotonic()

    def _time(self, seconds: float) -> None:
        now = time.monotonic()
        if self._dry_at is None:
            self._dry_at = now + PLAYER_SECONDS
            if self._asked_at:
                self.first_audio_seconds = self.first_audio_seconds or now - self._asked_at
                self._metrics.first_audio.observe(now - self._asked_at)
                self._asked_at = None
        elif now > self._dry_at:
            self._dry_at = now + PLAYER_SECONDS
            self.underruns += 1
            self._metrics.underruns.inc()
        self._dry_at += seconds
        self._read_seconds += seconds
        self.spoken_seconds += seconds

    def _check_open(self) -> None:
        if self.finished:
            raise Closed("the session takes no more input: it has had its sentinel, or has ended")

    def _check_length(self, seconds: float) -> None:
        if seconds > (most := self._model.limits.input_seconds):
            raise QueueFull(f"{seconds:.6g} s of audio do not fit in a queue of {most:g} s (limit: input_seconds)")

    def _put_audio(self, samples: Samples) -> None:
        if len(samples):
            if self.kind is Kind.FRAME and not self.heard_seconds:
                self._start_clock()
            self.heard_seconds += len(samples) / self._model.input_rate
            self._replay_seconds += len(samples) / self._model.input_rate
            self._input("audio", samples.tobytes())

    def _mark(self, *message: Any) -> None:
        """It follows all audio sent before it, so the resampler may keep none back."""
        self._put_audio(self._intake.flush())
        self._input(*message)

    def _input(self, *message: Any) -> None:
        self._do(*message)
        if self._replay is not None:
            self._replay.append(message)
            self._replay_seconds += len(message[1]) / 1000 if message[0] == "text" else 0.001
            if self._replay_seconds > REPLAY_SECONDS:
                self._replay = None

    def _do(self, *message: Any) -> None:
        self._pipe.send("do", self.key, *message)
