"""A reply's text against the clock of its audio."""

import re
from collections import deque

CHARACTERS_PER_SECOND = 15  # for a phrase whose audio is not yet all there
KEPT_PHRASES = 4096


class Captions:
    """Phrases, each with the second at which its audio starts. Within one, time is even over the characters."""

    def __init__(self) -> None:
        self.end: float | None = None  # of the audio, once the reply is whole
        self._phrases: deque[tuple[float, str]] = deque(maxlen=KEPT_PHRASES)
        self._taken = 0  # characters of the first

    def add(self, text: str, start: float) -> None:
        self._phrases.append((start, text))

    def take(self, seconds: float) -> str:
        """Removes and returns the whole words that have been said by then."""
        said, phrases = "", self._phrases
        while phrases:
            start, text = phrases[0]
            stop = phrases[1][0] if len(phrases) > 1 else self.end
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
        other.end = self.end
        for start, text in self._phrases:
            other.add(text, start)
        return other.take(seconds)[self._taken :]
