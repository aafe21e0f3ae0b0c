import json
import random
import string
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import torch

import antiphon
from antiphon.cli import main
from antiphon.model_defs.base.model import Model
from antiphon.model_defs.registry import MODELS, find_model
from antiphon.modeling import Settings
from antiphon.profiling.benchmarks import host_bench
from antiphon.profiling.benchmarks.seed_tts import main as seed_tts
from antiphon.profiling.benchmarks.seed_tts.session import INSTRUCTIONS, Answer
from antiphon.profiling.benchmarks.seed_tts.targets import read_targets
from antiphon.profiling.benchmarks.seed_tts.wer import Recogniser, error_rate
from antiphon.scheduler.session import Kind

LIST = "speech/seed-tts-en.lst"
LISTENERS = ["mimi", "moshi", "personaplex", "voicechat"]


class ReaderSettings(Settings):
    text: str | None = None
    instructions: str | None = None
    voice: object = None


class Reader(Model):
    """A cloning model whose target's first word says how it behaves. It answers only once it has heard silence."""

    kind = Kind.TURN
    settings_type = ReaderSettings
    live_per_core = 4
    clones = True
    output_rate = 8000
    stages = ()

    def __init__(self, setup):
        type(self).setup, type(self).opened = setup, []

    def plan(self, options):
        self.opened.append(options)
        return self.session_plan(options, partial(self._converse, options.text))

    async def _converse(self, text, s):
        seeded = await s.request()
        silence = await s.receive(await s.request())
        assert not silence.any()
        await s.respond(seeded, self._answer(s, text))

    async def _answer(self, s, text):
        way = text.split()[0]
        if way == "empty":
            return antiphon.Reason.EMPTY
        await s.until(lambda: way != "silent")
        await s.emit(antiphon.Text(text))
        if way != "mute":
            await s.speak(np.full(4000, 0.25, np.float32), self.output_rate)
        if way == "broken":
            raise ZeroDivisionError("a fault in the model")
        await s.until(lambda: way != "endless")
        return antiphon.Reason.CAPPED if way == "capped" else antiphon.Reason.COMPLETE


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs the command with Reader, in tmp_path. Returns its status, its report and its standard error."""
    monkeypatch.setitem(MODELS, "reader", f"{__name__}:Reader")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(["bench", "seed-tts", "--model", "reader", "--warmups", "0", "--json", *map(str, arguments)])
        printed = capsys.readouterr()
        return status, printed.out and json.loads(printed.out), printed.err

    return run


def write_list(path, *texts):
    """Target n has a prompt clip of n + 1 seconds."""
    (path.parent / "prompt-wavs").mkdir(parents=True, exist_ok=True)
    for number in range(len(texts)):
        soundfile.write(path.parent / f"prompt-wavs/p{number}.wav", np.full(8000 * (number + 1), 0.1), 8000)
    path.write_text("".join(f"t{n}|Prompt.|prompt-wavs/p{n}.wav|{text}\n" for n, text in enumerate(texts)), "utf-8")
    return path


def opened():
    return [(options.text, options.seed) for options in Reader.opened]


def test_the_defaults_are_two_warm_ups_then_the_first_four_targets(bench, tmp_path, capsys):
    write_list(tmp_path / "data/en/meta.lst", *"abcde")
    assert main(["bench", "seed-tts", "data", "--model", "reader", "--weights", "tiny"]) == 0
    assert opened() == [(text, 0) for text in "aaabcd"]
    assert [len(options.voice.samples) // 8000 for options in Reader.opened] == [1, 1, 1, 2, 3, 4]
    assert {(options.instructions, options.live) for options in Reader.opened} == {(INSTRUCTIONS, True)}
    assert Reader.setup.limits.sessions == 1

    report = json.loads((tmp_path / "seed-tts/report.json").read_text())
    assert [report["summary"][key] for key in ("targets", "completed", "failed", "wer")] == [4, 4, 0, None]
    for row in report["rows"]:
        assert soundfile.read(tmp_path / "seed-tts" / row["audio"])[0] == pytest.approx(np.full(4000, 0.25), abs=1e-4)
        assert 0 < row["first_text_ms"] <= row["first_audio_ms"]
        assert row["real_time_factor"] == pytest.approx(row["first_audio_ms"] / 500)
    printed = capsys.readouterr().out
    assert "WER is not measured: the weights are generated" in printed
    assert "prompt clip as its voice" in printed


def test_the_flags_choose_language_order_count_runs_and_concurrency(bench, tmp_path):
    texts = "一二三四五六"
    write_list(tmp_path / "data/zh/meta.lst", *texts)
    flags = ["data", "--weights", "tiny", "--language", "zh", "--shuffle", "--seed", 3, "--count", 0, "-o", "out/here"]
    status, report, _ = bench(*flags, "--runs", 2, "--concurrency", 4)
    order = [row["text"] for row in report["rows"]]
    assert (status, Reader.setup.limits.sessions) == (0, 4)
    assert order[:6] == order[6:] != list(texts)
    assert sorted(opened()) == sorted((text, seed) for text in texts for seed in (3, 4))
    assert len(list(tmp_path.glob("out/here/*.wav"))) == len(list(tmp_path.glob("out/here/run-2/*.wav"))) == 6
    assert [row["text"] for row in bench(*flags, "--count", 2)[1]["rows"]] == order[:2]
    assert bench("data/zh", "--weights", "tiny", "--count", 1)[1]["settings"]["language"] == "zh"


def test_each_way_to_end_is_reported_and_a_failure_sets_the_status(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(seed_tts, "Recogniser", lambda *_: lambda path: "fine it is")
    ways = ["empty", "Fine, it is!", "capped it is not", "silent", "mute", "endless", "broken", "unreadable"]
    path = write_list(tmp_path / "meta.lst", *ways)
    (tmp_path / "prompt-wavs/p7.wav").write_text("not audio")
    (tmp_path / "seed-tts").mkdir()
    (tmp_path / "seed-tts/t0.wav").write_text("from an earlier benchmark")
    status, report, errors = bench(path, "--count", 0, "--timeout", 3, "--concurrency", 8)
    rows, summary = report["rows"], report["summary"]
    assert status == 1
    assert "6 of 8 targets failed; the first is t0: it never started" in errors
    assert [row["status"] for row in rows] == ["failed", "complete", "capped", *["failed"] * 5]
    causes = ["never started within 3 s", "no audio", "did not end within 3 s", "a fault in the model", "cannot read"]
    assert [cause in row["failure"] for cause, row in zip(causes, rows[3:], strict=True)] == [True] * 5
    assert [summary[key] for key in ("completed", "capped", "failed", "wer")] == [2, 1, 6, (0 + 2 / 4) / 2]
    assert sorted(path.stem for path in tmp_path.glob("seed-tts/*.wav")) == ["t1", "t2", "t5", "t6"]


def test_a_player_runs_dry_only_when_a_chunk_comes_after_all_before_it_have_played():
    second = antiphon.Audio(np.zeros(100, np.float32), 100)
    answer = Answer(audio=[(arrival, second) for arrival in (5.0, 5.1, 7.0, 8.5, 9.4, 12.5)])
    assert answer.stalls == [0.5, 2.0]
    assert answer.audio_seconds == 6


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_as_people_save_it(tmp_path, encoding):
    (tmp_path / "wavs").mkdir()
    for name in ("wavs/listed.wav", "listed.wav", "beside.wav"):
        (tmp_path / name).touch()
    rows = [" a |x|wavs/listed.wav| One. |extra|more", "", "  ", "b||gone/beside.wav|二", r"c|x|wavs\listed.wav|Three"]
    (tmp_path / "meta.lst").write_bytes("\r\n".join(rows).encode(encoding))
    assert [(t.id, t.line, t.clip.relative_to(tmp_path), t.text) for t in read_targets(tmp_path / "meta.lst")] == [
        ("a", 1, Path("wavs/listed.wav"), "One."),
        ("b", 4, Path("beside.wav"), "二"),
        ("c", 5, Path("wavs/listed.wav"), "Three"),
    ]


def test_every_id_gets_a_file_of_its_own_inside_the_output_folder(bench, tmp_path):
    path = write_list(tmp_path / "data/meta.lst", "a")
    ids = ["../up", str(tmp_path / "absolute"), "..", "same", "Same", "same", "长" * 300]
    path.write_text("".join(f"{name}|x|prompt-wavs/p0.wav|a\n" for name in ids), "utf-8")
    status, report, _ = bench(path, "--weights", "tiny", "--count", 0, "-o", "out")
    assert status == 0
    assert [row["id"] for row in report["rows"]] == ids
    assert len({file.name.lower() for file in tmp_path.glob("out/*.wav")}) == len(ids)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["data", "out"]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"a|x|p0.wav|One\n\nb|only two", [], "line 3: expected id|prompt"),
        (b"a|x|p0.wav| ", [], "line 1: the text to speak is empty"),
        (b"|x|p0.wav|One", [], "line 1: the id is empty"),
        (b"RIFF\x24\0\0\0WAVEfmt \x10\0\0\0\x01\0\x01\0", [], "binary data"),
        (b"\n\n", [], "lists no targets"),
        (b"a|x|p0.wav|One\nb|x|gone.wav|Two", [], "line 2: the prompt clip is not at"),
        (b"p0|x|p0.wav|One", ["-o", "prompt-wavs"], "is a prompt clip, and an answer would replace it"),
        (b"a|x|p0.wav|One", ["-o", "prompt-wavs/p0.wav"], "cannot make the folder"),
        (b"a|x|p0.wav|One", ["--model", "nothing"], "there is no model 'nothing'"),
        (None, [], "has neither en/meta.lst nor meta.lst"),
    ],
)
def test_bad_input_is_named_before_a_model_is_loaded(bench, tmp_path, monkeypatch, content, flags, message):
    monkeypatch.setattr(Reader, "__init__", None)
    write_list(tmp_path / "other.lst", "a")
    if content:
        (tmp_path / "prompt-wavs/meta.lst").write_bytes(content)
    status, report, errors = bench("prompt-wavs", *flags)
    assert (status, report) == (1, "")
    assert message in errors


@pytest.mark.parametrize("flags", [["--runs", "0"], ["--count", "-1"], ["--seed", "x"], ["--language", "fr"]])
def test_a_bad_flag_is_a_usage_error(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "seed-tts", "data", *flags])
    assert flags[0] in capsys.readouterr().err


@pytest.mark.parametrize("words", ["--json --device cpu host", "--json host --device cpu", "host --device cpu --json"])
def test_flags_go_before_or_after_a_benchmarks_name(words, monkeypatch, capsys):
    monkeypatch.setattr(host_bench, "run", lambda device: [{"device": str(device)}])
    assert main(["bench", *words.split()]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == [{"device": "cpu"}]
    assert main(["bench", *words.replace("cpu", "abacus").split()]) == 1


@pytest.mark.parametrize(
    ("truth", "heard", "language", "rate"),
    [
        ("It's a well-known “fact”, Bob.", "it's a wellknown fact bob", "en", 0),
        ("It's five.", "Its 5", "en", 1),
        ("Go.", "go on and on", "en", 3),
        ("One two", "", "en", 1),
        ("今天\uff0c天气很好。", "今天 天汽很好\uff5e", "zh", 1 / 6),
        (string.punctuation.replace("'", "") + " a", "a", "en", 0),
    ],
)
def test_normalisation(truth, heard, language, rate):
    assert error_rate(truth, heard, language) == rate


def test_the_edit_distance_is_jiwers():
    draw = random.Random(0)
    for _ in range(200):
        truth, heard = (" ".join(draw.choices("abc", k=draw.randint(1, 9))) for _ in range(2))
        assert error_rate(truth, heard, "en") == pytest.approx(jiwer.wer(truth, heard))


@pytest.mark.parametrize("model", LISTENERS)
def test_a_model_that_takes_no_text_is_refused_before_anything_is_read(bench, tmp_path, model):
    status, _, errors = bench(tmp_path / "absent.lst", "--model", model)
    assert status == 1
    assert f"{model} only listens" in errors


@pytest.mark.parametrize("model", [model for model in MODELS if model not in LISTENERS])
def test_every_model_that_takes_text_completes_four_of_four_on_tiny_weights(bench, shared, monkeypatch, model):
    monkeypatch.setattr(seed_tts, "Recogniser", None)
    status, report, _ = bench(shared / LIST, "--model", model, "--weights", "tiny")
    assert (status, report["summary"]["completed"], report["summary"]["wer"]) == (0, 4, None)
    assert ("cannot clone" in report["notes"][0]) != find_model(model).clones


@pytest.mark.full
def test_piper_gets_a_real_error_rate(bench, shared):
    status, report, _ = bench(shared / LIST, "--model", "piper", "--device", "cpu")
    assert status == 0
    assert report["summary"]["wer"] < 0.2
    assert "openai/whisper-base" in report["notes"][1]


@pytest.mark.full
def test_the_recogniser_hears_past_thirty_seconds_and_keeps_its_prompt_out(shared, tmp_path):
    speech, rate = soundfile.read(shared / "speech/jfk.flac")
    soundfile.write(tmp_path / "long.wav", np.concatenate([speech, np.zeros_like(speech), speech, speech]), rate)
    english, chinese = (Recogniser("openai/whisper-base", language, torch.device("cpu")) for language in ("en", "zh"))
    assert english(tmp_path / "long.wav").lower().count("fellow americans") == 3
    heard = chinese(shared / "speech/what_time_is_it.wav")
    assert heard
    assert "普通话" not in heard
