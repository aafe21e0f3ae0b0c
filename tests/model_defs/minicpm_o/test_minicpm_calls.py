"""Whole MiniCPM-o sessions on tiny weights, with the thinker's logits scripted."""

import io
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import soundfile
from harness import (
    COMMIT,
    PATIENCE,
    assert_same,
    held,
    load,
    read,
    resources,
    run,
    send,
    silence,
    sound,
    wait_until_idle,
    watching,
)
from minicpm_script import Script

import antiphon
from antiphon import Audio, ResponseEnd, Text
from antiphon.model_defs.minicpm_o import call, model, reply

VOICE = sound(0.9, seed=3), 16_000
PARIS = "The capital of France is Paris, on the river Seine."
BEIJING = "中国的首都是北京。"


@contextmanager
def heard_by(runtime):
    """Yields a growing list of the seconds that the ear is given."""
    heard, launch = [], runtime._backend.engine.runner.launch

    def spy(stage, slots, inputs):
        heard.extend(row[0] for row in inputs if stage.name == "ear")
        return launch(stage, slots, inputs)

    with mock.patch.object(runtime._backend.engine.runner, "launch", spy):
        yield heard


@pytest.fixture(scope="module")
def runtime():
    with load("minicpm-o", sessions=2, reply_tokens=10**6, context_tokens=400) as runtime:
        yield runtime


@pytest.fixture
def script(runtime):
    before, script = resources(runtime), Script(runtime)
    with mock.patch.object(script.thinker, "_choose", script.choose):
        yield script
    runtime._backend.engine.scheduler.lookahead = False
    assert resources(runtime) == before


@pytest.mark.parametrize("lookahead", [False, True], ids=["in step", "lookahead"])
@pytest.mark.parametrize("prefix", [0, 2])
@pytest.mark.parametrize("voice", [{}, {"voice": VOICE}], ids=["no voice", "a voice"])
@pytest.mark.parametrize("audio", [True, False], ids=["aloud", "text only"])
def test_seeded_text_is_answered_over_silence_and_then_it_listens(runtime, script, lookahead, prefix, voice, audio):
    runtime._backend.engine.scheduler.lookahead = lookahead
    script.answer("It is Paris, they say.", "tts_bos")
    script.answer("This would be speaking into silence.")
    with watching(runtime) as waves:
        result = run(runtime, silence(3), text="Which city?", listen_first=prefix, audio=audio, **voice)
    assert (result.text, result.ends) == ("It is Paris, they say.", ["complete", "empty"])
    assert script.listened == [True] * prefix + [False] * 2 + [True] * 3
    assert bool(script.discarded) == lookahead
    assert bool(len(result.audio)) == audio
    assert audio or all(stage.name.startswith(("ear", "thinker")) for stage, _ in waves)


@pytest.mark.parametrize("lookahead", [False, True])
@pytest.mark.parametrize("blank", [None, " \n"])
def test_without_a_seed_silence_is_never_answered(runtime, script, lookahead, blank):
    runtime._backend.engine.scheduler.lookahead = lookahead
    script.answer("Nobody asked.")
    assert run(runtime, silence(3.5), text=blank).events == [ResponseEnd("empty"), antiphon.Done("complete")]
    assert script.listened == [True] * 4


@pytest.mark.parametrize("audio", [True, False])
@pytest.mark.parametrize("terminator", ["listen", "chunk_eos", "chunk_tts_eos"])
def test_an_answer_of_one_unit_is_delivered_whatever_ends_the_unit(runtime, script, audio, terminator):
    script.answer("Paris.", terminator=terminator)
    result = run(runtime, text="Which city?", audio=audio)
    assert (result.text, result.ends, len(script.units), bool(len(result.audio))) == ("Paris.", ["complete"], 1, audio)


@pytest.mark.parametrize("opener", ["tts_bos", "speak"])
def test_a_seed_is_not_lost_to_an_empty_turn(runtime, script, opener):
    script.wish([opener, "turn_eos", "listen"])
    result = run(runtime, text="Which city?", audio=False)
    assert (result.text, result.ends) == ("x", ["complete"])  # the word that it likes best


def test_speech_may_get_an_empty_turn_which_makes_no_sound(runtime, script):
    script.wish(["speak", "turn_eos", "listen"])
    assert run(runtime, sound(0.5)).events == [ResponseEnd("empty"), antiphon.Done("complete")]


def test_without_the_silence_gate_the_model_may_speak_unasked(runtime, script):
    script.answer("Time is up.")
    assert run(runtime, silence(2), audio=False, silence_gate=False).text == "Time is up."


def test_the_length_penalty_weakens_the_end_of_a_turn(runtime, script):
    for penalty, text in ((1.5, "Hi"), (2.5, "Hix")):  # its wish has a logit of 60, and x of 30
        script.wishes.clear()
        script.answer("Hi")
        with runtime.open(
            text="Hello", audio=False, temperature=0, repetition_penalty=1, length_penalty=penalty
        ) as session:
            session.send(None)
            assert read(session, Text).text[:3] == text


def test_a_model_that_only_wants_to_listen(runtime, script):
    assert run(runtime, sound(1)).ends == ["empty"]
    assert script.listened == [True] * (1 + call.PATIENCE_UNITS)
    script.units.clear()
    result = run(runtime, text="Which city?", audio=False)
    assert (result.text, result.ends, result.done.reason) == ("x", ["capped"], "capped")
    assert len(script.units) == 1 + reply.WORDLESS_UNITS + 1


def test_a_seed_that_gets_only_white_space_ends_as_empty(runtime, script):
    script.wish(" " * 500)
    assert run(runtime, silence(2), text="Which city?").ends == ["empty", "empty"]
    assert script.listened == [False] * (reply.WORDLESS_UNITS + 1) + [True] * 2


@pytest.mark.parametrize("text", [PARIS, BEIJING], ids=["English", "Chinese"])
def test_text_comes_whole_and_before_its_audio_and_no_code_is_lost(runtime, script, text):
    script.answer(text)
    with watching(runtime) as waves:
        result = run(runtime, text=text)
    assert result.text == text
    assert isinstance(result.events[0], Text)
    codes = [stage.name for stage, _ in waves].count("talker")
    assert codes == 25 * (len(script.units) - 1) + runtime._backend.model.talker.config.drain_codes
    assert len(result.audio) == (3 + codes) * 960  # a turn begins with three codes of silence


def test_a_long_answer_outlasts_the_window_and_the_talkers_positions(runtime, script):
    script.answer(PARIS * 5)
    with watching(runtime) as waves:
        result = run(runtime, text="Say it five times.")
    names = [stage.name for stage, _ in waves]
    assert (result.text, result.ends) == (PARIS * 5, ["complete"])
    assert len(result.audio) == (3 + names.count("talker")) * 960
    assert min(names.count("thinker.slide"), names.count("talker.restart")) > 2


@pytest.mark.full
def test_an_hours_call_goes_on_in_the_same_pages(runtime, script):
    with runtime.open(seed=0) as session:
        for _ in range(60):
            session.send(silence(57))
            wait_until_idle(runtime)
            script.answer("Yes, I am still with you.")
            send(session, [sound(0.5), COMMIT])
            result = read(session, ResponseEnd)
            assert (result.text, result.ends) == ("Yes, I am still with you.", ["complete"])
    assert len(script.units) == 3600


def test_sessions_in_sequence_are_independent(runtime, script):
    results = []
    for text in (PARIS, BEIJING, PARIS):
        script.answer(text)
        results.append(run(runtime, text="Which city?"))
    assert [result.text for result in results] == [PARIS, BEIJING, PARIS]
    assert_same(results[0], results[2], tolerance=0)


def test_text_sent_mid_call_is_answered_after_the_turn_in_progress(runtime, script):
    script.answer(PARIS)
    script.answer(BEIJING)
    with runtime.open(seed=0, audio=False) as session:
        send(session, [silence(2), sound(1), COMMIT, "And of ", "China?", None])
        first, second = read(session, ResponseEnd), read(session)
    assert (first.text, first.ends, second.text, second.ends) == (PARIS, ["complete"], BEIJING, ["complete"])


def test_a_turn_may_begin_and_end_inside_a_recording(runtime, script):
    script.answer("Mm.")
    script.wish(["listen"] * 3)
    script.answer("Paris.")
    result = run(runtime, sound(2.5), audio=False)
    assert (result.text, result.ends) == ("Mm.Paris.", ["complete", "complete"])


@pytest.mark.parametrize("stage", ["ear", "thinker", "talker", "token2wav.vocoder"])
@pytest.mark.parametrize("live", [False, True])
def test_a_cancelled_turn_is_over_and_the_next_is_answered(runtime, script, stage, live):
    script.answer(PARIS * 3)
    with runtime.open(seed=0, live=live) as session:
        with held(runtime, stage) as reached:
            send(session, ["Which city?", COMMIT])
            assert reached.wait(PATIENCE)
            session.cancel()
        assert read(session, ResponseEnd).events == [ResponseEnd("cancelled")]
        wait_until_idle(runtime)
        script.units.clear()
        send(session, [silence(2), COMMIT])
        assert read(session, ResponseEnd).events == [ResponseEnd("empty")]
        assert script.units == [[script.c.turn_eos, script.c.listen], [script.c.listen]]
        script.wishes.clear()
        script.answer("Rome.")
        send(session, ["And of Italy?", None])
        result = read(session)
    assert (result.text, result.ends, bool(len(result.audio))) == ("Rome.", ["complete"], True)


def test_text_after_a_cancel_follows_a_closed_turn(runtime, script):
    script.answer(PARIS)
    with runtime.open(seed=0, audio=False) as session:
        with held(runtime, "thinker") as reached:
            send(session, ["Which city?", COMMIT])
            assert reached.wait(PATIENCE)
            session.cancel()
            send(session, ["And of Italy?", None])
        assert read(session).ends == ["cancelled", "complete"]
    assert script.units[1] == [script.c.turn_eos, script.c.listen]


@pytest.mark.parametrize("seconds", [0.9, 1, 4])
@pytest.mark.parametrize("text", ["Paris.", PARIS])
def test_a_recording_gets_one_end_wherever_its_answer_falls(runtime, script, seconds, text):
    script.answer(text)
    result = run(runtime, np.append(sound(0.9), silence(seconds - 0.9)), audio=False)
    assert (result.text, result.ends) == (text, ["complete"])


def test_a_cancel_during_a_turns_first_unit_gives_one_end(runtime, script):
    script.answer(PARIS)
    with runtime.open(seed=0, audio=False) as session:
        with held(runtime, "thinker") as reached:
            send(session, [sound(2), None])
            assert reached.wait(PATIENCE)
            session.cancel()
        assert read(session).ends == ["cancelled"]


def test_live_every_commit_gets_an_end_and_waiting_texts_do_not_stop_the_listening(runtime, script):
    for _ in range(12):
        script.answer("It is Paris, they say.")
    with runtime.open(seed=0, live=True, audio=False) as session:
        queued = []
        with watching(runtime, lambda *_: queued.append(session._core.input.samples)):
            with held(runtime):
                send(session, ["Why?"] * 12 + [silence(0.5), COMMIT, silence(1), None])
            assert read(session).ends == ["complete"] * 12 + ["empty"] * 2
    assert not any(queued[10:])


def test_live_silence_after_a_commit_leaves_the_next_words_whole(runtime, script):
    speech = sound(2)
    with heard_by(runtime) as heard, runtime.open(seed=0, live=True) as session:
        with held(runtime):
            send(session, [speech[:16_000], COMMIT, speech[16_000:20_000]])
        read(session, ResponseEnd)
        send(session, [speech[20_000:], None])
        read(session)
    np.testing.assert_array_equal(np.concatenate([second for second in heard if second.any()]), speech)


def test_a_live_answer_finishes_when_the_caller_stalls_and_loses_none_of_its_audio(runtime, script):
    script.answer("It is Paris, they say. Yes.")
    with heard_by(runtime) as heard, runtime.open(seed=0, live=True) as session:
        session.send(speech := sound(1.4))
        result = read(session, ResponseEnd)
    assert (result.text, result.ends) == ("It is Paris, they say. Yes.", ["complete"])
    np.testing.assert_array_equal(np.concatenate(heard), np.concatenate([speech, silence(1.6)]))


def test_a_live_model_hears_the_caller_while_it_speaks_and_may_yield(runtime, script):
    script.answer("It is Paris, they say.")
    script.answer("Sorry, go on.")
    with runtime.open(seed=0, live=True, audio=False, barge_in=False) as session:
        with held(runtime):
            session.send(np.concatenate([sound(2), silence(1)]))  # its second second is spoken over the answer
        assert [read(session, ResponseEnd).text for _ in range(2)] == ["It is Paris, they say.", "Sorry, go on."]


def test_a_voice_is_prepared_once_in_any_form_and_changes_the_speech(runtime, script, tmp_path):
    samples = sound(0.8, seed=11)
    soundfile.write(path := tmp_path / "me.wav", np.stack([samples] * 2, 1), 16_000, "FLOAT")
    results, model = [], runtime._backend.model
    with mock.patch.object(model.codec, "voice", wraps=model.codec.voice) as prepare, watching(runtime) as waves:
        for voice in (path, str(path), (samples, 16_000), (samples, 44_100 // 2)):
            script.answer("Paris.")
            results.append(run(runtime, text="Which city?", voice=voice))
    assert prepare.call_count == 2
    assert [stage.name for stage, _ in waves].count("thinker.prefill") == 2 + 4  # two prompts, and four questions
    assert_same(results[0], results[1], tolerance=0)
    assert_same(results[0], results[2], tolerance=0)
    assert not np.allclose(results[0].audio[:9600], results[3].audio[:9600], atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"voice": "nobody.wav"}, antiphon.InvalidInput, "nobody.wav"),
        ({"voice": io.BytesIO()}, antiphon.InvalidInput, "BytesIO"),
        ({"voice": (sound(0.1), 16_000)}, antiphon.InvalidInput, "at least 0.5 s"),
        ({"voice": (silence(1), 16_000)}, antiphon.InvalidInput, "silent"),
        ({"voice": (sound(1) * np.nan, 16_000)}, antiphon.InvalidInput, "NaN"),
        ({"voice": (sound(1), 5)}, antiphon.InvalidInput, "rate"),
        ({"listen_first": -1}, antiphon.InvalidInput, "listen_first"),
        ({"video_frames": []}, antiphon.Unsupported, "video_frames"),
        ({"instructions": "a" * 300}, antiphon.ContextFull, "instructions"),
        ({"text": "a" * 300}, antiphon.ContextFull, "text"),
        ({"text": "a" * 99_000}, antiphon.ContextFull, "99,000 characters"),
    ],
)
def test_a_bad_setting_is_refused_at_the_door(runtime, script, settings, error, cause):
    with pytest.raises(error, match=cause):
        runtime.open(**settings)


@pytest.mark.parametrize(
    "frame", [np.zeros((48, 64, 3), np.uint8), b"\xff\xd8\xff\xe0\0\x10JFIF\0\0", b"\x89PNG\r\n\x1a\n\0\0"]
)
def test_a_picture_sent_as_audio_is_refused_by_name_and_the_session_goes_on(runtime, script, frame):
    script.answer("Paris.")
    with runtime.open(audio=False) as session:
        with pytest.raises(antiphon.Unsupported, match="camera frames"):
            session.send(frame)
        send(session, ["Which city?", None])
        assert read(session).text == "Paris."


def test_later_text_that_cannot_fit_ends_that_session_with_a_typed_error(runtime, script):
    with pytest.raises(antiphon.ContextFull, match="context_tokens"):
        run(runtime, "a" * 300)


def test_cancelled_texts_do_not_fill_the_window(runtime, script):
    with runtime.open(seed=0, audio=False) as session:
        with held(runtime):
            for _ in range(3):
                send(session, ["a" * 200, COMMIT])
                session.cancel()
        script.answer("Paris.")
        send(session, ["b" * 200, None])
        result = read(session)
    assert (result.text, result.ends) == ("Paris.", ["cancelled"] * 3 + ["complete"])


def test_text_only_and_short_calls_reserve_less(runtime):
    def reserved(**settings):
        with runtime.open(**settings):
            return sum(resources(runtime)[-1])

    assert reserved() > max(reserved(audio=False), reserved(max_seconds=2))


def test_a_short_call_reserves_only_the_ears_and_the_talkers_pages_that_it_needs(monkeypatch):
    """Its talker has room for a long turn, and each unit is as long as it can be."""
    monkeypatch.setattr(model, "TINY", replace(model.TINY, talker=replace(model.TINY.talker, positions=1024)))
    with load("minicpm-o", reply_tokens=100) as runtime:
        ear, talker = runtime._backend.model.ear.kv, runtime._backend.model.talker.kv
        pages = runtime._backend.plan(runtime._backend.settings(max_seconds=3)).pages
        assert (pages[ear.pool], ear.session_pages, pages[talker.pool], talker.session_pages) == (38, 91, 17, 64)
        with watching(runtime) as waves:
            short = run(runtime, "Which city?", max_seconds=3)
        whole = run(runtime, "Which city?")
    assert (short.done.reason, "talker.restart" in str(waves)) == ("max_seconds", False)
    np.testing.assert_array_equal(short.audio, whole.audio[: 3 * 24_000])


def test_an_ear_with_few_pages_starts_afresh_when_they_are_full(runtime, script):
    result = run(runtime, *[sound(0.05), COMMIT] * 3, max_seconds=1)
    assert (len(script.units), result.done.error) == (18, None)  # it has pages for 8


def test_calls_with_one_prompt_reserve_its_pages_once(runtime):
    pool, prompt = runtime._backend.model.thinker.kv.pool, {"instructions": "a" * 100, "audio": False}
    with runtime.open(**prompt):
        alone = pool.reserved
        with runtime.open(**prompt):
            assert pool.reserved == 2 * alone - 6
        with runtime.open(instructions="b" * 100, audio=False):
            assert pool.reserved == 2 * alone
    assert pool.reserved == 0


def test_a_model_that_never_stops_ends_at_its_cap_with_its_speech_drained():
    with load("minicpm-o", reply_tokens=5) as runtime:
        result = run(runtime, "Which city?")
    assert result.ends == ["capped"]
    assert sum(len(event.samples) for event in result.of(Audio)) == (3 + 25 + 33) * 960
