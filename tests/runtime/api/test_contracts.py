"""The session contracts through the public API, on tiny weights. Numbers are those in docs/sessions.md."""

import asyncio
import gc
import io
import threading
import weakref

import numpy as np
import psutil
import pytest
import soundfile
import torch
from harness import (
    COMMIT,
    PATIENCE,
    Result,
    assert_same,
    held,
    load,
    read,
    resources,
    run,
    run_together,
    send,
    silence,
    sound,
    wait_for,
    wait_until_idle,
    watching,
)

import antiphon
from antiphon import Audio, Done, Heard, ResponseEnd, SpeechStarted, Text
from antiphon.engine.process import keep_freed_memory
from antiphon.engine.runner import Runner, _Step
from antiphon.model_defs.base.notes import TurnDetection
from antiphon.profiling.gpu_check.graph_check import rerun

LONG = "This sentence is one of very many. " * 40


@pytest.fixture(scope="module")
def piper():
    with load("piper") as runtime:
        yield runtime


@pytest.fixture(scope="module")
def cascade():
    with load("cascade") as runtime:
        yield runtime


@pytest.fixture(scope="module")
def minicpm_o():
    with load("minicpm-o") as runtime:
        yield runtime


@pytest.fixture(scope="module")
def easymagpie():
    with load("easymagpie") as runtime:
        yield runtime


@pytest.fixture(params=["piper", "cascade", "minicpm_o", "easymagpie"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def prompts(cascade, monkeypatch):
    """The messages of every prompt that the thinker answers."""
    from antiphon.model_defs.cascade.chat import Chat

    seen, prompt = [], Chat._prompt

    def spy(chat, writing):
        tokens, exchanges = prompt(chat, writing), []
        for message in writing.messages[writing.dropped :]:
            exchanges += [(message.content, "") if message.role == "user" else (exchanges.pop()[0], message.content)]
        seen.append(exchanges)
        return tokens

    monkeypatch.setattr(Chat, "_prompt", spy)
    return seen


def test_1_pieces_and_marks_keep_their_order(cascade, prompts):
    result = run(cascade, "a", "b", COMMIT, sound(1), "c", COMMIT, "d", audio=False)
    assert [words for words, _ in prompts[-1]] == ["ab", f"{result.heard} c", "d"]
    assert len(result.ends) == 3


def test_2_an_empty_queue_waits_and_costs_nothing(either):
    with either.open() as session:
        session.send("Unfinished")
        wait_until_idle(either)
        steps = either.stats().steps
        with pytest.raises(TimeoutError):
            session.receive(timeout=0.1)
        assert (either.stats().steps, session.resumable, session.done) == (steps, True, None)
        assert not session._core.output.readers


def test_3_a_segment_stop_keeps_the_phrase_the_noise_and_the_ramp(piper):
    pieces = ["The first one ends here. The sec", "ond goes on for rather a long time, and ends here. La", "st"]
    with piper.open(seed=0) as session:
        for piece in pieces:
            session.send(piece)
            wait_until_idle(piper)
        session.send(None)
        parts = read(session)
    whole = run(piper, "".join(pieces))
    assert_same(parts, whole, tolerance=0)
    assert [len(chunk.samples) for chunk in parts.of(Audio)] == [len(chunk.samples) for chunk in whole.of(Audio)]


@pytest.mark.parametrize("when", ["before the first step", "mid-segment", "parked"])
def test_4_the_sentinel_finalizes(either, when):
    calls, text = [], "One sentence. And a last word"

    def on_finish(session):
        calls.append((session.resumable, either.stats().sessions))

    with either.open(seed=0, on_finish=on_finish) as session:
        with held(either) as reached:
            session.send(text)
            if when == "mid-segment" and either._backend.name == "piper":
                assert reached.wait(PATIENCE)
            if when != "parked":
                session.send(None)
        if when == "parked":
            wait_until_idle(either)
            assert session.resumable
            session.send(None)
        assert not session.resumable
        result = Result(list(session))
        assert calls == [(False, 0)]
    assert calls == [(False, 0)]
    assert result.done.error is None
    assert_same(result, run(either, text, COMMIT))


def test_4_on_finish_may_be_slow_raise_or_use_its_session(piper, caplog):
    release, seen = threading.Event(), []

    def on_finish(session):
        session.close()
        seen.extend(session)
        release.wait(PATIENCE)
        raise RuntimeError("from the callback")

    session = piper.open(on_finish=on_finish)
    session.send(None)
    wait_for(lambda: seen)
    assert len(run(piper, "Others go on.").audio)
    release.set()
    session.close()
    assert seen == [Done("complete")]
    assert "from the callback" in caplog.text


@pytest.mark.parametrize("progress", ["not begun", "playing", "generated but unread"])
def test_5_cancel_drops_the_response_and_the_next_is_whole(piper, progress):
    with piper.open(seed=0) as session:
        with held(piper):
            send(session, [LONG if progress == "playing" else "The old one.", COMMIT])
            if progress == "not begun":
                session.cancel()
        if progress != "not begun":
            read(session, Audio) if progress == "playing" else wait_until_idle(piper)
            session.cancel()
        send(session, ["A new request.", None])
        assert read(session, ResponseEnd).events == [ResponseEnd("cancelled")]
        assert_same(read(session), run(piper, "A new request."))


def test_5_a_cancelled_turn_is_still_heard_and_the_next_is_answered(cascade, prompts):
    with cascade.open(seed=0) as session:
        with held(cascade):
            send(session, [sound(1), COMMIT])
            session.cancel()
        send(session, ["Next", None])
        first, second = read(session, ResponseEnd), read(session)
    assert [type(event) for event in first.events] == [Heard, ResponseEnd]
    assert first.ends == ["cancelled"]
    assert prompts == [[(first.heard, ""), ("Next", "")]]
    assert len(second.audio)


def test_5_cancel_with_nothing_playing_does_not_stick(either):
    with either.open(seed=0) as session:
        session.cancel()
        send(session, ["A request.", None])
        assert_same(read(session), run(either, "A request."))


def test_5_close_does_not_drain_and_returns_with_everything_free(either):
    before = resources(either)
    with either.open(text=LONG[:200]) as session:
        wait_until_idle(either)
    assert resources(either) == before
    assert list(session) == [Done("closed")]
    assert list(session) == []


def test_6_input_after_the_sentinel_is_an_error_and_repeats_are_harmless(cascade):
    with cascade.open(seed=0) as session:
        send(session, ["Hello", None, None])
        for late in ("text", sound(0.1), b"\0\0", COMMIT):
            with pytest.raises(antiphon.Closed):
                send(session, [late])
        assert_same(read(session), run(cascade, "Hello"))
    for _ in range(2):
        session.send(None)
        session.cancel()
        session.close()
    assert list(session) == []


def test_7_samples_are_frames_times_hop(piper, monkeypatch):
    from antiphon.model_defs.piper.voice import Speaker

    frames, say = [], Speaker.say
    monkeypatch.setattr(Speaker, "say", lambda self, u: frames.extend(len(p) for _, p in u.sentences) or say(self, u))
    result = run(piper, *(f"{'word ' * count}end. " for count in range(20)))
    assert len(frames) == 20
    assert len(result.audio) == sum(frames) * 256
    assert all(chunk.samples.dtype == np.float32 and chunk.samples.ndim == 1 for chunk in result.of(Audio))
    starts = np.cumsum([0, *(len(chunk.samples) / chunk.rate for chunk in result.of(Audio))])
    np.testing.assert_allclose([chunk.start for chunk in result.of(Audio)], starts[:-1])


def test_8_without_live_a_pause_never_ends_a_turn(cascade):
    with cascade.open(seed=0) as session:
        send(session, [sound(1), silence(5), sound(1, seed=1), silence(5)])
        wait_until_idle(cascade)
        assert not session._core.output.entries
        session.send(None)
        result = read(session)
    assert len(result.of(Heard)) == len(result.ends) == 1


def test_9_live_turns_are_timed_in_samples_and_finish_if_the_caller_stalls(cascade):
    with cascade.open(seed=0, live=True) as session:
        send(session, [silence(1), sound(1), silence(0.5)])
        wait_until_idle(cascade)
        assert [type(entry[0]) for entry in session._core.output.entries] == [SpeechStarted]
        session.send(silence(0.3))  # and nothing more
        result = read(session, ResponseEnd)
        assert result.heard
        assert len(result.audio)
        assert result.ends != ["cancelled"]
        assert session.resumable


def test_9_barge_in_drops_the_answer_and_answers_the_new_turn(cascade):
    with cascade.open(seed=0, live=True) as session:
        send(session, [sound(1), silence(1)])
        read(session, Audio)
        session.send(sound(1, seed=1))
        wait_until_idle(cascade)
        session.send(silence(1))
        interrupted, answered = read(session, ResponseEnd), read(session, ResponseEnd)
    assert not interrupted.of(Audio)
    assert interrupted.ends == ["cancelled"]
    assert len(interrupted.of(SpeechStarted) + answered.of(SpeechStarted)) == 1
    assert len(answered.audio)


def test_10_played_is_clamped_to_sent_and_sent_to_generated(piper):
    with piper.open(text=LONG) as session:
        first = read(session, Audio).audio
        wait_until_idle(piper)
        session.played(1e9)
        playback = session.playback
        assert playback.played == playback.sent == len(first) / 22_050 < playback.generated
        with pytest.raises(antiphon.InvalidInput, match="played"):
            session.played(float("nan"))


@pytest.mark.parametrize("share", [0.0, 0.6, 1.0])
def test_10_barge_in_cuts_the_history_to_what_was_played(cascade, prompts, monkeypatch, share):
    words = iter(["aaa", "bbb", "ccc", "ddd.", "eee", "fff", "ggg", "hhh.", "iii", "jjj"])
    monkeypatch.setattr(
        "antiphon.model_defs.cascade.chat.stream_decoder", lambda _: lambda token: next(words, "") + " "
    )
    with cascade.open(seed=0, live=True, text="Go on") as session:
        answer = read(session, ResponseEnd)
        session.played(share * session.playback.sent)
        send(session, [sound(1), silence(1)])
        read(session, ResponseEnd)
    kept = prompts[-1][0][1].split()
    assert kept == answer.text.split()[: len(kept)]
    assert len(kept) in {0.0: [0], 0.6: [4, 5, 6, 7], 1.0: [10]}[share]


def test_10_a_cancelled_text_reply_is_remembered_as_far_as_it_was_read(cascade, prompts):
    with cascade.open(seed=0, audio=False, text="Go on") as session:
        first = read(session, Text)
        session.cancel()
        send(session, ["And then?", None])
        read(session)
    assert prompts[-1][0] == ("Go on", first.text)


def test_11_seeded_text_and_text_sent_later_are_the_same(cascade):
    assert_same(run(cascade, text="A question"), run(cascade, "A question"))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("settings", [{}, {"audio": False}, {"voice": "en_US-john-medium"}])
def test_12_seeded_text_is_answered_over_silence_and_then_it_listens(cascade, settings, live):
    with watching(cascade) as waves, cascade.open(seed=0, text="A question", live=live, **settings) as session:
        session.send(silence(3))
        answer = read(session, ResponseEnd)
        send(session, [silence(3), None])
        rest = read(session)
    assert answer.text
    assert bool(len(answer.audio)) == settings.get("audio", True) == any("voice" in stage.name for stage, _ in waves)
    assert (rest.text, rest.heard, rest.ends) == ("", "", ["empty"])


@pytest.mark.parametrize("blank", ["", " \n\t"])
def test_12_blank_text_is_no_content(cascade, blank):
    assert run(cascade, text=blank).events == [Done("complete")]
    assert run(cascade, blank).events == [ResponseEnd("empty"), Done("complete")]


def test_14_a_discarded_lookahead_changes_nothing():
    with load("cascade", sessions=1) as runtime:
        memory, discarded = runtime._backend.engine.memory, []

        def snapshot():
            return [state.values[1:].clone() for state in memory.states] + [
                c.pages[:, :, 1:].clone() for c in memory.caches
            ]

        def before(stage, slots):
            if hasattr(stage, "stopped") and stage.stopped[slots].all():
                discarded.append([stage.name, snapshot()])

        def after(stage, slots):
            if discarded and isinstance(discarded[-1][1], list):
                discarded[-1][1] = all(map(torch.equal, discarded[-1][1], snapshot()))

        runtime._backend.engine.scheduler.lookahead = True
        with watching(runtime, before, after):
            run(runtime, sound(1), audio=False)
    assert {tuple(entry) for entry in discarded} == {("ear", True), ("thinker", True)}


def test_15_two_voices_side_by_side_equal_their_solo_runs(piper):
    callers = [
        (["The same words."], {"voice": voice}) for voice in ("en_US-john-medium", "en_GB-cori-high", None, None)
    ]
    together = run_together(piper, callers)
    for result, (script, settings) in zip(together, callers, strict=True):
        assert_same(result, run(piper, *script, **settings))
    assert not np.array_equal(together[0].audio, together[1].audio)


def test_15_a_shared_prompt_equals_a_private_one_and_is_computed_once():
    with load("cascade") as runtime, watching(runtime) as waves:
        private, steps = run(runtime, "Hello", instructions="Be brief." * 5), len(waves)
        assert_same(private, run(runtime, "Hello", instructions="Be brief." * 5), tolerance=0)
        assert len(waves) == 2 * steps - 1
        assert run(runtime, "Hello", instructions="Be long.").text != private.text


def test_16_the_buffer_is_made_from_the_limits(piper):
    assert (antiphon.Limits().output_events, antiphon.Limits().output_bytes) == (512, 2 * 2**20)
    with piper.open(text=LONG * 3) as session:
        wait_until_idle(piper)
        assert 2 * 2**20 - 64 * 1024 < session._core.output.bytes <= 2 * 2**20


@pytest.mark.parametrize("model", ["piper", "cascade"])
def test_17_sending_everything_then_reading_works_and_a_stalled_reader_harms_nobody(model, request):
    script = [piece for _ in range(12) for piece in ("Say a little more about that.", COMMIT)]
    with load(model, output_events=16, output_bytes=16_384) as runtime, runtime.open(seed=0) as stalled:
        send(stalled, [*script, None])
        wait_until_idle(runtime)
        assert stalled._core.paused
        assert stalled._core.input.characters
        assert len(run(runtime, "Somebody else.").audio)
        result, expected = read(stalled), run(request.getfixturevalue(model), *script)
    np.testing.assert_array_equal(result.audio, expected.audio)
    assert result.text == expected.text


def test_17_a_live_session_that_falls_behind_ends_with_a_typed_error():
    with (
        load("cascade", output_bytes=4096, lag_seconds=0.2) as runtime,
        runtime.open(live=True, text="Go", seed=0) as session,
    ):
        wait_until_idle(runtime)
        session.send(silence(0.3))
        wait_for(lambda: session.done)
        assert isinstance(read(session).done.error, antiphon.FellBehind)


def test_18_events_are_numbered_without_gaps_even_across_a_cancel(piper):
    with piper.open(text=LONG) as session:
        events = read(session, Audio).events
        wait_until_idle(piper)
        session.cancel()
        send(session, ["More.", None])
        events += read(session).events
    assert [event.seq for event in events] == list(range(len(events)))


def test_19_a_piece_that_does_not_fit_is_refused_whole(cascade):
    first, second = sound(1), sound(1, seed=1)
    with cascade.open(seed=0) as session:
        session.send(first, rate=22_050)
        with pytest.raises(antiphon.QueueFull, match="600"):
            session.send(np.zeros(601 * 22_050, np.int16), rate=22_050)
        with pytest.raises(antiphon.QueueFull, match="100,000"):
            session.send("a" * 100_001)
        send(session, [(second, 22_050), None])
        assert_same(read(session), run(cascade, (np.concatenate([first, second]), 22_050)))


def test_19_send_does_not_wait_for_the_engine_and_audio_sent_during_the_prompt_is_kept(cascade):
    script = [sound(0.7), sound(0.7, seed=1)]
    with held(cascade, "thinker.prefill") as reached:
        session = cascade.open(seed=0, instructions="Not seen before.")
        assert reached.wait(PATIENCE)
        send(session, [*script, None])
    assert_same(read(session), run(cascade, np.concatenate(script), instructions="Not seen before."))


def test_20_a_call_ten_times_the_context_goes_on_in_the_same_pages():
    with load("cascade", context_tokens=256) as runtime:
        result = run(runtime, *(piece for _ in range(50) for piece in ("Please do go on.", COMMIT)), audio=False)
        assert len(result.ends) == 50
        assert run(runtime, "One turn that is far too long. " * 200, audio=False).text
        with pytest.raises(antiphon.ContextFull, match="instructions"):
            runtime.open(instructions="Too long. " * 30)


def test_20_max_seconds_reserves_less_and_ends_there(cascade, piper):
    with cascade.open():
        full = sum(resources(cascade)[-1])
    with cascade.open(max_seconds=2) as session:
        assert sum(resources(cascade)[-1]) < full
        session.send(silence(3))
        assert read(session).done.reason == "max_seconds"
    result = run(piper, text=LONG, max_seconds=0.5)
    assert (len(result.audio), result.done.reason) == (11_025, "max_seconds")
    assert result.ends == ["max_seconds"]


def test_21_a_model_that_never_stops_ends_at_its_cap_and_says_so():
    with load("cascade", reply_tokens=5) as runtime, watching(runtime) as waves:
        thinker = runtime._backend.model.thinker
        thinker._sampler.banned = thinker._sampler._stops
        result = run(runtime, "Hello")
    assert (result.ends, result.done.reason) == (["capped"], "capped")
    assert [stage.name for stage, _ in waves].count("thinker") == 4  # the prefill chose the first


@pytest.mark.parametrize("rate", [8_000, 44_100, 192_000])
def test_22_any_rate_is_resampled_with_state_even_from_odd_bytes(cascade, rate):
    pcm = (sound(rate / 16_000) * 32_767).astype("<i2").tobytes()
    size = rate // 50 + 1
    pieces = [(pcm[start : start + size], rate) for start in range(0, len(pcm), size)]
    assert_same(run(cascade, *pieces), run(cascade, (np.frombuffer(pcm, "<i2"), rate)), tolerance=0)


@pytest.mark.parametrize(
    ("piece", "cause"),
    [
        ((sound(1), 7_999), "rate"),
        ((sound(1), 192_001), "rate"),
        (np.float32([0, np.nan]), "NaN"),
        ([0.1, 0.2], "list"),
        ("\ud800", "surrogate"),
    ],
)
def test_bad_input_is_named_and_the_session_goes_on(cascade, piece, cause):
    with cascade.open(seed=0) as session:
        with pytest.raises(antiphon.InvalidInput, match=cause):
            send(session, [piece])
        send(session, ["Hello", None])
        assert_same(read(session), run(cascade, "Hello"))


@pytest.mark.parametrize(
    "setting", [{"instructions": "x"}, {"audio": False}, {"temperature": 0}, {"tools": []}, {"voice": "../x.onnx"}]
)
def test_23_an_unsupported_setting_is_refused_by_name(piper, setting):
    with pytest.raises(antiphon.Unsupported, match=next(iter(setting))):
        piper.open(**setting)
    assert piper.stats().sessions == 0


def test_23_a_speech_model_refuses_audio(piper):
    with piper.open() as session, pytest.raises(antiphon.Unsupported, match="audio"):
        session.send(sound(1))


@pytest.mark.parametrize(
    "setting",
    [
        {"seed": -1},
        {"seed": 1.5},
        {"top_p": 0},
        {"temperature": float("nan")},
        {"text": b"x"},
        {"live": "no"},
        {"on_finish": 3},
        {"on_finish": asyncio.sleep},
    ],
)
def test_a_bad_value_is_refused_by_name(cascade, setting):
    with pytest.raises(antiphon.InvalidInput, match=next(iter(setting))):
        cascade.open(**setting)
    assert cascade.stats().sessions == 0


def test_24_an_exception_in_one_session_ends_it_alone(piper, monkeypatch):
    from antiphon.model_defs.piper import voice

    phoneme_ids = voice.phoneme_ids
    monkeypatch.setattr(voice, "phoneme_ids", lambda c, text: 1 / 0 if "poison" in text else phoneme_ids(c, text))
    broken, other = run_together(piper, [(["Fine. Then poison."], {}), (["Fine. Still fine."], {})])
    assert isinstance(broken.done.error.__cause__, ZeroDivisionError)
    assert_same(other, run(piper, "Fine. Still fine."))


def test_an_engine_that_dies_tells_every_session(monkeypatch):
    with load("piper") as runtime:
        idle = runtime.open()
        monkeypatch.setattr(runtime._backend.engine.memory, "follow", lambda fresh: 1 / 0)
        for session in (runtime.open(text="Hello there. "), idle):
            assert "engine has stopped" in str(read(session).done.error)
        with pytest.raises(antiphon.Closed):
            runtime.open()


def test_one_session_more_than_capacity_is_refused_and_the_others_go_on():
    with load("piper", sessions=2) as runtime:
        sessions = [runtime.open(seed=0, text="Hello") for _ in range(2)]
        with pytest.raises(antiphon.AtCapacity):
            runtime.open()
        for session in sessions:
            session.send(None)
        assert_same(*map(read, sessions))


def test_a_thousand_callers_vanish_at_every_stage_and_leave_nothing(cascade):
    stages = [stage.name for stage in cascade._backend.model.stages[:9] if stage.name != "thinker.call"]
    before, threads, resident = resources(cascade), threading.active_count(), []
    for number in range(1000):
        name = stages[number % len(stages)]
        with watching(cascade) as waves:
            with held(cascade, name) as reached:
                session = cascade.open(seed=0, on_finish=(lambda _: None) if number % 3 == 0 else None)
                send(session, [sound(0.2) if number % len(stages) < 3 else "Hello", COMMIT])
                assert reached.wait(PATIENCE)
                if number % 3 < 2:
                    session._ask_to_close()
                del session  # the others are simply dropped
            wait_for(lambda: cascade.stats().sessions == 0)
        assert [stage.name for stage, _ in waves].count(name) <= 1  # the step that it was in, and no more
        if number in (199, 999):
            gc.collect()
            keep_freed_memory()  # which first hands back what is free
            resident.append(psutil.Process().memory_info().rss)
    wait_for(lambda: threading.active_count() <= threads)
    assert resources(cascade) == before
    assert not cascade._backend.engine._on_finish
    assert resident[1] - resident[0] < 16 * 2**20


def test_a_dropped_runtime_stops_its_thread():
    runtime = load("piper")
    thread = runtime._backend.engine._thread
    del runtime
    gc.collect()
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_asyncio_gives_the_same_as_blocking(either):
    async def call(seed):
        async with await either.aopen(seed=seed) as session:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(session), 0.01)
            send(session, ["Hello there.", None])
            return Result([event async for event in session])

    async def main():
        return await asyncio.gather(*map(call, range(3)))

    for seed, result in enumerate(asyncio.run(main())):
        assert_same(result, run(either, "Hello there.", seed=seed))
    assert either.stats().sessions == 0


def test_generated_weights_say_that_they_are_noise():
    with pytest.warns(antiphon.NoiseWarning, match="NOISE"):
        antiphon.Runtime("piper", weights="tiny").close()


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"model": "nope"}, antiphon.Unsupported, "cascade, .*piper"),
        ({"device": "tpu"}, antiphon.Unsupported, "tpu"),
        ({"device": "cuda:99"}, antiphon.Unsupported, "cuda:99"),
        ({"precision": "int3"}, antiphon.Unsupported, "int3"),
        ({"weights": "./no/such/folder"}, antiphon.WeightsError, "no/such/folder"),
        ({"weights": {"nose": "x"}}, antiphon.Unsupported, "nose"),
        ({"weights": 3}, antiphon.InvalidInput, "weights"),
        ({"limits": {"sessions": 1}}, antiphon.InvalidInput, "Limits"),
    ],
)
def test_a_bad_runtime_argument_is_named(arguments, error, cause):
    with pytest.raises(error, match=cause):
        antiphon.Runtime(**arguments)


def test_a_flood_of_text_with_nothing_to_say_does_not_hold_up_another_session(piper):
    finished = []
    with piper.open(text="Hello. ") as blocker, held(piper) as reached:
        blocker.send("Again. ")
        assert reached.wait(PATIENCE)
        sessions = [piper.open(text=text, on_finish=finished.append) for text in (". " * 50_000, "Hi.")]
        for session in sessions:
            session.send(None)
    for session in sessions:
        read(session)
    assert finished == sessions[::-1]


def test_a_cancel_that_found_nothing_does_not_disarm_the_next(cascade):
    with cascade.open(seed=0) as session:
        session.send("Hello")
        session.cancel()
        session.commit()
        session.cancel()
        assert read(session, ResponseEnd).ends == ["cancelled"]


def test_a_live_cancel_covers_a_turn_that_the_listener_had_not_found_yet(cascade):
    with cascade.open(seed=0, live=True) as session:
        with held(cascade):
            send(session, [sound(1), silence(1), COMMIT])
            session.cancel()
        session.send(None)
        result = read(session)
    assert result.heard
    assert (set(result.ends), result.text) == ({"cancelled"}, "")


def test_barge_in_is_heard_behind_a_full_buffer():
    with load("cascade", output_bytes=4096) as runtime, runtime.open(seed=0, live=True, text="Go") as session:
        wait_until_idle(runtime)
        assert session._core.paused
        session.send(sound(1))
        wait_until_idle(runtime)
        assert {type(session.receive(0)) for _ in range(2)} == {SpeechStarted, ResponseEnd}


def test_barge_in_cuts_every_reply_that_was_read_but_not_played(cascade, prompts):
    with cascade.open(seed=0, live=True) as session:
        for text in ("one", "two"):
            session.send(text)
            assert len(read(session, ResponseEnd).audio)
        session.played(0)
        send(session, [sound(1), silence(1)])
        read(session, ResponseEnd)
    assert prompts[-1][:2] == [("one", ""), ("two", "")]


def test_max_seconds_reached_in_the_resampler_still_ends_the_session(cascade):
    with cascade.open(seed=0, max_seconds=1, audio=False) as session:
        session.send(np.zeros(44_200), 44_100)
        with pytest.raises(antiphon.Closed):
            session.send("too late")
        assert read(session).done.reason == "max_seconds"


def test_max_seconds_leaves_room_for_seeded_text(cascade, prompts):
    text = "A long seed. " * 14 + "End."
    run(cascade, text=text, max_seconds=1, audio=False)
    assert prompts == [[(text, "")]]


def test_empty_requests_cannot_grow_the_queue_for_ever():
    with load("piper", output_events=16) as runtime, runtime.open() as session, pytest.raises(antiphon.QueueFull):
        send(session, ["", COMMIT] * 11_000)


def test_a_closed_runtime_frees_its_model_without_the_cycle_collector():
    """Another runtime may have frozen the collector."""
    runtime = load("cascade")
    runtime._backend.engine.runner = Runner(torch.device("cpu"), rerun)
    gc.disable()
    try:
        run(runtime, sound(1))
        steps = [
            step for step in gc.get_objects() if type(step) is _Step and step._stage in runtime._backend.model.stages
        ]
        assert len(steps) <= len(runtime._backend.engine.runner.graphs) + 1  # eager ones are gone too
        tensors = [weakref.ref(cache.pages) for cache in runtime._backend.engine.memory.caches]
        runtime.close()
        del runtime, steps
        assert [tensor() for tensor in tensors] == [None] * 3
    finally:
        gc.enable()


def test_numpy_numbers_mean_what_pythons_do(cascade):
    settings = {"max_seconds": np.uint8(30), "seed": np.int8(3), "audio": np.False_, "top_k": np.int8(5)}
    plain = {name: value.item() for name, value in settings.items()}
    assert_same(run(cascade, sound(3), **settings), run(cascade, sound(3), **plain))
    assert antiphon.Limits(sessions=np.uint8(255)).sessions + 1 == 256
    with cascade.open(text="Hello") as session:
        assert session.receive(np.float32("inf"))


def test_a_dropped_session_is_collected_although_another_runtime_has_opened(piper):
    cycle = [piper.open()]
    cycle.append(cycle)
    with load("piper"):
        del cycle
        gc.collect()
        wait_for(lambda: piper.stats().sessions == 0)


def test_a_cancelled_aopen_closes_its_session(piper):
    finished = []

    async def main():
        opening = asyncio.create_task(piper.aopen(on_finish=finished.append))
        for _ in range(2):
            await asyncio.sleep(0)
        wait_for(lambda: piper.stats().sessions)
        opening.cancel()
        await asyncio.to_thread(wait_for, lambda: finished)

    asyncio.run(main())
    assert finished[0].done == Done("closed")


@pytest.mark.parametrize("container", ["FLAC", "OGG", "WAV"])
def test_the_bytes_of_a_file_are_not_taken_for_pcm(cascade, container):
    soundfile.write(file := io.BytesIO(), sound(0.1), 16_000, format=container)
    with cascade.open() as session, pytest.raises(antiphon.InvalidInput, match=f"(?i){container}"):
        session.send(file.getvalue())


@pytest.mark.parametrize("spoil", [lambda audio: audio.bfloat16(), lambda audio: audio[:0], lambda audio: audio.sum()])
def test_an_output_that_cannot_be_read_ends_only_its_own_batch(piper, monkeypatch, spoil):
    vocoder = piper._backend.model.voices.get(None).vocoder
    with piper.open(seed=0) as bystander:
        with monkeypatch.context() as patch:
            patch.setattr(vocoder, "forward", lambda *inputs, forward=vocoder.forward: spoil(forward(*inputs)))
            with pytest.raises(antiphon.ModelError, match="a stage's output"):
                run(piper, "Hello.")
        send(bystander, ["Hello.", None])
        assert_same(read(bystander), run(piper, "Hello."))


def test_the_end_of_speech_is_reported_before_it_is_transcribed(cascade):
    with held(cascade, "ear.encode") as reached:
        session = cascade._backend.open(detection=TurnDetection(), live=True)
        session.send(np.concatenate([sound(1), silence(1)]))
        assert reached.wait(PATIENCE)
        assert [session.receive(PATIENCE).speaking for _ in range(2)] == [True, False]
        session._ask_to_close()


def test_instructions_set_in_mid_call_share_their_pages_with_later_calls(cascade):
    backend, steps = cascade._backend, []
    revision = backend.model.revise(backend.settings(instructions="Know the wine list. " * 15, audio=False))
    for _ in range(2):
        with backend.open(audio=False) as session:
            session.send("First")
            session.commit()
            read(session, ResponseEnd)
            with watching(cascade) as waves:
                session._put_note(revision)
                wait_for(lambda: not session._core.input.characters)
                wait_until_idle(cascade)
            steps.append(len(waves))
            send(session, ["Second", COMMIT])
            assert read(session, ResponseEnd).events[-1].report.cached_tokens > 300
    assert steps[0] > steps[1] == 0
