"""One response on the wire, with its events in the order that every stock client accepts."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from antiphon.model_defs.base.notes import call_key, reply_key
from antiphon.model_defs.text.captions import Captions
from antiphon.scheduler.events import Audio, Reason, ResponseEnd, Text, ToolCall, TurnReport
from antiphon.server.errors import openai_error
from antiphon.server.protocols.outbox import AudioHead, Json, Outbox, new_id
from antiphon.server.protocols.pcm import Encoder, Format
from antiphon.server.protocols.realtime.items import Items, new_item
from antiphon.server.protocols.realtime.settings import RealtimeSettings

KEPT_CHARACTERS = 20_000  # of a transcript, for its `.done` events: a frame model's response has no end of its own


class ResponseOptions(NamedTuple):
    """How a response was asked for."""

    format: Format
    aloud: bool
    metadata: Json | None = None
    aside: bool = False  # it is no part of the conversation

    @classmethod
    def of(cls, settings: RealtimeSettings, metadata: Json | None = None) -> Self:
        return cls(settings.output, settings.audio, metadata)


class Reply:
    """Emits the events of one response."""

    def __init__(self, outbox: Outbox, items: Items, options: ResponseOptions, number: int) -> None:
        self.id = new_id("resp")
        self.item_id = f"item_{self.id}"
        self.number = number  # among the session's responses
        self.seconds = 0.0
        self._outbox, self._items, self._options = outbox, items, options
        self._aloud = options.aloud
        self._encoder = Encoder(options.format)
        self._place = {"response_id": self.id, "item_id": self.item_id, "output_index": 0, "content_index": 0}
        self._audio_head = AudioHead("response.output_audio.delta", **self._place)
        self._message: Json | None = None
        self._output: list[Json] = []
        self._text, self._captions = "", Captions()
        outbox.emit("response.created", response=self._response("in_progress"))

    def say(self, audio: Audio) -> None:
        if not self._message:
            self._begin()
        self._deltas(self._encoder.encode(audio))

    def write(self, text: Text) -> None:
        self._begin()
        self._text = (self._text + text.text)[-KEPT_CHARACTERS:]
        self._captions.add(text, self.seconds)
        self._emit("output_audio_transcript.delta" if self._aloud else "output_text.delta", delta=text.text)

    def call(self, call: ToolCall) -> None:
        """Emits a tool call. Clients run their tools at `response.done`."""
        self._end_message("completed")
        item = new_item(new_id("item"), "function_call", "in_progress", call_id=call.id, name=call.name, arguments="")
        self._add(item)
        place = {
            "response_id": self.id,
            "item_id": item["id"],
            "output_index": len(self._output) - 1,
            "call_id": call.id,
        }
        item |= {"status": "completed", "arguments": json.dumps(call.arguments, separators=(",", ":"))}
        self._outbox.emit("response.function_call_arguments.delta", **place, delta=item["arguments"])
        self._outbox.emit("response.function_call_arguments.done", **place, name=call.name, arguments=item["arguments"])
        self._finish(item)

    def cut(self, seconds: float) -> None:
        """Takes the words that were not heard out of its item."""
        if self._aloud:
            self._text = self._captions.until(seconds).rstrip()[-KEPT_CHARACTERS:]
            for item in self._output:
                if item.get("content"):
                    item["content"] = [self._part("output_")]

    def end(self, reason: Reason, cancelled_by: str | None = None, ending: ResponseEnd | None = None) -> None:
        status, cause = {
            Reason.CANCELLED: ("cancelled", cancelled_by),
            Reason.CAPPED: ("incomplete", "max_output_tokens"),
            Reason.MAX_SECONDS: ("incomplete", "max_output_tokens"),
            Reason.ERROR: ("failed", None),
        }.get(reason, ("completed", None))
        self._end_message(status)
        details: Json | None = None if status == "completed" else {"type": status, "reason": cause}
        if details and ending and ending.error:
            details["error"] = openai_error(ending.error)
        usage = _usage(ending.report) if ending and ending.report else None
        self._outbox.emit("response.done", response=self._response(status, details) | {"usage": usage})

    def _response(self, status: str, details: Json | None = None) -> Json:
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": details,
            "output": self._output,
            "output_modalities": ["audio" if self._aloud else "text"],
            "metadata": self._options.metadata,
        }

    def _send_audio(self, data: bytes) -> None:
        self._outbox.emit_audio(self._audio_head, data)

    def _begin(self) -> None:
        if not self._message:
            self._message = new_item(self.item_id, status="in_progress", role="assistant", content=[])
            self._add(self._message)
            self._emit("content_part.added", part=self._part(""))

    def _deltas(self, deltas: Iterable[bytes]) -> None:
        for data in deltas:
            self.seconds += self._encoder.format.seconds(len(data))
            self._send_audio(data)

    def _end_message(self, status: str) -> None:
        if not (message := self._message):
            return
        if status != "cancelled":
            self._deltas(self._encoder.flush())
            self._captions.end = self.seconds
        if self._aloud:
            self._emit("output_audio.done")
            self._emit("output_audio_transcript.done", transcript=self._text)
        else:
            self._emit("output_text.done", text=self._text)
        self._emit("content_part.done", part=self._part(""))
        message |= {"status": status if status == "completed" else "incomplete", "content": [self._part("output_")]}
        self._finish(message)
        self._message = None

    def _part(self, prefix: str) -> Json:
        if self._aloud:
            return {"type": f"{prefix}audio", "transcript": self._text}
        return {"type": f"{prefix}text", "text": self._text}

    def _add(self, item: Json) -> None:
        self._output.append(item)
        if not self._options.aside:
            self._items.add(item, key=call_key(item["call_id"]) if "call_id" in item else reply_key(self.number))
        self._outbox.emit(
            "response.output_item.added", response_id=self.id, output_index=len(self._output) - 1, item=item
        )

    def _finish(self, item: Json) -> None:
        self._outbox.emit(
            "response.output_item.done", response_id=self.id, output_index=len(self._output) - 1, item=item
        )
        if not self._options.aside:
            self._items.finish(item)

    def _emit(self, name: str, **fields: Any) -> None:
        self._outbox.emit(f"response.{name}", **self._place, **fields)


def _usage(report: TurnReport) -> Json:
    """The thinker's tokens, which are all of text."""
    inward, outward = report.input_tokens, report.output_tokens
    return {
        "total_tokens": inward + outward,
        "input_tokens": inward,
        "output_tokens": outward,
        "input_token_details": {"text_tokens": inward, "audio_tokens": 0, "cached_tokens": report.cached_tokens},
        "output_token_details": {"text_tokens": outward, "audio_tokens": 0},
    }
