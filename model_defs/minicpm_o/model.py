"""Loads the parts, and plans each session."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from antiphon.model_defs.base.model import Clip, Model, Setup, Sources, named_parts
from antiphon.model_defs.base.notes import EndSpeech, Listen, Watch
from antiphon.model_defs.base.prefill import EMBEDDING
from antiphon.model_defs.base.sampler import Sampling
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import Workload
from antiphon.model_defs.codecs.token2wav.codec import Token2wav
from antiphon.model_defs.codecs.token2wav.excitation import RATE
from antiphon.model_defs.hearing.monitor import Hearing, Monitor, generated_with_ear
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint, reading
from antiphon.model_defs.loading.weights import Weights, checkpoint_loaders
from antiphon.model_defs.minicpm_o.call import PATIENCE_UNITS, Call
from antiphon.model_defs.minicpm_o.config import RANDOM, TINY, Config
from antiphon.model_defs.minicpm_o.context import LEAST_WINDOW, LONGEST_UNIT, Context, Prompt
from antiphon.model_defs.minicpm_o.ear import CACHED_UNITS, UNIT_FRAMES, Ear
from antiphon.model_defs.minicpm_o.feed import TOKEN_CHARACTERS, Feed, check_length
from antiphon.model_defs.minicpm_o.reply import SpeechStages
from antiphon.model_defs.minicpm_o.settings import MiniCpmOptions, MiniCpmSettings
from antiphon.model_defs.minicpm_o.talker import Talker
from antiphon.model_defs.minicpm_o.thinker import Thinker
from antiphon.model_defs.minicpm_o.vision import Vision
from antiphon.model_defs.minicpm_o.vocabulary import Vocabulary
from antiphon.model_defs.minicpm_o.voices import Voice, Voices
from antiphon.model_defs.minicpm_o.workload import workload
from antiphon.scheduler.errors import Unsupported
from antiphon.scheduler.pages import pages_for
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

HUB = "openbmb/MiniCPM-o-4_5"
INSTRUCTIONS = "Streaming Omni Conversation."  # what it was trained with
TEXT_TOKENS = 128  # that a call with max_seconds has room for, however short it is
UNUSED = ("tts.model.embed_tokens.weight", "tts.projector_spk.*")  # not for duplex
VISION = ("vpm.*", "resampler.*")

log = logging.getLogger("antiphon")


class MiniCpmO(Model):
    kind = Kind.TURN
    settings_type = MiniCpmSettings
    options_type = MiniCpmOptions
    sessions: ClassVar[Mapping[str, int]] = {"cpu": 4, "cuda": 16}  # 1.7 GiB each in bfloat16, beside 18 of weights
    # As in OpenBMB's demo: left to itself, the model may answer a question's first word.
    talk_settings: ClassVar[Mapping[str, int]] = {"listen_first": 3}
    unit_seconds = 1.0
    clones = True
    sees = True
    notes = frozenset({EndSpeech, Listen, Watch})
    output_rate = RATE

    def __init__(self, setup: Setup) -> None:
        parts = named_parts(setup.weights, "model", "ear")
        source = parts.get("model", HUB)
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
        self.vision = seen = None
        if config.vision and MiniCpmOptions(**setup.options).vision:
            self.vision = Vision(config.vision, config.thinker.width, weights, setup)
            self.picture_format, seen = self.vision.format, self.vision.seen
        self.thinker = thinker = Thinker(config.thinker, weights / "llm", vocabulary, self.ear.heard, setup, seen)
        self.talker = talker = Talker(config, weights / "tts", thinker.hidden, setup)
        weights.finish(*UNUSED, *(() if self.vision else VISION))
        self.hearing = Hearing(source, parts.get("ear"), setup)
        self.transcribes = "ear" in parts
        thinking = [self.ear, self.vision, thinker.slide, thinker.look, thinker, thinker.step]
        unit = [*filter(None, thinking), talker.restart, talker, talker.step, *self.codec.stages]
        for phase, stage in enumerate(unit):
            stage.phase = phase
        self.voices = Voices(checkpoint, self.ear, self.codec, setup.device)
        self._own_voice = self.voices.own
        self._cap = setup.limits.reply_tokens or config.reply_tokens

    @classmethod
    def generated_like(cls, weights: Sources, source: str) -> Sources:
        return generated_with_ear(weights, source)

    @property
    def stages(self) -> list[Stage]:
        thinker, talker, timbre = self.thinker, self.talker, self._own_voice.timbre
        assert timbre
        thinking = [thinker.read, self.ear, self.vision, thinker.look, thinker, thinker.step, thinker.slide]
        return [
            *self.hearing.stages,
            *filter(None, thinking),
            talker,
            talker.step,
            talker.restart,
            *timbre.stages,
            *self.codec.stages,
        ]

    @property
    def dictation(self) -> Callable[[str, bool], SessionPlan] | None:
        return self.hearing.dictation

    def plan(self, settings: MiniCpmSettings) -> SessionPlan:
        if settings.pictures_per_second and not self.vision:
            raise Unsupported("pictures_per_second needs vision, and minicpm-o was loaded without it")
        voice = self._own_voice if settings.audio else None
        if isinstance(settings.voice, Clip):
            voice = self.voices.get(settings.voice, aloud=settings.audio)
        prompt = self._prompt(settings, voice)
        seconds, thinker = settings.max_seconds, self.thinker.kv.pool
        # Silence stands in while it waits for an answer and, without a clock, while it speaks.
        units = CACHED_UNITS if seconds is None else min(CACHED_UNITS, 2 * math.ceil(seconds) + PATIENCE_UNITS + 1)
        pages = {thinker: pages_for(prompt.context_tokens), self.ear.kv.pool: pages_for(units * UNIT_FRAMES)}
        pages |= self.hearing.pages
        if settings.audio:
            pages[self.talker.kv.pool] = pages_for(self.talker.most_positions(seconds))
        kept = {thinker: (prompt.key, len(prompt.shared))}
        return self.session_plan(settings, partial(self._converse, settings, prompt, voice), pages, kept)

    def workload(self) -> Workload:
        return workload(self.hearing.vad, self.ear, self.vision, self.thinker, self.talker, self.codec)

    def _prompt(self, settings: MiniCpmSettings, voice: Voice | None) -> Prompt:
        vocabulary, most = self.thinker.vocabulary, self.thinker.context_tokens
        before, after = vocabulary.system(settings.instructions.strip() or INSTRUCTIONS, voiced=bool(voice))
        rows = voice.embeddings if voice else np.zeros((0, self.thinker.width), np.float32)
        tokens = [*before, *[EMBEDDING] * len(rows), *after]
        key = tuple(tokens), voice and voice.digest
        prompt = Prompt(tokens, rows, key, most, Sampling.of(settings), settings.length_penalty)
        prompt.check_room(0, "the instructions and the voice")
        check_length(text := (settings.text or "").strip(), TOKEN_CHARACTERS * most)
        prompt.check_room(seeded := len(vocabulary.user(text)) if text else 0, "the text and the prompt")
        if settings.max_seconds is None:
            return prompt
        units = math.ceil(settings.max_seconds) * self._unit_tokens(settings)
        return replace(prompt, context_tokens=min(most, len(tokens) + max(seeded, TEXT_TOKENS) + LEAST_WINDOW + units))

    def _unit_tokens(self, settings: MiniCpmSettings) -> int:
        """The most context that a second of this session is expected to take."""
        look = self.thinker.look
        return LONGEST_UNIT + (math.ceil(settings.pictures_per_second * look.tokens) if look else 0)

    async def _converse(self, settings: MiniCpmSettings, prompt: Prompt, voice: Voice | None, s: SessionCore) -> None:
        speech = (
            SpeechStages(self.talker, self.codec, voice.timbre) if settings.audio and voice and voice.timbre else None
        )
        monitor = Monitor(s, self.hearing) if self.transcribes or (s.live and settings.barge_in) else None
        context = Context(s, self.ear, self.vision, self.thinker, prompt)
        feed = Feed(s, prompt.context_tokens, monitor if s.live else None, settings.barge_in)
        call = Call(s, context, feed, self.thinker.vocabulary, speech, self._cap, monitor, settings)
        await context.open(round(settings.age_seconds), self._unit_tokens(settings))
        await call.run()
