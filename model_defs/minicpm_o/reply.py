"""One turn of the model's, as a response: its text straight from the thinker, and its speech."""

from typing import NamedTuple

from antiphon.model_defs.codecs.token2wav.codec import Timbre, Token2wav, Utterance
from antiphon.model_defs.minicpm_o.talker import Speech, Talker
from antiphon.model_defs.minicpm_o.vocabulary import Vocabulary
from antiphon.model_defs.text.tokenizer import stream_decoder
from antiphon.scheduler.events import Reason, Text
from antiphon.scheduler.session import SessionCore

WORDLESS_UNITS = 8  # in a row, after which a turn is closed


class SpeechStages(NamedTuple):
    talker: Talker
    codec: Token2wav
    timbre: Timbre


class Reply:
    """Sends one turn's text and speech.

    The call puts a unit's tokens in `unit`, and waits until they have gone out. So a cancel, which stops `deliver`,
    never catches the thinker in the middle of a unit.
    """

    def __init__(self, s: SessionCore, vocabulary: Vocabulary, speech: SpeechStages | None, cap: int) -> None:
        self.unit: list[int] | None = None
        self.over = False
        self._s, self._vocabulary = s, vocabulary
        self._decode = stream_decoder(vocabulary.tokenizer)
        self._voice = (Speech(s, speech.talker), Utterance(s, speech.codec, speech.timbre)) if speech else None
        self._remaining = cap  # tokens
        self._wordless = 0
        self.worded = False

    @property
    def overdue(self) -> bool:
        return self._remaining <= 0 or self._wordless >= WORDLESS_UNITS

    async def deliver(self) -> Reason:
        try:
            while not self.over:
                await self._s.until(lambda: self.unit is not None)
                reason = Reason.CAPPED if self.overdue else Reason.COMPLETE
                await self._send(self.unit or [])
                self.unit = None
        finally:
            if self._voice:
                self._voice[0].end()
        return reason if self.worded else Reason.EMPTY

    async def _send(self, tokens: list[int]) -> None:
        """Sends a unit. Its content decides, not its terminator: speak, text and turn_eos may end in listen."""
        vocabulary, controls = self._vocabulary, self._vocabulary.controls
        self.over = tokens[-1:] == [controls.turn_eos]
        self._remaining -= len(tokens)
        self._wordless = 0 if any(map(vocabulary.is_word, tokens)) else self._wordless + 1
        self.worded |= not self._wordless
        if not self.worded:
            return
        if text := "".join(map(self._decode, filter(vocabulary.is_text, tokens))):
            await self._s.emit(Text(text))
        if self._voice:
            speech, utterance = self._voice
            openers = (controls.speak, controls.tts_bos)
            skipped = next((j for j, token in enumerate(tokens) if token not in openers), len(tokens))
            await utterance.feed(await speech.codes(tokens, skipped, self.over), self.over)
