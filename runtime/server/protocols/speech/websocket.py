"""/v1/audio/speech/stream: vllm-omni's WebSocket for text that comes a little at a time.

An utterance is the text up to an `input.done`. It is spoken in pieces, each one request and one container.
"""

import asyncio
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Self

from starlette.websockets import WebSocket

from antiphon.audio.encoders import Format
from antiphon.model_defs.text.phrases import Phrase, Phraser
from antiphon.scheduler.errors import AntiphonError, Closed, InvalidInput, QueueFull, Unsupported
from antiphon.scheduler.events import Reason
from antiphon.server.engine.interface import ModelInfo
from antiphon.server.engine.remote_session import RemoteSession
from antiphon.server.errors import TooFast, Unavailable, code_of, message_of
from antiphon.server.protocols.speech.request import SpeechRequest, respond
from antiphon.server.tasks import until_first
from antiphon.server.transport.json_fields import JsonFields
from antiphon.server.transport.sockets import Socket, accepted

SPLIT_CHARACTERS = 128  # at a time, with a turn for other sockets in between
MOST_WAITING = 10_000

_TYPES = ("session.config", "input.text", "input.done", "input.cancel", "session.close")


@dataclass(frozen=True)
class _Config:
    request: SpeechRequest
    streams: bool
    split: str

    @classmethod
    def of(cls, model: ModelInfo, message: JsonFields) -> Self:
        request = SpeechRequest.of(model, message, Format.WAV, ("type", "stream_audio", "split_granularity"))
        split = message.choice("split_granularity", ("none", "sentence", "clause")) or "none"
        return cls(request, bool(message.flag("stream_audio")), split)

    def phraser(self) -> Phraser | None:
        return None if self.split == "none" else Phraser(eager=self.split == "clause", english=False)


@dataclass(slots=True)
class _Piece:
    place: dict[str, int]  # its two indices
    text: str = ""
    sent_bytes: int | None = None  # None before its `audio.start`
    cancelled: bool = False
    after: deque[dict[str, Any]] = field(default_factory=deque)  # the messages that wait for it


async def converse(websocket: WebSocket) -> None:
    async with accepted(websocket, _error) as socket:
        message = await socket.receive(opening=True)
        if message.text("type") != "session.config":
            raise InvalidInput("the first message must be session.config")
        config: _Config | None = _Config.of(socket.worker.engine.model, message)
        utterance = 0
        while config:
            async with socket.worker.engine.open("speech_stream", **config.request.settings, live=True) as session:
                stream = _Stream(socket, session, config, utterance)
                await until_first(stream.read(), stream.write())
                config, utterance = stream.next_config, stream.utterance


def _error(error: AntiphonError) -> dict[str, Any]:
    return {"type": "error", "message": message_of(error), "code": code_of(error)}


class _Stream:
    """The utterances under one `session.config`."""

    def __init__(self, socket: Socket, session: RemoteSession, config: _Config, utterance: int) -> None:
        self.utterance = utterance
        self.next_config: _Config | None = None
        self._socket, self._session, self._config = socket, session, config
        self._phraser = config.phraser()
        self._pieces: deque[_Piece] = deque()  # asked for, and not yet sent whole
        self._growing: _Piece | None = None  # the last of them, until its commit
        self._held = ""  # of an utterance that is neither split nor streamed
        self._sentences = self._characters = 0  # of this utterance
        self._ending = False  # because the client said so

    async def read(self) -> None:
        while not self._ending:
            try:
                await self._take(await self._socket.receive())
            except (InvalidInput, Unsupported, QueueFull, Closed) as error:
                await self._socket.refuse(error)
        self._session.finish()
        await asyncio.Future()  # the client's later messages are for the next config

    async def _take(self, message: JsonFields) -> None:
        model = self._socket.worker.engine.model
        match message.required("type", message.choice("type", _TYPES)):
            case "input.text":
                await self._add(message.required("text", message.text("text", math.inf)), model.limits.input_characters)
            case "input.done":
                await self._end_utterance()
            case "input.cancel":
                await self._cancel()
            case "session.config":
                if self._characters:
                    raise InvalidInput("session.config cannot change an utterance that has begun: send input.done")
                self.next_config, self._ending = _Config.of(model, message), True
            case "session.close":
                if self._characters:
                    await self._end_utterance()
                self._ending = True

    async def _add(self, text: str, most: int) -> None:
        if self._characters + len(text) > most:
            raise QueueFull(f"an utterance may have {most:,} characters (limit: input_characters): send input.done")
        if not self._characters:
            self._session.expect_input()
        self._characters += len(text)
        if self._phraser:
            for start in range(0, len(text), SPLIT_CHARACTERS):
                if start:
                    await asyncio.sleep(0)
                self._say_each(self._phraser.feed(text[start : start + SPLIT_CHARACTERS]))
        elif self._config.streams:
            self._say(text)
        else:
            self._held += text

    async def _end_utterance(self) -> None:
        self._say_each(self._phraser.flush() if self._phraser else [])
        self._say(self._held)
        self._commit()
        done = {"type": "session.done", "utterance_index": self.utterance, "total_sentences": self._sentences}
        self.utterance += 1
        self._held, self._sentences, self._characters = "", 0, 0
        await self._send_in_turn(done)

    async def _cancel(self) -> None:
        """Drops all that is not yet sent. An utterance that has begun ends, as by `input.done`."""
        self._commit()
        for piece in self._pieces:
            piece.cancelled = True
        if self._pieces:
            self._session.cancel()
        self._held, self._phraser = "", self._config.phraser()
        if self._characters:
            await self._end_utterance()
        await self._send_in_turn({"type": "input.cancelled"})

    async def _send_in_turn(self, message: dict[str, Any]) -> None:
        if not self._pieces:
            await self._socket.send(message)
        elif len(after := self._pieces[-1].after) < MOST_WAITING:
            after.append(message)
        else:
            raise TooFast(f"{MOST_WAITING:,} empty utterances and cancels are waiting behind one piece")

    def _say_each(self, phrases: list[Phrase]) -> None:
        for phrase in phrases:
            if phrase.spoken:  # alone, the middle of a <think> block would be read aloud
                self._say(phrase.text)
                self._commit()

    def _say(self, text: str) -> None:
        if text if self._growing else text.strip():
            self._session.send_text(text)
            if not self._growing:
                self._growing = _Piece({"utterance_index": self.utterance, "sentence_index": self._sentences})
                self._pieces.append(self._growing)
                self._sentences += 1
            self._growing.text += text

    def _commit(self) -> None:
        if self._growing:
            self._session.commit()
            self._growing = None

    async def write(self) -> None:
        try:
            while reason := await respond(self._session, self._config.request.encoder(), self._audio):
                await self._end_piece(error=False, reason=Reason.CANCELLED if self._pieces[0].cancelled else reason)
                while self._pieces[0].after:
                    await self._socket.send(self._pieces[0].after.popleft())
                self._pieces.popleft()
                if self._pieces and self._pieces[0].cancelled:
                    self._session.cancel()
        except AntiphonError:
            if self._pieces:
                await self._end_piece(error=True, reason="error")
            raise
        if not self._ending:
            raise Unavailable("the server is shutting down")

    async def _audio(self, data: bytes) -> None:
        piece = self._pieces[0]
        if data and not piece.cancelled:
            await self._start_piece()
            piece.sent_bytes = (piece.sent_bytes or 0) + len(data)
            await self._socket.send(data)

    async def _start_piece(self) -> None:
        piece, request = self._pieces[0], self._config.request
        if piece.sent_bytes is None:
            piece.sent_bytes = 0
            about = {"sentence_text": piece.text.strip(), "format": request.format, "sample_rate": request.rate}
            await self._socket.send({"type": "audio.start", **piece.place, **about})

    async def _end_piece(self, **outcome: object) -> None:
        await self._start_piece()  # a piece with no sound has not had its `audio.start`
        piece = self._pieces[0]
        await self._socket.send({"type": "audio.done", **piece.place, "total_bytes": piece.sent_bytes, **outcome})
