"""The duplex models' camera, barge-in and transcripts, over the wire."""

import pytest
from calling import calling, duplex, picture_url
from harness import silence, sound
from scripted import scripted
from serving import tiny

LONG = "Paris is on the Seine. " * 4
TRANSCRIPT = "conversation.item.input_audio_transcription.completed"
EARED = "--weights", "model=tiny,ear=tiny"


@pytest.fixture(scope="module")
def minicpm():
    with scripted("minicpm-o", *EARED, "--limit", "reply_tokens=1000", "--limit", "context_tokens=600") as server:
        yield server


def steps(server, stage):
    return server.metrics().get(f"antiphon_tick_seconds_count:{stage}", 0)


def show(caller, url, role="user"):
    content = [{"type": "input_image", "image_url": url}]
    caller.send("conversation.item.create", item={"type": "message", "role": role, "content": content})


def test_video_frames_are_seen_and_a_damaged_one_costs_no_audio(minicpm):
    before = steps(minicpm, "vision")
    with duplex(minicpm) as caller:
        caller.append(silence(1), video_frames=[picture_url().partition(",")[2]])
        caller.until("response.listen")
        for bad, cause in (
            ([picture_url()[:203]], "damaged"),
            (["?"], "video_frames[0]"),
            ([picture_url(99, 9)], "8 times"),
            ([picture_url()] * 5, "at most 4"),
        ):
            caller.append(silence(1), video_frames=bad)
            assert cause in caller.error()["message"]
            caller.until("response.listen")
    assert steps(minicpm, "vision") == before + 1


def test_an_input_image_is_seen_with_the_question_and_no_url_is_fetched(minicpm):
    before = steps(minicpm, "vision")
    with calling(minicpm) as caller:
        for url, role, cause in (
            (f"{minicpm.url}/cat.jpg", "user", "data URL"),
            (picture_url(), "assistant", "user's"),
        ):
            show(caller, url, role)
            assert cause in caller.error()["message"]
        show(caller, picture_url())
        assert caller.until("conversation.item.done")[-1]["item"]["content"] == [{"type": "input_image"}]
        assert caller.ask("What is it?").text == "What is it?"
    assert steps(minicpm, "vision") == before + 1


@pytest.mark.parametrize("interrupt", [True, False])
def test_speech_stops_an_answer_unless_interrupt_response_is_off(minicpm, interrupt):
    with calling(minicpm) as caller:
        caller.tell(LONG)
        caller.send("response.create")
        caller.until("response.output_audio.delta")
        detection = {"type": "server_vad", "interrupt_response": interrupt}  # in mid-answer
        assert (
            caller.update(turn_detection=detection)["audio"]["input"]["turn_detection"]["interrupt_response"]
            == interrupt
        )
        caller.append(sound(0.6))
        caller.append(silence(1.5))
        details = caller.until("response.done").response["status_details"]
        assert details == ({"type": "cancelled", "reason": "turn_detected"} if interrupt else None)
        if not caller.events.of(TRANSCRIPT):
            caller.until(TRANSCRIPT)
        kinds = (
            *(f"input_audio_buffer.{kind}" for kind in ("speech_started", "speech_stopped", "committed")),
            TRANSCRIPT,
        )
        assert len({event["item_id"] for kind in kinds for event in caller.events.of(kind)}) == 1
        assert all(len(caller.events.of(kind)) == 1 for kind in kinds)


def test_a_manual_turn_gets_one_transcript(minicpm):
    with calling(minicpm, turn_detection=None) as caller:
        for piece in (sound(0.6), silence(2), sound(0.6)):
            caller.append(piece)
        caller.send("input_audio_buffer.commit")
        events = caller.until(TRANSCRIPT)
        assert events[-1]["item_id"] == events.of("input_audio_buffer.committed")[0]["item_id"]
        assert not events.of("input_audio_buffer.speech_started")


def test_a_frame_model_sends_transcripts_but_never_stops_playback_and_goes_on_without_pictures():
    with tiny("personaplex", *EARED) as server, calling(server) as caller:
        show(caller, picture_url())
        assert "input_image" not in str(caller.until("conversation.item.done"))
        server.logged("a picture, which personaplex cannot see")
        caller.append(sound(0.6))
        caller.append(silence(2))
        events = caller.until(TRANSCRIPT)
        assert events[-1]["transcript"]
        assert events[-1]["item_id"] == events.of("input_audio_buffer.committed")[0]["item_id"]
        assert not events.of("input_audio_buffer.speech_started")


def test_the_duplex_dialect_reports_what_the_model_takes():
    with tiny("minicpm-o") as server, duplex(server) as caller:
        capabilities = caller.events[0]["session"]["capabilities"]
    assert (capabilities["chunk_period_ms"], capabilities["required_input_modalities"]) == (1000, ["audio"])
    assert capabilities["optional_input_modalities"] == ["text", "video"]
