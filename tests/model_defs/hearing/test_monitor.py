"""Voice activity and Whisper beside the duplex models. The models are tiny, and what listens beside them is trained."""

from unittest import mock

import numpy as np
import pytest
import soxr
from harness import assert_same, held, load, read, run, send, silence, wait_until_idle, watching
from minicpm_script import Script
from real import SMALLEST, recording, words

from antiphon import Audio, Heard, ResponseEnd, SpeechStarted

WEIGHTS = {"model": "tiny", "ear": SMALLEST["ear"]}
LAMP = "would you please turn on the living room lamp"
LONG = "The capital of France is Paris, on the river Seine. " * 8


@pytest.fixture(scope="module")
def lamp(shared):
    """From 20 ms before its first word to the end of its last."""
    samples = recording(shared / "speech" / "would_you_please_turn_on_living_room_lamp.wav")
    (loud,) = np.nonzero(np.abs(samples) > 0.3 * np.abs(samples).max())
    return samples[loud[0] - 320 : loud[-1] + 4800]


@pytest.fixture(scope="module")
def minicpm():
    with load("minicpm-o", WEIGHTS, sessions=1, reply_tokens=10**6, lag_seconds=1000) as runtime:
        yield runtime


@pytest.fixture
def script(minicpm):
    script = Script(minicpm)
    with mock.patch.object(script.thinker, "_choose", script.choose):
        yield script


def events_so_far(runtime, session):
    wait_until_idle(runtime)
    return [session.receive() for _ in range(len(session._core.output.entries))]


@pytest.mark.parametrize("lead", [0, 0.05, 0.1, 0.9])
def test_real_speech_interrupts_minicpm_o_within_600_ms_and_it_listens_until_that_ends(minicpm, script, lamp, lead):
    script.answer(LONG)
    with minicpm.open(seed=0, live=True, text="Which city?") as session:
        read(session, Audio)
        session.send(silence(lead))
        sent, events = 0, []
        while SpeechStarted() not in events:
            session.send(lamp[sent : (sent := sent + 320)])
            events += events_so_far(minicpm, session)
        print(f"interrupted after {sent / 16:.0f} ms")
        assert sent <= 0.6 * 16_000
        after = events[events.index(SpeechStarted()) + 1 :] + events_so_far(minicpm, session)
        assert after == [ResponseEnd("cancelled")]
        script.units.clear()
        session.send(lamp[sent:])
        assert not [event for event in events_so_far(minicpm, session) if not isinstance(event, Heard)]
        assert script.units[0] == [script.c.turn_eos, script.c.listen]
        assert all(script.listened[1:])  # though it wishes to go on
        script.wishes.clear()
        script.answer("It is on.")
        send(session, [silence(2), None])
        result = read(session)
    assert (result.text, words(result.heard)) == ("It is on.", LAMP)


@pytest.mark.parametrize("settings", [{"live": True, "barge_in": False}, {"live": False}])
def test_without_barge_in_the_answer_goes_on_and_the_caller_is_still_transcribed(minicpm, script, lamp, settings):
    script.answer(LONG[:104].strip())
    result = run(minicpm, silence(1), lamp, silence(1), text="Which city?", audio=False, **settings)
    assert (result.text, result.of(SpeechStarted), words(result.heard)) == (LONG[:104].strip(), [], LAMP)


def test_a_turn_that_opens_as_the_caller_begins_is_never_heard(minicpm, script, lamp):
    script.answer("Too late.")
    with minicpm.open(seed=0, live=True, audio=False) as session:
        with held(minicpm, "ear") as reached:
            session.send(np.random.default_rng(0).normal(0, 0.005, 16_000))  # loud enough to open the silence gate
            reached.wait()
            session.send(lamp[:8000])
        assert events_so_far(minicpm, session) == [SpeechStarted()]
    assert script.units[0][0] == script.c.speak


@pytest.fixture(scope="module")
def personaplex():
    with load("personaplex", WEIGHTS, sessions=2, lag_seconds=1000) as runtime:
        yield runtime


@pytest.mark.parametrize("live", [False, True])
def test_whisper_transcribes_beside_personaplex_and_leaves_its_audio_as_it_was(personaplex, lamp, live):
    audio = soxr.resample(np.concatenate([lamp, silence(1.5), lamp]), 16_000, 24_000), 24_000
    result = run(personaplex, audio, live=live)
    assert [words(event.text) for event in result.of(Heard)] == [LAMP] * 2
    with load("personaplex") as alone:
        result.events = [event for event in result.events if not isinstance(event, Heard)]
        assert_same(result, run(alone, audio), tolerance=0)


def test_no_live_frame_waits_behind_the_listener(personaplex, lamp):
    with watching(personaplex) as waves, personaplex.open(live=True) as session:
        with held(personaplex):
            send(session, [lamp, silence(3), None])
        read(session)
    names = [stage.name for stage, _ in waves]
    assert "tick" not in names[names.index("vad") :]
    assert "transcriber" in names
