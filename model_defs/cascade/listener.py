"""Turns a session's input into the user's turns."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from antiphon.model_defs.base.notes import Aside, EndSpeech, Said, TurnDetection
from antiphon.model_defs.hearing.segmenter import Frame, Segmenter, frames_in
from antiphon.model_defs.hearing.transcriber import Transcriber
from antiphon.model_defs.hearing.vad import VoiceActivity
from antiphon.scheduler.events import Heard, Samples, SpeechBoundary, SpeechStarted
from antiphon.scheduler.inputs import Note, Request
from antiphon.scheduler.session import SessionCore

PAUSE = 8  # frames. Live: transcription starts here, so that it is ready when the turn ends
LONG_PAUSE = 94  # even if it ends no turn, what came before is transcribed: Whisper invents words in a long silence

LIVE_TURNS_AHEAD = 8
TURN_CHARACTERS = 100_000  # only the end of a longer turn could be in the thinker's context anyway


@dataclass(frozen=True)
class NewSettings(Note):
    """A note of new settings. The listener takes its part, and hands the note on with the turns."""

    detection: TurnDetection | None


class Turn(NamedTuple):
    request: Request
    words: str
    note: Note | None = None  # but for an Aside, one with a note gets no response


class Listener:
    """Turns speech and text into the user's turns. `turns` holds each until it has been answered."""

    def __init__(self, s: SessionCore, vad: VoiceActivity, ear: Transcriber, detection: TurnDetection | None) -> None:
        self.turns: deque[Turn] = deque()
        self._s, self._speech, self._ear = s, Segmenter(s, vad), ear
        self._tune(detection)
        self._draft: str | None = None  # the transcript of the speech up to the present pause
        self._heard: list[str] = []
        self._words = ""

    async def run(self) -> None:
        while request := await self._s.request():
            aside = None
            while (piece := await self._s.receive(request)) is not None:
                if isinstance(piece, str):
                    await self._finish_speech(request)
                    self._words = (self._words + piece)[-TURN_CHARACTERS:]
                elif isinstance(piece, Aside):
                    aside = piece
                elif isinstance(piece, Note):
                    await self._follow(request, piece)
                else:
                    for frame in await self._speech.judge(piece):
                        await self._hear(request, frame)
            if aside:
                await self._hand_on(Turn(request, "", aside))
            else:
                await self._finish_speech(request)
                await self._end_turn(request)

    def _tune(self, detection: TurnDetection | None) -> None:
        self._reports = detection is not None
        self._detection = detection or TurnDetection(on=self._s.live)
        self._pause = frames_in(self._detection.silence_seconds)

    async def _follow(self, request: Request, note: Note) -> None:
        if isinstance(note, NewSettings):
            self._tune(note.detection)
            await self._hand_on(Turn(request, "", note))
        elif isinstance(note, Said):
            words, self._words = self._words.strip(), ""
            await self._hand_on(Turn(request, words, note))
        elif isinstance(note, EndSpeech) and note.keep:
            await self._finish_speech(request)
            if not self._detection.on:
                await self._report()
        else:
            self._speech.discard()

    async def _hear(self, request: Request, frame: Frame) -> None:
        s, speech, detection = self._s, self._speech, self._detection
        began = speech.add(frame, detection.threshold)
        if speech.voiced:
            self._draft = None
        if began and detection.on:
            if detection.interrupt:
                s.barge_in(request)
            await s.emit(SpeechBoundary(True, speech.start_seconds) if self._reports else SpeechStarted())
        elif not speech.speaking:
            return
        elif speech.quiet >= (self._pause if detection.on else LONG_PAUSE):
            await self._end_speech()
            if detection.on and detection.respond:
                await self._end_turn(s.input.split(request))
        elif speech.full:
            self._note(await self._transcribe(speech.cut()))
            self._draft = None
        elif detection.on and speech.quiet == PAUSE and self._draft is None:
            self._draft = await self._transcribe(speech.speech())

    async def _finish_speech(self, request: Request) -> None:
        for frame in await self._speech.judge_rest():
            await self._hear(request, frame)
        await self._end_speech()

    async def _end_speech(self) -> None:
        spoke, samples, draft, self._draft = self._speech.speaking, self._speech.end(), self._draft, None
        if spoke:
            if reports := self._reports and self._detection.on:
                await self._s.emit(SpeechBoundary(False, self._speech.seconds))
            self._note(await self._transcribe(samples) if draft is None else draft)
            if reports:
                await self._report()

    async def _transcribe(self, samples: Samples) -> str:
        return await self._ear.transcribe(self._s, samples) if len(samples) else ""

    def _note(self, speech: str) -> None:
        if speech:
            self._heard.append(speech)
            self._words = f"{self._words.rstrip()} {speech} "[-TURN_CHARACTERS:]

    async def _report(self) -> None:
        heard, self._heard = " ".join(self._heard), []
        await self._s.emit(Heard(heard))

    async def _end_turn(self, request: Request) -> None:
        if self._heard:
            await self._report()
        words, self._words = self._words.strip(), ""
        await self._hand_on(Turn(request, words))

    async def _hand_on(self, turn: Turn) -> None:
        self.turns.append(turn)
        # Without a clock, the order of events must not depend on timing, so listening waits for the answer.
        await self._s.until(lambda: len(self.turns) < (LIVE_TURNS_AHEAD if self._s.live else 1))
