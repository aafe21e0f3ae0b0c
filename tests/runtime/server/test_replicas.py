"""Two replicas on a local Ray cluster. Needs the `ray` extra."""

import json
import os
import re
import secrets
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest
from harness import PATIENCE, wait_for
from serving import certificate, tiny
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from antiphon.server.transport.guards import is_loopback

pytestmark = pytest.mark.full

TOKEN = {"RAY_AUTH_TOKEN": secrets.token_hex()}  # or Ray would write one in the home folder
STANDING_CLUSTER = """
from antiphon.server.replicas.deploy import _cluster
with _cluster(None):
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    input()
    print("actors:", sum(actor["State"] == "ALIVE" for actor in ray._private.state.actors().values()))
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
    """All at once, which is when counts could lag."""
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


def test_a_client_that_stops_reading_pauses_its_session(server):
    def steps():
        counts = re.findall(r"^antiphon_tick_seconds_count.* (.+)", server.http.get("/metrics").text, re.MULTILINE)
        return sum(map(float, counts))

    wait_for(lambda: sessions(server) == [0, 0])
    request = {"input": "On and on. " * 9000, "response_format": "pcm", "sample_rate": 48_000}
    with server.http.stream("POST", "/v1/audio/speech", json=request):
        wait_for(lambda: (steps(), time.sleep(1))[0] == steps())
        assert sum(sessions(server)) == 1


def test_an_id_of_a_call_reaches_its_replica_and_tls_ends_at_the_front(tmp_path):
    cert, key = certificate(tmp_path)
    with tiny("mimi", "--replicas=2", "--tls-cert", cert, "--tls-key", key, env=TOKEN) as server:
        client = httpx.Client(base_url=server.url, verify=ssl.create_default_context(cafile=cert), trust_env=False)
        for _ in range(3):
            assert client.post("/v1/realtime/calls/rtc_001/hangup").status_code == 404
        refused = re.findall(
            r'^antiphon_refusals_total{.*replica="(\d)".*} (.+)', client.get("/metrics").text, re.MULTILINE
        )
        assert refused == [("1", "3.0")]


def test_a_replica_answers_only_its_front(server):
    workers = [each for each in filter(is_running, processes(server)) if "antiphon.server.worker" in each.cmdline()]
    (port,) = {c.laddr.port for c in workers[0].net_connections("tcp") if c.status == psutil.CONN_LISTEN}
    assert httpx.get(f"http://127.0.0.1:{port}/v1/models", trust_env=False).status_code == 401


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
        assert "actors: 0" in cluster.communicate("\n", PATIENCE)[0]


def test_a_model_that_does_not_load_ends_the_command_with_the_cause():
    command = [sys.executable, "-P", "-m", "antiphon.serve", "--port", "0", "--replicas", "1", "--model", "easymagpie"]
    ended = subprocess.run(command, env=os.environ | TOKEN, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 1
    assert "easymagpie has no public checkpoint" in ended.stderr.splitlines()[-1]
