"""/api/chat: the protocol of Moshi and PersonaPlex. Each message is binary, and its first byte is its kind."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from starlette.websockets import WebSocket

from antiphon.audio import ogg_opus
from antiphon.audio.encoders import Resampler
from antiphon.scheduler.errors import Closed, InvalidInput, Unsupported
from antiphon.scheduler.events import Audio, Done, Text
from antiphon.scheduler.session import Kind
from antiphon.server.engine.interface import ModelInfo, Refused
from antiphon.server.engine.remote_session import RemoteSession
from antiphon.server.errors import TooLarge, Unavailable, message_of
from antiphon.server.protocols.voices import named_voice
from antiphon.server.tasks import until_first
from antiphon.server.transport.sockets import Socket, accepted

HANDSHAKE, AUDIO, TEXT, CONTROL, METADATA, ERROR, PING = (bytes([kind]) for kind in range(7))
MESSAGE_SECONDS = 60  # of audio: the limit on bytes would let in days
DECODE_BYTES = 2048  # at a time, with a turn for other sockets in between

# The pages of both projects always send these, so a model that lacks one ignores it.
_SAMPLING = {
    "text_temperature": ("temperature", float),
    "text_topk": ("top_k", int),
    "audio_temperature": ("audio_temperature", float),
    "audio_topk": ("audio_top_k", int),
}


async def converse(websocket: WebSocket) -> None:
    async with accepted(websocket, lambda error: ERROR + message_of(error).encode()) as socket:
        settings = _settings(socket.worker.engine.model, websocket.query_params)
        async with socket.worker.engine.open("moshi", live=True, **settings) as session:
            await socket.send(HANDSHAKE)
            await until_first(_listen(socket, session), _speak(socket, session))


def _settings(model: ModelInfo, query: Mapping[str, str]) -> dict[str, Any]:
    if model.kind is not Kind.FRAME:
        route = "/v1/audio/speech" if model.kind is Kind.SPEECH else "/v1/realtime"
        raise Unsupported(f"/api/chat serves models that answer every frame, and {model.name} does not: use {route}")
    for name, setting in (("text_prompt", "instructions"), ("voice_prompt", "voice")):
        if query.get(name) and setting not in model.settings:
            raise Unsupported(f"{model.name} takes no {name}")
    seed = _number(query, "seed" if "seed" in query else "text_seed", int)
    settings = {"instructions": query.get("text_prompt"), "voice": named_voice(model, query.get("voice_prompt"))}
    settings |= {setting: _number(query, name, kind) for name, (setting, kind) in _SAMPLING.items()}
    return {"seed": None if seed == -1 else seed} | {
        name: settings[name] for name in settings.keys() & model.settings.keys()
    }


def _number(query: Mapping[str, str], name: str, kind: type) -> Any:
    try:
        return kind(query[name]) if query.get(name) else None
    except ValueError:
        raise InvalidInput(
            f"{name} must be a {'whole number' if kind is int else 'number'}, not {query[name]!r}"
        ) from None


async def _listen(socket: Socket, session: RemoteSession) -> None:
    """Feeds the client's audio to the session. A fault in it ends the call, as the stream cannot be resumed."""
    reader = ogg_opus.Reader()
    while True:
        message = await socket.receive_raw()
        if isinstance(message, str) or message[:1] not in (AUDIO, HANDSHAKE, CONTROL, METADATA, PING):
            await socket.refuse(Unsupported("a message must be binary, and hold the byte 1 and then Ogg Opus"))
        elif message[:1] == AUDIO:
            seconds = 0.0
            for start in range(1, len(message), DECODE_BYTES):
                if start > 1:
                    await asyncio.sleep(0)
                for samples in reader.push(message[start : start + DECODE_BYTES]):
                    if (seconds := seconds + len(samples) / ogg_opus.RATE) > MESSAGE_SECONDS:
                        raise TooLarge(f"a message may hold at most {MESSAGE_SECONDS} s of audio")
                    with suppress(Closed):  # its Done is on the way, and says why
                        await session.send_audio(samples, ogg_opus.RATE)


async def _speak(socket: Socket, session: RemoteSession) -> None:
    resampler, writer = Resampler(ogg_opus.RATE), ogg_opus.Writer()
    async for event in session:
        match event:
            case Audio():
                samples = resampler.convert(event.samples, event.rate)
                if len(samples) and (pages := writer.push(samples)):
                    await socket.send(AUDIO + pages)
            case Text():
                await socket.send(TEXT + event.text.encode())
            case Refused() | Done():  # the protocol has no end but the client's leaving
                raise event.error or Unavailable("the server is shutting down")
