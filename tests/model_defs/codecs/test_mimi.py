"""Mimi against the moshi package and sglang-omni. The checkpoint is random, unless PARITY_WEIGHTS names a real one."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile
import soxr
import torch
from mimi_files import SMALL, their_mimi, write_mimi
from safetensors.torch import load_file, save_file

from antiphon.kernels import stream_conv
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.codecs.mimi.codec import CODEBOOKS, FRAME_SAMPLES, RATE, Mimi
from antiphon.model_defs.codecs.mimi.config import FILE
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.profiling.benchmarks import mimi_bench
from antiphon.profiling.peers.references import reference
from antiphon.scheduler.errors import WeightsError

CPU = torch.device("cpu")
REAL = os.environ.get("PARITY_WEIGHTS")
FULL_RING = 124  # the frame whose second step takes the window's last cell
FRAMES = 132
TOLERANCE = 1e-4


def noise(frames, seed=0):
    """[frames, 1920], of changing loudness."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(frames, FRAME_SAMPLES, generator=generator) * torch.rand(frames, 1, generator=generator) * 0.3


def stream(mimi, audio, slot=1):
    """The codes and the audio of every frame."""
    slots = torch.tensor([slot])
    codes = torch.cat([mimi.encode(slots, frame[None]) for frame in audio])
    return codes, torch.cat([mimi.decode(slots, frame[None]) for frame in codes])


def moshi_stream(source, audio):
    model = their_mimi(source)
    with model.streaming(1):
        codes = [model.encode(frame[None, None]) for frame in audio]
        return torch.cat(codes)[..., 0], torch.cat([model.decode(frame) for frame in codes])[:, 0]


def sglang_stream(source, audio, small):
    loader = reference("sglang_omni.models.personaplex.components.mimi_loader")
    path = Checkpoint(source).file(FILE)
    if small:
        sizes = {"dim": SMALL.width, "n_filters": SMALL.filters, "num_heads": SMALL.heads, "num_layers": SMALL.layers}
        model = loader.MimiCodec(replace(loader.MIMI, **sizes, ffn_dim=SMALL.hidden, codebook_dim=SMALL.code_width))
        model.load_state_dict({new: t for name, t in load_file(path).items() if (new := loader.rename_mimi_key(name))})
    else:
        model = loader.load_mimi_codec(path, device=CPU)
    encoding, decoding = model.init_encode_state(1), model.init_decode_state(1, max_chunk_frames=1)
    codes = [model.encode_step(frame[None, None], encoding) for frame in audio]
    return torch.cat(codes)[..., 0], torch.cat([model.decode_step(frame, decoding) for frame in codes])[:, 0]


def assert_same(ours, theirs, frames=None):
    assert torch.equal(ours[0][:frames], theirs[0][:frames])
    torch.testing.assert_close(ours[1][:frames], theirs[1][:frames], atol=TOLERANCE, rtol=0)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return str(write_mimi(tmp_path_factory.mktemp("mimi")))


@pytest.fixture(scope="module")
def source(request):
    return REAL or request.getfixturevalue("small")


@pytest.fixture(scope="module")
def moshi_result(source):
    return moshi_stream(source, noise(FRAMES))


@pytest.mark.parity
def test_it_matches_moshi_past_the_wrap(source, moshi_result):
    mimi = Mimi(source, Memory(1, CPU))
    codes, audio = stream(mimi, noise(FRAMES))
    assert_same((codes, audio), moshi_result)
    assert torch.equal(mimi.encode_clip(noise(FRAMES).flatten()), codes)
    assert audio.std() > 100 * TOLERANCE
    assert len(codes[:, 1:].unique()) > 100


@pytest.mark.parity
def test_with_a_hidden_key_it_matches_moshi_until_the_wrap_and_sglang_omni_after(source, moshi_result):
    mimi = Mimi(source, Memory(1, CPU), hidden_keys=1)
    ours = stream(mimi, noise(FRAMES))
    assert_same(ours, moshi_result, FULL_RING)
    assert_same(ours, sglang_stream(source, noise(FRAMES), small=not REAL))
    assert REAL or (ours[1] - moshi_result[1])[FULL_RING].abs().max() > 2 * TOLERANCE


@pytest.mark.full
@pytest.mark.parity
def test_at_full_size_on_speech(shared, tmp_path):
    speech, rate = soundfile.read(shared / "speech/jfk.flac", dtype="float32", always_2d=True)
    samples = torch.from_numpy(soxr.resample(speech.mean(1), rate, RATE))
    audio = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].view(-1, FRAME_SAMPLES)
    assert len(audio) > FRAMES
    source = REAL or str(write_mimi(tmp_path, full_size=True))
    for hidden_keys, theirs in enumerate([moshi_stream(source, audio), sglang_stream(source, audio, small=False)]):
        mimi = Mimi(source, Memory(1, CPU), hidden_keys=hidden_keys)
        ours = stream(mimi, audio)
        print(f"{len(audio)} frames, audio of std {ours[1].std():.2g} within {(ours[1] - theirs[1]).abs().max():.1e}")
        assert_same(ours, theirs)
        assert torch.equal(mimi.encode_clip(audio.flatten()), ours[0])
        assert len(ours[0][:, 0].unique()) > 20


def test_rows_that_join_pause_and_leave_equal_alone():
    memory = Memory(4, CPU)
    mimi = Mimi("tiny", memory)
    ticks = {3: range(12), 1: [2, 3, 4, 8, 9, 10, 11, 12, 13], 2: range(5, 9)}
    audio = {slot: noise(len(when), slot) for slot, when in ticks.items()} | {0: noise(28)}
    frames, results = {slot: iter(audio[slot]) for slot in audio}, {slot: [] for slot in audio}
    for tick in range(14):
        rows = [0, *(slot for slot, when in ticks.items() if tick in when), 0]
        codes = mimi.encode(torch.tensor(rows), torch.stack([next(frames[slot]) for slot in rows]))
        for slot, *result in zip(rows, codes, mimi.decode(torch.tensor(rows), codes), strict=True):
            results[slot].append(result)
    assert not any(state.values[4].any() for state in memory.states)
    assert all(samples.isfinite().all() for _, samples in results[0])
    for slot in ticks:
        together = [torch.stack(column) for column in zip(*results[slot], strict=True)]
        assert_same(together, stream(Mimi("tiny", Memory(1, CPU)), audio[slot]))


def test_a_reused_slot_equals_a_fresh_one_whatever_was_left_in_it():
    memory = Memory(1, CPU)
    mimi = Mimi("tiny", memory)
    fresh = stream(mimi, noise(8))
    for state in memory.states:
        state.values.fill_(torch.nan if state.values.is_floating_point() else 77)
    memory.follow({1: 0})
    assert_same(stream(mimi, noise(8)), fresh)


@pytest.mark.parametrize("hidden_keys", [0, 1])
def test_a_clip_equals_a_stream_and_touches_no_slot(hidden_keys):
    memory = Memory(1, CPU)
    with torch.inference_mode():  # as a runtime builds it; the caller's thread is in no such mode
        mimi = Mimi("tiny", memory, hidden_keys=hidden_keys)
        codes, _ = stream(mimi, noise(40))
    before = [state.values.clone() for state in memory.states]
    assert torch.equal(mimi.encode_clip(noise(40).flatten()), codes)
    assert all(torch.equal(state.values, values) for state, values in zip(memory.states, before, strict=True))
    for length in (0, FRAME_SAMPLES + 1):
        with pytest.raises(ValueError, match="frames of 1920"):
            mimi.encode_clip(torch.zeros(length))


def test_a_clips_histories_are_aligned_as_a_streams_are_so_that_it_compiles_nothing(monkeypatch):
    strides = []

    def note(x, conv, state, *rest, **named):
        strides.append(state is not None and state.stride(0))
        return stream_conv(x, conv, state, *rest, **named)

    monkeypatch.setattr("antiphon.model_defs.networks.conv_stack.stream_conv", note)
    mimi = Mimi("tiny", Memory(4, CPU))
    mimi.encode(torch.tensor([1]), noise(1))
    streamed = strides.copy()
    mimi.encode_clip(noise(1)[0])
    assert strides == 2 * streamed != []


def test_at_full_size_it_runs_on_meta_tensors_in_under_16_mib_a_slot():
    memory = Memory(1, torch.device("meta"))
    mimi, slots = Mimi("random", memory), torch.zeros(3, dtype=torch.int64, device="meta")
    codes = mimi.encode(slots, torch.zeros(3, FRAME_SAMPLES, device="meta"))
    assert (codes.shape, codes.dtype) == ((3, CODEBOOKS), torch.int64)
    assert mimi.decode(slots, codes).shape == (3, FRAME_SAMPLES)
    assert 15.6 < sum(state.values[1].nbytes for state in memory.states) / 2**20 < 15.8


def test_an_entry_that_training_never_used_is_read_as_moshi_reads_it(small, tmp_path):
    tensors, book = load_file(Path(small, FILE)), "quantizer.rvq_first.vq.layers.0._codebook"
    tensors[f"{book}.cluster_usage"][5] = 0
    tensors[f"{book}.embedding_sum"][5] *= 1e-5
    save_file(tensors, tmp_path / FILE)
    codes = torch.full((1, CODEBOOKS), 5)
    ours = Mimi(str(tmp_path), Memory(1, CPU)).decode(torch.tensor([1]), codes)
    torch.testing.assert_close(ours, their_mimi(tmp_path).decode(codes[..., None])[0], atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("decoder.model.14.conv.conv.bias", None, "lacks the tensor {}"),
        ("encoder.model.0.conv.conv.weight", None, "lacks '{}'"),
        ("quantizer.rvq_rest.vq.layers.6._codebook.embedding_sum", None, "lacks the tensor {}"),
        ("upsample.convtr.convtr.convtr.weight", torch.zeros(128, 128, 4), "{} in .* has shape"),
        ("quantizer.rvq_first.vq.layers.1._codebook.embedding_sum", torch.zeros(1), "does not use: {}"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(small, tmp_path, name, tensor, message):
    tensors = load_file(Path(small, FILE)) | {name: tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, tmp_path / FILE)
    with pytest.raises(WeightsError, match=message.format(name)):
        Mimi(str(tmp_path), Memory(1, CPU))


def test_the_benchmark_runs_with_and_without_its_peer(monkeypatch):
    [row] = mimi_bench.run(CPU, [(2, 4)], weights="tiny")
    assert (row["live"], row["slots"], row["ratio"]) == (2, 4, row["peer_ms"] / row["ours_ms"])

    monkeypatch.setattr(mimi_bench, "build_mimi", lambda _: reference("absent.models"))
    assert mimi_bench.run(CPU, [(1, 1)], required=False, weights="tiny")[0]["ratio"] is None
    with pytest.raises(ImportError, match="make references"):
        mimi_bench.run(CPU, weights="tiny")
