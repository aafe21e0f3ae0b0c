"""The server's half of a conversation: the session's events as the protocol's."""

from collections import deque
from itertools import count

from antiphon.model_defs.base.notes import heard_key
from antiphon.scheduler.errors import AntiphonError
from antiphon.scheduler.events import (
    Audio,
    Done,
    Event,
    Heard,
    Reason,
    ResponseEnd,
    ResponseStarted,
    SpeechBoundary,
    Text,
    ToolCall,
)
from antiphon.scheduler.session import Kind
from antiphon.server.engine.interface import Asked, Refused
from antiphon.server.engine.remote_session import RemoteSession
from antiphon.server.errors import Unavailable, code_of, forget_frames, openai_error
from antiphon.server.protocols.outbox import Json, Outbox, new_id
from antiphon.server.protocols.realtime.items import KEPT_ITEMS, Items, new_item
from antiphon.server.protocols.realtime.reply import Reply, ResponseOptions
from antiphon.server.protocols.realtime.settings import RealtimeSettings


def error_event(error: AntiphonError, event_id: str | None = None) -> Json:
    return {"type": "error", "event_id": new_id("event"), "error": openai_error(error) | {"event_id": event_id}}


class ServerEvents:
    """Translates a session's events into the protocol's."""

    reply_type = Reply

    def __init__(self, outbox: Outbox, session: RemoteSession, settings: RealtimeSettings) -> None:
        self.outbox, self.session, self.settings = outbox, session, settings
        self.items = Items(outbox)
        self.replies: deque[Reply] = deque(maxlen=KEPT_ITEMS)
        self.reply: Reply | None = None  # the one that is open
        self.requested: dict[object, ResponseOptions] = {}  # asked for and not begun, by tag
        self.expecting = False  # a response to the turn that has just ended
        self.withdrawn = False  # the client has cancelled the response that ends next
        self.untranscribed: deque[Json] = deque(maxlen=KEPT_ITEMS)
        self._transcripts = count()
        self.speech_id: str | None = None  # of the item that the caller is speaking

    async def run(self) -> None:
        with self.session.giving_audio(self._say_now):
            async for event in self.session:
                self.translate(event)
                await self.outbox.flush()
        done = self.session.done
        raise (done and done.error) or Unavailable("the server is shutting down")

    def translate(self, event: Event) -> None:
        match event:
            case Audio():
                self._open_reply().say(event)
            case Text():
                self._open_reply().write(event)
            case ToolCall():
                self._open_reply().call(event)
                if self.settings.model.kind is Kind.FRAME:  # its response has no end of its own
                    self.end(Reason.COMPLETE)
            case ResponseStarted():
                self._open_reply()
            case Asked():
                self.begin(self.requested.pop(event.tag))
            case ResponseEnd():
                self.end(event.reason, "client_cancelled" if self.withdrawn else "turn_detected", event)
                self.withdrawn = False
            case SpeechBoundary(speaking=True):
                self.speech_id = new_id("item")
                self._emit_edge("started", "audio_start_ms", event.seconds)
            case SpeechBoundary():
                self.speech_id = self.speech_id or new_id("item")
                self._emit_edge("stopped", "audio_end_ms", event.seconds)
                self.commit_item(self.speech_id, transcribed=self.settings.model.transcribes)
                self.speech_id, self.expecting = None, self.settings.detects and self.settings.detection.respond
            case Heard() if self.untranscribed or not self.settings.detects:
                if not self.untranscribed:  # a frame model announces no speech, or clients would stop its playback
                    self.commit_item(new_id("item"), transcribed=True)
                self._transcribed(self.untranscribed.popleft(), event)
            case Refused():
                self.requested.pop(event.tag, None)
                self.refuse(event.error)
            case Done():
                self.end(Reason.ERROR if event.error else Reason.CANCELLED)

    def begin(self, options: ResponseOptions) -> Reply:
        self.reply = self.reply_type(self.outbox, self.items, options, self.session.response)
        self.replies.append(self.reply)
        return self.reply

    def end(self, reason: Reason, cancelled_by: str | None = None, ending: ResponseEnd | None = None) -> None:
        if self.reply:
            self.reply.end(reason, cancelled_by, ending)
        self.reply, self.expecting = None, False

    def cancel(self) -> None:
        """Cancels the present response for the client."""
        self.session.cancel()
        self.withdrawn = bool(self.reply or self.requested or self.expecting)
        self.end(Reason.CANCELLED, "client_cancelled")

    def cut(self, reply: Reply, seconds: float) -> None:
        """Has the model and the reply's item keep only what was played."""
        if seconds < reply.seconds - 1e-3 or reply is self.reply:
            self.session.truncate(reply.number, seconds := min(seconds, reply.seconds))
            reply.cut(seconds)

    def commit_item(self, item_id: str, transcribed: bool) -> None:
        item = new_item(item_id, role="user", content=[{"type": "input_audio", "transcript": None}])
        self.outbox.emit("input_audio_buffer.committed", previous_item_id=self.items.last, item_id=item_id)
        self.items.add(item, key=self.await_transcript(item) if transcribed else None)
        self.items.finish(item)

    def await_transcript(self, item: Json) -> str:
        """Has the next `Heard` that no other item waits for fill in this one. Returns the model's key for it."""
        self.untranscribed.append(item)
        return heard_key(next(self._transcripts))

    def refuse(self, error: AntiphonError, event_id: str | None = None) -> None:
        self.outbox.socket.worker.metrics.refusals.labels(code_of(error)).inc()
        self.outbox.emit("error", error=error_event(forget_frames(error), event_id)["error"])

    def _say_now(self, audio: Audio) -> bool:
        if ready := self.outbox.has_room:
            self._open_reply().say(audio)
        return ready

    def _open_reply(self) -> Reply:
        return self.reply or self.begin(ResponseOptions.of(self.settings))

    def _emit_edge(self, name: str, field: str, seconds: float) -> None:
        self.outbox.emit(f"input_audio_buffer.speech_{name}", item_id=self.speech_id, **{field: round(seconds * 1000)})

    def _transcribed(self, item: Json, heard: Heard) -> None:
        text = heard.text
        index = next(index for index, part in enumerate(item["content"]) if part["type"] == "input_audio")
        item["content"][index]["transcript"] = text
        name, place = "conversation.item.input_audio_transcription", {"item_id": item["id"], "content_index": index}
        if text:
            self.outbox.emit(f"{name}.delta", **place, delta=text)
        self.outbox.emit(
            f"{name}.completed", **place, transcript=text, usage={"type": "duration", "seconds": heard.seconds}
        )
