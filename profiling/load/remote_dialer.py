"""Calls to a server: ours, vllm-omni's, Moshi's, or any Live server. Only what those also understand is sent."""

import json
import os
import urllib.request
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any
from urllib.parse import urlencode, urlsplit

import numpy as np
import pybase64
from prometheus_client.parser import text_string_to_metric_families
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from antiphon.audio import ogg_opus
from antiphon.audio.encoders import Resampler
from antiphon.audio.files import pcm16
from antiphon.audio.intake import to_mono
from antiphon.model_defs.registry import MODELS, find_model
from antiphon.profiling.load.dialers import Call, Dial, Dialer, Input
from antiphon.scheduler.errors import AntiphonError, AtCapacity, InvalidInput
from antiphon.scheduler.events import Audio, Event, Reason, ResponseEnd, Text
from antiphon.scheduler.session import Kind

RATE = 24_000  # of what every one of these protocols sends back
PATIENCE_SECONDS = 60
LIVE_PAUSE_SECONDS = 0.8  # of silence, after which Live's stock clients take a reply to have ended

_MOSHI, _LIVE = "/api/chat", "/v1/live/sessions"
_REASONS = {"completed": Reason.COMPLETE, "incomplete": Reason.CAPPED, "cancelled": Reason.CANCELLED}
_TEXTS = ("response.output_audio_transcript.delta", "response.output_text.delta")


class Remote(Dialer):
    """Calls a server, in the protocol of /api/chat or /v1/live/sessions if the URL ends so. `model` is a fallback."""

    def __init__(self, url: str, model: str, api_key: str | None = None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https", "ws", "wss") or not parts.netloc:
            raise InvalidInput(f"--url must be like http://127.0.0.1:8000, not {url!r}")
        secure = "s" if parts.scheme in ("https", "wss") else ""
        path = parts.path.rstrip("/")
        self._moshi, self._live = path.endswith(_MOSHI), path.endswith(_LIVE)
        root = parts.netloc + path.removesuffix(_MOSHI).removesuffix(_LIVE).removesuffix("/v1")
        self._base = f"ws{secure}://{root}"
        key = api_key or os.environ.get("ANTIPHON_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            served = json.loads(self._get("/v1/models"))["data"][0]
        except (OSError, ValueError, LookupError, TypeError) as error:
            if not (self._moshi or self._live):  # whose servers need not have that route
                raise InvalidInput(f"cannot ask {url} for its model: {error}") from error
            served = {"id": model if self._live or find_model(model).kind is Kind.FRAME else "moshi"}
        self._id = served["id"]
        # Only a built-in name is taken from the server: any other would name a module to import.
        super().__init__(self._id if self._id in MODELS else model, bool(served.get("generated")))

    @asynccontextmanager
    async def call(self, dial: Dial) -> AsyncIterator[Call]:
        if self._moshi:
            path, begin = f"{_MOSHI}?" + urlencode({"text_prompt": "", "voice_prompt": "NATF2.pt"}), self._chat
        elif self._live:
            path, begin = _LIVE, self._live_session
        elif self.model.kind is Kind.SPEECH:
            path, begin = "/v1/audio/speech/stream", self._speech
        else:
            path, begin = "/v1/realtime?" + urlencode({"duplex": 1, "model": self._id, "autostart": 0}), self._duplex
        try:
            async with connect(
                self._base + path,
                additional_headers=self._headers,
                compression=None,
                max_size=None,
                open_timeout=PATIENCE_SECONDS,
            ) as socket:
                try:
                    yield await begin(socket, dial)
                finally:
                    with suppress(ConnectionClosed):
                        if begin == self._duplex:  # or its room would be kept for a resume
                            await socket.send('{"type": "session.close"}')
                            async for _ in socket:
                                pass
        except (OSError, WebSocketException) as error:
            raise AntiphonError(f"the call to {self._base} failed: {error or type(error).__name__}") from error

    @contextmanager
    def ticks(self) -> Iterator[list[float]]:
        """The batches' times, from our server's histogram, so each is its bucket's upper bound."""
        before, ticks = self._ticks_up_to(), list[float]()
        yield ticks
        for bound, batches in sorted((self._ticks_up_to() - before).items()):
            ticks += [bound] * (batches - len(ticks))

    def _ticks_up_to(self) -> Counter[float]:
        counts = Counter[float]()
        with suppress(OSError, ValueError):
            for family in text_string_to_metric_families(self._get("/metrics")):
                for sample in family.samples:
                    if sample.name == "antiphon_tick_seconds_bucket":
                        counts[float(sample.labels["le"])] += round(sample.value)
        return counts

    def _get(self, path: str) -> str:
        request = urllib.request.Request(f"http{self._base.removeprefix('ws')}{path}", headers=self._headers)
        with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as response:
            return str(response.read().decode())

    async def _duplex(self, socket: ClientConnection, dial: Dial) -> Call:
        session: dict[str, Any] = {"model": self._id, "modalities": ["audio", "text"], "turn_detection": None}
        session |= {"input_audio_format": "pcm16", "sample_rate_hz": self.model.input_rate, "seed": dial.seed}
        session["extra_body"] = {"auto_response": True} | ({"duplex_initial_user_text": dial.text} if dial.text else {})
        if dial.instructions:
            session["instructions"] = dial.instructions
        if dial.voice:
            session["ref_audio"] = "data:audio/wav;base64," + pybase64.b64encode_as_string(dial.voice.read_bytes())
        await socket.send(json.dumps({"type": "session.update", "session": session}))
        while _checked(await socket.recv())["type"] != "session.updated":
            pass

        async def send(piece: Input) -> None:
            if isinstance(piece, str):
                item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": piece}]}
                await socket.send(json.dumps({"type": "conversation.item.create", "item": item}))
                await socket.send('{"type": "response.create"}')
            else:
                assert isinstance(piece, np.ndarray)
                audio = pybase64.b64encode_as_string(pcm16(piece).tobytes())
                await socket.send(f'{{"type": "input_audio_buffer.append", "audio": "{audio}"}}')

        async def events() -> AsyncIterator[Event]:
            async for message in socket:
                event = _checked(message)
                if (number := event.get("server_event_seq", 1)) % 64 == 0:
                    await socket.send(f'{{"type": "session.event_ack", "server_event_seq": {number}}}')
                if event["type"] == "response.output_audio.delta":
                    yield _audio(pybase64.b64decode(event["delta"], validate=True), event.get("sample_rate_hz", RATE))
                elif event["type"] in _TEXTS:
                    yield Text(event["delta"])
                elif event["type"] == "response.done":
                    yield ResponseEnd(_REASONS.get(event["response"].get("status"), Reason.ERROR))

        return Call(send, events())

    async def _live_session(self, socket: ClientConnection, dial: Dial) -> Call:
        session = {"model": self._id, "instructions": dial.instructions}
        await socket.send(json.dumps({"type": "session.start", "session": session}))
        while _checked(await socket.recv())["type"] != "session.started":
            pass
        resampler = Resampler(RATE)

        async def send(piece: Input) -> None:
            if isinstance(piece, str):
                event = {"type": "session.commentary.append", "content": piece, "delegation_id": None}
                return await socket.send(json.dumps(event))
            assert isinstance(piece, np.ndarray)
            samples = piece if self.model.input_rate == RATE else resampler.convert(piece, self.model.input_rate)
            audio = pybase64.b64encode_as_string(pcm16(samples).tobytes())
            return await socket.send(f'{{"type": "session.input_audio.append", "audio": "{audio}"}}')

        async def events() -> AsyncIterator[Event]:
            """A frame model's whole stream. Of a turn model's, only the sound, so that silence in a reply is a gap."""
            quiet: float | None = None  # since the last sound of a reply
            async for message in socket:
                if (event := _checked(message))["type"] != "session.output_audio.delta":
                    continue
                audio = _audio(pybase64.b64decode(event["delta"], validate=True), RATE)
                if self.model.kind is Kind.FRAME or audio.samples.any():
                    quiet = 0.0
                    yield audio
                elif quiet is not None and (quiet := quiet + len(audio.samples) / RATE) >= LIVE_PAUSE_SECONDS:
                    quiet = None
                    yield ResponseEnd(Reason.COMPLETE)

        return Call(send, events())

    async def _speech(self, socket: ClientConnection, dial: Dial) -> Call:
        config = {"model": self._id, "response_format": "pcm", "stream_audio": True, "seed": dial.seed}
        await socket.send(json.dumps({"type": "session.config", **config}))

        async def send(piece: Input) -> None:
            await socket.send(json.dumps({"type": "input.text", "text": piece}))
            await socket.send('{"type": "input.done"}')

        async def events() -> AsyncIterator[Event]:
            rate = RATE
            async for message in socket:
                if isinstance(message, bytes):
                    yield _audio(message, rate)
                elif (event := _checked(message))["type"] == "session.done":
                    yield ResponseEnd(Reason.COMPLETE)
                else:
                    rate = event.get("sample_rate", rate)

        if dial.text:
            await send(dial.text)
        return Call(send, events())

    async def _chat(self, socket: ClientConnection, dial: Dial) -> Call:
        writer, reader = ogg_opus.Writer(), ogg_opus.Reader()
        if (handshake := await socket.recv(decode=False))[:1] != b"\0":
            refusal = handshake[1:].decode(errors="replace")
            raise AtCapacity(refusal) if "(limit: " in refusal else AntiphonError(refusal)

        async def send(piece: Input) -> None:
            assert isinstance(piece, np.ndarray)
            await socket.send(b"\1" + writer.push(piece))

        async def events() -> AsyncIterator[Event]:
            while True:
                message = await socket.recv(decode=False)
                if message[:1] == b"\1" and (packets := list(reader.push(message[1:]))):
                    yield Audio(np.concatenate(packets), RATE)
                elif message[:1] == b"\2":
                    yield Text(message[1:].decode(errors="replace"))

        return Call(send, events())


def _checked(message: str | bytes) -> dict[str, Any]:
    event: dict[str, Any] = json.loads(message)
    if event["type"] == "error":
        error = event["error"] if isinstance(event.get("error"), dict) else event
        raise (AtCapacity if error.get("code") == "resource_exhausted" else AntiphonError)(error.get("message"))
    return event


def _audio(data: bytes, rate: int) -> Audio:
    return Audio(to_mono(np.frombuffer(data, "<i2")), rate)
