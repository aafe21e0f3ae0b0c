"""The client's half of a conversation: the protocol's events as input to the session."""

from collections import deque
from dataclasses import replace
from typing import ClassVar

from antiphon.model_defs.base.notes import AddItem, EndSpeech, result_key
from antiphon.scheduler.errors import AntiphonError, Closed, ContextFull, InvalidInput, QueueFull
from antiphon.server.errors import ProtocolError, TooFast
from antiphon.server.protocols.outbox import Json, new_id
from antiphon.server.protocols.realtime.items import KEPT_ITEMS, message_pictures, message_text, new_item
from antiphon.server.protocols.realtime.model_input import MODEL_INPUTS
from antiphon.server.protocols.realtime.outbox import BetaOutbox
from antiphon.server.protocols.realtime.reply import Reply
from antiphon.server.protocols.realtime.server_events import ServerEvents
from antiphon.server.protocols.realtime.settings import RealtimeSettings
from antiphon.server.protocols.tools import tool_result
from antiphon.server.tasks import until_first
from antiphon.server.transport.json_fields import NAME_CHARACTERS, JsonFields
from antiphon.server.transport.sockets import Append, Socket

METADATA_BYTES = 2**14
SILENT_CALLER = "(The caller has said nothing for a while.)"  # stands in for the user after `idle_timeout_ms`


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
        self.id = out.outbox.socket.worker.peers.new_id("sess")
        self.out, self.outbox, self.session = out, out.outbox, out.session
        self.model = out.settings.model
        self.closed = False
        self._input = MODEL_INPUTS[self.model.kind](out)
        self._buffer = bytearray()  # manual turns: the audio since the last commit
        self._past_calls: deque[str] = deque(maxlen=KEPT_ITEMS)  # history, as a client replays it on a reconnect
        self._quiet_seconds = 0.0  # of the caller's audio, since either side last spoke
        self._account = self.outbox.socket.worker.ledger.account(self._give_way)
        self._handlers = {kind: getattr(type(self), f"on_{kind.replace('.', '_')}") for kind in self.event_types}

    @property
    def settings(self) -> RealtimeSettings:
        return self.out.settings

    def report(self) -> Json:
        flat = isinstance(self.outbox, BetaOutbox)
        return {"id": self.id} | self.settings.report(flat, self.outbox.socket.worker.config.instructions)

    async def run(self) -> None:
        await self.outbox.flush()
        with self.outbox.socket.taking_audio("input_audio_buffer.append", self._hear_now):
            await until_first(self.listen(self.outbox.socket), self.out.run())

    async def listen(self, socket: Socket) -> None:
        while not self.closed:
            await self._take_next(socket)

    async def _take_next(self, socket: Socket) -> None:
        event_id, emitted = None, self.outbox.emitted
        try:
            event = await socket.receive()
            emitted, event_id = self.outbox.emitted, event.text("event_id")
            await self._handle(event)
        except Closed:  # the session's last events are on their way, and say why
            return
        except AntiphonError as error:
            if socket.wire.has_failed or isinstance(error, TooFast):
                raise
            self.out.refuse(error, event_id)
        if self.outbox.emitted != emitted:  # audio is still taken from a client that is slow to read
            self._count_memory()
            await socket.drain()

    async def _handle(self, event: JsonFields) -> None:
        if not (handler := self._handlers.get(kind := event.required("type", event.text("type")))):
            raise ProtocolError("unknown_event", f"there is no event of the type {kind!r}")
        await handler(self, event)

    async def on_session_update(self, event: JsonFields) -> None:
        wanted = await self._updated(event.object("session"))
        try:
            await self._change(wanted)
        except (InvalidInput, ContextFull):
            if wanted.tools == self.settings.tools:
                raise
            # The tools may be the cause. Without the rest, such as its audio format, the call would be deaf.
            await self._change(replace(wanted, tools=self.settings.tools, tool_choice=self.settings.tool_choice))
            self.outbox.emit("session.updated", session=self.report())
            raise
        self.outbox.emit("session.updated", session=self.report())

    async def on_input_audio_buffer_append(self, event: JsonFields) -> None:
        await self.hear(event.required("audio", event.binary("audio")))

    def _hear_now(self, event: Append) -> bool:
        settings = self.out.settings
        encoding, rate = settings.input
        usual = event.format in (None, encoding) and event.sample_rate_hz in (None, rate)
        return usual and not (settings.manual or settings.idle_seconds) and self._input.hear_now(event.audio)

    async def hear(self, data: bytes) -> None:
        settings = self.out.settings
        if not settings.manual:
            await self._input.hear(data)
            if settings.idle_seconds:
                await self._watch_silence(settings.input.seconds(len(data)), settings.idle_seconds)
        elif settings.input.seconds(len(self._buffer) + len(data)) > (most := self.model.limits.input_seconds):
            raise QueueFull(f"the input buffer holds at most {most:g} s (limit: input_seconds)")
        else:
            if not self._buffer:
                self.session.expect_input()
            self._buffer += data
            self._count_memory()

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
        given, after = event.object("item"), event.text("previous_item_id")
        item_id = given.text("id") or new_id("item")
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
        item_id = event.required("item_id", event.text("item_id"))
        asked = event.required("audio_end_ms", event.number("audio_end_ms")) / 1000
        seconds = self._truncate(reply, asked) if (reply := self._reply_of(item_id)) else 0.0
        self.outbox.emit(
            "conversation.item.truncated", item_id=item_id, content_index=0, audio_end_ms=round(seconds * 1000)
        )

    async def on_conversation_item_delete(self, event: JsonFields) -> None:
        item_id = event.required("item_id", event.text("item_id"))
        if reply := self._reply_of(item_id):
            self._truncate(reply, 0.0)
        self._input.delete(self.out.items.key(item_id))
        self.out.items.forget(item_id)
        self.outbox.emit("conversation.item.deleted", item_id=item_id)

    async def on_conversation_item_retrieve(self, event: JsonFields) -> None:
        if not (item := self.out.items.known.get(item_id := event.text("item_id") or "")):
            raise ProtocolError("item_retrieve_invalid_item_id", f"there is no item {item_id!r}")
        self.outbox.emit("conversation.item.retrieved", item=item)

    async def on_response_create(self, event: JsonFields) -> None:
        given = event.object("response")
        given.value("metadata", METADATA_BYTES)
        metadata = given.object("metadata").values or None
        await self._input.respond(given, metadata)

    async def on_response_cancel(self, event: JsonFields) -> None:
        out, named = self.out, event.text("response_id")
        active = out.reply and out.reply.id == named if named else out.reply or out.requested or out.expecting
        if not active:
            raise ProtocolError(self.nothing_to_cancel, "Cancellation failed: no such response is in progress")
        self.out.cancel()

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
        text, pictures = message_text(given, self.model.limits.input_characters), message_pictures(given, self.model)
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
            most = NAME_CHARACTERS if name in ("call_id", "name") else self.model.limits.input_characters
            item[name] = given.required(name, given.text(name, most))
        note = replace(note, call_id=(call_id := item["call_id"]))
        if is_call:
            self._past_calls.append(call_id)
            self._input.add_item(replace(note, role="call", text=item["arguments"], name=item["name"]))
        elif call_id in self._past_calls:
            self._past_calls.remove(call_id)
            self._input.add_item(replace(note, role="tool", text=item["output"]))
        else:
            self._input.add_result(call_id, tool_result(item["output"], self.outbox.socket.worker.config.limits))
            return item, result_key(call_id)
        return item, note.key

    async def _watch_silence(self, seconds: float, patience: float) -> None:
        """Counts the caller's audio while neither side speaks, and has the model speak up after `patience`."""
        out = self.out
        busy = out.reply or out.requested or out.expecting or out.speech_id or self.session.playing
        self._quiet_seconds = 0.0 if busy else self._quiet_seconds + seconds
        if self._quiet_seconds >= patience:
            item_id, end_ms = new_id("item"), round(self.session.heard_seconds * 1000)
            start_ms, self._quiet_seconds = max(0, end_ms - round(self._quiet_seconds * 1000)), 0.0
            self.outbox.emit(
                "input_audio_buffer.timeout_triggered", item_id=item_id, audio_start_ms=start_ms, audio_end_ms=end_ms
            )
            out.commit_item(item_id, transcribed=False)
            if self.settings.detection.respond:
                await self._input.respond(JsonFields({"input": [{"content": [{"text": SILENT_CALLER}]}]}), None)

    def _count_memory(self) -> None:
        self._account.set(len(self._buffer) + self.out.items.held_bytes + self.settings.held_bytes)

    def _give_way(self, error: AntiphonError) -> None:
        self._buffer = bytearray()
        self.outbox.socket.wire.fail(error)

    def _reply_of(self, item_id: str) -> Reply | None:
        return next((reply for reply in reversed(self.out.replies) if reply.item_id == item_id), None)

    def _truncate(self, reply: Reply, seconds: float) -> float:
        """Cuts a reply to the seconds played, and returns them, clamped. A reply that is still open ends."""
        self.out.cut(reply, seconds)
        if reply is self.out.reply:
            self.out.cancel()
        return min(seconds, reply.seconds)
