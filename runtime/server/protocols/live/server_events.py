"""The server's half of a Live session: one stream of audio at the speed of playback, with its transcripts."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np

from antiphon.model_defs.text.captions import Captions
from antiphon.scheduler.errors import AntiphonError
from antiphon.scheduler.events import Audio, Event, Heard, Reason, ResponseEnd, SpeechBoundary, Text, ToolCall
from antiphon.server.engine.interface import Refused
from antiphon.server.engine.remote_session import RemoteSession
from antiphon.server.errors import Unavailable, code_of, forget_frames, openai_error
from antiphon.server.protocols.live.settings import LiveSettings
from antiphon.server.protocols.outbox import AudioHead, Outbox, new_id
from antiphon.server.protocols.pcm import Encoder
from antiphon.server.tasks import until_first, within

CHUNK_SECONDS = 0.08
TURN_LEAD_SECONDS = 0.16  # how far ahead of playback a reply is sent. After a barge-in, this much is still heard
FRAME_LEAD_SECONDS = 0.4  # a frame model follows the client's own clock, unless that runs further ahead
SILENT_PEAK = 0.01  # -40 dBFS
QUEUED_SECONDS = 120  # of unsent audio, at which the session pauses

_AUDIO = AudioHead("session.output_audio.delta")


class LiveOutput(ABC):
    """Translates a session's events. Its subclasses pace the audio."""

    def __init__(self, outbox: Outbox, session: RemoteSession, settings: LiveSettings) -> None:
        self.outbox, self.session = outbox, session
        self._format, self._encoder = settings.format, Encoder(settings.format)
        self._started = self._played_at = time.monotonic()  # the second is when the client will have played all
        self._input_ms: int | None = None  # where the client's audio begins on the timeline
        self._speech_ms: deque[int] = deque(maxlen=64)  # where each stretch of speech ended, until it is transcribed
        self._space = ""  # between the caller's transcripts
        self.stalled_seconds = 0.0  # of the client's audio that did not come in time, and may still come

    @abstractmethod
    async def run(self) -> None:
        """Sends the session's output, and raises whatever ends it."""

    def milliseconds(self, at: float | None = None) -> int:
        """A time on the session's timeline, by default the present."""
        return round(1000 * ((at or time.monotonic()) - self._started))

    def begin_input(self) -> None:
        if self._input_ms is None:
            self._input_ms = self.milliseconds()

    def refuse(self, error: AntiphonError, event_id: str | None = None) -> None:
        self.outbox.socket.worker.metrics.refusals.labels(code_of(error)).inc()
        details = openai_error(forget_frames(error)) | {"client_event_id": event_id}
        self.outbox.emit("error", error=details, client_event_id=event_id)

    def _translate(self, event: Event) -> None:
        match event:
            case SpeechBoundary(speaking=False):
                self._speech_ms.append((self._input_ms or 0) + round(1000 * event.seconds))
            case Heard():
                end_ms = self._speech_ms.popleft() if self._speech_ms else self.milliseconds()
                if event.text:
                    times = {"start_ms": max(0, end_ms - round(1000 * event.seconds)), "end_ms": end_ms}
                    self.outbox.emit("session.input_transcript.delta", delta=self._space + event.text, **times)
                    self._space = " "
            case ToolCall():
                self._delegate(event)
            case Refused() | ResponseEnd() if event.error:
                self.refuse(event.error)

    def _send(self, data: bytes, words: str = "") -> None:
        """Sends the next audio, after the words that it speaks."""
        start = max(self._played_at, time.monotonic() - CHUNK_SECONDS)
        self._played_at = start + self._format.seconds(len(data))
        if words:
            times = {"start_ms": max(0, self.milliseconds(start)), "end_ms": self.milliseconds(self._played_at)}
            self.outbox.emit("session.output_transcript.delta", delta=words, **times)
        if data:
            self.outbox.emit_audio(_AUDIO, data)

    def _delegate(self, call: ToolCall) -> None:
        """Sends a tool call as the one output of a delegated response."""
        delegation = {"id": new_id("dlg"), "type": "delegation", "target": "responses", "response_id": new_id("resp")}
        self.outbox.emit("session.delegation.created", delegation=delegation, offset_ms=self.milliseconds())
        response = {"id": delegation["response_id"], "object": "response"}
        item = {"id": new_id("fc"), "type": "function_call", "status": "completed", "call_id": call.id}
        item |= {"name": call.name, "arguments": json.dumps(call.arguments)}
        for event in (
            {"type": "response.created", "response": response | {"status": "in_progress"}},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": response | {"status": "completed"}},
        ):
            self.outbox.emit("response.event", delegation_id=delegation["id"], event=event)

    def _end(self) -> NoReturn:
        done = self.session.done
        raise (done and done.error) or Unavailable("the server is shutting down")


class FrameOutput(LiveOutput):
    """A frame model's audio has its own silences, and comes as the caller's does."""

    _words = ""  # that go with the next frame

    async def run(self) -> None:
        with self.session.giving_audio(self._say_now):
            async for event in self.session:
                if isinstance(event, Audio):
                    await asyncio.sleep(self._early_seconds())
                    self._say(event)
                elif isinstance(event, Text):
                    self._words += event.text
                else:
                    self._translate(event)
                await self.outbox.flush()
        self._end()

    def _early_seconds(self) -> float:
        return self._played_at - time.monotonic() - FRAME_LEAD_SECONDS

    def _say_now(self, audio: Audio) -> bool:
        if ready := self.outbox.has_room and self._early_seconds() <= 0:
            self._say(audio)
        return ready

    def _say(self, audio: Audio) -> None:
        if self._catches_up(audio):
            self.stalled_seconds -= len(audio.samples) / audio.rate
            return
        words, self._words = self._words, ""
        self._send(b"".join(self._encoder.encode(audio)), words)

    def _catches_up(self, audio: Audio) -> bool:
        """Whether to skip this silent frame. Audio that comes late would otherwise delay the rest of the call."""
        behind = self.stalled_seconds > 1e-3 and self._played_at - time.monotonic() > 2 * CHUNK_SECONDS
        return behind and not self._words and bool(np.abs(audio.samples).max(initial=0) < SILENT_PEAK)


@dataclass(eq=False)
class _Reply:
    number: int
    unsent: bytearray = field(default_factory=bytearray)
    seconds: float = 0.0  # of its audio so far
    sent_seconds: float = 0.0
    captions: Captions = field(default_factory=Captions)


class TurnOutput(LiveOutput):
    """A turn model's replies come faster than they are played, so they wait here, and silence goes in between."""

    def __init__(self, outbox: Outbox, session: RemoteSession, settings: LiveSettings) -> None:
        super().__init__(outbox, session, settings)
        self._replies: deque[_Reply] = deque()
        self._arrived = asyncio.Event()
        self._silence = Encoder(self._format).encode(
            Audio(np.zeros(round(CHUNK_SECONDS * self._format.rate), np.float32), self._format.rate)
        )[0]
        self._has_spoken = False
        self._account = outbox.socket.worker.ledger.account(self._give_way)

    async def run(self) -> None:
        await until_first(self._collect(), self._play())

    async def _collect(self) -> None:
        async for event in self.session:
            self._take(event)
            self._arrived.set()
            self._account.set(queued := sum(len(reply.unsent) for reply in self._replies))
            if (excess := self._format.seconds(queued) - QUEUED_SECONDS) > 0:
                await asyncio.sleep(excess)
        for reply in self._replies:
            reply.captions.end = reply.seconds
        while self._replies:  # the last words are still played
            await asyncio.sleep(CHUNK_SECONDS)
        self._end()

    def _take(self, event: Event) -> None:
        match event:
            case Audio():
                self._add(self._reply(), self._encoder.encode(event))
            case Text():
                first = not self._is_open(self.session.response)
                reply = self._reply()
                reply.captions.add(replace(event, text=" " * (first and self._has_spoken) + event.text), reply.seconds)
                self._has_spoken = True
            case SpeechBoundary(speaking=True):
                self._interrupt()
            case ResponseEnd():
                tail, self._encoder = self._encoder.flush(), Encoder(self._format)
                if self._is_open(self.session.response - 1):
                    self._add(reply := self._replies[-1], [] if event.reason is Reason.CANCELLED else tail)
                    reply.captions.end = reply.seconds
        self._translate(event)

    def _is_open(self, number: int) -> bool:
        return bool(self._replies) and self._replies[-1].number == number

    def _reply(self) -> _Reply:
        if not self._is_open(self.session.response):
            self._replies.append(_Reply(self.session.response))
        return self._replies[-1]

    def _add(self, reply: _Reply, deltas: list[bytes]) -> None:
        for data in deltas:
            reply.unsent += data
            reply.seconds += self._format.seconds(len(data))

    def _interrupt(self) -> None:
        while self._replies:
            reply = self._replies.pop()
            self.session.truncate(reply.number, reply.sent_seconds)

    def _give_way(self, error: AntiphonError) -> None:
        self._replies.clear()
        self.outbox.socket.wire.fail(error)

    async def _play(self) -> None:
        while True:
            reply = self._replies[0] if self._replies else None
            speaking = reply and (reply.unsent or reply.captions.end is not None)
            if (early := self._played_at - time.monotonic() - (TURN_LEAD_SECONDS if speaking else 0)) > 0:
                self._arrived.clear()
                with suppress(TimeoutError):
                    await within(max(early, 0.002), self._arrived.wait())
                continue
            if reply and speaking:
                self._send_chunk(reply)
            else:
                self._send(self._silence)
            await self.outbox.flush()

    def _send_chunk(self, reply: _Reply) -> None:
        data = bytes(reply.unsent[: len(self._silence)])
        del reply.unsent[: len(data)]
        reply.sent_seconds += self._format.seconds(len(data))
        self._send(data, reply.captions.take(reply.sent_seconds))
        if not reply.unsent and reply.captions.end is not None:
            self._replies.popleft()
        self._account.set(max(0, self._account.size - len(data)))
