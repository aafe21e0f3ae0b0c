import io
import json
import os
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from harness import PATIENCE, load, run, silence, sound
from PIL import Image
from real import SMALLEST

import antiphon
from antiphon.api.session import Session
from antiphon.cli import main
from antiphon.pictures import read_picture
from antiphon.scheduler.inputs import PictureFormat

COMMAND = str(Path(sys.executable).with_name("antiphon"))
TINY = ["--weights", "tiny", "--seed", "0", "--device", "cpu"]
REAL = ["--weights", ",".join(f"{part}={source}" for part, source in SMALLEST.items()), "--seed", "0"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_say_then_talk_on_real_weights(capsys):
    assert report(capsys, "say", "What is the capital of France?", "-o", "q.flac", "--seed", "0")["audio_seconds"] > 1
    answer = report(capsys, "talk", "q.flac", "-o", "a.wav", *REAL)
    assert list(answer) == ["heard", "reply", "first_audio_ms", "audio_seconds"]
    assert answer["heard"] == "What is the capital of France?"
    assert "Paris" in answer["reply"]
    assert answer["first_audio_ms"] > 0
    assert soundfile.info("a.wav").duration == pytest.approx(answer["audio_seconds"], abs=1e-3)


def test_a_recording_with_no_speech(capsys):
    soundfile.write("quiet.wav", silence(2), 16_000)
    answer = report(capsys, "talk", "quiet.wav", *TINY)
    assert answer == {"heard": "", "reply": "", "first_audio_ms": None, "audio_seconds": 0}
    assert soundfile.info("answer.wav").frames == 0


def test_a_file_longer_than_the_queue_is_fed_as_room_appears(capsys, monkeypatch):
    soundfile.write("long.wav", np.concatenate([silence(100), sound(1)]), 16_000)
    monkeypatch.setattr(
        "antiphon.Limits.__init__.__kwdefaults__",
        {**antiphon.Limits.__init__.__kwdefaults__, "input_seconds": 11.0},
    )
    assert report(capsys, "talk", "long.wav", *TINY)["heard"]


def test_a_written_question_and_the_noise_warning(capsys):
    assert main(["talk", "--text", "Hello", *TINY]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith("reply: ")
    assert printed.out[:-1].isprintable()
    assert "NOISE" in printed.err


@pytest.mark.parametrize("text", ["", "  ", "...", "🎉"])
def test_nothing_to_say_gives_empty_audio(capsys, text):
    assert report(capsys, "say", text, *TINY)["audio_seconds"] == 0


def test_say_with_cascade_uses_its_voice(capsys):
    seconds = [report(capsys, "say", "Hello.", "--model", m, *TINY)["audio_seconds"] for m in ("cascade", "piper")]
    assert seconds[0] == seconds[1] > 0


def test_standard_input_is_spoken_as_it_arrives_into_a_pipe():
    process = subprocess.Popen([COMMAND, "say", "-", "-o", "-", *TINY], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    watchdog = threading.Timer(PATIENCE, process.kill)
    watchdog.start()
    process.stdin.write("\ufeffThe first line\r\nends here. The sec".encode("utf-16-le"))
    process.stdin.flush()
    early = process.stdout.read(2000)  # while the input is still open
    process.stdin.write("ond".encode("utf-16-le"))
    process.stdin.close()
    stream = early + process.stdout.read()
    watchdog.cancel()
    assert (process.wait(), len(early), stream.count(b"RIFF")) == (0, 2000, 1)
    with load("piper") as runtime:
        expected = run(runtime, "The first line ends here. The second").audio
    np.testing.assert_allclose(soundfile.read(io.BytesIO(stream))[0], expected, atol=1e-4)


def test_a_reader_that_leaves_ends_it_quietly():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([COMMAND, "say", "-", "-o", "-", *TINY], **pipes) as process:
        process.stdin.write(b"On and on it goes. " * 500)
        process.stdin.flush()
        process.stdout.read(100)
        process.stdout.close()
        assert process.wait(PATIENCE) == 141
        assert b"Error" not in process.stderr.read()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["talk", "missing.wav"], "missing.wav"),
        (["talk", "empty.wav"], "empty"),
        (["talk", "text.wav"], "text.wav"),
        (["talk", "nan.wav"], "NaN"),
        (["talk", "old.wav"], "is the input"),
        (["talk", "--text", "Hi", "--model", "nope"], "nope"),
        (["talk", "--text", "Hi", "--model", "piper"], "antiphon say"),
        (["talk", "--text", "Hi", "--weights", "./nowhere"], "nowhere"),
        (["say", "Hi", "--weights", "tiny", "--seed", "-1"], "seed"),
        (["say", "Hi", "--weights", "tiny", "--voice", "nobody"], "nobody"),
        (["say", "\udcff", "--weights", "tiny"], "Unicode"),
        (["say", "Hi", "-o", "no/such/folder.wav"], "no/such"),
        (["say", "Hi", "-o", "folder/"], "folder"),
        (["say", "Hi", "--weights", "~nobody-at-all/x"], "nobody"),
        (["say", "Hi", "-o", "/dev/stdout", "--json"], "--json"),
        (["say", "Hi", "-o", "-", "--json"], "--json"),
    ],
)
def test_bad_input_is_one_line_and_leaves_the_old_file(capsys, arguments, cause):
    Path("empty.wav").touch()
    Path("text.wav").write_text("hello")
    soundfile.write("nan.wav", np.float32([0, np.nan]), 16_000, "FLOAT")
    soundfile.write("old.wav", sound(0.1), 16_000)
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    assert main([arguments[0], "-o", "old.wav", *arguments[1:]]) == 1
    printed = capsys.readouterr()
    (line,) = [line for line in printed.err.splitlines() if "NOISE" not in line]
    assert cause in line
    assert not printed.out
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


@pytest.mark.parametrize("arguments", [[], ["talk"], ["talk", "a.wav", "--text", "b"], ["say", "a", "--seed", "x"]])
def test_bad_usage_is_one_line(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_doctor_names_the_back_end_of_each_kernel(capsys):
    facts = report(capsys, "doctor", "--device", "cpu")
    assert {facts["kernels"][name] for name in ("sample", "paged_attention", "stream_conv")} == {"torch"}
    assert main(["doctor"]) == 0
    assert ["relative_attention", "torch"] in map(str.split, capsys.readouterr().out.splitlines())


def test_the_microphone_without_a_sound_device(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "sounddevice", None)
    assert main(["talk", "--mic"]) == 1
    assert "--mic needs" in capsys.readouterr().err


def test_a_call_through_a_simulated_sound_card(capsys, monkeypatch):
    played, reports = [], []

    class Microphone:
        def __init__(self, callback, blocksize, **_):
            self.callback, self.size, self.running = callback, blocksize, True
            self.thread = threading.Thread(target=self.run)

        def __enter__(self):
            self.thread.start()

        def __exit__(self, *error):
            self.running = False
            self.thread.join()

        def run(self):
            for block in np.concatenate([sound(3.2), silence(3.2)]).reshape(-1, 1600, 1):
                self.callback(block, len(block), None, None)

    class Loudspeaker(Microphone):
        def run(self):
            while self.running:
                self.callback(block := np.ones((self.size, 1), np.float32), self.size, None, None)
                played.append(block[:, 0])
                time.sleep(0.001)

    def hang_up_at_the_end(session, seconds):
        reports.append(seconds)
        if len(session._core.input.requests) == 1 and seconds > session.playback.sent - 1e-6:
            session.send(None)

    driver = types.SimpleNamespace(
        query_devices=lambda kind: {"default_samplerate": 48_000.0},
        InputStream=Microphone,
        OutputStream=Loudspeaker,
        PortAudioError=OSError,
    )
    monkeypatch.setitem(sys.modules, "sounddevice", driver)
    monkeypatch.setattr(antiphon.Session, "played", hang_up_at_the_end)
    answer = report(capsys, "talk", "--mic", *TINY)
    assert answer["heard"]
    assert np.count_nonzero(np.concatenate(played)) / 48_000 == pytest.approx(answer["audio_seconds"], abs=0.005)
    assert reports == sorted(reports)


def write_video(name, seconds, audio):
    """Five frames a second, each as bright as its number."""
    with av.open(name, "w") as container:
        video = container.add_stream("mpeg4", rate=5, width=64, height=48)
        if audio:
            voice = container.add_stream("aac", rate=16_000, layout="mono")
            frame = av.AudioFrame.from_ndarray(sound(seconds)[None], format="fltp", layout="mono")
            frame.sample_rate = 16_000
            container.mux([*voice.encode(frame), *voice.encode()])
        for number in range(5 * seconds):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 10 * number, np.uint8))))
        container.mux(video.encode())


@pytest.mark.parametrize("audio", [True, False])
def test_talk_shows_an_image_and_then_a_frame_with_each_second_of_a_video(capsys, monkeypatch, audio):
    write_video("clip.mp4", 3, audio)
    Image.new("L", (30, 30), 255).save("white.png")
    given, show, send = [], Session.show, Session.send
    monkeypatch.setattr(
        Session,
        "show",
        lambda self, data: given.append(round(read_picture(data, PictureFormat(8, 4)).mean() / 50)) or show(self, data),
    )
    monkeypatch.setattr(
        Session, "send", lambda self, data, rate=None: given.append(rate and len(data)) or send(self, data, rate)
    )
    report(capsys, "talk", "clip.mp4", "--model", "minicpm-o", "--image", "white.png", *TINY)
    assert given[:7] == [5, 0, 16_000, 1, 16_000, 2, 16_000]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--image", "bad.png"], "cascade takes no pictures"),
        (["--model", "minicpm-o", "--image", "bad.png"], "cannot read bad.png: the picture is neither"),
        (["--model", "minicpm-o", "--image", "none.png"], "none.png"),
        (["--model", "minicpm-o", "--image", "bad.png", "--option", "vision=False"], "loaded without it"),
        (["--option", "vision=false"], "cascade has no option 'vision'"),
        (["--model", "minicpm-o", "--option", "vision"], "NAME=VALUE"),
    ],
)
def test_a_bad_image_or_option_is_refused_by_name(capsys, arguments, cause):
    Path("bad.png").write_text("words")
    assert main(["talk", "--text", "Hi", *arguments, *TINY]) == 1
    assert cause in capsys.readouterr().err
