"""The codec decoders of EasyMagpie and VoiceChat against NVIDIA's, loaded from files in the real layouts."""

import json
import os
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import pytest
import torch
from codec_files import (
    VOICECHAT_CODEC,
    loaded_voicechat_codec,
    their_magpie_decoder,
    their_voicechat_decoder,
    voicechat_codec_tensors,
    write_magpie_codec,
)
from safetensors.torch import load_file, save_file
from voicechat_parts import released_config, released_shapes, small_config

import antiphon
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.easymagpie import codec as magpie
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.model_defs.loading.weights import Weights, safetensors_loaders
from antiphon.model_defs.voicechat import codec as voicechat
from antiphon.profiling.benchmarks import codecs_bench
from antiphon.profiling.benchmarks.codec_precision import decibels
from antiphon.profiling.peers import codecs_peer
from antiphon.profiling.peers.references import reference
from antiphon.scheduler.errors import WeightsError

SLOTS = torch.tensor([3, 1])


def random_codes(size, *shape):
    return torch.randint(size, shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_same_sound(ours, theirs):
    assert theirs.std() > 0.01
    assert (theirs.abs() < 0.99).float().mean() > 0.5, "a clamp hides differences"
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def magpie_codec(source, device="cpu", codebooks=8, codes=1024, precision=Precision.FLOAT32):
    memory = Memory(3, torch.device(device))
    setup = Setup(str(source), precision, antiphon.Limits(sessions=3), memory)
    return magpie.Codec(str(source), setup, codebooks, codes)


def magpie_stream(codec, slots, codes, cuts):
    chunks = enumerate(codes.split(cuts, 1))
    return torch.cat([codec.forward(slots, chunk, torch.full(slots.shape, index == 0)) for index, chunk in chunks], 1)


def check_magpie(folder, cuts):
    config = json.loads((folder / "codec_native/config.json").read_text())
    books, size = config["num_codebooks"], config["codebook_size"]
    codes, theirs = random_codes(size, 2, sum(cuts), books), their_magpie_decoder(folder)
    ours = magpie_stream(magpie_codec(folder, "cpu", books, size), SLOTS, codes, cuts)
    assert_same_sound(ours, torch.stack([theirs(row) for row in codes]))


@pytest.fixture(scope="module")
def magpie_folder(tmp_path_factory):
    write_magpie_codec(folder := tmp_path_factory.mktemp("magpie"))
    return folder


@pytest.mark.parity
def test_magpie_in_chunks_of_every_size_equals_nemo_at_once(magpie_folder):
    check_magpie(Path(os.environ.get("PARITY_WEIGHTS") or magpie_folder), [1, *magpie.CHUNK_SIZES, 1, 2])


@pytest.mark.full
def test_magpie_equals_nemo_at_full_size(tmp_path):
    write_magpie_codec(tmp_path, full_size=True)
    assert round(sum(map(torch.numel, load_file(tmp_path / "codec_native/model.safetensors").values())), -5) == 54.3e6
    check_magpie(tmp_path, [1, 2, 8, 4])


def test_magpie_starts_one_row_afresh_while_another_goes_on_beside_padding(magpie_folder):
    codec, codes = magpie_codec(magpie_folder), random_codes(1024, 2, 4, 8)
    magpie_stream(codec, SLOTS, codes[:, :2], [2])
    padded = torch.cat((codes[:, 2:], torch.zeros_like(codes[:, 2:])))
    both = codec.forward(torch.tensor([*SLOTS, 0, 0]), padded, torch.tensor([True, False, False, False]))
    theirs = their_magpie_decoder(magpie_folder)
    assert_same_sound(both[0], theirs(codes[0, 2:]))
    assert_same_sound(both[1], theirs(codes[1])[2 * codec.hop :])
    assert both.isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, _: tensors.pop("audio_decoder.post_conv.conv.bias"), "lacks the tensor .*post_conv.conv.bias"),
        (lambda tensors, _: tensors.update(extra=torch.zeros(1)), "does not use: extra"),
        (lambda _, config: config.update(hidden_filters=30), r"conv_layers.0.input_conv.conv.weight .* \[28, 20, 3\]"),
        (lambda _, config: config.update(num_codebooks=4), "4 codebooks of 1024 codes, and its talker writes 8 of"),
        (lambda _, config: config.update(num_levels_per_group=[4, 4]), "8 codebooks of 16 codes"),
        (lambda _, config: config.update(activation="lrelu"), "activation is 'lrelu'"),
        (lambda _, config: config.pop("kernel_size"), "codec_native/config.json .* lacks 'kernel_size'"),
    ],
)
def test_magpie_names_what_is_wrong_with_its_files(magpie_folder, tmp_path, change, message):
    native, changed = magpie_folder / "codec_native", tmp_path / "codec_native"
    tensors, config = load_file(native / "model.safetensors"), json.loads((native / "config.json").read_text())
    change(tensors, config)
    changed.mkdir()
    save_file(tensors, changed / "model.safetensors")
    (changed / "config.json").write_text(json.dumps(config))
    with pytest.raises(WeightsError, match=message):
        magpie_codec(tmp_path)


def test_tiny_magpie_is_audible_at_the_real_rates():
    codec = magpie_codec("tiny", codebooks=2)
    samples = magpie_stream(codec, SLOTS, random_codes(1024, 2, 8, 2), [8])
    assert (codec.rate, codec.hop, samples.shape) == (22_050, 882, (2, 8 * 882))
    assert 0.02 < samples.std() < 0.9


def test_full_size_magpie_runs_its_examples_on_meta():
    codec, slots = magpie_codec("random", "meta"), SLOTS.to("meta")
    for size, (codes, first) in zip(magpie.CHUNK_SIZES, codec.examples(), strict=True):
        samples = codec.forward(
            slots, *(torch.tensor(x).expand(2, *torch.tensor(x).shape).to("meta") for x in (codes, first))
        )
        assert (samples.shape, samples.dtype) == ((2, size * 882), torch.float32)


def voicechat_codec(c, loaders, device="cpu", source="the checkpoint", precision=Precision.FLOAT32):
    memory = Memory(3, torch.device(device))
    weights = Weights(source, loaders, memory.device, precision)
    codec = voicechat.Codec(c, weights / "tts_model.audio_codec", memory)
    weights.finish(*voicechat.UNUSED)
    return codec, memory


def voicechat_stream(codec, slots, codes):
    return torch.cat([codec(slots, frame) for frame in codes.unbind(1)], 1)


def check_voicechat(config, path, frames):
    loaders = {name: load for name, load in safetensors_loaders(path).items() if name.startswith(VOICECHAT_CODEC)}
    c, tensors = voicechat.CodecConfig.from_json(config), {name: load() for name, load in loaders.items()}
    codes = random_codes(c.codebook_size, 2, frames, c.codebooks)
    ours = voicechat_stream(voicechat_codec(c, loaders)[0], SLOTS, codes)
    assert_same_sound(ours[0], their_voicechat_decoder(config, tensors)(codes[0]))
    whole = loaded_voicechat_codec(config, tensors).decode(codes)[0][:, 0]
    assert_same_sound(ours[:, 16:], whole[:, 8:-8])  # it divides its first samples by fewer windows


@pytest.mark.parity
def test_voicechat_equals_nvidia_cached_and_lags_it_whole(tmp_path):
    if source := os.environ.get("PARITY_WEIGHTS"):
        check_voicechat(Checkpoint(source).json("config.json"), Checkpoint(source).file("model.safetensors"), 5)
    else:
        save_file(voicechat_codec_tensors(small_config()), tmp_path / "model.safetensors")
        check_voicechat(small_config(), tmp_path / "model.safetensors", 5)


@pytest.mark.full
def test_voicechat_equals_nvidia_at_full_size(tmp_path):
    save_file(voicechat_codec_tensors(released_config()), path := tmp_path / "model.safetensors")
    check_voicechat(released_config(), path, 3)
    path.unlink()


def test_full_size_voicechat_takes_the_released_tensors_and_runs_on_meta():
    shapes = {name: shape for name, shape in released_shapes().items() if name.startswith(VOICECHAT_CODEC)}
    taken = set()

    def load(name):
        taken.add(name)
        return torch.empty(shapes[name], device="meta")

    assert voicechat.CodecConfig.from_json(released_config()) == voicechat.RELEASED_CODEC
    codec, _ = voicechat_codec(voicechat.RELEASED_CODEC, {name: partial(load, name) for name in shapes}, "meta")
    assert taken == {name for name in shapes if not any(fnmatchcase(name, glob) for glob in voicechat.UNUSED)}
    samples = codec(SLOTS.to("meta"), random_codes(1024, 2, 31).to("meta"))
    assert (samples.shape, samples.dtype) == ((2, 1764), torch.float32)


def test_tiny_voicechat_is_audible_and_a_reused_slot_equals_a_fresh_one():
    (codec, memory), codes = voicechat_codec(voicechat.TINY_CODEC, None, source="tiny"), random_codes(32, 2, 3, 31)
    fresh = voicechat_stream(codec, SLOTS, codes)
    assert (codec.rate, fresh.shape) == (22_050, (2, 3 * 1764))
    assert 0.02 < fresh.std() < 0.9
    memory.follow({int(SLOTS[0]): 0})
    again = voicechat_stream(codec, torch.tensor([*SLOTS, 0, 0]), torch.cat((codes, torch.zeros_like(codes))))
    assert_same_sound(again[0], fresh[0])
    assert (again[1] - fresh[1]).abs().max() > 0.01
    assert all(state.values.isfinite().all() for state in memory.states)


@pytest.mark.parametrize("source", ["tiny", pytest.param("random", marks=pytest.mark.full)])
@pytest.mark.parametrize("model", ["easymagpie", "voicechat"])
def test_half_precision_stays_close_to_float32(model, source):
    """Run with -s for the figures in the manual."""

    def samples(precision):
        if model == "easymagpie":
            books = 2 if source == "tiny" else 8
            codec = magpie_codec(source, codebooks=books, precision=precision)
            return magpie_stream(codec, SLOTS, random_codes(1024, 2, 6, books), [2, 4])
        c = voicechat.TINY_CODEC if source == "tiny" else voicechat.RELEASED_CODEC
        codec, _ = voicechat_codec(c, None, source=source, precision=precision)
        return voicechat_stream(codec, SLOTS, random_codes(c.codebook_size, 2, 3, c.codebooks))

    exact, rounded = samples(Precision.FLOAT32), samples(Precision.BFLOAT16)
    print(f"{model}, {source}: {(figure := decibels(exact.numpy(), rounded.numpy())):.1f} dB")
    assert rounded.dtype == torch.float32
    assert 50 < figure < 90


@pytest.mark.parametrize(("change", "message"), [({"groups": 2}, "groups = 2"), ({"rates": [7, 7, 8]}, "80 ms")])
def test_voicechat_refuses_a_codec_of_another_kind(change, message):
    config = released_config()
    config["model"]["speech_generation"]["model"]["codec_config"] |= change
    with pytest.raises(WeightsError, match=message):
        voicechat.CodecConfig.from_json(config)


def test_the_benchmark_runs_with_and_without_its_peers(monkeypatch):
    cpu = torch.device("cpu")
    rows = codecs_bench.run(cpu, [2], weights="tiny")
    assert [(row["codec"], row["streams"], row["frames"]) for row in rows] == [
        ("easymagpie", 2, 8),
        ("voicechat", 2, 1),
    ]
    assert all(row["ratio"] == row["peer_ms"] / row["ours_ms"] for row in rows)

    monkeypatch.setattr(codecs_peer, "reference", lambda *_: reference("absent.models"))
    assert [row["ratio"] for row in codecs_bench.run(cpu, [1], required=False, weights="tiny")] == [None, None]
    with pytest.raises(ImportError, match="make references"):
        codecs_bench.run(cpu, weights="tiny")
