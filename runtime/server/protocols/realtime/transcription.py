"""Realtime's transcription sessions: the caller's audio in, its transcripts out, and never a response."""

from dataclasses import replace

from antiphon.model_defs.base.notes import EndSpeech, TurnDetection
from antiphon.scheduler.events import Event, Heard
from antiphon.server.engine.interface import Asked, ModelInfo
from antiphon.server.errors import ProtocolError
from antiphon.server.protocols.outbox import Json, new_id
from antiphon.server.protocols.realtime.client_events import ClientEvents
from antiphon.server.protocols.realtime.model_input import EMPTY_COMMIT
from antiphon.server.protocols.realtime.server_events import ServerEvents
from antiphon.server.protocols.realtime.settings import RealtimeSettings
from antiphon.server.transport.json_fields import JsonFields
from antiphon.server.transport.sockets import Append


def default_settings(model: ModelInfo) -> RealtimeSettings:
    return RealtimeSettings(model, detection=TurnDetection(respond=False), extra={"dictation": True})


async def updated(old: RealtimeSettings, session: JsonFields) -> RealtimeSettings:
    new = await old.updated(session)
    return replace(new, detection=replace(new.detection, respond=False), idle_seconds=None)


def report(settings: RealtimeSettings) -> Json:
    inward = settings.report(False, None)["audio"]["input"]
    return {"object": "realtime.transcription_session", "type": "transcription", "audio": {"input": inward}}


class TranscriptionServerEvents(ServerEvents):
    def translate(self, event: Event) -> None:
        if isinstance(event, Asked):
            self.speech_id = None
            return self.outbox.emit("input_audio_buffer.cleared")
        if isinstance(event, Heard) and not self.untranscribed:  # a commit that found no speech
            self.commit_item(new_id("item"), transcribed=True)
        return super().translate(event)


class TranscriptionClientEvents(ClientEvents):
    event_types = frozenset(
        {"session.update", "conversation.item.retrieve"}
        | {f"input_audio_buffer.{verb}" for verb in ("append", "commit", "clear")}
    )
    _uncommitted = False

    def report(self) -> Json:
        return {"id": self.id} | report(self.settings)

    def _hear_now(self, event: Append) -> bool:
        self._uncommitted |= bool(event.audio)
        return super()._hear_now(event)

    async def hear(self, data: bytes) -> None:
        await super().hear(data)
        self._uncommitted |= bool(data)

    async def on_input_audio_buffer_commit(self, event: JsonFields) -> None:
        if not self._uncommitted:
            raise ProtocolError(*EMPTY_COMMIT)
        self._uncommitted = False
        await super().on_input_audio_buffer_commit(event)

    async def on_input_audio_buffer_clear(self, event: JsonFields) -> None:
        """The engine acknowledges it, after all that came before: a client takes that as the last commit's end."""
        self._buffer.clear()
        self._uncommitted = False
        self.session.note(EndSpeech(keep=False))
        self.session.ask("clear")

    async def _updated(self, session: JsonFields) -> RealtimeSettings:
        return await updated(self.settings, session)
