"""One session in the engine's process: it takes the caller's input, and sends events as far as the window lets it."""

import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np

from antiphon.api.loop_waker import LoopWaker
from antiphon.api.session import Session
from antiphon.scheduler.errors import AntiphonError, Closed
from antiphon.scheduler.events import Audio, Event, ResponseEnd, Text, ToolCall
from antiphon.scheduler.inputs import Note, Request
from antiphon.scheduler.session import Kind, SessionPlan
from antiphon.server.worker.channel import WINDOW, Asked, Channel, Refused

REMEMBERED_RESPONSES = 64  # that can still be truncated


class WorkerSession:
    def __init__(self, key: int, session: Session, plan: SessionPlan, pipe: Channel, waker: LoopWaker) -> None:
        self.plan = plan
        self._key, self._session, self._pipe = key, session, pipe
        self._wake = lambda: waker.call_soon(self.woken)
        self._credit = WINDOW
        self._waiting = False  # for the engine to call `_wake`
        self._held = self._closed = False  # `_held` is for as long as it is being opened again
        self._ends = 0  # of responses, sent so far. It is also the number of the present one
        self._responses: deque[tuple[int, Request]] = deque(maxlen=REMEMBERED_RESPONSES)
        self._pump()

    def do(self, name: str, *arguments: Any) -> None:
        try:
            getattr(self, name)(*arguments)
        except Closed:  # its Done is on the way, and says why
            pass
        except AntiphonError as error:
            self._send(Refused(error, arguments[0] if name == "ask" else None))

    def audio(self, samples: bytes) -> None:
        self._session.send(np.frombuffer(samples, np.float32), self.plan.input_rate)

    def text(self, text: str) -> None:
        self._session._send_text(text, whole_turn=False)

    def note(self, note: Note) -> None:
        core = self._session._core
        with self._session._engine.changing(core):
            core.input.check_open()
            core.input.check_room(characters=len(note))
            core.put(note, time.monotonic())

    def commit(self) -> None:
        self._session.commit()

    def ask(self, tag: object) -> None:
        core = self._session._core
        with self._session._engine.changing(core):
            core.input.check_open()
            core.input.check_room()
            core.put("", time.monotonic())  # begins a request, if nothing else has
            core.input.requests[-1].tag = tag
            core.commit()

    def finish(self) -> None:
        self._session.send(None)

    def reply(self, call_id: str, result: object) -> None:
        self._session.reply(call_id, result)

    def cancel(self, response: int, serial: int) -> None:
        if response == self._ends:  # or else its end is already on the way, and a cancel would hit the next
            self._session.cancel()
        self._pipe.send("cancelled", self._key, serial)

    def truncate(self, response: int, seconds: float) -> None:
        for number, request in self._responses:
            if number == response:
                request.truncated_seconds = min(request.truncated_seconds, seconds)

    def credit(self, events: int) -> None:
        self._credit += events
        self._pump()

    def close(self) -> Coroutine[Any, Any, None]:
        """Await the result for its room to be free."""
        self._held = self._closed = True
        self._session._ask_to_close()
        return self._session.aclose()

    async def reopen(
        self, start: Callable[[SessionPlan], Session], plan: SessionPlan, replay: list[tuple[Any, ...]]
    ) -> bool:
        """False if it has begun to answer `replay`. If the new plan finds no room, the old one takes its place."""
        if replay and self._responses and self.plan.kind is not Kind.FRAME:
            return False
        self._held = True
        await self._session.aclose()
        if self._closed:
            return False
        try:
            self._session, self.plan = start(plan), plan
        except AntiphonError:
            self._session = start(self.plan)
            raise
        finally:
            self._held = False
            for message in replay:
                self.do(*message)
            self.woken()
        return True

    def woken(self) -> None:
        self._waiting = False
        self._pump()

    def _pump(self) -> None:
        while self._credit > 0 and not self._waiting and not self._held:
            event = self._session._poll(self._wake)
            if not event:
                self._waiting = True
                return
            request = self._session._core.reading
            begun = self._responses and self._responses[-1][0] == self._ends
            if request and not begun and isinstance(event, Audio | Text | ToolCall | ResponseEnd):
                self._responses.append((self._ends, request))
                if request.tag is not None:
                    self._send(Asked(request.tag))
            self._ends += isinstance(event, ResponseEnd)
            self._send(event)

    def _send(self, event: Event) -> None:
        if self._credit <= -WINDOW:  # a caller that reads nothing cannot pile up refusals
            return
        self._credit -= 1
        if isinstance(event, Audio):
            self._pipe.send("audio", self._key, event.samples.tobytes(), event.rate)
        else:
            self._pipe.send("event", self._key, event)
