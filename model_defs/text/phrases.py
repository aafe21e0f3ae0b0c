"""Cuts incremental text into the phrases that Piper speaks one at a time.

Piper's text encoder is not causal, so the audio depends on where the cuts fall. They are decided a character at a
time from the text so far, and so cannot depend on how it was fed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import regex

from antiphon.model_defs.text.compounds import goes_on, may_go_on
from antiphon.model_defs.text.normalise import LABELS, NAME_PARTS, SHORT_FORMS, TITLES, spoken
from antiphon.model_defs.text.tags import Shown, TagFilter


class _Haste(NamedTuple):
    """The number of words from which an eager phrase ends..."""

    clause: int  # ...at a clause mark
    joint: int  # ...before a conjunction, preposition, relative word or auxiliary verb
    anywhere: int  # ...after any word that does not lean on the next


EAGER_PHRASES = (_Haste(clause=1, joint=3, anywhere=7), _Haste(clause=4, joint=9, anywhere=12))
EAGER_OVERRUN_WORDS = 4  # how long a run of leaning words may put off the cut
CLAUSE_CHARS = 120  # a sentence past both this...
CLAUSE_WORDS = 20  # ...and this ends at its next clause mark
CJK_CLAUSE_CHARS = 40
LONG_CHARS = 220  # a sentence this long is cut at the best gap between words
HARD_CHARS = 400  # no phrase's text is longer
CONTEXT_CHARS = 100  # of a sentence's earlier phrases, which bear on how the next is read


def _words(words: str) -> frozenset[str]:
    return frozenset(words.split())


_JOINTS = _words(
    "and but or nor so yet because although though while whereas if unless until when where whether than as "
    "about above across after against along among around at before behind below between by during for from in "
    "into near of on onto over since through to toward towards under upon with within without "
    "that which who whom whose is are was were has have had does did will would can could shall should might must"
)
_LEANING = _JOINTS | _words("a an the my your his her its our their every each very i it we they he she")
# After "U.S." or "St.", only one of these, capitalised, shows that a sentence has begun.
_OPENERS = _words(
    "A An The This That These Those There Then I It He She We They You My Your His Her Its Our Their "
    "And But So If When What Why How Where However In On At For As After Please"
)

_CJK_STOPS = "\u3002\uff01\uff1f\uff61"
_CJK_CLAUSE_MARKS = "\uff0c\u3001\uff1b\uff1a"
_STOPS = tuple("!?…\u0964\u061f\u06d4")  # with Devanagari's and Arabic's
_CLAUSE_MARKS = (*",;:\u2014\u2013\u060c", "--")
_WRAPPING = r"(?:\x1b\[[\d;]*m|[\p{Ps}\p{Pe}\p{Pi}\p{Pf}\p{So}\p{Sk}\p{Cf}\p{Variation_Selector}\"'*_~])*"
_CORE = regex.compile(rf"{_WRAPPING}(.*?){_WRAPPING}", regex.DOTALL)
_INITIALS = regex.compile(r"(?!I$)\p{Lu}|\p{L}(?:\.\p{L})+")
_NUMBER = regex.compile(r"\d{1,3}[.)]")
_ONE_LINE_BLOCK = regex.compile(r"#{1,6}\s|\||```|~~~|[-=_*]{3,}\s*$")  # heading, table row, fence, rule
_BLOCK_START = regex.compile(r"[-*+•]|#{1,6}|\|.*|```.*|~~~.*")


@dataclass(frozen=True)
class Phrase:
    text: str  # a slice of the input, untouched
    spoken: str  # for the phonemiser; empty if there is nothing to say


class Phraser:
    """Cuts streamed text into phrases. With `eager` the first ones are short, so that slow text is spoken early.

    `english` and `grammar` are those of `spoken`.
    """

    def __init__(self, eager: bool = False, english: bool = True, grammar: bool = True) -> None:
        self._eager: tuple[_Haste, ...] = EAGER_PHRASES if eager else ()
        self._english, self._grammar = english, grammar
        self._reset()

    def _reset(self) -> None:
        self._tags = TagFilter()
        self._source = ""  # the input since the last cut
        self._held = ""  # the same, without what the tags hide
        self._widths: list[int] = []  # how much of the source each held character stands for
        self._hidden = 0  # how much of the source follows the last of them
        self._sentence = ""  # the end of the sentence's earlier phrases
        self._line = ""  # the current line from its first word on, which may predate the last cut
        self._previous = ""
        self._in_list = False
        self._haste = self._eager  # for the phrases still to come

    def feed(self, text: str) -> list[Phrase]:
        """The phrases that `text` completes."""
        return [phrase for char in text for phrase in self._add(self._tags.feed(char))]

    def flush(self) -> list[Phrase]:
        """Returns the remaining text as phrases, and starts afresh."""
        phrases = list(self._add(self._tags.flush()))
        if self._source:
            phrases.append(self._take(len(self._held)))
        self._reset()
        return phrases

    def _add(self, shown: Shown) -> Iterator[Phrase]:
        for original, char in shown:
            self._source += original
            self._hidden += 1
            if char:
                yield from self._hold(char)
            if char and char != original and self._source and self._held.isspace():
                yield self._take(len(self._held))  # so that no phrase starts inside a <think> block and ends outside
            if len(self._source) >= HARD_CHARS:
                gaps = (index + 1 for index, held in enumerate(self._held) if _is_gap(held))
                yield self._take(max(gaps, default=len(self._held)))

    def _hold(self, char: str) -> Iterator[Phrase]:
        self._held += char
        self._widths.append(self._hidden)
        self._hidden = 0
        if len(self._line) < HARD_CHARS and (self._line or not _is_gap(char)):
            self._line += char
        if cut := self._cut(char):
            yield self._take(cut)
        if char in "\r\n" and self._previous + char != "\r\n":
            if self._ends_block() and self._held.strip():
                yield self._take(len(self._held))
            self._line = ""
        self._previous = char

    def _take(self, cut: int) -> Phrase:
        """Makes a phrase of the first `cut` held characters. If that is all of them, it takes the whole source."""
        text, self._held = self._held[:cut], self._held[cut:]
        size = sum(self._widths[:cut])
        del self._widths[:cut]
        if not self._held:
            size, self._hidden = len(self._source), 0
        source, self._source = self._source[:size], self._source[size:]
        phrase = Phrase(source, spoken(text, self._english, self._grammar, self._sentence))
        if phrase.spoken:
            self._haste = self._haste[1:]
            self._sentence = "" if phrase.spoken.endswith((".", *_STOPS)) else (self._sentence + text)[-CONTEXT_CHARS:]
        return phrase

    def _ends_block(self) -> bool:
        if self._line:
            return bool(_ONE_LINE_BLOCK.match(self._line))
        self._in_list = False
        return True

    def _cut(self, char: str) -> int:
        """How many held characters make a phrase, now that `char` is the last of them; 0 for none yet."""
        held = self._held
        if char in _CJK_STOPS or (char in _CJK_CLAUSE_MARKS and (self._haste or len(held) >= CJK_CLAUSE_CHARS)):
            return len(held)
        cut = 0
        if len(held) > 1 and _is_gap(char) != _is_gap(held[-2]):
            words = held.replace("\ufeff", " ").split()
            if keep := self._at_word_end(words) if _is_gap(char) else _at_word_start(words):
                cut = _offset(held, words[:keep])
        return cut

    def _at_word_end(self, words: list[str]) -> int:
        """How many of `words` make a phrase."""
        count, last = len(words), _core(words[-1])
        if self._line[:-1] == words[-1] and self._starts_block(words):
            return count - 1
        if _ends_sentence(words):
            return count
        if count > 1 and _opens_sentence(_core(words[-2]), last):
            return count - 1
        # A cut after a word that may be part of a compound waits for the next word.
        earlier = words[:-1]
        if earlier and self._early_cut(earlier) == count - 1 and not goes_on(earlier, words[-1]):
            return count - 1
        keep = self._early_cut(words)
        if keep and not (may_go_on(words) if keep == count else goes_on(earlier, words[-1])):
            return keep
        return _best_gap(words) if len(" ".join(words)) >= LONG_CHARS else 0

    def _early_cut(self, words: list[str]) -> int:
        """How many of `words` would make a phrase inside a sentence."""
        if self._haste and (keep := _eager_cut(words, self._haste[0])):
            return keep
        is_long = len(words) >= CLAUSE_WORDS and len(" ".join(words)) >= CLAUSE_CHARS
        return len(words) if is_long and _core(words[-1]).endswith(_CLAUSE_MARKS) else 0

    def _starts_block(self, words: list[str]) -> bool:
        """Whether the last word, which is the first of its line, marks a list item, heading, table row or fence."""
        # As in CommonMark, only "1." interrupts a paragraph: any other number may end a wrapped sentence.
        if _NUMBER.fullmatch(words[-1]) and (self._in_list or len(words) == 1 or words[-1][:-1] == "1"):
            self._in_list = True
            return True
        return bool(_BLOCK_START.fullmatch(words[-1]))


def _is_gap(char: str) -> bool:
    return char.isspace() or char == "\ufeff"


def _core(word: str) -> str:
    """A word without the quotes, brackets, emphasis, colours and emoji around it."""
    return word if word.isalnum() else str(_CORE.fullmatch(word)[1])


def _offset(text: str, words: list[str]) -> int:
    """Where the leading `words` of `text` end, with the one space after them."""
    end = 0
    for word in words:
        end = text.index(word, end) + len(word)
    return end + 1


def _is_name_part(core: str) -> bool:
    stem = core[:-1]
    return core.endswith(".") and stem not in TITLES and (stem in NAME_PARTS or bool(_INITIALS.fullmatch(stem)))


def _is_short_form(core: str) -> bool:
    return core.endswith(".") and (core[:-1] in SHORT_FORMS or core[:-1] in LABELS)


def _ends_sentence(words: list[str]) -> bool:
    last = _core(words[-1])
    if not last.endswith("."):
        return last.endswith(_STOPS)
    is_list_number = _NUMBER.fullmatch(last) and not any(map(str.isalnum, "".join(words[:-1])))
    return not (is_list_number or last[:-1] in TITLES or _is_name_part(last) or _is_short_form(last))


def _opens_sentence(before: str, word: str) -> bool:
    """Whether `word` shows that the abbreviation before it also ended a sentence."""
    if _is_name_part(before):
        return regex.split("[,'\u2019]", word)[0] in _OPENERS
    return _is_short_form(before) and word[:1].isupper()


def _at_word_start(words: list[str]) -> int:
    """How many words make a phrase, where the first letter after "etc." or "No." shows that a sentence ended there."""
    return len(words) - 1 if len(words) > 1 and words[-1].isupper() and _is_short_form(_core(words[-2])) else 0


def _leans(word: str) -> bool:
    """Whether it needs the next word: articles, prepositions, titles, and the parts of "$5 million" or "2 * 3"."""
    core = _core(word)
    is_title = core.endswith(".") or core in (*TITLES, "Dr", "St")
    return is_title or core.lower() in _LEANING or not any(map(str.isalpha, core))


def _is_joint(before: str, after: str) -> bool:
    return _core(after) in _JOINTS and (not _leans(before) or before[-1].isdigit())


def _eager_cut(words: list[str], haste: _Haste) -> int:
    said = sum(any(map(str.isalnum, word)) for word in words)
    if said >= haste.clause and _core(words[-1]).endswith(_CLAUSE_MARKS):
        return len(words)
    if said > haste.joint and _is_joint(words[-2], words[-1]):
        return len(words) - 1
    overrun = EAGER_OVERRUN_WORDS if _leans(words[-1]) else 0
    return len(words) if said >= haste.anywhere + overrun else 0


def _best_gap(words: list[str]) -> int:
    """The last of the most natural gaps that leave the phrase a third of the words."""

    def rank(gap: int) -> tuple[bool, bool, bool, bool, int]:
        before, after = words[gap - 1], words[gap]
        is_free = not goes_on(words[:gap], after)
        return is_free, _core(before).endswith(_CLAUSE_MARKS), _is_joint(before, after), not _leans(before), gap

    return max(range(len(words) // 3 + 1, len(words)), key=rank, default=len(words))
