"""What a caller's words show about the turn: whether they are only a nod, and how long a pause should end them.

The lists of words are English. In another language, punctuation, digits and Smart Turn decide.
"""

from enum import Enum, auto

import regex

from antiphon.model_defs.hearing.transcriber import Hint
from antiphon.model_defs.hearing.transcripts import DIGIT, Transcript

NO_SPEECH = 0.6  # Whisper's probability, above which a few words are taken for noise
NOISE_WORDS = 3
WHOLE_NUMBERS = 10, 16  # digits: a phone number, and a card's

# Unprimed, Whisper hears a nod as some short word or other.
_FIRST_WORDS = "Mm Mhm Hmm Mmm mm Uh Um Oh Ah Yeah yeah Yes Yep Okay OK Right right"
NODS = Hint("Mm-hm. Yeah. Uh-huh. Okay. Mm-hmm.", tuple(_FIRST_WORDS.split()))
_HUM = regex.compile(r"mm+|h+m+|u+[hm]+|o[oh]+|a+h+|e+[rhm]+|ahem|ugh|huh|music|cough(s|ing)?")
_NOD = regex.compile(rf"{_HUM.pattern}|m+h+m+|yeah|yes|yep|yup|okay|ok|right|alright|sure|wow")
_PROTEST = regex.compile("stop|no|not|wait|but|hold|hang|sorry|what|why|bye")
_NEVER_LAST = regex.compile("an?|the|my|y?our|their|and|or|but|because|if|than|i'm|i'd|um|uh|er|let's")
_LAST_OF_QUESTIONS = regex.compile("of|to|for|with|from|at|i|we")
_SELDOM_LAST = regex.compile("on|in|by|about|is|are|was|like")
_LAST_DIGITS = regex.compile(rf"(?r)((?:{DIGIT.pattern}|\b(?:oh|double)\b)[ ,.-]*)+$")


class Ending(Enum):
    """How a turn's words end."""

    QUESTION = auto()
    UNFINISHED = auto()
    DOUBTFUL = auto()  # "Turn it on" is finished, and "Book it on" is not
    UNCLEAR = auto()


def _words(text: str) -> list[str]:
    return list(regex.findall(r"[\w']+", text.lower()))


def is_noise(transcript: Transcript) -> bool:
    """Whether it is a cough, a hum or music, which is never a turn. "Mm-hm" and "uh-huh" mean yes, and are not."""
    words = _words(transcript.text)
    doubted = transcript.no_speech > NO_SPEECH and len(words) <= NOISE_WORDS
    return doubted or (
        all(map(_HUM.fullmatch, words)) and words[:2] not in (["mm", "hm"], ["mm", "hmm"], ["uh", "huh"])
    )


def is_nod(text: str, brief: bool) -> bool:
    """Whether words that began like a nod are no more than that. Whisper makes any word of a `brief` hum."""
    words = _words(text)
    return not any(map(_PROTEST.fullmatch, words)) if brief else all(map(_NOD.fullmatch, words))


def ending(text: str, language: str) -> Ending:
    words, text = _words(text), text.rstrip("\"' ")
    last = words[-1] if words and language == "en" else ""
    if _NEVER_LAST.fullmatch(last):
        return Ending.UNFINISHED
    if text.endswith(("?", "\uff1f")) and len(text) > 10:  # a shorter one is often the start of a question
        return Ending.QUESTION
    digits = len(found.captures(1)) if (found := _LAST_DIGITS.search(text.lower())) else 0
    dictating = digits >= 3 or (digits and regex.search(r"(number|code) is\W+\w+\W*$", text.lower()))
    leans = _LAST_OF_QUESTIONS.fullmatch(last)
    if (dictating and digits not in WHOLE_NUMBERS) or leans or text.endswith((",", "-", "...", "\u2026")):
        return Ending.UNFINISHED
    return Ending.DOUBTFUL if _SELDOM_LAST.fullmatch(last) else Ending.UNCLEAR
