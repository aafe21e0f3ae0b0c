"""/api/chat against the real command, with the `moshi` package's client and its Ogg Opus library, sphn."""

import asyncio
import random
import threading
from argparse import Namespace
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.parse import urlencode

import numpy as np
import pytest
import soxr
import sphn
from calling import calling as realtime
from calling import duplex
from harness import PATIENCE, load, wait_for
from real import recognise, recording, wer
from serving import serving, tiny
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import antiphon
from antiphon.audio import ogg_opus
from antiphon.profiling.peers.references import reference

FRAME = 1920
FRAMES = 6
VOICE = (0.3 * np.sin(np.arange(FRAMES * FRAME) / 9)).astype(np.float32)


@pytest.fixture(scope="module")
def personaplex():
    with tiny("personaplex", "--voice", "NATF2", "--voice", "NATM1", "--instructions", "Hi.") as server:
        yield server


@pytest.fixture
def server(personaplex):
    """Every test must leave it as it found it."""
    before = personaplex.resources()
    yield personaplex
    wait_for(lambda: personaplex.resources() == before)


@contextmanager
def calling(server, **query):
    with connect(f"{server.ws}/api/chat?{urlencode(query)}", proxy=None, close_timeout=0.1) as websocket:
        yield websocket


def encoded(samples=VOICE):
    writer = sphn.OpusStreamWriter(24_000)
    return b"".join(writer.append_pcm(frame) for frame in np.split(samples, len(samples) // FRAME))


def answer(websocket, frames=FRAMES):
    """The samples of each audio message, and the text that came with them."""
    assert websocket.recv(PATIENCE) == b"\0"
    reader, audio, text = sphn.OpusStreamReader(24_000), [], ""
    while len(audio) < frames:
        message = websocket.recv(PATIENCE)
        if message[0] == 1:
            assert message[1:5] == b"OggS"
            audio.append(reader.append_bytes(message[1:]))
        else:
            assert message[0] == 2, message
            text += message[1:].decode()
    return audio, text


def errors_until_closed(websocket):
    errors = []
    with suppress(ConnectionClosed):
        while True:
            if (message := websocket.recv(PATIENCE))[0] == 5:
                errors.append(message[1:].decode())
    return errors


def test_a_call_gives_the_librarys_frames_however_its_bytes_are_cut(server):
    data, writer, reader = encoded(), ogg_opus.Writer(), sphn.OpusStreamReader(24_000)
    settings = {"seed": 3, "voice": "NATM1", "instructions": "Be brief.", "temperature": 0.9, "audio_top_k": 5}
    with load("personaplex") as runtime, runtime.open(**settings) as session:
        session.send(np.concatenate(list(ogg_opus.Reader().push(data))), 24_000)
        session.send(None)
        events = list(session)
    frames = [reader.append_bytes(writer.push(e.samples)) for e in events if isinstance(e, antiphon.Audio)]
    query = {"seed": 3, "voice_prompt": "NATM1.pt", "text_prompt": "Be brief.", "text_temperature": 0.9}
    for size in (len(data), 7):
        with calling(server, **query, audio_topk=5, pad_mult=0, repetition_penalty=1) as websocket:
            for start in range(0, len(data), size):  # with no wait for the handshake
                websocket.send(b"\1" + data[start : start + size])
            audio, text = answer(websocket)
        assert [len(frame) for frame in audio] == [FRAME] * FRAMES
        assert np.corrcoef(np.concatenate(audio), np.concatenate(frames))[0, 1] > 0.9
        assert text == "".join(event.text for event in events if isinstance(event, antiphon.Text)) != ""


def test_the_moshi_packages_client_completes_a_call(server):
    played, printer = [], Mock()

    class Microphone(threading.Thread):
        def __init__(self, callback, **_):
            super().__init__(target=lambda: [callback(f[:, None], FRAME, None, None) for f in np.split(VOICE, FRAMES)])

        def __enter__(self):
            self.start()

        def __exit__(self, *_):
            self.join()

    speakers = []

    @contextmanager
    def speaker(callback, **_):
        speakers.append(callback)
        yield

    async def call():
        sound_card = SimpleNamespace(InputStream=Microphone, OutputStream=speaker)
        client = reference("moshi.client", {"sounddevice": sound_card})
        client.sd = sound_card  # in case the real one was imported first
        running = asyncio.create_task(client.run(printer, Namespace(url=server.ws)))
        async with asyncio.timeout(PATIENCE):
            while len(played) < FRAMES and not running.done():
                await asyncio.sleep(0.01)
                for play in speakers:
                    play(block := np.empty((FRAME, 1), np.float32), FRAME, None, None)
                    played.extend([block] * bool(block.any()))
        assert not running.done()
        running.cancel()  # as Ctrl-C does: it has no other way to hang up

    asyncio.run(call())
    assert printer.print_token.called
    assert [logged.args for logged in printer.log.call_args_list if logged.args[0] == "error"] == []


@pytest.mark.parametrize(
    ("query", "named"),
    [({"seed": "x"}, "seed"), ({"text_temperature": "nan"}, "temperature"), ({"voice_prompt": "../a.pt"}, "NATF2")],
)
def test_a_bad_query_gets_an_error_in_place_of_the_handshake(server, query, named):
    with calling(server, **query) as websocket:
        message = websocket.recv(PATIENCE)
    assert message[0] == 5
    assert named in message.decode()


def test_other_kinds_of_message_do_not_end_the_call(server):
    with calling(server, seed=-1, text_prompt="") as websocket:
        for message in (b"\6", b"\3\0", b"\4{}", b"\1", "text", b"", b"\2text"):
            websocket.send(message)
        assert [websocket.recv(PATIENCE)[0] for _ in range(4)] == [0, 5, 5, 5]
        websocket.send(b"\1" + encoded())
        assert websocket.recv(PATIENCE)[0] in (1, 2)


def test_a_message_of_too_much_audio_ends_the_call(server):
    writer = ogg_opus.Writer()
    with calling(server) as websocket:
        websocket.send(b"\1" + writer._page(b"\x19") * 501)  # each is 120 ms, of a packet that was lost
        assert errors_until_closed(websocket) == ["a message may hold at most 60 s of audio"]


@pytest.mark.parametrize("rounds", [20, pytest.param(150, marks=pytest.mark.full)])
def test_damaged_streams_and_vanishing_callers_give_no_failure_hang_or_leak(server, rounds):
    rng, sound = random.Random(rounds), encoded(VOICE[: 2 * FRAME])
    for _ in range(rounds):
        server.wait_until_empty()
        data = bytearray(sound[: rng.randrange(1, len(sound))])
        data[rng.randrange(len(data))] ^= rng.choice([0, 1, 255])
        with calling(server) as websocket:
            with suppress(ConnectionClosed):
                websocket.send(rng.randbytes(rng.randrange(4)))
                websocket.send(b"\1" + data)
            if rng.random() < 0.7:
                with suppress(ConnectionClosed):
                    websocket.send(b"\1" + rng.randbytes(70_000))  # longer than any page
                assert "Ogg" in errors_until_closed(websocket)[-1]
                assert websocket.close_code == 1008


def test_the_speech_routes_refuse_a_frame_model(server):
    response = server.http.post("/v1/audio/speech", json={"input": "Hello."})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "unsupported")


@pytest.mark.full
@pytest.mark.parametrize("model", ["moshi", "voicechat"])
def test_the_other_frame_models_answer_and_a_drain_tells_the_caller(model):
    with tiny(model, "--limit", "drain_seconds=0.1") as server:
        with calling(server, voice_prompt="NATF2.pt") as websocket:
            assert errors_until_closed(websocket) == [f"{model} takes no voice_prompt"]
        with calling(server, text_temperature=0.7, text_prompt="") as websocket:
            websocket.send(b"\1" + encoded())
            assert np.concatenate(answer(websocket, FRAMES - 2)[0]).any()  # resampling keeps some back
            server.process.terminate()
            assert errors_until_closed(websocket) == ["the server is shutting down"]
        assert server.exit_status() == 0


@pytest.mark.full
def test_real_speech_comes_back_through_trained_mimi_here_and_in_both_realtime_dialects(shared):
    speech = soxr.resample(recording(shared / "speech/jfk.flac"), 16_000, 24_000)[101 * FRAME : 133 * FRAME]
    said = ["ask what you can do for your country"]
    with serving("--model", "mimi", "--device", "cpu", "--limit", "sessions=3") as server:
        with calling(server, text_temperature=0.7) as websocket:
            websocket.send(b"\1" + encoded(np.pad(speech, (0, 2 * FRAME))))  # resampling keeps some back
            audio, text = answer(websocket, 32)
        assert wer(said, [recognise(np.concatenate(audio), 24_000)]) < 40  # three lossy codecs in a row
        assert not text
        for dialect, fields in ((realtime, {}), (duplex, {"sample_rate_hz": 24_000})):
            with dialect(server) as caller:
                caller.append(speech, **fields)
                caller.send("input_audio_buffer.commit")
                samples = np.frombuffer(caller.until("response.done").audio, "<i2") / np.float32(32768)
            assert len(samples) == len(speech)
            assert wer(said, [recognise(samples, 24_000)]) < 30
