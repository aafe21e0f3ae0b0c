"""Numbers, odd recordings and other languages, on Whisper base. The recordings are in ../shared."""

import re

import jiwer
import numpy as np
import pytest
from harness import COMMIT, load, run, silence, watching
from real import recording, spoken, transformers_hears, words

import antiphon
from antiphon.audio.files import read_audio
from antiphon.model_defs.cascade.model import PARTS

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture(scope="module")
def ear():
    with load("cascade", {"thinker": "tiny", "voice": "tiny", "turn": "none"}, None) as runtime:
        yield runtime


@pytest.fixture
def field(ear, shared):
    return lambda name, **settings: run(ear, *read_audio(shared / "field" / name), audio=False, **settings)


def digits(text):
    return "".join(str(DIGITS.index(found)) if found in DIGITS else found for found in _each_digit(text))


def _each_digit(text):
    return re.findall(rf"\d|\b(?:{'|'.join(DIGITS)})\b", text.lower())


def dictated(number, groups, voice="en_US-john-medium"):
    names = iter(DIGITS[int(digit)] for digit in number)
    return spoken("It is " + ", ".join(" ".join(next(names) for _ in range(size)) for size in groups) + ".", voice)


@pytest.mark.parametrize("number", ["6502229934", "4155550132"])
def test_a_phone_number(field, number):
    assert digits(field(f"phone-{number}.wav").heard) == number


@pytest.mark.parametrize(("name", "said"), [("4242-4242-4242-4242", "42" * 8), ("ten-nines", "9" * 10)])
def test_digits_that_repeat_are_about_as_many_as_were_said(field, name, said):
    assert jiwer.cer(said, digits(field(f"digits-{name}.wav").heard)) <= 0.25


def test_so_it_is_with_other_digits(ear):
    assert jiwer.cer("51" * 6, digits(run(ear, dictated("51" * 6, [4, 4, 4]), audio=False).heard)) <= 0.25


@pytest.mark.full
def test_thirty_numbers_have_no_more_errors_than_by_transformers(ear):
    random, voices = np.random.default_rng(0), ["en_US-john-medium", "en_US-ljspeech-medium"]
    shapes = [[3, 3, 4], [3, 3], [5], [4, 4, 4, 4], [3, 4]] * 6
    numbers = ["".join(map(str, random.integers(0, 10, sum(groups)))) for groups in shapes]
    speech = [np.pad(dictated(*each), 4000) for each in zip(numbers, shapes, voices * 15, strict=True)]
    sides = [run(ear, samples, audio=False).heard for samples in speech], transformers_hears(PARTS["ear"], speech)
    ours, theirs = (sum(digits(text) != number for text, number in zip(side, numbers, strict=True)) for side in sides)
    print(f"wrong numbers of 30: ours {ours}, transformers {theirs}")
    assert ours <= theirs


def test_a_constant_offset_changes_no_word(field, ear):
    assert words(field("quiet-with-dc-offset.wav").heard) == words(field("quiet-without-offset.wav").heard) != ""
    quiet = np.pad(spoken("Please close the door."), 4000) / 50
    assert words(run(ear, quiet + 0.2, audio=False).heard) == "please close the door"


@pytest.mark.parametrize("language", ["de", "de-DE", "auto"])
def test_german(field, language):
    (heard,) = field("german.wav", language=language).of(antiphon.Heard)
    assert heard.language == "de"
    assert {"ich", "und", "ein", "einen", "für", "ist"} & set(heard.text.lower().split()), heard.text


def test_auto_follows_the_caller_but_not_on_one_word(ear, shared):
    german = recording(shared / "field" / "german.wav")
    script = [german, COMMIT, spoken("Okay."), COMMIT, spoken("Could we go on in English, please?")]
    result = run(ear, *script, audio=False, language="auto")
    assert [heard.language for heard in result.of(antiphon.Heard)] == ["de", "de", "en"]


def test_each_language_is_answered_in_its_voice(ear, shared, monkeypatch):
    names = ["en_US-ljspeech-medium", "en_US-john-medium"]
    english, german = map(ear._backend.model.voices.get, names)
    monkeypatch.setattr(german, "language", "de")
    for speech, voice in [(recording(shared / "field" / "german.wav"), german), (spoken("Good day to you."), english)]:
        with watching(ear) as waves:
            run(ear, speech, silence(0.3), language="auto", voice=names[0], voices=names)
        assert {stage for stage, _ in waves} & {english.vocoder, german.vocoder} == {voice.vocoder}


def test_an_unknown_language_is_refused(ear):
    with pytest.raises(antiphon.Unsupported, match="no language 'elvish'"):
        ear.open(language="elvish")
