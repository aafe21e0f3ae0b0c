"""Each stage of MiniCPM-o, inside whole sessions, against independent code on the same checkpoint.

The checkpoint is small and random, unless PARITY_WEIGHTS names a real one.
"""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from harness import COMMIT, load, run, silence, sound, watching
from minicpm_files import talker_of, thinker_of, write_checkpoint
from transformers import PreTrainedTokenizerFast, WhisperFeatureExtractor

from antiphon.kernels.duplex_policy import Trait
from antiphon.kernels.sampling import Penalty, _penalise
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.model_defs.loading.weights import checkpoint_loaders
from antiphon.model_defs.minicpm_o import context, talker
from antiphon.profiling.peers.references import reference
from antiphon.profiling.peers.vllm_omni_peer import PACKAGE, lifted

REAL = os.environ.get("PARITY_WEIGHTS")
SGLANG = "sglang_omni.models.minicpm_o.components"
QUESTION = "Please count slowly from one to forty."


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint(REAL or str(write_checkpoint(tmp_path_factory.mktemp("minicpm"))))


@pytest.fixture(scope="module")
def runtime(checkpoint):
    with load("minicpm-o", checkpoint.source, sessions=1, reply_tokens=70) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def their_ear(checkpoint, runtime):
    folder = checkpoint.file("config.json").parent
    return reference(f"{SGLANG}.audio_encoder").MiniCPMOAudioEncoder(str(folder), device="cpu", dtype=torch.float32)


def assert_close(what, ours, expected):
    """Within 1e-4; of the largest value, for trained weights, whose activations reach the hundreds."""
    ours, expected = (torch.stack(list(side)) for side in (ours, expected))
    print(f"{what}: largest difference {(ours - expected).abs().max():.1e} in values up to {expected.abs().max():.1f}")
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4 * (max(1, expected.abs().max()) if REAL else 1))


def loaded(module, checkpoint, prefix):
    tensors = {n[len(prefix) :]: get() for n, get in checkpoint_loaders(checkpoint).items() if n.startswith(prefix)}
    module.load_state_dict(tensors, strict=True)
    return module.eval()


@contextmanager
def recorded(owner, name, keep=lambda arguments, result: result[0].clone()):
    """Yields a growing list, with an entry for each call of a function."""
    original, entries = getattr(owner, name), []

    def spy(*arguments):
        entries.append(keep(arguments, result := original(*arguments)))
        return result

    with mock.patch.object(owner, name, spy):
        yield entries


@contextmanager
def units_of(runtime):
    """Yields a growing list of units: the embeddings heard, and each token with the logits that it came from."""
    model, units = runtime._backend.model, []

    def note(arguments, result):
        (slot,), _, cues = arguments
        if cues is not None:
            units.append(SimpleNamespace(heard=model.ear.heard[slot].clone(), tokens=[], logits=[]))
        units[-1].tokens.append(result[0].item())
        units[-1].logits.append(logits[-1])
        units[-1].hidden = model.thinker.hidden[slot, : len(units[-1].tokens) - 1].clone()

    with recorded(model.thinker, "head") as logits, recorded(model.thinker, "_choose", note):
        yield units


@pytest.mark.parity
def test_the_ear_matches_sglang_omni_past_the_floor_change_the_reset_and_two_slides(runtime, their_ear):
    absent = dict.fromkeys(["PIL", "sglang_omni.proto.session", "sglang_omni.scheduling.speaker_cache"], mock.Mock())
    streaming = reference(f"{SGLANG}.streaming_perception", absent)
    bank = streaming.LogMelFilterBank.from_feature_extractor(WhisperFeatureExtractor())
    parts = dict.fromkeys(["tokenizer", "processor", "image_encoder"], mock.Mock())
    state = streaming.MiniCPMOPerceptionState(**parts, audio_encoder=their_ear, max_slice_nums=1, mel_filter_bank=bank)
    seconds = sound(42).reshape(42, -1) * np.geomspace(1, 1e-3, 42, dtype=np.float32)[:, None]  # a falling peak
    seconds[:, 9000:12000] = 0  # so the floor always shows
    seconds[9, 15_460:15_560] = seconds[20, -300:] = 0.2  # at the edges of the buffer

    mels, expected = [], []
    for second in seconds:
        chunk = state.mel_chunk(bank.log_mel(torch.from_numpy(state.prepare_audio(second))[None])[0])
        ((embeddings, history),) = their_ear.forward_streaming_batch([chunk])
        state.finish_audio(history)
        mels.append(chunk.audio_features[0, :, -102:])
        expected.append(embeddings)
    with units_of(runtime) as units, recorded(runtime._backend.model.ear, "mel") as ours:
        run(runtime, seconds.ravel(), audio=False, listen_first=42)
    assert_close("mel", (mel[:, 2:] for mel in ours[:42]), mels)
    assert_close("ear", (unit.heard for unit in units[:42]), expected)


@pytest.mark.parity
def test_a_voices_embeddings_match_sglang_omni(runtime, their_ear):
    clip = sound(2.7)
    mel = WhisperFeatureExtractor()(clip, sampling_rate=16_000, return_tensors="pt").input_features[:, :, :270]
    expected = their_ear(audio_features=mel, audio_feature_lens=torch.tensor([270]))["audio_embeds"]
    assert_close("voice", runtime._backend.model.ear.whole(torch.from_numpy(np.append(clip, clip[:999]))), expected)


class Transcript:
    """What the thinker should have been fed, in vllm-omni's words and transformers' tokens."""

    def __init__(self, checkpoint):
        self.model = loaded(thinker_of(checkpoint.json("config.json")), checkpoint, "llm.")
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(checkpoint.file("tokenizer.json")))
        self.texts = reference(f"{PACKAGE}.duplex.policy").MiniCPMO45DuplexPolicy.session_context_texts

    def rows(self, *parts):
        tokens = (self.tokenizer.encode(p, add_special_tokens=False) if isinstance(p, str) else p for p in parts)
        return torch.cat([p if torch.is_tensor(p) else self.model.model.embed_tokens(torch.tensor(p)) for p in tokens])

    def unit(self, unit):
        return self.rows("<unit>", unit.heard, unit.tokens, "</unit>")

    def hidden(self, rows):
        return self.model.model(inputs_embeds=rows[None]).last_hidden_state[0]


@pytest.mark.parity
@pytest.mark.parametrize("voiced", [False, True], ids=["no voice", "a voice"])
def test_the_thinker_matches_transformers(runtime, checkpoint, voiced):
    theirs, clip = Transcript(checkpoint), sound(1.2)
    with units_of(runtime) as units:
        voice = {"voice": (clip, 16_000)} if voiced else {}
        run(runtime, sound(2), text=QUESTION, instructions="Be brief.", audio=False, listen_first=1, **voice)
    before, after = theirs.texts("Be brief.", voiced, QUESTION)
    rows, places = theirs.rows(before, *[runtime._backend.model.ear.whole(torch.from_numpy(clip))] * voiced, after), []
    for unit in units:
        places.append(range(len(rows) + 10, len(rows) + 10 + len(unit.tokens)))
        rows = theirs.rows(rows, theirs.unit(unit))
    hidden = theirs.hidden(rows)
    assert len(units) > 3
    logits = theirs.model.lm_head(hidden[[place for unit in places for place in unit]])
    assert_close("thinker's logits", (row for unit in units for row in unit.logits), logits)
    states = hidden[[place for unit in places for place in unit[1:]]]
    assert_close("thinker's states", (row for unit in units for row in unit.hidden), states)


def test_a_slide_equals_a_context_that_never_held_the_dropped_units(tmp_path):
    """With one layer, a key depends only on its token and position, so transformers can compute it afresh."""
    checkpoint = Checkpoint(str(write_checkpoint(tmp_path, layers=1)))
    theirs = Transcript(checkpoint)
    with (
        load("minicpm-o", checkpoint.source, sessions=1, context_tokens=260, reply_tokens=10**6) as runtime,
        units_of(runtime) as units,
        mock.patch("antiphon.model_defs.minicpm_o.reply.Reply.overdue", property(lambda _: len(units) > 40)),
        watching(runtime) as waves,
        torch.inference_mode(),
    ):
        lexicon = runtime._backend.model.thinker.vocabulary.lexicon
        lexicon.traits[lexicon.controls.turn_eos] |= int(Trait.BANNED)
        run(runtime, silence(20), COMMIT, QUESTION, audio=False)
    assert [stage.name for stage, _ in waves].count("thinker.slide") > 5
    prompt, after = theirs.texts(None, False, QUESTION)
    prompt, question = theirs.rows(prompt, "<|im_end|>"), theirs.rows(after.removeprefix("<|im_end|>"))
    window, expected = [], []

    def make_room(needed):
        if len(prompt) + sum(map(len, window)) + needed > 260:
            while len(prompt) + sum(map(len, window)) + needed > 195:
                del window[int(window[0] is question)]

    for number, unit in enumerate(units):
        if number == 20:
            make_room(len(question) + context.LONGEST_UNIT)
            window.append(question)
        make_room(context.LONGEST_UNIT)
        window.append(theirs.unit(unit))
        expected += theirs.model.lm_head(theirs.hidden(theirs.rows(prompt, *window))[-len(unit.tokens) - 2 : -2])
    assert_close("after slides", (row for unit in units for row in unit.logits), expected)


@pytest.mark.parity
def test_the_talker_matches_transformers_and_vllm_omnis_conditions_past_a_restart(runtime, checkpoint):
    config, model = checkpoint.json("config.json"), runtime._backend.model
    theirs = loaded(talker_of(config), checkpoint, "tts.")
    code = lifted("minicpmo_4_5_omni_tts", "_MiniCPMTTSProjector", "MiniCPMO45OmniTTSForConditionalGeneration")
    projector = code._MiniCPMTTSProjector(config["hidden_size"], config["tts_config"]["hidden_size"])
    projector.load_state_dict(theirs["projector_semantic"].state_dict())
    bos = config["tts_config"]["audio_bos_token_id"]
    owner = SimpleNamespace(emb_text=theirs["emb_text"], projector_semantic=projector, _normalize=True, _tts_bos_id=bos)
    condition = code.MiniCPMO45OmniTTSForConditionalGeneration._build_condition_embeddings

    with (
        units_of(runtime) as units,
        recorded(model.talker, "head") as logits,
        recorded(model.talker, "_choose", lambda _, result: (len(units) - 1, result[0].item())) as draws,
    ):
        run(runtime, text=QUESTION)
    openers, past, expected, restarts = (model.thinker.vocabulary.controls[1:3]), [], [], 0
    for number in sorted({number for number, _ in draws}):
        unit, (*codes, _) = units[number], [code for drawn_in, code in draws if drawn_in == number]
        last = unit is units[-1]
        assert len(codes) == 25 if past and not last else len(codes) <= (103 if last else 25)
        skipped = next(j for j, token in enumerate(unit.tokens) if token not in openers)
        rows = theirs["emb_text"](torch.tensor([bos]))
        if tokens := unit.tokens[skipped:-1]:
            rows = condition(owner, torch.tensor(tokens), unit.hidden[skipped:], native_duplex=True)
        if sum(map(len, past)) + 20 + (103 if last else 25) > config["tts_config"]["max_position_embeddings"]:
            past, restarts = past[-1:], restarts + 1
        past.append(torch.cat([rows, theirs["emb_code"][0](torch.tensor(codes, dtype=torch.int64))]))
        hidden = theirs["model"](inputs_embeds=torch.cat(past)[None]).last_hidden_state[0]
        expected += theirs["head_code"][0](hidden[-len(codes) - 1 :])
    assert restarts or REAL
    assert_close("talker", logits, expected)


def test_the_talkers_penalty_is_vllm_omnis():
    name = "_apply_batched_repetition_penalty"
    theirs = getattr(lifted("minicpmo_4_5_omni_tts", name, _REPETITION_PENALTY_CHUNK_SIZE=16), name)
    generator = torch.Generator().manual_seed(0)
    logits, history = torch.randn(8, 9, generator=generator), torch.randint(-1, 7, (8, 16), generator=generator)
    expected = theirs(logits, [row[row >= 0] for row in history], penalty=1.05, window_size=talker.PENALTY_WINDOW)
    _penalise(logits, history, torch.full((8, 1), talker.SAMPLING.repetition_penalty), Penalty.EACH)
    torch.testing.assert_close(logits, expected)
