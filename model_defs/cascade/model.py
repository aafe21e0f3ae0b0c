"""The model `cascade`: voice activity, speech recognition, a language model and a voice, one after another."""

import logging
import math
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

from antiphon.model_defs.base.model import Model, Setup, Sources, named_parts
from antiphon.model_defs.base.notes import Aside, EndSpeech, Said, TurnDetection
from antiphon.model_defs.base.sampler import Sampling
from antiphon.model_defs.base.settings import (
    INTERNAL,
    RepetitionPenalty,
    Settings,
    Temperature,
    TopK,
    TopP,
)
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import Workload
from antiphon.model_defs.cascade.chat import Chat, Exchange, SessionConfig
from antiphon.model_defs.cascade.listener import Listener, NewSettings
from antiphon.model_defs.cascade.thinker import Thinker
from antiphon.model_defs.cascade.workload import workload
from antiphon.model_defs.hearing.transcriber import Transcriber
from antiphon.model_defs.hearing.vad import VoiceActivity
from antiphon.model_defs.loading.checkpoint import GENERATED
from antiphon.model_defs.piper.catalog import HUB_VOICES, Catalog
from antiphon.model_defs.piper.model import Piper, read_aloud, read_requests
from antiphon.model_defs.piper.voice import Speaker, Voice
from antiphon.model_defs.text.phrases import Phrase, Phraser
from antiphon.scheduler.events import Reason, Text
from antiphon.scheduler.pages import pages_for
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

PARTS = {"ear": "openai/whisper-base", "thinker": "HuggingFaceTB/SmolLM2-360M-Instruct", "voice": HUB_VOICES}
INSTRUCTIONS = "You are a friendly voice assistant. Reply to the user with one short sentence of at most fifteen words."
CALL_TOKENS_PER_SECOND = 12  # both sides talking fast, with the template's tokens

log = logging.getLogger("antiphon")


class CascadeSettings(Settings):
    text: str | None = None
    audio: bool = True
    instructions: str = INSTRUCTIONS
    voice: str | None = None
    temperature: Temperature = 0.2
    top_k: TopK = 50
    top_p: TopP = 0.9
    repetition_penalty: RepetitionPenalty = 1.0
    read_aloud: Annotated[bool, INTERNAL] = False  # the session is a speech model's, in this model's voice
    detection: Annotated[TurnDetection | None, INTERNAL] = None


@dataclass(frozen=True)
class _Revision(NewSettings):
    config: SessionConfig
    voice: Voice | None

    def __len__(self) -> int:
        return 1 + len(self.config.opening)


class Cascade(Model):
    kind = Kind.TURN
    settings_type = CascadeSettings
    notes = frozenset({EndSpeech, Said, Aside})
    revises = True
    transcribes = True

    def __init__(self, setup: Setup) -> None:
        parts = cascade_parts(setup.weights)
        log.info("loading the thinker (%s)", parts["thinker"])
        self.thinker = Thinker(parts["thinker"], setup)
        log.info("loading the ear (%s)", parts["ear"])
        self.vad = VoiceActivity(parts["ear"], setup.memory)
        self.ear = Transcriber(parts["ear"], setup)
        self.voices = Catalog(parts["voice"], setup)
        self.output_rate = self.voices.get(None).rate

    @property
    def stages(self) -> list[Stage]:
        return [self.vad, self.ear, self.ear.step, self.thinker, self.thinker.step, *self.voices.stages]

    @property
    def voice_names(self) -> list[str]:
        return self.voices.names

    def plan(self, settings: CascadeSettings) -> SessionPlan:
        if settings.read_aloud:
            plan = self.session_plan(settings, partial(read_requests, self.voices.get(settings.voice), 1.0))
            return replace(plan, kind=Kind.SPEECH)
        first = self.revise(settings)
        pages = {self.thinker.kv.pool: pages_for(first.config.context_tokens), **self.ear.pages}
        return self.session_plan(settings, partial(self._converse, first), pages)

    @classmethod
    def speech_model(cls, weights: Sources) -> tuple[type[Model], Sources]:
        return Piper, cascade_parts(weights)["voice"]

    def workload(self) -> Workload:
        return workload(self.vad, self.ear, self.thinker, self.voices.get(None))

    def revise(self, settings: CascadeSettings) -> _Revision:
        turn_tokens = None
        if settings.max_seconds is not None:
            turn_tokens = self.thinker.reply_tokens + math.ceil(settings.max_seconds * CALL_TOKENS_PER_SECOND)
            turn_tokens += 2 * len((settings.text or "").encode())  # the reply may take half of the context
        config = SessionConfig.of(self.thinker, settings.instructions.strip(), Sampling.of(settings), turn_tokens)
        return _Revision(settings.detection, config, self.voices.get(settings.voice) if settings.audio else None)

    async def _converse(self, first: _Revision, s: SessionCore) -> None:
        listener, chat = Listener(s, self.vad, self.ear, first.detection), Chat(s, self.thinker, first.config)
        voice = first.voice
        listening = s.spawn(listener.run())
        await chat.open()
        while await s.more(listener.turns, listening):
            request, words, note = listener.turns[0]
            match note:
                case _Revision():
                    chat.follow(note.config)
                    voice = note.voice
                case Said():
                    chat.remember(words, note.text)
                case Aside():
                    await s.respond(request, _read_aside(s, voice or self.voices.get(None), note.text))
                case _ if words:
                    chat.history.append(Exchange(words, request))
                    await s.respond(request, _speak(s, chat, voice) if voice else _type(s, chat))
                case _:
                    await s.respond(request, _say_nothing())
            listener.turns.popleft()


async def _say_nothing() -> Reason:
    return Reason.EMPTY


async def _read_aside(s: SessionCore, voice: Voice, text: str) -> Reason:
    segments = iter([text])

    async def receive() -> str | None:
        return next(segments, None)

    return await read_aloud(s, voice, receive)


async def _type(s: SessionCore, chat: Chat) -> Reason:
    async def deliver(text: str) -> None:
        chat.history[-1].reply.append((text, 0.0))
        await s.emit(Text(text))

    return await chat.write(deliver)


async def _speak(s: SessionCore, chat: Chat, voice: Voice) -> Reason:
    """Speaks a reply as it is written. The thinker stays in its batch while the voice speaks the finished phrases."""
    phraser, speaker = Phraser(eager=True, english=voice.english), Speaker(s, voice)
    phrases: deque[Phrase] = deque()

    async def deliver(text: str) -> None:
        phrases.extend(phraser.feed(text))
        await s.until(lambda: speaker.started or not phrases)  # until its first audio, the voice goes first

    async def write() -> Reason:
        reason = await chat.write(deliver)
        phrases.extend(phraser.flush())
        return reason

    writing = s.spawn(write())
    while await s.more(phrases, writing):
        utterance = await speaker.prepare(phrases[0].spoken)
        chat.history[-1].reply.append((phrases[0].text, utterance.seconds))
        await s.emit(Text(phrases[0].text))
        await speaker.say(utterance)
        phrases.popleft()
    reason: Reason = writing.result
    return reason


def cascade_parts(weights: Sources) -> dict[str, str]:
    """The source of each part. A lone checkpoint is the thinker; a folder may hold parts in folders of their names."""
    if not isinstance(weights, str):
        return PARTS | named_parts(weights, *PARTS)
    if weights in GENERATED:
        return dict.fromkeys(PARTS, weights)
    folders = {part: Path(weights) / part for part in PARTS}
    return PARTS | ({part: str(folder) for part, folder in folders.items() if folder.is_dir()} or {"thinker": weights})
