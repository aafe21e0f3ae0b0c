"""One short, well-behaved call in each protocol that a model has. Each raises if its answer is not whole."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx
import numpy as np
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed

from antiphon.audio import ogg_opus
from antiphon.audio.files import wav_header
from antiphon.audio.intake import to_mono
from antiphon.scheduler.errors import AntiphonError, AtCapacity
from antiphon.scheduler.session import Kind

RATE, FRAME_SAMPLES, FRAMES = 24_000, 1920, 6
TEXT = "The quick brown fox jumps over the lazy dog."

_SOUND = np.random.default_rng(0).integers(-9000, 9000, FRAMES * FRAME_SAMPLES).astype("<i2")
_AUDIO = base64.b64encode(_SOUND.tobytes()).decode()
_MESSAGE = {"role": "user", "content": [{"type": "input_text", "text": TEXT}]}

Json = dict[str, Any]
OneCall = Callable[[str, Kind], Awaitable[None]]


def calls_for(model: Json, webrtc: bool) -> dict[str, OneCall]:
    """The calls that a model can take, from its entry in /v1/models."""
    kind, reads, dictates = Kind[model["kind"].upper()], model["reads_aloud"], model["dictates"]
    offered: dict[str, tuple[bool, OneCall]] = {
        "realtime": (True, _realtime),
        "live": (kind is not Kind.SPEECH, _live),
        "webrtc": (webrtc, _webrtc),
        "moshi": (kind is Kind.FRAME, _moshi),
        "speech": (reads, _speech),
        "speech stream": (reads, _speech_stream),
        "transcription": (dictates, _transcription),
        "transcription session": (dictates, _transcription_session),
    }
    return {name: call for name, (takes, call) in offered.items() if takes}


@asynccontextmanager
async def _socket(url: str, path: str) -> AsyncIterator[ClientConnection]:
    async with connect(url.replace("http", "ws", 1) + path, proxy=None, compression=None, open_timeout=None) as socket:
        yield socket


async def _send(socket: ClientConnection, kind: str, **fields: Any) -> None:
    await socket.send(json.dumps({"type": kind, **fields}))


def _checked(event: Json) -> Json:
    if event.get("type", "error") == "error":
        error = event.get("error", event)
        raise (AtCapacity if error["code"] == "resource_exhausted" else AntiphonError)(error["message"])
    return event


async def _until(receive: Callable[[], Awaitable[str | bytes]], kind: str) -> int:
    """Reads up to an event of that kind. Returns the bytes of audio on the way."""
    size = 0
    while True:
        if isinstance(message := await receive(), bytes):
            size += len(message)
            continue
        if (event := _checked(json.loads(message)))["type"].endswith("output_audio.delta"):
            size += len(base64.b64decode(event["delta"]))
        if event["type"] == kind:
            return size


async def _post(url: str, path: str, **how: Any) -> httpx.Response:
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=None) as client:
        if (response := await client.post(url + path, **how)).is_error:
            _checked(response.json())
        return response


def _require(whole: object, what: str) -> None:
    if not whole:
        raise AntiphonError(f"it did not get {what}")


async def _realtime(url: str, kind: Kind) -> None:
    async with _socket(url, "/v1/realtime") as socket:
        await _until(socket.recv, "session.created")
        if kind is Kind.FRAME:
            await _send(socket, "input_audio_buffer.append", audio=_AUDIO)
            await _send(socket, "input_audio_buffer.commit")
        else:
            await _send(socket, "conversation.item.create", item=_MESSAGE)
            await _send(socket, "response.create")
        size = await _until(socket.recv, "response.done")
    _require(size == _SOUND.nbytes or kind is not Kind.FRAME, "a frame for each frame")


async def _live(url: str, kind: Kind) -> None:
    async with _socket(url, "/v1/live/sessions") as socket:
        await _send(socket, "session.start", session={"model": "any"})
        await _until(socket.recv, "session.started")
        await _send(socket, "session.input_audio.append", audio=_AUDIO)
        await _send(socket, "session.commentary.append", content=TEXT)
        size = 0
        while size < _SOUND.nbytes:
            size += await _until(socket.recv, "session.output_audio.delta")
        await _send(socket, "session.close")
        await _until(socket.recv, "session.closed")


async def _webrtc(url: str, kind: Kind) -> None:
    from aiortc import AudioStreamTrack, RTCConfiguration, RTCPeerConnection, RTCSessionDescription

    secret = (await _post(url, "/v1/realtime/client_secrets")).json()["value"]
    connection, events = RTCPeerConnection(RTCConfiguration(iceServers=[])), asyncio.Queue[str]()
    try:
        channel, microphone = connection.createDataChannel("oai-events"), connection.addTrack(AudioStreamTrack())
        channel.on("message", events.put_nowait)
        await connection.setLocalDescription(await connection.createOffer())
        headers = {"Authorization": f"Bearer {secret}", "Content-Type": "application/sdp"}
        answer = await _post(url, "/v1/realtime/calls", content=connection.localDescription.sdp, headers=headers)
        await connection.setRemoteDescription(RTCSessionDescription(answer.text, "answer"))
        await _until(events.get, "session.created")
        if kind is not Kind.FRAME:
            channel.send(json.dumps({"type": "response.create", "response": {"input": [_MESSAGE]}}))
        await _until(events.get, "output_audio_buffer.started")
        _require(microphone.track and await connection.getReceivers()[0].track.recv(), "audio")
        await _post(url, f"{answer.headers['location']}/hangup")
    finally:
        await connection.close()


async def _moshi(url: str, kind: Kind) -> None:
    async with _socket(url, "/api/chat") as socket:
        if (first := await socket.recv(decode=False))[:1] != b"\0":
            raise (AtCapacity if b"(limit: " in first else AntiphonError)(first[1:].decode())
        await socket.send(b"\1" + ogg_opus.Writer().push(to_mono(_SOUND)))
        reader, samples = ogg_opus.Reader(), 0
        while samples < (FRAMES - 1) * FRAME_SAMPLES:
            _require((message := await socket.recv(decode=False))[:1] in b"\1\2", f"audio, but {message!r}")
            samples += sum(map(len, reader.push(message[1:]))) if message[:1] == b"\1" else 0


async def _speech(url: str, kind: Kind) -> None:
    _require((await _post(url, "/v1/audio/speech", json={"input": TEXT, "stream": False})).content, "audio")


async def _speech_stream(url: str, kind: Kind) -> None:
    async with _socket(url, "/v1/audio/speech/stream") as socket:
        await _send(socket, "session.config")
        with suppress(ConnectionClosed):  # a refusal is still there to be read
            await _send(socket, "input.text", text=TEXT)
            await _send(socket, "input.done")
        _require(await _until(socket.recv, "session.done"), "audio")


async def _transcription(url: str, kind: Kind) -> None:
    file = wav_header(RATE, _SOUND.nbytes) + _SOUND.tobytes()
    answer = (await _post(url, "/v1/audio/transcriptions", files={"file": file})).json()
    _require(answer["usage"]["seconds"] == len(_SOUND) / RATE, "the recording's length")


async def _transcription_session(url: str, kind: Kind) -> None:
    async with _socket(url, "/v1/realtime?intent=transcription") as socket:
        await _until(socket.recv, "session.created")
        await _send(socket, "input_audio_buffer.append", audio=_AUDIO)
        await _send(socket, "input_audio_buffer.commit")
        await _until(socket.recv, "conversation.item.input_audio_transcription.completed")
