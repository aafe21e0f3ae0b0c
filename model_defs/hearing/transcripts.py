"""Gets a trustworthy transcript out of Whisper, which repeats itself in a short window and loops on runs of digits."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex

from antiphon.model_defs.hearing.transcriber import Decoded, Transcriber
from antiphon.model_defs.hearing.vad import FRAME_SAMPLES
from antiphon.model_defs.networks.whisper import RATE
from antiphon.scheduler.errors import Unsupported
from antiphon.scheduler.events import Samples
from antiphon.scheduler.session import SessionCore

AUTO = "auto"
SURE_OF_LANGUAGE = 0.7  # it takes this probability to change language, and speech that is not BRIEF
BRIEF_SECONDS = 1.8  # with its margins, a word or two
NUMBER_DIGITS = 5  # a transcript with this many is heard again in the whole window, where digits are far more exact
DIGITS_PER_SECOND = 5  # nobody dictates faster
LOOP_WORDS = 8  # people say "no, no, no", and go on
LEAST_PIECE_SECONDS = 0.5  # of speech that is cut at its pauses because it loops
DIGIT = regex.compile(r"\d|\b(?i:zero|one|two|three|four|five|six|seven|eight|nine)\b")


class Transcript(NamedTuple):
    text: str
    no_speech: float = 0.0  # Whisper's probability that the sound was something else
    language: str = "en"
    final: bool = True  # or else it is a draft that holds a number, which `Transcripts.finish` hears again


def check_language(ear: Transcriber, language: str) -> str:
    """Whisper's code for a language tag such as `de` or `pt-BR`, or AUTO."""
    if (code := regex.split("[-_]", language.lower())[0]) not in (AUTO, *ear.languages):
        known = ", ".join(sorted(ear.languages)[:8]) + ", ..." * (len(ear.languages) > 8)
        raise Unsupported(f"the recogniser has no language {language!r}: give auto, or a code such as {known}")
    return str(code)


class Transcripts:
    """Transcribes one session's speech. With `detects`, `language` follows the caller's."""

    def __init__(self, s: SessionCore, ear: Transcriber, language: str = "en") -> None:
        self._s, self._ear, self.language = s, ear, "en"
        self.expect(language)

    def expect(self, language: str) -> None:
        self.detects = language == AUTO
        self.language = self.language if self.detects else language

    async def transcribe(self, samples: Samples) -> Transcript:
        """Transcribes up to 30 s."""
        return await self.finish(samples, await self.draft(samples))

    async def draft(self, samples: Samples) -> Transcript:
        """A quick transcript, from a window that is just long enough."""
        if not len(samples):
            return Transcript("", language=self.language)
        ear, brief, language = self._ear, len(samples) <= BRIEF_SECONDS * RATE, self.language
        decoded = await self._decode(samples, language)
        likeliest = ear.languages[int(decoded.languages.argmax())]
        if self.detects and not brief and likeliest != language and decoded.languages.max() >= SURE_OF_LANGUAGE:
            decoded = await self._decode(samples, language := likeliest)
        text = self._text(decoded.tokens)
        if (once := _said_once(text)) != text and not _digits(once):
            return Transcript(once, decoded.no_speech, language)
        doubtful = self._runs_on(samples, decoded) or _starts_over(decoded.tokens) or _has_a_number(text)
        return Transcript(once, decoded.no_speech, language, final=not doubtful)

    async def finish(self, samples: Samples, draft: Transcript) -> Transcript:
        """The final transcript of the speech that a draft is of."""
        self.language = draft.language if self.detects else self.language
        if draft.final:
            return draft
        decoded = await self._ear.decode(self._s, samples, draft.language, self._ear.cap(samples), whole=True)
        text = self._text(decoded.tokens)
        if self._ear.trained and (self._runs_on(samples, decoded) or _has_repeated_digits(text)):
            text = await self._in_pieces(samples, draft.language)
        return draft._replace(text=text, final=True)

    async def _decode(self, samples: Samples, language: str) -> Decoded:
        def repeats(tokens: list[int]) -> bool:
            return _said_once(text := self._text(tokens), looping=True) != text

        return await self._ear.decode(self._s, samples, language, self._ear.cap(samples), enough=repeats)

    async def _in_pieces(self, samples: Samples, language: str) -> str:
        """Cuts speech at its quietest middle point, and again any half that still loops."""
        texts = []
        for half in np.split(samples, [_quietest(samples)]):
            decoded = await self._decode(half, language)
            text = self._text(decoded.tokens)
            if not (self._runs_on(half, decoded) or _said_once(text) != text or _has_repeated_digits(text)):
                texts.append(text)
            elif len(half) >= 3 * LEAST_PIECE_SECONDS * RATE:
                texts.append(await self._in_pieces(half, language))
            else:
                texts.append(_at_most(_said_once(text), len(half) / RATE))
        return " ".join(filter(None, texts))

    def _runs_on(self, samples: Samples, decoded: Decoded) -> bool:
        """Whether a transcript is longer than its speech could be."""
        digits = _digits(self._text(decoded.tokens))
        return len(decoded.tokens) >= self._ear.cap(samples) or digits > DIGITS_PER_SECOND * len(samples) / RATE

    def _text(self, tokens: list[int]) -> str:
        return str(self._ear.tokenizer.decode(tokens)).strip()


def _digits(text: str) -> int:
    return len(DIGIT.findall(text))


def _has_repeated_digits(text: str) -> bool:
    """Whether a pattern goes on for eight digits or more, where Whisper loses count. A round amount is no such run."""
    runs = regex.finditer(r"(\d{1,4})\1{2,}", regex.sub(r"[ .-]|, ", "", text), overlapped=True)
    return any(len(run[0]) >= 8 for run in runs)


def _has_a_number(text: str) -> bool:
    """Whether it has many digits, or four in a row. Among digits, Whisper may write "for" and "to" for 4 and 2."""
    return _digits(text) >= NUMBER_DIGITS or bool(regex.search(r"\d(?:[ ,.-]*(?:\d|for|to)){2,}[ ,.-]*\d", text))


def _said_once(text: str, looping: bool = False) -> str:
    """The text's first part, if all the rest repeats that part's words.

    With `looping`, only if it does so more often than people do. The last copy may be unfinished from the third on.
    """
    found = list(regex.finditer(r"\w+", text))
    words = [word[0].lower() for word in found]
    for size in range(1, len(words) // 2 + 1):
        enough = len(words) >= max(2 * size + 2, LOOP_WORDS) or not looping
        last = words[-1] == words[-size - 1] or (len(words) > 2 * size and words[-size - 1].startswith(words[-1]))
        if enough and last and words[size:-1] == words[: -size - 1]:
            return text[: found[size].start()].strip()
    return text


def _starts_over(tokens: list[int]) -> bool:
    pairs = list(pairwise(tokens))
    return bool(pairs) and pairs[0] in pairs[1:]


def _at_most(text: str, seconds: float) -> str:
    """Shortens a loop of digits to as many as fit in this much speech, at an easy pace."""
    ends = [digit.end() for digit in DIGIT.finditer(text)]
    count = max(1, round(1.5 * seconds))
    return text[: ends[count - 1]] if len(ends) > count else text


def _quietest(samples: Samples) -> int:
    """The sample at the quietest point of the middle half."""
    energy = np.square(samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES]).reshape(-1, FRAME_SAMPLES).mean(1)
    calm, quarter = np.convolve(energy, np.ones(3), "same"), len(energy) // 4
    return (quarter + int(calm[quarter : len(calm) - quarter].argmin())) * FRAME_SAMPLES + FRAME_SAMPLES // 2
