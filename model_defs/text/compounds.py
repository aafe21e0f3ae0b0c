"""Tells where several words are read as a whole, such as "9:00 AM" or "Austin, TX 78701", so that no cut parts them."""

import regex

from antiphon.model_defs.text.dates import MONTHS
from antiphon.model_defs.text.rules import any_of

_MONTH = any_of({*MONTHS, *MONTHS.values()})
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)\w*"
# These often open an answer, whose first phrase should not wait to see whether they name a town.
_INTERJECTION = (
    "(?:Well|Sure|Yes|No|Yeah|Oh|Ah|Okay|Hi|Hello|Hey|Sorry|Thanks|Great|Right|Alright|So|Now|First|Next|Then|Finally"
    r"|However|Also|Please|\p{Lu}\p{Ll}{4,}ly)"
)
_NO_UNIT = r"(?!(?:and|but|or|so|because|if|when|that|which|who|is|are|was|were|in|on|at|for|from|with|by)$)"

# How the text so far ends, and how the next word starts.
_PAIRS = [
    (regex.compile(f"(?:^| )(?:{before})$", regex.REVERSE), regex.compile(after))
    for before, after in (
        (r"\S*\p{N}(?:\)|°|st|nd|rd|th| ?[AaPp]\.?[Mm]\.?)?", _NO_UNIT),
        (r"\S*\p{N}\S* (?:fl\.?|sq|degrees?|°)", r"oz|ft|mi|[CF]\b"),
        (r"\S*\p{N}\S*(?: \S+)? [-\u2013\u2014]|[$£€]", r"[$£€]?\d"),
        (rf"\W*{_MONTH}\.?(?: \S*\d(?:st|nd|rd|th)?)?,?", r"\d"),
        (rf"\W*{_WEEKDAY}(?:[.,:]| [-\u2013&]| and| or| to)?", rf"[-\u2013&\d]|{_MONTH}|{_WEEKDAY}|(?:and|or|to)$"),
        (r"(?i:on|due|until|since|dated)", r"\d\d?/"),
        (rf"\W*(?!{_INTERJECTION},)\p{{Lu}}\p{{Ll}}+,", r"\p{Lu}{2}\b"),
        (r"\S+ \p{Lu}{2},", r"\d{5}"),
        (r"\W*\p{Lu}[\p{L}'\u2019]*", r"[\p{Lu}\d]"),
        (r"\W*(?i:world|war|page|step|part|question|slide|rated|chapter|stage|phase|type)", r"war|[IVX]+\b|\d"),
    )
]


def may_go_on(words: list[str]) -> bool:
    """Whether the next word could be read together with the last of `words`."""
    tail = _tail(words)
    return any(before.search(tail) for before, _ in _PAIRS)


def goes_on(words: list[str], word: str) -> bool:
    """Whether `word` is read together with the last of `words`."""
    tail = _tail(words)
    return any(after.match(word) and before.search(tail) for before, after in _PAIRS)


def _tail(words: list[str]) -> str:
    return " ".join(words[-3:])[-60:]
