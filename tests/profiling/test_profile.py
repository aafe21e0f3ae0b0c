"""`antiphon profile`. minicpm-o.sql is from a real report of `antiphon profile`: see its first lines."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from calling import duplex
from serving import Server

import antiphon
from antiphon.cli import main
from antiphon.profiling import plots
from antiphon.profiling.trace import profiler, traces

needs_nsys = pytest.mark.skipif(not shutil.which("nsys"), reason="Nsight Systems is not installed")


def database(path, script):
    with closing(sqlite3.connect(path)) as report:
        report.executescript(script)
    return path


@pytest.fixture
def report(tmp_path):
    return database(tmp_path / "a report?.sqlite", Path(__file__).with_name("minicpm-o.sql").read_text())


def by(rows, key):
    return {row[key]: row for row in rows if key in row}


def test_a_real_report_is_read(report):
    names = ["thinker", "talker", "token2wav.vocoder", "absent"]
    rows = traces.summary(traces.read_nsys(report, names), names)
    query = """SELECT count(*), sum(end - start) / 1e6, avg(int64Value), max(int64Value)
               FROM NVTX_EVENTS JOIN StringIds ON textId = id WHERE value = ?"""
    with closing(sqlite3.connect(report)) as raw:
        for name in names[:3]:
            row = by(rows, "stage")[name]
            figures = row["count"], row["total_ms"], row["mean_batch"], row["max_batch"]
            assert figures == pytest.approx(raw.execute(query, [name]).fetchone())
    assert by(rows, "stage")["talker"]["max_batch"] == 2
    assert (by(rows, "stage")["absent"]["count"], by(rows, "stage")["absent"]["p50_ms"]) == (0, None)
    assert sum(row["percent"] for row in rows) == pytest.approx(100)
    assert not by(rows, "kernel")


def test_kernels_belong_to_the_stage_that_launched_them(tmp_path):
    """Made up, in the tables that Nsight Systems' own reports read. Times are in ms."""
    script = """
        CREATE TABLE StringIds (id, value);
        INSERT INTO StringIds VALUES (1, 'gemm'), (2, 'norm');
        CREATE TABLE NVTX_EVENTS (text, textId, start, end, int64Value, uint64Value);
        INSERT INTO NVTX_EVENTS (text, start, end, int64Value) VALUES ('tick', 1, 2, 64), ('load', 100, 200, NULL),
            ('step', 110, 115, NULL), ('tick', 111, 113, 8), ('step', 115, 160, NULL), ('wait', 116, 150, NULL);
        CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (correlationId, start);
        INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (7, 112), (8, 114);
        CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (shortName, start, end, correlationId);
        INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL
            VALUES (1, 3, 50, 1), (1, 113, 133, 7), (2, 130, 140, 7), (2, 145, 148, 8);
        UPDATE NVTX_EVENTS SET start = start * 1000000, end = end * 1000000;
        UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET start = start * 1000000, end = end * 1000000;
        UPDATE CUPTI_ACTIVITY_KIND_RUNTIME SET start = start * 1000000;
    """
    trace = traces.read_nsys(database(tmp_path / "report.sqlite", script), ["tick"])
    tick, gaps, waiting, between, gemm, norm, device = traces.summary(trace, ["tick"])
    assert (tick["count"], tick["max_batch"], tick["device_ms"]) == (1, 8, pytest.approx(30))
    assert [row["total_ms"] for row in (gaps, waiting, between, gemm, norm)] == pytest.approx([14, 34, 50, 20, 13])
    assert (gemm["kernel"], device) == ("gemm", {"kernels": 3, "device_idle_percent": pytest.approx(70)})
    plots.timeline(trace, "$a_b^$", tmp_path / "timeline.png")
    assert (tmp_path / "timeline.png").stat().st_size


def test_a_file_that_is_no_report_is_refused_by_name(tmp_path):
    (tmp_path / "text").write_text("not a database, " * 20)
    with pytest.raises(antiphon.InvalidInput, match=r"cannot read .*text"):
        traces.read_nsys(tmp_path / "text", [])
    with pytest.raises(antiphon.InvalidInput, match="no range named 'load'"):
        traces.read_nsys(database(tmp_path / "empty", "CREATE TABLE other (a)"), [])


def profile(folder, capsys, *flags):
    assert main(["profile", "--weights", "tiny", "--json", "-o", str(folder), *flags]) == 0
    printed = capsys.readouterr()
    assert (folder / "timeline.png").read_bytes().startswith(b"\x89PNG")
    return by(json.loads(printed.out)["rows"], "stage"), printed.err


def test_without_nsys_it_says_so_and_writes_torchs_trace(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    stages, said = profile(tmp_path, capsys, "--model", "piper", "--seconds", "1")
    assert "nsys is not at hand" in said
    assert {name: row["max_batch"] for name, row in stages.items()} == {
        f"voice.{part}": 1 for part in ("text", "flow", "vocoder")
    }
    assert any(
        event.get("cat") == "cpu_op" for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--nsys", "absent"], "'absent' is not a program"),
        (["--nsys", "false"], "status 1"),
        (["--model", "x"], "no model"),
    ],
)
def test_a_failure_is_one_line_and_keeps_the_last_report(flags, cause, tmp_path, capsys):
    (tmp_path / "report.nsys-rep").write_text("old")
    assert main(["profile", "-o", str(tmp_path), *flags]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_nsys_is_passed_over_where_nothing_would_give_it_ranges(monkeypatch):
    monkeypatch.setattr(profiler, "find_spec", lambda name: None)
    monkeypatch.setattr(profiler.torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert profiler.find_nsys(None) is None
    with pytest.raises(antiphon.Unsupported, match="`nvtx` package"):
        profiler.find_nsys("nsys")


@pytest.mark.full
@needs_nsys
@pytest.mark.parametrize("flags", [["--model", "cascade"], ["--model", "minicpm-o", "--call-seconds", "60"]])
def test_a_real_report_has_a_range_for_every_stage(flags, tmp_path, capsys):
    stages, _ = profile(folder := tmp_path / "100%p of it", capsys, "--sessions", "2", *flags)
    assert (folder / "report.nsys-rep").stat().st_size
    assert "thinker" in stages
    assert [name for name, row in stages.items() if not row["count"]] == []


@pytest.mark.full
@needs_nsys
def test_nsys_around_the_server_shows_the_ranges(tmp_path):
    nsys = ["nsys", "profile", "-t", "nvtx", "-s", "none", "--cpuctxsw=none", "--export=sqlite", "-o", "report"]
    serve = [sys.executable, "-m", "antiphon", "serve", "--model", "minicpm-o", "--weights", "tiny", "--port", "0"]
    with subprocess.Popen([*nsys, *serve], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process)
            server.logged("serving ")
            with duplex(server, initial_user_text="Hello") as caller:
                caller.until("response.done")
        finally:
            for child in psutil.Process(process.pid).children(recursive=True):
                if child.cmdline()[1:4] == serve[1:4]:
                    child.send_signal(signal.SIGTERM)
            process.wait()
    with closing(sqlite3.connect(tmp_path / "report.sqlite")) as report:
        query = "SELECT coalesce(text, value) FROM NVTX_EVENTS LEFT JOIN StringIds ON textId = id"
        assert {"step", "thinker", "talker"} <= {name for (name,) in report.execute(query)}
