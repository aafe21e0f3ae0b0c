"""Loads a converted checkpoint, and plans each session."""

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray

from antiphon.model_defs.base.model import Model, Setup
from antiphon.model_defs.base.prefill import Prefill
from antiphon.model_defs.base.sampler import Sampling
from antiphon.model_defs.base.settings import (
    Range,
    Settings,
    Temperature,
    TopK,
    TopP,
)
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import StageRate, Workload
from antiphon.model_defs.easymagpie.codec import CHUNK_SIZES, Codec
from antiphon.model_defs.easymagpie.config import LIKELY, TINY, Config
from antiphon.model_defs.easymagpie.reading import LONGEST_UTTERANCE, Parts, Reading
from antiphon.model_defs.easymagpie.talker import Talker
from antiphon.model_defs.easymagpie.voices import Voice, Voices
from antiphon.model_defs.easymagpie.words import Words
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint, reading
from antiphon.model_defs.loading.weights import Weights, checkpoint_loaders
from antiphon.model_defs.text.tokenizer import byte_tokenizer, load_tokenizer, plain_tokenizer
from antiphon.scheduler.errors import ContextFull, WeightsError
from antiphon.scheduler.pages import pages_for
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

CHUNK_FRAMES = 8
CONTEXT_TOKENS = 2048

log = logging.getLogger("antiphon")


class EasyMagpieSettings(Settings):
    text: str | None = None
    voice: str | None = None
    chunk_frames: Annotated[int, Range(1, 250)] = CHUNK_FRAMES  # of 40 ms, in each chunk of audio
    temperature: Temperature = 0.7
    top_k: TopK = 80
    top_p: TopP = 1.0


class EasyMagpie(Model):
    kind = Kind.SPEECH
    settings_type = EasyMagpieSettings
    sessions: ClassVar[Mapping[str, int]] = {"cpu": 16, "cuda": 64}

    def __init__(self, setup: Setup) -> None:
        source, folder, loaders = setup.weights, None, None
        if source in GENERATED:
            assert isinstance(source, str)
            c, tokenizer = TINY if source == "tiny" else LIKELY, byte_tokenizer([])
        elif isinstance(source, str) and (folder := (checkpoint := Checkpoint(source)).folder):
            with reading(f"config.json of {source}"):
                c = Config.from_json(checkpoint.json("config.json"))
            tokenizer = load_tokenizer(checkpoint)
            with reading(source):
                loaders = checkpoint_loaders(checkpoint)
        else:
            raise WeightsError("easymagpie has no public checkpoint: give as weights a folder from NVIDIA's converter")
        if tokenizer.get_vocab_size() > c.texts:
            raise WeightsError(f"the tokenizer has {tokenizer.get_vocab_size()} tokens, and the model has {c.texts}")
        log.info("loading the talker and the codec (%s)", source)
        weights = Weights(source, loaders, setup.device, setup.precision)
        self._context = setup.limits.context_tokens or CONTEXT_TOKENS
        talker = Talker(c, weights, setup, self._context)
        task = np.zeros((min(c.tasks, 1), c.backbone.width), np.float32)
        if c.tasks:
            task[0] = weights.stored("task_embedding.weight", c.tasks, c.backbone.width)[0].float()
        weights.finish("decoder.embeddings.weight")
        prefill = Prefill("talker", talker.lead.backbone, talker.lead.embed, 1, setup.limits.prefill_tokens)
        self.parts = Parts(c, prefill, talker, Codec(source, setup, c.codebooks, c.codes))
        self.voices = Voices(folder and folder / "speaker_embeddings", tokenizer, task)
        self.output_rate = self.parts.codec.rate
        self._plain = plain_tokenizer(tokenizer)

    @property
    def stages(self) -> list[Stage]:
        parts, lead = self.parts, self.parts.talker.lead
        return [parts.prefill, lead.backbone.snapshots, lead, parts.talker, parts.codec]

    @property
    def voice_names(self) -> list[str]:
        return self.voices.names

    def plan(self, settings: EasyMagpieSettings) -> SessionPlan:
        c, voice, context = self.parts.config, self.voices.get(settings.voice), self._context
        if (least := len(voice.tokens) + LONGEST_UTTERANCE) > context:
            raise ContextFull(f"this voice needs a context of {least}, and it has {context} (limit: context_tokens)")
        if settings.max_seconds is not None:
            rows = math.ceil(settings.max_seconds * self.output_rate / self.parts.codec.hop / c.stack)
            context = min(context, least + c.speech_delay + rows)
        sampling = np.array(Sampling.of(settings), np.float32)
        converse = partial(self._converse, voice, sampling, settings.chunk_frames)
        return self.session_plan(settings, converse, {self.parts.talker.lead.backbone.kv.pool: pages_for(context)})

    def workload(self) -> Workload:
        """A typical call, whose speech ends as soon as it may. With a token for each byte, that is about as long."""
        c, talker, codec = self.parts.config, self.parts.talker, self.parts.codec

        def step(slot: int, tokens: object, position: int, drawn: int, may_end: int, settings: object) -> object:
            return np.zeros(c.phonemes.stack, np.int64), np.full(c.columns, c.audio_eos if may_end else 0)

        frames = codec.rate / codec.hop
        chunks = StageRate(frames / CHUNK_FRAMES, CHUNK_SIZES.index(CHUNK_FRAMES))
        return Workload({talker.lead: StageRate(0), talker: StageRate(frames / c.stack), codec: chunks}, {talker: step})

    async def _converse(self, voice: Voice, settings: NDArray[np.float32], cadence: int, s: SessionCore) -> None:
        while request := await s.request():
            await s.respond(request, Reading(s, self.parts, Words(self._plain), voice, settings, cadence).run(request))
            s.pages[self.parts.talker.lead.backbone.kv.pool].trim(0)
