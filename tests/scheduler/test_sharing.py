"""One caller's long work beside another's answer, counted in steps on a virtual clock."""

import gc
import weakref

import numpy as np
import pytest
from toy import RATE, ToyStage, World

from antiphon.scheduler.events import Reason
from antiphon.scheduler.limits import CPU_PACE
from antiphon.scheduler.session import Kind

TOKEN_SECONDS = 0.004
ANSWER_STEPS = 25


class Timed(World):
    """A prefill wave takes as long as its tokens."""

    def __init__(self):
        super().__init__()
        self.prefill, self.chunks = ToyStage("prefill", 0, prefill=True, packed=True), []

    def _run(self, call):
        if call.stage is self.prefill:
            self.chunks.append(len(call.inputs[0]))
            self.now += TOKEN_SECONDS * self.chunks[-1]
        return super()._run(call) if call.stage is not self.load else None

    async def read_prompt(self, s, tokens):
        while tokens:
            await s.call(self.prefill, np.zeros(chunk := min(tokens, s.chunk_tokens(self.prefill, tokens))))
            tokens -= chunk

    def caller(self, tokens):
        async def answer(s):
            await self.read_prompt(s, tokens)
            for _ in range(ANSWER_STEPS):
                await s.call(self.load, "a")
            await s.speak(np.zeros(RATE, np.float32), RATE)
            return Reason.COMPLETE

        async def converse(s):
            while request := await s.request():
                await s.respond(request, answer(s))

        return self.open(converse, kind=Kind.TURN, live=True)

    def first_audio(self, session):
        self.read(session)
        self.send(session, "go")
        self.do(session, session.commit)
        started = self.now
        while not session.output.generated_seconds > session.output.sent_seconds:
            self.step()
        return self.now - started


@pytest.mark.parametrize(
    ("tokens", "head_start", "own"), [(1400, 12, 20), (8000, 12, 20), (1400, 1, 20), (1400, 1, 100)]
)
def test_a_long_prompt_costs_another_caller_one_slice_and_still_ends(tokens, head_start, own):
    world = Timed()
    neighbour = world.caller(own)
    alone = world.first_audio(neighbour)
    world.settle()
    world.now += 10
    long = world.caller(tokens)
    world.send(long, "go")
    world.do(long, long.commit)
    for _ in range(head_start):
        world.step()
    assert world.first_audio(neighbour) <= alone + CPU_PACE.slice_seconds + 1e-6
    world.settle()
    assert long.output.generated_seconds == 1
    assert max(world.chunks[1:]) * TOKEN_SECONDS <= CPU_PACE.slice_seconds + 1e-6


@pytest.mark.parametrize("own", [20, 100])
def test_the_answer_to_a_long_prompt_waits_for_another_callers_first_audio(own):
    world = Timed()
    neighbour = world.caller(own)
    alone = world.first_audio(neighbour)
    world.settle()
    world.now += 10
    long = world.caller(1400)
    world.send(long, "go")
    world.do(long, long.commit)
    while world.log[-1] != ("load", [long.slot]):
        world.step()
    world.load.max_batch = 1
    assert world.first_audio(neighbour) <= alone + 2 * world.load.seconds + 1e-6


def test_a_few_tokens_over_the_budget_take_no_step_of_their_own():
    world = Timed()
    world.first_audio(world.caller(100))
    world.first_audio(world.caller(22 + 25))
    assert world.chunks == [100, 22, 25]


def test_a_caller_who_is_alone_reads_its_prompt_in_full_chunks():
    world = Timed()
    world.first_audio(world.caller(1024))
    assert world.chunks == [256] * 4


@pytest.mark.parametrize("head_start", [1, 60])
def test_a_backlog_of_audio_waits_for_other_callers_answers(head_start):
    world, listen = Timed(), ToyStage("listen", 0.02)

    async def hear(s):
        request = await s.request()
        while await s.receive(request) is not None:
            await s.call(listen)

    neighbour, flooding = world.caller(20), world.open(hear, kind=Kind.TURN, live=True)
    alone = world.first_audio(neighbour)
    world.settle()
    world.now += 10
    world.send(flooding, np.zeros(198 * RATE, np.float32))
    for _ in range(head_start):
        world.step()
    assert world.first_audio(neighbour) <= alone + listen.seconds + 1e-6
    assert flooding.input.samples > 100 * RATE


@pytest.mark.parametrize(("live", "sizes"), [(True, [100, 20]), (False, [4] * 30)])
def test_a_live_session_that_is_behind_takes_all_that_waits_in_one_piece(live, sizes):
    world, taken = World(), []

    async def hear(s):
        request = await s.request()
        while (piece := await s.receive(request)) is not None:
            taken.append(piece)

    session = world.open(hear, kind=Kind.TURN, live=live)
    for piece in np.arange(120, dtype=np.float32).reshape(30, 4):
        world.send(session, piece)
    world.settle()
    assert [len(piece) for piece in taken] == sizes
    assert np.concatenate(taken).tolist() == list(range(120))


def test_a_session_that_has_ended_needs_no_collection():
    gc.disable()
    try:
        world = World()
        world.send(session := world.open(), "some text")
        world.send(session, None)
        world.drain(session)
        world.scheduler.finished.clear()
        world.step()
        gone, session = weakref.ref(session), None
        assert gone() is None
    finally:
        gc.enable()


def test_only_prompts_that_were_wanted_twice_survive_a_rest():
    world, reads = World(), []

    def call(prompt):
        async def converse(s):
            async def read():
                reads.append(prompt)
                s.pages[world.pool].grow(32)

            await s.prompt(world.pool, prompt, 32, read)

        world.open(converse)
        world.settle()

    for prompts in (["once", "twice", "twice"], ["once", "twice"], ["once"]):
        for prompt in prompts:
            call(prompt)
        unused = world.pool.shed()
    assert reads == ["once", "twice", "once"]
    assert len(unused) == world.pool.size - 4
