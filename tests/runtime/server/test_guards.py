"""Keys, origins and limits; callers who vanish or stall; and seeded nonsense."""

import base64
import json
import random
import socket
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from calling import DUPLEX, calling, dial, duplex, pcm
from harness import silence, sound, wait_for
from serving import tiny
from starlette.routing import WebSocketRoute
from websockets.exceptions import InvalidStatus

from antiphon.scheduler.errors import InvalidInput
from antiphon.server.app import make_app
from antiphon.server.config import Config, ServerLimits
from antiphon.server.protocols.realtime.duplex import DuplexClientEvents
from antiphon.server.transport.guards import MOST_WITHOUT_KEY
from antiphon.server.transport.json_fields import parse

KEY = "s3cret-key"
BEARER = {"Authorization": f"Bearer {KEY}"}
FRIEND = "https://friend.example"


@pytest.fixture(scope="module")
def keyed():
    limits = {"message_bytes": 10_000, "messages_per_second": 2, "idle_seconds": 3, "opening_seconds": 1}
    flags = [f"--limit={name}={value}" for name, value in (limits | {"connections": 3}).items()]
    with tiny("piper", "--allow-origin", FRIEND + "/", *flags, env={"ANTIPHON_API_KEY": KEY}) as server:
        yield server
    assert KEY not in server.log


@pytest.fixture(scope="module")
def server():
    with tiny("cascade", "--limit", "sessions=4", "--limit", "resume_seconds=0.1") as server:
        yield server


def status(server, path="/v1/realtime", **how):
    try:
        with dial(server, path, **how):
            return 101
    except InvalidStatus as refusal:
        assert json.loads(refusal.response.body)["error"]["message"]  # noqa: PT017
        return refusal.response.status_code


def test_the_key_covers_every_route_but_the_page_health_and_metrics(keyed):
    statuses = {}
    for route in make_app(SimpleNamespace(config=Config(load=None))).routes:
        if isinstance(route, WebSocketRoute):
            statuses[route.path] = status(keyed, route.path, additional_headers={"Authorization": "Bearer wrong"})
        else:
            path = route.path.replace("/page", "/page/style.css")
            statuses[path] = keyed.http.request(min(getattr(route, "methods", ["GET"])), path).status_code
    assert {path for path, code in statuses.items() if code != 401} == {"/", "/page/style.css", "/health", "/metrics"}
    assert set(statuses.values()) == {200, 401}
    assert keyed.http.get("/v1/models", headers=BEARER).status_code == 200
    assert keyed.http.get("/page/%2e%2e/guards.py").status_code == 404
    assert keyed.http.get("/v1/nothing", headers=BEARER).json()["error"]["code"] == "not_found"


def test_each_way_to_give_the_key(keyed):
    assert status(keyed, additional_headers=BEARER) == 101
    assert status(keyed, subprotocols=["realtime", f"openai-insecure-api-key.{KEY}"]) == 101
    assert (
        status(keyed, additional_headers={"Authorization": "Basic " + base64.b64encode(f":{KEY}".encode()).decode()})
        == 101
    )
    assert status(keyed, f"/v1/realtime?api_key={KEY}") == 101
    assert status(keyed, "/v1/realtime?api_key=%ff%00") == status(keyed, f"/v1/realtime?api_key={KEY[:-1]}") == 401


def test_only_its_own_and_allowed_origins_may_call(server, keyed):
    assert status(server, origin=server.url) == status(keyed, origin=FRIEND, additional_headers=BEARER) == 101
    for origin in (FRIEND, "null", "http://127.0.0.1:1", "http://["):
        assert status(server, origin=origin) == 403
    rebound = {"Origin": "http://rebound.example", "Host": "rebound.example"}
    assert server.http.post("/v1/audio/speech", json={"input": "Hi"}, headers=rebound).status_code == 403
    asked = keyed.http.options("/v1/models", headers={"Origin": FRIEND, "Access-Control-Request-Method": "GET"})
    assert asked.headers["access-control-allow-origin"] == FRIEND


@pytest.mark.parametrize("line", ["GET /health", "GET /v1/models", "OPTIONS /v1/models"])
def test_a_connection_is_closed_after_so_many_requests_without_the_key(keyed, line):
    request = f"{line} HTTP/1.1\r\nHost: any\r\nOrigin: {FRIEND}\r\nAccess-Control-Request-Method: GET\r\n\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(keyed.url).port), timeout=30) as connection:
        connection.sendall(request.encode() * (MOST_WITHOUT_KEY + 10))
        assert connection.makefile("rb").read().count(b"HTTP/1.1 ") == MOST_WITHOUT_KEY


def test_size_and_rate_are_refused_in_the_protocols_shape(keyed):
    with dial(keyed, additional_headers=BEARER) as caller:
        caller.tell("x" * 10_000)
        assert "message_bytes" in caller.error()["message"]
        caller.websocket.send('{"a":' * 33 + "1" + "}" * 33)
        assert "nesting" in caller.error()["message"]
        for _ in range(60):
            caller.send("input_audio_buffer.clear")
        assert caller.rest()[-1]["error"]["code"] == "rate_limit_exceeded"
    assert (
        keyed.http.post("/v1/audio/speech", content=b" " * 10_001, headers=BEARER).json()["error"]["code"]
        == "too_large"
    )


def test_idle_and_surplus_connections_are_ended(keyed):
    with ExitStack() as stack:
        idle, silent, kept = (
            stack.enter_context(dial(keyed, path, additional_headers=BEARER))
            for path in ("/v1/realtime", DUPLEX, DUPLEX)
        )
        kept.update()
        assert status(keyed, additional_headers=BEARER) == 503
        assert "opening_seconds" in silent.rest()[-1]["error"]["message"]
        assert "idle_seconds" in idle.rest()[-1]["error"]["message"]
        assert kept.rest().types[-1] == "session.expired"
    keyed.wait_until_empty()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 100_000, "nesting"),
        ('{"a": [' + "0," * 200_001 + "0]}", "message_values"),
        ('{"a": NaN}', "not JSON"),
        ('{"a": 1e999}', "out of range"),
        ('{"a": ' + "9" * 5000 + "}", "not JSON"),
        (b"\xff\xfe\xfd", "not JSON"),
        ("[]", "must be a JSON object"),
    ],
    ids=range(7),
)
def test_json_past_a_limit_is_refused(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse(text, ServerLimits())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_it_is_saved_and_at_the_limit_of_nesting_is_read(encoding):
    text = '{"é": "{{[[", "a":' + '{"a":' * 31 + "1" + "}" * 32
    assert parse(text.encode(encoding), ServerLimits()).text("é") == "{{[["


def test_a_reader_that_stops_pauses_only_its_own_session_and_then_gets_everything(server):
    item = {"role": "user", "content": [{"type": "input_text", "text": "It goes on and on and on. " * 150}]}
    narrow = socket.socket()
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    narrow.connect(("127.0.0.1", httpx.URL(server.url).port))
    wide = {"output": {"format": "pcm_f32le", "sample_rate_hz": 192_000}}  # so that the kernel's buffers fill soon
    with dial(server, sock=narrow, max_queue=1) as slow:
        slow.update(audio=wide)
        slow.send("response.create", response={"conversation": "none", "input": [item]})
        steps = [-1]

        def paused():
            with calling(server, output_modalities=["text"]) as other:
                assert other.ask("Hi").text
            steps.append(server.metrics().get("antiphon_tick_seconds_count:voice.text", 0))
            return steps[-1] == steps[-2] > 0

        wait_for(paused)
        assert slow.until("response.done").response["status"] == "completed"
    assert server.metrics()["antiphon_tick_seconds_count:voice.text"] > steps[-1]


@pytest.mark.parametrize("times", [60, pytest.param(1000, marks=pytest.mark.full)])
def test_callers_who_vanish_at_each_stage_leave_nothing_behind(server, times):
    def at_stage(stage, path):
        with dial(server, path) as caller:
            steps = [
                lambda: caller.send("session.update", session={"instructions": "Go."}),
                lambda: caller.until("session.updated"),
                lambda: caller.append(sound(0.5)),
                lambda: caller.send("response.create", response={"instructions": "Speak."}),
                lambda: caller.until("response.output_audio.delta"),
            ]
            for step in steps[:stage]:
                step()
            caller.vanish()
        server.wait_until_empty()

    def held():
        processes = [parent := psutil.Process(server.process.pid), *parent.children()]
        return (
            sum(p.num_fds() for p in processes),
            sum(p.memory_info().rss for p in processes) >> 20,
            parent.num_threads(),
        )

    at_stage(5, DUPLEX)
    before, (files, mebibytes, threads) = server.resources(), held()
    for number in range(times):
        at_stage(number % 6, DUPLEX if number % 12 < 6 else "/v1/realtime")
    wait_for(lambda: server.resources() == before and held()[0] <= files)
    assert held()[1] < mebibytes + 64
    assert held()[2] <= threads + 1


def nonsense(dice, depth=0):
    words = ["", "none", "root", "audio", "text", "user", "assistant", "system", "message", "function_call_output"]
    words += ["server_vad", "pcm16", "pcm_f32le", "g711_ulaw", "audio/pcm", "AAAA", "/38A", "\ud800", "x" * 300, "Hi."]
    if depth > 3 or dice.random() < 0.5:
        return dice.choice([None, True, False, 0, -1, 0.5, 8000, 2**70, 1e300, *words])
    if dice.random() < 0.3:
        return [nonsense(dice, depth + 1) for _ in range(dice.randrange(3))]
    return {dice.choice(words): nonsense(dice, depth + 1) for _ in range(dice.randrange(3))}


def mutated(dice, value):
    if dice.random() < 0.06:
        return nonsense(dice)
    if isinstance(value, dict):
        return {key: mutated(dice, item) for key, item in value.items() if dice.random() < 0.8}
    return [mutated(dice, item) for item in value] if isinstance(value, list) else value


def every_field(dice):
    audio = base64.b64encode(pcm(dice.choice([sound(0.2), silence(0.9)]))[: dice.choice([None, 33])]).decode()
    parts = [{"type": "input_text", "text": "Hi."}, {"type": "input_audio", "audio": audio, "transcript": "Ho."}]
    item = {"type": dice.choice(["message"] * 4 + ["function_call", "function_call_output"]), "id": str(dice.random())}
    item |= {"role": dice.choice(["user", "assistant", "system"]), "content": parts, "call_id": "c", "output": "[1]"}
    form = {"format": {"type": dice.choice(["audio/pcm", "audio/pcma"]), "rate": dice.choice([8000, 44_100])}}
    detection = dice.choice(
        [None, {"type": "server_vad", "threshold": 1, "silence_duration_ms": 0}, {"create_response": False}]
    )
    session = {
        "instructions": dice.choice(["A", "B"]),
        "output_modalities": [dice.choice(["text", "audio"])],
        "tools": [],
    }
    session |= {"audio": {"input": form | {"turn_detection": detection}, "output": form | {"voice": {"id": "ash"}}}}
    session |= {
        "temperature": 0.5,
        "seed": 1,
        "extra_body": {"auto_response": dice.random() < 0.5, "force_listen_count": 0},
    }
    response = session | {"conversation": dice.choice(["auto", "none"]), "input": [item], "metadata": {"a": "b"}}
    fields = {"audio": audio, "item": item, "session": session, "response": response, "previous_item_id": "root"}
    fields |= {"audio_end_ms": 10, "played_ms": 10, "truncate": True, "server_event_seq": 3, "event_id": "e"}
    return fields | {"format": "pcm16", "force_barge_in": dice.random() < 0.2, "response_create": True}


def assail(server, seed):
    dice, before = random.Random(seed), server.resources()
    kinds = sorted(DuplexClientEvents.event_types - {"session.close"})
    with duplex(server) if seed % 2 else calling(server) as caller:
        for _ in range(150):
            known = [event["item"]["id"] for event in caller.events if "item" in event]
            message = mutated(dice, every_field(dice) | {"item_id": dice.choice([*known, "x"])})
            text = json.dumps(message | {"type": dice.choice(kinds)} if isinstance(message, dict) else message)
            caller.websocket.send(text if dice.random() < 0.9 else dice.choice([text[:-9], dice.randbytes(9)]))
            if dice.random() < 0.1:
                caller.send("input_audio_buffer.clear")
                while caller.next()["type"] != "input_audio_buffer.cleared":
                    pass
        caller.send("conversation.item.create", item={"role": "assistant", "id": "last"})
        while caller.next().get("item", {}).get("id") != "last":
            pass
    errors = [event["error"] for event in caller.events.of("error")]
    assert errors
    assert [error for error in errors if error["type"] != "invalid_request_error"] == []
    server.wait_until_empty()
    assert server.resources() == before
    return caller.events


@pytest.mark.parametrize("seed", range(4))
def test_seeded_nonsense_gets_only_clear_errors(server, seed):
    assail(server, seed)
    assert "Traceback" not in server.log


@pytest.mark.full
@pytest.mark.parametrize("model", ["cascade", "piper", "easymagpie", "minicpm-o", "personaplex", "voicechat"])
def test_more_nonsense_for_every_kind_of_model(model):
    with tiny(model) as server:
        assert any([assail(server, seed).of("response.created") for seed in range(4, 16)])  # noqa: C419
