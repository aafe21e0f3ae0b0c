"""The choice of a speaker and of a speed, against onnxruntime."""

import json

import numpy as np
import pytest
from harness import COMMIT, assert_same, load, run, run_together, watching
from piper import PiperVoice, SynthesisConfig
from piper import voice as piper_voice
from piper_files import write_voice
from real import noiseless_voice

import antiphon
from antiphon.model_defs.piper.phonemes import _phonemizer

TEXT = "Hi. The quick brown fox jumps over the lazy dog, while seven small children watch."


@pytest.fixture(scope="module")
def choir_file(tmp_path_factory):
    return write_voice(tmp_path_factory.mktemp("voices") / "choir.onnx")


@pytest.fixture(scope="module")
def choir(choir_file):
    with load("piper", weights=choir_file) as runtime:
        yield runtime


def pipers_audio(path, **settings):
    piper_voice._ESPEAK_PHONEMIZER = _phonemizer()  # starting espeak a second time would break it for Piper
    chunks = PiperVoice.load(path).synthesize(TEXT, SynthesisConfig(normalize_audio=False, **settings))
    return np.concatenate([chunk.audio_float_array for chunk in chunks])


@pytest.mark.parametrize(
    ("voice", "speaker"),
    [(None, 1), ("choir", 1), ("choir#ada", 0), ("choir#3", 3), ("choir#0", 2), ("#cy", 3)],
)
def test_each_speaker_matches_onnxruntime(choir, choir_file, voice, speaker):
    audio, expected = run(choir, TEXT, voice=voice).audio, pipers_audio(choir_file, speaker_id=speaker)
    print(f"{voice}: largest difference {np.abs(audio - expected).max():.1e}, deviation {expected.std():.2f}")
    np.testing.assert_allclose(audio, expected, rtol=0, atol=1e-4)


def test_speakers_differ_in_timing_and_in_sound(choir):
    first, second = (run(choir, TEXT, voice=voice).audio for voice in ("choir#ada", "choir#bo"))
    assert len(first) != len(second)
    assert np.abs(first[:256] - second[:256]).max() > 0.01


def test_speakers_and_speeds_share_batches_and_each_equals_its_solo_run(choir, monkeypatch):
    for stage in choir._backend.model.stages:
        monkeypatch.setattr(stage, "max_batch", 4)  # as on a GPU
    settings = [{"voice": "choir#ada"}, {"voice": "choir#bo", "speed": 2}, {"voice": "choir#cy", "speed": 0.7}]
    with watching(choir) as waves:
        results = run_together(choir, [([TEXT, COMMIT], each) for each in settings])
    assert len({stage for stage, _ in waves}) == 3
    assert {stage.name for stage, rows in waves if len(rows) > 1} == {"voice.text", "voice.flow", "voice.vocoder"}
    for result, each in zip(results, settings, strict=True):
        assert_same(result, run(choir, TEXT, COMMIT, **each))


def test_speakers_are_listed_among_the_voices(choir):
    assert choir._backend.model.voice_names == ["choir", "choir#ada", "choir#bo", "choir#0", "choir#cy"]


@pytest.mark.parametrize("speaker", ["dee", "4", "-1", "", "1.0"])
def test_an_unknown_speaker_is_refused_by_name(choir, speaker):
    with pytest.raises(antiphon.Unsupported, match=f"choir has no speaker '{speaker}'.*0 to 3.*ada, bo"):
        choir.open(voice=f"choir#{speaker}")


def test_a_voice_with_one_speaker_has_only_speaker_0():
    with load("piper") as runtime:
        assert_same(run(runtime, TEXT, voice="#0"), run(runtime, TEXT), tolerance=0)
        with pytest.raises(antiphon.Unsupported, match="no speaker '1': it has only one"):
            runtime.open(voice="#1")


@pytest.mark.parametrize("change", [{"num_speakers": 1}, {"default_speaker_id": 4}, {"speaker_id_map": {"a": "b"}}])
def test_settings_that_do_not_fit_the_network_are_refused(choir_file, tmp_path, change):
    settings = json.loads(choir_file.with_suffix(".onnx.json").read_text())
    (tmp_path / "a.onnx").symlink_to(choir_file)
    (tmp_path / "a.onnx.json").write_text(json.dumps(settings | change))
    with pytest.raises(antiphon.WeightsError, match=r"a\.onnx\.json .*speaker"):
        load("piper", weights=tmp_path)


@pytest.mark.parametrize("speed", [0.25, 0.8, 4])
def test_speed_divides_the_voices_own_length_scale(choir, choir_file, speed):
    expected = pipers_audio(choir_file, length_scale=1.5 / speed)
    np.testing.assert_allclose(run(choir, TEXT, speed=speed).audio, expected, rtol=0, atol=1e-4)


def test_a_trained_voice_at_another_speed_matches_onnxruntime(tmp_path):
    path = noiseless_voice(tmp_path, "en_US-ljspeech-medium")
    with load("piper", weights=path) as runtime:
        audio = {speed: run(runtime, TEXT, speed=speed).audio for speed in (0.25, 0.5, 1, 2, 4)}
    print({speed: round(len(audio[1]) / len(each), 2) for speed, each in audio.items()})
    for speed in (0.5, 2):
        np.testing.assert_allclose(audio[speed], pipers_audio(path, length_scale=1 / speed), rtol=0, atol=1e-3)


def test_the_workloads_script_takes_the_text_stages_inputs(choir):
    ((stage, script),) = choir._backend.model.workload().scripts.items()
    ((ids, length, counter, _, speaker),) = stage.examples()
    usual, slow = (script(1, ids, length, counter, speed, speaker)[1].sum() for speed in (1.0, 0.5))
    assert slow == pytest.approx(2 * usual, rel=0.1)
