"""Unmodified clients against a real server on real weights. Each runs in a process of its own: see support/clients."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import soxr
from chat_server import call, chat_server
from harness import silence
from real import SMART_TURN, recognise, recording, spoken, wer, words
from serving import serving

import antiphon

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[3]
RATE = 24_000
REQUEST = "Tell me a long story about a dragon."
INTERRUPTION = "What is the capital of France?"
TEXT = "The morning train was late again.\nSo we walked along the river.\nIt was a beautiful day."


@pytest.fixture(scope="module")
def server():
    with serving("--model", "cascade", "--limit=live_sessions=4") as server:
        yield server


@pytest.fixture(scope="module")
def lines():
    """The caller's two lines as PCM, in a voice that is not the server's."""

    def as_pcm(runtime, text):
        with runtime.open(text=text, voice="en_US-john-medium", seed=0) as session:
            session.send(None)
            chunks = [event for event in session if isinstance(event, antiphon.Audio)]
        samples = soxr.resample(np.concatenate([chunk.samples for chunk in chunks]), chunks[0].rate, RATE)
        return (32767 * samples.clip(-1, 1)).astype("<i2").tobytes()

    with antiphon.Runtime("piper") as runtime:
        return {"request.pcm": as_pcm(runtime, REQUEST), "interruption.pcm": as_pcm(runtime, INTERRUPTION)}


def drive(driver, scenario, server, folder, *arguments):
    packages = ROOT / "build" / "clients"
    assert packages.is_dir(), "the clients are not installed: run `make build/clients`"
    # Nothing else is inherited: a key, a proxy or a LIVEKIT_URL would send these clients elsewhere.
    environment = {name: os.environ[name] for name in ("PATH", "HOME", "LD_LIBRARY_PATH") if name in os.environ}
    environment |= {"HF_HUB_OFFLINE": "1", "OTEL_SDK_DISABLED": "true", "ORT_DISABLE_TELEMETRY": "1"}
    script = ROOT / "tests" / "support" / "clients" / f"{driver}.py"
    command = [sys.executable, script, scenario, server.url, folder, *arguments]
    subprocess.run(command, env=environment | {"PYTHONPATH": str(packages)}, cwd=folder, timeout=360, check=True)
    report = json.loads((folder / "report.json").read_text())
    assert report["errors"] == []
    return report


def played(folder, after_turns):
    return recognise(np.fromfile(folder / f"played-{after_turns}.pcm", "<i2").astype(np.float32) / 32768, RATE)


@pytest.mark.parametrize("driver", ["openai_sdk", "pipecat_pipeline", "livekit_agent"])
def test_a_client_holds_a_spoken_turn_and_an_interruption(driver, server, lines, tmp_path):
    for name, pcm in lines.items():
        (tmp_path / name).write_bytes(pcm)
    report = drive(driver, "converse", server, tmp_path)

    assert len(report["heard"]) == 2
    assert wer([REQUEST, INTERRUPTION], report["heard"]) < 15
    assert [reply["interrupted"] for reply in report["replies"]] == [False, True, False]
    greeting, story, answer = (reply["text"] for reply in report["replies"])
    assert "paris" in words(answer)
    # By letters, since in so few words one "hullo" would weigh too much. Audio of the story that was played
    # after the interruption would count as insertions.
    assert jiwer.cer([words(greeting), words(answer)], [played(tmp_path, 0), played(tmp_path, 2)]) < 0.2
    assert jiwer.cer(words(story)[:35], played(tmp_path, 1)[:35]) < 0.35


@pytest.mark.parametrize(
    ("driver", "scenario"),
    [
        ("openai_sdk", "speech"),
        ("pipecat_pipeline", "speech"),
        ("pipecat_pipeline", "realtime_speech"),
        ("livekit_agent", "speech"),
    ],
)
def test_a_client_fetches_speech(driver, scenario, server, tmp_path):
    drive(driver, scenario, server, tmp_path, TEXT)
    assert wer([TEXT], [played(tmp_path, 0)]) < 20


@pytest.mark.parametrize("driver", ["openai_sdk", "pipecat_pipeline", "livekit_agent"])
def test_a_client_holds_a_live_call(driver, server, lines, tmp_path):
    (tmp_path / "interruption.pcm").write_bytes(lines["interruption.pcm"])
    report = drive(driver, "live", server, tmp_path)
    assert wer([INTERRUPTION], report["heard"]) == 0
    _, answer = (reply["text"] for reply in report["replies"])
    assert "paris" in words(answer)
    spoken_audio = np.concatenate([np.fromfile(file, "<i2") for file in sorted(tmp_path.glob("played-*.pcm"))])
    assert jiwer.cer(words(answer), recognise(spoken_audio / np.float32(32768), RATE)[-len(words(answer)) :]) < 0.3


@pytest.mark.parametrize("driver", ["openai_sdk", "pipecat_pipeline", "livekit_agent"])
def test_a_client_fetches_a_transcript_of_a_file_and_of_a_stream(driver, server, lines, tmp_path):
    (tmp_path / "interruption.pcm").write_bytes(lines["interruption.pcm"])
    assert wer([INTERRUPTION] * 2, drive(driver, "transcribe", server, tmp_path)["heard"]) == 0


def host(body):
    """A scripted thinker, which knows the booking only from what the ear has heard."""
    last, said = body["messages"][-1], [m["content"].lower() for m in body["messages"] if m["role"] == "user"]
    if last["role"] == "tool":
        return f"You are booked. We will call you on {json.loads(last['content'])['phone']}."
    if len(said) < 4:
        return [
            "Good evening. How can I help?",
            "Certainly, we have a table by the window that night. What is your phone number, please?",
            "Thank you. Before I book it, let me tell you about our menu. " + "We have soup, fish and bread. " * 5,
        ][len(said) - 1]
    people = 6 if re.search(r"\b(six|6) people", said[1]) else 0
    day = re.findall(r"\w+day", " ".join(said))[-1]
    return call("book_table", people=people, day=day, phone=re.sub(r"\D", "", said[2]))


def test_the_agents_sdk_takes_a_booking_over_a_telephone_line(shared, tmp_path):
    line = {"samplerate": 8000, "format": "RAW", "subtype": "ULAW"}

    def paused(*parts):
        return np.concatenate([sound for part in parts for sound in (spoken(part), silence(0.9))])

    script = [
        (paused("I would like to book a table for", "six people on Friday."), 1, False),
        (recording(shared / "field" / "mm-hm.wav"), 2, True),
        (paused("My number is three one two,", "six four eight,", "nine zero seven five."), 2, False),
        (spoken("Actually, please make that Saturday."), 3, True),
        (silence(0.1), 4, False),
    ]
    for number, (samples, _, _) in enumerate(script):
        soundfile.write(tmp_path / str(number), soxr.resample(samples, 16_000, 8000), **line)
    (tmp_path / "lines.json").write_text(json.dumps([[str(n), *when] for n, (_, *when) in enumerate(script)]))
    with (
        chat_server() as llm,
        serving("--weights", f"thinker={llm.url},turn={SMART_TURN}", "--limit=sessions=2") as server,
    ):
        llm.reply = host
        report = drive("agents_sdk", "book", server, tmp_path)

    booking = {"people": 6, "day": "saturday", "phone": "3126489075"}
    assert [reply["text"] for reply in report["replies"]] == [2, booking]  # only the menu was interrupted
    assert len(report["heard"]) == 3
    assert "bread" not in llm.chat[5][1]  # the agent remembers only what was heard
    answers = [recognise(*soundfile.read(tmp_path / f"answer-{n}.ulaw", channels=1, **line)) for n in range(4)]
    assert jiwer.cer("good evening how can i help", answers[0]) < 0.2
    assert jiwer.cer("phone number please", answers[1][-19:]) < 0.3
    number = "you are booked we will call you on three one two six four eight nine zero seven five"
    assert jiwer.cer(number, answers[3]) < 0.2
