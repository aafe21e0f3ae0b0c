"""Tokenises text that is cut anywhere, to the tokens that it would have had whole."""

from collections.abc import Iterator
from typing import NamedTuple

import regex
from tokenizers import Tokenizer

MOST_CHARACTERS = 64  # in a word

# No token of a byte-level BPE spans the end of a word, or reaches into a space from before it.
_WORD = regex.compile(r" ?(?:[^ ]*?[\p{L}\p{M}](?=[^\p{L}\p{M}\p{N}'])|[^ ]+(?= ))")
_UNSEEN = regex.compile(r"(?!\s)\p{C}")
_SYMBOLS = r"[*_`\p{Extended_Pictographic}\p{Emoji_Modifier}\ufe0f]+"
_BETWEEN_WORDS = regex.compile(rf"(?<=[\p{{L}}\p{{N}}]){_SYMBOLS}(?=[\p{{L}}\p{{N}}])")
_UNSPOKEN = regex.compile(_SYMBOLS)
_TRAILING = regex.compile(rf"{_SYMBOLS}\Z")
_SPACES = regex.compile(r"\s+")
_SOUND = regex.compile(r"[\p{L}\p{N}]")
_STOP = regex.compile(r"[.!?][\"')\u2019\u201d]*$")


class Word(NamedTuple):
    text: str
    tokens: list[int]
    after_stop: bool  # it may begin a sentence

    @property
    def sounds(self) -> bool:
        return bool(_SOUND.search(self.text))


class Words:
    """Cuts streamed text into words. Each is given out as soon as the next character shows that it has ended."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._held = self._last = ""
        self._edge = " "  # the last character that was kept, and a symbol if any came after it

    def feed(self, text: str, final: bool = False) -> Iterator[Word]:
        self._held = _SPACES.sub(" ", self._held + self._spoken(text))
        while True:
            found = _WORD.match(self._held, endpos=MOST_CHARACTERS + 1)
            if not found and len(self._held) <= MOST_CHARACTERS and not (final and self._held.strip()):
                return
            end = found.end() if found else MOST_CHARACTERS
            text, self._held = self._held[:end], self._held[end:]
            after_stop, self._last = text.startswith(" ") and bool(_STOP.search(self._last)), text
            yield Word(text, self.encode(text), after_stop)

    def _spoken(self, text: str) -> str:
        """Removes symbols. One that joins two words becomes a space, which only the next character can show."""
        text = self._edge + _UNSEEN.sub("", text)
        spoken: str = _UNSPOKEN.sub("", _BETWEEN_WORDS.sub(" ", text))[1:]
        bare = _TRAILING.sub("", text)
        self._edge = bare[-1] if bare == text else f"{bare[-1]}*"
        return spoken

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return tokens
