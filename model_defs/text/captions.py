"""A reply's text against the clock of its audio: which words a caller has heard after so many seconds."""

import re
from collections import deque
from typing import NamedTuple

from antiphon.scheduler.events import Text

CHARACTERS_PER_SECOND = 15  # for a phrase whose length is not yet known
KEPT_PHRASES = 4096


class _Phrase(NamedTuple):
    text: str
    start: float
    stop: float | None  # None if it lasts until the next one starts


class Captions:
    """Phrases, each with the seconds at which it is said. Within one, time is even over the characters."""

    def __init__(self) -> None:
        self.end: float | None = None  # of the audio, once the reply is whole
        self._phrases: deque[_Phrase] = deque(maxlen=KEPT_PHRASES)
        self._taken = 0  # characters of the first
        self._timed_until = 0.0

    def add(self, text: Text, audio_seconds: float = 0.0) -> None:
        """A phrase that states its length follows the last exactly. Any other starts after the audio so far."""
        if text.seconds is None:
            self._phrases.append(_Phrase(text.text, audio_seconds, None))
        else:
            start, self._timed_until = self._timed_until, self._timed_until + text.seconds
            self._phrases.append(_Phrase(text.text, start, self._timed_until))

    def take(self, seconds: float) -> str:
        """Removes and returns the whole words that have been said by then."""
        said, phrases = "", self._phrases
        while phrases:
            text, start, stop = phrases[0]
            if stop is None:
                stop = phrases[1].start if len(phrases) > 1 else self.end
            if stop is None or seconds < stop - 1e-3:
                length = len(text) / CHARACTERS_PER_SECOND if stop is None else stop - start
                reached = len(text) * (seconds - start) / max(length, 1e-3)
                cut = max([self._taken, *(word.end() for word in re.finditer(r"\S+", text) if word.end() <= reached)])
                said, self._taken = said + text[self._taken : cut], cut
                break
            said, self._taken = said + text[self._taken :], 0
            phrases.popleft()
        return said

    def until(self, seconds: float) -> str:
        """The whole words that had been said by then."""
        other = Captions()
        other.end, other._phrases = self.end, self._phrases.copy()
        return other.take(seconds)[self._taken :]
