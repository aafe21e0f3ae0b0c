"""Piper on its real weights."""

import json

import numpy as np
import onnxruntime
import pytest
from harness import COMMIT, assert_same, load, read, run, run_together, wait_until_idle, watching
from piper import PiperVoice, SynthesisConfig
from piper import voice as piper_voice
from piper.phonemize_espeak import EspeakPhonemizer
from real import clips, noiseless_voice, recognise, voice_file, wer, words

import antiphon
from antiphon.engine.process import keep_freed_memory
from antiphon.model_defs.piper.phonemes import _phonemizer

SENTENCES = [
    "Hi.",
    "The quick brown fox jumps over the lazy dog, while seven small children watch quietly from the old wooden fence.",
]


@pytest.fixture(scope="module")
def piper():
    with load("piper", weights=None) as runtime:
        yield runtime


def said(result):
    return recognise(result.audio, 22_050)


def pipers_own(path):
    onnxruntime.set_seed(0)
    piper_voice._ESPEAK_PHONEMIZER = _phonemizer()  # starting espeak a second time would break it for Piper
    return PiperVoice.load(path)


def test_speech_survives_other_code_that_starts_espeak_again(piper):
    expected, rng, litter = run(piper, "What is the capital?"), np.random.default_rng(0), []
    for _ in range(10):
        litter = litter[::2] + [bytearray(size) for size in rng.integers(1000, 300_000, 100)]  # so that its data moves
        EspeakPhonemizer()
        keep_freed_memory()
        assert_same(run(piper, "What is the capital?"), expected)


@pytest.mark.parametrize("name", ["en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high"])
def test_streamed_audio_matches_onnxruntime(name, tmp_path):
    path = noiseless_voice(tmp_path, name)
    oracle = pipers_own(path)
    chunks = oracle.synthesize(" ".join(SENTENCES), SynthesisConfig(normalize_audio=False))
    expected = np.concatenate([chunk.audio_float_array for chunk in chunks])
    with load("piper", weights=path) as runtime:
        result = run(runtime, " ".join(SENTENCES))
    assert len(result.of(antiphon.Audio)) > 5
    print(f"{name}: largest difference {np.abs(result.audio - expected).max():.1e}")
    np.testing.assert_allclose(result.audio, expected, rtol=0, atol=1e-3)


def test_noisy_durations_match_pipers_training_code():
    """With its noise off, the ONNX graph visits only the middle of each spline."""
    import torch
    from piper.train.vits.transforms import piecewise_rational_quadratic_transform as oracle

    from antiphon.model_defs.piper.durations import _invert_spline

    generator = torch.Generator().manual_seed(0)
    y, sizes, slopes = (torch.randn(500, *shape, generator=generator) for shape in ((), (2, 10), (9,)))
    expected, _ = oracle(3 * y, sizes[:, 0], sizes[:, 1], slopes, inverse=True, tails="linear", tail_bound=5.0)
    torch.testing.assert_close(_invert_spline(3 * y, sizes, slopes), expected, rtol=0, atol=1e-3)


@pytest.mark.full
def test_speech_is_as_intelligible_as_pipers_own(piper, shared):
    rows = (shared / "speech" / "seed-tts-en.lst").read_text("utf-8").splitlines()
    texts = 3 * ([row.split("|")[3] for row in rows] + [text for _, text in clips(shared)])
    oracle = pipers_own(voice_file())
    ours = [said(run(piper, text, seed=seed)) for seed, text in enumerate(texts)]
    theirs = [recognise(np.concatenate([c.audio_float_array for c in oracle.synthesize(t)]), 22_050) for t in texts]
    print(f"WER of speech: ours {wer(texts, ours):.1f}, Piper {wer(texts, theirs):.1f}")
    assert wer(texts, ours) <= wer(texts, theirs) + 2


def test_a_price_cut_at_its_dot(piper):
    result = run(piper, "It costs $4.", "75 in total.")
    assert_same(result, run(piper, "It costs $4.75 in total."), tolerance=0)
    assert "four dollars seventy five" in words(said(result))


def test_a_character_at_a_time(piper):
    text = "Dr. Lee lives on Elm St. near the U.S. border."
    assert_same(run(piper, *text), run(piper, text), tolerance=0)


def test_markdown_and_emoji_are_not_spoken(piper):
    marked = run(piper, "**Note:** run the _second_ step 🎉\n- apples\n- pears")
    assert_same(marked, run(piper, "Note: run the second step\n\napples\n\npears"), tolerance=0)


@pytest.mark.parametrize("text", ["", "   ", "...", "🎉"])
def test_nothing_to_say_ends_normally(piper, text):
    result = run(piper, text)
    assert (len(result.audio), result.done.reason) == (0, "complete")


def test_the_last_word_is_whole_without_a_full_stop(piper):
    result = run(piper, "We went down to the ", "river to catch some fish")
    assert words(said(result)).endswith("catch some fish")
    assert np.abs(result.audio[-100:]).max() < 0.05


def test_a_file_as_windows_saves_it(piper):
    clean = run(piper, "The first line goes on here.\n\nAnd ends.")
    assert_same(run(piper, "\ufeffThe first line\r\ngoes on here.\r\n\r\nAnd ends.\r\n"), clean, tolerance=0)


@pytest.mark.full
def test_3000_characters_with_no_punctuation(piper):
    text = "the cat sat on a mat and " * 120 + "went home"
    with watching(piper) as waves, piper.open(seed=0) as session:
        session.send(text[:400])
        first = read(session, antiphon.Audio)  # without the rest
        session.send(text[400:])
        session.send(None)
        wait_until_idle(piper)
        assert session.playback.generated < 25  # it waits for its reader
        rest = read(session)
    assert [stage.name for stage, _ in waves].count("voice.text") >= len(text) // 220
    assert len(first.audio) + len(rest.audio) > 0.18 * len(text.split()) * 22_050
    assert words(recognise(rest.audio[-3 * 22_050 :], 22_050)).endswith("went home")


def test_two_voices_in_one_batch(piper):
    callers = [([SENTENCES[1][:44], COMMIT], {"voice": voice}) for voice in ("en_US-john-medium", None) * 2]
    for result, (script, settings) in zip(run_together(piper, callers), callers, strict=True):
        assert_same(result, run(piper, *script, **settings))


@pytest.mark.parametrize(
    ("damage", "error", "cause"),
    [
        (lambda path, settings: path.write_text("not a model"), antiphon.WeightsError, "cannot read"),
        (lambda path, settings: path.write_text("version https://git-lfs.github.com"), antiphon.WeightsError, "LFS"),
        (lambda path, settings: settings.pop("audio"), antiphon.WeightsError, "audio"),
        (lambda path, settings: settings.update(num_speakers=2), antiphon.WeightsError, "speakers"),
        (lambda path, settings: settings.update(espeak={"voice": "zz"}), antiphon.WeightsError, "phonemes"),
    ],
)
def test_a_damaged_voice_is_named(tmp_path, damage, error, cause):
    path, settings = tmp_path / "voice.onnx", json.loads(voice_file().with_suffix(".onnx.json").read_bytes())
    path.write_bytes(voice_file().read_bytes())
    damage(path, settings)
    path.with_suffix(".onnx.json").write_text(json.dumps(settings))
    with pytest.raises(error, match=cause):
        load("piper", weights=tmp_path)
