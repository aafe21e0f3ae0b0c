"""POST /v1/audio/transcriptions: OpenAI's route for the words of a recording."""

import html
import zlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from antiphon.audio.files import read_audio
from antiphon.audio.intake import Intake, Samples
from antiphon.model_defs.base.notes import EndSpeech
from antiphon.scheduler.errors import AntiphonError, InvalidInput, QueueFull, Unsupported
from antiphon.scheduler.events import Done, Heard, Reason, SpeechBoundary
from antiphon.server.context import Worker
from antiphon.server.engine.interface import Refused
from antiphon.server.engine.remote_session import RemoteSession
from antiphon.server.errors import Unavailable
from antiphon.server.tasks import in_thread
from antiphon.server.transport.bodies import read_form, text_fields
from antiphon.server.transport.json_fields import as_json
from antiphon.server.transport.responses import Streamed

PIECE_SECONDS = 4  # sent to the engine at a time, so that no live frame waits long behind one
_FORMATS = {"json": "application/json", "verbose_json": "application/json", "text": "text/plain; charset=utf-8"}
_FORMATS |= {"srt": "text/plain; charset=utf-8", "vtt": "text/vtt; charset=utf-8"}

# Minutes of audio take seconds to decode, so they have a queue that no live call waits in.
_DECODER = ThreadPoolExecutor(1, "antiphon-transcribe")


class _Segment(NamedTuple):
    start: float
    end: float
    text: str
    language: str | None


async def create(request: Request) -> Response:
    worker: Worker = request.app.state.worker
    model, form = worker.engine.dictation, await read_form(request)
    fields = text_fields(form, "language", "response_format", "stream")
    if "file" not in form:
        raise InvalidInput("file is required")
    if b"word" in form.get("timestamp_granularities[]", ()):
        raise Unsupported(f"{model.name} gives the times of segments, and not of words")
    languages = [each.decode(errors="replace")[:32] for each in form.get("languages[]", ())]
    language = fields.text("language", 32) or ("auto" if len(languages) > 1 else next(iter(languages), None))
    streams = (fields.text("stream") or "").lower() == "true"
    return _Transcription(
        worker, form["file"][-1], language, fields.choice("response_format", _FORMATS) or "json", streams
    )


class _Transcription(Streamed):
    def __init__(self, worker: Worker, file: bytes, language: str | None, form: str, streams: bool) -> None:
        super().__init__(worker, None if streams else _FORMATS[form], error_event="error")
        self._file, self._language, self._form = file, language, form
        self.account.set(len(file))

    async def produce(self) -> None:
        segments: list[_Segment] = []
        async with self.worker.engine.open("transcriptions", dictation=True, language=self._language) as session:
            seconds = await self._send_file(session)
            async for segment in _segments(session):
                if self.as_events:
                    await self.event("transcript.text.delta", delta=" " * bool(segments) + segment.text)
                segments.append(segment)
        if self.as_events:
            await self.event("transcript.text.done", text=" ".join(each.text for each in segments))
        else:
            await self.write_whole(_body(self._form, segments, seconds, self._language))

    async def _send_file(self, session: RemoteSession) -> float:
        model, file, self._file = self.worker.engine.dictation, self._file, b""
        samples = await in_thread(_DECODER, _decode, file, model.input_rate, model.limits.input_seconds)
        self.account.set(samples.nbytes)
        for start in range(0, len(samples), size := PIECE_SECONDS * model.input_rate):
            await session.send_audio(samples[start : start + size], model.input_rate)
        session.note(EndSpeech())
        session.finish()
        self.account.set(0)
        return len(samples) / model.input_rate


def _decode(file: bytes, rate: int, most_seconds: float) -> Samples:
    intake, blocks, total = Intake(rate), [], 0.0

    def count(seconds: float) -> None:
        nonlocal total
        if (total := total + seconds) > most_seconds:
            raise QueueFull(f"a recording may last at most {most_seconds:g} s (limit: input_seconds)")

    with closing(read_audio(file)) as decoded:
        blocks = [intake.push(block, own_rate, count) for block, own_rate in decoded]
    return np.concatenate([*blocks, intake.flush()])


async def _segments(session: RemoteSession) -> AsyncIterator[_Segment]:
    start = end = 0.0
    async for event in session:
        match event:
            case SpeechBoundary(speaking=True):
                start = max(end, event.seconds)
            case SpeechBoundary():
                end = event.seconds
            case Heard() if event.text:
                end = min(end, start + event.seconds)
                yield _Segment(round(start, 3), round(end, 3), event.text, event.language)
            case Refused() | Done(reason=Reason.ERROR | Reason.CLOSED):
                error: AntiphonError | None = event.error
                raise error or Unavailable("the server is shutting down")


def _body(form: str, segments: list[_Segment], seconds: float, language: str | None) -> bytes:
    text = " ".join(each.text for each in segments)
    if form == "text":
        return f"{text}\n".encode()
    if form in ("srt", "vtt"):
        cues = [_cue(form, number, each) for number, each in enumerate(segments, 1)]
        return ("WEBVTT\n\n" * (form == "vtt") + "".join(cues)).encode()
    answer: dict[str, Any] = {"text": text, "usage": {"type": "duration", "seconds": round(seconds, 3)}}
    if form == "verbose_json":
        heard = segments[-1].language if segments else None
        answer |= {"task": "transcribe", "language": heard or language or "en", "duration": round(seconds, 3)}
        answer["segments"] = [_verbose(number, each) for number, each in enumerate(segments)]
    return as_json(answer)


def _verbose(number: int, segment: _Segment) -> dict[str, Any]:
    """A segment. OpenAI's type requires Whisper's own scores and tokens, which are not kept, and so are neutral."""
    data = segment.text.encode()
    neutral = {"seek": 0, "tokens": [], "temperature": 0.0, "avg_logprob": 0.0, "no_speech_prob": 0.0}
    times = {"id": number, "start": segment.start, "end": segment.end, "text": segment.text}
    return times | neutral | {"compression_ratio": len(data) / len(zlib.compress(data))}


def _cue(form: str, number: int, segment: _Segment) -> str:
    def clock(seconds: float) -> str:
        whole, ms = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{',' if form == 'srt' else '.'}{ms:03}"

    words = " ".join(segment.text.split())
    words = words.replace("-->", "->") if form == "srt" else html.escape(words, quote=False)
    return f"{number}\n{clock(segment.start)} --> {clock(segment.end)}\n{words}\n\n"
