"""Two replicas on a local Ray cluster. Needs the `ray` extra."""

import asyncio
import json
import os
import re
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from harness import PATIENCE, wait_for
from serving import tiny
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from antiphon.server.transport.guards import is_loopback

pytestmark = pytest.mark.full

TOKEN = {"RAY_AUTH_TOKEN": secrets.token_hex()}  # or Ray would write one in the home folder
STANDING_CLUSTER = """
from antiphon.server.replicas.deploy import _cluster
with _cluster(None):
    import ray, ray.serve
    print(ray.get_runtime_context().gcs_address, flush=True)
    input()
    print("proxies:", len(ray.serve.status().proxies))
"""


@pytest.fixture(scope="module")
def server():
    with tiny("piper", "--replicas", 2, "--limit", "sessions=2", env=TOKEN) as server:
        yield server


def processes(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def engines(server):
    return [
        each for each in processes(server) if is_running(each) and "antiphon.server.engine.process" in each.cmdline()
    ]


def is_running(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def sessions(server):
    """Of each replica. None at all if the one that was asked died meanwhile."""
    counts = re.findall(r'^antiphon_sessions{replica="\w+"} (.+)', server.http.get("/metrics").text, re.MULTILINE)
    return list(map(float, counts))


def dial(server, stack):
    websocket = stack.enter_context(connect(f"{server.ws}/v1/audio/speech/stream", proxy=None, open_timeout=PATIENCE))
    websocket.send(json.dumps({"type": "session.config"}))
    return websocket


def outcome(websocket):
    """Of one more utterance."""
    try:
        websocket.send(json.dumps({"type": "input.text", "text": "Hello."}))
        websocket.send(json.dumps({"type": "input.done"}))
        while isinstance(message := websocket.recv(PATIENCE), bytes) or "audio." in message:
            pass
    except ConnectionClosed:
        return "closed"
    return json.loads(message)["type"]


def fill(server, stack):
    """All at once, which is when a router's counts lag."""
    wait_for(lambda: sessions(server) == [0, 0])
    with ThreadPoolExecutor(4) as pool:
        calls = list(pool.map(lambda _: dial(server, stack), range(4)))
    assert [outcome(call) for call in calls] == ["session.done"] * 4
    assert sessions(server) == [2, 2]
    return calls


def test_calls_spread_and_a_full_cluster_refuses_in_each_protocols_words(server):
    with ExitStack() as stack:
        calls = fill(server, stack)
        refusal = server.http.post("/v1/audio/speech", json={"input": "Hello."})
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "resource_exhausted")
        assert json.loads(dial(server, stack).recv(PATIENCE))["code"] == "resource_exhausted"
        assert server.http.get("/health").status_code == 200
        for place in range(4):  # whichever replica has the room gets the call
            calls[place].close()
            wait_for(lambda: sum(sessions(server)) == 3)
            assert outcome(dial(server, stack)) == "session.done"
    server.logged("route=speech_stream end=")


def test_a_client_that_leaves_a_response_frees_its_place(server):
    wait_for(lambda: sessions(server) == [0, 0])
    with server.http.stream("POST", "/v1/audio/speech", json={"input": "On and on. " * 9000}) as response:
        assert response.status_code == 200
    server.logged("route=speech end=closed")


@pytest.mark.parametrize("kind", ["http", "websocket"])
def test_a_request_that_ray_has_cancelled_reads_as_a_client_that_left(kind):
    from ray.exceptions import TaskCancelledError

    from antiphon.server.replicas.replica import _silent_once_gone

    async def receive():
        raise TaskCancelledError

    async def app(scope, receive, send):
        seen.append((await receive())["type"])
        await send({"type": "too late"})

    seen = []
    asyncio.run(_silent_once_gone(app)({"type": kind}, receive, seen.append))
    assert seen == [f"{kind}.disconnect"]


def test_the_cluster_listens_only_on_loopback_and_has_no_dashboard(server):
    running = list(filter(is_running, processes(server)))
    hosts = {c.laddr.ip for each in running for c in each.net_connections() if c.status == psutil.CONN_LISTEN}
    assert hosts
    assert all(is_loopback(host.removeprefix("::ffff:")) for host in hosts), hosts
    assert not [each for each in running if "dashboard.py" in " ".join(each.cmdline())]


@pytest.mark.parametrize("victim", ["replica", "engine"])
def test_killing_one_ends_only_its_own_calls_and_it_comes_back(server, victim):
    with ExitStack() as stack:
        calls, engine = fill(server, stack), engines(server)[0]
        (engine if victim == "engine" else engine.parent()).kill()
        wait_for(lambda: not is_running(engine))
        assert [outcome(call) for call in calls].count("session.done") == 2
        wait_for(lambda: sorted(sessions(server)) == [0, 2])
        assert [outcome(dial(server, stack)) for _ in range(2)] == ["session.done"] * 2


def test_sigterm_drains_the_calls_and_leaves_no_process(server):
    with ExitStack() as stack:
        calls, started = fill(server, stack), processes(server)
        server.process.terminate()
        wait_for(lambda: server.log.count("draining 2 sessions") == 2)
        assert server.http.post("/v1/audio/speech", json={"input": "Hello."}).json()["error"]["code"] == "unavailable"
        assert [outcome(call) for call in calls] == ["session.done"] * 4
    assert server.exit_status() == 0
    wait_for(lambda: not any(map(is_running, started)))


def test_it_joins_a_standing_cluster_and_leaves_it_as_it_was():
    env = TOKEN | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # or Ray would swap loopback for the machine's address
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", "-c", STANDING_CLUSTER], env=os.environ | env, **pipes) as cluster:
        flags = "--replicas", 1, "--ray-address", cluster.stdout.readline().strip(), "--api-key", "secret"
        with tiny("piper", *flags, env=env) as server:
            for key, status in (("wrong", 401), ("secret", 200)):
                headers = {"Authorization": f"Bearer {key}"}
                assert (
                    server.http.post("/v1/audio/speech", json={"input": "Hi."}, headers=headers).status_code == status
                )
        assert server.process.returncode == 0
        assert "proxies: 0" in cluster.communicate("\n", PATIENCE)[0]


def test_a_model_that_does_not_load_ends_the_command_with_the_cause():
    command = [sys.executable, "-P", "-m", "antiphon.serve", "--port", "0", "--replicas", "1", "--model", "easymagpie"]
    ended = subprocess.run(command, env=os.environ | TOKEN, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 1
    assert "easymagpie has no public checkpoint" in ended.stderr.splitlines()[-1]
