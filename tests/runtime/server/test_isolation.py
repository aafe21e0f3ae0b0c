"""Misbehaving clients beside a well-behaved one, judged in steps and bytes. `bench isolation` has the times."""

import asyncio
import json
import socket
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest
import torch
from calling import calling, dial, duplex, pcm
from harness import PATIENCE, silence, sound, wait_for
from serving import tiny
from websockets.frames import Frame, Opcode

from antiphon.profiling.benchmarks import isolation_bench
from antiphon.profiling.load.misbehaving import WAYS, Target, misbehave
from antiphon.server.ledger import Ledger
from antiphon.server.peers import Tally
from antiphon.server.tasks import until_first

MIB = 2**20
FEW_FILES = "import resource, runpy; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); "
FEW_FILES += "runpy.run_module('antiphon.serve', run_name='__main__')"


@pytest.fixture(scope="module")
def server():
    limits = {"sessions": 8, "live_sessions": 3, "client_bytes": 40 * MIB, "opening_seconds": 2, "busy_share": 1}
    with tiny("cascade", *(f"--limit={name}={value}" for name, value in limits.items())) as server:
        yield server


def misbehave_until(server, way, acts):
    async def run():
        enough, done = asyncio.Event(), []
        target = Target(server.url, "any", pcm(sound(1)), lambda: done.append(1) or len(done) < acts or enough.set())
        await asyncio.wait_for(until_first(misbehave(way, target), enough.wait()), PATIENCE)

    asyncio.run(run())


def resident(server):
    return sum(process.memory_info().rss for process in (server.engine, *server.workers)) / MIB


def raw(server, request=b""):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), PATIENCE)
    connection.sendall(request)
    return connection


def is_closed(connection):
    with suppress(ConnectionResetError):
        while connection.recv(2**16):
            pass
    return True


@pytest.mark.parametrize(
    ("way", "acts"),
    [
        ("long message", 2),
        ("long instructions", 2),
        ("refused instructions", 4),
        ("15 MB voice", 4),
        ("14 MB of tools", 4),
        ("large items", 256),
        ("speech requests", 3),
    ],
)
def test_a_neighbour_gets_the_same_answer_and_the_memory_comes_back_with_no_collection(server, way, acts):
    """The neighbour's open call keeps the worker from its collection at rest."""
    with calling(server, seed=1) as neighbour:
        aside = {"conversation": "none", "output_modalities": ["text"], "input": []}
        expected, before = neighbour.ask("Hello.", **aside).text, resident(server)
        misbehave_until(server, way, acts)
        assert neighbour.ask("Hello.", **aside).text == expected
        wait_for(lambda: server.metrics()["antiphon_sessions"] == 1)
        wait_for(lambda: server.metrics()["antiphon_client_bytes"] < 10_000)
        assert resident(server) < before + 50
    wait_for(lambda: server.metrics()["antiphon_client_bytes"] == 0)


def test_refused_recordings_leave_nothing_behind():
    with tiny("personaplex", "--limit=busy_share=1", "--limit=sessions=3") as server, calling(server):
        misbehave_until(server, "refused recording", 2)
        before = resident(server)
        misbehave_until(server, "refused recording", 8)  # 23 MB each
        wait_for(lambda: server.metrics()["antiphon_sessions"] == 1)
        assert resident(server) < before + 70


@pytest.mark.parametrize(
    ("session", "cause"),
    [
        ({"voice": "v" * 257}, "session.voice has 257 characters"),
        ({"tools": [{"name": "t", "description": "d" * 100_000}]}, "session.tools has 100,031 bytes"),
        ({"tools": [{"name": str(n)} for n in range(257)]}, "at most 256 items"),
        ({"tool_choice": "c" * 2000}, "session.tool_choice has"),
        ({"temperature": ["t" * 1000]}, "must be a number, not a list"),
        ({"output_modalities": ["m" * 1000]}, "only audio and text"),
    ],
    ids=range(6),
)
def test_every_field_has_a_limit_and_is_not_echoed(server, session, cause):
    with calling(server) as caller:
        caller.send("session.update", session=session)
        message = caller.error()["message"]
    assert cause in message
    assert len(message) < 120


def test_at_the_bound_on_memory_the_largest_holder_gives_way(server):
    def begin_message(caller, mebibytes):
        frame = Frame(Opcode.TEXT, b" " * 15 * MIB).serialize(mask=True)
        caller.websocket.socket.sendall(frame[: mebibytes * MIB])

    with ExitStack() as stack:
        small, large = (stack.enter_context(calling(server)) for _ in range(2))
        begin_message(large, 14)
        wait_for(lambda: server.metrics()["antiphon_client_bytes"] > 13 * MIB)
        head = b"POST /v1/audio/speech HTTP/1.1\r\nHost: any\r\nContent-Length: 15000000\r\n\r\n"
        for _ in range(3):
            stack.enter_context(raw(server, head + b" " * 10 * MIB))
        assert "client_bytes" in large.error()["message"]
        assert server.metrics()["antiphon_client_bytes"] <= 40 * MIB
        assert small.ask("Hello.").audio
    wait_for(lambda: server.metrics()["antiphon_client_bytes"] == 0)


def test_a_body_that_trickles_is_timed_as_a_whole(server):
    with raw(server, b"POST /v1/audio/speech HTTP/1.1\r\nHost: any\r\nContent-Length: 100000\r\n\r\n") as connection:
        connection.settimeout(0.2)
        for _ in range(5 * PATIENCE):
            connection.sendall(b" ")
            with suppress(TimeoutError):
                answer = connection.recv(2**16)
                break
    assert answer.startswith(b"HTTP/1.1 408")


def test_journals_give_way_without_ending_their_calls():
    with tiny("mimi", "--limit=client_bytes=100000") as server, duplex(server) as caller:
        for _ in range(8):
            caller.append(silence(0.25))
        caller.send("input_audio_buffer.commit")
        assert len(caller.until("response.done").audio) == 2 * 48_000
        assert 0 < server.metrics()["antiphon_client_bytes"] <= 100_000


def test_a_socket_that_never_spoke_keeps_its_place_only_until_another_caller_needs_it(server):
    server.wait_until_empty()
    with ExitStack() as stack:
        talking, first, second = (stack.enter_context(calling(server)) for _ in range(3))
        talking.ask("Hello.")
        time.sleep(2)  # `opening_seconds`
        assert stack.enter_context(calling(server)).ask("Hello.").audio
        assert first.error()["code"] == "session_expired"
        assert second.ask("I am still here.").audio
        with dial(server) as surplus:
            assert surplus.error()["code"] == "resource_exhausted"


def test_a_caller_whose_turn_is_still_buffered_is_not_silent(server):
    server.wait_until_empty()
    with ExitStack() as stack:
        for _ in range(3):
            caller = stack.enter_context(calling(server, audio={"input": {"turn_detection": None}}))
            caller.append(sound(0.1))
        time.sleep(2)
        with dial(server) as surplus:
            assert surplus.error()["code"] == "resource_exhausted"


def test_spare_memory_goes_before_any_call_does():
    class Holder:
        def __init__(self, size, spare):
            self.account, self.gave_way = ledger.account(self.give_way, spare), False
            self.account.set(size)

        def give_way(self, error):
            self.gave_way = True

    ledger = Ledger(MIB, Tally(SimpleNamespace(index=0, count=1), memoryview(bytearray(8)).cast("q")))
    journals, upload = [Holder(100_000, spare=True) for _ in range(6)], Holder(500_000, spare=False)
    assert (sum(each.gave_way for each in journals), upload.gave_way) == (1, False)


def test_speech_requests_take_no_live_place_and_leave_a_slot_for_each(server):
    server.wait_until_empty()
    with ExitStack() as stack:
        request = {"json": {"input": "On and on. " * 9000, "response_format": "pcm", "sample_rate": 48_000}}
        answers = [stack.enter_context(server.http.stream("POST", "/v1/audio/speech", **request)) for _ in range(6)]
        assert [answer.status_code for answer in answers] == [200] * 5 + [503]
        assert all(stack.enter_context(calling(server)).ask("Hello.").audio for _ in range(3))


def test_connections_without_the_key_hold_nothing_that_others_need():
    flags = "--api-key=secret", "--limit=connections=5", "--limit=opening_seconds=3"
    key = {"Authorization": "Bearer secret"}
    with tiny("piper", *flags, program=("-c", FEW_FILES)) as server, ExitStack() as stack:
        caller = stack.enter_context(dial(server, additional_headers=key))
        page = b"GET /page/main.js HTTP/1.1\r\nHost: any\r\n\r\n"
        strangers = [stack.enter_context(raw(server, request)) for request in [b""] * 300 + [page * 2000] * 10]
        assert server.http.get("/health").status_code == server.http.get("/v1/models", headers=key).status_code == 200
        assert server.workers[0].num_fds() < 128
        assert is_closed(strangers[299])
        wait_for(lambda: len(server.workers[0].net_connections("tcp")) <= 3)
        assert caller.ask("Hello.").audio


def test_a_flood_of_tiny_frames_and_a_fragmented_message_are_read_in_order(server):
    text = json.dumps({"type": "conversation.item.delete", "item_id": "x" * 200}).encode()
    frames = [Frame(Opcode.TEXT, b"", fin=False), *(Frame(Opcode.CONT, bytes([byte]), fin=False) for byte in text)]
    frames += [*[Frame(Opcode.PONG, b"")] * 3000, Frame(Opcode.CONT, b"")]
    with calling(server) as caller:
        caller.websocket.socket.sendall(b"".join(frame.serialize(mask=True) for frame in frames))
        assert caller.until("conversation.item.deleted")[-1]["item_id"] == "x" * 200
        caller.websocket.socket.sendall(Frame(Opcode.TEXT, b"\xff" * 200).serialize(mask=True))
        caller.rest()
        assert caller.websocket.close_code == 1007


def test_a_socket_whose_messages_take_more_than_its_share_is_left_unread():
    with tiny("cascade", "--limit=busy_share=0.001") as server, calling(server) as greedy, calling(server) as other:
        frame = json.dumps({"type": "session.update", "session": {"instructions": "Say it again. " * 7000}})

        def is_left_unread():
            greedy.websocket.send(frame)
            with suppress(TimeoutError):
                return not greedy.websocket.recv(2)
            return True

        wait_for(is_left_unread)
        assert psutil.Process(server.engine.pid).cpu_percent(0.5) < 50
        assert other.ask("Hello.").audio


@pytest.mark.full
def test_the_benchmark_runs_every_way():
    *calls, whole = isolation_bench.run(torch.device("cpu"), seconds=6, weights="tiny")
    assert [row["beside"] for row in calls] == list(WAYS)
    assert [row for row in calls if row["dropped"] or not (row["its_acts"] and row["turns"])] == []
    assert whole["tracebacks"] == 0
