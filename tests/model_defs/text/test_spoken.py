import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from antiphon.model_defs.piper.phonemes import _phonemizer
from antiphon.model_defs.text.normalise import spoken


@pytest.fixture(scope="module")
def sounds():
    """Each sentence's phonemes, without the stress marks and spaces that differ between digits and words."""
    return lambda text: [
        "".join(phoneme for phoneme in sentence if phoneme not in "\u02c8\u02cc\u02b2 ")
        for sentence in _phonemizer().phonemize("en", text)
    ]


@pytest.mark.parametrize(
    ("text", "reading"),
    [
        ("It costs $4.75 in total.", "It costs four dollars seventy-five in total."),
        ("$1, $0.50, $.01, $3.05", "one dollar, fifty cents, one cent, three dollars and five cents"),
        ("£2.50, £0.20, €2,000.00", "two pounds fifty, twenty pence, two thousand euros"),
        ("$5 million, $2.5bn, $5 more", "five million dollars, two point five billion dollars, five dollars more"),
        ("Dr. Lee lives on Elm St. near the U.S. border.", "Doctor Lee lives on Elm Street near the US border."),
        ("Mr. Day of St. Louis vs. Prof. Li", "Mister Day of Saint Louis versus Professor Li"),
        ("Go down Oak Dr. to 9 Main St. North", "Go down Oak Drive to nine Main Street North"),
        ("The U.S. Army, e.g. Bob", "The US Army, for example Bob"),
        ("J. K. Day and John A. Smith", "Jay Kay Day and John Eh Smith"),
        ("No. 5 on Jan. 3", "Number five on January third"),
        ("1. Mix well.", "One, mix well."),
        ("2 * 3, 2*3, 2 < 3", "two times three, two times three, two less than three"),
        ("The U.S.'s 31\u2103", "The US's 31 degrees Celsius"),
        ("7" * 40, ", ".join(["seven " * 3 + "seven"] * 10)),
        ("snake_case", "snake case"),
        ("**Note:** run the _second_ step 🎉", "Note: run the second step"),
        ("Ask _Dr. Lee_ or *Mr. Day*.", "Ask Doctor Lee or Mister Day."),
        ("<|im_end|> <|listen|>", "im end listen"),
        ("say [[hello]] \x0150S now", "say hello 50S now"),
        ('<pause time="3s"/>', 'pause time="3s"/'),
        ("Wait...what \ufb01ne \U0001d41b\U0001d422\U0001d420 \ud83c fish", "Wait, what fine big fish"),
    ],
    ids=ascii,
)
def test_espeak_says_what_a_reader_would_in_one_sentence(sounds, text, reading):
    (heard,) = sounds(spoken(text))
    assert [heard] == sounds(reading)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("## A `big` ~~old~~ ***day*** ##\n", "A big old day"),
        ("- [x] eggs\r\n\tand  ham", "eggs and ham"),
        ("> See [the docs](https://example.com/a_(b))[^1] and\n> ![a cat](cat.png).", "See the docs and a cat."),
        ("| Name | Age |\n", "Name, Age"),
        ("un**believ**able \\*really\\*", "unbelievable really"),
        ("Tom &amp; Jerry<br>\x1b[1mrun\x1b[0m", "Tom & Jerry run"),
        ("\ufeffso\u00adft 👩🏽\u200d🚀 🇫🇷 ✅ step 1\ufe0f\u20e3!", "soft step 1!"),
    ],
)
@pytest.mark.parametrize("english", [True, False])
def test_markup_vanishes(text, expected, english):
    assert spoken(text, english) == expected


@pytest.mark.parametrize("text", ["", " \n", "...", "🎉", "\u2139\ufe0f", "---", "|:--|--:|", "```python\n", "\0"])
def test_nothing_to_say(text):
    assert spoken(text) == ""


@pytest.mark.parametrize(
    "text",
    [
        "The birch canoe slid on the smooth planks.",
        '"Isn\'t it odd," she asked (quietly), "that well-known cafés close at 10:30?"',
        "In 1990, 3.5% of 1,200 people said no; the rest — all of them — agreed with Jan.",
        "No, so do I.",
    ],
)
def test_plain_prose_is_unchanged(text):
    assert spoken(text) == text


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from([*"[]<>\x01\\`*a ", "&#91;", "&lt;"]) | st.text(max_size=2)), st.booleans())
def test_no_text_reaches_the_escapes_of_espeak(pieces, english):
    result = spoken("".join(pieces), english)
    assert not regex.search(r"\p{C}|[^\S ]", result)  # by regex's Unicode, which is newer than Python's
    assert not set(result) & set("[]<>")


def test_a_currency_after_its_country():
    assert spoken("It is US$5.", True) == "It is US 5 dollars."
