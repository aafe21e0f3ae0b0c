"""Listens beside a model that takes its own turns: says when the caller speaks, and transcribes what was said."""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

from antiphon.model_defs.base.model import Setup, Sources
from antiphon.model_defs.base.notes import TurnDetection
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.hearing.dictation import dictation_plan
from antiphon.model_defs.hearing.segmenter import Frame, Segmenter, frames_in
from antiphon.model_defs.hearing.transcriber import Transcriber
from antiphon.model_defs.hearing.transcripts import AUTO, Transcripts
from antiphon.model_defs.hearing.vad import VoiceActivity
from antiphon.model_defs.networks.whisper import RATE
from antiphon.scheduler.events import Heard, Samples, SpeechBoundary, SpeechStarted
from antiphon.scheduler.pages import PagePool
from antiphon.scheduler.session import SessionCore

LIVE_FRAMES = 4  # in a call of the detector. No turn waits for it here, so it can run half as often as in `cascade`
MOST_WAITING = 8  # stretches of speech that a busy engine has not transcribed. Later ones are left out
MOST_CHARACTERS = 100_000  # of a transcript
BATCH = 4  # of the encoder: a live frame may have to wait for one batch

log = logging.getLogger("antiphon")


class Hearing:
    """The stages beside such a model: voice activity, and Whisper as background work if `ear` names one."""

    def __init__(self, source: str, ear: str | None, setup: Setup) -> None:
        self.vad = VoiceActivity(ear or source, setup.memory, LIVE_FRAMES)
        self.transcriber: Transcriber | None = None
        self.stages: list[Stage] = [self.vad]
        self.pages: dict[PagePool, int] = {}
        if ear:
            log.info("loading the transcriber (%s)", ear)
            self.transcriber = whisper = Transcriber(ear, setup, "transcriber")
            whisper.background = whisper.step.background = True
            whisper.prefill, whisper.max_batch = False, min(BATCH, whisper.max_batch)
            self.stages += [whisper, whisper.step]
            self.pages = whisper.pages
        self.dictation = partial(dictation_plan, self.vad, self.transcriber) if self.transcriber else None


def generated_with_ear(weights: Sources, source: str) -> Sources:
    """`Model.generated_like`, for a model whose parts are `model` and an optional `ear`."""
    return {"model": source, "ear": source} if isinstance(weights, Mapping) and "ear" in weights else source


class Monitor:
    """One session's listener. If the session is live, a task of its own transcribes, so `hear` never waits for that."""

    def __init__(self, s: SessionCore, hearing: Hearing) -> None:
        self.detection = TurnDetection()  # if it is not `on`, there is one transcript for each call of `end_speech`
        self.interrupt: Callable[[], None] | None = None  # a barge-in: called as speech begins, before it is announced
        self.reports = False  # it sends each `SpeechBoundary`, and then `Heard` even if that is empty
        self._s, self._speech = s, Segmenter(s, hearing.vad)
        self._transcripts = Transcripts(s, hearing.transcriber, AUTO) if hearing.transcriber else None
        self._waiting: deque[Samples | bool] = deque()  # speech, and then whether to send even an empty transcript
        self._words, self._seconds = "", 0.0
        if s.live and hearing.transcriber:
            s.spawn(self._transcribe_always())

    @property
    def speaking(self) -> bool:
        return self._speech.speaking

    async def hear(self, samples: Samples) -> None:
        """Follows the caller's next samples, at 16 kHz."""
        for frame in await self._speech.judge(samples):
            await self._follow(frame)

    async def end_speech(self) -> None:
        """Ends any speech without waiting for a pause, as at a commit."""
        for frame in await self._speech.judge_rest():
            await self._follow(frame)
        if self.speaking:
            await self._stop()
        if not self.detection.on:
            await self._queue(self.reports)

    async def finish(self) -> None:
        """Waits until the last transcript has been sent."""
        await self._s.until(lambda: not self._waiting)

    async def _follow(self, frame: Frame) -> None:
        speech, detection = self._speech, self.detection
        if speech.add(frame, detection.threshold):
            if self.interrupt and detection.on:
                if detection.interrupt:
                    self.interrupt()
                await self._s.emit(SpeechBoundary(True, speech.start_seconds) if self.reports else SpeechStarted())
        elif speech.speaking and speech.quiet >= frames_in(detection.silence_seconds):
            await self._stop()
        elif speech.full:
            await self._queue(speech.cut())

    async def _stop(self) -> None:
        reports = self.reports and self.detection.on
        if reports:
            await self._s.emit(SpeechBoundary(False, self._speech.seconds))
        await self._queue(self._speech.end())
        if self.detection.on:
            await self._queue(reports)

    async def _queue(self, work: Samples | bool) -> None:
        if not self._transcripts:
            return
        if isinstance(work, bool) or len(self._waiting) < 2 * MOST_WAITING:
            self._waiting.append(work)
        else:
            log.warning("the engine is too busy to transcribe: some of a caller's speech is left out")
        if not self._s.live:  # so that the order of events does not depend on timing
            await self._transcribe_next()

    async def _transcribe_always(self) -> None:
        while True:
            await self._s.until(lambda: self._waiting)
            await self._transcribe_next()

    async def _transcribe_next(self) -> None:
        assert self._transcripts
        work = self._waiting[0]
        if isinstance(work, bool):
            heard = Heard(self._words.strip(), seconds=self._seconds, language=self._transcripts.language)
            self._words, self._seconds = "", 0.0
            if heard.text or work:
                await self._s.emit(heard)
        else:
            self._words = f"{self._words} {(await self._transcripts.transcribe(work)).text}"[-MOST_CHARACTERS:]
            self._seconds += len(work) / RATE
        self._waiting.popleft()
