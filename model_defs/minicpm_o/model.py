"""Loads the parts, and plans each session."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from antiphon.model_defs.base.model import Clip, Model, Options, Setup
from antiphon.model_defs.base.notes import Listen
from antiphon.model_defs.base.prefill import EMBEDDING
from antiphon.model_defs.base.sampler import Sampling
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
SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05)
TEXT_TOKENS = 128  # that a call with max_seconds has room for, however short it is
UNUSED = ("vpm.*", "resampler.*", "tts.model.embed_tokens.weight", "tts.projector_spk.*")  # vision; not for duplex

log = logging.getLogger("antiphon")


class MiniCpmO(Model):
    kind = Kind.TURN
    settings = frozenset(
        {"text", "audio", "instructions", "voice", "listen_first", "report_listening", *Sampling._fields}
    )
    sessions: ClassVar[Mapping[str, int]] = {"cpu": 4, "cuda": 16}  # 1.7 GiB each in bfloat16, beside 18 of weights
    live_per_core = 2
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

    def plan(self, options: Options) -> SessionPlan:
        voice = self._own_voice if options.audio else None
        if isinstance(options.voice, Clip):
            voice = self.voices.get(options.voice, aloud=options.audio)
        prompt = self._prompt(options, voice)
        seconds, thinker = options.max_seconds, self.thinker.kv.pool
        # Silence stands in while it waits for an answer and, without a clock, while it speaks.
        units = CACHED_UNITS if seconds is None else min(CACHED_UNITS, 2 * math.ceil(seconds) + PATIENCE_UNITS + 1)
        pages = {thinker: pages_for(prompt.context_tokens), self.ear.kv.pool: pages_for(units * UNIT_FRAMES)}
        if options.audio:
            pages[self.talker.kv.pool] = pages_for(self.talker.most_positions(seconds))
        kept = {thinker: (prompt.key, len(prompt.shared))}
        return self._plan(options, partial(self._converse, options, prompt, voice), pages, kept)

    def workload(self) -> Workload:
        return workload(self.ear, self.thinker, self.talker, self.codec)

    def _prompt(self, options: Options, voice: Voice | None) -> Prompt:
        vocabulary, most = self.thinker.vocabulary, self.thinker.context_tokens
        before, after = vocabulary.system((options.instructions or "").strip() or INSTRUCTIONS, voiced=bool(voice))
        rows = voice.embeddings if voice else np.zeros((0, self.thinker.width), np.float32)
        tokens = [*before, *[EMBEDDING] * len(rows), *after]
        prompt = Prompt(tokens, rows, (tuple(tokens), voice and voice.digest), most, options.sampling(SAMPLING))
        prompt.check_room(0, "the instructions and the voice")
        check_length(text := (options.text or "").strip(), TOKEN_CHARACTERS * most)
        prompt.check_room(seeded := len(vocabulary.user(text)) if text else 0, "the text and the prompt")
        if options.max_seconds is None:
            return prompt
        needed = len(tokens) + max(seeded, TEXT_TOKENS) + LEAST_WINDOW + math.ceil(options.max_seconds) * LONGEST_UNIT
        return replace(prompt, context_tokens=min(most, needed))

    async def _converse(self, options: Options, prompt: Prompt, voice: Voice | None, s: SessionCore) -> None:
        speech = (
            SpeechStages(self.talker, self.codec, voice.timbre) if options.audio and voice and voice.timbre else None
        )
        context, feed = Context(s, self.ear, self.thinker, prompt), Feed(s, prompt.context_tokens)
        await Call(s, context, feed, self.thinker.vocabulary, speech, self._cap).run(options)
