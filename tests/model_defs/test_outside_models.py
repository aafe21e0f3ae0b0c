"""A model from outside the package, through the library and each command, and the settings that it declares."""

import base64
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import echo
import numpy as np
import pytest
import soundfile
from harness import run, sound
from serving import serving
from websockets.sync.client import connect

import antiphon
from antiphon.model_defs.base.settings import INTERNAL
from antiphon.modeling import Model, Range


class WideSettings(echo.EchoSettings):
    gain: float = 1.0
    repeats: Annotated[int, Range(1, 3)] | None = None
    label: str = ""
    loud: bool = False
    secret: Annotated[bool, INTERNAL] = False


class Wide(echo.Echo):
    settings_type = WideSettings

    def plan(self, settings):
        self.given = settings
        return super().plan(settings)


class Unfinished(Model):
    pass


class NoRate(Model):
    kind, stages, plan = echo.Echo.kind, (), None

    def __init__(self, setup):
        pass


@pytest.fixture(scope="module")
def wide():
    with antiphon.Runtime(Wide, device="cpu") as runtime:
        yield runtime


@pytest.mark.parametrize("model", [echo.Echo, "echo:Echo"])
def test_the_library_takes_a_class_or_its_path(model):
    click = np.zeros(3 * echo.FRAME_SAMPLES, np.float32)
    click[0] = 1
    with antiphon.Runtime(model, device="cpu") as runtime:
        assert run(runtime, click).audio[:: echo.FRAME_SAMPLES].tolist() == [0.5, 0.25, 0.125]
        assert run(runtime, click, decay=0).audio.tolist() == click.tolist()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("absent:Model", "cannot be imported: No module named 'absent'"),
        ("echo:Absent", "cannot be imported"),
        ("echo:", "not a subclass"),
        (":", "cannot be imported"),
        ("echo:Delay", "not a subclass"),
        (dict, "not a subclass"),
        (Unfinished, "does not define __init__, kind, plan, stages"),
        (NoRate, "does not define output_rate"),
        ("echo", "the models are cascade"),
        (3, "there is no model 3"),
    ],
)
def test_what_is_no_model_is_refused_with_the_cause(model, message):
    with pytest.raises(antiphon.Unsupported, match=message):
        antiphon.Runtime(model)


def test_a_model_gets_its_settings_in_their_declared_types(wide):
    run(wide, sound(0.1), gain=-2, repeats=np.int64(3), label=None, audio=True, listen_first=0)
    given = wide._backend.model.given
    assert given == WideSettings(gain=-2, repeats=3)
    assert (type(given.gain), type(given.repeats)) == (float, int)


@pytest.mark.parametrize(
    ("setting", "error", "message"),
    [
        ({"decay": 1}, antiphon.InvalidInput, "decay must be a number of at least 0 and at most 0.9"),
        ({"gain": float("nan")}, antiphon.InvalidInput, "gain must be a number"),
        ({"repeats": 1.5}, antiphon.InvalidInput, "repeats must be a whole number"),
        ({"repeats": 4}, antiphon.InvalidInput, "at most 3"),
        ({"label": 1}, antiphon.InvalidInput, "label must be a string"),
        ({"loud": 1}, antiphon.InvalidInput, "loud must be True or False"),
        ({"secret": True}, antiphon.Unsupported, "the setting secret"),
        ({"temperature": 1}, antiphon.Unsupported, "Wide does not support the setting temperature"),
        ({"audio": False}, antiphon.Unsupported, "the setting audio"),
        ({"other": None}, antiphon.Unsupported, "the setting other"),
    ],
)
def test_a_setting_is_refused_by_its_declaration(wide, setting, error, message):
    with pytest.raises(error, match=message):
        wide.open(**setting)


@pytest.fixture
def command(tmp_path):
    """Runs antiphon in a folder that holds the model's file, as a user would."""
    shutil.copy(echo.__file__, tmp_path / "my_model.py")

    def call(*arguments):
        line = [sys.executable, "-P", "-m", "antiphon", *arguments, "--model", "my_model:Echo", "--json"]
        return json.loads(subprocess.check_output(line, cwd=tmp_path))

    return call


def test_talk(command, tmp_path):
    soundfile.write(tmp_path / "in.wav", sound(0.8), 16_000)
    assert command("talk", "in.wav", "--tail", "0")["audio_seconds"] == 0.8


def test_plan(command):
    report = command("plan", "--seconds", "1")
    assert [stage["stage"] for stage in report["stages"]] == ["delay"]
    assert report["simulated"]["calls"] > 0


def test_profile(command):
    rows = command("profile", "--seconds", "1", "--device", "cpu")["rows"]
    assert [row["max_batch"] for row in rows if row.get("stage") == "delay"] == [1]


def test_serve(monkeypatch):
    monkeypatch.chdir(Path(echo.__file__).parent)
    with serving("--model", "echo:Echo", "--device", "cpu") as server:
        (model,) = server.http.get("/v1/models").json()["data"]
        assert (model["id"], model["kind"], model["takes"]) == ("echo:Echo", "frame", ["decay"])
        with connect(f"{server.ws}/v1/realtime", proxy=None) as socket:
            audio = base64.b64encode(np.full(24_000, 8000, "<i2").tobytes()).decode()
            socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
            deltas = (event for event in map(json.loads, socket) if event["type"] == "response.output_audio.delta")
            samples = np.frombuffer(base64.b64decode(next(deltas)["delta"]), "<i2")
    assert np.median(samples) == pytest.approx(4000, abs=20)
