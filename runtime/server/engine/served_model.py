"""The loaded model with the server's voices and defaults: warmed up, measured, and ready to plan sessions."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from antiphon.api.calibration import live_capacity
from antiphon.audio.clips import read_clip
from antiphon.model_defs.base.notes import EndSpeech, Expect, TurnDetection, Watch
from antiphon.model_defs.base.settings import Settings
from antiphon.scheduler.errors import AntiphonError, Unsupported
from antiphon.scheduler.events import Audio
from antiphon.scheduler.inputs import Note
from antiphon.scheduler.session import Kind, SessionPlan
from antiphon.server.config import Config
from antiphon.server.engine.interface import ModelInfo

log = logging.getLogger("antiphon")


class _DictationSettings(Settings):
    language: str = "auto"
    detection: TurnDetection | None = None


class ServedModel:
    """Its methods may be slow, so call them on a thread. A session's `given` settings are `EngineClient.open`'s."""

    def __init__(self, config: Config) -> None:
        assert config.load
        backend = self.backend = config.load()
        model = backend.model
        self._voices: dict[str, Any] = {}
        for name, _, path in (voice.partition("=") for voice in config.voices):
            if path and not model.clones:
                raise Unsupported(f"{backend.name} cannot clone a recording, so --voice takes only a name")
            self._voices[name] = read_clip(path) if path and not model.names_voice(path) else path or name
            backend.plan(backend.settings(voice=self._voices[name]))
        self._defaults: dict[str, Any] = {"voice": next(iter(self._voices), None), "instructions": config.instructions}
        self._defaults |= {"language": config.language, "voices": list(self._voices) if model.takes("voices") else None}
        self.slowest_step_seconds = self._warm_up()
        if backend.live_is_a_guess and not backend.generated:  # noise has no typical call
            log.info("timing typical calls")
            backend.limit_live_sessions(live_capacity(backend, self.plan({"seed": 0})))
            log.info("the engine keeps up with %d live calls (limit: live_sessions)", backend.limits.live_sessions)
        self.info = self._describe()

    def plan(self, given: dict[str, Any]) -> SessionPlan:
        if given.get("dictation") and (dictation := self.backend.model.dictation):
            return dictation(self._language(given), bool(given.get("live")))
        return self.backend.plan(self._settings(given))

    def revise(self, given: dict[str, Any]) -> Note:
        """A note that gives an open session these settings."""
        if given.get("dictation"):
            self.plan(given)  # refuses an unknown language
            return Expect(self._language(given))
        return self.backend.model.revise(self._settings(given))

    def _language(self, given: dict[str, Any]) -> str:
        return given.get("language") or self._defaults["language"] or _DictationSettings.language

    def _settings(self, given: dict[str, Any]) -> Settings:
        given = self._defaults | {name: value for name, value in given.items() if value is not None}
        if given.get("read_aloud"):
            given["instructions"] = None
        if isinstance(voice := given["voice"], str):
            given["voice"] = self._voices.get(voice, voice)
        return self.backend.settings(**given)

    def _warm_up(self) -> float:
        """Holds a call up to its first audio. Returns the seconds of its slowest step."""
        log.info("warming up")
        model, steps = self.backend.model, [0.0]
        self.backend.observe(lambda stage, rows, seconds: steps.append(seconds))
        with self.backend.start(self.plan({}), None if model.kind is Kind.FRAME else "Hello.") as session:
            if model.kind is not Kind.SPEECH:
                session.send(np.zeros(model.input_rate // 4, np.float32), model.input_rate)
            session.send(None)
            next((event for event in session if isinstance(event, Audio)), None)
            if session.done and isinstance(session.done.error, AntiphonError):
                raise session.done.error
        self.backend.observe(None)
        return max(steps)

    def _describe(self) -> ModelInfo:
        backend, model = self.backend, self.backend.model
        info = ModelInfo(
            name=backend.name,
            kind=model.kind,
            input_rate=model.input_rate,
            output_rate=model.output_rate,
            settings=model.settings_type.declared(),
            notes=model.notes,
            clones=model.clones,
            revises=model.revises,
            judges_turns=model.judges_turns,
            transcribes=model.transcribes,
            picture_format=model.picture_format,
            voices=tuple(dict.fromkeys([*self._voices, *model.voice_names])),
            generated=backend.generated,
            limits=backend.limits,
            unit_seconds=model.unit_seconds,
        )
        if not model.dictation:
            return info
        dictation = replace(
            info,
            kind=Kind.TURN,
            input_rate=self.plan({"dictation": True}).input_rate,
            settings=_DictationSettings.declared(),
            notes=frozenset({EndSpeech, Watch}),
            revises=True,
            judges_turns=False,
        )
        return replace(info, dictation=dictation)
