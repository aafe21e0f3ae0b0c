"""Turns a session's input into the steps of its conversation: items for the history, and turns to answer."""

from collections import deque
from dataclasses import dataclass
from itertools import count

from antiphon.model_defs.base.notes import AddItem, Aside, EndSpeech, TurnDetection, heard_key
from antiphon.model_defs.cascade.history import Item
from antiphon.model_defs.cascade.utterance import Ears, Utterance
from antiphon.model_defs.hearing.segmenter import Frame, Segmenter
from antiphon.model_defs.hearing.transcripts import Transcripts
from antiphon.scheduler.events import Heard, SpeechBoundary, SpeechStarted
from antiphon.scheduler.inputs import Note, Request, ToolResult
from antiphon.scheduler.session import SessionCore

LONG_PAUSE = 94  # frames. Even if it ends no turn, what came before is transcribed: Whisper invents words in a silence
LIVE_STEPS_AHEAD = 24
TURN_CHARACTERS = 100_000  # only the end of a longer turn could be in the thinker's context anyway


@dataclass(frozen=True)
class NewSettings(Note):
    """A note of new settings. The listener takes its part, and hands the note on."""

    detection: TurnDetection | None
    language: str


@dataclass(frozen=True, eq=False)
class Turn:
    """A request that is ready for its response. With `words` in place of a request, it is a guess at the next."""

    request: Request | None
    language: str
    words: Item | None = None
    fresh: bool = True  # there is something new to answer
    aside: Aside | None = None
    ended_by: str = "commit"
    input_at: float = 0.0  # when the last of its speech or text arrived
    ended_at: float = 0.0
    transcribed_at: float | None = None

    def since_input(self, time: float | None) -> float | None:
        return None if time is None else max(0.0, time - self.input_at)


class Listener:
    """Follows the input. `steps` holds each `Item`, note and `Turn` until the conversation has dealt with it."""

    def __init__(self, s: SessionCore, ears: Ears, settings: NewSettings) -> None:
        self.steps: deque[Item | Note | Turn] = deque()
        self.guess: Turn | None = None  # during a pause that may end the caller's turn
        self._s, self._ears = s, ears
        self._speech, self._transcripts = Segmenter(s, ears.vad), Transcripts(s, ears.transcriber)
        self._tune(settings)
        self._utterance: Utterance | None = None
        self._announced = False  # the present utterance is known to be speech, and not a nod
        self._heard, self._heard_seconds, self._reports_made = "", 0.0, count()  # since the last `Heard`
        self._words = ""  # speech and text that is not yet an item
        self._fresh = self._continues = False
        self._paused: Request | None = None  # the last turn, if a pause ended it: the caller may not have finished
        self._input_at = 0.0
        self._transcribed_at: float | None = None

    async def run(self) -> None:
        s = self._s
        while request := await s.request():
            aside = None
            while (piece := await s.receive(request)) is not None:
                if isinstance(piece, str):
                    await self._finish_speech(request)
                    self._words, self._input_at = (self._words + piece)[-TURN_CHARACTERS:], s.input.arrived
                elif isinstance(piece, Aside):
                    aside = piece
                elif isinstance(piece, Note):
                    await self._follow(request, piece)
                else:
                    frames = await self._speech.judge(piece)
                    for frame in frames:
                        await self._hear(request, frame, latest=frame is frames[-1] and not request.pieces)
            if aside:
                await self._hand_on(
                    Turn(request, self._transcripts.language, aside=aside, input_at=s.now, ended_at=s.now)
                )
            else:
                self._input_at = s.now if request.tag is not None else max(self._input_at, s.input.arrived)
                await self._finish_speech(request)
                await self._end_turn(request, "commit", s.now)

    @property
    def _answering(self) -> bool:
        return self._s.playing or any(isinstance(step, Turn) and step.fresh for step in self.steps)

    def _tune(self, settings: NewSettings) -> None:
        self._reports = settings.detection is not None
        self._detection = settings.detection or TurnDetection(on=self._s.live)
        self._transcripts.expect(settings.language)

    async def _follow(self, request: Request, note: Note) -> None:
        if isinstance(note, EndSpeech) and note.keep:
            await self._finish_speech(request)
            if not self._detection.on:
                await self._report()
        elif isinstance(note, EndSpeech):
            self._speech.discard()
            self._utterance = self.guess = None
        else:
            if isinstance(note, NewSettings):
                self._tune(note)
            else:
                await self._hand_on_words()
                if isinstance(note, ToolResult):
                    self._fresh = True
                elif isinstance(note, AddItem) and note.after is None and note.role != "system":
                    self._fresh = note.role in ("user", "tool")
            await self._hand_on(note)
            if isinstance(note, ToolResult) and note.respond and not (self._utterance and self._announced):
                self._input_at = self._s.input.arrived
                await self._end_turn(self._s.input.split(request), "commit", self._s.now)

    async def _hear(self, request: Request, frame: Frame, latest: bool) -> None:
        """Follows one frame. `latest` says that no more audio is waiting, so that there is time for a draft."""
        s, speech, detection = self._s, self._speech, self._detection
        if speech.add(frame, detection.threshold):
            self._utterance, self._announced = Utterance(s, self._ears, speech, self._transcripts), not detection.on
        if not (utterance := self._utterance):
            return
        if speech.voiced:
            utterance.go_on()
            self.guess, spoke_at = None, s.input.arrived
            self._input_at = spoke_at if self._announced else self._input_at
        if not self._announced:
            if detection.interrupt and self._answering and not await utterance.interrupts():
                if utterance.was_a_nod:
                    speech.end()
                    self._utterance = None
                return
            await self._announce(request)
        if speech.full:
            self._note(await utterance.cut())
        elif not detection.on:
            if speech.quiet >= LONG_PAUSE:
                await self._end_speech()
        elif ended_by := await utterance.ended_by(detection):
            ended_at = s.now
            await self._end_speech(filtered=True)
            if detection.respond:
                await self._end_turn(s.input.split(request), ended_by, ended_at)
        elif latest and not self.guess and (words := await utterance.guess()) and detection.respond:
            item = Item("guess", "user", self._joined(words.text), continues=self._continues)
            self.guess = Turn(None, words.language, item)

    async def _announce(self, request: Request) -> None:
        s, self._announced, self._input_at = self._s, True, self._s.input.arrived
        if self._detection.interrupt:
            self._continues |= bool(self._paused and not (self._paused.cancelled or self._paused.error))
            s.barge_in(request)
        await s.emit(SpeechBoundary(True, self._speech.start_seconds) if self._reports else SpeechStarted())

    async def _finish_speech(self, request: Request) -> None:
        for frame in await self._speech.judge_rest():
            await self._hear(request, frame, latest=False)
        if self._utterance and not self._announced:
            await self._announce(request)
        await self._end_speech()

    async def _end_speech(self, filtered: bool = False) -> None:
        """Transcribes any present speech. If `filtered`, noise that Whisper made a word of is left out."""
        if not (utterance := self._utterance):
            self._speech.end()
            return
        if reports := self._reports and self._detection.on:
            await self._s.emit(SpeechBoundary(False, self._speech.seconds))
        self._note(await utterance.end(filtered))
        self._utterance, self._transcribed_at = None, utterance.transcribed_at
        self._heard_seconds += utterance.seconds
        if reports:
            await self._report()

    def _joined(self, speech: str) -> str:
        return f"{self._words.rstrip()} {speech}".strip()[-TURN_CHARACTERS:]

    def _note(self, speech: str) -> None:
        if speech:
            self._heard, self._words = f"{self._heard} {speech}".strip(), f"{self._joined(speech)} "

    async def _report(self) -> None:
        """Sends `Heard`. To the server, those words are now an item."""
        heard = Heard(self._heard, seconds=self._heard_seconds, language=self._transcripts.language)
        self._heard, self._heard_seconds = "", 0.0
        await self._s.emit(heard)
        if self._reports:
            await self._hand_on_words(heard_key(next(self._reports_made)))

    async def _hand_on_words(self, key: str = "words") -> None:
        words, self._words = self._words.strip(), ""
        if words:
            item, self._fresh, self._continues = Item(key, "user", words, continues=self._continues), True, False
            await self._hand_on(item)

    async def _end_turn(self, request: Request, ended_by: str, ended_at: float) -> None:
        if self._heard:
            await self._report()
        await self._hand_on_words()
        times = self._input_at, ended_at, self._transcribed_at
        turn = Turn(request, self._transcripts.language, None, self._fresh, None, ended_by, *times)
        self._fresh, self._continues, self._transcribed_at, self.guess = False, False, None, None
        self._paused = None if ended_by == "commit" else request
        await self._hand_on(turn)

    async def _hand_on(self, step: Item | Note | Turn) -> None:
        self.steps.append(step)
        # Without a clock, the order of events must not depend on timing, so listening waits for the answer.
        await self._s.until(lambda: len(self.steps) < (LIVE_STEPS_AHEAD if self._s.live else 1))
