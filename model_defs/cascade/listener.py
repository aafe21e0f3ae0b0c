"""Turns a session's input into the user's turns."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from antiphon.model_defs.base.notes import Aside, EndSpeech, Said, TurnDetection
from antiphon.model_defs.cascade.ear import Ear
from antiphon.model_defs.networks.vad import BLOCK_FRAMES, FRAME_SAMPLES, VoiceActivity
from antiphon.scheduler.events import Heard, Samples, SpeechBoundary, SpeechStarted
from antiphon.scheduler.inputs import Note, Request
from antiphon.scheduler.session import SessionCore

FRAME_SECONDS = 0.032
# All in frames, so that they count input samples and never the clock.
ONSET = 3  # this much voice in a row is speech
MARGIN = 16  # kept on each side of it, for the soft sounds that the detector misses
PAUSE = 8  # live: transcription starts here, so that it is ready when the turn ends
LONG_PAUSE = 94  # even if it ends no turn, what came before is transcribed: Whisper invents words in a long silence
WINDOW = 875  # 28 s, which leaves Whisper its padding
CUT_WITHIN = 310  # a full window is cut at the quietest point of its last 10 s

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

    def __init__(self, s: SessionCore, vad: VoiceActivity, ear: Ear, detection: TurnDetection | None) -> None:
        self.turns: deque[Turn] = deque()
        self._s, self._vad, self._ear = s, vad, ear
        self._tune(detection)
        self._judged = 0  # samples
        self._unjudged: Samples = np.zeros(0, np.float32)
        self._frames: list[Samples] = []  # judged, and not yet transcribed
        self._probabilities: list[float] = []
        self._voiced = self._quiet = 0  # the latest run of each
        self._speaking = False
        self._draft: str | None = None  # the transcript of `_frames` up to the present pause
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
                    await self._feed(request, piece)
            if aside:
                await self._hand_on(Turn(request, "", aside))
            else:
                await self._finish_speech(request)
                await self._end_turn(request)

    def _tune(self, detection: TurnDetection | None) -> None:
        self._reports = detection is not None
        self._detection = detection or TurnDetection(on=self._s.live)
        self._pause = max(1, round(self._detection.silence_seconds / FRAME_SECONDS))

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
            self._judged += len(self._unjudged)
            self._unjudged, self._speaking = self._unjudged[:0], False
            await self._end_speech()

    async def _feed(self, request: Request, samples: Samples) -> None:
        self._unjudged = np.concatenate([self._unjudged, samples])
        sizes = BLOCK_FRAMES if self._s.live else BLOCK_FRAMES[-1:]  # one size, so that cuts cannot matter
        for frames in reversed(sizes):
            while len(self._unjudged) >= frames * FRAME_SAMPLES:
                await self._judge(request, frames)

    async def _judge(self, request: Request, frames: int) -> None:
        samples, self._unjudged = np.split(self._unjudged, [frames * FRAME_SAMPLES])
        block = np.zeros((frames, FRAME_SAMPLES), np.float32)
        block.reshape(-1)[: len(samples)] = samples
        probabilities = await self._s.call(self._vad, block)
        for index in range(-(-len(samples) // FRAME_SAMPLES)):
            self._judged += min(FRAME_SAMPLES, len(samples) - index * FRAME_SAMPLES)
            await self._hear(request, block[index], float(probabilities[index]))

    async def _hear(self, request: Request, frame: Samples, probability: float) -> None:
        s, detection = self._s, self._detection
        self._frames.append(frame)
        self._probabilities.append(probability)
        threshold = detection.threshold if self._vad.trained else 0
        if probability > threshold * (0.7 if self._speaking else 1):  # easier to stay in speech than to enter it
            self._voiced, self._quiet, self._draft = self._voiced + 1, 0, None
        else:
            self._voiced, self._quiet = 0, self._quiet + 1
        if not self._speaking:
            del self._frames[: -MARGIN - ONSET], self._probabilities[: -MARGIN - ONSET]
            self._speaking = self._voiced >= ONSET
            if self._speaking and detection.on:
                if detection.interrupt:
                    s.barge_in(request)
                await s.emit(
                    SpeechBoundary(True, self._seconds(-len(self._frames))) if self._reports else SpeechStarted()
                )
        elif self._quiet >= (self._pause if detection.on else LONG_PAUSE):
            await self._end_speech()
            if detection.on and detection.respond:
                await self._end_turn(s.input.split(request))
        elif len(self._frames) >= WINDOW:
            calm = np.convolve(self._probabilities[-CUT_WITHIN:], np.ones(5), "valid")
            cut = len(self._frames) - 3 - int(calm[::-1].argmin())
            self._note(await self._transcribe(min(cut, self._speech_frames())))
            del self._frames[:cut], self._probabilities[:cut]
            self._draft = "" if self._quiet >= len(self._frames) else None
        elif detection.on and self._quiet == PAUSE and self._draft is None:
            self._draft = await self._transcribe(len(self._frames))

    async def _finish_speech(self, request: Request) -> None:
        if len(self._unjudged):
            await self._judge(request, BLOCK_FRAMES[0 if self._s.live else -1])
        await self._end_speech()

    async def _end_speech(self) -> None:
        if self._speaking:
            if reports := self._reports and self._detection.on:
                await self._s.emit(SpeechBoundary(False, self._seconds(0)))
            self._note(await self._transcribe(self._speech_frames()) if self._draft is None else self._draft)
            if reports:
                await self._report()
        self._frames, self._probabilities = [], []
        self._speaking, self._voiced, self._draft = False, 0, None

    def _seconds(self, frames_later: int) -> float:
        return max(0.0, self._judged / self._s.input.rate + frames_later * FRAME_SECONDS)

    def _speech_frames(self) -> int:
        return len(self._frames) - max(0, self._quiet - MARGIN)

    async def _transcribe(self, frames: int) -> str:
        return await self._ear.transcribe(self._s, np.concatenate(self._frames[:frames]))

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
