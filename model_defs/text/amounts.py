"""Signs, ranges, fractions and money, in English."""

import unicodedata
from functools import partial
from typing import Any

from antiphon.model_defs.text.grammar import Read
from antiphon.model_defs.text.rules import Rules, rules, table
from antiphon.model_defs.text.units import PER, UNIT, unit_name, unit_rules

_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "€": ("euro", "euros", "cent", "cents"),
}
_SCALES = table("k thousand, m million, b billion, bn billion")
_DENOMINATORS = (*range(2, 11), 12, 16, 32, 64, 100, 1000)

_NUMBER = r"(?:\d++(?:,\d{3})*+(?:\.\d++)?+|\.\d++)"
_SIGN = r"[-\u2013\u2212]"
_DASH = r"[-\u2010-\u2013]"
_FRACTION = r"(?<![\w/.,])(?P<top>[1-9]\d{0,2})/(?P<bottom>[1-9]\d{0,3})(?![\w/]|[.,]\d)"


def amount_rules(read: Read) -> Rules:
    signs_and_ranges = rules(
        (r"(\d?) ?([¼-¾\u2150-\u215e])", _split_fraction),
        (r"(?<=\d)\u2044(?=\d)", "/"),
        (r"(?<![\w/.-])(\d+)-(?=[1-7]/[2-8]\b)", r"\1 "),  # 1-1/2
        (rf"(?<=^|[ (=:]){_SIGN}(?=[$£€]?\.?\d)", "minus "),
        (rf"([$£€]) ?{_SIGN}(?=\.?\d)", r" minus \1"),
        (r"(?<![\w.-])(\d+) ?[-\u2212] ?(?=\d+ ?=)|(?<=\d) ?\u2212 ?(?=\d)", r"\1 minus "),
        (rf"([$£€])(\d+\.\d\d|{_NUMBER}(?i:k|m|bn?)){_DASH}(?=\d)", r"\1\2 to \1"),
        (rf"([$£€])({_NUMBER}){_DASH}(?={_NUMBER}(?!%))", r"\2 to \1"),
        (
            # A chain such as 1-2-3, or the end of a name such as F-16-2, is no range.
            rf"(?<![\w.,]|\w{_DASH})(?P<from>(?P<sign>[$£€])?(?P<low>{_NUMBER})(?:/\d+)?"
            rf"(?:%|°[CF]?|st|nd|rd|th|s|[kKMB]|{UNIT})?)"
            rf"(?P<dash>{_DASH}| \u2013 | - (?=\S+[%\p{{L}}]|\S+ \p{{Ll}}|[$£€]))"
            rf"(?=(?P<next_sign>[$£€])?(?!0\d)(?P<high>{_NUMBER})(?P<part>/\d)?(?!{_DASH}\d))",
            _range,
        ),
    )
    prices = rules(
        (
            r"(?P<sign>[$£€]) ?(?=\.?\d)(?P<whole>\d+(?:,\d{3})*)?(?:\.(?P<fraction>\d+))?"
            rf"(?i:(?P<scale>k|m|bn?)\b| (?P<scale>thousand|[mb]illion|trillion)\b)?(?:{PER})?",
            lambda match: _money(match) + (f" per {unit_name(read, match['per'])}" if match["per"] else ""),
        ),
    )
    fractions = rules(
        (r"(?<![\w/.])(24/7|50/50|20/20|9/11)(?![\w/])", lambda match: match[0].replace("/", " ")),
        (rf"(?<=\b(?i:page|step|part|question|slide) ){_FRACTION}", r"\g<top> of \g<bottom>"),
        (
            rf"(?<=\b(?i:rated|rating|score[ds]?)(?::| is| of| it)? ){_FRACTION}|{_FRACTION}(?= stars)",
            r"\g<top> out of \g<bottom>",
        ),
        (rf"(?:(?<![\w/.,])(?P<whole>[1-9]\d?) )?{_FRACTION}", partial(_fraction, read)),
    )
    return signs_and_ranges + prices + unit_rules(read) + fractions


def _range(match: Any) -> str:
    low, high = (float(number.replace(",", "")) for number in match.group("low", "high"))
    if " " in match["dash"] and (low >= high or match["sign"] != match["next_sign"]):
        return str(match[0])  # the dash is punctuation: "$5 - 10% off"
    if (
        low > high
        and len(match["low"]) > 3
        and not match["low"].startswith(("19", "20"))
        and match["from"][-1].isdigit()
    ):
        return str(match[0])  # a name, such as "Form 1099-2", and neither a score nor "2024-25"
    is_even = low == high and match["from"].isdigit() and not match["part"]  # "50-50"
    return f"{match['from']} {'' if is_even else 'to '}"


def _split_fraction(match: Any) -> str:
    return f"{match[1]} {unicodedata.normalize('NFKC', match[2])}"


def _fraction(read: Read, match: Any) -> str:
    top, bottom = int(match["top"]), int(match["bottom"])
    if top == bottom <= 100:
        return str(match[0].replace("/", " out of "))
    return read(match[0]) if top < bottom and bottom in _DENOMINATORS else str(match[0])


def _money(match: Any) -> str:
    """Reads a price. wetext would say "four point seven five dollars"."""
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
