"""A session as the protocols see it, from a worker's process."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from antiphon.api.checks import check_text
from antiphon.audio.intake import Intake
from antiphon.audio.playback import Playout
from antiphon.pictures import read_picture, require_sight
from antiphon.scheduler.errors import AntiphonError, Closed, QueueFull, Unsupported
from antiphon.scheduler.events import Audio, Done, Event, Reason, ResponseEnd, Samples, SpeechBoundary, Text, TurnReport
from antiphon.scheduler.inputs import Note, Picture
from antiphon.scheduler.session import Kind
from antiphon.server.channel import Channel, Message, stub
from antiphon.server.engine.interface import WINDOW, EngineRequests, ModelInfo, Refused, SessionCommands, ToEngine
from antiphon.server.metrics import Metrics
from antiphon.server.tasks import BULK_THREADS, Signal, in_thread

QUICK_BYTES = 2**17  # of audio: more is resampled on a thread
QUICK_SECONDS = 0.25
REPLAY_SECONDS = 10  # of input, kept for a session that is opened again with other settings

log = logging.getLogger("antiphon")


class _Replay:
    """Sends a session's input, and keeps it, so that the session can be opened again with other settings."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.kept: list[Message] | None = []  # None once it is too late to start afresh
        self._send, self._seconds = send, 0.0

    def send(self, message: Message) -> None:
        self._send(message)
        match message:
            case "note", (Picture(),):
                self.keep(message, 0.5)
            case "text" | "note", (content,):
                self.keep(message, len(content) / 1000)
            case _:
                self.keep(message, 0.001)

    def keep(self, message: Message, seconds: float) -> None:
        if self.kept is not None:
            self.kept.append(message)
            self._seconds += seconds
            if self._seconds > REPLAY_SECONDS:
                self.kept = None

    def forget_answered(self) -> None:
        if self.kept is not None:
            self.kept, self._seconds = [], 0.0


class RemoteSession:
    """A session in the engine. Iterate it for its events, up to `Done`, with `Asked` and `Refused` among them.

    A refusal that only the engine can know of, such as a full queue, comes as a `Refused` and is not raised.
    """

    def __init__(self, key: int, kind: Kind, model: ModelInfo, channel: Channel, metrics: Metrics) -> None:
        self.key, self.kind = key, kind
        self.done: Done | None = None  # once it has arrived
        self.finished = False  # it has had its sentinel
        self.response = 0  # the number of the response that is being read
        self.heard_seconds = self.spoken_seconds = 0.0
        self.underruns = 0
        self._seed: int | None = None
        self.first_audio_seconds: float | None = None  # of its first response
        self._model, self._writable, self._metrics = model, channel.writable, metrics
        self._engine: ToEngine = stub(channel.send)
        self._requests: EngineRequests = stub(channel.request)
        self._replay = _Replay(partial(self._engine.command, key))
        self._input: SessionCommands = stub(self._replay.send)
        self._control: SessionCommands = stub(partial(self._engine.command, key))  # what is never replayed
        self._intake = Intake(model.input_rate)
        self._events: deque[Event] = deque()
        self._arrived, self._aborted = Signal(), asyncio.Event()
        self._play: Callable[[Audio], bool] | None = None
        self._owed = 0  # credit
        self._cancels = 0
        self._dropping = False  # between a cancel and the engine's word that it has taken effect
        self._read_seconds = 0.0  # of the present response
        self._asked_at: float | None = None
        self._playout = Playout()
        self._played_at = 0.0  # when the audio that has been read will have been played
        self._due = 0  # responses that were asked for and have not ended

    @property
    def playing(self) -> bool:
        """Whether, by the clock, the client is still playing audio."""
        return time.monotonic() < self._played_at

    async def send_audio(self, data: NDArray[Any] | bytes, rate: int) -> None:
        """Sends samples, or bytes of 16-bit PCM."""
        self._check_open()
        if self.kind is Kind.SPEECH:
            raise Unsupported("this model speaks text, and takes no audio")
        if (data.nbytes if isinstance(data, np.ndarray) else len(data)) > QUICK_BYTES:
            intake, self._intake = self._intake, Intake(self._model.input_rate)  # a drain may flush it meanwhile
            try:
                samples = await in_thread(BULK_THREADS, intake.push, data, rate, self._check_length)
            finally:
                self._intake = intake
        else:
            samples = self._intake.push(data, rate, self._check_length)
        self._put_audio(samples)
        if not self._writable.is_set():
            await self._writable.wait()

    def takes_now(self, seconds: float) -> bool:
        """Whether `send_audio_now` may have this much audio: it is little work, and need not wait."""
        return (
            seconds <= QUICK_SECONDS and self._writable.is_set() and not self.finished and self.kind is not Kind.SPEECH
        )

    def send_audio_now(self, data: NDArray[Any] | bytes, rate: int) -> None:
        self._put_audio(self._intake.push(data, rate, self._check_length))

    def expect_input(self) -> None:
        """Says that the client has input which the worker is holding, so that the session is not taken for silent."""
        self._control.expect_input()

    @contextmanager
    def giving_audio(self, play: Callable[[Audio], bool]) -> Iterator[None]:
        """Offers `play` any audio that arrives while the reader waits. What it declines comes to the reader."""
        self._play = play
        try:
            yield
        finally:
            self._play = None

    async def read_picture(self, data: bytes) -> NDArray[np.uint8]:
        """Decodes a JPEG or PNG for `show`, on a thread."""
        return await in_thread(None, read_picture, data, require_sight(self._model.name, self._model.picture_format))

    async def show(self, pixels: NDArray[np.uint8]) -> None:
        self._check_open()
        self._input.note(Picture(pixels, self._intake.held_samples))
        await self._writable.wait()

    def send_text(self, text: str) -> None:
        """Sends a segment of text, which never ends a turn by itself."""
        self._check_open()
        check_text("text", text, self._model.limits.input_characters)
        if self.kind is Kind.FRAME:
            raise Unsupported("this model only listens, and takes no text from the user")
        self._after_audio().text(text)
        if self.kind is Kind.SPEECH and not self._read_seconds:
            self._asked_at = self._asked_at or time.monotonic()

    def note(self, note: Note, flush: bool = True) -> None:
        """Sends a note, if the model takes that kind. Without `flush`, it may overtake a few ms of audio."""
        self._check_open()
        if type(note) in self._model.notes:
            (self._after_audio() if flush else self._input).note(note)

    def commit(self) -> None:
        self._check_open()
        self._after_audio().commit()
        self._start_clock()

    def ask(self, tag: object) -> None:
        """Commits, and always gets a response, which begins with `Asked(tag)`. Not for frame models."""
        self._check_open()
        self._after_audio().ask(tag)
        self._due += 1
        self._start_clock()

    def finish(self) -> None:
        """Sends the terminal sentinel."""
        if not self.finished:
            self._after_audio().finish()
            self.finished = True

    def reply(self, call_id: str, result: object) -> None:
        self._check_open()
        self._control.reply(call_id, result)

    def cancel(self) -> None:
        """Cancels the response. What was on its way here is dropped too, and the model does not remember saying it."""
        self.truncate(self.response, self._read_seconds)
        self._asked_at = None
        kept, self._dropping = deque[Event](), True
        for event in self._events:
            if self._keeps(event):
                kept.append(event)
        self._events = kept
        if self._dropping:
            self._cancels += 1
            self._control.cancel(self.response, self._cancels)

    def truncate(self, response: int, seconds: float) -> None:
        """Reports that only this much of that response was played."""
        self._played_at = 0.0
        self._control.truncate(response, seconds)

    async def revise(self, **settings: Any) -> bool:
        """Replaces the session's settings. False if it is too late for its model to change them."""
        self._check_open()
        idle = self.kind is Kind.SPEECH and not self._due
        in_place = self._model.revises and settings.get("seed") == self._seed  # a seed belongs to the slot
        if not (in_place or idle or (self._replay.kept is not None and not self._due)):
            return False
        replay = None if in_place else list(self._replay.kept or ())
        if in_time := await self._requests.revise(self.key, settings, replay):
            self._seed = settings.get("seed")
        return in_time

    def abort(self, error: AntiphonError) -> None:
        """Ends the session with an error, after the events that have already arrived."""
        self.deliver(Done(Reason.ERROR, error))
        self._aborted_by = error
        self._aborted.set()
        self.close()

    async def raise_once_aborted(self) -> NoReturn:
        """For protocols that play audio out at its own pace, and so may reach the `Done` too late to report it."""
        await self._aborted.wait()
        raise type(self._aborted_by)(*self._aborted_by.args)

    def close(self) -> None:
        self._engine.close(self.key)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            if self.done:
                raise StopAsyncIteration
            await self._arrived.next()
        event = self._events.popleft()
        self._give_credit()
        match event:
            case Audio():
                self._count_audio(event)
            case Text():
                self._replay.kept = None
            case Refused() if event.tag is not None:
                self._due -= 1
            case SpeechBoundary(speaking=False):
                self._start_clock()
            case ResponseEnd():
                if event.report:
                    self._record(event.reason, event.report)
                self.response += 1
                self._due = max(0, self._due - 1)
                self._read_seconds, self._playout.dry_at = 0.0, None
                self._asked_at = self._asked_at if self._due else None
                if self.kind is not Kind.FRAME:
                    self._replay.kept = None
        return event

    # Called by `EngineClient`.

    async def open(self, settings: dict[str, Any]) -> None:
        self._seed = settings.get("seed")
        self._engine.reserve(self.key)
        await self._requests.open(self.key, settings)

    def deliver(self, event: Event) -> None:
        if not self.done and self._keeps(event):
            self._events.append(event)
            self._arrived.send()
            if isinstance(event, Done):
                self.done, self.finished = event, True

    def deliver_audio(self, audio: Audio) -> None:
        if self._play and self._arrived.awaited and not (self._dropping or self.done) and self._play(audio):
            self._give_credit()
            self._count_audio(audio)
        else:
            self.deliver(audio)

    def cancelled(self, serial: int) -> None:
        self._dropping &= serial != self._cancels

    def _keeps(self, event: Event) -> bool:
        if self._dropping and isinstance(event, Audio | Text):
            self._give_credit()
            return False
        if self._dropping and isinstance(event, ResponseEnd):
            event.reason, self._dropping = Reason.CANCELLED, False
        return True

    def _record(self, reason: Reason, report: TurnReport) -> None:
        """Puts a response's times and tokens in the metrics and the log."""
        times = {step: getattr(report, step) for step in ("end_of_turn", "transcript", "first_token", "first_audio")}
        tokens = {kind: getattr(report, f"{kind}_tokens") for kind in ("input", "cached", "output")}
        for step, seconds in times.items():
            if seconds is not None:
                self._metrics.turn_steps.labels(step).observe(seconds)
        for kind, number in tokens.items():
            self._metrics.tokens.labels(kind).inc(number)
        figures = [f"{step}_ms={'-' if s is None else round(s * 1000)}" for step, s in times.items()]
        figures += [f"{kind}_tokens={number}" for kind, number in tokens.items()]
        log.info(
            "turn=%d.%d end=%s ended_by=%s %s", self.key, self.response, reason, report.ended_by, " ".join(figures)
        )

    def _give_credit(self) -> None:
        self._owed += 1
        if self._owed >= WINDOW // 2:
            self._control.credit(self._owed)
            self._owed = 0

    def _start_clock(self) -> None:
        if self.kind is Kind.TURN or not (self._asked_at or self._read_seconds):
            self._asked_at = time.monotonic()

    def _count_audio(self, audio: Audio) -> None:
        now, seconds = time.monotonic(), len(audio.samples) / audio.rate
        if self._playout.dry_at is None and self._asked_at:
            self.first_audio_seconds = self.first_audio_seconds or now - self._asked_at
            self._metrics.first_audio.observe(now - self._asked_at)
            self._asked_at = None
        elif self._playout.ran_dry(now):
            self.underruns += 1
            self._metrics.underruns.inc()
        self._playout.add(now, seconds)
        self._played_at = self._playout.dry_at or now
        self._read_seconds += seconds
        self.spoken_seconds += seconds
        if self.kind is Kind.FRAME:
            self._replay.forget_answered()
        else:
            self._replay.kept = None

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
            self.heard_seconds += (seconds := len(samples) / self._model.input_rate)
            self._engine.audio(self.key, data := samples.tobytes())
            self._replay.keep(("audio", (data,)), 0.001 + seconds)

    def _after_audio(self) -> SessionCommands:
        """The commands for input that must follow all audio so far, of which the resampler may hold some back."""
        self._put_audio(self._intake.flush())
        return self._input
