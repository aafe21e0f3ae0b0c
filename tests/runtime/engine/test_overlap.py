"""With lookahead, as on a card, one group's frame is launched before the last group's is delivered."""

import pytest
from harness import assert_same, load, run_together, sound


@pytest.mark.parametrize("live", [True, False])
def test_only_live_frames_overlap_and_no_output_changes(live, monkeypatch):
    with load("moshi", sessions=3) as runtime:
        callers = [([sound(0.4, seed)], {"seed": seed, "live": live}) for seed in range(3)]
        plain = run_together(runtime, callers)
        engine, overlapped = runtime._backend.engine, []
        complete = engine.scheduler.complete

        def noting(wave, rows, now):
            overlapped.append(engine._flight is not None)
            complete(wave, rows, now)

        monkeypatch.setattr(engine.scheduler, "complete", noting)
        runtime._backend.model.tick.max_batch, engine.scheduler.lookahead = (
            2,
            True,
        )  # so that one caller is always waiting
        for result, expected in zip(run_together(runtime, callers), plain, strict=True):
            assert_same(result, expected)
    assert any(overlapped) == live
