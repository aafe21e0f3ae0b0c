import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from vocoder_files import (
    SPEAKER,
    TOKENIZER,
    parity_source,
    reference_token2wav,
    speaker_graph,
    tokenizer_graph,
    voice,
    write_vocoder_files,
)

import antiphon
from antiphon.model_defs.codecs.token2wav.analysis import Analyser
from antiphon.model_defs.codecs.token2wav.features import kaldi_fbank, prompt_mel, resample
from antiphon.model_defs.codecs.token2wav.speech_tokenizer import SpeechTokenizer
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.profiling.peers.references import reference

CPU = torch.device("cpu")


def their_resample(samples, rate, target):
    """In float64, as torchaudio's `Resample` builds its filter."""
    stand_ins = {"torchaudio._extension": type("Absent", (), {"_IS_TORCHAUDIO_EXT_AVAILABLE": False})}
    return reference("torchaudio.functional.functional", stand_ins).resample(samples.double(), rate, target).float()


def their_fbank(samples):
    return reference("torchaudio.compliance.kaldi").fbank(samples[None], num_mel_bins=80, dither=0)


def their_tokenizer(source):
    module, path = reference("s3tokenizer.model_v2"), str(Checkpoint(source).file(TOKENIZER))
    state = module.onnx2torch(path)
    width, layers = len(state["encoder.conv1.bias"]), sum(name.endswith("mlp_ln.bias") for name in state)
    config = module.ModelConfig(n_audio_state=width, n_audio_head=width // 64, n_audio_layer=layers)
    tokenizer = module.S3TokenizerV2("speech_tokenizer_v2_25hz", config)
    tokenizer.load_state_dict(state, strict=True)
    return tokenizer.eval()


@torch.no_grad()
def assert_tokenizer_matches(source):
    mel = reference("s3tokenizer.utils").log_mel_spectrogram(torch.from_numpy(voice(6.01, 16_000)))
    ours, theirs, length = SpeechTokenizer(source, CPU), their_tokenizer(source), torch.tensor([mel.shape[1]])
    levels = theirs.quantizer._codebook.project_down(theirs.encoder(mel[None], length)[0][0]).tanh()
    torch.testing.assert_close(ours.levels(mel), levels, atol=1e-4, rtol=0)
    codes = theirs.quantize(mel[None], length)[0][0]
    assert ours(mel).tolist() == codes.tolist()
    assert len(codes.unique()) > 5


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return parity_source(tmp_path_factory.mktemp("analysis"))


@pytest.mark.parametrize("target", [16_000, 24_000])
@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 24_000, 44_100, 48_000])
def test_resampling_matches_torchaudio(rate, target):
    samples = torch.from_numpy(voice(1.2345, rate))
    torch.testing.assert_close(resample(samples, rate, target), their_resample(samples, rate, target))


def test_a_rate_with_no_common_factor_keeps_a_tone():
    tones = [
        (torch.arange(rate, dtype=torch.float64) * 440 * 2 * np.pi / rate).sin().float() for rate in (44_101, 16_000)
    ]
    torch.testing.assert_close(resample(tones[0], 44_101, 16_000)[20:-20], tones[1][20:-20], atol=2e-3, rtol=0)


def test_the_fbank_matches_torchaudio():
    samples = F.pad(torch.from_numpy(voice(2.003, 16_000)), (0, 1000))
    torch.testing.assert_close(kaldi_fbank(samples), their_fbank(samples), atol=1e-4, rtol=0)


def test_the_mel_matches_stepaudio2():
    samples = F.pad(torch.from_numpy(voice(2.003, 24_000)), (0, 4000))
    expected = reference_token2wav().mel_spectrogram(samples[None])[0].T
    torch.testing.assert_close(prompt_mel(samples), expected, atol=1e-4, rtol=0)


@pytest.mark.parity
def test_the_tokenizer_matches_s3tokenizer(source):
    assert_tokenizer_matches(source)


@pytest.mark.full
def test_the_tokenizer_matches_s3tokenizer_at_full_size(tmp_path):
    assert_tokenizer_matches(str(write_vocoder_files(tmp_path, full_size=True)))


def test_norms_that_the_export_spelled_out_load_too(tmp_path):
    model = tokenizer_graph()
    for node in [node for node in model.graph.node if node.op_type == "LayerNormalization"]:
        path, bias = node.name.rsplit("/", 1)[0], node.input.pop()
        node.name, node.op_type = f"{path}/Mul", "Mul"
        model.graph.node.append(onnx.helper.make_node("Add", ["x", bias], [f"{path}/y"], f"{path}/Add_1"))
    onnx.save(model, write_vocoder_files(tmp_path) / TOKENIZER)
    assert_tokenizer_matches(str(tmp_path))


@pytest.mark.parity
@pytest.mark.parametrize(("seconds", "rate"), [(3.0, 24_000), (0.5, 24_000), (2.03, 24_000), (2.012, 48_000)])
def test_a_prompt_matches_the_references_end_to_end(source, seconds, rate):
    clip = voice(seconds, rate)
    narrow, wide = (their_resample(torch.from_numpy(clip), rate, target) for target in (16_000, 24_000))
    heard = reference("s3tokenizer.utils").log_mel_spectrogram(narrow)
    codes = their_tokenizer(source).quantize(heard[None], torch.tensor([heard.shape[1]]))[0][0]
    fbank = their_fbank(narrow)
    session = onnxruntime.InferenceSession(Checkpoint(source).file(SPEAKER), providers=["CPUExecutionProvider"])
    speaker = session.run(None, {session.get_inputs()[0].name: (fbank - fbank.mean(0))[None].numpy()})[0][0]
    mel = reference_token2wav().mel_spectrogram(wide[None])
    mel = F.pad(mel, (0, 2 * len(codes) - mel.shape[2]), "replicate")[0].T

    ours = Analyser(source, CPU)(clip, rate)
    torch.testing.assert_close(ours.codes, codes.long())
    torch.testing.assert_close(ours.speaker, torch.from_numpy(speaker), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.mel, mel, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"/blocks.1/attn/key/MatMul", b"/blocks.1/attn/kex/MatMul", "lacks the tensor blocks.1.attn.key.weight"),
        (b"onnx::Conv_2218", b"onnx::Conv_2299", "lacks the tensor conv2.weight"),
        (b"/quantizer/Mul", b"/elsewhere/Mul", "does not use: onnx::Mul_2540"),
    ],
)
def test_a_foreign_tokenizer_is_refused_by_name(tmp_path, old, new, message):
    path = write_vocoder_files(tmp_path) / TOKENIZER
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(antiphon.WeightsError, match=message):
        Analyser(str(tmp_path), CPU)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "has no assets/token2wav/campplus.onnx"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda path: onnx.save(speaker_graph(256), path), r"shape \[256\], not 192"),
        (lambda path: onnx.save(speaker_graph(), path, save_as_external_data=True), "keeps tensors in other files"),
    ],
)
def test_a_wrong_speaker_graph_fails_at_load(tmp_path, damage, message):
    damage(write_vocoder_files(tmp_path) / SPEAKER)
    with pytest.raises(antiphon.WeightsError, match=message):
        Analyser(str(tmp_path), CPU)


def test_generated_weights_need_no_other_package_and_tell_voices_apart(monkeypatch):
    for name in ("onnx", "onnxruntime", "soxr"):
        monkeypatch.setitem(sys.modules, name, None)
    analyse = Analyser("tiny", CPU)
    one, other, silent = (
        analyse(voice(1, 16_000), 16_000),
        analyse(voice(1, 24_000, 5), 24_000),
        analyse(np.zeros(8000, np.float32), 16_000),
    )
    assert not torch.equal(one.codes, other.codes)
    assert not torch.allclose(one.speaker, other.speaker, atol=0.01)
    assert silent.speaker.norm() > 0.1
    assert silent.mel.isfinite().all()


def test_full_size_runs_on_meta_tensors():
    prompt = Analyser("random", torch.device("meta"))(voice(6, 24_000), 24_000)
    assert all(part.is_meta for part in prompt)
    assert [tuple(part.shape) for part in prompt] == [(150,), (192,), (300, 80)]


def test_the_references_leave_no_hollow_package_for_transformers_to_find():
    reference_token2wav()
    their_fbank(torch.zeros(800))
    for name in ("torchaudio", "librosa"):
        assert name not in sys.modules or sys.modules[name].__spec__
