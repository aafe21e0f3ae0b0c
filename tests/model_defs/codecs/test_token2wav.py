import gc
import os
import weakref
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from harness import sound
from token2wav_files import SMALL, write_flow_files, write_token2wav_files
from vocoder_files import reference_hift

import antiphon
from antiphon.engine.batches import collate
from antiphon.engine.runner import Runner
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.base.sampler import stream_keys
from antiphon.model_defs.codecs.token2wav.codec import RATE, Timbre, Token2wav, Utterance
from antiphon.model_defs.codecs.token2wav.config import FlowConfig, read_config
from antiphon.model_defs.codecs.token2wav.flow import PRIMING_KEY, Flow, chunk_noise
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.profiling.benchmarks import codec_precision, token2wav_bench
from antiphon.profiling.gpu_check.graph_check import rerun
from antiphon.profiling.peers.token2wav_peer import Peer, build_flow, flow_yaml
from antiphon.scheduler.scheduler import Scheduler
from antiphon.scheduler.session import Kind, SessionPlan

CPU = torch.device("cpu")
YAML, WEIGHTS = "assets/token2wav/flow.yaml", "assets/token2wav/flow.pt"
LIMITS = antiphon.Limits(sessions=4, output_bytes=2**24)


@pytest.fixture(autouse=True)
def _as_the_engine_runs():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    if real := os.environ.get("PARITY_WEIGHTS"):
        return real
    write_token2wav_files(folder := tmp_path_factory.mktemp("token2wav"))
    return str(folder)


class Rig:
    """A codec under the real scheduler and runner."""

    def __init__(self, source="tiny", precision=Precision.FLOAT32):
        self.memory = Memory(LIMITS.sessions, CPU)
        self.codec = Token2wav(source, Setup(source, precision, LIMITS, self.memory))
        self.runner = Runner(CPU, None)
        self.waves = []

    def timbre(self, voice):
        return Timbre(self.codec.flow.prime(*voice), self.codec.flow.caches)

    def run(self, *scripts, seeds=None):
        """A script is a session's utterances, each (timbre, feeds, final). Returns each session's pieces of audio."""
        scheduler, self.mels = Scheduler(LIMITS), []

        async def converse(s, script):
            for timbre, feeds, final in script:
                utterance = Utterance(s, self.codec, timbre)
                for number, codes in enumerate(feeds, 1):
                    await utterance.feed(codes, final and number == len(feeds))

        sessions = [
            scheduler.open(SessionPlan(lambda s, script=script: converse(s, script), Kind.SPEECH, seed=seed))
            for script, seed in zip(scripts, seeds or [0] * len(scripts), strict=True)
        ]
        self.memory.follow(scheduler.fresh)
        while wave := scheduler.next_wave(0):
            stage, slots = wave[0].stage, [call.task.session.slot for call in wave]
            rows = list(self.runner.launch(stage, slots, [call.inputs for call in wave])())
            self.waves.append((stage.name, len(wave)))
            if stage is self.codec.flow:
                self.mels += [mel[:frames] for mel, frames in rows[: len(wave)]]
            scheduler.complete(wave, rows, 0)
        results = []
        for session in sessions:
            *audio, done = (session.read() for _ in range(len(session.output.entries)))
            assert done.error is None, done.error
            assert all(event.rate == RATE for event in audio)
            results.append([event.samples for event in audio])
        return results

    def say(self, timbre, feeds, seed=0):
        return self.run([(timbre, feeds, True)], seeds=[seed])[0]


@cache
def rig_of(source):
    return Rig(source)


def voice(codes, seed=0):
    random = torch.Generator().manual_seed(seed)
    return (
        torch.randint(6561, (codes,), generator=random),
        torch.randn(192, generator=random),
        torch.randn(2 * codes, 80, generator=random) * 2 - 5,
    )


def feeds(*sizes, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(0, 6561, size).tolist() for size in sizes]


def reference_run(source, prompt, codes, calls, hift=None, forced=None):
    """stepaudio2 on the noise of seed 0, given `calls` codes in turn, lookahead included. Returns mels and audio.

    With `forced`, its vocoder gets those mels in place of its flow's.
    """
    checkpoint, mels, pieces = Checkpoint(source), [], []
    flow = build_flow(checkpoint.file(YAML).read_text())
    flow.load_state_dict(torch.load(checkpoint.file(WEIGHTS), "cpu", weights_only=True))

    def vocode(mel, cached):
        fresh = mel[0].T[cached.shape[2] // 480 :].numpy()
        mels.append(fresh.copy())
        if forced:
            fresh[:] = forced[len(mels) - 1]
        silence = torch.zeros(1, mel.shape[2] * 480)
        return hift(mel, cached) if hift else (silence, silence[None])

    def inject(keys, before, frames, offset):
        flow.decoder.rand_noise[:, :, offset : offset + frames] = chunk_noise(keys, torch.tensor([before]), frames).mT

    peer, before, queue = Peer(flow, vocode, CPU), len(prompt[2]), [4218] * 3 + codes
    inject(torch.tensor([PRIMING_KEY]), 0, before, 0)
    peer.start(*prompt)
    keys = stream_keys(Memory(1, CPU), torch.tensor([1]), Flow.name)
    for number, size in enumerate(calls, 1):
        count = size if number == len(calls) else size - 3
        inject(keys, before, 2 * count, peer.inner.stream_cache["estimator_att_cache"].shape[4])
        pieces.append(peer.stream(queue[:size], final=number == len(calls)))
        before, queue = before + 2 * count, queue[count:]
    assert not queue
    return mels, pieces


def assert_close(ours, theirs, tolerance=1e-4):
    assert [piece.shape for piece in ours] == [piece.shape for piece in theirs]
    for number, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance, equal_nan=False, err_msg=f"chunk {number}")


# The voice's codes, the sizes of the feeds, and the calls that the model's authors would make of those.
STREAMS = {
    "a 6 s voice, until the ring has gone round": (150, [9, *[25] * 8, 10], [12, *[28] * 8, 13]),
    "a voice shorter than the fixed head": (30, [5, 25, 25, 25, 49], [8, 28, 28, 28, 28, 27]),
    "a voice as long as the fixed head": (50, [4, 25, 25, 25, 19], [28, 28, 28, 26]),
    "a chunk across the ring's end": (41, [17, 25, 25, 25, 22], [20, 28, 28, 28, 25]),
    "an end that is all lookahead": (67, [25, 25, 25, 0], [28, 28, 28, 3]),
    "one code": (27, [1], [4]),
}


@pytest.mark.parity
@pytest.mark.parametrize("stream", STREAMS)
def test_the_flow_matches_stepaudio2(source, stream):
    length, sizes, calls = STREAMS[stream]
    rig, prompt, fed = rig_of(source), voice(length), feeds(*sizes)
    rig.say(rig.timbre(prompt), fed)
    assert_close(rig.mels, reference_run(source, prompt, [code for codes in fed for code in codes], calls)[0])


def assert_codec_matches(source, same_mel=False):
    rig, clip, fed, calls = Rig(source), sound(7), feeds(7, 25, 25, 49), [10, 28, 28, 28, 27]
    ours = rig.say(rig.codec.voice(clip, 16_000), fed)
    prompt, our_mels = rig.codec._analyser(clip[:96_000], 16_000), rig.mels
    del rig
    codes = [code for codes in fed for code in codes]
    mels, theirs = reference_run(
        source, prompt, codes, calls, reference_hift(source, 0), our_mels if same_mel else None
    )
    print(f"the mel is {decibels(mels, our_mels):.0f} dB and the audio {decibels(theirs, ours):.0f} dB above its error")
    assert_close(our_mels, mels)
    assert_close(ours, theirs)
    assert np.concatenate(ours).std() > 0.005


@pytest.mark.parity
def test_the_whole_codec_matches_stepaudio2(source):
    # The vocoder sums its pitch into a phase, so trained weights may turn a mel's last bits into another waveform.
    assert_codec_matches(source, same_mel=bool(os.environ.get("PARITY_WEIGHTS")))


@pytest.mark.full
def test_the_whole_codec_matches_stepaudio2_at_full_size(tmp_path):
    write_token2wav_files(tmp_path, full_size=True)
    assert_codec_matches(str(tmp_path))


@pytest.mark.parametrize("padded", [False, True], ids=["eager", "padded to buckets"])
def test_a_batch_of_different_voices_equals_each_alone(padded):
    rig = Rig()
    sizes = [(6, 25, 25, 25, 3), (25, 25, 49), (0, 25, 103), (13, 0)]
    timbres = [rig.timbre(voice(length, length)) for length in (50, 27, 38, 50)]
    scripts = [[(timbre, feeds(*own, seed=len(own)), True)] for timbre, own in zip(timbres, sizes, strict=True)]
    alone = [rig.run(script, seeds=[seed])[0] for seed, script in enumerate(scripts)]
    for stage in rig.codec.stages:
        stage.max_batch = 4
    if padded:
        rig.runner = Runner(CPU, rerun)
        rig.runner.warm_up(rig.codec.stages, 4)
    captured = len(rig.runner.graphs)
    for together, expected in zip(rig.run(*scripts, seeds=range(4)), alone, strict=True):
        assert_close(together, expected)
    assert max(rows for name, rows in rig.waves if name == Flow.name) > 2
    assert len(rig.runner.graphs) == captured


def test_padding_rows_are_finite_and_touch_no_session():
    rig = Rig()
    flow = rig.codec.flow
    for _ in range(2):
        mel, _ = flow.forward(*map(torch.from_numpy, collate(flow, [0] * 3, [(np.zeros(28, np.int64), 0, False)] * 3)))
        assert mel.isfinite().all()
    assert not any(state.values[1:].any() for state in rig.memory.states)


def test_every_tail_gives_two_frames_a_code_with_the_leading_silence():
    rig = rig_of("tiny")
    timbre = rig.timbre(voice(30))
    assert rig.say(timbre, [[], []]) == []
    for sizes in [*((count,) for count in range(1, 26)), *((5, count) for count in range(26)), (3, 25, 103)]:
        assert sum(map(len, rig.say(timbre, feeds(*sizes)))) == (sum(sizes) + 3) * 960, sizes


@pytest.mark.parametrize(("sizes", "frames"), [((4,), []), ((5,), [2]), ((0, 3, 3, 24), [4]), ((25, 25), [42, 50])])
def test_only_the_first_chunk_is_spoken_short(sizes, frames):
    rig = rig_of("tiny")
    (pieces,) = rig.run([(rig.timbre(voice(30)), feeds(*sizes), False)])
    assert [len(piece) for piece in pieces] == [count * 480 for count in frames]


def test_an_abandoned_utterance_leaves_no_trace():
    rig = Rig()
    timbre, fed = rig.timbre(voice(30)), feeds(8, 25, 4)
    # Each runs four chunks first, as the vocoder's noise goes on from chunk to chunk through a session.
    (finished,) = rig.run([(timbre, feeds(80), True), (timbre, fed, True)])
    for state in rig.memory.states:
        if state.fill is None and state.values.is_floating_point():
            state.values.fill_(torch.nan)
    (abandoned,) = rig.run([(rig.timbre(voice(50, 1)), feeds(101, seed=1), False), (timbre, fed, True)])
    assert_close(abandoned[4:], finished[4:], tolerance=0)


def test_the_seed_and_the_voice_each_change_the_mel():
    rig, mels = rig_of("tiny"), []
    for clip, seed in ((0, 0), (0, 0), (0, 1), (1, 0)):
        rig.say(rig.codec.voice(sound(2, clip), 16_000), feeds(10), seed)
        mels.append(rig.mels[0])
    same, other_seed, other_voice = (np.abs(mel - mels[0]).max() for mel in mels[1:])
    assert same == 0
    assert min(other_seed, other_voice) > 0.01


@pytest.mark.parametrize(("seconds", "rate", "frames"), [(0, 16_000, 60), (1.6, 24_000, 80), (9, 44_100, 100)])
def test_a_voice_is_padded_or_cut_to_fit_and_touches_no_slot(seconds, rate, frames):
    rig = Rig()
    timbre = rig.codec.voice(sound(seconds * rate / 16_000), rate)
    assert not any(state.values.any() for state in rig.memory.states)
    assert np.isfinite(rig.say(timbre, feeds(10))[0]).all()
    assert rig.codec.flow.caches.prompt_frames[1] == frames
    primed = weakref.ref(timbre._primed.dit_attention)
    del timbre
    gc.collect()
    assert primed() is None


@pytest.mark.parametrize(("precision", "most"), [(Precision.BFLOAT16, 2e-2), (Precision.INT8, 2e-3)])
def test_other_precisions_halve_the_attention_cache_at_a_small_error(precision, most):
    exact, half = Rig(), Rig(precision=precision)
    for rig in (exact, half):
        rig.say(rig.timbre(voice(50)), feeds(103))
    assert 0 < np.abs(np.concatenate(exact.mels) - np.concatenate(half.mels)).max() < most
    flow = Flow("random", Setup("random", precision, LIMITS, Memory(1, torch.device("meta"))))
    assert flow.caches.dit_attention[0].nbytes == 250 * 2**20


def decibels(exact, rounded):
    return codec_precision.decibels(np.concatenate(exact), np.concatenate(rounded))


@pytest.mark.full
@pytest.mark.parity
def test_the_error_of_half_precision_at_full_size(tmp_path):
    """Run with -s for the figures in the manual."""
    if not (source := os.environ.get("PARITY_WEIGHTS")):
        write_token2wav_files(source := str(tmp_path), full_size=True)
    audio, mels, vocoded = [], [], []
    for precision in (Precision.FLOAT32, Precision.BFLOAT16):
        rig = Rig(source, precision)
        audio.append(rig.say(rig.codec.voice(sound(2), 16_000), feeds(25, 25, 25)))
        mels.append(rig.mels)
        rig.memory.follow({1: 0})
        inputs = mels[0][0], len(mels[0][0]), True, True  # both vocoders get the float32 mel
        vocoded.append([samples for samples, _ in rig.runner.launch(rig.codec.vocoder, [1], [inputs])()])
        del rig
    errors = [float(np.abs(exact - rounded).max()) for exact, rounded in zip(*mels, strict=True)]
    print(f"mel: {decibels(*mels):.1f} dB, std {np.concatenate(mels[0]).std():.2f}, largest errors by chunk {errors}")
    print(f"audio: {decibels(*vocoded):.1f} dB from the same mel, and {decibels(*audio):.1f} dB from each one's own")
    assert 0 < max(errors) < 0.02
    assert 50 < decibels(*vocoded) < 90


def read(tmp_path, old="", new="", before=""):
    text = flow_yaml(SMALL)
    assert old in text
    (tmp_path / "flow.yaml").write_text(before + text.replace(old, new, 1))
    return read_config(tmp_path / "flow.yaml")


def test_sizes_come_from_the_yaml_and_its_tags_build_nothing(tmp_path):
    marker = tmp_path / "made"
    before = f"a: !apply:os.mkdir ['{marker}']\nb: !!python/object/apply:os.mkdir ['{marker}']\nlayers: 5\n"
    assert read(tmp_path) == SMALL
    assert read(tmp_path, "depth: 2", "depth: !ref <layers>", before) == replace(SMALL, blocks=5)
    assert read(tmp_path, "        num_blocks: 3\n") == replace(SMALL, code_blocks=FlowConfig().code_blocks)
    with pytest.raises(antiphon.WeightsError, match=r"estimator\.depth .* a plain value"):
        read(tmp_path, "depth: 2", f"depth: !!python/object/apply:os.mkdir ['{marker}']")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("key_bias: true", "key_bias: false", r"flow\.encoder\.key_bias .* is False"),
        ("dropout_rate: 0.1", "activation_type: gelu", r"flow\.encoder\.activation_type .* 'gelu'"),
        ("    vocab_size: 6561\n", "", r"flow\.vocab_size .* is 5121"),
        ("depth: 2", "causal: true", r"flow\.decoder\.estimator\.causal .* not a supported setting"),
        ("depth: 2", "depth: 2.5", r"estimator\.depth .* whole number"),
        ("depth: 2", "depth: !ref <absent>", r"estimator\.depth .* '!ref'"),
        ("rate: 0.6", "rate: 0", r"decoder\.inference_cfg_rate .* positive"),
        ("attention_heads: 3", "attention_heads: 5", "a multiple of attention_heads"),
        ("decoder_dit.DiT", "decoder.ConditionalDecoder", r"decoder\.estimator .* only a DiT"),
        ("flow:", "llm:", "lacks flow"),
        ("flow:", "flow: [", "cannot read"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, old, new, message):
    with pytest.raises(antiphon.WeightsError, match=message):
        read(tmp_path, old, new)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("encoder.up_encoders.1.self_attn.pos_bias_v", None, "lacks the tensor {}"),
        ("decoder.estimator.blocks.1.conv.block.6.weight", torch.zeros(16, 16, 5), r"{} .* shape \[16, 16, 5\]"),
        ("decoder.estimator.blocks.2.mlp.fc1.bias", torch.zeros(48), "does not use: {}"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, tensor, message):
    write_flow_files(tmp_path)
    state = torch.load(tmp_path / WEIGHTS) | {name: tensor}
    torch.save({key: value for key, value in state.items() if value is not None}, tmp_path / WEIGHTS)
    with pytest.raises(antiphon.WeightsError, match=message.format(name)):
        Flow(str(tmp_path), Setup(None, Precision.FLOAT32, LIMITS, Memory(1, CPU)))


def test_the_benchmark_measures_both_sides():
    one, three = token2wav_bench.run(CPU, batches=(1, 3), weights="tiny")
    assert min(one["ours_ms"], one["peer_ms"], one["peer_syncs"]) > 0
    assert three["peer_operators"] == 3 * one["peer_operators"] > 0


def test_the_benchmark_goes_on_without_its_peer_only_if_asked(monkeypatch):
    def absent(name):
        raise ModuleNotFoundError(name)

    monkeypatch.setattr("antiphon.profiling.peers.token2wav_peer.reference", absent)
    with pytest.raises(ModuleNotFoundError):
        token2wav_bench.run(CPU, batches=(1,), weights="tiny")
    (row,) = token2wav_bench.run(CPU, batches=(1,), weights="tiny", required=False)
    assert row["ours_ms"] > 0
    assert row["peer_ms"] is row["ratio"] is row["peer_operators"] is None
