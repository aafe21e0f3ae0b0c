"""OpenAI's Realtime protocol, against the real command on tiny weights."""

import io
import json

import numpy as np
import pytest
import soundfile
import soxr
from calling import calling, dial, pcm
from harness import load, run, silence, sound
from scripted import last_prompt, scripted
from serving import tiny

from antiphon.scheduler.events import Audio
from antiphon.server.config import ServerLimits
from antiphon.server.protocols.pcm import DELTA_BYTES, Decoder, Encoder, Format
from antiphon.server.protocols.realtime.client_events import ClientEvents
from antiphon.server.protocols.realtime.duplex import DuplexClientEvents
from antiphon.server.protocols.tools import tool_result

MANUAL = {"input": {"turn_detection": None}}
USER = ["input_audio_buffer.committed", "conversation.item.added", "conversation.item.done"]
OPEN = ["response.created", "conversation.item.added", "response.output_item.added", "response.content_part.added"]
CLOSE = [
    "response.output_audio.done",
    "response.output_audio_transcript.done",
    "response.content_part.done",
    "response.output_item.done",
    "conversation.item.done",
    "response.done",
]
HEARD = "conversation.item.input_audio_transcription.completed"
DELTA = "response.output_audio.delta"
LONG = "It goes on and on. " * 300


@pytest.fixture(scope="module")
def running():
    with scripted("cascade", "--voice", "en_US-ljspeech-medium", "--voice", "en_US-john-medium") as server:
        yield server


@pytest.fixture
def server(running):
    before = running.resources()
    yield running
    running.wait_until_empty()
    assert running.resources() == before


def without_deltas(events):
    return [kind for kind in events.types if not kind.endswith(".delta")]


def aside(text, **fields):
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
    return {"conversation": "none", "input": [item], **fields}


def test_a_spoken_turn_has_its_events_in_order_under_one_id(server):
    with calling(server) as caller:
        caller.append(np.concatenate([silence(3), sound(1.5), silence(1.5)]))  # 2, 1 and 1 s at 24 kHz
        events = caller.until("response.done")
    edges = ["input_audio_buffer.speech_started", "input_audio_buffer.speech_stopped"]
    assert without_deltas(events) == [*edges, *USER, HEARD, *OPEN, *CLOSE]
    started, stopped, committed, added = events[:4]
    assert started["audio_start_ms"] == pytest.approx(2000 - 512, abs=64)
    assert stopped["audio_end_ms"] == pytest.approx(3000 + 700, abs=96)
    assert (
        len({event["item_id"] for event in [started, stopped, committed, *events.of(HEARD)]} | {added["item"]["id"]})
        == 1
    )
    (item,) = events.response["output"]
    assert (item["id"], item["content"][0]["transcript"]) == (f"item_{events.response['id']}", events.text)
    assert len({event["event_id"] for event in caller.events}) == len(caller.events)


def test_a_response_is_the_librarys_to_its_last_sample(server):
    with load("cascade") as runtime:
        expected = run(runtime, "Who is there?", seed=7)
    with calling(server, seed=7) as caller:
        events = caller.ask("Who is there?", metadata={"client_event_id": "mine"})
    assert (events.text, events.response["metadata"]) == (expected.text, {"client_event_id": "mine"})
    assert events.response["status_details"] == {"type": "incomplete", "reason": "max_output_tokens"}
    resampled = soxr.resample(expected.audio, expected.of(Audio)[0].rate, 24_000)
    np.testing.assert_allclose(np.frombuffer(events.audio, "<i2"), np.frombuffer(pcm(resampled), "<i2"), atol=4)


def test_a_manual_commit_is_transcribed_and_answered_only_when_asked(server):
    with calling(server, audio=MANUAL) as caller:
        caller.append(sound(3, seed=1))
        caller.send("input_audio_buffer.clear")
        caller.send("input_audio_buffer.commit", event_id="early")
        assert caller.error().items() >= {("code", "input_audio_buffer_commit_empty"), ("event_id", "early")}
        for piece in (sound(1), silence(2), sound(1)):
            caller.append(piece)
        caller.send("input_audio_buffer.commit")
        heard = caller.until(HEARD)
        assert without_deltas(heard) + caller.settled().types == [*USER, HEARD]
        caller.send("response.create")
        assert without_deltas(caller.until("response.done")) == OPEN + CLOSE
    assert heard[-1]["transcript"]


def test_detection_without_a_response_waits_to_be_asked(server):
    detection = {"type": "server_vad", "create_response": False, "silence_duration_ms": 200}
    with calling(server, audio={"input": {"turn_detection": detection}}) as caller:
        caller.append(np.concatenate([sound(1.5), silence(0.6)]))
        heard = caller.until(HEARD)[-1]["transcript"]
        caller.send("response.create", response={"metadata": {"asked": "yes"}})
        assert caller.until("response.done").response["metadata"] == {"asked": "yes"}
    assert heard[:3] in last_prompt(server)
    assert "Hello." not in last_prompt(server)


@pytest.mark.parametrize("encoding", ["g711_ulaw", "g711_alaw"])
def test_g711_is_libsndfiles(encoding):
    every = bytes(range(256))
    form = {"samplerate": 8000, "channels": 1, "format": "RAW", "subtype": encoding[5:].upper()}
    levels, _ = soundfile.read(io.BytesIO(every), dtype="int16", **form)
    assert Decoder().decode(every, encoding).tolist() == levels.tolist()
    ramp = np.linspace(-1, 1, 5000, dtype=np.float32)
    decoded = Decoder().decode(b"".join(Encoder(Format(encoding, 8000)).encode(Audio(ramp, 8000))), encoding)
    exact = np.frombuffer(pcm(ramp), "<i2").astype(int)
    assert np.array_equal(abs(decoded - exact), abs(levels[:, None] - exact).min(0))


def test_a_long_chunk_goes_out_in_whole_samples_that_any_client_can_take():
    deltas = list(Encoder(Format("pcm_f32le", 24_000)).encode(Audio(np.zeros(100_001, np.float32), 24_000)))
    assert [len(delta) for delta in deltas] == [DELTA_BYTES, DELTA_BYTES, 400_004 - 2 * DELTA_BYTES]


def test_a_telephone_call(server):
    with calling(server, seed=0) as caller:
        wide = caller.ask("Hello?").audio
    telephone = {"format": {"type": "audio/pcmu"}}
    with calling(server, seed=0, audio={"input": telephone, "output": telephone}) as caller:
        assert len(caller.ask("Hello?").audio) == pytest.approx(len(wide) / 6, abs=1)
        caller.append(bytes(range(250)) * 32 + b"\xff" * 8000)
        assert caller.until("input_audio_buffer.speech_stopped")[-1]["audio_end_ms"] == pytest.approx(1700, abs=96)


def test_audio_cut_at_odd_bytes_is_heard_as_if_whole(server):
    data, heard = pcm(np.concatenate([sound(1.5), silence(1.5)])), []
    for size in (len(data), 4801):
        with calling(server, seed=0) as caller:
            for start in range(0, len(data), size):
                caller.append(data[start : start + size])
            heard.append(caller.until(HEARD)[-1]["transcript"])
    assert heard[0] == heard[1] != ""


def test_stock_defaults_are_accepted_and_what_is_in_effect_is_reported(server):
    detection = {"type": "semantic_vad", "eagerness": "high", "create_response": True, "interrupt_response": True}
    inward = {
        "noise_reduction": None,
        "transcription": {"model": "gpt-4o-mini-transcribe"},
        "turn_detection": detection,
    }
    defaults = {"type": "realtime", "model": "gpt-realtime", "tools": [], "tracing": None, "max_output_tokens": "inf"}
    with calling(server, audio={"input": inward, "output": {"voice": "marin", "speed": 1.0}}, **defaults) as caller:
        session = caller.update(instructions="Be brief.")
        assert (session["model"], session["instructions"], session["tools"]) == ("cascade", "Be brief.", [])
        assert session["audio"]["output"]["voice"] == "default"
        assert session["audio"]["input"]["turn_detection"].items() >= {
            ("type", "server_vad"),
            ("silence_duration_ms", 400),
        }


@pytest.mark.parametrize(
    ("session", "cause"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"audio": {"input": {"transcription": {"language": "tlh"}}}}, "no language 'tlh'"),
        ({"audio": {"output": {"speed": 15}}}, "speed"),
        ({"audio": {"output": {"voice": "en_GB-cori-high"}}}, "en_US-ljspeech-medium, en_US-john-medium"),
        ({"audio": {"input": {"format": {"type": "audio/pcm", "rate": 100}}}}, "session.audio.input.format.rate"),
        ({"instructions": "Long. " * 5000}, "context_tokens"),
        ({"temperature": 1000}, "temperature"),
    ],
)
def test_an_update_that_cannot_be_had_is_refused_whole_and_by_name(server, session, cause):
    with calling(server, instructions="Be brief.") as caller:
        before = caller.events[-1]["session"]
        caller.send("session.update", session={"output_modalities": ["text"], **session})
        assert cause in caller.error()["message"]
        assert caller.update() == before
        assert caller.ask("Hi").audio


def test_instructions_voice_and_modality_change_in_mid_call_and_the_history_stays(server):
    with calling(server, instructions="Be a cat.") as caller:
        caller.ask("First")
        caller.update(instructions="Be a dog.", output_modalities=["text"])
        events = caller.ask("Second")
        assert (events.audio, events.of("response.output_text.done")[0]["text"]) == (b"", events.text)
        assert [word in last_prompt(server) for word in ("cat", "dog", "First", "Second")] == [False, True, True, True]
        assert caller.ask("Third", instructions="Be a fox.", output_modalities=["audio"]).audio
        assert "Be a fox." in last_prompt(server)
        assert not caller.ask("Fourth").audio
        assert "Be a dog." in last_prompt(server)


def test_replayed_history_reaches_the_model_in_order(server):
    with calling(server, instructions="") as caller:
        caller.tell("Speak French.", "system")
        caller.tell("My name is Ada.", id="first")
        caller.tell("Hello, Ada.", "assistant")
        caller.tell("Again", id="first")
        assert caller.error()["code"] == "item_create_duplicate_item_id"
        caller.ask("Who am I?")
        caller.send("conversation.item.retrieve", item_id="first")
        assert caller.next()["item"]["content"] == [{"type": "input_text", "text": "My name is Ada."}]
    expected = ["system", "Speak French.", "user", "My name is Ada.", "assistant", "Hello, Ada.", "user", "Who am I?"]
    assert last_prompt(server).replace("\n", "") == "".join(expected) + "assistant"


@pytest.mark.parametrize(
    ("response", "stand_in"), [({}, "Hello."), ({"instructions": "Be kind.\nGreet me."}, "Greet me.")]
)
def test_the_model_speaks_first_when_it_is_asked_to(server, response, stand_in):
    with calling(server, instructions="Be kind.") as caller:
        caller.send("response.create", response=response)
        assert caller.until("response.done").audio
        caller.send("response.create")  # with nothing more to answer
        assert caller.until("response.done").types == ["response.created", "response.done"]
    assert last_prompt(server).replace("\n", "") == f"systemBe kind.user{stand_in}assistant"


def test_responses_outside_the_conversation_read_their_input_in_turn(server):
    with calling(server, audio=MANUAL) as caller:
        for number in "123":
            caller.send("response.create", response=aside("Zebra. " * int(number), metadata={"context_id": number}))
        responses = [caller.until("response.done") for _ in "123"]
        assert [events.response["metadata"]["context_id"] for events in responses] == list("123")
        assert 0 < len(responses[0].audio) < len(responses[2].audio)
        assert not caller.events.of("conversation.item.added")
        caller.ask("Hi")
    assert "Zebra" not in last_prompt(server)


def test_no_audio_follows_a_cancel_and_the_next_request_is_answered_whole(server):
    with calling(server, seed=0) as caller:
        caller.send("response.cancel")
        assert caller.error()["code"] == "response_cancel_not_active"
        caller.send("response.create", response=aside("A short one."))
        whole = caller.until("response.done").audio
        caller.send("response.create", response=aside(LONG))
        caller.until(DELTA)
        caller.send("response.cancel")
        caller.send("response.create", response=aside("A short one."))
        cancelled, following = caller.until("response.done"), caller.until("response.done")
    assert cancelled.response["status_details"] == {"type": "cancelled", "reason": "client_cancelled"}
    assert cancelled.response["output"][0]["status"] == "incomplete"
    assert {event["response_id"] for event in following.of(DELTA)} == {following.response["id"]}
    assert (len(following.audio), following.response["status"]) == (len(whole), "completed")


def test_a_response_that_is_cancelled_before_it_begins_says_who_cancelled_it(server):
    with calling(server) as caller:
        caller.send("response.create", response=aside(LONG))
        caller.send("response.cancel")
        assert caller.until("response.done").response["status_details"]["reason"] == "client_cancelled"


def test_a_seed_that_is_too_late_does_not_hold_back_the_detection(server):
    with calling(server) as caller:
        caller.ask("Hi")
        detection = {"turn_detection": {"type": "server_vad", "create_response": False}}
        assert "seed" not in caller.update(seed=1, audio={"input": detection})
        caller.append(np.concatenate([sound(1.5), silence(1.5)]))
        caller.until(HEARD)
        caller.send("response.create", response={"metadata": {"asked": "yes"}})
        assert caller.until("response.done").response["metadata"] == {"asked": "yes"}


@pytest.mark.parametrize("interrupts", [True, False])
def test_speech_interrupts_a_response_unless_it_is_told_not_to(server, interrupts):
    detection = {"type": "server_vad", "interrupt_response": interrupts}
    with calling(server, audio={"input": {"turn_detection": detection}}) as caller:
        caller.send("response.create", response=aside(LONG[: None if interrupts else 400]))
        caller.append(sound(0.5))
        events = caller.until("response.done")
    assert "input_audio_buffer.speech_started" in events.types
    assert events.response["status_details"] == (
        {"type": "cancelled", "reason": "turn_detected"} if interrupts else None
    )


@pytest.mark.parametrize(("played_ms", "remembered"), [(0, False), (10**9, True)])
def test_a_truncate_is_clamped_and_the_model_remembers_what_was_played(server, played_ms, remembered):
    with calling(server, seed=0, instructions="") as caller:
        first = caller.ask("One")
        caller.send("conversation.item.truncate", item_id=first.response["output"][0]["id"], audio_end_ms=played_ms)
        assert caller.next()["audio_end_ms"] == min(played_ms, round(len(first.audio) / 48))
        caller.ask("Two")
    assert last_prompt(server).count("assistant") == 1 + remembered


def test_the_betas_names(server):
    with dial(server, additional_headers={"OpenAI-Beta": "realtime=v1"}) as caller:
        session = caller.update(modalities=["text", "audio"], output_audio_format="g711_alaw", turn_detection=None)
        events = caller.ask("Hi")
    assert (session["output_audio_format"], session["turn_detection"]) == ("g711_alaw", None)
    assert {"conversation.item.created", "response.audio.delta", "response.audio_transcript.done"} <= set(events.types)
    assert "output_audio" not in json.dumps(events)


def test_a_speech_model_reads_text_items_in_the_voice_of_each_response():
    with tiny("piper", "--voice", "en_US-ljspeech-medium", "--voice", "en_US-john-medium") as server:
        with calling(server, instructions="Read it aloud.", seed=0) as caller:
            assert caller.events[-1]["session"]["instructions"] is None
            caller.append(sound(1))
            assert "takes no audio" in caller.error()["message"]
            john = {"output": {"voice": "en_US-john-medium"}}
            spoken = [caller.ask("Good day.", **response).audio for response in ({}, {"audio": john}, {})]
            caller.tell(LONG)
            caller.send("response.create")
            caller.tell("Good day.")
            caller.send("response.create", response={"audio": john})
            assert "until the response before" in caller.error()["message"]
            caller.send("response.cancel")
            caller.until("response.done")
            caller.send("response.create", response={"audio": john})
            assert caller.until("response.done").audio == spoken[1]
        assert spoken[0] == spoken[2] != spoken[1]


def test_a_speech_models_text_outlasts_any_refused_request():
    with tiny("piper", "--limit", "input_characters=20") as server, calling(server, seed=0) as caller:
        expected = caller.ask("Good day to").audio
        caller.tell("Good day to")
        caller.tell("everyone.")  # with the space between them, one character too many
        assert "at most 20 characters may wait" in caller.error()["message"]
        caller.send("response.create", response={"tools": [{"type": "function", "name": "clock"}]})
        assert "tools" in caller.error()["message"]
        caller.send("response.create")
        assert caller.until("response.done").audio == expected != b""


def test_an_event_is_known_only_by_its_exact_type(server):
    with calling(server) as caller:
        for kind in ("session_update", "input.audio.buffer.clear"):
            caller.send(kind, session={})
            assert caller.error()["code"] == "unknown_event"


@pytest.mark.parametrize("dialect", [ClientEvents, DuplexClientEvents])
def test_every_handler_has_its_type_of_event(dialect):
    handlers = {name for name in dir(dialect) if name.startswith("on_")}
    assert handlers == {"on_" + kind.replace(".", "_") for kind in dialect.event_types}


@pytest.mark.parametrize("output", ['"Paris", "temp": 20', '1, "output": 2', "Paris", "", "[" * 100 + "]" * 100])
def test_a_tools_output_that_is_not_one_json_value_stays_text(output):
    assert tool_result(output, ServerLimits()) == output
    assert tool_result(json.dumps([output[:20]]), ServerLimits()) == [output[:20]]


@pytest.mark.parametrize(
    ("tool", "cause"),
    [
        ({"type": "function"}, "tools[0]"),
        ({"name": "f", "parameters": {"properties": {"a": {"type": "colour"}}}}, "'f'"),
    ],
)
def test_a_tool_that_cannot_be_used_does_not_take_the_rest_of_the_update_with_it(server, tool, cause):
    with calling(server) as caller:
        session = caller.update(tools=[tool], audio={"input": {"format": {"type": "audio/pcmu"}}})
        assert cause in caller.error()["message"]
    assert (session["tools"], session["audio"]["input"]["format"]) == ([], {"type": "audio/pcmu"})


def test_a_model_without_tools_takes_the_rest_of_the_update_and_reports_none():
    with tiny("mimi") as server, calling(server, tools=[{"name": "f"}], input_audio_format="g711_ulaw") as caller:
        assert caller.events[-1]["session"]["tools"] == []
        caller.append(bytes(4000))
        assert "error" not in caller.until("response.output_audio.delta").types
        server.logged("tools, which mimi cannot call")


def test_an_update_that_follows_a_request_does_not_have_it_answered_twice():
    with scripted("minicpm-o", "--instructions", "Be kind.") as server, calling(server, audio=MANUAL) as caller:
        caller.tell("Be brief.", "system")
        assert caller.update()["instructions"] == "Be kind.\n\nBe brief."
        caller.tell("Hello")
        caller.send("response.create", response={"output_modalities": ["text"]})
        session = caller.update(instructions="Too late.")
        assert (session["instructions"], session["output_modalities"]) == ("Be kind.\n\nBe brief.", ["text"])
        if not caller.events.of("response.done"):
            caller.until("response.done")
        caller.ask("Again")
    assert caller.events.text.split() == ["HelloAgain"]


def test_a_frame_model_loses_no_frame_and_calls_tools():
    with scripted("voicechat") as server, calling(server, tools=[{"type": "function", "name": "clock"}]) as caller:
        caller.tell("Hello")  # as Pipecat's context does
        replayed = {"call_id": "old", "name": "clock", "arguments": "{}", "output": "noon"}
        for kind in ("function_call", "function_call_output"):
            caller.send("conversation.item.create", item=replayed | {"type": kind})
        assert len(caller.settled().of("conversation.item.done")) == 3
        caller.append(np.zeros(60 * 1920))
        *_, call = caller.until("response.done").response["output"]
        assert (call["name"], json.loads(call["arguments"])) == ("clock", {"zone": "UTC"})
        for call_id in ("none", call["call_id"]):
            output = {"type": "function_call_output", "call_id": call_id, "output": '{"time": "noon"}'}
            caller.send("conversation.item.create", item=output)
        assert "no tool call with the id 'none'" in caller.error()["message"]
        caller.send("response.create", response={"metadata": {"after": "the tool"}})
        caller.append(np.zeros(120 * 1920))
        caller.send("input_audio_buffer.commit")
        while not caller.until("response.done").response["metadata"]:
            pass
        assert caller.events.text.startswith('<TOOL_RESPONSE>[{"time": "noon"}]')
        assert len(caller.events.audio) / 2 / 1920 >= 179.99  # more, if it was given silence to finish on
        assert caller.update(instructions="Too late.")["instructions"] is None
