"""The number of live calls that a model is given, from the times that its stages report."""

import pytest
from harness import conversation, load, run

from antiphon.api.calibration import BUSY_SHARE, FRAMES_SECONDS, live_capacity


def capacity(model, seconds_of_a_step):
    with load(model, sessions=16) as runtime:
        backend = runtime._backend
        backend.stage_seconds = lambda: {name: seconds_of_a_step * u.steps for name, u in backend.engine.usage.items()}
        calls = live_capacity(backend, backend.plan(backend.settings(seed=0)))
        assert runtime.stats().sessions == 0
        return calls


@pytest.mark.parametrize(("tick_seconds", "calls"), [(0.001, 16), (0.009, 5), (0.02, 2), (1, 1)])
def test_a_frame_model_gets_as_many_calls_as_its_ticks_leave_room_for(tick_seconds, calls):
    assert (FRAMES_SECONDS / 12, BUSY_SHARE["cpu"]) == (0.08, 0.6)
    assert capacity("mimi", tick_seconds) == calls


@pytest.mark.parametrize("model", ["piper", "cascade"])
def test_slower_steps_mean_fewer_calls(model):
    assert capacity(model, 1e-5) > capacity(model, 1) == 1


def test_a_rest_changes_no_answer():
    with load("cascade") as runtime:
        before = [run(runtime, *conversation(runtime)).text for _ in range(2)]
        cache = runtime._backend.model.thinker.kv
        written = cache.pages.count_nonzero()
        runtime._backend.give_back_memory()
        assert 0 < cache.pages.count_nonzero() < written
        assert run(runtime, *conversation(runtime)).text == before[0] == before[1]
