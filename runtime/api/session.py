"""The caller's handle on one conversation, blocking and asyncio."""

from __future__ import annotations

import asyncio
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol, Self

from numpy.typing import NDArray

from antiphon.api.checks import as_json, check_number, check_text
from antiphon.api.loop_waker import LoopWaker
from antiphon.audio.intake import Intake
from antiphon.engine.loop import Engine
from antiphon.pictures import PictureData, read_picture, require_sight
from antiphon.scheduler.errors import AntiphonError, InvalidInput, Unsupported
from antiphon.scheduler.events import Done, Event, Reason, Samples
from antiphon.scheduler.inputs import Note, Picture, Request, ToolResult
from antiphon.scheduler.session import Kind, SessionPlan

DEFAULT_RATE = 16_000

log = logging.getLogger("antiphon")


@dataclass(frozen=True)
class Playback:
    """Seconds of a session's audio: played <= sent <= generated."""

    played: float
    sent: float
    generated: float


class _Owner(Protocol):
    name: str  # of its model


class Session:
    """One conversation, made by `Runtime.open`. Any thread may call it. Iterate it for its events."""

    def __init__(
        self,
        owner: _Owner,
        engine: Engine,
        plan: SessionPlan,
        text: str | None,
        on_finish: Callable[[Session], object] | None = None,
    ) -> None:
        self._owner = owner  # keeps the runtime alive
        self._engine = engine
        self._intake = Intake(plan.input_rate)
        self._picture_format = plan.picture_format
        self._waker: LoopWaker | None = None  # of the event loop that reads it
        self._sending = threading.Lock()  # resampling has state, and is too slow for the engine's lock
        self._finished = threading.Event()  # released, and `on_finish` has returned
        self._callback = on_finish and threading.Thread(target=self._finish, args=[on_finish], name="antiphon-finish")
        with self._sending:
            self._core = engine.open(plan, self._callback.start if self._callback else self._finished.set)
        if not self._callback:  # with one, the engine holds on to the session until it has been called
            weakref.finalize(self, engine.abandon, self._core).atexit = False
        if text and text.strip():
            self._send_text(text, whole_turn=True)

    @property
    def resumable(self) -> bool:
        """Whether the session still takes input."""
        return not self._core.input.ended

    @property
    def done(self) -> Done | None:
        """How the session ended, once it has."""
        return self._core.done

    @property
    def playback(self) -> Playback:
        with self._engine.lock:
            output = self._core.output
            sent = output.sent_seconds
            return Playback(self._core.played_seconds or 0.0, sent, max(sent, output.generated_seconds))

    def send(self, data: NDArray[Any] | bytes | bytearray | memoryview | str | None, rate: int | None = None) -> None:
        """Queues audio at `rate` (16,000 by default), a segment of text, or the sentinel, None. Never blocks."""
        core = self._core
        if data is None:
            with self._sending, self._engine.changing(core):
                self._flush_audio()
                core.commit(sentinel=True)
        elif isinstance(data, str):
            self._send_text(data, whole_turn=core.live)
        else:
            with self._sending:
                core.input.check_open()
                if core.kind is Kind.SPEECH:
                    raise Unsupported("this model speaks text, and takes no audio")
                samples = self._intake.push(data, DEFAULT_RATE if rate is None else rate, core.input.check_room)
                with self._engine.changing(core):
                    core.input.check_open()
                    core.put(samples, time.monotonic())

    def show(self, picture: PictureData) -> None:
        """Shows the model a uint8 [height, width, 3] array, or JPEG or PNG bytes, with its next unit of audio."""
        self._core.input.check_open()
        pixels = read_picture(picture, require_sight(self._owner.name, self._picture_format))
        with self._sending:
            self._put_note(Picture(pixels, self._intake.held_samples))

    def reply(self, call_id: str, result: object) -> None:
        """Answers a `ToolCall` with anything that JSON can hold. The model gets it after the audio sent before it.

        Once every call has its reply, the model answers.
        """
        self._reply(call_id, result, respond=True)

    def commit(self) -> None:
        """Ends the user's turn, or a speech model's utterance. Does nothing if nothing was sent since the last."""
        with self._sending, self._engine.changing(self._core):
            self._core.input.check_open()
            self._flush_audio()
            self._core.commit()

    def cancel(self) -> None:
        """Drops the current response, with whatever of it is unread. It ends in `ResponseEnd("cancelled")`."""
        with self._engine.changing(self._core):
            self._core.cancel()

    def played(self, seconds: float) -> None:
        """Reports how far playback has come, on the clock of `Audio.start`. Clamped to what has been sent."""
        seconds = check_number("played seconds", seconds)
        with self._engine.lock:
            self._core.played(seconds)

    def close(self) -> None:
        """Ends the session without draining it, and returns once its slot and pages are free."""
        self._ask_to_close()
        if threading.current_thread() is not self._callback:
            self._finished.wait()

    async def aclose(self) -> None:
        self._ask_to_close()
        await asyncio.to_thread(self.close)

    def receive(self, timeout: float | None = None) -> Event | None:
        """The next event, or None after `Done`. Raises TimeoutError if none comes within `timeout` seconds."""
        arrived = threading.Event()
        deadline = time.monotonic() + (math.inf if timeout is None else check_number("timeout", timeout))
        try:
            while (event := self._poll(arrived.set)) is False:
                if not arrived.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX)):
                    raise TimeoutError(f"no event came within {timeout:g} s")
                arrived.clear()
        except BaseException:
            self._forget(arrived.set)
            raise
        return event

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if event := self.receive():
            return event
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        loop = asyncio.get_running_loop()
        if not self._waker or self._waker.loop is not loop:
            self._waker = LoopWaker.of(loop)
        wake = partial(self._waker.call_soon, (arrived := asyncio.Event()).set)
        try:
            while (event := self._poll(wake)) is False:
                await arrived.wait()
                arrived.clear()
        except BaseException:
            self._forget(wake)
            raise
        if event:
            return event
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _send_text(self, text: str, whole_turn: bool) -> None:
        core = self._core
        core.input.check_open()
        check_text("text", text)
        if core.kind is Kind.FRAME:
            raise Unsupported("this model only listens, and takes no text from the user")
        with self._sending, self._engine.changing(core):
            core.input.check_room(characters=len(text))
            self._flush_audio()
            core.input.check_open()  # that audio may have reached max_seconds
            core.put(text, time.monotonic())
            if whole_turn and core.kind is Kind.TURN and text.strip():
                core.commit()

    def _reply(self, call_id: str, result: object, respond: bool) -> None:
        core, text = self._core, as_json("the result", result)
        with self._sending, self._engine.changing(core):
            core.input.check_open()
            if not isinstance(call_id, str) or call_id not in core.tool_calls:
                raise InvalidInput(f"no tool call with the id {call_id!r} is waiting for a reply")
            respond &= core.kind is Kind.TURN and len(core.tool_calls) == 1
            note = ToolResult(call_id, text, respond and core.live)  # a commit would cut a live caller short
            core.input.check_room(characters=len(note))
            core.tool_calls.remove(call_id)
            core.put(note, time.monotonic())
            if respond and not core.live:
                self._flush_audio()
                core.commit()

    def _put_note(self, note: Note) -> None:
        core = self._core
        with self._engine.changing(core):
            core.input.check_open()
            core.input.check_room(characters=len(note), pictures=isinstance(note, Picture))
            core.put(note, time.monotonic())

    def _flush_audio(self) -> None:
        """Queues what the resampler holds back, as a commit or a piece of text must follow all audio sent before it."""
        if len(tail := self._intake.flush()) and not self._core.input.ended:
            self._core.put(tail, time.monotonic())

    def _ask_to_close(self) -> None:
        with self._engine.changing(self._core):
            self._core.end(Reason.CLOSED)

    def _poll(self, wake: Callable[[], None]) -> Event | Literal[False] | None:
        """The next event, None after `Done`, or False with `wake` to be called when there may be one."""
        core, engine = self._core, self._engine
        with engine.lock:
            entries = core.output.entries
            if not entries and core.done:
                return None
            calling_back = self._callback not in (None, threading.current_thread()) and not self._finished.is_set()
            if not entries or (entries[0][0] is core.done and calling_back):
                core.output.readers.append(wake)
                return False
            if core.paused or not core.output.fits_control():
                engine.scheduler.touch(core)
                engine.wake()
            return core.read()

    def _forget(self, wake: Callable[[], None]) -> None:
        """Removes a waiting reader, so that a timeout or a cancelled task leaves none behind."""
        with self._engine.lock, suppress(ValueError):
            self._core.output.readers.remove(wake)

    def _finish(self, on_finish: Callable[[Session], object]) -> None:
        """Calls `on_finish`, on a thread of its own, so that a slow callback holds up no other session."""
        with self._sending:  # the constructor has returned
            pass
        try:
            on_finish(self)
        except Exception:
            log.exception("on_finish raised")
        finally:
            with self._engine.lock:
                self._finished.set()
                self._core.output.wake_readers()


class ControlledSession(Session):
    """A session with the further controls that the server's protocols need. It is not public."""

    @property
    def reading(self) -> Request | None:
        """The request that the last event read belongs to."""
        return self._core.reading

    def send_samples(self, samples: Samples) -> None:
        """Queues audio that has been checked, and is at the model's rate."""
        core, engine = self._core, self._engine
        with engine.lock:
            core.input.check_open()
            core.input.check_room(len(samples) / core.input.rate)
            core.put(samples, time.monotonic())
            engine.scheduler.touch(core)
        engine.wake()

    def end(self, error: AntiphonError) -> None:
        """Ends it at once, with this error in its `Done`."""
        with self._engine.changing(self._core):
            self._core.end(Reason.ERROR, error)

    def send_segment(self, text: str) -> None:
        """Queues text that never ends a turn by itself, even in a live session."""
        self._send_text(text, whole_turn=False)

    def send_note(self, note: Note) -> None:
        """Queues a note for the model, in order with the caller's input."""
        self._put_note(note)

    def add_result(self, call_id: str, result: object) -> None:
        """`reply`, but a turn model waits to be asked for its answer."""
        self._reply(call_id, result, respond=False)

    def ask(self, tag: object) -> None:
        """Commits a request even if it is empty, so that a response always follows. `reading.tag` identifies it."""
        core = self._core
        with self._engine.changing(core):
            core.input.check_open()
            core.input.check_room()
            core.put("", time.monotonic())  # begins a request, if nothing else has
            core.input.requests[-1].tag = tag
            core.commit()

    def poll(self, wake: Callable[[], None]) -> Event | None:
        """The next event if there is one. If not, the engine's thread calls `wake` when there may be."""
        return self._poll(wake) or None

    def begin_closing(self) -> None:
        """`close`, without waiting for the slot and pages to be free."""
        self._ask_to_close()
