"""The client's half of a conversation: the protocol's events as input to the session."""

import json
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

from antiphon.model_defs.base.notes import AddItem, EndSpeech, result_key
from antiphon.scheduler.errors import AntiphonError, Closed, InvalidInput, QueueFull
from antiphon.scheduler.events import Reason
from antiphon.server.config import ServerLimits
from antiphon.server.errors import Idle, ProtocolError, TooFast
from antiphon.server.protocols.realtime.items import KEPT_ITEMS, message_pictures, message_text, new_item
from antiphon.server.protocols.realtime.model_input import MODEL_INPUTS
from antiphon.server.protocols.realtime.outbox import BetaOutbox, Json, new_id
from antiphon.server.protocols.realtime.reply import Reply
from antiphon.server.protocols.realtime.server_events import ServerEvents
from antiphon.server.protocols.realtime.settings import RealtimeSettings
from antiphon.server.tasks import until_first
from antiphon.server.transport.json_fields import JsonFields, parse
from antiphon.server.transport.sockets import as_json

ID_CHARACTERS = 256
METADATA_CHARACTERS = 2**14


class ClientEvents:
    """Handles a client's events. Each `on_` method takes the event of that name."""

    nothing_to_cancel: ClassVar[str] = "response_cancel_not_active"
    event_types: ClassVar[frozenset[str]] = frozenset(
        {
            "session.update",
            *(f"input_audio_buffer.{verb}" for verb in ("append", "commit", "clear")),
            *(f"conversation.item.{verb}" for verb in ("create", "truncate", "delete", "retrieve")),
            *(f"response.{verb}" for verb in ("create", "cancel")),
        }
    )

    def __init__(self, out: ServerEvents) -> None:
        self.id = new_id("sess")
        self.out, self.outbox, self.session = out, out.outbox, out.session
        self.model = out.settings.model
        self.closed = False
        self._input = MODEL_INPUTS[self.model.kind](out)
        self._buffer = bytearray()  # manual turns: the audio since the last commit
        self._past_calls: deque[str] = deque(maxlen=KEPT_ITEMS)  # history, as a client replays it on a reconnect

    @property
    def settings(self) -> RealtimeSettings:
        return self.out.settings

    def report(self) -> Json:
        flat = isinstance(self.outbox, BetaOutbox)
        return {"id": self.id} | self.settings.report(flat, self.outbox.socket.worker.config.instructions)

    async def run(self) -> None:
        await self.outbox.flush()
        await until_first(self._listen(), self.out.run())

    async def _listen(self) -> None:
        while not self.closed:
            event_id, emitted = None, self.outbox.emitted
            try:
                event = await self.outbox.socket.receive()
                emitted, event_id = self.outbox.emitted, event.text("event_id", ID_CHARACTERS)
                kind = event.required("type", event.text("type", ID_CHARACTERS))
                if kind not in self.event_types:
                    raise ProtocolError("unknown_event", f"there is no event of the type {kind!r}")
                await getattr(self, f"on_{kind.replace('.', '_')}")(event)
            except (Idle, TooFast):
                raise
            except Closed:  # the session's last events are on their way, and say why
                continue
            except AntiphonError as error:
                self.out.refuse(error, event_id)
            if self.outbox.emitted != emitted:  # audio is still taken from a client that is slow to read
                await self.outbox.flush()

    async def on_session_update(self, event: JsonFields) -> None:
        await self._change(await self._updated(event.object("session")))
        self.outbox.emit("session.updated", session=self.report())

    async def on_input_audio_buffer_append(self, event: JsonFields) -> None:
        data = event.required("audio", event.binary("audio"))
        if not self.settings.manual:
            await self._input.hear(data)
        elif self.settings.input.seconds(len(self._buffer) + len(data)) > (most := self.model.limits.input_seconds):
            raise QueueFull(f"the input buffer holds at most {most:g} s (limit: input_seconds)")
        else:
            self._buffer += data

    async def on_input_audio_buffer_commit(self, event: JsonFields) -> None:
        settings = self.settings
        data, self._buffer = bytes(self._buffer), bytearray()
        await self._input.commit(data)
        if settings.manual or not (settings.detects or self.out.speech_id):  # or else the model reports the end itself
            self.out.commit_item(new_id("item"), transcribed=settings.manual and self.model.transcribes)

    async def on_input_audio_buffer_clear(self, event: JsonFields) -> None:
        self._buffer.clear()
        if not self.settings.manual:
            self.session.note(EndSpeech(keep=False))
        self.outbox.emit("input_audio_buffer.cleared")

    async def on_conversation_item_create(self, event: JsonFields) -> None:
        given, after = event.object("item"), event.text("previous_item_id", ID_CHARACTERS)
        item_id = given.text("id", ID_CHARACTERS) or new_id("item")
        if item_id in self.out.items.known:
            raise ProtocolError("item_create_duplicate_item_id", f"there is already an item {item_id!r}")
        kind = given.choice("type", ("message", "function_call", "function_call_output")) or "message"
        items = self.out.items
        note = AddItem(items.key(item_id), "", "", items.place(after))
        if kind == "message":
            item, key = await self._take_message(item_id, given, note)
        else:
            item, key = self._take_tool_item(new_item(item_id, kind), given, note)
        items.add(item, after, key)
        items.finish(item)

    async def on_conversation_item_truncate(self, event: JsonFields) -> None:
        item_id = event.required("item_id", event.text("item_id", ID_CHARACTERS))
        asked = event.required("audio_end_ms", event.number("audio_end_ms")) / 1000
        seconds = self._truncate(reply, asked) if (reply := self._reply_of(item_id)) else 0.0
        self.outbox.emit(
            "conversation.item.truncated", item_id=item_id, content_index=0, audio_end_ms=round(seconds * 1000)
        )

    async def on_conversation_item_delete(self, event: JsonFields) -> None:
        item_id = event.required("item_id", event.text("item_id", ID_CHARACTERS))
        if reply := self._reply_of(item_id):
            self._truncate(reply, 0.0)
        self._input.delete(self.out.items.key(item_id))
        self.out.items.forget(item_id)
        self.outbox.emit("conversation.item.deleted", item_id=item_id)

    async def on_conversation_item_retrieve(self, event: JsonFields) -> None:
        if not (item := self.out.items.known.get(item_id := event.text("item_id", ID_CHARACTERS) or "")):
            raise ProtocolError("item_retrieve_invalid_item_id", f"there is no item {item_id!r}")
        self.outbox.emit("conversation.item.retrieved", item=item)

    async def on_response_create(self, event: JsonFields) -> None:
        given = event.object("response")
        metadata = given.object("metadata").values or None
        if len(as_json(metadata)) > METADATA_CHARACTERS:
            raise InvalidInput(f"response.metadata may have at most {METADATA_CHARACTERS:,} characters")
        await self._input.respond(given, metadata)

    async def on_response_cancel(self, event: JsonFields) -> None:
        out, named = self.out, event.text("response_id", ID_CHARACTERS)
        active = out.reply and out.reply.id == named if named else out.reply or out.requested or out.expecting
        if not active:
            raise ProtocolError(self.nothing_to_cancel, "Cancellation failed: no such response is in progress")
        self._cancel()

    async def _updated(self, session: JsonFields) -> RealtimeSettings:
        return await self.settings.updated(session)

    async def _change(self, wanted: RealtimeSettings) -> None:
        await self._input.change(wanted)
        if self._buffer and not wanted.manual:
            data, self._buffer = bytes(self._buffer), bytearray()
            await self._input.hear(data)

    async def _take_message(self, item_id: str, given: JsonFields, note: AddItem) -> tuple[Json, str]:
        """Gives a message to the model. Returns it as an item, and its key. `note` has its usual key, and its place."""
        role = given.required("role", given.choice("role", ("user", "assistant", "system")))
        text, pictures = message_text(given, self.model.limits.input_characters), message_pictures(given)
        if pictures and role != "user":
            raise InvalidInput("only a user's message may hold pictures")
        await self._input.show(pictures)
        written: Json = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        others: list[Json] = [{"type": "input_image"} for _ in pictures]
        item, note = new_item(item_id, role=role), replace(note, role=role, text=text)
        if role == "system" and AddItem not in self.model.notes:
            joined = f"{self.report()['instructions'] or ''}\n\n{text}".strip()
            await self._change(await self.settings.updated(JsonFields({"instructions": joined})))
        elif role != "user":
            self._input.add_item(note)
        elif await self._input.add_message(note, b"".join(p.binary("audio") or b"" for p in given.objects("content"))):
            others.append({"type": "input_audio", "transcript": None})
            if self.settings.manual and self.model.transcribes:
                note = replace(note, key=self.out.await_transcript(item))
        item["content"] = [written, *others] if text or not others else others
        return item, note.key

    def _take_tool_item(self, item: Json, given: JsonFields, note: AddItem) -> tuple[Json, str]:
        """Gives the model a tool's output, or an earlier call that the client replays. As for `_take_message`."""
        is_call = item["type"] == "function_call"
        for name in ("call_id", "name", "arguments") if is_call else ("call_id", "output"):
            most = ID_CHARACTERS if name in ("call_id", "name") else self.model.limits.input_characters
            item[name] = given.required(name, given.text(name, most))
        note = replace(note, call_id=(call_id := item["call_id"]))
        if is_call:
            self._past_calls.append(call_id)
            self._input.add_item(replace(note, role="call", text=item["arguments"], name=item["name"]))
        elif call_id in self._past_calls:
            self._past_calls.remove(call_id)
            self._input.add_item(replace(note, role="tool", text=item["output"]))
        else:
            self._input.add_result(call_id, _parsed(item["output"], self.outbox.socket.worker.config.limits))
            return item, result_key(call_id)
        return item, note.key

    def _cancel(self) -> None:
        self.session.cancel()
        self.out.withdrawn = bool(self.out.reply or self.out.requested or self.out.expecting)
        self.out.end(Reason.CANCELLED, "client_cancelled")

    def _reply_of(self, item_id: str) -> Reply | None:
        return next((reply for reply in reversed(self.out.replies) if reply.item_id == item_id), None)

    def _truncate(self, reply: Reply, seconds: float) -> float:
        """Cuts a reply to the seconds played, and returns them, clamped. A reply that is still open ends."""
        if seconds < reply.seconds - 1e-3 or reply is self.out.reply:
            self.session.truncate(reply.number, seconds)
        if reply is self.out.reply:
            self._cancel()
        return min(seconds, reply.seconds)


def _parsed(output: str, limits: ServerLimits) -> object:
    """A tool's output as the JSON value that it most often holds, or else as the string that it is."""
    with suppress(InvalidInput, ValueError):
        parse(f'{{"output": {output}}}', limits)  # for its limits. Text that is not one value may pass it
        return json.loads(output)
    return output
