"""Loads the parts, and plans each session."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar

import numpy as np

from antiphon.model_defs.base.model import Clip, Model, Setup
from antiphon.model_defs.base.notes import Listen
from antiphon.model_defs.base.prefill import EMBEDDING
from antiphon.model_defs.base.sampler import Sampling
from antiphon.model_defs.base.settings import (
    INTERNAL,
    AgeSeconds,
    Range,
    RepetitionPenalty,
    Settings,
    Temperature,
    TopK,
    TopP,
)
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import Workload
from antiphon.model_defs.codecs.token2wav.codec import Token2wav
from antiphon.model_defs.codecs.token2wav.excitation import RATE
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint, reading
from antiphon.model_defs.loading.weights import Weights, checkpoint_loaders
from antiphon.model_defs.minicpm_o.call import PATIENCE_UNITS, Call
from antiphon.model_defs.minicpm_o.config import RANDOM, TINY, Config
from antiphon.model_defs.minicpm_o.context import LEAST_WINDOW, LONGEST_UNIT, Context, Prompt
from antiphon.model_defs.minicpm_o.ear import CACHED_UNITS, UNIT_FRAMES, Ear
from antiphon.model_defs.minicpm_o.feed import TOKEN_CHARACTERS, Feed, check_length
from antiphon.model_defs.minicpm_o.reply import SpeechStages
from antiphon.model_defs.minicpm_o.talker import Talker
from antiphon.model_defs.minicpm_o.thinker import Thinker
from antiphon.model_defs.minicpm_o.vocabulary import Vocabulary
from antiphon.model_defs.minicpm_o.voices import Voice, Voices
from antiphon.model_defs.minicpm_o.workload import workload
from antiphon.scheduler.errors import Unsupported
from antiphon.scheduler.pages import pages_for
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

HUB = "openbmb/MiniCPM-o-4_5"
INSTRUCTIONS = "Streaming Omni Conversation."  # what it was trained with
TEXT_TOKENS = 128  # that a call with max_seconds has room for, however short it is
UNUSED = ("vpm.*", "resampler.*", "tts.model.embed_tokens.weight", "tts.projector_spk.*")  # vision; not for duplex

log = logging.getLogger("antiphon")


class MiniCpmSettings(Settings):
    text: str | None = None
    audio: bool = True
    instructions: str = ""  # blank means INSTRUCTIONS
    voice: Clip | None = None
    listen_first: Annotated[int, Range(0, 3600)] = 0  # seconds
    temperature: Temperature = 0.7
    top_k: TopK = 20
    top_p: TopP = 0.8
    repetition_penalty: RepetitionPenalty = 1.05
    report_listening: Annotated[bool, INTERNAL] = False  # it sends `Listened` events
    age_seconds: AgeSeconds = 0.0


class MiniCpmO(Model):
    kind = Kind.TURN
    settings_type = MiniCpmSettings
    sessions: ClassVar[Mapping[str, int]] = {"cpu": 4, "cuda": 16}  # 1.7 GiB each in bfloat16, beside 18 of weights
    # As in OpenBMB's demo: left to itself, the model may answer a question's first word.
    talk_settings: ClassVar[Mapping[str, int]] = {"listen_first": 3}
    clones = True
    notes = frozenset({Listen})
    output_rate = RATE

    def __init__(self, setup: Setup) -> None:
        source = setup.weights or HUB
        if not isinstance(source, str):
            raise Unsupported("minicpm-o is one checkpoint, and has no parts to name: give a hub id or a folder")
        checkpoint = loaders = None
        if source in GENERATED:
            config = TINY if source == "tiny" else RANDOM
            vocabulary = Vocabulary.generated(config.thinker.vocabulary, setup.device, config.unit_tokens)
        else:
            checkpoint = Checkpoint(source)
            with reading(f"config.json of {source}"):
                config = Config.from_json(checkpoint.json("config.json"))
            vocabulary = Vocabulary.load(checkpoint, config.thinker.vocabulary, setup.device)
        log.info("loading token2wav (%s)", source)
        self.codec = Token2wav(source, setup)
        if checkpoint:
            with reading(source):
                loaders = checkpoint_loaders(checkpoint)
        weights = Weights(source, loaders, setup.device, setup.precision)
        log.info("loading the ear, the thinker and the talker (%s)", source)
        self.ear = Ear(config, weights, setup)
        self.thinker = Thinker(config.thinker, weights / "llm", vocabulary, self.ear.heard, setup)
        self.talker = Talker(config, weights / "tts", self.thinker.hidden, setup)
        weights.finish(*UNUSED)
        thinker, talker = self.thinker, self.talker
        unit = [self.ear, thinker.slide, thinker, thinker.step, talker.restart, talker, talker.step, *self.codec.stages]
        for phase, stage in enumerate(unit):
            stage.phase = phase
        self.voices = Voices(checkpoint, self.ear, self.codec, setup.device)
        self._own_voice = self.voices.own
        self._cap = setup.limits.reply_tokens or config.reply_tokens

    @property
    def stages(self) -> list[Stage]:
        thinker, talker, timbre = self.thinker, self.talker, self._own_voice.timbre
        assert timbre
        thinking = [thinker.read, self.ear, thinker, thinker.step, thinker.slide]
        return [*thinking, talker, talker.step, talker.restart, *timbre.stages, *self.codec.stages]

    def plan(self, settings: MiniCpmSettings) -> SessionPlan:
        voice = self._own_voice if settings.audio else None
        if isinstance(settings.voice, Clip):
            voice = self.voices.get(settings.voice, aloud=settings.audio)
        prompt = self._prompt(settings, voice)
        seconds, thinker = settings.max_seconds, self.thinker.kv.pool
        # Silence stands in while it waits for an answer and, without a clock, while it speaks.
        units = CACHED_UNITS if seconds is None else min(CACHED_UNITS, 2 * math.ceil(seconds) + PATIENCE_UNITS + 1)
        pages = {thinker: pages_for(prompt.context_tokens), self.ear.kv.pool: pages_for(units * UNIT_FRAMES)}
        if settings.audio:
            pages[self.talker.kv.pool] = pages_for(self.talker.most_positions(seconds))
        kept = {thinker: (prompt.key, len(prompt.shared))}
        return self.session_plan(settings, partial(self._converse, settings, prompt, voice), pages, kept)

    def workload(self) -> Workload:
        return workload(self.ear, self.thinker, self.talker, self.codec)

    def _prompt(self, settings: MiniCpmSettings, voice: Voice | None) -> Prompt:
        vocabulary, most = self.thinker.vocabulary, self.thinker.context_tokens
        before, after = vocabulary.system(settings.instructions.strip() or INSTRUCTIONS, voiced=bool(voice))
        rows = voice.embeddings if voice else np.zeros((0, self.thinker.width), np.float32)
        tokens = [*before, *[EMBEDDING] * len(rows), *after]
        prompt = Prompt(tokens, rows, (tuple(tokens), voice and voice.digest), most, Sampling.of(settings))
        prompt.check_room(0, "the instructions and the voice")
        check_length(text := (settings.text or "").strip(), TOKEN_CHARACTERS * most)
        prompt.check_room(seeded := len(vocabulary.user(text)) if text else 0, "the text and the prompt")
        if settings.max_seconds is None:
            return prompt
        needed = len(tokens) + max(seeded, TEXT_TOKENS) + LEAST_WINDOW + math.ceil(settings.max_seconds) * LONGEST_UNIT
        return replace(prompt, context_tokens=min(most, needed))

    async def _converse(self, settings: MiniCpmSettings, prompt: Prompt, voice: Voice | None, s: SessionCore) -> None:
        speech = (
            SpeechStages(self.talker, self.codec, voice.timbre) if settings.audio and voice and voice.timbre else None
        )
        context, feed = Context(s, self.ear, self.thinker, prompt), Feed(s, prompt.context_tokens)
        call = Call(s, context, feed, self.thinker.vocabulary, speech, self._cap)
        await call.run(settings.listen_first, settings.report_listening, round(settings.age_seconds))
