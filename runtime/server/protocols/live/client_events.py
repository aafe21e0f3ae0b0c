"""The client's half of a Live session."""

import asyncio
import time
from contextlib import suppress
from itertools import count

import numpy as np

from antiphon.model_defs.base.notes import AddItem, Watch
from antiphon.scheduler.errors import AntiphonError, Closed, Unsupported
from antiphon.scheduler.session import Kind
from antiphon.server.errors import ProtocolError, TooFast
from antiphon.server.protocols.live.server_events import CHUNK_SECONDS, LiveOutput
from antiphon.server.protocols.live.settings import LiveSettings
from antiphon.server.protocols.outbox import Json, new_id
from antiphon.server.protocols.pcm import Decoder
from antiphon.server.protocols.tools import tool_result
from antiphon.server.tasks import until_first
from antiphon.server.transport.json_fields import JsonFields
from antiphon.server.transport.sockets import Append

STALL_SECONDS = 0.4  # past the end of the client's audio, after which the model is given silence
NOMINAL_SECONDS = 24 * 3600  # the protocol needs an `expires_at`, though a session here has no set end


class LiveClientEvents:
    """Handles the client's events until `session.close`."""

    def __init__(self, out: LiveOutput, settings: LiveSettings) -> None:
        self.closed_by: str | None = None  # the id of its `session.close`
        self._out, self._outbox, self._session, self._settings = out, out.outbox, out.session, settings
        self._identity = {"id": new_id("live"), "status": "active", "expires_at": int(time.time()) + NOMINAL_SECONDS}
        self._decoder, self._tags = Decoder(), count()
        self._closed = self._muted = False
        self._heard_until: float | None = None  # when the client's audio so far would have been said
        self._microphone_at: float | None = None  # the same, had none of it come late
        self._session.note(Watch(settings.detection))
        for role, text in settings.history:
            self._add_message(role, text)

    def report(self) -> Json:
        return self._identity | self._settings.report()

    async def run(self) -> None:
        with self._outbox.socket.taking_audio("session.input_audio.append", self._hear_now):
            await until_first(self._listen(), self._fill_stalls())

    async def _listen(self) -> None:
        while not self._closed:
            await self._take_next()

    async def _take_next(self) -> None:
        socket, event_id = self._outbox.socket, None
        try:
            event = await socket.receive()
            event_id = event.text("event_id")
            if (kind := event.text("type")) == "session.input_audio.append":
                return await self._hear(event)
            await self._handle(event.required("type", kind), event, event_id)
        except Closed:  # the session's last events are on their way, and say why
            return None
        except AntiphonError as error:
            if socket.wire.has_failed or isinstance(error, TooFast):
                raise
            self._out.refuse(error, event_id)
        return await self._outbox.flush()

    async def _handle(self, kind: str, event: JsonFields, event_id: str | None) -> None:
        most = self._settings.model.limits.input_characters
        match kind:
            case "session.input_audio.mute" | "session.input_audio.unmute":
                self._muted = kind.endswith(".mute")
                self._outbox.emit(f"{kind}d", client_event_id=event_id)
            case "session.instructions.append" | "session.thinking.append" | "session.commentary.append":
                content = event.required("content", event.text("content", most))
                self._speak_about(content) if "commentary" in kind else self._add_message("system", content)
                now = self._out.milliseconds()
                self._outbox.emit(f"{kind}ed", start_ms=now, end_ms=now, client_event_id=event_id)
            case "session.update":
                wanted = self._settings.updated(event.object("session"))
                if wanted == self._settings or await self._session.revise(**wanted.options()):
                    self._settings = wanted
                    self._session.note(Watch(wanted.detection), flush=False)
                self._outbox.emit("session.updated", session=self.report(), client_event_id=event_id)
            case "response.item.create":
                item = event.object("item")
                if item.text("type") != "function_call_output":
                    raise Unsupported(f"{item.path('type')} must be function_call_output")
                result = tool_result(
                    item.required("output", item.text("output", most)), self._outbox.socket.worker.config.limits
                )
                self._session.reply(item.required("call_id", item.text("call_id")), result)
            case "response.create":
                self._speak_about("")
            case "session.close":
                self._closed, self.closed_by = True, event_id
            case _:
                raise ProtocolError("unknown_event", f"there is no event of the type {kind!r}")

    async def _hear(self, event: JsonFields) -> None:
        data, form = event.required("audio", event.binary("audio")), self._settings.format
        if not self._muted:
            before = self._heard_until, self._microphone_at
            self._count(data)  # first, so that no silence overtakes it
            try:
                await self._session.send_audio(self._decoder.decode(data, form.encoding), form.rate)
            except AntiphonError:
                self._heard_until, self._microphone_at = before
                raise

    def _hear_now(self, event: Append) -> bool:
        data, form = event.audio, self._settings.format
        if taken := not self._muted and self._session.takes_now(form.seconds(len(data))):
            self._session.send_audio_now(self._decoder.decode(data, form.encoding), form.rate)
            self._count(data)
        return taken

    def _count(self, data: bytes) -> None:
        self._out.begin_input()
        now, seconds = time.monotonic(), self._settings.format.seconds(len(data))
        self._microphone_at = (self._microphone_at or now) + seconds
        self._heard_until = max(self._microphone_at, now + seconds)

    def _add_message(self, role: str, text: str) -> None:
        self._session.note(AddItem(new_id("item"), role, text), flush=False)

    def _speak_about(self, text: str) -> None:
        """Has a turn model answer now. A frame model takes no text, and decides for itself when to speak."""
        self._out.begin_input()
        self._heard_until = self._heard_until or time.monotonic()
        if self._session.kind is Kind.TURN:
            if text:
                self._session.send_text(text)
            self._session.ask(next(self._tags))

    async def _fill_stalls(self) -> None:
        """Gives the model silence in real time while the client is muted or sends nothing, as time goes on in Live."""
        rate = self._settings.format.rate
        silence, supplied_until = np.zeros(round(CHUNK_SECONDS * rate), np.int16), 0.0
        while True:
            now, heard_until = time.monotonic(), self._heard_until
            due = now + STALL_SECONDS if heard_until is None else heard_until + STALL_SECONDS * (not self._muted)
            if (due := max(due, supplied_until)) > now:
                await asyncio.sleep(min(due - now, STALL_SECONDS))
                continue
            if not self._muted:
                self._out.stalled_seconds += CHUNK_SECONDS + STALL_SECONDS * (due > supplied_until)
            supplied_until = max(due, now - CHUNK_SECONDS) + CHUNK_SECONDS
            with suppress(Closed):
                await self._session.send_audio(silence, rate)
