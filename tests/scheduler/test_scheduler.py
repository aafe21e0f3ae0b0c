"""The scheduler on a virtual clock. Numbers in names are those of the contracts in docs/sessions.md."""

import math

import numpy as np
import pytest
from toy import CADENCE, HOP, RATE, ToyStage, World, spoken

from antiphon import AtCapacity, Audio, ContextFull, FellBehind, InvalidInput, Limits, ModelError, Reason
from antiphon.scheduler.session import Kind


def test_2_an_empty_queue_waits_and_costs_nothing():
    world = World()
    session = world.open(live=True)
    world.send(session, "abc")
    world.settle()
    world.now += 1e6
    assert not world.step()
    assert world.scheduler.wake_at() == math.inf
    assert not session.done


def test_3_a_segment_stop_keeps_pages_and_the_partial_chunk():
    world = World()
    session = world.open()
    world.send(session, "abcde")
    assert world.drain(session) == []
    assert len(session.pages[world.pool].pages) == 1
    world.send(session, "fghij")
    assert spoken(world.drain(session)) == "abcdefgh"


@pytest.mark.parametrize("lookahead", [False, True])
@pytest.mark.parametrize("steps", [0, 7, 1000], ids=["before the first step", "mid-segment", "parked"])
@pytest.mark.parametrize("tail", range(CADENCE))
def test_4_and_7_the_sentinel_flushes_every_frame_once(tail, steps, lookahead):
    world, text = World(lookahead), "abcdefghijklmnopqrstuvwxyz"[: 2 * CADENCE + tail]
    session = world.open()
    world.send(session, text)
    for _ in range(steps):
        world.step()
    world.send(session, None)
    events = world.drain(session)
    assert spoken(events) == text
    assert sum(len(event.samples) for event in events if isinstance(event, Audio)) == len(text) * HOP
    assert events[-1].reason == Reason.COMPLETE
    assert world.pool.free == world.pool.size


def test_5_a_second_cancel_spares_the_next_request():
    world = World()
    session = world.open()
    for text in ("first", "second"):
        world.send(session, text)
        session.commit()
    world.do(session, session.cancel)
    world.do(session, session.cancel)
    assert spoken(world.drain(session)) == "second"


def test_14_lookahead_is_launched_before_the_result_is_seen_and_only_one_deep():
    steps = {}
    for lookahead in (False, True):
        world = World(lookahead)
        session = world.open()
        world.send(session, "abcde")
        world.send(session, None)
        assert spoken(world.drain(session)) == "abcde"
        steps[lookahead] = [name for name, _ in world.log].count("talker")
    assert steps == {False: 5, True: 6}


def test_a_cancelled_session_launches_nothing_more():
    world = World(lookahead=True)
    session = world.open()
    world.send(session, "a" * 60)
    for _ in range(6):
        world.step()
    world.do(session, session.cancel)
    launched = len(world.log)
    world.settle()
    assert len(world.log) == launched


def test_16_control_events_and_done_fit_in_a_full_buffer():
    world = World(output_events=16)
    session = world.open()
    for _ in range(40):
        world.send(session, "a" * 16)
        session.commit()
    world.settle()
    assert session.paused
    world.do(session, session.end, Reason.ERROR, FellBehind("test"))
    world.settle()
    assert 8 < len(session.output.entries) <= 16
    assert session.output.entries[-1][0] is session.done


def test_16_a_chunk_larger_than_the_buffer_is_split():
    async def converse(s):
        await s.speak(np.arange(5000, dtype=np.float32), RATE)

    world = World(output_bytes=4096)
    session, samples = world.open(converse), []
    while not session.done or session.output.entries:
        world.settle()
        assert session.output.bytes <= 4096
        samples += [event.samples for event in world.read(session) if isinstance(event, Audio)]
    np.testing.assert_array_equal(np.concatenate(samples), np.arange(5000))


async def echo(s):
    request = await s.request()
    while (samples := await s.receive(request)) is not None:
        await s.speak(samples, RATE)


@pytest.mark.parametrize("live", [False, True])
def test_17_a_stalled_reader_pauses_its_session_and_ends_it_only_if_live(live):
    world = World(output_events=16)
    stalled, other = (world.open(echo, kind=Kind.TURN, live=live) for _ in range(2))
    for tenth in range(300):
        world.now = tenth / 10
        for session in filter(lambda session: not session.done, (stalled, other)):
            world.send(session, np.ones(RATE // 10, np.float32))
        assert any(isinstance(event, Audio) for event in world.drain(other))
        if not 10 < world.now < 11.5:
            assert bool(stalled.done) == (live and world.now > 10)
    if live:
        assert isinstance(stalled.done.error, FellBehind)
    else:
        assert sum(len(event.samples) for event in world.drain(stalled)) == 30 * RATE


def test_17_a_burst_that_the_engine_keeps_up_with_is_no_lag():
    world = World()
    session = world.open(echo, kind=Kind.TURN, live=True)
    world.send(session, np.ones(60 * RATE, np.float32))
    assert sum(len(event.samples) for event in world.drain(session)) == 60 * RATE


def test_20_context_exhaustion_in_a_later_segment_ends_that_session_alone():
    world = World()
    small, other = world.open(pages=1), world.open()
    for session in (small, other):
        for piece in ("short", "a segment of more than one page", None):
            world.send(session, piece)
    assert isinstance(world.drain(small)[-1].error, ContextFull)
    assert spoken(world.drain(other)) == "shorta segment of more than one page"


@pytest.mark.parametrize("place", ["body", "child", "condition", "clean-up"])
def test_24_an_exception_ends_that_session_alone(place):
    async def fail():
        raise KeyError("broken")

    async def fail_when_unwound(s):
        try:
            await s.until(lambda: False)
        finally:
            raise KeyError("broken")

    async def converse(s):
        s.pages[world.pool].grow(20)
        if place == "body":
            await fail()
        elif place == "condition":
            await s.until(lambda: s.parked and {}["broken"])  # false when it parks, and raising afterwards
        s.spawn(fail() if place == "child" else fail_when_unwound(s))
        await s.call(world.load, "a")

    world = World()
    broken, other = world.open(converse), world.open()
    world.send(other, "fine")
    world.send(other, None)
    assert spoken(world.drain(other)) == "fine"
    (done,) = world.drain(broken)
    assert isinstance(done.error, ModelError)
    assert "broken" in str(done.error)
    assert world.pool.free == world.pool.size


@pytest.mark.parametrize(
    ("limits", "named"),
    [({"sessions": 2}, "sessions"), ({"live_sessions": 2}, "live_sessions"), ({"pages": 11}, "pages")],
)
def test_admission_refuses_at_the_door_and_takes_nothing(limits, named):
    world = World(**limits)
    first, _ = world.open(live=True), world.open(live=True)
    with pytest.raises(AtCapacity, match=f"limit: {named}"):
        world.open(live=True)
    assert (len(world.scheduler.sessions), world.pool.reserved) == (2, 8)
    world.do(first, first.end, Reason.CLOSED)
    world.settle()
    assert world.open(live=True).slot == first.slot


def test_a_wave_takes_the_most_urgent_stage_for_everyone_who_waits_on_it():
    world, a, b = World(), ToyStage("a"), ToyStage("b")

    def caller(stage, buffered_seconds):
        async def answer(s):
            await s.speak(np.zeros(buffered_seconds * RATE, np.float32), RATE)
            await s.call(stage)

        async def converse(s):
            await s.respond(await s.request(), answer(s))

        session = world.open(converse, live=True)
        world.send(session, "go")
        return session.slot

    relaxed, middling, urgent = caller(a, 9), caller(b, 5), caller(a, 1)
    world.settle()
    assert world.log == [("a", [urgent, relaxed]), ("b", [middling])]


def test_live_calls_go_before_any_that_have_no_deadline():
    world = World()
    offline, live = world.open(), world.open(live=True)
    world.send(offline, "a" * 20)
    world.step()
    world.step()
    world.now += 100
    world.send(live, "b")
    world.log.clear()
    world.settle()
    assert world.log[0] == ("load", [live.slot])


def test_prefill_has_a_budget_and_cannot_starve_a_live_call():
    world, prefill = World(prefill_tokens=100), ToyStage("prefill", seconds=0.1, prefill=True, packed=True)

    async def load_prompt(s):
        for _ in range(10):
            await s.call(prefill, np.zeros(40))

    async def answer(s):
        await s.speak(np.zeros(100 * RATE, np.float32), RATE)  # so that its deadline alone would never win
        for _ in range(30):
            await s.call(world.load, "a")

    async def talk(s):
        await s.respond(await s.request(), answer(s))

    world.send(world.open(talk, live=True), "go")
    for _ in range(3):
        world.open(load_prompt, live=True)
    world.settle()
    assert max(len(slots) for name, slots in world.log if name == "prefill") == 2
    assert [name for name, _ in world.log[:20]] == ["prefill", "load"] * 10


@pytest.mark.parametrize(
    "limits", [{"sessions": 0}, {"sessions": 1.5}, {"lag_seconds": math.nan}, {"output_events": 3}, {"pages": True}]
)
def test_a_bad_limit_is_named(limits):
    with pytest.raises(InvalidInput, match=next(iter(limits))):
        Limits(**limits)


@pytest.mark.parametrize("reader_leaves", [False, True])
def test_a_burst_reads_its_prompt_once_even_if_the_reader_leaves(reader_leaves):
    world, readers = World(), []

    async def converse(s):
        async def read():
            readers.append(s.slot)
            s.pages[world.pool].grow(32)
            await s.call(world.load, "x")

        await s.prompt(world.pool, "key", 32, read)
        await s.until(lambda: False)

    first, *others = (world.open(converse) for _ in range(4))
    wave = world.scheduler.next_wave(0.0)
    if reader_leaves:
        first.end(Reason.CLOSED)
        world.scheduler.touch(first)
    for _ in range(3):
        world.scheduler.complete(wave, [None] * len(wave), 0.0)
        wave = world.scheduler.next_wave(0.0)
    assert len(readers) == 1 + reader_leaves
    assert len({tuple(session.pages[world.pool].pages) for session in others}) == 1
    assert (world.pool.size - world.pool.free, world.scheduler._locks) == (2, {})
