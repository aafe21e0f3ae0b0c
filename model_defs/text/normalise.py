"""Rewrites one phrase as what a person would read aloud, in a form that espeak takes as plain text.

A phrase may start or end inside a span of markdown, so no rule here waits for a closing mark.
"""

import html
import unicodedata
from collections.abc import Callable
from typing import Any

import regex


def _table(entries: str) -> dict[str, str]:
    return dict(entry.strip().split(" ", 1) for entry in entries.split(","))


# Abbreviations and their readings, grouped by what their full stop can mean.
# These lead into the next word, so they never end a sentence.
TITLES = _table(
    "Mr Mister, Mrs Missus, Ms Miz, Prof Professor, Rev Reverend, Gen General, Col Colonel, Capt Captain,"
    "Lt Lieutenant, Sgt Sergeant, Sen Senator, Rep Representative, Gov Governor, Pres President, Mt Mount,"
    "vs versus, cf compare, e.g for example, E.g For example, i.e that is, I.e That is"
)
# These are parts of names, so a capital after them proves nothing.
NAME_PARTS = _table(
    "Dr Doctor, St Street, Ave Avenue, Rd Road, Blvd Boulevard, Jr Junior, Sr Senior, Inc Inc, Ltd Limited,"
    "Co Company, Corp Corporation, Bros Brothers, Dept Department, Ph.D PhD"
)
# These end a sentence if a capital follows.
SHORT_FORMS = _table("etc et cetera, approx approximately, al al, ft feet, lb pounds, lbs pounds, oz ounces")
# The same, but they are abbreviations only before a number.
LABELS = _table(
    "No Number, Fig Figure, Vol Volume, Ch Chapter, p page, pp pages, Jan January, Feb February, Mar March,"
    "Apr April, Jun June, Jul July, Aug August, Sep September, Sept September, Oct October, Nov November, Dec December"
)

_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "€": ("euro", "euros", "cent", "cents"),
}
_SCALES = _table("k thousand, m million, b billion, bn billion")
_OPERATORS = _table("* times, < less than, > greater than, <= at most, >= at least, != not equal to")

_Rules = list[tuple[Any, str | Callable[[Any], str]]]


def _rules(*rules: tuple[str, str | Callable[[Any], str]]) -> _Rules:
    return [(regex.compile(pattern), replacement) for pattern, replacement in rules]


def _any_of(words: dict[str, str]) -> str:
    return "|".join(map(regex.escape, words))


def _money(match: Any) -> str:
    one, many, one_cent, cents = _CURRENCIES[match["sign"]]
    whole, fraction, scale = match["whole"] or "0", match["fraction"] or "", match["scale"]
    if scale or len(fraction) not in (0, 2):
        words = [f"{whole}.{fraction}" if fraction else whole, scale and _SCALES.get(scale.lower(), scale), many]
        return " ".join(filter(None, words))
    count = int(fraction or 0)
    large = f"{whole} {one if whole == '1' else many}"
    small = f"{count} {one_cent if count == 1 else cents}"
    if count == 0:
        return large
    if whole == "0":
        return small
    return f"{large} {count}" if count >= 10 else f"{large} and {small}"


_MARKUP = _rules(
    (r"&(?:[a-z]+|#\d{1,7}|#x[0-9a-fA-F]{1,6});", lambda match: html.unescape(match[0])),
    (r"\x1b\[[\d;]*m", ""),  # terminal colours
    # Ligatures, degree signs, and bold or italic letters from the mathematical block, which espeak misreads.
    (r"[\ufb00-\ufb06\u2103\u2109\U0001d400-\U0001d7ff]+", lambda match: unicodedata.normalize("NFKC", match[0])),
    (r"[\r\v\f\x85\u2028\u2029]", "\n"),
    (r"[\p{Cf}\p{Variation_Selector}\u20e3]", ""),
    # Control characters include \x01, which starts one of espeak's commands.
    (r"[^\P{C}\n]|[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}\u2500-\u27bf\ufffd]", " "),
    (r"(?m)^ *(?:```|~~~)[\w+#-]* *$|^[-=_*|: ]{3,}$", ""),  # fences, rules, a table's ruler
    (r"(?m)^(?: *>)+", ""),
    (r"^\s*(?:#{1,6}|[-*+](?: \[[ xX]\])?)\s|\s#+\s*$", ""),
    (r"\s+", " "),
    (r"!(?=\[)|\[\^\w+\]|(?<=\])\((?:[^() ]|\([^() ]*\))*(?: \"[^\"]*\")?\)", ""),  # images, footnotes, link targets
    (r"</?(?:b|i|u|p|br|em|strong|code|sub|sup) ?/?>", " "),
    (r"\\(?=[^\w ])|`|~~|\b_+|_+\b", ""),
    (r"(?<=^|[ (\[])\*{1,3}(?=[^ *])|(?<=[^ *])\*{1,3}(?=[^\w*(]|$)", ""),  # emphasis, but not 2 * 3 or 2*3
)
_ENGLISH = _rules(
    (r"(?<=[\d)]) ?\*\* ?(?=\d)|(?<=\w)\^(?=\d)", " to the power of "),
    (r"(?<=[\d)]|\b\w)\*(?=[\d(]|\w\b)", " times "),
    (r"(?<=[\w)%] )([*<>]|[<>!]=)(?= [\w($£€-])", lambda match: _OPERATORS[match[1]]),
    (r"(?<=\p{L})(?=[$£€] ?\d)", " "),  # US$5
    (r"(?<=\d)\u2013(?=[$£€]?\d)|(?<=\d)-(?=[$£€]\d)", " to "),
    (
        r"(?P<sign>[$£€]) ?(?=\.?\d)(?P<whole>\d+(?:,\d{3})*)?(?:\.(?P<fraction>\d+))?"
        r"(?i:(?P<scale>k|m|bn?)\b| (?P<scale>thousand|[mb]illion|trillion)\b)?",
        _money,
    ),
    (r"(?<!\w)#(?=\d)", "number "),
    (r"(?<!\w)~(?=\d)", "about "),
    (r"\bSt\.(?= \p{Lu})(?<!(?:\d\w\w|\b(?:on|down|along|\d+) \p{Lu}\w+) St\.)", "Saint"),
    (r"(?<=\w \p{Lu}\w+ )Dr(?=\.(?! \p{Lu}))", "Drive"),
    (rf"(?<![\w.])({_any_of(LABELS)})\.(?= \d)", lambda match: LABELS[match[1]]),
    # An abbreviation keeps its full stop only at the end of the phrase, as espeak would end the sentence there.
    (
        rf"(?<![\w.])({_any_of(TITLES | NAME_PARTS | SHORT_FORMS)})(?:(?=\.\W*$)|\.(?!\w))",
        lambda match: (TITLES | NAME_PARTS | SHORT_FORMS)[match[1]],
    ),
    (r"(?<=(?<![\w.'\u2019])A)\.(?= .*\w)", "-"),  # without the hyphen the initial is read as the article
)
_PLAIN = _rules(
    (r"\d{16,}", lambda match: " ".join(match[0])),  # espeak drops the end of a very long number or word
    (r"\p{Latin}{50}(?=\p{Latin})", r"\g<0> "),
    (r"\b(?:\p{Lu}\.){2,}(?=['\u2019]s)", lambda match: match[0].replace(".", "")),
    (r"(?<=(?<![\w.'\u2019])(?:\p{Lu}|\p{L}(?:\.\p{L})+))\.(?!\w|\W*$)", ""),  # initials, U.S., p.m.
    (r"(?<=^ ?\d{1,3})[.)](?= .*\w)", ","),  # a list's number is information, so it is read
    (r"(?<=\w)(?:\.{3,}|…) ?(?=\w)", ", "),
    (r"(?<=\w) \| (?=\w)", ", "),  # table cells
    (r"(?<=\p{L})\*+(?=\p{L})", ""),
    (r"[\[\]<>|_•‣]|\*{2,}|(?<!\d ?)\*|\*(?! ?\d)", " "),  # espeak's [[phonemes]] and SSML need these brackets
    (r" +", " "),
    (r" (?=[.,!?;:](?: |$))|^ | $", ""),
)


def spoken(text: str, english: bool = True) -> str:
    """What the phonemiser should get for `text`; empty if there is nothing to say."""
    if not any(map(str.isalnum, text)):
        return ""
    text = unicodedata.normalize("NFC", text)
    for pattern, replacement in _MARKUP + (_ENGLISH if english else []) + _PLAIN:
        text = pattern.sub(replacement, text)
    return text if any(map(str.isalnum, text)) else ""
