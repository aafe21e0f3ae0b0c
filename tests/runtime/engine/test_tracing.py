"""NVTX ranges, which tests/profiling/test_profile.py follows into a real report."""

from contextlib import contextmanager

from harness import load, run


def test_each_stage_runs_inside_its_range_and_a_step(monkeypatch):
    stack, seen = [], set()

    @contextmanager
    def record(name, rows):
        stack.append(name)
        seen.add(tuple(stack))
        yield
        stack.pop()

    monkeypatch.setattr("antiphon.engine.tracing._annotator", lambda: record)
    with load("piper") as runtime:
        run(runtime, "Hello.")
    assert seen == {("step",), *(("step", name) for name in ("voice.text", "voice.flow", "voice.vocoder", "wait"))}
