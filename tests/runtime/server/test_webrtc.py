"""WebRTC needs an address other than loopback, so its tests run in a network namespace of their own."""

from pathlib import Path

import pytest
from namespace import run_inside
from real import recognise, spoken

from antiphon.cli import main

pytestmark = pytest.mark.full


def test_calls():
    # The namespace has no way out, so the agent, the caller's voice and the recogniser are downloaded first.
    assert main(["download"]) == 0
    assert "voice" in recognise(spoken("The caller's voice."), 16_000)
    assert run_inside("-m", "pytest", "-q", "-x", Path(__file__).with_name("webrtc_calls.py")) == 0


@pytest.mark.parametrize("model", ["cascade", "personaplex"])
def test_a_short_soak_in_every_protocol(model):
    assert run_inside("-m", "antiphon", "bench", "soak", f"--model={model}", "--seconds=30", "--webrtc") == 0
