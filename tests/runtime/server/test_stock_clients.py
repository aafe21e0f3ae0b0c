"""Unmodified clients against a real server on real weights. Each runs in a process of its own: see support/clients."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soxr
from real import recognise, wer, words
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
    """On one thread: torch's threads wait for each other, and fall behind when the client takes one of their cores."""
    with serving("--model", "cascade", env={"OMP_NUM_THREADS": "1"}) as server:
        yield server


@pytest.fixture(scope="module")
def lines():
    """The caller's two lines as PCM, in a voice that is not the server's."""

    def spoken(runtime, text):
        with runtime.open(text=text, voice="en_US-john-medium", seed=0) as session:
            session.send(None)
            chunks = [event for event in session if isinstance(event, antiphon.Audio)]
        samples = soxr.resample(np.concatenate([chunk.samples for chunk in chunks]), chunks[0].rate, RATE)
        return (32767 * samples.clip(-1, 1)).astype("<i2").tobytes()

    with antiphon.Runtime("piper") as runtime:
        return {"request.pcm": spoken(runtime, REQUEST), "interruption.pcm": spoken(runtime, INTERRUPTION)}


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
