"""The trained models that put a question to the model under test, and listen to its answer."""

import re
from difflib import SequenceMatcher
from typing import Self

import numpy as np

from antiphon.api.backend import Backend
from antiphon.model_defs.base.model import Model, Setup
from antiphon.model_defs.base.settings import Settings
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.hearing.monitor import Hearing, Monitor
from antiphon.model_defs.registry import DEFAULT_SPEECH_MODEL
from antiphon.scheduler.events import Audio, Event, Heard, Samples
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

RECOGNISER = "openai/whisper-base"

Speech = tuple[Samples, int]  # with its rate


class _Recogniser(Model):
    """Whisper alone, as a model that only sends `Heard`."""

    kind = Kind.TURN
    output_rate = 16_000

    def __init__(self, setup: Setup) -> None:
        assert isinstance(setup.weights, str)
        self._hearing = Hearing(setup.weights, setup.weights, setup)

    @property
    def stages(self) -> list[Stage]:
        return self._hearing.stages

    def plan(self, settings: Settings) -> SessionPlan:
        return self.session_plan(settings, self._listen, self._hearing.pages)

    async def _listen(self, s: SessionCore) -> None:
        monitor = Monitor(s, self._hearing)
        while request := await s.request():
            while isinstance(samples := await s.receive(request), np.ndarray):
                await monitor.hear(samples)
            await monitor.end_speech()


class Judge:
    """Speaks with Piper, and transcribes with Whisper. Both run on the CPU, whatever the model under test runs on."""

    def __init__(self, recogniser: str | None) -> None:
        one = Limits(sessions=1)
        self._voice = Backend(DEFAULT_SPEECH_MODEL, device="cpu", limits=one)
        self._ear = Backend(
            _Recogniser, weights=recogniser or RECOGNISER, device="cpu", precision="float32", limits=one
        )

    def say(self, text: str) -> Speech:
        with self._voice.open(text=text, seed=0) as session:
            session.send(None)
            return speech_of(list(session))

    def transcribe(self, speech: Speech) -> str:
        with self._ear.open() as session:
            session.send(np.clip(speech[0], -1, 1), speech[1])
            session.send(None)
            return " ".join(event.text for event in session if isinstance(event, Heard))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._voice.close()
        self._ear.close()


def speech_of(events: list[Event]) -> Speech:
    chunks = [event for event in events if isinstance(event, Audio)]
    samples = np.concatenate([np.zeros(0, np.float32), *(chunk.samples for chunk in chunks)])
    return samples, chunks[0].rate if chunks else 16_000


def words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def agreement(one: str, other: str) -> float:
    """The share of their words that two texts have in common, in order: from 0 to 1."""
    return SequenceMatcher(None, words(one), words(other), autojunk=False).ratio() if words(one) else 0.0
