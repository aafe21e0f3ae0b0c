"""The model `mimi` on its published, trained weights, against transformers and on real speech."""

import json

import numpy as np
import pytest
import soundfile
import soxr
import torch
from harness import COMMIT, load, run, sound
from huggingface_hub import hf_hub_download
from mimi_files import write_mimi
from real import recognise, recording
from transformers import MimiModel

import antiphon
from antiphon.cli import main
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.codecs.mimi.codec import CODEBOOKS, FRAME_SAMPLES, RATE, Mimi
from antiphon.model_defs.codecs.mimi.layouts import either_layout
from antiphon.model_defs.mimi.model import HUB
from antiphon.profiling.benchmarks.codec_precision import codec_decibels, decibels


@pytest.fixture(scope="module")
def speech(shared):
    return soxr.resample(recording(shared / "speech/jfk.flac"), 16_000, RATE)


@pytest.mark.parametrize("frames", [30, pytest.param(124, marks=pytest.mark.full)])
@torch.inference_mode()
def test_within_one_window_the_codes_and_the_audio_are_transformers(speech, frames):
    audio = torch.from_numpy(speech[: frames * FRAME_SAMPLES])
    mimi, slots = Mimi(HUB, Memory(1, torch.device("cpu")), layout=either_layout), torch.tensor([1])
    codes = torch.cat([mimi.encode(slots, frame[None]) for frame in audio.split(FRAME_SAMPLES)])
    samples = torch.cat([mimi.decode(slots, frame[None])[0] for frame in codes])

    theirs = MimiModel.from_pretrained(HUB)
    expected = theirs.encode(audio[None, None], num_quantizers=CODEBOOKS).audio_codes
    assert torch.equal(codes, expected[0].T)
    assert len(codes[:, 0].unique()) > frames // 2
    print(f"{(figure := decibels(theirs.decode(expected).audio_values[0, 0].numpy(), samples.numpy())):.0f} dB")
    assert figure > 90


def test_talk_gives_back_a_last_word_that_ends_with_the_recording(speech, tmp_path, capsys):
    words = speech[int(8.1 * RATE) : int(10.45 * RATE)]
    soundfile.write(heard := tmp_path / "in.wav", words, RATE)
    assert main(["talk", str(heard), "--model", "mimi", "--tail", "0", "-o", str(tmp_path / "out.wav")]) == 0
    printed = capsys.readouterr()
    assert (printed.out, "no answer" in printed.err) == ("", False)
    samples, rate = soundfile.read(tmp_path / "out.wav", dtype="float32")
    assert (rate, len(samples)) == (RATE, len(words) + -len(words) % FRAME_SAMPLES)
    assert recognise(samples, rate).endswith("for your country")
    given, got = (np.square(x[: len(words) // 240 * 240]).reshape(-1, 240).mean(1) ** 0.5 for x in (words, samples))
    assert np.correlate(got - got.mean(), given - given.mean(), "full").argmax() == len(given) - 1, "it lags"


def test_it_reads_the_file_beside_moshi_too_and_gives_a_frame_for_each_begun(tmp_path):
    with load("mimi", write_mimi(tmp_path)) as runtime:
        result = run(runtime, sound(0.17), COMMIT, sound(0.01))
    assert [len(event.samples) for event in result.of(antiphon.Audio)] == [FRAME_SAMPLES] * 4
    assert (result.text, result.ends) == ("", ["complete"] * 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sliding_window": 500}, antiphon.Unsupported, "sliding_window is not supported: 500"),
        ({"rope_parameters": {"rope_theta": 1e6}}, antiphon.Unsupported, "rope_theta is not supported"),
        ({"model_type": "encodec"}, antiphon.WeightsError, "has no tokenizer-"),
        ({}, antiphon.WeightsError, "has no model.safetensors"),
    ],
)
def test_a_checkpoint_of_another_kind_is_refused_by_name(tmp_path, change, error, message):
    with open(hf_hub_download(HUB, "config.json")) as config:
        (tmp_path / "config.json").write_text(json.dumps(json.load(config) | change))
    with pytest.raises(error, match=message):
        load("mimi", tmp_path)


@pytest.mark.parametrize("weights", ["tiny", pytest.param(None, marks=pytest.mark.full)])
def test_half_precision_costs_each_codec_a_little(weights):
    print(figures := codec_decibels(weights=weights))
    assert figures.keys() == {"mimi", "piper"}
    assert all(50 < figure < 90 for figure in figures.values())
