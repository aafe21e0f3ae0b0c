"""POST /v1/audio/speech: OpenAI's speech API, with vllm-omni's additions."""

from starlette.requests import Request
from starlette.responses import Response

from antiphon.audio.encoders import Format
from antiphon.scheduler.errors import InvalidInput
from antiphon.scheduler.session import Kind
from antiphon.server.context import Worker
from antiphon.server.protocols.speech.request import SpeechRequest, respond
from antiphon.server.transport.bodies import read_json
from antiphon.server.transport.responses import Streamed


async def create(request: Request) -> Response:
    worker: Worker = request.app.state.worker
    model, fields = worker.engine.model, await read_json(request)
    spec = SpeechRequest.of(model, fields, Format.MP3, ("input", "stream", "stream_format"))
    text = fields.required("input", fields.text("input", model.limits.input_characters))
    if not text.strip():
        raise InvalidInput("input is blank: there is nothing to say")
    streams = fields.flag("stream")
    stream_format = fields.choice("stream_format", ("audio", "sse"))
    as_events, whole = (stream_format == "sse", False) if stream_format else (bool(streams), streams is False)
    # It is batch work if nobody listens as it is made, or if the live places are for conversations.
    return _Speech(worker, spec, text, as_events, whole, live=model.kind is Kind.SPEECH and not whole)


class _Speech(Streamed):
    def __init__(
        self, worker: Worker, spec: SpeechRequest, text: str, as_events: bool, whole: bool, live: bool
    ) -> None:
        super().__init__(worker, None if as_events else spec.format.media_type, "speech.audio.error")
        self._spec, self._text, self._whole, self._live = spec, text, whole, live

    async def produce(self) -> None:
        encoder, file = self._spec.encoder(self._whole), list[bytes]()

        async def send(data: bytes) -> None:
            if self._whole:
                self.account.set(encoder.held_bytes)
                file.append(data)
            elif data:
                await (self.event("speech.audio.delta", audio=data) if self.as_events else self.write(data))

        async with self.worker.engine.open("speech", **self._spec.settings, live=self._live) as session:
            session.send_text(self._text)
            session.finish()
            reason = await respond(session, encoder, send)
            async for _ in session:  # up to its Done, so that its place is free for this client's next request
                pass
        if self._whole:
            await self.write_whole(b"".join(file))
        elif self.as_events:
            usage = {"input_tokens": len(self._text), "output_tokens": 0, "total_tokens": len(self._text)}
            await self.event("speech.audio.done", usage=usage, reason=reason)
