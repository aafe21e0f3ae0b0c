"""Taking turns in a live call, with real weights for the ear. Time is counted in the caller's samples."""

import runpy

import numpy as np
import onnxruntime
import pytest
from harness import load, read, silence, wait_for, wait_until_idle
from real import PIPECAT_AUDIO, SMART_TURN, clips, recording, spoken, words

import antiphon
from antiphon.model_defs.cascade.turn_taking import Ending, ending
from antiphon.model_defs.hearing.smart_turn import SmartTurn

STORY = "Once upon a time there was a dragon. " * 40
STEP = 1024  # samples


def agent(llm, turn):
    return load("cascade", {"thinker": llm.url, "voice": "tiny", "turn": turn}, None)


@pytest.fixture(scope="module")
def plain(running_llm):
    with agent(running_llm, "none") as runtime:
        yield runtime


@pytest.fixture(scope="module")
def smart(running_llm):
    with agent(running_llm, SMART_TURN) as runtime:
        yield runtime


@pytest.fixture(params=["plain", "smart"])
def either(request):
    return request.getfixturevalue(request.param)


class Call:
    """A live session that is sent audio as fast as it listens, so that it always has time for a guess."""

    def __init__(self, runtime, **settings):
        self.runtime, self.session = runtime, runtime.open(seed=0, live=True, **settings)
        self._input = self.session._core.input

    def say(self, *sounds, until=lambda: False):
        """Returns the seconds that were sent."""
        samples = np.concatenate(sounds).astype(np.float32)
        for start in range(0, len(samples), STEP):
            self.session.send(samples[start : start + STEP])
            wait_for(lambda: not self._input.samples)
            wait_until_idle(self.runtime)
            if until():
                break
        return min(start + STEP, len(samples)) / 16_000

    def has(self, kind):
        with self.runtime._backend.engine.lock:
            return any(isinstance(entry[0], kind) for entry in self.session._core.output.entries)

    def hang_up(self):
        self.session.send(None)
        with self.session:
            return read(self.session)


def turns(runtime, *sounds):
    call = Call(runtime, audio=False)
    call.say(*sounds, silence(2))
    return [event.text for event in call.hang_up().of(antiphon.Heard)]


def cough(seed):
    """Two bursts of filtered noise that die away."""
    noise = np.convolve(np.random.default_rng(seed).normal(0, 0.2, 4000), np.ones(4) / 2, "same")
    return np.tile(noise * np.exp(-np.arange(4000) / 900), 2)


def sound_named(name, shared):
    if name.endswith(".wav"):
        return recording(shared / "field" / name)
    return cough(0) if name == "cough" else spoken(name)


def during_an_answer(runtime, llm):
    llm.reply = lambda _: STORY
    call = Call(runtime, text="Tell me a story.")
    read(call.session, antiphon.Audio)
    return call


@pytest.mark.parametrize(
    "name", ["mm-hm.wav", "Yeah.", "Okay.", "Right.", "cough", "melody-reed.wav", "melody-low-strings.wav"]
)
def test_a_nod_a_cough_or_music_does_not_end_an_answer(plain, llm, shared, name):
    call = during_an_answer(plain, llm)
    call.say(silence(0.5), sound_named(name, shared), silence(1.8))
    assert not call.has(antiphon.SpeechStarted | antiphon.Heard)
    assert len(llm.requests) == 1
    call.session.close()


@pytest.mark.parametrize("name", ["cough", "melody-reed.wav", "melody-low-strings.wav"])
def test_a_cough_or_music_gets_no_answer(plain, llm, shared, name):
    assert turns(plain, sound_named(name, shared)) == llm.requests == []


@pytest.mark.parametrize("answer", ["Yeah.", "Okay."])
def test_a_nod_is_an_answer_when_the_agent_is_silent(plain, answer):
    assert len(turns(plain, silence(0.5), spoken(answer))) == 1


@pytest.mark.parametrize("text", ["Stop.", "No.", "Wait a moment.", "Actually, make it Friday.", "What time is it?"])
def test_speech_stops_an_answer_within_half_a_second(plain, llm, text):
    call = during_an_answer(plain, llm)
    call.say(silence(0.512))
    assert call.say(spoken(text), silence(1), until=lambda: call.has(antiphon.SpeechStarted)) <= 0.5
    call.session.close()


@pytest.mark.parametrize("text", ["Yeah, but I need it on Friday.", "Okay stop."])
def test_speech_that_begins_as_a_nod_still_stops_an_answer(plain, llm, text):
    call = during_an_answer(plain, llm)
    call.say(silence(0.5), spoken(text), silence(0.4))
    assert call.has(antiphon.SpeechStarted)
    call.session.close()


@pytest.mark.parametrize("name", ["pause-mid-sentence.wav", "dictated-number.wav"])
def test_a_pause_in_mid_sentence_or_mid_number_does_not_end_the_turn(either, shared, name):
    assert len(turns(either, recording(shared / "field" / name))) == 1


@pytest.mark.parametrize(
    "parts",
    [
        ("I would like to book a table for", "four people."),
        ("Could you send it to my", "office?"),
        ("My number is six five zero,", "two two two,", "nine nine three four."),
    ],
)
def test_so_it_is_with_other_words(either, parts):
    assert len(turns(either, *(sound for part in parts for sound in (silence(0.9), spoken(part))))) == 1


def test_a_finished_question_ends_the_turn_sooner_than_the_usual_pause(either):
    call = Call(either, audio=False)
    call.say(silence(0.5), spoken("What is the capital of France?"))
    assert call.say(silence(1), until=lambda: call.has(antiphon.Heard)) < 0.5
    (end,) = call.hang_up().of(antiphon.ResponseEnd)[:1]
    assert end.report.ended_by == "transcript"


def test_a_response_reports_whether_smart_turn_ended_the_turn(either, smart):
    call = Call(either, audio=False)
    call.say(silence(0.5), spoken("I would like a table by the window."), silence(1.5))
    assert call.hang_up().of(antiphon.ResponseEnd)[0].report.ended_by == ("smart_turn" if either is smart else "pause")


def test_an_answer_begins_in_the_pause_and_leaves_no_trace_if_the_caller_goes_on(plain, llm):
    llm.reply = lambda body: f"You said {len(body['messages'][-1]['content'].split())} words."
    call = Call(plain)
    call.say(silence(0.5), spoken("I would like a table."), silence(0.45))
    wait_for(lambda: llm.requests)
    assert not call.has(antiphon.Text | antiphon.Audio | antiphon.Heard)
    call.say(spoken("It should be outside."), silence(1.2))
    asked, result = len(llm.requests), call.hang_up()
    assert llm.chat == [("user", result.heard)]
    assert (result.text, len(llm.requests)) == ("You said 9 words.", asked)  # the last guess was kept


def test_speech_that_a_pause_split_is_joined(plain, llm):
    call = Call(plain)
    call.say(silence(0.5), spoken("I would like a table."), silence(1), spoken("It should be outside."), silence(1))
    assert len(call.hang_up().of(antiphon.Heard)) == 2
    assert [(role, words(text)) for role, text in llm.chat] == [("user", "i would like a table it should be outside")]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("Are you open on Sunday?", Ending.QUESTION),
        ("What?", Ending.UNCLEAR),
        ("I'd like a table for.", Ending.UNFINISHED),
        ("It's 415.", Ending.UNFINISHED),
        ("It's 415-555-0132.", Ending.UNCLEAR),
        ("My code is 4.", Ending.UNFINISHED),
        ("four one five five five five", Ending.UNFINISHED),
        ("A table for 4.", Ending.UNCLEAR),
        ("Turn it on.", Ending.DOUBTFUL),
        ("What is that for?", Ending.QUESTION),
        ("Well,", Ending.UNFINISHED),
        ("", Ending.UNCLEAR),
    ],
)
def test_how_words_end(text, kind):
    assert ending(text, "en") is kind


def test_smart_turn_is_given_pipecats_features(shared):
    features = runpy.run_path(PIPECAT_AUDIO / "turn/smart_turn/_whisper_features.py")[
        "compute_whisper_log_mel_features"
    ]
    oracle, ours, odds = onnxruntime.InferenceSession(SMART_TURN), SmartTurn(SMART_TURN, 1), []
    for speech in (recording(path) for path, _ in clips(shared)[:4]):
        for samples in (speech[-128_000:], speech[: len(speech) // 2][-128_000:]):
            mel = features(np.pad(samples, (128_000 - len(samples), 0)), do_normalize=True)
            odds.append((ours.probability(samples), oracle.run(None, {"input_features": mel[None]})[0].item()))
    assert np.ptp(odds) > 0.5
    np.testing.assert_allclose(*np.transpose(odds), atol=0.05)  # its int8 graph magnifies rounding
