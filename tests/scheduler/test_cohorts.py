"""Cohorts, and a card's pace of prefill, on a virtual clock."""

import numpy as np
import pytest
from toy import RATE, ToyStage, World

from antiphon.scheduler.limits import CPU_PACE, GPU_PACE
from antiphon.scheduler.session import Kind

UNIT = [ToyStage(name, phase=phase) for phase, name in enumerate(["hear", "think", "speak"])]
PREFILL = ToyStage("prefill", seconds=0.006, prefill=True, packed=True)


def caller(world, thoughts=3, playing=True, live=True):
    """One unit. A caller that is `playing` has ten seconds of audio in hand."""

    async def converse(s):
        if playing:
            await s.speak(np.zeros(10 * RATE, np.float32), RATE)
        for stage in (UNIT[0], *[UNIT[1]] * thoughts, UNIT[2]):
            await s.call(stage)

    return world.open(converse, live=live).slot


def until(world, name):
    while not world.log or world.log[-1][0] != name:
        world.step()


def reader(world, chunks):
    async def converse(s):
        for _ in range(chunks):
            await s.call(PREFILL, np.zeros(256))

    world.open(converse, live=True)


@pytest.mark.parametrize("live", [True, False])
def test_a_cohort_waits_for_its_slowest_and_those_who_come_later_form_the_next(live):
    world = World(sessions=8)
    a, b = caller(world, 1, live=live), caller(world, 3, live=live)
    until(world, "think")
    c = caller(world, 1, live=live)
    until(world, "speak")
    d = caller(world, 1, live=live)
    world.settle()
    first = [("hear", [a, b]), ("think", [a, b]), ("think", [b]), ("think", [b]), ("speak", [a, b])]
    assert world.log == [*first, *((stage.name, [c, d]) for stage in UNIT)]


def test_a_caller_with_nothing_to_play_joins_a_cohort_that_has_audio_in_hand():
    world = World()
    playing = caller(world)
    until(world, "think")
    silent = caller(world, playing=False)
    world.settle()
    assert world.log[2:4] == [("hear", [silent]), ("think", [silent, playing])]
    assert world.log[-1] == ("speak", [silent, playing])


def test_such_a_caller_does_not_hold_up_another_like_it():
    world = World()
    first = caller(world, playing=False)
    until(world, "think")
    caller(world, playing=False)
    world.settle()
    assert [slots for _, slots in world.log[:5]] == [[first]] * 5


def test_a_stream_of_listeners_holds_a_cohort_up_once():
    async def listen(s):
        while True:
            await s.call(UNIT[0])

    world = World()
    caller(world)
    until(world, "think")
    world.open(listen, live=True)
    for _ in range(12):
        world.step()
    assert [name for name, _ in world.log[:7]] == ["hear", "think", "hear", "think", "think", "speak", "hear"]


def test_a_live_cohort_does_not_wait_for_other_calls():
    world = World()
    caller(world, 50, live=False)
    until(world, "think")
    live = caller(world, 1)
    until(world, "speak")
    assert [live in slots for _, slots in world.log[2:]] == [True] * 3


@pytest.mark.parametrize(("pace", "between"), [(CPU_PACE, 1), (GPU_PACE, 2)])
def test_on_a_card_a_cohort_takes_several_steps_between_prefill_waves(pace, between):
    world = World(pace=pace)
    caller(world, 20)
    reader(world, 5)
    world.settle()
    assert [name == "prefill" for name, _ in world.log[: 5 * (1 + between)]] == [True, *[False] * between] * 5


@pytest.mark.parametrize(("pace", "run"), [(CPU_PACE, 1), (GPU_PACE, 4)])
def test_on_a_card_frames_wait_for_a_bounded_run_of_prefill_waves(pace, run):
    async def frames(s):
        for _ in range(3):
            await s.speak(np.zeros(RATE, np.float32), RATE)
            await s.call(world.load, "a")

    async def converse(s):
        await s.accompany(await s.request(), frames(s))

    world = World(pace=pace)
    world.send(world.open(converse, kind=Kind.FRAME, live=True), np.zeros(1, np.float32))
    reader(world, 20)
    world.settle()
    assert [name for name, _ in world.log[: 3 * (run + 1)]] == [*["prefill"] * run, "load"] * 3


@pytest.mark.parametrize(("pace", "steps_before_the_voice"), [(CPU_PACE, 9), (GPU_PACE, 1)], ids=["cpu", "gpu"])
def test_on_a_gpu_the_answers_of_a_turn_model_take_turns(pace, steps_before_the_voice):
    world, think, speak = World(pace=pace), ToyStage("think"), ToyStage("speak")

    def answer_with(stages):
        async def answer(s):
            for stage in stages:
                await s.call(stage)

        async def converse(s):
            await s.respond(await s.request(), answer(s))

        world.send(world.open(converse, kind=Kind.TURN, live=True), "Hello.")

    answer_with([think] * 9)
    until(world, "think")
    answer_with([speak])
    until(world, "speak")
    assert len(world.log) - 1 == steps_before_the_voice
