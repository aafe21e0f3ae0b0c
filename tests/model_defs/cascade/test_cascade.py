"""Listening and whole conversations, on real weights. Those with a `shared` argument read public recordings."""

import gc

import av
import numpy as np
import psutil
import pytest
import soundfile
import soxr
import torch
import transformers
from harness import COMMIT, load, read, run, send, silence, wait_until_idle, watching
from real import SMALLEST, clips, recognise, recording, transformers_hears, wer, words

import antiphon
from antiphon.audio.files import read_audio
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.cascade.model import PARTS
from antiphon.model_defs.hearing.vad import VoiceActivity

LAMP = "would_you_please_turn_on_living_room_lamp.wav"


def listener(ear, precision=None):
    return load("cascade", {"ear": ear, "thinker": "tiny", "voice": "tiny"}, precision)


@pytest.fixture(scope="module")
def ear():
    with listener(PARTS["ear"]) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def cascade():
    with load("cascade", SMALLEST, precision=None) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def question():
    with load("piper", weights=None) as piper:
        return soxr.resample(run(piper, "What is the capital of France?").audio, 22_050, 16_000)


@pytest.mark.full
def test_wer_is_within_two_points_of_transformers(ear, shared):
    paths, truths = zip(*clips(shared), strict=True)
    ours = wer(truths, [run(ear, *read_audio(path), audio=False).heard for path in paths])
    theirs = wer(truths, transformers_hears(PARTS["ear"], [recording(path) for path in paths]))
    print(f"WER of heard: ours {ours:.1f}, transformers {theirs:.1f}")
    assert ours <= theirs + 2


def test_whisper_logits_match_transformers(question):
    window = np.pad(question, (0, 480_000 - len(question)))
    processor = transformers.WhisperProcessor.from_pretrained(SMALLEST["ear"])
    oracle = transformers.WhisperForConditionalGeneration.from_pretrained(SMALLEST["ear"])
    features = processor(window, sampling_rate=16_000, return_tensors="pt").input_features
    with listener(SMALLEST["ear"], "float32") as runtime, torch.inference_mode():
        ours, slot = runtime._backend.model.ear, torch.tensor([1])
        for kv in (ours._decoder.text, ours._decoder.audio):
            kv.table[1] = torch.arange(1, kv.session_pages + 1)
        mel = ours._mel(torch.from_numpy(window)[None])
        ours._decoder.attend_to(slot, ours._encoder(mel))
        tokens = torch.cat([ours._prompt, torch.tensor([708, 307])])
        logits = [ours._decoder.logits(ours._decoder.read(slot, tokens[:4])[0][:, -1])]
        logits += [ours._decoder(slot, token)[0] for token in tokens[4:].split(1)]
        expected = oracle(features, decoder_input_ids=tokens[None]).logits[0, 3:]
    torch.testing.assert_close(mel, features, rtol=0, atol=1e-3)
    torch.testing.assert_close(torch.cat(logits), expected, rtol=0, atol=2e-3)


def test_voice_activity_matches_sileros_graph(question):
    import onnxruntime

    from antiphon.model_defs.hearing.vad import packaged_file

    frames = np.random.default_rng(0).normal(0, 0.002, 96 * 512).astype(np.float32)
    frames[8000:][: len(question)] += question[: len(frames) - 8000]
    oracle = onnxruntime.InferenceSession(packaged_file().with_name("silero_vad_16k_op15.onnx"))
    state, padded, expected = np.zeros((2, 1, 128), np.float32), np.pad(frames, (64, 0)), []
    for start in range(0, len(frames), 512):
        odds, state = oracle.run(
            None, {"input": padded[None, start : start + 576], "state": state, "sr": np.array(16_000)}
        )
        expected.append(odds.item())
    vad = VoiceActivity("silero", Memory(1, torch.device("cpu")))
    ours = torch.cat(
        [vad.forward(torch.tensor([1]), block) for block in torch.from_numpy(frames).view(3, 1, 32, 512)], 1
    )
    assert min(expected) < 0.1 < 0.9 < max(expected)
    np.testing.assert_allclose(ours[0], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", ["silence", "hiss", "loud hiss", "hum"])
def test_ten_seconds_without_speech(ear, kind):
    hiss = np.random.default_rng(0).normal(0, 0.02, 160_000)
    hum = 0.2 * np.sin(np.arange(160_000) * 2 * np.pi * 120 / 16_000)
    result = run(ear, {"silence": silence(10), "hiss": hiss, "loud hiss": 10 * hiss, "hum": hum}[kind])
    assert result.events == [antiphon.ResponseEnd("empty"), antiphon.Done("complete")]


def test_a_question_longer_than_30_seconds_is_all_heard(ear, shared):
    chosen = [clip for clip in clips(shared) if "103675" not in clip[0].name and "cards" not in clip[0].name]
    speech = np.concatenate([recording(path) for path, _ in chosen])
    assert len(speech) > 40 * 16_000
    result = run(ear, speech, audio=False)
    assert len(result.ends) == 1
    assert wer([" ".join(text for _, text in chosen)], [result.heard]) < 8


def test_speech_on_both_sides_of_a_long_silence(ear, question):
    assert words(run(ear, question, silence(40), question, audio=False).heard).count("capital of france") == 2


def test_a_short_window_that_loops_is_heard_again_in_a_whole_one(ear, shared, monkeypatch):
    monkeypatch.setattr("antiphon.model_defs.hearing.transcriber.PADDING_FRAMES", 0)
    with watching(ear) as waves:
        heard = [run(ear, recording(path), audio=False).heard for path, _ in clips(shared)]
    assert [stage.name for stage, _ in waves].count("ear.encode") > len(heard)
    assert wer([text for _, text in clips(shared)], heard) < 15


@pytest.mark.parametrize(
    ("name", "rate", "channels", "encoding"),
    [
        ("a.wav", 8_000, 1, "ULAW"),
        ("a.wav", 48_000, 2, "PCM_24"),
        ("a.wav", 44_100, 1, "FLOAT"),
        ("a.flac", 44_100, 1, "PCM_16"),
        ("a.mp3", 44_100, 1, "MPEG_LAYER_III"),
        ("a.ogg", 44_100, 1, "VORBIS"),
        ("a.m4a", 44_100, 1, "aac"),
        ("a.webm", 48_000, 1, "libopus"),
    ],
)
def test_every_format_gives_the_same_words(ear, shared, tmp_path, name, rate, channels, encoding):
    samples, path = soxr.resample(recording(shared / "speech" / LAMP), 16_000, rate), tmp_path / name
    if encoding.isupper():
        soundfile.write(path, np.tile(samples[:, None], channels), rate, encoding)
    else:
        with av.open(path, "w") as container:
            stream = container.add_stream(encoding, rate, layout="mono")
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.rate = rate
            container.mux([*stream.encode(frame), *stream.encode()])
    assert words(run(ear, *read_audio(path), audio=False).heard) == "would you please turn on the living room lamp"


def test_a_spoken_question_gets_an_intelligible_answer_and_is_remembered(cascade, question):
    with cascade.open(seed=0) as session:
        send(session, [question, COMMIT, "Which country is that city in?", None])
        first, second = read(session, antiphon.ResponseEnd), read(session)
    assert words(first.heard) == "what is the capital of france"
    assert "Paris" in first.text
    assert wer([first.text], [recognise(first.audio, 22_050)]) < 20
    assert "France" in second.text


def test_speech_starts_while_the_thinker_still_writes(cascade):
    with watching(cascade) as waves:
        run(cascade, "Why is the sky blue?")
    names = [stage.name for stage, _ in waves]
    assert names[names.index("voice.vocoder") :].count("thinker") > 5


def test_a_live_call_with_a_barge_in(cascade, question, shared):
    def microphone(samples):
        send(session, np.array_split(samples, len(samples) // 320))

    with cascade.open(seed=0, live=True) as session:
        microphone(np.concatenate([silence(1), recording(shared / "speech" / LAMP), silence(1)]))
        assert "living room lamp" in read(session, antiphon.Audio).heard
        sent = session.playback.sent
        microphone(np.concatenate([question, silence(1)]))
        wait_until_idle(cascade)
        assert session.playback.sent == sent
        interrupted, answered = read(session, antiphon.ResponseEnd), read(session, antiphon.ResponseEnd)
    assert (interrupted.ends, len(interrupted.audio)) == (["cancelled"], 0)
    assert "capital of France" in answered.heard
    assert (answered.ends, len(answered.audio) > 0) == (["complete"], True)


@pytest.mark.full
def test_memory_is_flat_over_many_turns(question):
    resident = []
    with load("cascade", SMALLEST, precision=None, context_tokens=256) as runtime, runtime.open(seed=0) as session:
        for _ in range(40):
            send(session, [question, COMMIT])
            assert len(read(session, antiphon.ResponseEnd).audio)
            gc.collect()
            resident.append(psutil.Process().memory_info().rss)
    assert max(resident[30:]) - max(resident[10:20]) < 50 * 2**20
