import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from antiphon.model_defs.text.phrases import HARD_CHARS, LONG_CHARS, Phraser

PROSE = (
    "Dr. Lee lives on Elm St. near the U.S. border. It costs $4.75 in total, or so Mrs. J. K. Day said in 1990. "
    "When the rain had stopped and the last of the guests had found their coats and gone out into the quiet street "
    "below the house, we sat down at the long table and talked of the years that had gone by since we had first met "
    "in that small town by the sea where nothing ever seemed to happen and nobody ever seemed to mind that it was so "
    "very quiet there in the winter. She turned 42. Really? Yes!"
)
PIECES = [*'aB1.,?!*-#|`$"( \n\r\ufeff。🎉', "Dr. ", "U.S. ", "etc. ", "The ", "and ", "\n1. ", "word " * 15, "x" * 150]


def phrases(*pieces, **options):
    phraser = Phraser(**options)
    return [phrase for piece in pieces for phrase in phraser.feed(piece)] + phraser.flush()


def said(*pieces, **options):
    return [phrase.spoken for phrase in phrases(*pieces, **options) if phrase.spoken]


def assert_cuts(marked, **options):
    assert [phrase.text for phrase in phrases(marked.replace("¦", ""), **options)] == marked.split("¦")


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=60), st.booleans())
def test_cuts_depend_on_the_text_alone_and_lose_nothing(pieces, eager):
    text = "".join(pieces)
    whole = phrases(text, eager=eager)
    assert phrases(*pieces, eager=eager) == whole == phrases(*text, eager=eager)
    assert "".join(phrase.text for phrase in whole) == text
    assert all(0 < len(phrase.text) <= HARD_CHARS for phrase in whole)


@pytest.mark.parametrize(
    "marked",
    [
        'One. ¦Two? ¦"Three!" ¦**Four.** ¦Five!🎉 ¦six',
        "Dr. Lee lives on Elm St. near the U.S. border.",
        "\x1b[1mDr. Lee left.\x1b[0m ¦Good",
        "J. A. Smith met Mr. A. Jones, e.g. The Boss, at 5 p.m. Monday.",
        "He left the U.S. ¦Then so did I. ¦Pi is 3.14 or so.",
        "Figs, etc. are in box No. 5. ¦No. ¦Plums, etc. ¦*Pears* too.",
        "你好。¦世界\uff01¦好",
        "A title\n\n¦A line that is\nwrapped at\n42. ¦Next",
        "Buy:\n¦- eggs and\n  ham\n¦* milk\n¦# Steps\n¦Do this\n¦1. Mix\n¦2. Bake",
        "Scores\n¦| a | b |\n¦| 1 | 2 |\n¦Done",
        "Notwithstanding considerable international disagreement, representatives nevertheless unanimously "
        "recommended comprehensive reorganisation, which the board then took up in May of that year.",
    ],
)
def test_cuts(marked):
    assert_cuts(marked)


def test_a_price_split_at_its_dot_is_one_phrase():
    assert said("It costs $4.", "75 in total.") == ["It costs 4 dollars 75 in total."]


@pytest.mark.parametrize(
    ("text", "eager"),
    [
        ("Done. ", False),
        ("Why? ", False),
        ("好。", False),
        ("No. I", False),
        ("In the U.S. We ", False),
        ("Well, ", True),
        ("The tall tree is ", True),
        ("One two three four five six seven ", True),
    ],
)
def test_a_phrase_comes_with_the_character_that_decides_it(text, eager):
    phraser = Phraser(eager)
    assert not phraser.feed(text[:-1])
    assert len(phraser.feed(text[-1])) == 1


def test_a_long_sentence_is_cut_at_a_clause_mark_or_else_before_a_joining_word():
    first, second, third = said(PROSE)[2:5]
    assert first.endswith("below the house,")
    assert LONG_CHARS / 2 < len(second) <= LONG_CHARS
    assert third.startswith("that it was")


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n   "])
def test_bom_line_ends_and_wrapping_do_not_change_what_is_said(newline, eager):
    expected = said(f"A title\n\n{PROSE}", eager=eager)
    for width in range(12, 90, 7):
        lines = ["\ufeffA title", "", *textwrap.wrap(PROSE, width), ""]
        assert said(newline.join(lines), eager=eager) == expected


@pytest.mark.parametrize("unit", ["word ", "x", " ", "\n", "好"])
def test_endless_text_is_given_out_as_it_comes(unit):
    text = unit * (100_000 // len(unit))
    given_out = Phraser().feed(text)
    assert len(text) - sum(len(phrase.text) for phrase in given_out) < HARD_CHARS
    assert max(len(phrase.text) for phrase in given_out) <= HARD_CHARS


def test_unpunctuated_words_are_all_said_whole():
    words = [f"w{number}x" for number in range(600)]
    assert " ".join(said(" ".join(words))).split() == words


@pytest.mark.parametrize(
    "marked",
    [
        "Sure, ¦well, I can help, ¦and gladly, if you tell me what it is that you need from me today.",
        "The capital of France ¦is Paris.",
        "It is in France ¦and it has been the seat of the government there ¦for many centuries, as you know.",
        "Yesterday morning seven tired travellers visited the old ¦castle.",
        "Yesterday morning seven tired travellers visited Dr. Lee ¦again today.",
        "Yesterday morning seven tired travellers spent $5 million ¦again.",
        "🎉\n\n¦Well, ¦hello.",
    ],
)
def test_eager_cuts(marked):
    assert_cuts(marked, eager=True)


def test_flush_starts_afresh():
    phraser = Phraser(eager=True)
    first, second = (phraser.feed("Well, yes. So, no") + phraser.flush() for _ in range(2))
    assert first == second
    assert first[-1].spoken == "So, no"
    assert phraser.flush() == []


def test_english_rewrites_can_be_turned_off():
    assert said("Das kostet **$4**.", english=False) == ["Das kostet $4."]
