"""Rewrites one phrase as what a person would read aloud, in a form that espeak takes as plain text.

A phrase may start or end inside a span of markdown, so no rule here waits for a closing mark.
"""

import html
import unicodedata
from functools import cache

import regex

from antiphon.model_defs.text.amounts import amount_rules
from antiphon.model_defs.text.capitals import read_capitals
from antiphon.model_defs.text.dates import MONTHS, date_rules
from antiphon.model_defs.text.grammar import Read, normalizer, read_span
from antiphon.model_defs.text.identifiers import address_rules, spell_digits
from antiphon.model_defs.text.rules import Rules, any_of, rewrite, rules, table

MOST_NUMBERS = 64  # a phrase with more does without wetext, which takes about a millisecond for each


# Abbreviations and their readings, grouped by what their full stop can mean.
# These lead into the next word, so they never end a sentence.
TITLES = table(
    "Mr Mister, Mrs Missus, Ms Miz, Prof Professor, Rev Reverend, Gen General, Col Colonel, Capt Captain,"
    "Lt Lieutenant, Sgt Sergeant, Sen Senator, Rep Representative, Gov Governor, Pres President, Mt Mount,"
    "vs versus, cf compare, e.g for example, E.g For example, i.e that is, I.e That is"
)
# These are parts of names, so a capital after them proves nothing.
NAME_PARTS = table(
    "Dr Doctor, St Street, Ave Avenue, Rd Road, Blvd Boulevard, Jr Junior, Sr Senior, Inc Inc, Ltd Limited,"
    "Co Company, Corp Corporation, Bros Brothers, Dept Department, Ph.D PhD"
)
# These end a sentence if a capital follows.
SHORT_FORMS = table(
    "etc et cetera, approx approximately, al al, ft feet, lb pounds, lbs pounds, oz ounces, tsp teaspoons,"
    "tbsp tablespoons, fl fluid"
)
# The same, but they are abbreviations only before a number.
LABELS = table("No Number, Fig Figure, Vol Volume, Ch Chapter, p page, pp pages, ext extension, Ext Extension") | {
    short: month for short, month in MONTHS.items() if short != month
}

_OPERATORS = table("* times, < less than, > greater than, <= at most, >= at least, != not equal to")

_MARKUP = rules(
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
    (r"\\(?=[^\w ])|`|~~|\b_+|_+\b(?!@)", ""),
    (r"(?<=^|[ (\[])\*{1,3}(?=[^ *])|(?<=[^ *])\*{1,3}(?=[^\w*(]|$)", ""),  # emphasis, but not 2 * 3 or 2*3
)
_OPERATIONS = rules(
    (r"(?<=[\d)]) ?\*\* ?(?=\d)|(?<=\w)\^(?=\d)", " to the power of "),
    (r"(?<=[\d)]|\b\w)\*(?=[\d(]|\w\b)", " times "),
    (r"(?<=[\w)%] )([*<>]|[<>!]=)(?= [\w($£€-])", lambda match: _OPERATORS[match[1]]),
    (r"(?<=\p{L})(?=[$£€] ?\d)", " "),  # US$5
)
_ABBREVIATIONS = rules(
    (r"(?<!\w)#(?=\d)", "number "),
    (r"(?<!\w)~(?=\d)", "about "),
    (r"\bSt\.(?= \p{Lu})(?<!(?:\d\w\w|\b(?:on|down|along|\d+) \p{Lu}\w+) St\.)", "Saint"),
    (r"(?<=\w \p{Lu}\w+ )Dr(?=\.(?! \p{Lu}))", "Drive"),
    (rf"(?<![\w.])({any_of(LABELS)})\.(?= \d)", lambda match: LABELS[match[1]]),
    # An abbreviation keeps its full stop only at the end of the phrase, as espeak would end the sentence there.
    (
        rf"(?<![\w.])({any_of(TITLES | NAME_PARTS | SHORT_FORMS)})(?:(?=\.\W*$)|\.(?!\w))",
        lambda match: (TITLES | NAME_PARTS | SHORT_FORMS)[match[1]],
    ),
    (r"(?<=(?<![\w.'\u2019])A)\.(?= .*\w)", "-"),  # without the hyphen the initial is read as the article
)
_PLAIN = rules(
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


def spoken(text: str, english: bool = True, grammar: bool = True, before: str = "") -> str:
    """What the phonemiser should get for `text`; empty if there is nothing to say.

    Without `grammar`, wetext is never imported, and the spans that it would read stay as they are. `before` is the
    earlier part of the sentence, which may show that a number is a code.
    """
    if not any(map(str.isalnum, text)):
        return ""
    text = rewrite(unicodedata.normalize("NFC", text), _MARKUP)
    if english:
        text = _english(text, grammar, before and rewrite(before, _MARKUP))
    text = rewrite(text, _PLAIN)
    return text if any(map(str.isalnum, text)) else ""


def load_grammar() -> None:
    """Does now the slow work that the first English phrase would otherwise do."""
    normalizer()
    _span_rules(True)
    _span_rules(False)


def _english(text: str, grammar: bool, before: str) -> str:
    numbers = len(regex.findall(r"\p{N}+", text))
    addresses, dates, amounts = _span_rules(grammar and numbers <= MOST_NUMBERS)
    text = read_capitals(rewrite(text, addresses + _OPERATIONS), before)
    text = rewrite(text, dates)
    if numbers:
        text = rewrite(spell_digits(text, before), amounts)
    return rewrite(text, _ABBREVIATIONS)


@cache
def _span_rules(grammar: bool) -> tuple[Rules, Rules, Rules]:
    read: Read = read_span if grammar else str
    return address_rules(read), date_rules(read), amount_rules(read)
