"""What is said for numbers, dates, units, addresses and tags, and that no way of cutting the text changes it."""

import random
import subprocess
import sys
from functools import cache

import pytest
import regex

from antiphon.model_defs.piper.phonemes import _phonemizer
from antiphon.model_defs.text import grammar
from antiphon.model_defs.text.normalise import MOST_NUMBERS, spoken
from antiphon.model_defs.text.phrases import HARD_CHARS, Phraser

MARCH_14 = "the fourteenth of March twenty twenty five"
READINGS = [
    # Ranges and signs
    ("It costs $5-10.", "It costs five to ten dollars"),
    ("$5-10 million, or £1.50\u20132.50", "five to ten million dollars or one pound fifty to two pounds fifty"),
    ("It takes 3-5 business days.", "It takes three to five business days"),
    ("Add 10-20% in 2 - 4 weeks", "Add ten to twenty percent in two to four weeks"),
    ("They won 3-2, a 50-50 chance", "They won three to two a fifty fifty chance"),
    ("Your balance is $-18.", "Your balance is minus eighteen dollars"),
    ("You have -$18 or \u2212€2", "You have minus eighteen dollars or minus two euros"),
    ("The change was \u201312%.", "The change was minus twelve percent"),
    ("Expect -5-10°C", "Expect minus five to ten degrees Celsius"),
    # Digit by digit
    ("Call 415-555-0132 today.", "Call four one five five five five zero one three two today"),
    ("Try (415) 555-0132", "Try four one five five five five zero one three two"),
    ("Try +44 20 7946 0958", "Try plus four four two zero seven nine four six zero nine five eight"),
    ("Try 555-0132", "Try five five five zero one three two"),
    ("Your callback number is 3125550164.", "Your callback number is three one two five five five zero one six four"),
    ("Your code is 482913.", "Your code is four eight two nine one three"),
    ("The code for the door is 4821.", "The code for the door is four eight two one"),
    ("Dial 911 or ext. 204", "Dial nine one one or extension two zero four"),
    ("Order #12345 ships today", "Order number one two three four five ships today"),
    ("Use 4242 4242 4242 4242", "Use" + " four two" * 8),
    # Dates and times
    ("It ships on 2025-03-14.", f"It ships on {MARCH_14}"),
    ("It ships on 3/14/2025.", f"It ships on {MARCH_14}"),
    ("On 14.03.2025 or 3/14/25", f"On {MARCH_14} or {MARCH_14}"),
    ("On the 3-14-2025 call", f"On {MARCH_14} call"),
    ("Come March 14, 2025", "Come March fourteenth twenty twenty five"),
    ("It is due 3/14.", "It is due March fourteenth"),
    ("We open at 9:00 AM.", "We open at nine AM"),
    ("At 9:05 p.m. or 7:00", "At nine oh five PM or seven o'clock"),
    ("19:00", "nineteen hundred"),
    ("5-11pm, Tue-Sun", "five to eleven PM Tuesday to Sunday"),
    ("Mon\u2013Fri 9am-5:30pm", "Monday to Friday nine AM to five thirty PM"),
    ("Sat and Sun, Jan-Mar", "Saturday and Sunday January to March"),
    # Units and fractions
    ("Wind is 20 km/h.", "Wind is twenty kilometers per hour"),
    ("You used 12 kWh.", "You used twelve kilowatt hours"),
    ("It is 72°F.", "It is seventy two degrees Fahrenheit"),
    ("Go 5 m/s for 1 mi", "Go five meters per second for one mile"),
    ("Put 2 L and 3 fl oz in a 5 kg tub", "Put two liters and three fluid ounces in a five kilogram tub"),
    ("Buy 1 lb. of it at $5/kg", "Buy one pound of it at five dollars per kilogram"),
    ("Add 1 1/2 cups.", "Add one and a half cups"),
    ("Add 1½ tsp or 2-3/4 oz", "Add one and a half teaspoons or two and three quarters ounces"),
    ("1/2 tablet, 500mg", "one half tablet five hundred milligrams"),
    ("Open 24/7, rated 4/5", "Open twenty four seven rated four out of five"),
    # Capitals
    ("World War II ended.", "World War two ended"),
    ("World War I, Chapter XIV, item (iii)", "World War one Chapter fourteen item three"),
    ("Henry VIII met Queen Elizabeth I", "Henry the eighth met Queen Elizabeth the first"),
    ("DO NOT TURN IT OFF.", "do not turn it off"),
    ("WAIT, SHOW US", "wait show us"),
    ("Please LET US KNOW soon", "Please let us know soon"),
    # Addresses
    ("Write to first_last@example.com today.", "Write to first underscore last at example dot com today"),
    ("Ask a.b-c_@my-site.org", "Ask a dot b dash c underscore at my dash site dot org"),
    ("Austin, TX 78701", "Austin Texas seven eight seven zero one"),
    ("In New York, NY or Portland, OR 97201", "In New York New York or Portland Oregon nine seven two zero one"),
    # Tags
    ("<think>Plan. Be brief.</think>The shop is open.", "The shop is open"),
    ("Yes <THINKING>1 < 2 <speak>\n\n- no.</THINKING> it is", "Yes it is"),
    ("Yes.<think>And then", "Yes"),
    ('<speak>Hello <break time="1s"/> there.</speak>', "Hello there"),
    ("<?xml version='1.0'?><p><s>Go</s><!-- no. --><prosody rate='x. y > z'>now</prosody></p>", "Go now"),
    ('Go <amazon:effect name="whispered">now</amazon:effect><break time="1', "Go now"),
]


def phrases(*pieces, **options):
    phraser = Phraser(**options)
    return [phrase for piece in pieces for phrase in phraser.feed(piece)] + phraser.flush()


def said(*pieces, **options):
    return " ".join(phrase.spoken for phrase in phrases(*pieces, **options) if phrase.spoken)


@cache
def word_sounds(word):
    return "".join("".join(sentence) for sentence in _phonemizer().phonemize("en", word))


def sounds(text):
    """The phonemes of each word alone, so that neither pauses nor the choice of digits or letters matter."""
    phonemes = "".join(map(word_sounds, regex.findall(r"[\w'%]+", text)))
    return regex.sub("[\u02c8\u02cc\u02b2 ]", "", phonemes)


@pytest.mark.parametrize(("text", "reading"), READINGS, ids=ascii)
def test_text_is_read_as_a_person_reads_it(text, reading):
    result = said(text)
    assert sounds(result) == sounds(reading), result
    assert not regex.search(r"\d[-/]|[-/]\d|[_@$<>°]", result)


@pytest.mark.parametrize(("text", "reading"), READINGS, ids=ascii)
def test_no_cut_changes_a_reading(text, reading):
    """Words in front move the text across every place where an eager or a long phrase would end."""
    fillers = [("go " * count, True) for count in range(24)] + [("go " * count, False) for count in range(58, 75)]
    for filler, eager in fillers:
        filler = filler.upper() if text.isupper() else filler
        assert sounds(said(filler + text, eager=eager)) == sounds(filler + reading), (filler, eager)


@pytest.mark.parametrize(
    "whole",
    ["9:00 AM", "1 1/2 cups", "20 km/h", "(415) 555-0132", "Austin, TX 78701", "March 14, 2025", "World War II"],
)
def test_an_eager_phrase_never_ends_inside_what_is_read_as_a_whole(whole):
    for count in range(30):
        cut = phrases("go " * count + whole + " and so on", eager=True)
        assert any(whole in phrase.text for phrase in cut), cut


def test_a_cut_that_waited_for_the_next_word_is_still_made():
    assert [phrase.text for phrase in Phraser(eager=True).feed("Hello Ada, how ")] == ["Hello Ada, "]


@pytest.mark.parametrize(
    "text",
    [
        "The population is 8336817, or 1,200 more than in 1990.",
        "The number of seats is 48291.",
        "Your order is 15000 units, so call 500 people.",
        "It has 1234567890 rows.",
        "The code was written in 2019, so call me in 2030.",
        "In March 5 people had COVID-19.",
        "Seat 5L is at 12 W 34th, and 5m users have 5G.",
        "I told Henry I would solve for x and v in size XL.",
        "Xi met Malcolm X and a mix of civil DC staff.",
        "Ask the US IT team.",
        "THE US IS BIG.",
        "Yes, OK, said Jane Doe, MD.",
        "The Sun is hot, and I am 5.",
        "Room 5 - 3 beds",
        "File Form 1099-2.",
        "Use 1.2.3 at 16:9 from 2025-03.",
    ],
)
def test_text_that_only_looks_like_a_special_kind_is_unchanged(text):
    assert said(text) == text


def test_espeak_never_adds_the_word_roman():
    ones, tens = ["", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"], ["", "X", "XX", "XXX", "XL", "L", "LX"]
    numerals = [ten + one for ten in tens for one in ones][1:]
    for form in ("see {} now", "Rocky {}'s", "({})", "{}-era", "TOP {} LIST"):
        for numeral in (*numerals, *map(str.lower, numerals)):
            assert sounds("roman") not in sounds(said(form.format(numeral))), form.format(numeral)


@pytest.mark.parametrize("ending", ["</think>Open.", ""])
@pytest.mark.parametrize("thought", ["Plan it. ", "x", "\n", "<thin", "</thi nk>"])
def test_a_long_thought_is_given_out_silently_as_it_comes(thought, ending):
    text = f"Well<think>{thought * 3000}{ending}"
    cut = phrases(text)
    assert [phrase.spoken for phrase in cut if phrase.spoken] == ["Well", "Open."][: 1 + bool(ending)]
    assert max(len(phrase.text) for phrase in cut) <= HARD_CHARS
    assert len(text) - sum(len(phrase.text) for phrase in Phraser().feed(text)) < HARD_CHARS + 10
    # A phrase with something to say can be read again alone, as the speech server does.
    assert [said(phrase.text) for phrase in cut if phrase.spoken] == [phrase.spoken for phrase in cut if phrase.spoken]


def test_what_is_no_tag_is_spoken():
    assert said("If a <s and b> c, 1 < 2 <thing> <spea") == "If a s and b c, 1 less than 2 thing spea"


def test_a_flush_ends_a_thought():
    phraser = Phraser()
    phraser.feed("<think>Plan")
    phraser.flush()
    assert [phrase.spoken for phrase in phraser.feed("Open. ")] == ["Open."]


@pytest.mark.parametrize("seed", range(40))
def test_the_pieces_in_which_text_is_fed_do_not_matter(seed):
    rng = random.Random(seed)
    parts = [text for text, _ in READINGS] + ["</think>"] * 6 + ["<", "x" * 390, f'<audio src="{"a" * 600}">']
    text = "".join(rng.choice(parts) + rng.choice(["", " ", " ", ", ", "\n"]) for _ in range(12))
    cuts = sorted(rng.choices(range(len(text)), k=rng.choice([1, 10, len(text)])))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    whole = phrases(text, eager=seed % 2)
    assert phrases(*pieces, eager=seed % 2) == whole
    assert "".join(phrase.text for phrase in whole) == text
    assert all(0 < len(phrase.text) <= HARD_CHARS for phrase in whole)


def test_wetext_gets_only_short_spans_and_only_so_many(monkeypatch):
    spans, normalize = [], grammar.normalizer().normalize
    monkeypatch.setattr(grammar.normalizer(), "normalize", lambda span: spans.append(span) or normalize(span))
    grammar.read_span.cache_clear()
    times = [f"{hour}:0{minute}" for hour in range(1, 10) for minute in range(9)]
    spoken("The shop has 12 doors.")
    spoken(" ".join(times[: MOST_NUMBERS // 2 + 1]))
    assert spans == []
    spoken("We open at 9:00 AM on most days.")
    assert spans == ["9:00 AM"]


def test_only_a_trained_english_voice_loads_wetext_and_does_so_before_any_call():
    script = """
import sys, antiphon
with antiphon.Runtime("piper", weights="tiny", device="cpu") as runtime, runtime.open() as session:
    session.send("Add 1 1/2 kg at 9:00 AM on 3/14/2025 in Austin, TX for a_b@example.com.")
    session.send(None)
    assert any(isinstance(event, antiphon.Audio) for event in list(session))
assert "wetext" not in sys.modules
with antiphon.Runtime("piper", device="cpu"):
    assert "wetext" in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
