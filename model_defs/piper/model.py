"""The model `piper`: incremental text to speech."""

from collections.abc import Awaitable, Callable, Sized
from functools import partial

import numpy as np

from antiphon.model_defs.base.model import Model, Setup, named_parts
from antiphon.model_defs.base.settings import (
    Settings,
    Speed,
)
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import StageRate, Workload
from antiphon.model_defs.piper.catalog import HUB_VOICES, Catalog
from antiphon.model_defs.piper.voice import Speaker, Voice
from antiphon.model_defs.text.phrases import Phrase
from antiphon.scheduler.events import Reason
from antiphon.scheduler.inputs import Piece
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

FEED_CHARACTERS = 64  # a long segment is read as it is spoken, so that the first audio does not wait for its end
LETTERS_PER_SECOND = 15


class PiperSettings(Settings):
    text: str | None = None
    voice: str | None = None
    speed: Speed = 1.0


class Piper(Model):
    kind = Kind.SPEECH
    settings_type = PiperSettings
    live_per_core = 4

    def __init__(self, setup: Setup) -> None:
        self.voices = Catalog(named_parts(setup.weights, "voice").get("voice", HUB_VOICES), setup)
        self.output_rate = self.voices.get(None).rate

    @property
    def stages(self) -> list[Stage]:
        return self.voices.stages

    @property
    def voice_names(self) -> list[str]:
        return self.voices.names

    def plan(self, settings: PiperSettings) -> SessionPlan:
        return self.session_plan(settings, partial(read_requests, self.voices.get(settings.voice), settings.speed))

    def workload(self) -> Workload:
        return voice_workload(self.voices.get(None))


def voice_workload(voice: Voice) -> Workload:
    """A voice's workload. A generated one reads bytes as phonemes, so each lasts as long as a letter does in speech."""
    vocoder = voice.vocoder
    frames = voice.rate / vocoder.hop_samples

    def encode(slot: int, ids: Sized, length: int, counter: int, speed: float, *speaker: int) -> object:
        prior = np.zeros((len(ids), 2 * voice.config.width), np.float32)
        return prior, np.full(len(ids), round(frames / LETTERS_PER_SECOND / speed))

    return Workload({vocoder: StageRate(frames / vocoder.chunk_frames[-1], -1)}, {voice.text: encode})


async def read_requests(voice: Voice, speed: float, s: SessionCore) -> None:
    while request := await s.request():
        await s.respond(request, read_aloud(s, voice, partial(s.receive, request), speed))


async def read_aloud(
    s: SessionCore, voice: Voice, receive: Callable[[], Awaitable[Piece | None]], speed: float = 1.0
) -> Reason:
    phraser, speaker = voice.phraser(), Speaker(s, voice, speed)

    async def say(phrases: list[Phrase]) -> None:
        for phrase in phrases:
            await speaker.say(await speaker.prepare(phrase.spoken))

    while isinstance(segment := await receive(), str):  # a segment stop keeps the unfinished phrase
        for start in range(0, len(segment), FEED_CHARACTERS):
            text = segment[start : start + FEED_CHARACTERS]
            await say(phraser.feed(text))
            await s.spend(len(text))  # text with nothing to say calls no stage, and would hold the engine
    await say(phraser.flush())  # reached only at a commit or the sentinel
    return Reason.COMPLETE if speaker.started else Reason.EMPTY
