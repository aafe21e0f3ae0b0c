"""The search for capacity. Nothing here depends on how fast the machine is."""

import asyncio
import json
from contextlib import asynccontextmanager, nullcontext

import numpy as np
import pytest
from harness import load, read, send, sound
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import tiny

import antiphon
from antiphon.cli import main
from antiphon.profiling.gpu_check import main as gpu_check
from antiphon.profiling.gpu_check import targets
from antiphon.profiling.load import callers, capacity
from antiphon.profiling.load.callers import Player, crowd
from antiphon.profiling.load.dialers import Call, Dialer, Local
from antiphon.profiling.load.remote_dialer import Remote


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr("antiphon.audio.playback.BUFFER_SECONDS", 60)
    monkeypatch.setattr(callers, "WAIT_SECONDS", 60)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 1200), st.integers(1, 600), st.integers(1, 1000))
def test_the_search_ends_just_under_the_truth_on_a_count_that_it_tried(truth, start, most):
    tried = {}
    while count := capacity.next_count(tried, start, most):
        assert count not in tried
        tried[count] = count <= truth
    found = max((count for count in tried if tried[count]), default=0)
    assert found <= min(truth, most) <= found * (1 + capacity.PRECISION)
    assert len(tried) <= 16


@pytest.mark.parametrize(
    ("arrivals", "end", "gaps"),
    [
        ([1.0, 2.09, 3.09], 4.0, 0),
        ([1.0, 2.11], 3.0, 1),  # past its buffer
        ([1.0, 1.0, 1.0], 4.0, 0),  # early audio is kept
        ([1.0], 2.2, 1),  # it stopped, and never ended
        ([3.1], 4.0, 1),  # too long a wait
        ([], 3.1, 1),
    ],
)
def test_a_player_hears_every_gap(arrivals, end, gaps):
    player = Player()
    player.ask(0.0)
    for now in arrivals:
        player.hear(now, 1.0)
    player.settle(end)
    assert (player.gaps, player.waits) == (gaps, arrivals[:1])


def test_the_command_stops_at_its_most_and_writes_a_report_and_a_plot(tmp_path, capsys, patient):
    flags = ["--weights", "tiny", "--seconds", "1", "--start", "2", "--most", "2", "-o", str(tmp_path), "--json"]
    assert main(["bench", "capacity", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert report["verdict"] == "2 live callers; no more were tried"
    assert "generated weights" in report["title"]
    (row,) = report["rows"]
    assert 0 < row["tick_p50_ms"] <= row["tick_p99_ms"]
    assert 0 < row["first_audio_p50_ms"] <= row["first_audio_p99_ms"]
    assert (tmp_path / "capacity.png").read_bytes().startswith(b"\x89PNG")
    assert "voice.vocoder" in {batch["stage"] for batch in json.loads((tmp_path / "costs.json").read_text())["batches"]}


class Stuttering(Dialer):
    """Takes three callers. From the second on, a call gets one frame and then nothing."""

    def ticks(self):
        return nullcontext([])

    @asynccontextmanager
    async def call(self, dial):
        async def events():
            yield antiphon.Audio(np.zeros(1 if dial.seed else 10**7, np.float32), 24_000)
            await asyncio.Event().wait()

        if dial.seed >= 3:
            raise antiphon.AtCapacity("full")
        yield Call(lambda piece: asyncio.sleep(0), events())


def test_callers_who_are_starved_or_refused_count_against_it():
    rows = capacity.run(Stuttering("moshi", True), 0.3, most=8, start=4)
    assert [(row["callers"], row["served"], row["refused"]) for row in rows] == [(1, 1, 0), (2, 0.5, 0), (4, 0.25, 1)]
    assert capacity.verdict(rows) == "1 live callers; of 2, 50% heard a gap"
    assert rows[0]["tick_p50_ms"] is None


@pytest.mark.parametrize(
    ("model", "path"),
    [
        ("personaplex", "/api/chat"),
        *(pytest.param(model, "", marks=pytest.mark.full) for model in ("piper", "cascade", "minicpm-o", "voicechat")),
    ],
)
def test_callers_reach_a_server_in_each_protocol(model, path, patient):
    with tiny(model) as server:
        dialer = Remote(server.url + path, "moshi")
        with dialer.ticks() as ticks:
            (caller,) = crowd(dialer, 1, 0.5)
        server.wait_until_empty()
    assert (dialer.name, caller.served, caller.failure) == (model, True, None)
    assert ticks == sorted(ticks) != []


@pytest.mark.parametrize(
    ("model", "tokens"), [("personaplex", 25), ("voicechat", 25), ("minicpm-o", pytest.approx(70, abs=20))]
)
def test_a_filled_call_attends_to_the_tokens_of_its_age(model, tokens):
    """A unit of MiniCPM-o's has up to 20 tokens of its own choice."""

    def lengths(length):
        with runtime._backend.open(age_seconds=Local(runtime._backend).ending(length, 1).age_seconds) as session:
            send(session, [(sound(0.1) / 1000, runtime._backend.model.input_rate), None])
            assert read(session).done.error is None
        return max(
            int(cache.lengths.max()) for cache in runtime._backend.engine.memory.caches if "thinker" in cache.pool.name
        )

    with load(model, sessions=1) as runtime:
        assert lengths(3) - lengths(None) == tokens


def test_filling_is_refused_where_it_cannot_work():
    with pytest.raises(antiphon.Unsupported, match="only in this process"):
        Stuttering("moshi", True).ending(30, 1)


def test_the_gpu_check_has_a_part_for_each_target():
    assert tuple(targets.CALLS) == gpu_check.CALL_PARTS


@pytest.mark.full
def test_the_probes_slots_leave_room_for_its_pages():
    calls = targets.CALLS["minicpm-o-30s"]
    assert calls.target <= targets.slots(calls, 78 * 2**30) < targets.HEADROOM * calls.target
    assert targets.slots(calls, 139 * 2**30) == targets.HEADROOM * calls.target


def test_every_caller_has_a_persona_of_its_own():
    class Noting(Stuttering):
        def call(self, dial):
            personas.append(dial.instructions)
            return super().call(dial)

    personas = []
    for _ in range(2):
        crowd(Noting("personaplex", True), 2, 0.01)
    assert [len(persona) for persona in set(personas)] == [50] * 4
