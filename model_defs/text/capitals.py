"""Roman numerals, and sentences in capitals, in English."""

from typing import Any

import regex

from antiphon.model_defs.text.dates import ordinal
from antiphon.model_defs.text.rules import rewrite, rules

_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50}
_NUMERAL = r"(?=[IVXL])(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[IVXL])\b"
_RULER = (
    r"(?:Henry|Edward|George|William|Richard|Charles|James|Elizabeth|Mary|Louis|Philip|Felipe|Napoleon|Frederick|Peter"
    r"|Catherine|Alexander|Nicholas|Ivan|Wilhelm|Ramesses|Paul|John|Pius|Leo|Benedict|Gregory|Clement)"
)
_TITLED = r"(?:King|Queen|Pope|Emperor|Empress|Tsar|Prince|Pharaoh)(?: \p{Lu}\p{Ll}+){1,2}"
_LABEL = r"(?:Chapter|Part|Act|Scene|Book|Volume|Section|Article|Title|Phase|Stage|Type|Class|Level|Grade|Episode|Bowl)"
_NAME = r"(?!(?:An|The|Start|Give|No|Your|His|Her) )\p{Lu}\p{Ll}+"
# These show that the "I" before them is the pronoun.
_VERB = r"\p{Ll}+ly|am|have|had|do|did|will|would|can|could|think|know|want|need|like|love|wrote|read"
_NO_VERB = rf"(?!['\u2019][^s]| (?:{_VERB})\b)"

# espeak reads every other word in capitals as a word, and knows the common initials.
_LIKE_INITIALS = regex.compile(r"(?<!\b(?:THE|AN?|OUR|YOUR|THEIR|MY) )\b(?:IT|US)\b(?![$.]\w)")
_CAPITALS = regex.compile(r"(?<!\w)[\p{Lu}\d][^\p{Ll}]*(?<=\p{Lu})(?!\w)")
_EVERYDAY = regex.compile(
    r"\b(?:THE|IS|WAS|ARE|NOT|DO|DON|TO|OF|ON|OFF|FOR|WITH|YOU|WE|NOW|THIS|THAT|UP|OUT|LET|GET|CALL|STOP|HELP|LOVE)\b"
)


def _value(numeral: str) -> int:
    values = [_VALUES[letter] for letter in numeral.upper()]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))


_ROMAN = rules(
    (
        rf"(?<=\b{_TITLED} ){_NUMERAL}{_NO_VERB}|(?<=\b{_RULER} )(?![IXL]\b|V\. \p{{Lu}}){_NUMERAL}"
        rf"|(?<=\b{_RULER} )I(?=[,;!?)]|\.?$|['\u2019]s| of\b| was (?i:queen|king))",
        lambda match: f"the {ordinal(_value(match[0]))}",
    ),
    (r"\bWW(I{1,3})\b", r"World War \1"),
    (rf"(?<=\b(?i:world war) )[IVX]\b|(?<=\b{_LABEL} )[IVX]\b{_NO_VERB}", lambda match: str(_value(match[0]))),
    # A drip, unless a name or a label comes before it.
    (rf"\bIV\b(?<!\b(?:(?i:{_LABEL})|{_NAME}|[IVX]+,?(?: and| or| to)?) IV)", "I-V"),
    (
        rf"(?<![\w'\u2019])(?!(?i:[IVX]|XL|XXX|L\w*)\b)(?:{_NUMERAL}|(?=[ivxl]+\b)(?i:{_NUMERAL}))",
        lambda match: str(_value(match[0])),
    ),
    (rf"(?<=\b{_LABEL} )(?:L[IVX]*|XL|XXX)(?<=\b{_NUMERAL})\b", lambda match: str(_value(match[0]))),
)


def read_capitals(text: str, before: str) -> str:
    """Rewrites numerals as numbers, and "IT" and "US" as words where they are shouted. `before` leads up to `text`."""
    sentence = before + text
    is_shouted = sentence.isupper() and len(regex.findall(r"\p{Lu}{2,}", sentence)) > 1

    def soften(run: Any) -> str:
        if is_shouted or _EVERYDAY.search(run[0]):
            return str(_LIKE_INITIALS.sub(lambda word: word[0].lower(), run[0]))
        return str(run[0])

    return rewrite(_CAPITALS.sub(soften, text), _ROMAN)
