"""Several worker processes on one port, and TLS."""

import asyncio
import gc
import signal
import ssl
import weakref
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest
from calling import DUPLEX, calling, dial, duplex
from harness import sound, wait_for
from serving import certificate, tiny
from websockets.exceptions import InvalidStatus

from antiphon.server import supervisor
from antiphon.server import worker as worker_process


@pytest.fixture(scope="module")
def server():
    with tiny("mimi", "--workers=2", "--limit=sessions=6", "--limit=connections=8") as server:
        yield server


def holder(server, caller):
    port = caller.websocket.socket.getsockname()[1]
    (worker,) = (w for w in server.workers if any(c.raddr and c.raddr.port == port for c in w.net_connections()))
    return worker


def echoes(caller):
    caller.append(sound(0.24))
    caller.send("input_audio_buffer.commit")
    return bool(caller.until("response.done").audio)


def on_each_worker(server, stack, call=calling):
    """A suspended worker cannot accept, so the other does."""
    callers = []
    for other in reversed(server.workers):
        other.suspend()
        try:
            callers.append(stack.enter_context(call(server)))
        finally:
            other.resume()
    assert [holder(server, caller) for caller in callers] == server.workers
    return callers


def test_limits_and_metrics_count_over_all_workers(server):
    opened = server.metrics().get("antiphon_sessions_opened_total:realtime", 0)
    with ExitStack() as stack:
        callers = [*on_each_worker(server, stack), *(stack.enter_context(calling(server)) for _ in range(4))]
        assert all(map(echoes, callers))
        metrics = server.metrics()
        assert (metrics["antiphon_sessions"], metrics["antiphon_sessions_opened_total:realtime"]) == (6, opened + 6)
        assert metrics["antiphon_first_audio_seconds_count"] >= 6
        for _ in range(2):
            stack.enter_context(dial(server, DUPLEX))
        with pytest.raises(InvalidStatus, match="503"):
            stack.enter_context(dial(server, DUPLEX))
    server.wait_until_empty()


def test_a_call_resumes_on_another_worker(server):
    with ExitStack() as stack:
        first = stack.enter_context(duplex(server, hang_up=False))
        created, own = first.events.of("session.created")[0], holder(server, first)
        assert echoes(first)
        first.vanish()
        own.suspend()
        try:
            second = stack.enter_context(dial(server, DUPLEX))
        finally:
            own.resume()
        assert holder(server, second) != own
        keys = {name: created[name] for name in ("session_id", "resume_token")}
        second.send("session.resume", **keys, last_received_server_event_seq=2)
        assert second.until("response.done")[1:] == first.events[2:]
        assert echoes(second)
        second.send("session.close")
        assert (second.rest().types[-1], second.websocket.close_code) == ("session.closed", 1000)
    server.wait_until_empty()


def test_a_worker_that_dies_takes_only_its_own_calls_and_is_replaced(server):
    with ExitStack() as stack:
        lost, kept = on_each_worker(server, stack)
        (victim := holder(server, lost)).kill()
        wait_for(lambda: len(server.workers) == 2 and victim not in server.workers)
        (victim := (set(server.workers) - {holder(server, kept)}).pop()).kill()  # as it starts
        lost.rest()
        assert echoes(kept)
        wait_for(lambda: len(server.workers) == 2 and victim not in server.workers)
        wait_for(lambda: server.metrics()["antiphon_sessions"] == 1)
        (replacement,) = set(server.workers) - {holder(server, kept)}
        holder(server, kept).suspend()
        try:
            wait_for(lambda: httpx.get(f"{server.url}/health", trust_env=False, timeout=None).status_code == 200)
            with calling(server) as new:
                assert (holder(server, new), echoes(new)) == (replacement, True)
        finally:
            holder(server, kept).resume()


def test_a_drain_waits_for_the_calls_of_every_worker():
    with tiny("mimi", "--workers=2", "--limit=sessions=2", "--limit=drain_seconds=60") as server, ExitStack() as stack:
        first, last = on_each_worker(server, stack)
        for process in (*server.workers, server.engine):  # as a service manager signals the whole group
            process.send_signal(signal.SIGTERM)
        server.process.terminate()
        server.logged("draining 2 sessions")
        first.websocket.close()
        wait_for(lambda: server.metrics()["antiphon_sessions"] == 1)
        assert {httpx.get(f"{server.url}/health", trust_env=False).json()["status"] for _ in range(4)} == {"draining"}
        assert echoes(last)
        stack.close()
        assert server.exit_status() == 0


@pytest.mark.parametrize(
    ("cores", "calls", "workers"), [(2, 450, 1), (16, 4, 1), (16, 450, 3), (72, 1000, 7), (4, 1000, 2)]
)
def test_the_default_number_of_workers(monkeypatch, cores, calls, workers):
    monkeypatch.setattr(supervisor.os, "sched_getaffinity", lambda _: range(cores), raising=False)
    assert supervisor.default_workers(calls) == workers


def test_tls(tmp_path):
    cert, key = certificate(tmp_path)
    trust = ssl.create_default_context(cafile=cert)
    with tiny("mimi", "--tls-cert", cert, "--tls-key", key) as server:
        assert server.url.startswith("https://")
        with pytest.raises(httpx.TransportError):
            httpx.get(server.url.replace("https", "http"), trust_env=False)
        assert httpx.get(f"{server.url}/health", verify=trust, trust_env=False).status_code == 200
        with dial(server, ssl=trust) as caller:
            assert echoes(caller)


@pytest.mark.parametrize(("ended", "freed"), [(15, False), (16, True)])
def test_a_worker_that_is_never_idle_still_frees_what_webrtc_calls_leave(ended, freed, monkeypatch):
    async def tidy_for_a_moment():
        with suppress(TimeoutError):
            await asyncio.wait_for(worker_process._Process._tidy(busy), 0.05)

    def cycle():
        pass

    monkeypatch.setattr(worker_process, "TIDY_SECONDS", 0)
    busy = SimpleNamespace(
        _worker=SimpleNamespace(uncollected_calls=ended), _doorway=SimpleNamespace(admitted=1, admissions=ended)
    )
    gc.disable()
    try:
        cycle.itself, left = cycle, weakref.ref(cycle)
        del cycle
        asyncio.run(tidy_for_a_moment())
        assert (left() is None) == freed
    finally:
        gc.enable()
