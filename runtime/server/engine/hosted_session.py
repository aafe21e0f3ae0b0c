"""One session in the engine's process."""

import math
import time
from collections import deque
from collections.abc import Coroutine
from typing import Any

import numpy as np

from antiphon.api.backend import Backend
from antiphon.api.loop_waker import LoopWaker
from antiphon.scheduler.errors import AntiphonError, Closed
from antiphon.scheduler.events import Audio, Event, ResponseEnd, ResponseStarted, Text, ToolCall
from antiphon.scheduler.inputs import Note, Request
from antiphon.scheduler.session import Kind, SessionPlan
from antiphon.server.channel import Message, dispatch
from antiphon.server.engine.interface import WINDOW, Asked, FromEngine, Refused, SessionCommands
from antiphon.server.errors import forget_frames

REMEMBERED_RESPONSES = 64  # that can still be truncated
_FLOAT32 = np.dtype(np.float32)


class HostedSession(SessionCommands):
    """Starts a session, carries out a worker's commands on it, and forwards its events."""

    def __init__(self, key: int, backend: Backend, plan: SessionPlan, client: FromEngine, waker: LoopWaker) -> None:
        self._key, self._backend, self._plan, self._client = key, backend, plan, client
        self._session = backend.start(plan)
        self.live = plan.live
        self.silent_since = time.monotonic()  # infinite once it has had something to hear or to say
        self._waker = waker
        self._credit = WINDOW  # events that it may send before the server has read more
        self._waiting = False  # for the engine to call `_wake`
        self._held = self._closed = False  # `_held` is for as long as it is being opened again
        self._ends = 0  # of responses, sent so far. It is also the number of the present one
        self._responses: deque[tuple[int, Request]] = deque(maxlen=REMEMBERED_RESPONSES)
        self._pump()

    @property
    def done(self) -> bool:
        return self._session.done is not None

    def run(self, command: Message) -> None:
        """Carries out a command. If it is refused, a `Refused` event says so."""
        try:
            dispatch(self, command)
        except AntiphonError as error:
            name, arguments = command
            self._refuse(error, arguments[0] if name == "ask" else None)

    def audio(self, samples: bytes) -> None:
        self.silent_since = math.inf
        try:
            self._session.send_samples(np.frombuffer(samples, _FLOAT32))
        except AntiphonError as error:
            self._refuse(error)

    def text(self, text: str) -> None:
        self.silent_since = math.inf
        self._session.send_segment(text)

    def expect_input(self) -> None:
        self.silent_since = math.inf

    def note(self, note: Note) -> None:
        self._session.send_note(note)

    def commit(self) -> None:
        self._session.commit()

    def ask(self, tag: object) -> None:
        self.silent_since = math.inf
        self._session.ask(tag)

    def finish(self) -> None:
        self._session.send(None)

    def reply(self, call_id: str, result: object) -> None:
        self._session.add_result(call_id, result)

    def cancel(self, response: int, serial: int) -> None:
        if response == self._ends:  # or else its end is already on the way, and a cancel would hit the next
            self._session.cancel()
        self._client.cancelled(self._key, serial)

    def truncate(self, response: int, seconds: float) -> None:
        for number, request in self._responses:
            if number == response:
                request.truncated_seconds = min(request.truncated_seconds, seconds)

    def credit(self, events: int) -> None:
        self._credit += events
        self._pump()

    def close(self) -> Coroutine[Any, Any, None]:
        """Closes it at once. Awaiting the result waits until its slot and pages are free."""
        self._held = self._closed = True
        self._session.begin_closing()
        return self._freed()

    async def _freed(self) -> None:
        if not self.done:
            await self._session.aclose()

    async def end(self, error: AntiphonError) -> None:
        """Ends it with an error, and waits until its slot and pages are free."""
        self._session.end(error)
        await self._session.aclose()

    async def reopen(self, plan: SessionPlan, replay: list[Message]) -> bool:
        """Starts the session again with another plan, and gives it `replay`. False if it has begun to answer that.

        If the new plan finds no room, the old one takes its place.
        """
        if replay and self._responses and self._plan.kind is not Kind.FRAME:
            return False
        self._held = True
        await self._session.aclose()
        if self._closed:
            return False
        try:
            self._session, self._plan = self._backend.start(plan), plan
        except AntiphonError:
            self._session = self._backend.start(self._plan)
            raise
        finally:
            self._held = False
            for message in replay:
                self.run(message)
            self._woken()
        return True

    def _refuse(self, error: AntiphonError, tag: object = None) -> None:
        if not isinstance(error, Closed):  # or else its Done is on the way, and says why
            self._send(Refused(forget_frames(error), tag))

    def _wake(self) -> None:
        self._waker.call_soon(self._woken)

    def _woken(self) -> None:
        self._waiting = False
        self._pump()

    def _pump(self) -> None:
        while self._credit > 0 and not self._waiting and not self._held:
            event = self._session.poll(self._wake)
            if not event:
                self._waiting = True
                return
            if type(event) is Audio and self._responses and self._responses[-1][0] == self._ends:
                self._send(event)
                continue
            request = self._session.reading
            begun = self._responses and self._responses[-1][0] == self._ends
            if request and not begun and isinstance(event, ResponseStarted | Audio | Text | ToolCall | ResponseEnd):
                self._responses.append((self._ends, request))
                if request.tag is not None:
                    self._send(Asked(request.tag))
            if isinstance(event, ResponseEnd):
                self._ends += 1
            self._send(event)

    def _send(self, event: Event) -> None:
        if self._credit <= -WINDOW:  # a caller that reads nothing cannot pile up refusals
            return
        self._credit -= 1
        if isinstance(event, Audio):
            self._client.audio(self._key, event.samples.tobytes(), event.rate)
        else:
            self._client.event(self._key, event)
