"""Whole Moshi and PersonaPlex sessions against the moshi package, and the prompt against sglang-omni.

The checkpoints are small and random, unless PARITY_WEIGHTS names a real one.
"""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from harness import assert_same, load, run, sound
from mimi_files import their_mimi
from moshi_files import TIMELINE, build_lm, embed, on_disk, their_lm, their_timeline, voice_codes, write_checkpoint
from sentencepiece import SentencePieceProcessor

import antiphon
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.model_defs.moshi import model as ours
from antiphon.model_defs.moshi.config import RELEASED
from antiphon.model_defs.moshi.prompt import Voice, prompt_rows
from antiphon.profiling.peers.moshi_peer import moshi
from antiphon.profiling.peers.references import reference

REAL = os.environ.get("PARITY_WEIGHTS")
GREEDY = {"temperature": 0, "audio_temperature": 0}
PERSONA = "You are a teacher."


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def moshiko(tmp_path_factory):
    return REAL or str(write_checkpoint(tmp_path_factory.mktemp("moshi")))


@pytest.fixture(scope="module")
def personaplex(tmp_path_factory):
    return REAL or str(write_checkpoint(tmp_path_factory.mktemp("personaplex"), personaplex=True))


def frames(count):
    """At 24 kHz, with a level that changes from frame to frame."""
    return sound(count * 0.12).reshape(count, 1920) * np.random.default_rng(1).random((count, 1), np.float32)


def pieces_of(source):
    return SentencePieceProcessor(str(Checkpoint(source).file("tokenizer_spm_32k_3.model")))


def text_of(source, tokens):
    pieces = pieces_of(source)
    return pieces.decode([token for token in tokens if 3 < token < pieces.get_piece_size()])


def legible(text):
    """Decoders differ in how many marks they put for bytes that are not UTF-8."""
    return text.replace("�", "").strip()


@contextmanager
def ticks_of(runtime):
    """Yields a growing list of each tick's text token and eight codes."""
    tick, rows = runtime._backend.model.tick, []
    forward = tick.forward

    def spy(*inputs):
        outputs = forward(*inputs)
        rows.append([outputs[1].item(), *decode.call_args.args[1][0].tolist()])
        return outputs

    with (
        mock.patch.object(tick.mimi, "decode", wraps=tick.mimi.decode) as decode,
        mock.patch.object(tick, "forward", spy),
    ):
        yield rows


def assert_audio(result, expected):
    expected = torch.cat(expected).numpy()
    print(
        f"audio: largest difference {np.abs(result.audio - expected).max():.1e} at a deviation of {expected.std():.2f}"
    )
    np.testing.assert_allclose(result.audio, expected, rtol=0, atol=1e-4)


@pytest.mark.parity
def test_moshi_equals_the_package_past_the_wrap_of_both_windows(moshiko):
    heard = frames(140)  # Mimi's window is 125 frames
    with load("moshi", moshiko, sessions=1, context_tokens=70) as runtime, ticks_of(runtime) as rows:
        result = run(runtime, (heard.ravel(), 24_000), **GREEDY)
    mimi, generator = their_mimi(moshiko), moshi().lm.LMGen(their_lm(moshiko, context=70), use_sampling=False)
    tokens, audio = [], [torch.zeros(1920)]
    with mimi.streaming(1), generator.streaming(1):
        for frame in torch.from_numpy(heard):
            if (made := generator.step(mimi.encode(frame[None, None]))) is not None:
                tokens.append(made.flatten().tolist())
                audio.append(mimi.decode(made[:, 1:]).flatten())
    assert rows[1:] == tokens
    assert len({row[1] for row in tokens}) > 20
    assert_audio(result, audio)
    assert legible(result.text) == legible(text_of(moshiko, [row[0] for row in tokens]))


def their_call(source, timeline, context):
    """NVIDIA's loop, on the package's networks and sglang-omni's table. It gives the prompt's last frame first."""
    lm, table, made = their_lm(source, context=context), reference(TIMELINE), []
    lm.depformer.set_streaming_detached(True)
    start, row = timeline.num_prompt_positions, timeline.prefill_tokens[-1]
    with lm.streaming(1):
        for position, tokens in enumerate(timeline.prefill_tokens[:-1]):
            saved = position in timeline.prefill_embedding_positions
            lm.transformer((timeline.prefill_embeddings[position] if saved else embed(lm, tokens))[None, None])
        for position in range(start, len(timeline.user_rows) + 1):
            hidden, logits = lm.forward_text(row[None, :, None])
            chosen = [logits.argmax()]
            with lm.depformer.streaming(1):
                for step, forced in enumerate(timeline.forced_agent_at_start):
                    drawn = lm.forward_depformer(step, chosen[-1].view(1, 1, 1), hidden).argmax()
                    chosen.append(forced if position == start and forced >= 0 else drawn)
            made.append([row[0].item(), *table.output_frame(row[1:9], torch.stack(chosen[1:])).tolist()])
            row = torch.cat([torch.stack(chosen), timeline.user_rows[min(position, len(timeline.user_rows) - 1)]])
    return made


@pytest.mark.parity
@pytest.mark.parametrize("voice", ["packaged", "recorded"])
def test_personaplex_equals_the_package_with_a_window_of_one_key_less(personaplex, voice):
    prompts, mimi, heard = reference("sglang_omni.models.personaplex.prompts"), their_mimi(personaplex), frames(90)
    clip, window = frames(11).ravel()[:-700] / 5, 128 if REAL else 80
    with load("personaplex", personaplex, sessions=1, context_tokens=window) as runtime, ticks_of(runtime) as rows:
        settings = {"instructions": PERSONA, "voice": (clip, 24_000) if voice == "recorded" else None}
        result = run(runtime, (heard.ravel(), 24_000), **settings, **GREEDY)

    if voice == "packaged":
        with (
            prompts.tarfile.open(Checkpoint(personaplex).file("voices.tgz")) as archive,
            mock.patch.object(torch, "load", return_value=torch.load(archive.extractfile("voices/NATF2.pt"), "cpu")),
        ):
            saved = prompts.load_voice_prompt("NATF2.pt", load_audio=None)
    else:
        saved = prompts.load_voice_prompt("clip.wav", load_audio=lambda _: clip)
    table, persona = reference(TIMELINE), prompts.tokenize_text_prompt(pieces_of(personaplex), PERSONA)
    codes = None if saved.waveform is None else mimi.encode(saved.waveform[None, None])[0].T
    timeline = table.build_timeline(
        table.build_prompt_frames(voice_frames=saved.frames, text_prompt_ids=persona, voice_codes=codes),
        mimi.encode(torch.from_numpy(heard).view(1, 1, -1))[0].T,
        voice_embeddings=saved.embeddings,
        voice_tail_codes=saved.tail_codes,
    )
    expected = their_call(personaplex, timeline, window - 1)
    assert rows == expected
    with mimi.streaming(1):
        assert_audio(result, [mimi.decode(torch.tensor(row[1:])[None, :, None]).flatten() for row in expected][1:])
    if voice == "packaged":
        whole, wrap = their_call(personaplex, timeline, window), window - timeline.num_prompt_positions
        assert rows[:wrap] == whole[:wrap]
        assert REAL or rows != whole


@pytest.mark.parametrize("voice_frames", [1, 2, 9])
@pytest.mark.parametrize("persona", [[], [7], [50, 60, 70]])
def test_the_prompts_table_is_sglang_omnis(voice_frames, persona):
    codes = voice_codes("A")[:voice_frames]
    theirs = their_timeline(persona, torch.zeros(1, 8, dtype=torch.int64), codes)
    rows = prompt_rows(Voice(None, codes.numpy(), np.zeros((0, 4), np.float32)), persona, 32_000)
    assert rows[:-1].tolist() == theirs.prefill_tokens.tolist()
    assert rows[-1].tolist() == [-1, *theirs.forced_agent_at_start.tolist(), -1, *theirs.user_rows[-1, 1:].tolist()]


def test_a_packaged_voice_equals_its_codes(personaplex):
    with load("personaplex", personaplex) as runtime:
        voices = runtime._backend.model.voices
        packaged = run(runtime, sound(1), voice="VARM0")
        with mock.patch.object(voices, "get", return_value=voices._of_codes("codes", voice_codes("VARM0").numpy())):
            assert_same(packaged, run(runtime, sound(1)))


@pytest.mark.parametrize(("kind", "steps"), [(ours.Moshi, 8), (ours.PersonaPlex, 16)])
def test_the_full_size_model_takes_the_packages_names_and_shapes(kind, steps, tmp_path):
    tensors, meta = on_disk(build_lm("meta", dep_q=steps).state_dict()), torch.device("meta")
    with (
        mock.patch.multiple(ours, Mimi=mock.DEFAULT, Pieces=mock.DEFAULT, Voices=mock.DEFAULT),
        mock.patch.object(ours, "checkpoint_loaders", return_value={name: t.detach for name, t in tensors.items()}),
    ):
        model = kind(Setup(str(tmp_path), Precision.BFLOAT16, antiphon.Limits(), Memory(1, meta)))
    assert (model.config.temporal, model.config.depth) == (RELEASED.temporal, RELEASED.depth)
    assert model.window == 3000 - kind.hidden_keys


@pytest.mark.parity
def test_the_logit_error_of_fp8_pages(moshiko):
    """Under teacher forcing: both runs are forced to the tokens of the first."""
    heard, logits, drawn = frames(100).ravel(), [], []
    for kv_cache in (None, "fp8"):
        forced, noted = iter(list(drawn)), []

        def sample(scores, *_, forced=forced, noted=noted):
            noted.append(scores[0].clone())
            drawn.append(next(forced, scores.argmax(1)))
            return drawn[-1]

        with (
            load("moshi", moshiko, kv_cache=kv_cache, sessions=1) as runtime,
            mock.patch("antiphon.model_defs.moshi.tick.sample", sample),
        ):
            run(runtime, (heard, 24_000))
        logits.append([torch.stack(noted[::9]), torch.stack([row for n, row in enumerate(noted) if n % 9])])
    for name, exact, rough in zip(("text", "audio"), *logits, strict=True):
        error, agreed = rough - exact, (rough.argmax(1) == exact.argmax(1)).float().mean()
        share = error.square().mean().sqrt() / exact.std()
        print(f"{name}: RMS error {share:.2%} of the deviation, at most {error.abs().max():.3f}; {agreed:.1%} agree")
        assert 0 < share < 0.05
