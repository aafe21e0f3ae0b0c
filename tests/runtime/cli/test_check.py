"""`antiphon check`, on trained weights."""

import json
import shutil

import onnx
import pytest
from real import SMALLEST, voice_file
from safetensors.torch import load_file, save_file

from antiphon.cli import main
from antiphon.model_defs.loading.checkpoint import Checkpoint

JUDGE = ["--device", "cpu", "--recogniser", SMALLEST["ear"]]
full = pytest.mark.full


def check(capsys, *arguments):
    status = main(["check", *JUDGE, "--json", *arguments])
    captured = capsys.readouterr()
    report = json.loads(captured.out)
    assert (status, f"stage: {report['failed']}" in captured.err) == ((1, True) if report["failed"] else (0, False))
    return report


def swapped(source, folder, one, other):
    checkpoint = Checkpoint(source)
    tensors = load_file(checkpoint.file("model.safetensors"))
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        if path := checkpoint.find(name):
            shutil.copy(path, folder)
    tensors[one], tensors[other] = tensors[other], tensors[one]
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("model", ["piper", pytest.param("mimi", marks=full)])
def test_it_passes_and_prints_a_report_to_paste(capsys, model):
    assert main(["check", "--model", model, *JUDGE]) == 0
    assert capsys.readouterr().out.startswith(f"{model} (its default weights) in float32: pass\n")


@full
def test_cascade_passes_with_its_ranges_and_the_error_of_each_narrow_setting(capsys):
    report = check(capsys)
    assert (report["failed"], [each["stage"] for each in report["stages"]]) == (
        None,
        ["loading", "thinker", "voice", "ear", "ear"],
    )
    assert all(0 < each["key_rms"] < each["largest_key"] < 448 for each in report["ranges"])
    errors = {each["setting"].removeprefix("kv_cache="): each["error"] for each in report["narrow"]}
    assert 0 < errors["int8"] < errors["fp8"] < errors["int4"] < 0.5


@pytest.mark.parametrize(
    ("part", "one", "other"),
    [
        ("thinker", "model.layers.0.mlp.up_proj.weight", "model.layers.11.mlp.gate_proj.weight"),
        pytest.param("ear", "model.encoder.layers.0.fc1.weight", "model.decoder.layers.0.fc1.weight", marks=full),
    ],
)
def test_two_swapped_tensors_fail_at_their_stage(capsys, tmp_path, part, one, other):
    parts = SMALLEST | {part: swapped(SMALLEST[part], tmp_path, one, other)}
    assert check(capsys, "--weights", ",".join(f"{name}={source}" for name, source in parts.items()))["failed"] == part


@full
def test_two_swapped_tensors_of_a_codec_or_a_voice_fail_there(capsys, tmp_path):
    codebooks = (f"quantizer.{kind}_residual_vector_quantizer.output_proj.weight" for kind in ("semantic", "acoustic"))
    assert (
        check(capsys, "--model", "mimi", "--weights", str(swapped("kyutai/mimi", tmp_path, *codebooks)))["failed"]
        == "codec"
    )
    voice = onnx.load(voice_file())
    one = next(each for each in voice.graph.initializer if each.name == "enc_p.proj.weight")
    other = next(each for each in voice.graph.initializer if each.dims == one.dims and each.name != one.name)
    one.raw_data, other.raw_data = other.raw_data, one.raw_data
    onnx.save(voice, tmp_path / "a.onnx")
    shutil.copy(f"{voice_file()}.json", tmp_path / "a.onnx.json")
    assert check(capsys, "--model", "piper", "--weights", str(tmp_path / "a.onnx"))["failed"] == "voice"


@pytest.mark.filterwarnings("ignore::antiphon.NoiseWarning")
@pytest.mark.parametrize(
    ("model", "stage"),
    [
        ("minicpm-o", "thinker"),
        pytest.param("personaplex", "ear and thinker", marks=full),
        pytest.param("voicechat", "ear", marks=full),
    ],
)
def test_untrained_duplex_models_fail_and_still_give_their_ranges(capsys, model, stage):
    report = check(capsys, "--model", model, "--weights", "tiny")
    assert (report["failed"], bool(report["ranges"])) == (stage, True)


def test_a_checkpoint_that_does_not_load_is_a_finding(capsys, tmp_path):
    report = check(capsys, "--model", "moshi", "--weights", str(tmp_path))
    assert (report["failed"], str(tmp_path) in report["stages"][0]["evidence"]) == ("loading", True)
