"""One stretch of the caller's speech: whether it interrupts an answer, when it has ended, and its words."""

from typing import NamedTuple

from antiphon.model_defs.base.notes import TurnDetection
from antiphon.model_defs.cascade.turn_taking import NO_SPEECH, Ending, ending, is_nod, is_noise
from antiphon.model_defs.hearing.segmenter import Segmenter, frames_in
from antiphon.model_defs.hearing.smart_turn import SmartTurn
from antiphon.model_defs.hearing.transcriber import Transcriber
from antiphon.model_defs.hearing.transcripts import Transcript, Transcripts
from antiphon.model_defs.hearing.vad import VoiceActivity
from antiphon.model_defs.networks.whisper import RATE
from antiphon.scheduler.session import SessionCore

# In frames of 32 ms.
DRAFT_PAUSE = 3  # transcription starts here, and then the answer, so that they are ready when the turn ends
LONG_SPEECH, LONG_DRAFT_PAUSE = 250, 8  # after 8 s, a draft at every breath would cost too much
FIRST_LOOK, LOOK_EVERY = 12, 14  # into a sound during an answer, at which it is judged
NOD_PAUSE = 10  # after which a sound that was judged a nod is over
NOD_FRAMES = 22  # a sound that begins as a nod and is no longer than this is one, unless it holds a protest
NOD_TOKENS = 12
SURE_OF_NOD = 0.5

# The pause that ends a turn, as a share of `TurnDetection.silence_seconds`.
AFTER_QUESTION, AFTER_FINISHED, AFTER_DOUBTFUL, AFTER_UNFINISHED = 0.45, 0.7, 1.7, 2.3
FINISHED, SURELY_FINISHED = 0.5, 0.9  # Smart Turn's probabilities


class Ears(NamedTuple):
    """The parts that listen. Generated weights have no `nods`: to them, any sound is speech and any pause an end."""

    vad: VoiceActivity
    transcriber: Transcriber
    nods: Transcriber | None  # the same, primed to hear a listener's nods
    smart_turn: SmartTurn | None


class Utterance:
    """Follows the speech that a `Segmenter` holds, from its first frame."""

    def __init__(self, s: SessionCore, ears: Ears, speech: Segmenter, transcripts: Transcripts) -> None:
        self.was_a_nod = False
        self.seconds = 0.0  # that have been transcribed
        self.transcribed_at: float | None = None
        self._s, self._ears, self._speech, self._transcripts = s, ears, speech, transcripts
        self._next_look = FIRST_LOOK
        self.go_on()

    def go_on(self) -> None:
        """Forgets what was worked out during a pause, as the caller has gone on."""
        self._draft: Transcript | None = None
        self._pause: tuple[float, str] | None = None  # its share, and what chose it

    async def interrupts(self) -> bool:
        """Whether a sound during an answer has by now shown itself to be speech. If it ends first, it `was_a_nod`."""
        speech, nods = self._speech, self._ears.nods
        if not nods or speech.full:
            return True
        over = speech.quiet >= NOD_PAUSE
        if speech.age < self._next_look and not over:
            return False
        first, self._next_look = self._next_look == FIRST_LOOK and not over, speech.age + LOOK_EVERY
        samples = speech.speech(DRAFT_PAUSE)
        heard = await nods.decode(self._s, samples, self._transcripts.language, 1 if first else NOD_TOKENS)
        words = nods.tokenizer.decode(heard.tokens[: NOD_TOKENS - 2])  # the cap may cut the last one short
        brief = speech.age - speech.quiet <= NOD_FRAMES and speech.quiet >= DRAFT_PAUSE
        nod = heard.no_speech > NO_SPEECH or (heard.expected >= SURE_OF_NOD if first else is_nod(words, brief))
        self.was_a_nod = nod and over
        return not nod

    async def guess(self) -> Transcript | None:
        """In a pause: the words so far, if they are worth answering before the turn is known to have ended."""
        if self._speech.quiet < self._draft_pause:
            return None
        draft = await self._drafted()
        unfinished = self._ears.nods and (is_noise(draft) or ending(draft.text, draft.language) is Ending.UNFINISHED)
        return draft if draft.text and draft.final and not unfinished else None

    async def ended_by(self, detection: TurnDetection) -> str | None:
        """What ends the turn, if the present pause is long enough."""
        quiet, usual = self._speech.quiet, detection.silence_seconds
        if not (detection.semantic and self._ears.nods):
            return "pause" if quiet >= frames_in(usual) else None
        if quiet < frames_in(AFTER_QUESTION * usual):
            return None
        share, judge = self._pause = self._pause or await self._choose_pause()
        return judge if quiet >= frames_in(share * usual) else None

    async def cut(self) -> str:
        """The words of the first part of speech that has grown too long."""
        self.go_on()
        self.seconds += len(samples := self._speech.cut()) / RATE
        return (await self._transcripts.transcribe(samples)).text

    async def end(self, filtered: bool) -> str:
        """Ends the speech, and returns its words. If `filtered`, noise has none."""
        samples = self._speech.end()
        draft = self._draft or await self._transcripts.draft(samples)
        transcript = await self._transcripts.finish(samples, draft)
        self.seconds += len(samples) / RATE
        self.transcribed_at = self.transcribed_at if self._draft and draft.final else self._s.now
        return "" if filtered and self._ears.nods and is_noise(transcript) else transcript.text

    @property
    def _draft_pause(self) -> int:
        return LONG_DRAFT_PAUSE if self._speech.age - self._speech.quiet > LONG_SPEECH else DRAFT_PAUSE

    async def _drafted(self) -> Transcript:
        if not self._draft:
            self._draft = await self._transcripts.draft(self._speech.speech(self._draft_pause))
            self.transcribed_at = self._s.now
        return self._draft

    async def _choose_pause(self) -> tuple[float, str]:
        draft, smart_turn = await self._drafted(), self._ears.smart_turn
        kind = ending(draft.text, draft.language)
        if kind is Ending.QUESTION:
            return AFTER_QUESTION, "transcript"
        if kind is Ending.UNFINISHED or (kind is Ending.DOUBTFUL and not smart_turn):
            return AFTER_UNFINISHED, "transcript"
        if not smart_turn or any(map(str.isdigit, draft.text[-3:])):  # in mid-number it is often sure of an end
            return 1, "pause"
        finished = await smart_turn.finished(self._s, self._speech.speech(LONG_DRAFT_PAUSE))
        if kind is Ending.DOUBTFUL:
            return 1 if finished >= SURELY_FINISHED else AFTER_UNFINISHED, "smart_turn"
        return AFTER_FINISHED if finished >= FINISHED else AFTER_DOUBTFUL, "smart_turn"
