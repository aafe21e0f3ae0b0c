"""vllm-omni's dialect, in which the model takes turns by itself and says when it has chosen to listen."""

from dataclasses import replace
from typing import ClassVar

from antiphon.model_defs.base.notes import Listen
from antiphon.scheduler.errors import InvalidInput, Unsupported
from antiphon.scheduler.events import Event, Listened, Reason
from antiphon.scheduler.session import Kind
from antiphon.server.engine.interface import ModelInfo
from antiphon.server.errors import ProtocolError
from antiphon.server.protocols.outbox import Json
from antiphon.server.protocols.pcm import Format, read_format, read_rate
from antiphon.server.protocols.realtime.client_events import ClientEvents
from antiphon.server.protocols.realtime.outbox import Journal
from antiphon.server.protocols.realtime.reply import Reply
from antiphon.server.protocols.realtime.server_events import ServerEvents
from antiphon.server.protocols.realtime.settings import RealtimeSettings
from antiphon.server.transport.json_fields import JsonFields


def default_settings(model: ModelInfo) -> RealtimeSettings:
    extra = {"report_listening": True} if "report_listening" in model.settings else {}
    return RealtimeSettings(model, input=Format("pcm16", 16_000), extra=extra)


async def updated(old: RealtimeSettings, session: JsonFields) -> RealtimeSettings:
    """Merges a duplex `session.update`. Here `auto_response` makes turns manual, not a null `turn_detection`."""
    new, extra = await old.updated(session), session.object("extra_body")
    automatic = old.detection.on if (flag := extra.flag("auto_response")) is None else flag
    units = extra.number("force_listen_count", whole=True)
    return replace(
        new,
        input=new.input._replace(rate=read_rate(session) or new.input.rate),
        detection=replace(new.detection, on=automatic),
        extra=new.extra | ({} if units is None else {"listen_first": units}),
    )


class DuplexReply(Reply):
    def _begin(self) -> None:
        begun = self._message
        super()._begin()
        if not begun:
            self._emit("speak", metadata={"model_speak": True})

    def _send_audio(self, data: bytes) -> None:
        form, so_far = self._encoder.format, {"audio_duration_ms": round(self.seconds * 1000)}
        self._emit("output_audio.delta", format=form.encoding, sample_rate_hz=form.rate, metadata=so_far, delta=data)

    def _response(self, status: str, details: Json | None = None) -> Json:
        metadata = (self._options.metadata or {}) | {"playback": {"sent_ms": round(self.seconds * 1000)}}
        return super()._response(status, details) | {"metadata": metadata}


class DuplexServerEvents(ServerEvents):
    reply_type = DuplexReply
    session_id = ""

    def translate(self, event: Event) -> None:
        if not isinstance(event, Listened):
            return super().translate(event)
        response = {
            "object": "realtime.response",
            "status": "listening",
            "metadata": {"model_listen": not event.forced},
        }
        return self.outbox.emit(
            "response.listen", session_id=self.session_id, epoch=self.session.response, response=response
        )


class DuplexClientEvents(ClientEvents):
    nothing_to_cancel: ClassVar[str] = "response_not_active"
    event_types = ClientEvents.event_types | {"playback.ack", "session.heartbeat", "session.event_ack", "session.close"}
    outbox: Journal

    def __init__(self, out: DuplexServerEvents) -> None:
        super().__init__(out)
        out.session_id = self.id

    def report(self) -> Json:
        model, flat = self.model, self.settings.report(True, self.outbox.socket.worker.config.instructions)
        others = ["text"] * (model.kind is Kind.TURN) + ["video"] * bool(model.picture_format)
        capabilities = {
            "chunk_period_ms": round(1000 * model.unit_seconds),
            "required_input_modalities": ["text" if model.kind is Kind.SPEECH else "audio"],
            "optional_input_modalities": others,
            "supports_barge_in": True,
            "supports_image_input": bool(model.picture_format),
        }
        return {"id": self.id, "capabilities": capabilities} | flat

    def seed(self, session: JsonFields) -> None:
        """Sends the session's opening text, if it has any, as the user's first turn."""
        names = ("duplex_initial_user_text", "initial_user_text")
        texts = (
            holder.text(name, self.model.limits.input_characters)
            for holder in (session.object("extra_body"), session)
            for name in names
        )
        if text := next((text for text in texts if text and text.strip()), None):
            self.session.send_text(text)
            self.session.commit()

    async def on_input_audio_buffer_append(self, event: JsonFields) -> None:
        try:
            if "video_frames" in event:
                frames = event.listed("video_frames")
                await self._input.show([frames.file(name) or b"" for name in frames.values])
        except (InvalidInput, Unsupported) as error:  # the audio that came with them is still heard
            self.out.refuse(error, event.text("event_id"))
        form = self.settings.input
        named = event.values.get("format", form.encoding), event.values.get("sample_rate_hz", form.rate)
        if named != form and (form := read_format(form, event, event, "format")) != self.settings.input:
            self.out.settings = replace(self.settings, input=form)
        if event.flag("force_barge_in"):
            self.out.cancel()
        if event.flag("force_listen") and not self.settings.manual:
            if Listen not in self.model.notes:
                raise Unsupported(f"{self.model.name} does not support force_listen")
            self.session.note(Listen(form.seconds(len(event.binary("audio") or b""))), flush=False)
        await super().on_input_audio_buffer_append(event)

    async def on_input_audio_buffer_commit(self, event: JsonFields) -> None:
        respond = event.flag("response_create")
        await super().on_input_audio_buffer_commit(event)
        if not self.settings.manual if respond is None else respond:
            self._input.end_turn()

    async def on_playback_ack(self, event: JsonFields) -> None:
        played_ms = event.required("played_ms", event.number("played_ms"))
        response_id, item_id = event.text("response_id"), event.text("item_id")
        if response_id and item_id and item_id != f"item_{response_id}":
            raise ProtocolError(
                "playback_item_mismatch", f"{item_id!r} is not the item of the response {response_id!r}"
            )
        named = item_id or (response_id and f"item_{response_id}")
        reply = self._reply_of(named) if named else next(reversed(self.out.replies), None)
        if named and not reply:
            raise ProtocolError("playback_item_not_found", f"there is no item {named!r}")
        truncate = bool(event.flag("truncate"))
        if reply and truncate:
            self._truncate(reply, played_ms / 1000)
        played_ms = min(round(played_ms), round(reply.seconds * 1000)) if reply else 0
        details = {"item_id": reply and reply.item_id, "played_ms": played_ms, "committed_ms": played_ms}
        details |= {"truncate": truncate, "history_committed": bool(reply)}
        self.outbox.emit("playback.acknowledged", session_id=self.id, event=details)

    async def on_session_heartbeat(self, event: JsonFields) -> None:
        self.outbox.emit("session.heartbeat_ack", session_id=self.id)

    async def on_session_event_ack(self, event: JsonFields) -> None:
        self.outbox.acknowledge(event.required("server_event_seq", event.number("server_event_seq", whole=True)))

    async def on_session_close(self, event: JsonFields) -> None:
        self.out.end(Reason.CANCELLED, "client_cancelled")
        self.closed = True

    async def _updated(self, session: JsonFields) -> RealtimeSettings:
        return await updated(self.settings, session)
