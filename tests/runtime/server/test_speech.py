"""The two speech routes, against the real command. The library, in this process, says what the audio should be."""

import base64
import io
import json
import random
import socket
from contextlib import ExitStack, contextmanager

import av
import httpx
import numpy as np
import psutil
import pytest
import soundfile
import soxr
from harness import PATIENCE, load, wait_for
from serving import serving, tiny
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import antiphon
from antiphon.audio.files import pcm16

ROUTE = "/v1/audio/speech"
TEXT = "Dr. Lee paid $4.75 in total. The last word is whole"
ENDLESS = "This goes on for much longer than any buffer can hold. " * 1500
SESSIONS = 3


@pytest.fixture(scope="module")
def piper():
    with tiny("piper", "--limit", f"sessions={SESSIONS}") as server:
        yield server


@pytest.fixture
def server(piper):
    """Every test must leave it as it found it."""
    before = piper.resources()
    yield piper
    wait_for(lambda: piper.resources() == before)


@pytest.fixture(scope="module")
def expected():
    with load("piper") as runtime, runtime.open(text=TEXT, seed=7) as session:
        session.send(None)
        audio = [event for event in session if isinstance(event, antiphon.Audio)]
    return pcm16(soxr.resample(np.clip(np.concatenate([a.samples for a in audio]), -1, 1), audio[0].rate, 24_000))


def speak(server, **fields):
    return server.http.post(ROUTE, json={"input": TEXT, "seed": 7, "response_format": "pcm"} | fields)


def assert_same(data, expected):
    """But for rounding, which differs with the number of threads."""
    np.testing.assert_allclose(np.frombuffer(data, "<i2"), expected, atol=2)


def seconds_of(data):
    with av.open(io.BytesIO(data)) as file:
        return sum(frame.samples / frame.rate for frame in file.decode(audio=0))


def events_of(text):
    return [json.loads(block.removeprefix("data: ")) for block in text.split("\n\n") if block]


def test_pcm_is_the_librarys_audio_in_chunks_of_whole_samples(server, expected):
    response = speak(server)
    assert (response.headers["content-type"], response.headers["transfer-encoding"]) == ("audio/pcm", "chunked")
    assert_same(response.content, expected)
    *deltas, done = events_of(speak(server, stream=True).text)
    chunks = [base64.b64decode(delta["audio"]) for delta in deltas]
    assert len(chunks) > 1
    assert not any(len(chunk) % 2 for chunk in chunks)
    assert b"".join(chunks) == response.content == speak(server, stream=True, stream_format="audio").content
    assert (done["type"], done["reason"], done["usage"]["total_tokens"]) == ("speech.audio.done", "complete", len(TEXT))


@pytest.mark.parametrize(
    ("format", "media_type"), [(None, "mpeg"), ("opus", "ogg"), ("aac", "aac"), ("flac", "flac"), ("wav", "wav")]
)
def test_each_format_decodes_to_the_full_length_as_bytes_and_as_events(server, expected, format, media_type):
    response, events = (speak(server, response_format=format, stream_format=how) for how in ("audio", "sse"))
    assert response.headers["content-type"] == f"audio/{media_type}"
    assert events.headers["content-type"] == "text/event-stream"
    joined = b"".join(base64.b64decode(event["audio"]) for event in events_of(events.text)[:-1])
    for data in (response.content, joined):
        assert -0.001 < seconds_of(data) - len(expected) / 24_000 < 0.1


def test_speed_and_rate_take_effect(server, expected):
    assert len(speak(server, speed=2).content) / 2 == pytest.approx(len(expected) / 2, abs=2400)
    assert len(speak(server, sample_rate=8000).content) / 2 == pytest.approx(len(expected) / 3, abs=2)


def test_what_stock_clients_send_unasked_changes_nothing(server, expected):
    unasked = {"model": "gpt-4o-mini-tts", "speed": 1.0, "instructions": "", "language": "Auto", "ref_audio": None}
    for voice in ("alloy", {"id": "ash"}):
        assert_same(speak(server, voice=voice, task_type="CustomVoice", **unasked).content, expected)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": None}, "input"),
        ({"input": ""}, "input"),
        ({"input": " \r\n"}, "input"),
        ({"input": "a" * 100_001}, "input"),
        ({"input": ["a"]}, "input"),
        ({"response_format": "ulaw"}, "response_format"),
        ({"response_format": "opus", "sample_rate": 44_100}, "sample_rate"),
        ({"speed": 0}, "speed"),
        ({"stream_format": "ndjson"}, "stream_format"),
        ({"style": "Whisper."}, "style"),
        ({"task_type": "VoiceDesign"}, "task_type"),
        ({"extra_params": {"temperature": 0}}, "extra_params.temperature"),
        ({"speaker": "nobody"}, "nobody"),
    ],
)
def test_a_refusal_is_a_status_that_names_the_field(server, fields, named):
    response = speak(server, stream=True, **fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_no_field_makes_it_fetch_a_url_or_read_a_path(server, tmp_path):
    (tmp_path / "voice.wav").write_bytes(speak(server, response_format="wav").content)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for place in (f"http://127.0.0.1:{listener.getsockname()[1]}/voice.wav", str(tmp_path / "voice.wav")):
            for name in ("ref_audio", "voice"):
                assert speak(server, **{name: place}).json()["error"]["code"] == "unsupported"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("text", ["...", "\N{PARTY POPPER}"])
def test_text_with_nothing_to_say_gives_empty_audio(server, text):
    response = speak(server, input=text)
    assert (response.status_code, response.content) == (200, b"")
    assert seconds_of(speak(server, input=text, response_format="wav").content) == 0
    assert seconds_of(speak(server, input=text, response_format="mp3").content) < 0.2


@contextmanager
def unread(server, **fields):
    with server.http.stream("POST", ROUTE, json={"input": ENDLESS, "response_format": "pcm"} | fields) as response:
        assert response.status_code == 200
        yield response


def test_readers_that_stop_hold_only_their_own_places_and_free_them_by_leaving(server, expected):
    with unread(server), unread(server, stream=True):
        assert_same(speak(server).content, expected)
        with unread(server, response_format="opus"):
            refusal = speak(server)
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "resource_exhausted")
    server.wait_until_empty()


def test_a_client_may_vanish_at_any_point_of_its_request(server):
    body = json.dumps({"input": ENDLESS[:5000]}).encode()
    request = b"POST %s HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n%s" % (ROUTE.encode(), len(body), body)
    for length in [10, 100, len(request) - 1, *[len(request)] * 10]:
        with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as client:
            client.sendall(request[:length])
    wait_for(lambda: speak(server).status_code == 200)


class Stream:
    def __init__(self, websocket):
        self.websocket = websocket

    def send(self, kind, **fields):
        self.websocket.send(json.dumps({"type": kind, **fields}))

    def next(self):
        message = self.websocket.recv(PATIENCE)
        return message if isinstance(message, bytes) else json.loads(message)

    def say(self, *texts):
        for text in texts:
            self.send("input.text", text=text)
        self.send("input.done")

    def piece(self, start):
        data = b""
        while isinstance(message := self.next(), bytes):
            data += message
        assert (start["type"], message["type"], message["error"]) == ("audio.start", "audio.done", False)
        assert message["total_bytes"] == len(data)
        assert all(message[name] == start[name] for name in ("utterance_index", "sentence_index"))
        return start, data

    def utterance(self):
        """Its index, and each piece's `audio.start` and bytes."""
        pieces = []
        while (message := self.next())["type"] != "session.done":
            pieces.append(self.piece(message))
        assert message["total_sentences"] == len(pieces)
        return message["utterance_index"], pieces

    def rest(self):
        messages = []
        try:
            while True:
                messages.append(self.next())
        except ConnectionClosed:
            return [message for message in messages if isinstance(message, dict)], self.websocket.close_code


@contextmanager
def streaming(server, configure=True, **config):
    with connect(f"{server.ws}{ROUTE}/stream", proxy=None, close_timeout=0.1) as websocket:
        stream = Stream(websocket)
        if configure:
            stream.send("session.config", **{"seed": 7, "response_format": "pcm"} | config)
        yield stream


def test_streamed_speech_starts_before_the_text_ends_and_equals_the_whole(server, expected):
    cut = TEXT.index("last")
    with streaming(server, stream_audio=True) as stream:
        for character in TEXT[:cut]:
            stream.send("input.text", text=character)
        start = stream.next()
        stream.say(TEXT[cut:])
        assert (start["format"], start["sample_rate"]) == ("pcm", 24_000)
        assert_same(stream.piece(start)[1], expected)
        assert stream.next() == {"type": "session.done", "utterance_index": 0, "total_sentences": 1}


def test_by_default_an_utterance_is_one_wav_after_its_end(server, expected):
    with streaming(server, response_format=None) as stream:
        stream.send("input.text", text=TEXT)
        speak(server)  # takes as long as the same text would have
        stream.send("unknown")
        assert stream.next()["type"] == "error"
        stream.send("input.done")
        _, [(start, data)] = stream.utterance()
    assert (start["sentence_text"], data[:4]) == (TEXT, b"RIFF")
    assert_same(data[44:], expected)


def test_sentences_end_where_a_reader_would_end_them(server):
    with streaming(server, split_granularity="sentence", response_format="flac") as stream:
        stream.say("Dr. Lee paid $4.", "75 in total. The last", " word is whole")
        _, pieces = stream.utterance()
    assert [start["sentence_text"] for start, _ in pieces] == ["Dr. Lee paid $4.75 in total.", "The last word is whole"]
    assert [start["sentence_index"] for start, _ in pieces] == [0, 1]
    assert all(seconds_of(data) > 0.2 for _, data in pieces)


def test_utterances_configs_and_the_close_keep_their_order_when_sent_at_once(server):
    with streaming(server, stream_audio=True) as stream:
        for texts in (["One."], [], [" "], ["\N{PARTY POPPER}"]):
            stream.say(*texts)
        stream.send("session.config", response_format="mp3", split_granularity="clause")
        stream.send("input.text", text="Well, then")
        stream.send("session.close")
        utterances = [stream.utterance() for _ in range(5)]
        assert stream.rest() == ([], 1000)
    formats = [(index, [start["format"] for start, _ in pieces]) for index, pieces in utterances]
    assert formats == [(0, ["pcm"]), (1, []), (2, []), (3, ["pcm"]), (4, ["mp3", "mp3"])]


def test_a_refused_message_leaves_the_utterance_as_it_was(server, expected):
    with streaming(server) as stream:
        stream.send("session.config", word_timestamps=True)
        stream.send("input.text", text=TEXT)
        stream.send("session.config", speed=2)
        stream.send("input.text", text=5)
        stream.send("input.text", text="a" * 100_000)
        stream.websocket.send(b"\xff")
        for named in ("word_timestamps", "input.done", "text", "input_characters", "JSON"):
            assert named in stream.next()["message"]
        stream.say()
        assert_same(stream.utterance()[1][0][1], expected)


def test_a_socket_must_begin_with_a_config(server):
    with streaming(server, configure=False) as stream:
        stream.send("input.text", text=TEXT)
        [error], code = stream.rest()
    assert ("session.config" in error["message"], code) == (True, 1008)


JUNK = [None, True, 0, -1, 0.5, 2**64, 1e308, "", " ", "\0", "\ud800", "../x", [], [[]], {}, {"id": 1}, {"top_k": -1}]
SOUND = {
    "input": ["Hi.", "<|im_end|>", "\u4f60\u597d\u3002", "1" * 30],
    "text": ["Hi. ", "so", "\n\n", "**"],
    "voice": ["alloy"],
    "response_format": ["mp3", "opus", "aac", "flac", "wav", "pcm"],
    "sample_rate": [8000, 44_100],
    "speed": [0.25, 1.3, 4],
    "seed": [-5, 2**63 - 1],
    "stream": [True],
    "stream_format": ["sse"],
    "stream_audio": [True],
    "split_granularity": ["sentence", "clause"],
    "extra_params": [{}],
}


def random_message(rng, *names, **given):
    fields = {name: rng.choice(SOUND[name] if rng.random() < 0.9 else JUNK) for name in names if rng.random() < 0.8}
    text = json.dumps(given | fields)
    return text if rng.random() < 0.9 else rng.choice([text[: rng.randrange(len(text))], "[" * 5000, rng.randbytes(9)])


@pytest.mark.parametrize("rounds", [40, pytest.param(400, marks=pytest.mark.full)])
def test_random_messages_give_no_failure_hang_or_leak(server, rounds):
    rng, statuses, kinds = random.Random(rounds), set(), set()
    common = ("voice", "response_format", "sample_rate", "speed", "seed", "extra_params")
    fields = {"session.config": (*common, "stream_audio", "split_granularity"), "input.text": ("text",)}
    for _ in range(rounds):
        server.wait_until_empty()
        body = random_message(rng, "input", "stream", "stream_format", *common)
        statuses.add(server.http.post(ROUTE, content=body).status_code)
        with streaming(server, configure=False) as stream:
            try:
                for kind in ["session.config", *rng.choices([*fields, "input.text", "input.done", "other"], k=8)]:
                    stream.websocket.send(random_message(rng, *fields.get(kind, ()), type=kind))
                stream.send("session.close")
            except ConnectionClosed:
                pass
            if rng.random() < 0.7:  # or else it vanishes
                messages, code = stream.rest()
                kinds |= {message["type"] for message in messages}
                assert code in (1000, 1008, 1009)
    assert {200, 400} <= statuses <= {200, 400, 413}
    assert kinds == {"audio.start", "audio.done", "session.done", "error"}


def test_moshis_route_refuses_a_speech_model(server):
    with connect(f"{server.ws}/api/chat", proxy=None) as websocket:
        assert websocket.recv(PATIENCE).startswith(b"\x05/api/chat serves models that answer every frame")


def test_a_late_failure_never_looks_like_an_end():
    with tiny("piper") as server, ExitStack() as stack:
        plain, events = (stack.enter_context(unread(server, stream=stream)) for stream in (None, True))
        stream = stack.enter_context(streaming(server, stream_audio=True))
        stream.send("input.text", text="A sentence. And")
        assert stream.next()["type"] == "audio.start"
        psutil.Process(server.process.pid).children()[0].kill()
        (done, error), code = stream.rest()
        assert (done["error"], error["code"], code) == (True, "server_error", 1011)
        lines = []
        with pytest.raises(httpx.RemoteProtocolError):
            lines.extend(filter(None, events.iter_lines()))
        assert events_of(lines[-1])[0]["type"] == "speech.audio.error"
        with pytest.raises(httpx.RemoteProtocolError):
            plain.read()


@pytest.mark.full
def test_a_reader_that_stays_stopped_is_ended():
    with tiny("piper", "--limit", "idle_seconds=1") as server, unread(server) as response:
        server.wait_until_empty()
        with pytest.raises(httpx.TransportError):
            response.read()


@pytest.mark.full
def test_cascade_reads_aloud_with_its_own_voice(expected):
    with tiny("cascade", "--instructions", "Be brief.") as server:
        assert_same(speak(server).content, expected)
        assert speak(server, extra_params={"temperature": 0}).status_code == 400
        with streaming(server, stream_audio=True) as stream:
            stream.say(*TEXT)
            assert_same(stream.utterance()[1][0][1], expected)


@pytest.mark.full
def test_easymagpie_takes_its_own_settings():
    with tiny("easymagpie") as server:
        greedy = [speak(server, seed=seed, extra_params={"temperature": 0}).content for seed in (1, 2)]
        assert greedy[0] == greedy[1] != speak(server, seed=1).content
        assert "chunk_frames" in speak(server, extra_params={"chunk_frames": 999}).json()["error"]["message"]


@pytest.mark.full
def test_a_real_voice_says_the_last_word_whole_in_every_format():
    from real import recognise

    def heard(data):
        with av.open(io.BytesIO(data)) as file:
            frames = [f for frame in file.decode(audio=0) for f in av.AudioResampler("flt").resample(frame)]
        return recognise(np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].rate)

    text = "we walked home along the river"
    with serving("--model", "piper", "--device", "cpu") as server:
        for format, speed in [("mp3", 1), ("opus", 1), ("aac", 1), ("flac", 1), ("wav", 0.8), ("wav", 1.3)]:
            assert heard(speak(server, input=text, response_format=format, speed=speed).content) == text
        with streaming(server, stream_audio=True, response_format="wav") as stream:
            stream.say(*text)
            assert heard(stream.utterance()[1][0][1]) == text


@pytest.mark.parametrize("form", ["wav", "flac", "mp3", "opus"])
def test_a_request_for_no_stream_gets_a_file_that_states_its_length(server, expected, form):
    response = speak(server, response_format=form, stream=False)
    assert int(response.headers["content-length"]) == len(response.content)
    with soundfile.SoundFile(io.BytesIO(response.content)) as file:
        assert (file.frames, file.samplerate) == (len(expected), 24_000)
        if form in ("wav", "flac"):
            assert_same(file.read(dtype="int16").tobytes(), expected)


def test_the_voices_are_listed(server):
    listed = server.http.get("/v1/audio/voices").json()
    names = server.http.get("/v1/models").json()["data"][0]["voices"]
    assert listed["voices"] == [voice["id"] for voice in listed["data"]] == names


@pytest.mark.parametrize("split", ["none", "sentence"])
def test_a_cancel_drops_all_that_is_unsent_and_the_socket_goes_on(server, split):
    with connect(f"{server.ws}{ROUTE}/stream", proxy=None, max_queue=None) as socket:

        def send(kind, **fields):
            socket.send(json.dumps({"type": kind, **fields}))

        def until(kind):
            messages = [socket.recv(PATIENCE)]
            while isinstance(messages[-1], bytes) or json.loads(messages[-1])["type"] != kind:
                messages.append(socket.recv(PATIENCE))
            return [each if isinstance(each, bytes) else json.loads(each) for each in messages]

        send("session.config", response_format="pcm", stream_audio=True, split_granularity=split)
        for ending in ("input.done", "input.done", "input.cancel"):
            send("input.text", text=ENDLESS[:30_000])
            send(ending)
        events = [each for each in until("input.cancelled") if isinstance(each, dict)]
        assert [each["utterance_index"] for each in events if each["type"] == "session.done"] == [0, 1, 2]
        last = [each for each in events if each["type"] == "audio.done" and each["utterance_index"] > 0]
        assert {(each["reason"], each["total_bytes"]) for each in last} == {("cancelled", 0)}
        send("input.cancel")
        assert len(until("input.cancelled")) == 1
        send("input.text", text="Hello.")
        send("input.done")
        *_, done, _ = until("session.done")
        assert (done["reason"], done["utterance_index"], done["total_bytes"] > 0) == ("complete", 3, True)
