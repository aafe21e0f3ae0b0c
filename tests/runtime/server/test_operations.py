"""Starting, watching, draining and losing a server."""

import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import psutil
import pytest
from calling import calling, dial, duplex
from harness import PATIENCE, sound, wait_for
from scripted import FATAL, HANGS, scripted
from serving import tiny

from antiphon.cli import main
from antiphon.profiling.benchmarks import serve_bench


def test_a_server_is_healthy_once_warm_reports_its_calls_and_drains_them():
    with tiny("cascade", "--limit", "drain_seconds=2", ready=False) as server:
        engine = server.engine
        engine.suspend()
        assert (server.http.get("/health").status_code, server.http.get("/v1/models").status_code) == (503, 503)
        with dial(server) as early:
            assert early.error()["code"] == "unavailable"
        engine.resume()
        wait_for(lambda: server.http.get("/health").status_code == 200)
        (model,) = server.http.get("/v1/models").json()["data"]
        assert (model["id"], model["object"], model["kind"], model["generated"]) == ("cascade", "model", "turn", True)
        for process in (psutil.Process(server.process.pid), *server.workers):
            assert not any("torch" in mapped.path for mapped in process.memory_maps())

        empty = server.metrics()
        with calling(server) as leaving, duplex(server, hang_up=False) as staying:
            leaving.ask("A secret.")
            metrics = server.metrics()
            assert (metrics["antiphon_sessions"], metrics["antiphon_first_audio_seconds_count"]) == (2, 1)
            assert metrics["antiphon_pages_free"] < empty["antiphon_pages_free"]
            assert metrics["antiphon_tick_seconds_count:thinker"] > 0
            assert metrics["antiphon_refusals_total:unavailable"] == 2

            engine.send_signal(signal.SIGTERM)  # as a service manager sends it to the whole group
            server.process.terminate()
            server.logged("draining 2 sessions")
            assert server.http.get("/health").json() == {"status": "draining"}
            with dial(server) as late:
                assert late.error()["code"] == "unavailable"
            staying.append(sound(1))  # still speaking when the wait is over
            last = staying.rest()
        assert last.audio
        assert last.types[-3:] == ["response.done", "error", "session.closed"]
        assert server.exit_status() == 0
        assert not engine.is_running()
    assert len([line for line in server.lines if "session=" in line]) == 2
    assert "secret" not in server.log
    assert "route=realtime" in server.log


@pytest.mark.parametrize("death", ["process", "thread"])
def test_if_the_engine_dies_every_client_is_told_and_the_server_fails(death):
    with scripted("cascade") as server:
        with calling(server) as one, duplex(server, hang_up=False) as other:
            if death == "process":
                server.engine.kill()
            else:
                one.tell(FATAL)
                one.send("response.create")
            for caller in (one, other):
                assert "the engine has stopped" in caller.rest().of("error")[0]["error"]["message"]
        assert (server.exit_status(), one.websocket.close_code) == (1, 1011)
        assert server.lines[-1] == "antiphon: the engine has stopped\n"
        server.lines[:] = [line for line in server.lines if death == "process"]  # its own traceback is wanted


@pytest.mark.parametrize("hang", ["process", "thread"])
def test_if_the_engine_hangs_health_fails_every_client_is_told_and_the_server_fails(hang):
    with scripted("cascade", "--limit=hang_seconds=4") as server:
        with calling(server) as one, duplex(server, hang_up=False) as other:
            engine = server.engine
            if hang == "process":
                engine.suspend()
                assert "process_open_fds" in server.http.get("/metrics").text
            else:
                one.tell(HANGS)
                one.send("response.create")
            for caller in (one, other):
                assert "made no progress" in caller.error()["message"]
            with suppress(httpx.TransportError):  # it may have exited already
                assert server.http.get("/health").json() == {"status": "failed"}
        assert (server.exit_status(), engine.is_running()) == (1, False)
        assert "hang_seconds" in server.lines[-1]


def test_an_idle_engine_and_a_pause_of_the_whole_server_are_no_hang():
    with tiny("piper", "--limit=hang_seconds=1.5") as server:
        processes = [psutil.Process(server.process.pid), server.engine, *server.workers]
        for change in (psutil.Process.suspend, psutil.Process.resume):
            list(map(change, processes))
            time.sleep(2.5)
        assert server.http.get("/health").status_code == 200


def test_an_engine_does_not_outlive_its_server():
    with tiny("piper", ready=False) as server:
        engine = server.engine
        server.process.kill()
        wait_for(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)


def test_a_model_that_does_not_load_is_one_line_and_a_failure(tmp_path):
    command = [sys.executable, "-m", "antiphon.serve", "--model", "piper", "--weights", tmp_path, "--port", "0"]
    failed = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, cwd=tmp_path)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)
    assert failed.stderr.splitlines()[-1].startswith("antiphon: there is no Piper voice")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "--allow-unauthenticated"),
        (["--host", ""], "--allow-unauthenticated"),
        (["--api-key", ""], "not empty"),
        (["--limit", "callers=3"], "there is no limit 'callers'"),
        (["--limit", "sessions"], "as in sessions=8"),
        (["--limit", "nesting=0.5"], "limit nesting must be a whole number"),
        (["--ray-address", "auto"], "needs --replicas"),
        (["--tls-key", "key.pem"], "needs --tls-cert"),
        (["--tls-cert", "missing.pem"], "cannot use missing.pem for TLS"),
        (["--tls-cert", __file__], "must be a PEM certificate"),
        (["--ice-server", "example.com"], "--ice-server must be like"),
        ([], "Address already in use"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_served(flags, cause, capsys, monkeypatch):
    monkeypatch.delenv("ANTIPHON_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1]), *flags]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("model", ["personaplex", pytest.param("cascade", marks=pytest.mark.full)])
def test_a_short_soak(model, capsys):
    assert main(["bench", "soak", "--model", model, "--seconds", "8", "--device", "cpu", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert {"resumed", "realtime", "live", "transcription"} < {row["callers"] for row in rows if row.get("calls")}


@pytest.mark.full
def test_the_benchmark_times_both_sides_and_each_servers_cpu():
    first, every, *servers = serve_bench.run(None, crowds=(20,), rounds=1, seconds=1.5)
    assert 0 < first["samples"] < every["samples"]
    assert every["added_p99_ms"] == pytest.approx(every["server_p99_ms"] - every["library_p99_ms"])
    assert {"bare echo", "direct", "two replicas"} <= {row["server"] for row in servers if row["all_us"] > 0}
