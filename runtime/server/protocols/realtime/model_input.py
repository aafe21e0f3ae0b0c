"""How a Realtime client's input reaches the model. There is one class for each kind of model."""

import re
from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import count

from antiphon.model_defs.base.notes import AddItem, Aside, DeleteItem, EndSpeech, Listen, Watch
from antiphon.scheduler.errors import InvalidInput, QueueFull, Unsupported
from antiphon.scheduler.events import Reason
from antiphon.scheduler.session import Kind
from antiphon.server.errors import ProtocolError
from antiphon.server.protocols.outbox import Json
from antiphon.server.protocols.pcm import Decoder
from antiphon.server.protocols.realtime.items import message_pictures, message_text
from antiphon.server.protocols.realtime.reply import ResponseOptions
from antiphon.server.protocols.realtime.server_events import ServerEvents
from antiphon.server.protocols.realtime.settings import RealtimeSettings
from antiphon.server.transport.json_fields import JsonFields

GREETING = "Hello."  # stands in for the user when a client asks the model to speak first
MOST_PICTURES = 4  # in one event
MOST_REQUESTED = 256  # responses that have not begun

_READ_ALOUD = re.compile(r"[^.]{0,100}\bverbatim\b", re.IGNORECASE)  # the order that the Agents SDK's voice gives
EMPTY_COMMIT = "input_audio_buffer_commit_empty", "the input buffer holds no audio"


class ModelInput(ABC):
    """The audio, text and settings on their way to one session."""

    def __init__(self, out: ServerEvents) -> None:
        self._out, self._session, self._model = out, out.session, out.settings.model
        self._applied = out.settings  # what the engine has. It differs while one response has settings of its own
        self._decoder = Decoder()
        self._unanswered = False  # the user has added something since the last response was asked for
        self._tags = count()
        self._session.note(Watch(out.settings.detection))

    @abstractmethod
    async def respond(self, response: JsonFields, metadata: Json | None) -> None:
        """Acts on a `response.create`."""

    async def change(self, wanted: RealtimeSettings) -> None:
        """Applies new settings. When it is too late for the model to change, only those of the wire do."""
        if not await self._apply(wanted):
            wanted = replace(replace(self._out.settings, detection=wanted.detection), **wanted.wire_settings())
            if self._model.revises:  # only the seed was too late
                await self._apply(wanted)
        if wanted.detection != self._out.settings.detection:
            self._session.note(Watch(wanted.detection), flush=False)
        self._out.settings = wanted

    async def hear(self, data: bytes) -> None:
        encoding, rate = self._out.settings.input
        await self._session.send_audio(self._decoder.decode(data, encoding), rate)

    def hear_now(self, data: bytes) -> bool:
        form = self._out.settings.input
        if taken := self._session.takes_now(form.seconds(len(data))):
            self._session.send_audio_now(self._decoder.decode(data, form.encoding), form.rate)
        return taken

    async def show(self, files: list[bytes]) -> None:
        """Shows the model these pictures, or none if any of them is refused."""
        if len(files) > MOST_PICTURES:
            raise InvalidInput(f"an event may hold at most {MOST_PICTURES} pictures, not {len(files)}")
        for pixels in [await self._session.read_picture(file) for file in files]:
            await self._session.show(pixels)

    async def commit(self, buffered: bytes) -> None:
        """Ends the caller's speech, after any audio that waited for this commit. It asks for no response."""
        await self._hear_to_the_end(buffered)

    async def add_message(self, message: AddItem, audio: bytes) -> bool:
        """Takes a user's message. Returns whether the model was given audio."""
        if audio:
            await self._hear_to_the_end(audio)
        return bool(audio)

    def add_item(self, item: AddItem) -> None:
        """Takes any item but a user's message, for the history."""
        self._session.note(item, flush=False)
        if item.after is None and item.role != "system":
            self._unanswered = item.role == "tool" and AddItem in self._model.notes

    def add_result(self, call_id: str, result: object) -> None:
        self._session.reply(call_id, result)
        self._unanswered = True

    def delete(self, key: str) -> None:
        self._session.note(DeleteItem(key), flush=False)

    def end_turn(self) -> None:  # noqa: B027
        """Has a model that waits for the end of a turn answer what it has heard."""

    async def _hear_to_the_end(self, data: bytes) -> None:
        if data:
            self._session.note(Listen(self._out.settings.input.seconds(len(data))))
            await self.hear(data)
        self._session.note(EndSpeech())
        self._unanswered = True

    async def _apply(self, wanted: RealtimeSettings) -> bool:
        if applied := wanted.same_options(self._applied) or await self._session.revise(**wanted.options()):
            self._applied = wanted
        return applied

    async def _read_response(self, response: JsonFields) -> tuple[RealtimeSettings, str, bool]:
        """A `response.create`'s settings, the text of its `input`, and whether it is outside the conversation."""
        if len(self._out.requested) >= MOST_REQUESTED:
            raise QueueFull(f"{MOST_REQUESTED} responses are already waiting")
        aside = response.choice("conversation", ("auto", "none")) == "none"
        most = self._model.limits.input_characters
        text = " ".join(filter(None, (message_text(item, most) for item in response.objects("input"))))
        if len(text) > most:
            raise QueueFull(f"{response.path('input')} may hold at most {most:,} characters (limit: input_characters)")
        settings = await self._out.settings.updated(response)
        await self.show([file for item in response.objects("input") for file in message_pictures(item, self._model)])
        return settings, text, aside

    def _ask(self, text: str, settings: RealtimeSettings, metadata: Json | None, aside: bool) -> None:
        if text:
            self._session.send_text(text)
        self._session.ask(tag := next(self._tags))
        self._out.requested[tag] = ResponseOptions(settings.output, self._applied.audio, metadata, aside)
        self._unanswered &= aside


class FrameInput(ModelInput):
    """A frame model is always responding. It ignores text, which agents send to any model."""

    async def commit(self, buffered: bytes) -> None:
        await super().commit(buffered)
        self._session.commit()

    async def respond(self, response: JsonFields, metadata: Json | None) -> None:
        self._out.end(Reason.COMPLETE)
        self._out.begin(ResponseOptions.of(self._out.settings, metadata))


class SpeechInput(ModelInput):
    """A speech model reads aloud the text of the user's messages since its last response."""

    def __init__(self, out: ServerEvents) -> None:
        super().__init__(out)
        self._texts: list[str] = []

    async def commit(self, buffered: bytes) -> None:
        raise ProtocolError(*EMPTY_COMMIT)

    async def add_message(self, message: AddItem, audio: bytes) -> bool:
        if not (text := message.text):
            return await super().add_message(message, audio)
        joined_length = sum(map(len, self._texts)) + len(self._texts) + len(text)
        if joined_length > (most := self._model.limits.input_characters):
            raise QueueFull(f"at most {most:,} characters may wait for a response (limit: input_characters)")
        self._texts.append(text)
        self._session.expect_input()
        return False

    async def respond(self, response: JsonFields, metadata: Json | None) -> None:
        settings, text, aside = await self._read_response(response)
        if not await self._apply(settings):
            raise Unsupported("this model's settings cannot change until the response before this one is done")
        self._ask(text or " ".join(self._texts), settings, metadata, aside)
        if not text:  # only now, so that a refused request can be tried again
            self._texts = []


class TurnInput(ModelInput):
    """A turn model answers the user's speech and text, once the turn has ended."""

    async def commit(self, buffered: bytes) -> None:
        if self._out.settings.manual and not buffered:
            raise ProtocolError(*EMPTY_COMMIT)
        await super().commit(buffered)

    async def add_message(self, message: AddItem, audio: bytes) -> bool:
        if message.text and AddItem in self._model.notes and not audio:
            self._session.note(message, flush=False)
        elif message.text:
            self._session.send_text(f" {message.text}" if self._unanswered else message.text)
        self._unanswered |= bool(message.text)
        return await super().add_message(message, audio)

    async def show(self, files: list[bytes]) -> None:
        await super().show(files)
        self._unanswered |= bool(files)

    def end_turn(self) -> None:
        self._session.commit()
        self._unanswered = False

    async def respond(self, response: JsonFields, metadata: Json | None) -> None:
        (settings, text, aside), own = await self._read_response(response), self._out.settings
        orders = response.text("instructions", self._model.limits.input_characters) or ""
        aside |= bool(text and settings.audio and Aside in self._model.notes and _READ_ALOUD.match(orders))
        if aside:
            if Aside not in self._model.notes:
                raise Unsupported(f"{self._model.name} cannot respond outside the conversation")
            if verbatim := bool(settings.audio and text):  # as clients that use Realtime for speech alone expect
                settings = replace(settings, instructions=own.instructions)
            note = Aside(self._items(response) if response.values.get("input") is not None else None, verbatim)
        elif not text and not self._unanswered and not self._after_the_user:  # so something must stand in for one
            text = orders.removeprefix(own.instructions or "").strip()
            if not text and all(item.get("role") == "system" for item in self._out.items.known.values()):
                text = GREETING
            settings = replace(settings, instructions=own.instructions)
        await self._apply(settings)
        if aside:
            self._session.note(note)
        self._ask("" if aside else text, settings, metadata, aside)
        if self._model.revises:
            await self._apply(own)
        else:  # what it began with holds for the rest of the call
            self._out.settings = replace(self._applied, **own.wire_settings())

    @property
    def _after_the_user(self) -> bool:
        """Whether the conversation ends in a user's item, as when a client has deleted the reply to have another."""
        items = self._out.items
        return AddItem in self._model.notes and items.known.get(items.last or "", {}).get("role") == "user"

    def _items(self, response: JsonFields) -> tuple[AddItem, ...]:
        """The messages of a response's `input`. One may refer to an item of the conversation."""
        items = []
        for item in response.objects("input"):
            if item.text("type") == "item_reference":
                if not (known := self._out.items.known.get(item.text("id") or "")):
                    raise InvalidInput(f"there is no item {item.text('id')!r}")
                item = JsonFields(known)
            role = item.choice("role", ("user", "assistant", "system")) or "user"
            items.append(AddItem("input", role, message_text(item, self._model.limits.input_characters)))
        return tuple(items)


MODEL_INPUTS: dict[Kind, type[ModelInput]] = {Kind.FRAME: FrameInput, Kind.SPEECH: SpeechInput, Kind.TURN: TurnInput}
