"""A session that only transcribes, on the voice activity detector and the Whisper that a model already has."""

import numpy as np

from antiphon.model_defs.base.notes import EndSpeech, Expect, TurnDetection, Watch
from antiphon.model_defs.hearing.segmenter import Frame, Segmenter, frames_in
from antiphon.model_defs.hearing.transcriber import Transcriber
from antiphon.model_defs.hearing.transcripts import Transcripts, check_language
from antiphon.model_defs.hearing.vad import VoiceActivity
from antiphon.model_defs.networks.whisper import RATE
from antiphon.scheduler.events import Heard, Reason, Samples, SpeechBoundary
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan


def dictation_plan(vad: VoiceActivity, ear: Transcriber, language: str, live: bool) -> SessionPlan:
    code = check_language(ear, language)
    return SessionPlan(lambda s: _Dictation(s, vad, ear, code).run(), Kind.TURN, RATE, ear.pages, live=live)


class _Dictation:
    """Sends a `SpeechBoundary` at each end of a stretch of speech, and then its `Heard`. Every response is empty.

    With detection off it sends only one `Heard` for each `EndSpeech`. In a recording, a stretch is at most a window.
    """

    def __init__(self, s: SessionCore, vad: VoiceActivity, ear: Transcriber, language: str) -> None:
        self._s, self._speech, self._transcripts = s, Segmenter(s, vad), Transcripts(s, ear, language)
        self._ear, self._detection = ear, TurnDetection()
        self._words: list[str] = []
        self._seconds = 0.0

    async def run(self) -> None:
        s = self._s
        while request := await s.request():
            while (piece := await s.receive(request)) is not None:
                if isinstance(piece, np.ndarray):
                    for frame in await self._speech.judge(piece):
                        await self._follow(frame)
                elif isinstance(piece, Watch):
                    self._detection = piece.detection
                elif isinstance(piece, Expect):
                    self._transcripts.expect(check_language(self._ear, piece.language))
                elif isinstance(piece, EndSpeech):
                    await (self._commit() if piece.keep else self._discard())
            await s.respond(request, _say_nothing())

    async def _follow(self, frame: Frame) -> None:
        speech, detection = self._speech, self._detection
        if speech.add(frame, detection.threshold):
            await self._announce(True, speech.start_seconds)
        elif speech.speaking and speech.quiet >= frames_in(detection.silence_seconds):
            await self._stop()
        elif speech.full:
            await self._transcribe(speech.cut())
            if not self._s.live:
                await self._announce(False, speech.start_seconds)
                await self._report()
                await self._announce(True, speech.start_seconds)

    async def _commit(self) -> None:
        for frame in await self._speech.judge_rest():
            await self._follow(frame)
        reported = self._speech.speaking and self._detection.on
        if self._speech.speaking:
            await self._stop()
        if not reported:
            await self._report()

    async def _discard(self) -> None:
        self._speech.discard()
        self._words, self._seconds = [], 0.0

    async def _stop(self) -> None:
        await self._announce(False, self._speech.seconds)
        await self._transcribe(self._speech.end())
        if self._detection.on:
            await self._report()

    async def _announce(self, speaking: bool, seconds: float) -> None:
        if self._detection.on:
            await self._s.emit(SpeechBoundary(speaking, seconds))

    async def _transcribe(self, samples: Samples) -> None:
        self._words.append((await self._transcripts.transcribe(samples)).text)
        self._seconds += len(samples) / RATE

    async def _report(self) -> None:
        heard = Heard(" ".join(filter(None, self._words)), seconds=self._seconds, language=self._transcripts.language)
        self._words, self._seconds = [], 0.0
        await self._s.emit(heard)


async def _say_nothing() -> Reason:
    return Reason.EMPTY
