import pytest
import torch
from vocoder_files import HIFT, hift_state, parity_source, reference_hift, reference_stream, voice, write_vocoder_files

import antiphon
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.codecs.token2wav.features import prompt_mel
from antiphon.model_defs.codecs.token2wav.hift import Hift

WINDOW = 56
# The new frames of each chunk of each utterance. An utterance's last chunk is final.
SCRIPTS = [
    [[50, 50, 56], [50, 0]],
    [[10, 2, 50, 7, 0, 16]],
    [[1], [8, 33], [56]],
]


def build(source, device="cpu", precision=Precision.FLOAT32):
    """Slot s has seed s."""
    memory = Memory(4, torch.device(device))
    hift = Hift(str(source), Setup(str(source), precision, antiphon.Limits(sessions=4), memory))
    memory.follow({slot: slot for slot in range(1, 5)})
    return hift


def chunks(script, seed=0):
    """(mel, first, final) for each chunk, of noise."""
    random = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(frames, 80, generator=random) * 2 - 1, index == 0, index == len(utterance) - 1)
        for utterance in script
        for index, frames in enumerate(utterance)
    ]


def voiced_chunks(script, seed):
    """The same, cut from the mel of a voice, which is what trained weights expect."""
    mels, first, final = zip(*chunks(script), strict=True)
    sizes = [len(mel) for mel in mels]
    mel = prompt_mel(torch.from_numpy(voice(sum(sizes) / 50, 24_000, seed)))
    return list(zip(mel.split(sizes), first, final, strict=True))


def decode(hift, streams, padding=0):
    """Runs {slot: chunks} in step, with NaN after each row's frames. Returns each slot's list of samples."""
    results = {slot: [] for slot in streams}
    for step in range(max(map(len, streams.values()))):
        rows = [(slot, *stream[step]) for slot, stream in streams.items() if step < len(stream)]
        slots, mels, first, final = zip(*rows, *[(0, torch.zeros(0, 80), False, False)] * padding, strict=True)
        mel = torch.stack([torch.cat((m, torch.full((WINDOW - len(m), 80), torch.nan))) for m in mels])
        frames = torch.tensor([len(m) for m in mels])
        samples, counts = hift(torch.tensor(slots), mel, frames, torch.tensor(first), torch.tensor(final))
        assert samples.shape == (len(slots), (WINDOW + 8) * 480)
        for slot, row, count in zip(slots[: len(rows)], samples, counts, strict=False):
            assert not row[count:].any()
            results[slot].append(row[:count])
    return results


def assert_matches_reference(source, scripts, make=chunks, **options):
    streams = {slot: make(script, slot) for slot, script in enumerate(scripts, 1)}
    for slot, ours in decode(build(source), streams, padding=len(scripts) - 1).items():
        generator = reference_hift(source, slot, **options)
        for samples, (mel, first, final) in zip(ours, streams[slot], strict=True):
            if first:
                stream = reference_stream(generator)
            torch.testing.assert_close(samples, stream(mel, final), atol=1e-4, rtol=0)
        assert torch.cat(ours).std() > 1e-3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vocoder_files(tmp_path_factory.mktemp("vocoder"))


def saved(folder, state):
    (folder / HIFT).parent.mkdir(parents=True)
    torch.save(state, folder / HIFT)
    return folder


def louder(state, nepers):
    state["conv_post.bias"][:9] += nepers
    return state


@pytest.mark.parity
def test_a_batch_of_ragged_streams_matches_stepaudio2(tmp_path):
    assert_matches_reference(parity_source(tmp_path), SCRIPTS, voiced_chunks)


def test_it_matches_stepaudio2_in_plain_float32_too(folder):
    assert_matches_reference(folder, SCRIPTS[:1], exact_phase=False)


@pytest.mark.full
@pytest.mark.parametrize("exact_phase", [True, False])
def test_it_matches_stepaudio2_at_full_size(tmp_path, exact_phase):
    state = louder(hift_state(full_size=True), 2 if exact_phase else 1)
    assert_matches_reference(saved(tmp_path, state), [[[50, 50, 21]]], exact_phase=exact_phase)


def test_it_matches_stepaudio2_when_loud_enough_to_be_clamped(tmp_path):
    folder = saved(tmp_path, louder(hift_state(), 3.5))
    assert_matches_reference(folder, [[[50, 12]]])
    assert decode(build(folder), {1: chunks([[50]])})[1][0].abs().max() == 0.99


def test_the_generated_file_has_voiced_and_unvoiced_frames(folder):
    hertz = reference_hift(folder, 0).f0_predictor(chunks([[200]])[0][0].T[None])
    assert hertz.min() < 10
    assert hertz.max() > 150


def test_the_older_spelling_of_weight_norm_under_a_prefix(tmp_path):
    def older(name):
        return name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        )

    state = {f"generator.{older(name)}": tensor for name, tensor in hift_state().items()}
    assert "generator.ups.0.weight_g" in state
    assert_matches_reference(saved(tmp_path, state), [[[50, 12]]])


def test_batched_equals_alone(folder):
    streams = {slot: chunks(script, slot) for slot, script in enumerate(SCRIPTS, 1)}
    for slot, together in decode(build(folder), streams, padding=1).items():
        torch.testing.assert_close(together, decode(build(folder), {slot: streams[slot]})[slot], atol=1e-5, rtol=0)


def test_an_utterance_that_starts_with_less_than_the_overlap_loses_nothing():
    """The reference fails on these."""
    stream = chunks([[3, 0, 2, 20, 4], [0], [5, 0]])
    lengths = [len(samples) // 480 for samples in decode(build("tiny"), {1: stream})[1]]
    assert lengths == [0, 0, 0, 17, 12, 0, 0, 5]


def test_noise_follows_the_seed_and_the_chunk_but_not_the_slot():
    hift, stream = build("tiny"), chunks([[50]])
    hift._memory.follow({3: 1})
    results = decode(hift, {1: stream * 2, 2: stream, 3: stream})
    assert results[1][0].std() > 0.01
    torch.testing.assert_close(results[1][0], results[3][0])
    assert (results[1][0] - results[2][0]).abs().max() > 1e-3
    assert (results[1][0] - results[1][1]).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("resblocks.4.activations2.1.alpha", None, "lacks the tensor resblocks.4.activations2.1.alpha"),
        ("conv_pre.bias", None, "lacks 'conv_pre.bias'"),
        ("source_downs.1.weight", torch.zeros(8, 18, 5), r"source_downs.1.weight .* shape \[8, 18, 5\]"),
        ("resblocks.9.convs1.0.bias", torch.zeros(4), "does not use: resblocks.9.convs1.0.bias"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, tensor, message):
    state = {key: value for key, value in (hift_state() | {name: tensor}).items() if value is not None}
    with pytest.raises(antiphon.WeightsError, match=message):
        build(saved(tmp_path, state))


def test_full_size_runs_on_meta_tensors_in_float32_whatever_the_precision():
    hift = build("random", "meta", Precision.BFLOAT16)
    with torch.device("meta"):
        whole, flags = torch.empty(2, dtype=torch.int64), torch.empty(2, dtype=torch.bool)
        mel = torch.empty(2, 50, 80)
    samples, counts = hift(whole, mel, whole, flags, flags)
    assert (samples.shape, samples.dtype) == ((2, 58 * 480), torch.float32)
    assert (counts.shape, counts.dtype) == ((2,), torch.int64)
