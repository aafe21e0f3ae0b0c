"""vllm-omni's dialect, with its own client and a plain one. MiniCPM-o's tiny thinker is scripted to repeat its text."""

import asyncio
import base64
import json

import numpy as np
import pytest
import soundfile
from calling import DUPLEX, Events, data_url, dial, duplex, pcm
from harness import PATIENCE, silence, sound
from scripted import scripted
from serving import tiny

from antiphon.cli import main
from antiphon.profiling.peers.references import reference

PARIS = "Paris is on the Seine."
BEIJING = "中国的首都是北京。"
VOICE = data_url(sound(0.9, seed=3))


@pytest.fixture(scope="module")
def minicpm():
    with scripted("minicpm-o", "--limit", "reply_tokens=1000", "--limit", "context_tokens=600") as server:
        yield server


@pytest.fixture(scope="module")
def personaplex(tmp_path_factory):
    soundfile.write(path := tmp_path_factory.mktemp("voices") / "ada.wav", sound(1), 16_000)
    limits = ("--limit", "resume_seconds=4", "--limit", "journal_bytes=100000", "--limit", "sessions=2")
    with tiny("personaplex", "--voice", "NATF2", "--voice", f"ada={path}", *limits) as server:
        yield server


def their(module):
    return reference(f"vllm_omni.clients.{module}", {"pybase64": base64})


def seeded(server, text, **session):
    """As vllm-omni's own end-to-end tests do it: silence in pieces of 200 ms, and no commit."""
    extra = {"auto_response": True, "force_listen_count": 0, "duplex_initial_user_text": text}
    defaults = {"modalities": ["audio", "text"], "turn_detection": None, "temperature": 0, "extra_body": extra}
    with duplex(server, **defaults | session) as caller:
        assert caller.events.types == ["session.created", "session.updated"]
        for _ in range(10):
            caller.append(silence(0.2), format="pcm16", sample_rate_hz=16_000)
        return caller.until("response.done")


@pytest.mark.parametrize("text", [PARIS, BEIJING], ids=["English", "Chinese"])
def test_seeded_text_is_spoken(minicpm, text):
    events = seeded(minicpm, text, ref_audio=VOICE)
    assert (events.text, events.response["status"]) == (text, "completed")
    deltas = events.of("response.output_audio.delta")
    assert events.types.index("response.speak") < events.index(deltas[0])
    sent_ms = round(len(events.audio) / 48)
    assert (
        deltas[-1]["metadata"]["audio_duration_ms"] == events.response["metadata"]["playback"]["sent_ms"] == sent_ms > 0
    )


def test_a_long_output_comes_whole(minicpm):
    events = seeded(minicpm, story := "Once upon a time there was a long story, and it went on for a good while.")
    assert events.text == story
    assert len(events.audio) > 96_000


def test_text_to_text_needs_no_voice_and_sessions_in_sequence_are_independent(minicpm):
    one, other = (seeded(minicpm, text, modalities=["text"]) for text in (PARIS, BEIJING))
    assert (one.text, other.text, one.audio + other.audio) == (PARIS, BEIJING, b"")


def test_forced_listening_comes_first_and_each_unit_says_whose_choice_it_was(minicpm):
    extra = {"force_listen_count": 2, "initial_user_text": "Yes."}
    with duplex(minicpm, modalities=["text"], extra_body=extra) as caller:
        caller.append(silence(2))
        listens = caller.until("response.done").of("response.listen")
        for forced in (True, False):
            caller.append(silence(0.8))
            caller.append(silence(0.2), force_listen=forced)
            listens += caller.until("response.listen")
    assert [event["response"]["metadata"]["model_listen"] for event in listens] == [False, False, False, True]
    assert not any("response_id" in event for event in listens)


def test_forced_listening_makes_the_model_yield(minicpm):
    with duplex(minicpm, extra_body={"initial_user_text": "On and on. " * 20}) as caller:
        caller.until("response.speak")
        caller.append(silence(1), force_listen=True)
        assert caller.until("response.done").response["status"] == "cancelled"
        caller.until("response.listen")
        assert caller.ask("And now?").text == "And now?"


def test_without_auto_response_a_commit_is_only_listened_to(minicpm):
    with duplex(minicpm, modalities=["text"], extra_body={"auto_response": False}) as caller:
        caller.append(sound(2))
        caller.send("input_audio_buffer.commit", final=True, response_create=False)
        listens = [caller.until("response.listen")[-1] for _ in range(2)]
        assert [event["response"]["metadata"]["model_listen"] for event in listens] == [False, False]
        assert caller.ask("Well?").text == "Well?"


def test_early_input_is_kept_when_late_settings_open_the_session_again(minicpm):
    with dial(minicpm) as caller:
        caller.tell("Still here.")
        assert caller.update(instructions="Be brief.", output_modalities=["text"])["instructions"] == "Be brief."
        caller.send("response.create")
        events = caller.until("response.done")
        assert (events.text, events.audio) == ("Still here.", b"")
        assert caller.update(instructions="Too late.")["instructions"] == "Be brief."


def test_vllm_omnis_client_completes_a_call(minicpm):
    module = their("duplex")
    config = their("minicpmo_4_5").create_duplex_session_config(
        ref_audio=VOICE, extra_body={"initial_user_text": PARIS}
    )

    async def call():
        async with asyncio.timeout(PATIENCE), module.DuplexClient(minicpm.ws, model="m", config=config) as client:
            await client.stream_pcm(pcm(silence(2)), realtime=False)
            response = await anext(r async for r in client.responses() if r.decision != "listen")
            audio = b"".join([chunk async for chunk in response.audio()])
            acknowledged = asyncio.ensure_future(client.wait_for("playback.acknowledged", timeout_s=PATIENCE))
            await asyncio.sleep(0)
            await client.ack_playback(10**6, response_id=response.response_id, item_id=f"item_{response.response_id}")
            return response.transcript, audio, (await acknowledged).raw["event"]

    transcript, audio, acknowledged = asyncio.run(call())
    assert transcript == PARIS
    assert (acknowledged["played_ms"], acknowledged["history_committed"]) == (round(len(audio) / 48), True)
    minicpm.wait_until_empty()


def test_vllm_omnis_client_resumes_by_itself_and_loses_no_frame(personaplex):
    module, config = their("duplex"), their("personaplex").create_duplex_session_config()

    async def call():
        async with asyncio.timeout(PATIENCE), module.DuplexClient(personaplex.ws, model="m", config=config) as client:
            await client.append_audio(np.zeros(10 * 1920, "<f4").tobytes())
            await client.commit()
            response, token = await anext(client.responses()), client.resume_token
            client._ws.transport.abort()
            audio = b"".join([chunk async for chunk in response.audio()])
            while client.resume_token == token:
                await asyncio.sleep(0.01)
            return audio

    assert len(asyncio.run(call())) == 10 * 1920 * 2


def answer(caller, frames):
    caller.append(np.tile(sound(0.12), frames), sample_rate_hz=24_000)
    caller.send("input_audio_buffer.commit")


def resume(caller, created, last_received, **changes):
    keys = {"session_id": created["session_id"], "resume_token": created["resume_token"]} | changes
    caller.send("session.resume", last_received_server_event_seq=last_received, **keys)
    return caller.next()


def test_a_resume_loses_and_repeats_nothing(personaplex):
    with duplex(personaplex, seed=0) as caller:
        answer(caller, 8)
        whole = caller.until("response.done")
    with duplex(personaplex, hang_up=False, seed=0) as first:
        answer(first, 8)
        first.until("response.output_audio.delta")
        first.vanish()
    with dial(personaplex, DUPLEX) as second:
        resumed = resume(second, first.events[0], first.events[-1]["server_event_seq"])
        events = Events(first.events + second.until("response.done"))
        assert (resumed["type"], resumed["attachment_generation"]) == ("session.resumed", 1)
        assert resumed["resume_token"] != first.events[0]["resume_token"]
        assert [event["server_event_seq"] for event in events] == list(range(1, len(events) + 1))
        assert (events.audio, events.text) == (whole.audio, whole.text)
        with dial(personaplex, DUPLEX) as third:
            assert resume(third, resumed, len(events))["attachment_generation"] == 2
            assert second.rest().types == ["session.replaced"]
            third.send("session.heartbeat")
            third.send("session.close")
            last = third.rest()
    assert last.types == ["session.heartbeat_ack", "session.closed"]
    assert {event["session_id"] for event in last} == {resumed["session_id"]}


def test_a_resume_that_cannot_be_had_says_why_and_the_slot_is_freed_in_time(personaplex):
    with duplex(personaplex, hang_up=False) as caller:
        answer(caller, 25)  # more than the journal holds
        created, last = caller.events[0], caller.until("response.done")[-1]["server_event_seq"]

        def refusal(number, **changes):
            with dial(personaplex, DUPLEX) as again:
                event = resume(again, created, number, **changes)
                return event.get("error", {}).get("code", event["type"])

        assert refusal(last, resume_token="é") == "invalid_resume_token"
        assert refusal(2) == refusal(last + 1) == "session.resync_required"
        caller.vanish()
    assert personaplex.metrics()["antiphon_sessions"] == 1
    personaplex.wait_until_empty()
    assert refusal(last) == "session_resume_expired"


def test_one_more_than_capacity_is_refused_and_the_others_go_on(personaplex):
    with duplex(personaplex) as one, duplex(personaplex):
        with dial(personaplex) as extra:
            (error,) = extra.rest()
        assert (error["error"]["code"], extra.websocket.close_code) == ("resource_exhausted", 1013)
        answer(one, 2)
        assert len(one.until("response.done").audio) == 2 * 1920 * 2
    assert personaplex.metrics()["antiphon_refusals_total:resource_exhausted"] >= 1
    for _ in range(10):  # hanging up and dialling again always finds the room
        with duplex(personaplex), duplex(personaplex):
            pass


def test_a_voice_is_a_name_or_inline_and_never_a_path_or_url(personaplex, tmp_path):
    soundfile.write(path := tmp_path / "secret.wav", sound(1), 16_000)
    (tmp_path / "secret.pt").write_bytes(b"")
    playlist = base64.b64encode(f"ffconcat version 1.0\nfile {path}\n".encode()).decode()
    spoken = []
    for session in ({}, {"voice": "NATF2.pt"}, {"voice": "ada"}, {"ref_audio": data_url(sound(1))}):
        with duplex(personaplex, seed=0, **session) as caller:
            answer(caller, 2)
            spoken.append(caller.until("response.done").audio)
    assert spoken[0] == spoken[1] != spoken[2] == spoken[3]
    for session, cause in [
        ({"voice": str(path)}, "voices of this server are NATF2, ada"),
        ({"voice": str(tmp_path / "secret.pt")}, "voices of this server"),
        ({"ref_audio": str(path)}, "no path or other URL is read"),
        ({"ref_audio": path.as_uri()}, "no path or other URL is read"),
        ({"extra_body": {"ref_audio": f"{personaplex.url}/health"}}, "no path or other URL is read"),
        ({"ref_audio": f"data:audio/wav;base64,{playlist}"}, "not audio in a known format"),
    ]:
        with dial(personaplex, DUPLEX) as caller:
            caller.send("session.update", session=session)
            assert cause in caller.error()["message"]


def test_bad_input_is_named_and_the_call_goes_on(personaplex):
    with duplex(personaplex) as caller:
        for fields, cause in [
            ({"samples": np.full(4, np.nan, "<f4").tobytes(), "format": "pcm_f32le"}, "NaN"),
            ({"samples": b"", "video_frames": ["AAAA"]}, "camera frames"),
            ({"samples": b"", "force_listen": True}, "force_listen"),
        ]:
            caller.append(**fields)
            assert cause in caller.error()["message"]
        caller.send("playback.ack", played_ms=5, response_id="resp_1")
        assert caller.error()["code"] == "playback_item_not_found"
        floats = np.zeros(1920, "<f4").tobytes()
        for piece in (floats[:1001], floats[1001:]):
            caller.append(piece, format="pcm_f32le", sample_rate_hz=24_000)
        caller.send("input_audio_buffer.commit")
        assert len(caller.until("response.done").audio) == 1920 * 2


def test_seed_tts_runs_against_a_server(minicpm, tmp_path, capsys):
    soundfile.write(tmp_path / "clip.wav", sound(1), 16_000)
    (tmp_path / "meta.lst").write_text("a|x|clip.wav|Read this.\nb|x|clip.wav|And this.\n")
    flags = ["--url", minicpm.url, "--warmups", "0", "--json", "-o", str(tmp_path / "out")]
    assert main(["bench", "seed-tts", str(tmp_path), *flags]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["status"], row["reply"]) for row in rows] == [("complete", "Read this."), ("complete", "And this.")]
    assert soundfile.info(tmp_path / "out" / "a.wav").duration == pytest.approx(rows[0]["audio_seconds"])
