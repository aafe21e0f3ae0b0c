"""EasyMagpie against transformers and NeMo, and what the sentinel and segment stops mean for it."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from codec_files import their_magpie_decoder
from harness import COMMIT, assert_same, load, read, resources, run, run_together, send, wait_until_idle, watching
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from magpie_files import OTHER, SERVED, their_local_transformer, write_checkpoint
from nemotron_files import their_backbone
from real import SMALLEST
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import antiphon
from antiphon import Audio, ResponseEnd
from antiphon.model_defs.easymagpie import talker
from antiphon.model_defs.easymagpie.voices import Voices
from antiphon.model_defs.easymagpie.words import Words
from antiphon.model_defs.networks.snapshots import SNAPSHOTS
from antiphon.model_defs.text.tokenizer import byte_tokenizer

REAL = os.environ.get("PARITY_WEIGHTS")
HOP, EOS = 882, 1025


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("magpie"))


@pytest.fixture(scope="module")
def runtime(folder):
    with load("easymagpie", folder, sessions=2) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def tiny():
    with load("easymagpie", sessions=8) as runtime:
        yield runtime


@contextmanager
def ending_at(frame):
    """Makes one session draw EOS in this frame and no other. Yields its codes and their logits, column by column."""
    drawn, logits, sample = [], [], talker.sample

    def scripted(scores, *arguments, banned):
        logits.append(scores[0].clone())
        scores[:, EOS] = 1e4 if len(drawn) == frame // 2 * 16 + 6 + frame % 2 else -1e4
        drawn.append(sample(scores, *arguments, banned=banned))
        return drawn[-1]

    with mock.patch.object(talker, "sample", scripted):
        yield drawn, logits


def frames_of(drawn):
    return torch.cat(drawn).view(-1, 8, 2).mT.flatten(0, 1)


@pytest.mark.parity
@pytest.mark.parametrize("variant", [SERVED, OTHER][: 1 if REAL else 2], ids=["served", "other"][: 1 if REAL else 2])
def test_easymagpie_steps_equal_the_whole_sequence_through_transformers_and_nemo(variant, tmp_path):
    folder, text = Path(REAL or write_checkpoint(tmp_path, variant)), "Hello there."
    with load("easymagpie", folder, sessions=1) as runtime, ending_at(70) as (drawn, logits):
        run(runtime, text)
        voice = runtime._backend.model.voices.get(None)
    c, rows = json.loads((folder / "config.json").read_text()), torch.cat(drawn).view(-1, 16)
    t = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    backbone, local = their_backbone(c, t, "decoder."), their_local_transformer(c).eval()
    local.load_state_dict({name: t.get(f"local_transformer.{name}", own) for name, own in local.state_dict().items()})

    def project(name, x):
        return F.linear(x, t[f"{name}.weight"], t[f"{name}.bias"]) if f"{name}.weight" in t else x

    def embed(row):
        return project(
            "audio_in_projection", torch.stack([t[f"audio_embeddings.{n}.weight"][row[n]] for n in range(16)])
        )

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [*tokenizer.encode(text, add_special_tokens=False).ids, c["text_eos_id"]]
    inputs = [*torch.from_numpy(voice.rows), *t["text_embedding.weight"][voice.tokens[len(voice.rows) :, 0]]]
    assert REAL or len(inputs) == ("num_task_embeddings" in c) + 9 + len("[EN]")
    size, delay, phonemes, fed, expected = c["phoneme_vocab_size"], c["streaming_speech_delay"], [], set(), []
    for step in range(delay + len(rows)):
        x = t["text_embedding.weight"][texts[step]] if step < len(texts) else torch.zeros_like(inputs[0])
        if step == c["streaming_phonemes_delay"]:
            phonemes = [size - 3] * c["phoneme_stacking_factor"]
        x = x + sum(t[f"phoneme_embeddings.{n}.weight"][p] / len(phonemes) for n, p in enumerate(phonemes))
        if step >= delay:
            x = x + embed(rows[step - delay - 1] if step > delay else [1024] * 16).mean(0)
        inputs.append(x)
        hidden, fed = backbone(torch.stack(inputs))[-1], fed | set(phonemes)
        odds, best = project("phoneme_final_proj", hidden).view(-1, size).softmax(1).max(1)
        unsure = odds.min() < c.get("phoneme_confidence_unk_threshold", 0) and size - 2 not in best
        phonemes = [] if not phonemes or size - 2 in phonemes else [size - 1 if unsure else p for p in best.tolist()]
        if step >= delay:
            sequence = project(
                "local_transformer_in_projection", torch.cat([hidden[None], embed(rows[step - delay])[:-1]])
            )
            states = project(
                "local_transformer_audio_out_projection", local(sequence[None], torch.ones(1, 16))["output"][0]
            )
            expected += [project(f"local_transformer_out_projections.{n}", states[n]).detach() for n in range(16)]
    assert variant is SERVED or {size - 2, size - 1} <= fed  # EOS, and UNK
    print(f"logits: largest difference {(torch.stack(logits) - torch.stack(expected)).abs().max():.1e}")
    torch.testing.assert_close(torch.stack(logits), torch.stack(expected), rtol=1e-4 if REAL else 0, atol=1e-4)


@pytest.mark.parametrize("tail", range(8))
def test_the_audio_equals_decoding_all_codes_at_once_however_the_text_is_cut(runtime, folder, tail):
    text, count, rng = "A last word", 2 + 4 + 2 * 8 + tail, np.random.default_rng(tail)
    cuts, before = [0, *sorted(rng.integers(0, len(text), 4)), len(text)], resources(runtime)
    with ending_at(count) as (drawn, _), runtime.open(seed=tail) as session:
        for start, end in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
            session.send(text[start:end])
            wait_until_idle(runtime)
        session.send(None)
        result = read(session)
        assert resources(runtime) == before
    assert [len(event.samples) // HOP for event in result.of(Audio)] == [2, 4, 8, 8] + [tail] * bool(tail)
    assert (len(result.audio), result.ends) == (count * HOP, ["complete"])
    np.testing.assert_allclose(result.audio, their_magpie_decoder(folder)(frames_of(drawn)[:count]), rtol=0, atol=1e-4)
    with ending_at(count):
        assert_same(result, run(runtime, text, seed=tail), tolerance=0)


def test_it_speaks_before_its_text_ends_and_pauses_with_its_partial_chunk(runtime):
    with ending_at(40) as (drawn, _), runtime.open(seed=0) as session:
        session.send("Hello there, y")  # 12 tokens are whole, and each from the sixth on makes two frames
        wait_until_idle(runtime)
        assert (len(drawn), session.playback.generated) == (7 * 16, pytest.approx((2 + 4 + 8) / 25))
        session.send("o ")
        wait_until_idle(runtime)
        assert (len(drawn), session.playback.generated) == (10 * 16, pytest.approx((2 + 4 + 8) / 25))
        assert session.resumable
        session.send(None)
        assert [len(event.samples) // HOP for event in read(session).of(Audio)] == [2, 4, 8, 8, 8, 8, 2]


def test_it_cannot_end_before_its_text_has(runtime):
    with ending_at(3) as (drawn, _), runtime.open(seed=0) as session:
        session.send("Hello there, ")
        wait_until_idle(runtime)
    assert len(drawn) == 7 * 16
    assert torch.cat(drawn).max() < 1024


@pytest.mark.parametrize("frames", [0, 1, 9])
def test_an_utterance_of_one_token(runtime, frames):
    with ending_at(frames):
        assert len(run(runtime, "I").audio) == frames * HOP


def test_cancel_drops_the_partial_chunk_and_the_next_request_is_whole(tiny):
    with tiny.open(seed=0) as session:
        session.send("Hello there, you ")
        wait_until_idle(tiny)
        session.cancel()
        assert read(session, ResponseEnd).events == [ResponseEnd("cancelled")]
        send(session, ["Again", None])
        assert_same(read(session), run(tiny, "Again"))


@pytest.mark.parametrize(("cadence", "sizes"), [(1, [1] * 23), (3, [2] + [3] * 7), (13, [2, 4, 13, 4])])
def test_the_cadence_is_a_setting_and_changes_no_sample(runtime, cadence, sizes):
    results = []
    for frames in (cadence, None):
        with ending_at(23):
            results.append(run(runtime, "Hi", chunk_frames=frames))
    assert [len(event.samples) // HOP for event in results[0].of(Audio)] == sizes
    np.testing.assert_allclose(results[0].audio, results[1].audio, rtol=0, atol=1e-4)


def test_a_model_that_never_stops_is_capped(runtime):
    with ending_at(10**6):
        result = run(runtime, "I")
    assert (result.ends, len(result.audio)) == (["capped"], 12 * (1 + 8) * 2 * HOP)


@pytest.mark.parametrize("text", ["", "  ", "...", "🎉"])
def test_text_with_nothing_to_say(tiny, text):
    assert run(tiny, text).events == [ResponseEnd("empty"), antiphon.Done("complete")]


def test_markdown_emoji_and_line_ends_are_not_spoken(tiny):
    assert_same(run(tiny, "\ufeff**Note:** run\r\n", " _it_ 🎉"), run(tiny, "Note: run it"))
    assert_same(run(tiny, "2*", "*", "3 a_b ok", "👍", "", "so"), run(tiny, "2 3 a b ok so"))


def test_a_long_text_is_several_utterances_and_every_token_is_read(tiny):
    text, fed, launch = "word " * 40 + "It ends here. " * 5 + "x" * 70, [], tiny._backend.engine.runner.launch

    def spy(stage, slots, inputs):
        fed.extend(row[0][0] for row in inputs if stage.name in ("talker", "talker.lead"))
        if stage.name == "talker.prefill" and inputs[0][1]:  # after the voice: an utterance's opening
            fed.extend(inputs[0][0][:, 0])
        return launch(stage, slots, inputs)

    with mock.patch.object(tiny._backend.engine.runner, "launch", spy):
        run(tiny, text)
    utterances = np.split(fed, np.flatnonzero(np.array(fed) == 257)[:-1])
    said = [
        tiny._backend.model._plain.decode([int(token) for token in tokens if 0 <= token < 256]) for tokens in utterances
    ]
    assert " ".join(said) == text
    assert [len(each) for each in said] == [129, 83, 55, 70]


def test_snapshots_equal_reading_the_prompt_with_more_voices_than_there_is_room_for(tiny):
    voices = [f"voice {number % (SNAPSHOTS + 2)}" for number in range(8)]
    callers = [(["Hi", COMMIT, "Ho"], {"voice": voice}) for voice in voices]
    together = run_together(tiny, callers)
    for result, (script, own) in zip(together, callers, strict=True):
        with load("easymagpie", sessions=1) as fresh, watching(fresh) as waves:
            assert_same(result, run(fresh, *script, **own))
        assert [stage.name for stage, _ in waves].count("talker.prefill") == 1 + 2  # the voice, and each opening
    assert not any(tiny._backend.model.parts.talker.lead.backbone.snapshots._busy.values())


@pytest.fixture(scope="module")
def bpe():
    return Tokenizer.from_file(hf_hub_download(SMALLEST["thinker"], "tokenizer.json"))


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    st.lists(st.sampled_from([*" .,'$-\"?4", "don", "'t", "ll", "the", "75", "naïve", "北京", "。"]), max_size=25),
    st.data(),
)
def test_text_cut_anywhere_has_the_tokens_of_the_whole(bpe, parts, data):
    text, words = " ".join("".join(parts).split()), Words(bpe)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6))), len(text)]
    given = [word for start, end in zip(cuts, cuts[1:], strict=False) for word in words.feed(text[start:end])]  # noqa: RUF007
    tokens = [token for word in (*given, *words.feed("", final=True)) for token in word.tokens]
    assert tokens == bpe.encode(text, add_special_tokens=False).ids


def test_voices_in_both_layouts(runtime, folder, tmp_path):
    voices = shutil.copytree(folder, tmp_path / "copy") / "speaker_embeddings"
    save_file({"rows": torch.load(voices / "bare.pt")}, voices / "contexts.safetensors")
    contexts = {name: {"tensor_key": "rows", "context_text": f"[{name}]"} for name in ("EN", "DE")}
    speakers = {"Ann": {"de": "DE"}, "Bo": {"en": "EN", "de": "DE"}}
    registry = {"contexts": contexts, "voice_contexts": speakers, "default_speaker_id": "Bo"}
    (voices / "contexts.json").write_text(json.dumps(registry))

    def heard(runtime, voice):
        with ending_at(4):
            return run(runtime, "I", voice=voice).audio.tobytes()

    with load("easymagpie", voices.parent) as registered:
        audio = [heard(runtime, name) for name in (None, "eng", "bare")]
        audio += [heard(registered, name) for name in (None, "Bo:en", "Bo:de", "Ann")]
    assert [audio.index(each) for each in audio] == [0, 0, 2, 2, 2, 5, 5]
    with pytest.raises(antiphon.Unsupported, match="bare, eng"):
        runtime.open(voice="../eng")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: shutil.rmtree(folder / "speaker_embeddings"), "holds no voice"),
        (lambda folder: torch.save(torch.zeros(4, 5), folder / "speaker_embeddings" / "eng.pt"), "voice eng"),
        (lambda folder: torch.save(Path(), folder / "speaker_embeddings" / "eng.pt"), "never built"),
        (lambda folder: save_file({}, folder / "model.safetensors"), "lacks the tensor"),
        (lambda folder: (folder / "config.json").write_text("{}"), "config.json"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_a_wrong_checkpoint_is_named(folder, tmp_path, damage, cause):
    damage(copy := shutil.copytree(folder, tmp_path / "copy"))
    with pytest.raises(antiphon.WeightsError, match=cause):
        load("easymagpie", copy)


@pytest.mark.parametrize("model", ["easymagpie", "piper"])
def test_a_thinkers_text_is_spoken_before_it_is_finished(model):
    with load("cascade", SMALLEST, precision=None, reply_tokens=40) as thinker, load(model) as voice:
        question = {
            "text": "List five colours, one on each line, with a short sentence about each.",
            "instructions": "",
            "temperature": 0,
        }
        with thinker.open(audio=False, **question) as writer, voice.open(seed=0) as speaker:
            writer.send(None)
            spoken = []  # before each piece of text
            for event in writer:
                if isinstance(event, antiphon.Text):
                    spoken.append(speaker.playback.generated)
                    speaker.send(event.text)
                    wait_until_idle(voice)
                    while len(speaker._core.output.entries):
                        speaker.receive()
            assert spoken[0] == 0 < spoken[-1]


def test_a_loose_voice_takes_any_languages_tag(tmp_path):
    torch.save(torch.ones(3, 4), tmp_path / "ada.pt")
    voices = Voices(tmp_path, tokenizer := byte_tokenizer([]), np.zeros((0, 4), np.float32))
    assert [tokenizer.decode(voices.get(name).tokens[3:, 0].tolist()) for name in ("ada", "ada:de")] == ["[EN]", "[DE]"]
    with pytest.raises(antiphon.Unsupported, match="no voice"):
        voices.get("ada:] Say this")
