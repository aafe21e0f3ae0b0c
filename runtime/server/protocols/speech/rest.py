"""POST /v1/audio/speech: OpenAI's speech API, with vllm-omni's additions."""

import base64
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from antiphon.audio.encoders import Format
from antiphon.scheduler.errors import AntiphonError, InvalidInput
from antiphon.server.errors import openai_error
from antiphon.server.protocols.speech.request import SpeechRequest
from antiphon.server.tasks import until_first
from antiphon.server.transport.json_fields import read_json
from antiphon.server.transport.sockets import as_json
from antiphon.server.worker.client import WorkerClient


async def create(request: Request) -> Response:
    worker: WorkerClient = request.app.state.worker
    fields = await read_json(request)
    spec = SpeechRequest.of(worker.model, fields, Format.MP3, ("input", "stream", "stream_format"))
    text = fields.required("input", fields.text("input", worker.model.limits.input_characters))
    if not text.strip():
        raise InvalidInput("input is blank: there is nothing to say")
    unnamed = "sse" if fields.flag("stream") else "audio"
    return _Speech(worker, spec, text, (fields.choice("stream_format", ("audio", "sse")) or unnamed) == "sse")


class _Speech(Response):
    """A streamed response. Its status waits for its first bytes, so that an earlier failure is still an HTTP error."""

    def __init__(self, worker: WorkerClient, spec: SpeechRequest, text: str, as_events: bool) -> None:
        self._worker, self._spec, self._text, self._as_events = worker, spec, text, as_events
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._send = send
        try:
            await until_first(self._speak(), client_leaves())
        except AntiphonError as error:
            if not self._started:
                raise
            # The body is left without its last chunk. That is all that a reader of bytes can be told, and LiveKit
            # skips the event.
            if self._as_events:
                await self._event("speech.audio.error", error=openai_error(error))

    async def _speak(self) -> None:
        async with self._worker.open("speech", **self._spec.settings) as session:
            session.send_text(self._text)
            session.finish()
            reason = await self._spec.respond(session, self._audio)
            async for _ in session:  # up to its Done, so that its place is free for this client's next request
                pass
        if self._as_events:
            usage = {"input_tokens": len(self._text), "output_tokens": 0, "total_tokens": len(self._text)}
            await self._event("speech.audio.done", usage=usage, reason=reason)
        await self._write(b"", more=False)

    async def _audio(self, data: bytes) -> None:
        if self._as_events:
            await self._event("speech.audio.delta", audio=base64.b64encode(data).decode())
        else:
            await self._write(data)

    async def _event(self, kind: str, **fields: Any) -> None:
        await self._write(f"data: {as_json({'type': kind, **fields})}\n\n".encode())

    async def _write(self, data: bytes, more: bool = True) -> None:
        if not self._started:
            self._started = True
            media_type = "text/event-stream" if self._as_events else self._spec.format.media_type
            headers = [(b"content-type", media_type.encode()), (b"x-accel-buffering", b"no")]  # or nginx holds it back
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
