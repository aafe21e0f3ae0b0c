"""The one way that tests run a session, for every model."""

import threading
import time
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

import antiphon
from antiphon.scheduler.session import Kind

COMMIT = object()
PATIENCE = 120  # seconds: only ever reached by a hang


def load(model, weights="tiny", precision="float32", device="cpu", kv_cache=None, options=None, **limits):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", antiphon.NoiseWarning)
        return antiphon.Runtime(
            model,
            weights=weights,
            device=device,
            precision=precision,
            limits=antiphon.Limits(**limits),
            kv_cache=kv_cache,
            options=options,
        )


@dataclass
class Result:
    events: list

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def audio(self):
        return np.concatenate([np.zeros(0, np.float32), *(event.samples for event in self.of(antiphon.Audio))])

    @property
    def text(self):
        return "".join(event.text for event in self.of(antiphon.Text))

    @property
    def heard(self):
        return " ".join(event.text for event in self.of(antiphon.Heard))

    @property
    def ends(self):
        return [event.reason for event in self.of(antiphon.ResponseEnd)]

    @property
    def done(self):
        (done,) = self.of(antiphon.Done)
        assert done is self.events[-1]
        return done


def read(session, until=antiphon.Done):
    """Events up to and including the first of the kind `until`."""
    events = []
    while not events or not isinstance(events[-1], until | antiphon.Done):
        events.append(session.receive(PATIENCE))
    return Result(events)


def send(session, script):
    """Each piece is COMMIT, a picture, a (samples, rate) pair, or anything that `send` takes."""
    for piece in script:
        if piece is COMMIT:
            session.commit()
        elif is_picture(piece):
            session.show(piece)
        else:
            session.send(*piece) if isinstance(piece, tuple) else session.send(piece)


def run(runtime, *script, seed=0, **settings):
    with runtime.open(seed=seed, **settings) as session:
        send(session, [*script, None])
        result = read(session)
    if result.done.error:
        raise result.done.error
    return result


def assert_same(one, other, tolerance=1e-4):
    assert [type(event) for event in one.events] == [type(event) for event in other.events]
    assert (one.heard, one.text, one.ends) == (other.heard, other.text, other.ends)
    np.testing.assert_allclose(one.audio, other.audio, rtol=0, atol=tolerance)


def sound(seconds, seed=0):
    """Tiny weights take any sound for speech."""
    return np.random.default_rng(seed).uniform(-0.3, 0.3, round(seconds * 16_000)).astype(np.float32)


def picture(width=64, height=48, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def is_picture(piece):
    return isinstance(piece, np.ndarray) and piece.ndim == 3


def silence(seconds):
    return np.zeros(round(seconds * 16_000), np.float32)


def conversation(runtime, variant=0):
    """Two requests, which between them use every stage of the model."""
    if runtime._backend.model.kind is Kind.SPEECH:
        return [f"Caller {variant} is here. " + "So " * variant + "it goes on", COMMIT, "And it ends without a stop"]
    if runtime._backend.model.kind is Kind.FRAME:
        return [sound(0.5 + 0.2 * variant, variant), COMMIT, sound(0.3)]
    shown = [picture(64 + 20 * variant, seed=variant)] * bool(runtime._backend.model.picture_format)
    return [
        *shown,
        sound(1.3 + 0.1 * variant, variant),
        COMMIT,
        *shown * 2,
        "Tell me " + "more " * variant + "about it.",
    ]


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def wait_until_idle(runtime):
    """Until the engine has nothing to run: every session is waiting for its caller."""
    engine = runtime._backend.engine

    def idle():
        with engine.lock:
            sessions = engine.scheduler.sessions
            return not engine.scheduler._touched and all(_all_parked(session.root) for session in sessions)

    wait_for(idle)


def _all_parked(task):
    return (task.done or task in task.session.parked) and all(map(_all_parked, task.children))


@contextmanager
def watching(runtime, before=None, after=None):
    """Yields a growing list of (stage, slots). `before` and `after` get the same, on the engine's thread."""
    runner, waves = runtime._backend.engine.runner, []
    launch = runner.launch

    def watched(stage, slots, inputs):
        waves.append((stage, slots))
        if before:
            before(stage, slots)
        result = launch(stage, slots, inputs)
        if after:
            after(stage, slots)
        return result

    runner.launch = watched
    try:
        yield waves
    finally:
        runner.launch = launch


@contextmanager
def held(runtime, stage_name=None):
    """Stops the engine just before it runs the named stage, or any. Yields an Event that is set once it is there."""
    reached, released = threading.Event(), threading.Event()

    def hold(stage, slots):
        if stage_name in (None, stage.name):
            reached.set()
            released.wait(PATIENCE)

    with watching(runtime, before=hold):
        try:
            yield reached
        finally:
            released.set()


def run_together(runtime, callers):
    """Each caller is (script, settings). All have sent everything before the engine runs a stage."""
    with held(runtime):
        sessions = [runtime.open(**{"seed": 0} | settings) for _, settings in callers]
        for session, (script, _) in zip(sessions, callers, strict=True):
            send(session, [*script, None])
    return [read(session) for session in sessions]


def resources(runtime):
    stats = runtime.stats()
    reserved = [cache.pool.reserved for cache in runtime._backend.engine.memory.caches]
    return stats.sessions, stats.live_sessions, stats.free_slots, stats.free_pages, reserved
