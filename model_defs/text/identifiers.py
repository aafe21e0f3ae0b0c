"""Phone numbers, codes and addresses, which are read a character at a time, in English."""

from functools import partial
from typing import Any

import regex

from antiphon.model_defs.text.grammar import Read
from antiphon.model_defs.text.rules import Rules, rewrite, rules
from antiphon.model_defs.text.units import NOT_COUNTED

_START, _END = r"(?<![\w.,/$£€]|\d[-:])", r"(?![\w%/]|[-.,:]\d)"
_CUE_CHARS = 100  # how far before a number its cue may start
_LINK = r"(?:[:,]? (?i:number|no\.|is|was|are|will be|me|us|back|at|on)\b\.?){0,4}:? ?#?"
# A number that follows one of these is a code from three digits on...
_CODE_CUE = regex.compile(
    r"\b(?i:(?:code|pin|passcode|password|otp|cvv|zip|extension|ext\.?)"
    rf"(?:(?: (?:for|to|on|from|you|we|I)(?: \w+){{1,4}})(?= is| was))?{_LINK}|(?:call|dial|end(?:s|ing) in) )$",
    regex.REVERSE,
)
# ...and one that follows these, from five, unless it is round.
_NUMBER_CUE = regex.compile(
    r"(?:\b(?i:(?<!(?:the|a|total|large|prime|even|odd) )number|id|account|order|ticket|case|invoice|reference|ref\.?"
    r"|confirmation|tracking|booking|serial|policy|card|phone|tel\.?|fax|mobile|cell|call|text|reach)"
    rf"{_LINK}|#)$",
    regex.REVERSE,
)
_LABEL = regex.compile(r"(?:\b(?i:code|pin|passcode|id|number):? |#)$", regex.REVERSE)  # then a plural is a verb
_UNCOUNTED = regex.compile(NOT_COUNTED)
_QUANTITY_CUE = regex.compile(
    r"(?:\b(?i:population|total|sum|count|amount|balance|result|answer|product|equals|about|around|over|nearly)"
    r"(?: \w+){0,4}|[=*+]) $",
    regex.REVERSE,
)
_STATE = (
    "A[KLRZ]|C[AOT]|D[CE]|FL|GA|HI|I[ADLN]|K[SY]|LA|M[ADEINOST]|N[CDEHJMVY]|O[HKR]|PA|RI|S[CD]|T[NX]|UT|V[AT]|W[AIVY]"
)
_ALSO_WORDS = "AL|AR|CT|HI|ID|IN|LA|MA|MD|ME|MS|OH|OK|OR|PA|VA"  # these are states only before a ZIP code
_ZIP = rf"[0-9]{{5}}(?:-[0-9]{{4}})?{_END}"
_TOWN = r"(?<=\b\p{Lu}\p{Ll}+,? )"
_NAMED_STATE = (
    r"(?:Ala(?:bam|sk)a|Arizona|(?:Ar)?[Kk]ansas|California|Colorado|Connecticut|Delaware|Florida|Georgia|Hawaii|Idaho"
    r"|Illinois|Indiana|Iowa|Kentucky|Louisiana|Maine|Maryland|Massachusetts|Michigan|Minnesota|Mississippi|Missouri"
    r"|Montana|Nebraska|Nevada|New (?:Hampshire|Jersey|Mexico|York)|Carolina|Dakota|Ohio|Oklahoma|Oregon|Pennsylvania"
    r"|Rhode Island|Tennessee|Texas|Utah|Vermont|Virginia|Washington|Wisconsin|Wyoming)"
)


def _in_groups(match: Any) -> str:
    """Digit by digit, with a pause after each group as written, or else after every three or four."""
    groups = []
    for digits in regex.findall(r"\d+", match[0]):
        while len(digits) > 5:
            size = 4 if len(digits) % 4 == 0 else 3
            groups.append(digits[:size])
            digits = digits[size:]
        groups.append(digits)
    return ("plus " if match[0].startswith("+") else "") + ", ".join(map(" ".join, groups))


_BY_SHAPE = rules(
    (
        rf"(?<![\w)])\+(?=(?:[-. ()]{{0,2}}\d){{8}})\d+(?:[-. ]?\(\d+\) ?\d+)?(?:[-. ]\d+){{0,5}}{_END}{NOT_COUNTED}",
        _in_groups,
    ),
    (rf"{_START}(?:1[-. ])?(?:\(\d{{3}}\) ?\d{{3}}[-. ]?|\d{{3}}[-. ]\d{{3}}[-. ])\d{{4}}{_END}", _in_groups),
    (rf"{_START}\d{{3}}-(?!\d\d00)\d{{4}}{_END}{NOT_COUNTED}|{_START}\d{{3}}-0\d{{3}}{_END}", _in_groups),
    (rf"{_START}(?:(?=[\d-]{{9}})\d+(?:-\d+){{2,}}|\d(?:-\d){{2,}}){_END}", _in_groups),
    (rf"{_START}(?!(?:(?:19|20)\d\d ?){{3}})\d{{4}}(?: \d{{4}}){{2,3}}{_END}", _in_groups),  # a card, but not years
    (rf"(?<!\d ){_START}0\d{{2,4}}(?: \d{{3,6}}){{1,2}}{_END}", _in_groups),
    (rf"(?<=(?:{_TOWN}(?:{_STATE}),?|\b{_NAMED_STATE}) ){_ZIP}{NOT_COUNTED}", _in_groups),
)
_DIGITS = regex.compile(rf"{_START}(?:\d{{3,}}(?:-\d+)*|\d{{3}} \d{{3}}(?!\d))(?: \d{{3,4}}(?!\d))*{_END}")


def address_rules(read: Read) -> Rules:
    return rules(
        (r"(?<![\w.+-])([\w.+-]{1,64})@((?:[\w-]{1,63}\.){1,4}\p{L}{2,24})\b", partial(_email, read)),
        (r"(?<=(?:@|://|www\.|\.(?:com|org|net)/)\S{0,80})_", " underscore "),
        (
            rf"{_TOWN}(?:{_STATE})(?=,? {_ZIP})"
            rf"|{_TOWN}(?<=, )(?!{_ALSO_WORDS})(?:{_STATE})(?![\w-]| \p{{Lu}}|,? (?:and |or )?\p{{Lu}}{{2}})",
            lambda match: read(f"Town, {match[0]}").removeprefix("Town, "),
        ),
    )


def spell_digits(text: str, before: str) -> str:
    """Spells out the numbers in `text` that are not quantities. `before` is the sentence so far, which may tell."""

    def spell(match: Any) -> str:
        lead = f"{before.strip()} {match.string[: match.start()]}"[-_CUE_CHARS:]
        may_be_code = _LABEL.search(lead) or _UNCOUNTED.match(match.string, match.end())
        return _in_groups(match) if may_be_code and _is_code(match[0], lead) else str(match[0])

    return str(_DIGITS.sub(spell, rewrite(text, _BY_SHAPE)))


def _is_code(number: str, lead: str) -> bool:
    if _CODE_CUE.search(lead) or number.startswith("0"):
        return True
    if number.endswith("000"):
        return False
    if len(number) >= 5 and _NUMBER_CUE.search(lead):
        return True
    return len(number) >= 10 and number.isdigit() and not _QUANTITY_CUE.search(lead)


def _email(read: Read, match: Any) -> str:
    address = match[0]
    reading = read(address) if address.isascii() else address
    # The grammar leaves the marks of an address that it does not know.
    for mark, name in (("_", "underscore"), (".", "dot"), ("-", "dash"), ("@", "at")):
        reading = reading.replace(mark, f" {name} ")
    return reading
