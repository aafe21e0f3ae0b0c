"""Times typical calls on a loaded model, to find how many live ones its engine can hold without gaps."""

import math
from contextlib import ExitStack

import numpy as np

from antiphon.api.backend import Backend
from antiphon.scheduler.errors import AtCapacity
from antiphon.scheduler.events import Audio, Samples
from antiphon.scheduler.session import Kind, SessionPlan

# The share of the engine's time that a full server takes. The rest is for callers who begin at once, and long contexts.
BUSY_SHARE = {"cpu": 0.6, "cuda": 0.75}
GPU_ROUNDS = 6
FRAMES_SECONDS = 0.96
SENTENCE = "The quick brown fox jumps over the lazy dog, while seven small children watch from the old wooden fence."
QUESTION = "Can you tell me something about elephants?"


def live_capacity(backend: Backend, plan: SessionPlan) -> int:
    """How many live sessions like `plan`, which is not live, keep a warm and idle engine at BUSY_SHARE.

    A CPU gains little from batches, so one call decides. On a GPU, each round runs as many as the last predicted.
    """
    device, slots = backend.setup.device.type, backend.limits.sessions
    assert slots
    calls, speech = 1, _callers_speech(backend, plan)
    for _ in range(GPU_ROUNDS if device == "cuda" else 1):
        tried, share = _busy_share(backend, plan, calls, speech)
        calls = max(1, min(slots, math.floor(tried * BUSY_SHARE[device] / share)))
        if abs(calls - tried) <= tried // 20:
            break
    return calls


def _callers_speech(backend: Backend, plan: SessionPlan) -> tuple[Samples, int] | None:
    """What each caller says. A turn model answers only speech, so it gets the start of an answer of its own."""
    if plan.kind is Kind.SPEECH:
        return None
    if plan.kind is Kind.TURN:
        with backend.start(plan, QUESTION) as session:
            session.send(None)
            if chunks := [event for event in session if isinstance(event, Audio)]:
                return np.concatenate([chunk.samples for chunk in chunks])[: 3 * chunks[0].rate], chunks[0].rate
    noise = np.random.default_rng(0).uniform(-0.1, 0.1, round(FRAMES_SECONDS * plan.input_rate))
    return noise.astype(np.float32), plan.input_rate


def _busy_share(
    backend: Backend, plan: SessionPlan, calls: int, speech: tuple[Samples, int] | None
) -> tuple[int, float]:
    """Runs up to that many calls at once. Returns how many fitted, and the engine's time over their length."""
    before = backend.stage_seconds()
    with ExitStack() as stack:
        sessions = []
        for _ in range(calls):
            try:
                sessions.append(stack.enter_context(backend.start(plan)))
            except AtCapacity:
                break
        for session in sessions:
            session.send(*speech) if speech else session.send(SENTENCE)
            session.send(None)
        spoken = sum(len(each.samples) / each.rate for one in sessions for each in one if isinstance(each, Audio))
    # A frame model reads its prompt once in a call, however long that lasts.
    once = {stage.name for stage in backend.model.stages if stage.prefill and plan.kind is Kind.FRAME}
    busy = sum(seconds - before.get(name, 0) for name, seconds in backend.stage_seconds().items() if name not in once)
    heard = len(speech[0]) / speech[1] if speech else 0
    return len(sessions), max(busy, 1e-6) / max(spoken / len(sessions), heard, FRAMES_SECONDS)
