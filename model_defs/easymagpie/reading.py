"""One request, read aloud. The model takes a token for each step, so it pauses whenever the text does."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray

from antiphon.model_defs.base.prefill import EMBEDDING, Prefill
from antiphon.model_defs.easymagpie.codec import CHUNK_SIZES, Codec
from antiphon.model_defs.easymagpie.config import Config
from antiphon.model_defs.easymagpie.talker import ABSENT, Talker
from antiphon.model_defs.easymagpie.voices import Voice
from antiphon.model_defs.easymagpie.words import MOST_CHARACTERS, Word, Words
from antiphon.scheduler.events import Reason
from antiphon.scheduler.inputs import Request
from antiphon.scheduler.session import SessionCore

RAMP_FRAMES = (2, 4)
# Text runs far ahead of its speech, and the model was trained on short utterances, so a long request is several.
SENTENCE_TOKENS = 48  # past this, a sentence's end is an utterance's
UTTERANCE_TOKENS = 128  # and past this, a word's is
LONGEST_UTTERANCE = UTTERANCE_TOKENS + 4 * MOST_CHARACTERS + 1
SPARE_STEPS = 8  # times `steps_per_token`, so that a single token has time to be said


@dataclass(frozen=True)
class Parts:
    config: Config
    prefill: Prefill
    talker: Talker
    codec: Codec


class Reading:
    """Reads one request aloud, as one or more utterances."""

    def __init__(
        self, s: SessionCore, parts: Parts, words: Words, voice: Voice, settings: NDArray[np.float32], cadence: int
    ) -> None:
        self._s, self._parts, self._words, self._voice, self._settings = s, parts, words, voice, settings
        self._chunks: Iterator[int] = chain((min(size, cadence) for size in RAMP_FRAMES), repeat(cadence))
        self._due = next(self._chunks)
        self._frames: list[NDArray[np.int64]] = []  # not yet decoded
        self._decoded = self._rows = 0
        self._utterance: _Utterance | None = None
        self._reason = Reason.EMPTY

    async def run(self, request: Request) -> Reason:
        s = self._s
        while isinstance(segment := await s.receive(request), str):  # a segment stop keeps everything
            for start in range(0, len(segment), MOST_CHARACTERS):
                for word in self._words.feed(segment[start : start + MOST_CHARACTERS]):
                    await self._read(word)
                await s.spend(MOST_CHARACTERS)
        for word in self._words.feed("", final=True):  # reached only at a commit or the sentinel
            await self._read(word)
        await self._finish()
        await self._decode(len(self._frames))
        return self._reason

    async def _read(self, word: Word) -> None:
        so_far = self._utterance.step if self._utterance else 0
        if so_far >= (SENTENCE_TOKENS if word.after_stop else UTTERANCE_TOKENS):
            await self._finish()
        tokens = word.tokens
        if not self._utterance:
            if not word.sounds:
                return
            await self._begin()
            tokens = self._words.encode(word.text.lstrip())
        for token in tokens:
            await self._step(token)

    async def _begin(self) -> None:
        voice, backbone = self._voice, self._parts.talker.lead.backbone
        read = partial(self._parts.prefill.feed, self._s, voice.tokens, voice.rows, 0)
        await backbone.snapshots.begin(self._s, voice.name, len(voice.tokens), read)
        self._utterance = _Utterance(self._parts.config)
        self._reason = Reason.COMPLETE if self._reason is Reason.EMPTY else self._reason

    async def _finish(self) -> None:
        """Tells the model that the text is over, and lets it run until it has said all of it."""
        if not (utterance := self._utterance):
            return
        c, pages = self._parts.config, self._s.pages[self._parts.talker.lead.backbone.kv.pool]
        cap = c.speech_delay + c.steps_per_token * (utterance.step + SPARE_STEPS)
        cap = min(cap, pages.most_tokens - len(self._voice.tokens))
        await self._step(c.text_eos)
        while not utterance.over and utterance.step < cap:
            await self._step(ABSENT)
        self._reason = self._reason if utterance.over else Reason.CAPPED
        self._utterance = None

    async def _step(self, token: int) -> None:
        s, c, talker, utterance = self._s, self._parts.config, self._parts.talker, self._utterance
        assert utterance
        position = len(self._voice.tokens) + utterance.step
        if utterance.step < utterance.opening_steps:
            await self._open(utterance, token)
            return
        s.pages[talker.lead.backbone.kv.pool].grow(position + 1)
        if utterance.step < c.speech_delay:
            utterance.advance(await s.call(talker.lead, utterance.inputs(token), position), None)
            return
        may_end = int(token in (c.text_eos, ABSENT))  # it cannot have said what it has not been given
        phonemes, row = await s.call(talker, utterance.inputs(token), position, self._rows, may_end, self._settings)
        self._rows += 1
        self._frames += utterance.advance(phonemes, row)
        while len(self._frames) >= self._due:
            await self._decode(self._due)
            self._due = next(self._chunks)

    async def _open(self, utterance: "_Utterance", token: int) -> None:
        """Collects the opening tokens, and reads them together as a prompt: no output of those steps is fed back."""
        c, tokens = self._parts.config, utterance.opening
        tokens.append(EMBEDDING if token == ABSENT else token)
        utterance.step += 1
        if utterance.step == utterance.opening_steps:
            nothing = np.zeros((len(tokens), c.backbone.width), np.float32)
            await self._parts.prefill.feed(self._s, np.array(tokens)[:, None], nothing, len(self._voice.tokens))

    async def _decode(self, count: int) -> None:
        """Decodes and sends `count` frames. The codec is causal, with a few shapes, so any count is a sum of them."""
        pieces = []
        while count:
            size = max(size for size in CHUNK_SIZES if size <= count)
            pieces.append(await self._s.call(self._parts.codec, np.stack(self._frames[:size]), not self._decoded))
            del self._frames[:size]
            count, self._decoded = count - size, self._decoded + size
        if pieces:
            await self._s.speak(np.concatenate(pieces), self._parts.codec.rate)


class _Utterance:
    """One utterance's inputs. Phonemes begin some steps after the text, and codes some after that, each at BOS."""

    def __init__(self, c: Config) -> None:
        self.step, self.over = 0, False
        self.opening_steps = min(c.phoneme_delay, c.speech_delay)  # which hear only the text
        self.opening: list[int] = []  # their tokens
        self._c = c
        self._phonemes = np.full(c.phonemes.stack, ABSENT)
        self._row = np.full(c.columns, ABSENT)

    def inputs(self, token: int) -> NDArray[np.int64]:
        c = self._c
        if self.step == c.phoneme_delay:
            self._phonemes[:] = c.phonemes.bos
        if self.step == c.speech_delay:
            self._row[:] = c.audio_bos
        return np.concatenate([[token], self._phonemes, self._row])

    def advance(self, phonemes: NDArray[np.int64], row: NDArray[np.int64] | None) -> list[NDArray[np.int64]]:
        """Returns the row's frames, up to the first that holds EOS."""
        c, self.step = self._c, self.step + 1
        silent = (self._phonemes == ABSENT).any() or (self._phonemes == c.phonemes.eos).any()  # EOS is fed once
        self._phonemes[:] = ABSENT if silent or not c.phonemes.stack else phonemes
        if row is None:
            return []
        self._row, frames = row, []
        for frame in row.reshape(c.codebooks, c.stack).T:
            self.over |= bool((frame >= c.codes).any())
            if not self.over:
                frames.append(frame)
        return frames
