"""What is peculiar to sessions of Moshi and PersonaPlex."""

import io
import json
import os
import shutil
import tarfile
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
from harness import (
    COMMIT,
    assert_same,
    held,
    load,
    read,
    resources,
    run,
    run_together,
    send,
    sound,
    wait_until_idle,
    watching,
)
from huggingface_hub.errors import GatedRepoError
from moshi_files import write_archive, write_checkpoint
from safetensors.torch import load_file, save_file

import antiphon
from antiphon import Audio, ResponseEnd
from antiphon.cli import main

SHORT = {"instructions": "Hi"}


def frames(count, seed=0):
    return sound(count * 0.12, seed), 24_000


@pytest.fixture(scope="module")
def runtime():
    with load("personaplex", sessions=4, context_tokens=96) as runtime:
        yield runtime


@pytest.mark.parametrize("model", ["moshi", "personaplex"])
def test_n_frames_in_give_n_frames_out(model):
    with load(model) as runtime:
        for samples in (0, 1, 1919, 1920, 1921, 5 * 1920 + 7):
            result = run(runtime, (sound(1)[:samples], 24_000))
            assert [len(event.samples) for event in result.of(Audio)] == [1920] * -(-samples // 1920)


def test_a_frame_is_answered_before_the_next_is_sent(runtime):
    with runtime.open(**SHORT) as session:
        for _ in range(3):
            send(session, [frames(1)])
            assert len(read(session, Audio).audio) == 1920


def test_calls_join_and_leave_in_mid_batch(runtime):
    callers = [(frames(30 - 9 * seed, seed), SHORT | {"seed": seed, "voice": f"V{seed}"}) for seed in range(3)]
    sessions, sizes = [], set()
    for step in range(0, 40, 3):
        with held(runtime):
            if len(sessions) < len(callers):
                sessions.append(runtime.open(**callers[len(sessions)][1]))
            for number, (session, ((samples, rate), _)) in enumerate(zip(sessions, callers, strict=False)):
                if session.resumable:
                    piece = samples[(step - 3 * number) * 1920 :][: 3 * 1920]
                    session.send(piece, rate) if len(piece) else session.send(None)
        with watching(runtime) as waves:
            wait_until_idle(runtime)
        sizes |= {len(slots) for _, slots in waves}
    assert sizes == {1, 2, 3}
    for session, (audio, settings) in zip(sessions, callers, strict=True):
        assert_same(read(session), run(runtime, audio, **settings))


def test_a_shared_prompt_is_read_once_and_equals_a_private_one():
    with load("personaplex", sessions=3, context_tokens=192) as runtime, watching(runtime) as waves:
        burst = run_together(runtime, [([frames(80)], {})] * 3)  # so long that the prompt's pages leave the window
        free = runtime.stats().free_pages
        with runtime.open(), runtime.open():
            wait_until_idle(runtime)
            assert free - runtime.stats().free_pages == 8 + 2  # the full pages once, and the last for each
        for shared in (*burst[1:], run(runtime, frames(80))):
            assert_same(shared, burst[0])
    assert [stage.name for stage, _ in waves].count("thinker.prefill") == 1


def test_settings_and_seeds_belong_to_each_call(runtime):
    choices = [{}, {"seed": 1}, {"temperature": 0, "top_k": 1}, {"audio_temperature": 0.3, "audio_top_k": 5}]
    results = run_together(runtime, [([frames(8)], SHORT | settings) for settings in choices])
    assert len({result.audio.tobytes() for result in results}) == 4
    for result, settings in zip(results, choices, strict=True):
        assert_same(result, run(runtime, frames(8), **SHORT | settings))


@pytest.mark.parametrize("pinned", [False, True])
def test_pages_come_as_a_call_grows_and_go_as_they_leave_the_window(runtime, pinned):
    with runtime.open(seed=0, pin_prompt=pinned, **SHORT) as session:
        wait_until_idle(runtime)
        (table,), counts = session._core.pages.values(), []
        prompt = list(table.pages)
        for _ in range(12):
            send(session, [frames(16)])
            wait_until_idle(runtime)
            counts.append(len(table.pages))
        assert (table.pages[:3] == prompt) == pinned
    assert len(prompt) == 3
    assert counts == ([4, 5] + [6] * 10 if pinned else [4, 5, 6] + [7] * 9)


def test_a_pinned_prompt_changes_nothing_until_the_window_is_full(runtime):
    plain, pinned = (run(runtime, frames(90), pin_prompt=pin, **SHORT).audio for pin in (False, True))
    full = (95 - 44) * 1920
    np.testing.assert_array_equal(plain[:full], pinned[:full])
    assert not np.allclose(plain, pinned, atol=1e-3)


@pytest.mark.parametrize("seconds", [0.01, 0.08, 0.32, 0.33, 1.6, 1.61])
def test_max_seconds_reserves_less_and_never_too_little(runtime, seconds):
    with runtime.open(seed=0, max_seconds=seconds, **SHORT) as session:
        assert sum(resources(runtime)[-1]) <= 5
        send(session, [frames(40)])
        result = read(session)
    assert (result.done.reason, len(result.audio)) == ("max_seconds", round(seconds * 24_000))


@pytest.mark.parametrize(
    ("settings", "shared"),
    [({"max_seconds": 1}, 2), ({"pin_prompt": True}, 2), ({}, 0)],
    ids=["short", "pinned", "long"],
)
def test_a_prompt_is_reserved_once_unless_the_window_will_drop_it(runtime, settings, shared):
    pool = runtime._backend.model.kv.pool
    with runtime.open(seed=0, **settings, **SHORT) as first:
        alone = pool.reserved
        with runtime.open(seed=0, **settings, **SHORT) as second:
            assert pool.reserved == 2 * alone - shared
            results = []
            for session in (first, second):
                send(session, [frames(5), None])
                results.append(read(session))
    assert_same(*results)


def test_cancel_drops_only_what_is_unread_and_the_call_goes_on(runtime):
    whole = run(runtime, frames(10), **SHORT).audio
    samples, rate = frames(10)
    with runtime.open(seed=0, **SHORT) as session:
        session.send(samples[: 6 * 1920], rate)
        first = read(session, Audio)
        wait_until_idle(runtime)
        session.cancel()
        session.cancel()
        assert read(session, ResponseEnd).events == [ResponseEnd("cancelled")]
        send(session, [(samples[6 * 1920 :], rate), None])
        rest = read(session)
    assert rest.ends == ["complete"]
    np.testing.assert_array_equal(np.append(first.audio, rest.audio), np.append(whole[:1920], whole[6 * 1920 :]))


def test_a_commit_pads_its_frame_and_ends_a_response(runtime):
    result = run(runtime, frames(1.5), COMMIT, frames(1), **SHORT)
    assert (len(result.audio), result.ends) == (3 * 1920, ["complete"] * 2)


def test_a_live_caller_that_stalls_hears_the_model_finish(runtime, monkeypatch):
    words = iter(["One", " two", "", " three"])
    monkeypatch.setattr(runtime._backend.model.pieces, "decoder", lambda: lambda _: next(words, ""))
    monkeypatch.setattr("antiphon.model_defs.moshi.call.PAUSE_FRAMES", 3)
    with runtime.open(live=True, **SHORT) as session:
        send(session, [frames(1)])
        texts = "".join(read(session, Audio).text for _ in range(4 + 3))
        wait_until_idle(runtime)
        assert not runtime._backend.engine.scheduler._alarms
        session.send(None)
        assert (texts, len(read(session).audio)) == ("One two three", 0)


def test_user_text_is_refused_by_name(runtime):
    with pytest.raises(antiphon.Unsupported, match="text"):
        runtime.open(text="Hello")
    with runtime.open(**SHORT) as session, pytest.raises(antiphon.Unsupported, match="no text"):
        session.send("Hello")
    with load("moshi") as moshi, pytest.raises(antiphon.Unsupported, match="instructions, pin_prompt"):
        moshi.open(instructions="Hi", pin_prompt=True)
    with pytest.raises(antiphon.ContextFull, match="instructions"):
        runtime.open(instructions="a" * 50)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("personaplex"), personaplex=True)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def natf2(folder):
    with tarfile.open(folder / "voices.tgz") as archive:
        return archive.extractfile("voices/NATF2.pt").read()


def saved(**contents):
    torch.save(contents, file := io.BytesIO())
    return file.getvalue()


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_voices_by_name_by_saved_file_and_by_recording(original, tmp_path):
    (tmp_path / "mine.pt").write_bytes(natf2(original))
    for name, level in (("loud.flac", 1), ("quiet.flac", 0.25)):
        soundfile.write(tmp_path / name, np.round(sound(1) * 64) / 64 * level, 16_000)
    with load("personaplex", original) as runtime:
        voices = [None, "NATF2", tmp_path / "mine.pt", "VARM0", tmp_path / "loud.flac", str(tmp_path / "quiet.flac")]
        audio = [run(runtime, frames(4), voice=voice).audio.tobytes() for voice in voices]
        assert [audio.index(each) for each in audio] == [0, 0, 0, 3, 4, 4]
        with pytest.raises(antiphon.Unsupported, match="NATF2, VARM0"):
            runtime.open(voice="NATF9")
        with pytest.raises(antiphon.InvalidInput, match="too quiet"):
            runtime.open(voice=(sound(1) * 1e-5, 16_000))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (saved(embeddings=Payload()), "never built"),
        (saved(embeddings=torch.zeros(3, 256)), "lacks 'cache'"),
        (saved(embeddings=torch.zeros(3, 9), cache=torch.zeros(1, 17, 4)), "256 wide"),
        (saved(embeddings=torch.zeros(3, 256), cache=torch.full((1, 17, 4), 10**6)), "out of range"),
        (saved(embeddings=torch.full((3, 256), torch.nan), cache=torch.zeros(1, 17, 4)), "not finite"),
        (b"words", "bad.pt"),
    ],
    ids=range(6),
)
def test_a_bad_saved_voice_is_named_and_runs_no_code(runtime, tmp_path, monkeypatch, data, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runtime._backend.model.voices, "_width", 256)
    (tmp_path / "bad.pt").write_bytes(data)
    with pytest.raises(antiphon.InvalidInput, match=cause):
        runtime.open(voice="bad.pt")
    assert os.listdir() == ["bad.pt"]


def test_an_archive_is_never_unpacked(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    write_archive(folder, {"../NATF2.pt": natf2(folder), str(tmp_path / "stray"): b"x", "voices/._NATF2.pt": b"x"})
    before = sorted(tmp_path.rglob("*"))
    with load("personaplex", folder) as runtime:
        assert len(run(runtime, frames(1)).audio) == 1920
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: tensors.pop("depformer.layers.1.gating.7.linear_in.weight"), "lacks .*gating.7.linear_in"),
        (lambda tensors: tensors.update({"extra_heads.0.weight": torch.zeros(1)}), "does not use: extra_heads"),
        (lambda tensors: tensors.update({"emb.3.weight": torch.zeros(2048, 256)}), r"emb.3.weight .* \[2048, 256\]"),
    ],
)
def test_a_wrong_tensor_is_named(folder, damage, cause):
    damage(tensors := {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()})
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(antiphon.WeightsError, match=cause):
        load("personaplex", folder)


def test_a_gated_checkpoint_says_what_to_do():
    refusal = GatedRepoError("401", response=mock.MagicMock(headers={}))
    with (
        mock.patch("huggingface_hub.try_to_load_from_cache", return_value=None),
        mock.patch("huggingface_hub.hf_hub_download", side_effect=refusal),
        pytest.raises(antiphon.WeightsError, match=r"accept its terms at \S+/nvidia/personaplex-7b-v1.*HF_TOKEN"),
    ):
        antiphon.Runtime("personaplex")


def test_talk_appends_a_tail(tmp_path, capsys):
    soundfile.write(question := str(tmp_path / "in.wav"), sound(0.8), 16_000)
    common = ["--weights", "tiny", "--json", "-o", str(tmp_path / "out.wav")]
    for flags, seconds in ((["--model", "moshi"], 10.8), (["--model", "personaplex", "--tail", "0"], 0.8)):
        assert main(["talk", question, *flags, *common, "--kv-cache", "fp8"]) == 0
        assert json.loads(capsys.readouterr().out)["audio_seconds"] == seconds
    for arguments, cause in (([question, "--tail", "2"], "--tail"), (["--text", "Hi", "--model", "moshi"], "--text")):
        assert main(["talk", *arguments, *common]) == 1
        assert cause in capsys.readouterr().err
