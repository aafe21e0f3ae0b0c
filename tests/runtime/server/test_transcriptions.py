"""Transcripts of recordings and of live audio. Tiny weights hear any sound as speech; test_stock_clients has words."""

import asyncio
import io
import json
import re
import threading
from contextlib import contextmanager
from unittest.mock import AsyncMock, MagicMock

import numpy as np
import pytest
import soundfile
from calling import dial
from harness import silence, sound
from openai.types import audio
from serving import tiny

from antiphon.scheduler.limits import Limits
from antiphon.server.protocols import transcriptions
from antiphon.server.tasks import BULK_THREADS, within

ROUTE = "/v1/audio/transcriptions"
COMPLETED = "conversation.item.input_audio_transcription.completed"
TWO_STRETCHES = np.concatenate([silence(2), sound(1), silence(3), sound(1.5, 1)])


@pytest.fixture(scope="module")
def server():
    with tiny("cascade", "--limit=input_seconds=70") as server:
        yield server
        server.wait_until_empty()


def file_of(samples, form="WAV"):
    soundfile.write(file := io.BytesIO(), samples, 16_000, format=form)
    return file.getvalue()


def transcribe(server, file=None, **fields):
    files = {"file": ("../any name", file_of(TWO_STRETCHES) if file is None else file)}
    return server.http.post(ROUTE, files=files, data={"model": "whisper-1"} | fields)


@contextmanager
def dictating(server, **inward):
    with dial(server, "/v1/realtime?intent=transcription") as caller:
        assert caller.until("session.created")[-1]["session"]["type"] == "transcription"
        caller.update(type="transcription", audio={"input": {"format": {"type": "audio/pcm", "rate": 16_000}} | inward})
        yield caller


def test_every_format_has_the_same_words_and_times(server):
    plain = audio.Transcription.model_validate(transcribe(server).json(), strict=True)
    verbose = audio.TranscriptionVerbose.model_validate(transcribe(server, response_format="verbose_json").json())
    assert plain.text == verbose.text == " ".join(segment.text for segment in verbose.segments) != ""
    assert (verbose.duration, verbose.language, plain.usage.seconds) == (7.5, "en", 7.5)
    times = [time for segment in verbose.segments for time in (segment.start, segment.end)]
    np.testing.assert_allclose(times, [2, 3, 6, 7.5], atol=0.6)
    assert transcribe(server, response_format="text").text == plain.text + "\n"
    assert transcribe(server, file_of(TWO_STRETCHES, "FLAC")).json()["text"] == plain.text
    for form, start, mark in (("srt", "1\n", ","), ("vtt", "WEBVTT\n\n1\n", r"\.")):
        cues = transcribe(server, response_format=form).text
        assert cues.startswith(start)
        assert len(re.findall(rf"^00:00:0\d{mark}\d{{3}} --> 00:00:0\d{mark}\d{{3}}$", cues, re.MULTILINE)) == 2
    *deltas, done = (json.loads(line[6:]) for line in transcribe(server, stream="true").text.split("\n\n") if line)
    assert "".join(audio.TranscriptionTextDeltaEvent.model_validate(each).delta for each in deltas) == plain.text
    assert audio.TranscriptionTextDoneEvent.model_validate(done).text == plain.text


def test_silence_has_no_words_and_unbroken_speech_is_cut_into_windows(server):
    assert transcribe(server, file_of(silence(2))).json()["text"] == ""
    segments = transcribe(server, file_of(sound(60)), response_format="verbose_json").json()["segments"]
    times = [time for segment in segments for time in (segment["start"], segment["end"])]
    assert (len(segments), times[0], times == sorted(times)) == (3, 0, True)
    assert times[-1] == pytest.approx(60, abs=0.1)


@pytest.mark.parametrize(
    ("file", "fields", "cause"),
    [
        (b"", {}, "the file is empty"),
        (b"#EXTM3U\n/etc/passwd\n", {}, "not audio in a known format"),
        (file_of(silence(71), "FLAC"), {}, "at most 70 s"),
        (None, {"language": "xx"}, "no language 'xx'"),
        (None, {"response_format": "diarized_json"}, "response_format must be one of"),
        (None, {"timestamp_granularities[]": "word"}, "not of words"),
    ],
    ids=range(6),
)
def test_a_bad_request_names_its_cause(server, file, fields, cause):
    assert cause in transcribe(server, file, **fields).json()["error"]["message"]


def test_a_body_that_is_no_form_or_has_no_file_is_refused(server):
    broken = {"content": b"--x\r\nnonsense", "headers": {"Content-Type": "multipart/form-data; boundary=x"}}
    for how in ({"json": {}}, {"files": {"other": b"1"}}, broken, {"files": [("file", b"1")] * 300}):
        assert server.http.post(ROUTE, **how).status_code == 400


def test_a_session_transcribes_each_stretch_and_never_responds(server):
    with dictating(server, transcription={"model": "any", "languages": ["en"]}) as caller:
        caller.append(TWO_STRETCHES)
        caller.send("input_audio_buffer.commit")
        caller.send("input_audio_buffer.clear")
        events = caller.until("input_audio_buffer.cleared")
        committed, completed = events.of("input_audio_buffer.committed"), events.of(COMPLETED)
        assert [event["item_id"] for event in committed] == [event["item_id"] for event in completed]
        assert [bool(event["transcript"]) for event in completed] == [True, True]
        assert len(events.of("input_audio_buffer.speech_started")) == 2
        caller.send("input_audio_buffer.commit", event_id="last")
        error = caller.error()
        assert (error["code"], error["event_id"]) == ("input_audio_buffer_commit_empty", "last")
        caller.append(silence(0.5))
        caller.send("input_audio_buffer.commit")
        assert caller.until(COMPLETED)[-1]["transcript"] == ""
        caller.send("response.create")
        assert caller.error()["code"] == "unknown_event"
    assert not [kind for kind in caller.events.types if kind.startswith("response.")]


def test_without_detection_each_commit_has_one_transcript(server):
    with dictating(server, turn_detection=None) as caller:
        for _ in range(2):
            caller.append(TWO_STRETCHES)
            caller.send("input_audio_buffer.commit")
            events = caller.until(COMPLETED)
            assert events[-1]["item_id"] == events.of("input_audio_buffer.committed")[0]["item_id"]
            assert events[-1]["usage"]["seconds"] > 2.5
    assert not caller.events.of("input_audio_buffer.speech_started")


def test_a_model_with_no_recogniser_says_what_to_serve():
    with tiny("piper") as server:
        assert "no speech recogniser" in transcribe(server).json()["error"]["message"]
        with dial(server, "/v1/realtime?intent=transcription") as caller:
            assert caller.error()["code"] == "unsupported"


def test_a_file_is_not_decoded_on_the_threads_that_live_calls_need():
    worker, session, free = MagicMock(), MagicMock(send_audio=AsyncMock()), threading.Event()
    worker.engine.dictation.configure_mock(input_rate=16_000, limits=Limits())
    for _ in range(BULK_THREADS._max_workers):
        BULK_THREADS.submit(free.wait)
    try:
        request = transcriptions._Transcription(worker, file_of(sound(1)), None, "json", streams=False)
        assert asyncio.run(within(30, request._send_file(session))) == pytest.approx(1)
    finally:
        free.set()
