"""The model `cascade`: voice activity, speech recognition, a language model and a voice, one after another."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from antiphon.model_defs.base.model import Model, Setup, Sources, named_parts
from antiphon.model_defs.base.notes import AddItem, Aside, DeleteItem, EndSpeech
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import Workload
from antiphon.model_defs.cascade.chat import TOKEN_CHARACTERS, Chat, LocalBrief
from antiphon.model_defs.cascade.chat_server import ChatServer, RemoteChat, is_url
from antiphon.model_defs.cascade.conversation import Conversation, Revision
from antiphon.model_defs.cascade.settings import CascadeOptions, CascadeSettings
from antiphon.model_defs.cascade.thinker import Thinker
from antiphon.model_defs.cascade.turn_taking import NODS
from antiphon.model_defs.cascade.utterance import Ears
from antiphon.model_defs.cascade.workload import workload
from antiphon.model_defs.cascade.writing import Brief
from antiphon.model_defs.hearing import smart_turn
from antiphon.model_defs.hearing.dictation import dictation_plan
from antiphon.model_defs.hearing.transcriber import Transcriber
from antiphon.model_defs.hearing.transcripts import check_language
from antiphon.model_defs.hearing.vad import VoiceActivity
from antiphon.model_defs.loading.checkpoint import GENERATED
from antiphon.model_defs.piper.catalog import HUB_VOICES, Catalog
from antiphon.model_defs.piper.model import Piper, read_requests
from antiphon.scheduler.errors import InvalidInput, Unsupported, WeightsError
from antiphon.scheduler.pages import pages_for
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

PARTS = {"ear": "openai/whisper-base", "thinker": "HuggingFaceTB/SmolLM2-360M-Instruct", "voice": HUB_VOICES}
NO_PART = "none"  # as the source of `turn`, which is optional
MOST_VOICES = 16  # of one session

log = logging.getLogger("antiphon")


class Cascade(Model):
    kind = Kind.TURN
    settings_type = CascadeSettings
    options_type = CascadeOptions
    notes = frozenset({EndSpeech, AddItem, DeleteItem, Aside})
    revises = True
    transcribes = True

    def __init__(self, setup: Setup) -> None:
        parts = cascade_parts(setup.weights)
        self.thinker: Thinker | ChatServer
        if is_url(parts["thinker"]):
            self.thinker = ChatServer(parts["thinker"], CascadeOptions(**setup.options), setup.limits)
        elif setup.options:
            raise Unsupported(f"the option {min(setup.options)} is for a thinker that is a chat server's URL")
        else:
            log.info("loading the thinker (%s)", parts["thinker"])
            self.thinker = Thinker(parts["thinker"], setup)
        log.info("loading the ear (%s)", parts["ear"])
        self.vad, self.ear = VoiceActivity(parts["ear"], setup.memory), Transcriber(parts["ear"], setup)
        nods = self.ear.primed("ear.nod", NODS) if self.ear.trained else None
        self.ears = Ears(self.vad, self.ear, nods, _load_smart_turn(parts.get("turn")) if nods else None)
        self.judges_turns = bool(self.ears.smart_turn)
        self.voices = Catalog(parts["voice"], setup)
        self.output_rate = self.voices.get(None).rate

    @property
    def stages(self) -> list[Stage]:
        thinker, nods = self.thinker, [self.ears.nods] if self.ears.nods else []
        thinking = [thinker, thinker.step, thinker.constrained] if isinstance(thinker, Thinker) else []
        return [self.vad, self.ear, *nods, self.ear.step, *thinking, *self.voices.stages]

    @property
    def voice_names(self) -> list[str]:
        return self.voices.names

    @property
    def dictation(self) -> Callable[[str, bool], SessionPlan] | None:
        return partial(dictation_plan, self.vad, self.ear)

    def plan(self, settings: CascadeSettings) -> SessionPlan:
        if settings.read_aloud:
            plan = self.session_plan(settings, partial(read_requests, self.voices.get(settings.voice), settings.speed))
            return replace(plan, kind=Kind.SPEECH)
        first, pages = self.revise(settings), dict(self.ear.pages)
        if isinstance(self.thinker, Thinker) and isinstance(first.brief, LocalBrief):
            pages[self.thinker.kv.pool] = pages_for(first.brief.context_tokens)
        return self.session_plan(settings, partial(self._converse, first), pages)

    @classmethod
    def generated_like(cls, weights: Sources, source: str) -> Sources:
        thinker = cascade_parts(weights)["thinker"]
        return dict.fromkeys(PARTS, source) | {"thinker": thinker} if is_url(thinker) else source

    @classmethod
    def speech_model(cls, weights: Sources) -> tuple[type[Model], Sources]:
        return Piper, cascade_parts(weights)["voice"]

    def workload(self) -> Workload:
        thinker = self.thinker if isinstance(self.thinker, Thinker) else None
        return workload(self.vad, self.ear, thinker, self.voices.get(None))

    def revise(self, settings: CascadeSettings) -> Revision:
        thinker, others = self.thinker, json.loads(settings.voices or "[]")
        if not (isinstance(others, list) and len(others) <= MOST_VOICES and all(isinstance(n, str) for n in others)):
            raise InvalidInput(f"voices must be a list of at most {MOST_VOICES} voices' names")
        brief = LocalBrief.prepare(thinker, settings) if isinstance(thinker, Thinker) else Brief.of(settings)
        voices = tuple(map(self.voices.get, [settings.voice, *others] if settings.audio else [None]))
        language = check_language(self.ear, settings.language)
        return Revision(settings.detection, language, brief, voices, settings.audio, settings.speed)

    async def _converse(self, first: Revision, s: SessionCore) -> None:
        thinker = self.thinker
        writer = Chat(s, thinker) if isinstance(thinker, Thinker) else RemoteChat(s, thinker)
        usual = thinker.usual_context_tokens if isinstance(thinker, Thinker) else thinker.context_tokens
        await Conversation(s, self.ears, writer, first, TOKEN_CHARACTERS * usual).run()


def cascade_parts(weights: Sources) -> dict[str, str]:
    """The source of each part. A lone checkpoint is the thinker; a folder may hold parts in folders of their names."""
    if not isinstance(weights, str):
        return PARTS | named_parts(weights, *PARTS, "turn")
    if weights in GENERATED:
        return dict.fromkeys(PARTS, weights)
    folders = {part: str(folder) for part in (*PARTS, "turn") if (folder := Path(weights) / part).is_dir()}
    return PARTS | ({"turn": NO_PART} | folders if folders else {"thinker": weights})


def _load_smart_turn(source: str | None) -> smart_turn.SmartTurn | None:
    """Smart Turn, from the hub unless a source is named. It is optional, so only one that was named must load."""
    try:
        return None if source == NO_PART else smart_turn.SmartTurn(source or smart_turn.HUB, os.cpu_count() or 1)
    except WeightsError as error:
        if source:
            raise
        log.info("going on without Smart Turn, so the pause and the transcript end a turn: %s", error)
        return None
