"""OpenAI's Live protocol. Every event is validated against the `openai` SDK's types."""

import asyncio
import base64
import json
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import numpy as np
import pytest
from calling import Events, calling, dial, live_session
from chat_server import call, chat_server
from harness import silence, sound
from scripted import scripted
from serving import serving, tiny

from antiphon.profiling.load import capacity
from antiphon.profiling.load.remote_dialer import Remote
from antiphon.scheduler.events import Audio, Text
from antiphon.server.protocols.live import client_events, server_events
from antiphon.server.protocols.pcm import OPENAI

AT_16K = {"format": {"type": "audio/pcm", "rate": 16_000}}
CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object", "properties": {}}}
AUDIO, WORDS = "session.output_audio.delta", "session.output_transcript.delta"


@pytest.fixture(scope="module")
def running():
    with chat_server() as llm, serving("--device=cpu", "--weights", f"ear=tiny,voice=tiny,thinker={llm.url}") as server:
        yield server, llm


@pytest.fixture
def llm(running):
    running[1].reset()
    return running[1]


@pytest.fixture
def agent(running):
    yield running[0]
    running[0].wait_until_empty()


@pytest.fixture(scope="module")
def mimi():
    with tiny("mimi", "--limit=sessions=4") as server:
        yield server


def until_said(caller, text):
    events = Events()
    while text not in events.text:
        events += caller.until(WORDS)
    return events


def frames(caller, count):
    return Events(event for _ in range(count) for event in caller.until(AUDIO))


def test_a_frame_model_gives_what_it_gives_over_realtime_and_then_closes_with_its_usage(mimi):
    speech = np.resize(sound(1), 5 * 1920)
    with calling(mimi) as realtime, live_session(mimi) as caller:
        for each in (realtime, caller):
            each.append(speech)
        realtime.send("input_audio_buffer.commit")
        got, expected = (np.frombuffer(e.audio, "<i2") for e in (frames(caller, 5), realtime.until("response.done")))
        np.testing.assert_allclose(got, expected, atol=2)
        caller.send("session.close", event_id="bye")
        closed = caller.rest()[-1]
    assert (closed["reason"], closed["client_event_id"], caller.websocket.close_code) == (
        "close_requested",
        "bye",
        1000,
    )
    assert closed["usage"]["seconds"] > 0
    assert closed["session"]["id"] == caller.events[0]["session"]["id"]


def test_a_muted_or_stalled_caller_is_silence_to_the_model_until_the_session_expires():
    with (
        tiny("mimi", "--limit=idle_seconds=3", "--limit=sessions=2") as mimi,
        live_session(mimi) as quiet,
        live_session(mimi) as muted,
    ):
        muted.send("session.input_audio.mute", event_id="m")
        assert muted.until("session.input_audio.muted")[-1]["client_event_id"] == "m"
        muted.append(sound(1))
        muted.send("session.commentary.append", content="Say hello.", delegation_id=None)
        quiet.append(silence(0.12))
        one, other = (np.frombuffer(frames(each, 6).audio, "<i2") for each in (quiet, muted))
        np.testing.assert_allclose(one, other, atol=2)
        assert muted.rest()[-1]["reason"] == "expired"


@pytest.mark.parametrize(("form", "size"), [({"type": "audio/pcmu", "rate": 8000}, 640), (AT_16K["format"], 2560)])
def test_a_turn_model_sends_silence_in_the_format_that_was_asked_for(agent, form, size):
    with live_session(agent, audio={"format": form, "output": {"voice": "vesper"}}) as caller:
        assert caller.events[0]["session"]["audio"]["format"] == form
        audio = frames(caller, 2).audio
    assert (len(audio), len(set(audio))) == (2 * size, 1)


def test_history_context_and_speech_reach_the_thinker_and_both_sides_are_transcribed(agent, llm):
    history = [{"role": role, "content": [{"text": text}]} for role, text in (("user", "Hi."), ("assistant", "Yes?"))]
    with live_session(agent, audio=AT_16K, instructions="Be brief.", input=history) as caller:
        caller.send("session.instructions.append", content="Be kind.", event_id="i")
        caller.send("session.thinking.append", content="It is noon.")
        assert caller.until("session.instructions.appended")[-1]["client_event_id"] == "i"
        caller.append(sound(1))  # and then nothing, so the server's own silence must end the turn
        events = until_said(caller, "Very well.")
    (heard,) = events.of("session.input_transcript.delta")
    assert 0 <= heard["start_ms"] < heard["end_ms"]
    assert llm.requests[-1]["messages"][0]["content"] == "Be brief.\n\nBe kind.\n\nIt is noon."
    assert llm.chat == [("user", "Hi."), ("assistant", "Yes?"), ("user", heard["delta"])]
    times = [event[end] for event in events.of(WORDS) for end in ("start_ms", "end_ms")]
    assert times == sorted(times)


def test_speech_stops_a_reply_and_the_model_remembers_what_was_sent(agent, llm):
    llm.reply = lambda body: (
        " ".join(f"Number {n} is next." for n in range(40)) if len(llm.requests) == 1 else "Stopped."
    )
    with live_session(agent, audio=AT_16K) as caller:
        caller.send("session.commentary.append", content="Count.")
        until_said(caller, "Number 1")
        caller.append(sound(1))
        until_said(caller, "Stopped.")
    said = caller.events.text.removesuffix(" Stopped.")
    assert "39" not in said
    assert llm.chat[1][0] == "assistant"
    assert abs(len(llm.chat[1][1]) - len(said)) < 10


def test_a_delegated_tool_is_called_and_answered(agent, llm):
    llm.reply = lambda body: "Noon." if llm.chat[-1][0] == "tool" else call("clock", zone="UTC")
    with live_session(agent, delegation={"type": "responses", "responses": {"model": "any"}}) as caller:
        tools = [CLOCK, {"type": "web_search"}]
        caller.send("session.update", session={"delegation": {"type": "responses", "responses": {"tools": tools}}})
        assert caller.until("session.updated")[-1]["session"]["delegation"]["responses"]["tools"] == [CLOCK]
        caller.send("session.commentary.append", content="The time?")
        delegation = caller.until("session.delegation.created")[-1]["delegation"]
        created, done, completed = (caller.until("response.event")[-1] for _ in range(3))
        assert {event["delegation_id"] for event in (created, done, completed)} == {delegation["id"]}
        item = done["event"]["item"]
        assert (item["name"], json.loads(item["arguments"])) == ("clock", {"zone": "UTC"})
        output = {"type": "function_call_output", "call_id": item["call_id"], "output": "12:00"}
        caller.send("response.item.create", item=output)
        caller.send("response.create")
        until_said(caller, "Noon.")
    assert llm.chat[-1] == ("tool", "12:00")


def test_a_bad_event_is_named_and_the_session_goes_on(agent):
    with live_session(agent) as caller:
        for kind, fields, code in [
            ("session.nothing", {}, "unknown_event"),
            ("session.thinking.append", {"content": 5}, "invalid_value"),
            ("response.item.create", {"item": {"type": "message"}}, "unsupported"),
            ("session.input_audio.append", {"audio": "?"}, "invalid_value"),
            ("session.input_audio.append", {"audio": base64.b64encode(b"RIFF0000WAVE" * 20).decode()}, "invalid_value"),
        ]:
            caller.send(kind, **fields, event_id="bad")
            error = caller.error()
            assert (error["code"], error["client_event_id"]) == (code, "bad")
        caller.send("session.close")
        assert caller.rest().types[-1] == "session.closed"


@pytest.mark.parametrize(
    ("kind", "session", "cause"),
    [
        ("session.close", {}, "first event must be session.start"),
        ("session.start", {"audio": {"output": {"voice": "nobody"}}}, "the voices of this server"),
        ("session.start", {"input": [{"role": "user"}] * 129}, "at most 128 messages"),
    ],
)
def test_a_bad_start_closes_the_socket(agent, kind, session, cause):
    with dial(agent, "/v1/live/sessions") as caller:
        caller.send(kind, session=session)
        (error,) = caller.rest()
    assert cause in error["error"]["message"]


def test_a_refused_append_does_not_hold_back_the_silence_that_ends_a_turn(agent, llm):
    with live_session(agent, audio={"format": {"type": "audio/pcmu"}}) as caller:
        caller.send("session.input_audio.append", audio=base64.b64encode(bytes(601 * 8000)).decode())
        assert caller.error()["code"] == "queue_full"
        caller.send("session.input_audio.append", audio=base64.b64encode(np.random.default_rng(0).bytes(8000)).decode())
        assert len(until_said(caller, "Very well.").audio) < 60 * 8000


def test_a_drain_that_cuts_a_reply_says_so(llm):
    llm.reply = lambda body: " ".join(f"Number {n} is next." for n in range(60))
    flags = "--weights", f"ear=tiny,voice=tiny,thinker={llm.url}", "--limit=drain_seconds=0.1"
    with serving("--device=cpu", *flags) as server, live_session(server) as caller:
        caller.send("session.commentary.append", content="Count.")
        until_said(caller, "Number 1")
        server.process.terminate()
        assert (caller.rest()[-1]["error"]["code"], caller.websocket.close_code) == ("unavailable", 1013)


@pytest.mark.parametrize(("stalled", "level", "sent"), [(0, 0, 20), (0.8, 0, 10), (0.8, 0.1, 20), (60, 0, 3)])
def test_after_a_stall_only_silent_frames_are_skipped_to_catch_up(stalled, level, sent, monkeypatch):
    monkeypatch.setattr(server_events, "time", SimpleNamespace(monotonic=lambda: 0.0))
    output = server_events.FrameOutput(MagicMock(), MagicMock(), MagicMock(format=OPENAI))
    output.stalled_seconds = stalled
    for _ in range(20):
        output._say(Audio(np.full(1920, level, np.float32), 24_000))
    assert output.outbox.emit_audio.call_count == sent


def test_audio_that_came_late_does_not_hide_the_next_stall(monkeypatch):
    clock = SimpleNamespace(now=1.0, time=lambda: 0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(client_events, "time", clock)
    call = client_events.LiveClientEvents(MagicMock(), MagicMock(format=OPENAI, history=()))
    for clock.now in [1.0, *[3.0] * 25]:
        call._count(bytes(3840))
    assert call._heard_until == pytest.approx(3.08)


def test_minicpm_speaks_its_commentary():
    with scripted("minicpm-o") as server, live_session(server) as caller:
        caller.send("session.commentary.append", content="Good day.")
        assert any(until_said(caller, "Good day").audio + frames(caller, 3).audio)


@pytest.mark.parametrize("model", ["personaplex", "voicechat"])
def test_the_other_models_that_listen_take_what_stock_clients_send(model):
    delegation = {"type": "responses", "responses": {"model": "any", "tools": [CLOCK]}}
    start = {"instructions": "Hi.", "input": [{"role": "developer", "content": [{"text": "Go."}]}]}
    with tiny(model) as server, live_session(server, delegation=delegation, **start) as caller:
        caller.append(sound(0.36))
        assert len(frames(caller, 3).audio) > 2 * 3840
        assert caller.events[0]["session"]["instructions"] == "Hi.\n\nsystem: Go."


@pytest.mark.parametrize("which", ["mimi", "agent"])
def test_the_capacity_benchmark_speaks_it(which, request, llm):
    server = request.getfixturevalue(which)
    before = server.metrics().get("antiphon_sessions_opened_total:live", 0)
    row = capacity.probe(Remote(f"{server.ws}/v1/live/sessions", "mimi"), 2, 1.5, None)
    assert (row["failed"], row["refused"], row["first_audio_p99_ms"] > 0) == (0, 0, True)
    assert server.metrics()["antiphon_sessions_opened_total:live"] == before + 2


@pytest.mark.parametrize("turns_of_the_loop", range(8))
def test_output_stops_though_the_close_comes_just_after_an_event(turns_of_the_loop):
    async def close():
        events, session = asyncio.Queue(), MagicMock(response=0)
        session.__aiter__ = lambda _: AsyncMock(__anext__=lambda _: events.get())
        output = server_events.TurnOutput(MagicMock(flush=AsyncMock()), session, MagicMock(format=OPENAI))
        running = asyncio.create_task(output.run())
        await asyncio.sleep(0.005)
        events.put_nowait(Text("Hello."))
        for _ in range(turns_of_the_loop):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running], timeout=5)
        assert running.cancelled()

    asyncio.run(close())
