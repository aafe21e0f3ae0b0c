"""Moshi, and PersonaPlex, which is Moshi with a prompt."""

import logging
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from antiphon.model_defs.base.frame_session import FRAME_SECONDS
from antiphon.model_defs.base.model import Clip, Model, Setup, Sources, named_parts
from antiphon.model_defs.base.prefill import Prefill
from antiphon.model_defs.base.sampler import Sampling
from antiphon.model_defs.base.settings import (
    AgeSeconds,
    Settings,
    Temperature,
    TopK,
    TopP,
)
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import Workload
from antiphon.model_defs.codecs.mimi.codec import RATE, Mimi
from antiphon.model_defs.hearing.monitor import Hearing, generated_with_ear
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint, reading
from antiphon.model_defs.loading.weights import Weights, checkpoint_loaders
from antiphon.model_defs.moshi.call import Call, SessionConfig
from antiphon.model_defs.moshi.config import CODEBOOKS, RELEASED, STREAMS, TINY, Config
from antiphon.model_defs.moshi.networks import Depth, Temporal
from antiphon.model_defs.moshi.pieces import Pieces
from antiphon.model_defs.moshi.prompt import bare_rows, prompt_rows
from antiphon.model_defs.moshi.tick import Tick
from antiphon.model_defs.moshi.voices import Voices
from antiphon.scheduler.errors import ContextFull, WeightsError
from antiphon.scheduler.pages import PAGE_TOKENS, pages_for
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

# NVIDIA's prompt for the role of an assistant, which PersonaPlex was trained with.
PERSONA = "You are a wise and friendly teacher. Answer questions or provide advice in a clear and engaging way."
TAG = "<system>"

log = logging.getLogger("antiphon")

_Prompt = tuple[NDArray[np.int64], NDArray[np.float32], Hashable, bool]  # rows, embeddings, a key, and whether pinned


class MoshiSettings(Settings):
    temperature: Temperature = 0.7
    top_k: TopK = 25
    top_p: TopP = 1.0
    audio_temperature: Temperature = 0.8
    audio_top_k: TopK = 250
    age_seconds: AgeSeconds = 0.0


class PersonaPlexSettings(MoshiSettings):
    instructions: str = PERSONA
    voice: str | Clip | None = None
    pin_prompt: bool = False  # the prompt stays when the window slides


class Moshi(Model):
    kind = Kind.FRAME
    settings_type = MoshiSettings
    sessions: ClassVar[Mapping[str, int]] = {"cpu": 4, "cuda": 64}
    input_rate = output_rate = RATE
    hub: ClassVar[str] = "kyutai/moshiko-pytorch-bf16"
    hidden_keys: ClassVar[int] = 0  # of a full window

    def __init__(self, setup: Setup) -> None:
        parts = named_parts(setup.weights, "model", "ear")
        source = parts.get("model", self.hub)
        self.checkpoint = None if source in GENERATED else Checkpoint(source)
        self.pieces = Pieces(self.checkpoint)
        log.info("loading Mimi (%s)", source)
        self.mimi = Mimi(source, setup.memory, hidden_keys=self.hidden_keys, dtype=setup.precision.codec_dtype)
        log.info("loading the language model (%s)", source)
        with reading(source):
            loaders = checkpoint_loaders(self.checkpoint) if self.checkpoint else None
            weights = Weights(source, loaders, setup.device, setup.precision)
            self.config = Config.of(weights) if self.checkpoint else TINY if source == "tiny" else RELEASED
        c = self.config.temporal
        if len(self.pieces) >= c.vocabulary:
            raise WeightsError(f"the tokenizer has {len(self.pieces)} pieces, and the model has {c.vocabulary - 1}")
        self.window = min(setup.limits.context_tokens or c.positions, c.positions) - self.hidden_keys
        self.kv = c.cache(setup.memory, "thinker's cache", self.window + PAGE_TOKENS - 1, setup.precision.dtype)
        temporal = Temporal(c, weights, self.kv, self.window)
        self.tick = Tick(self.mimi, temporal, Depth(self.config, weights), setup.memory)
        self.prefill = Prefill("thinker", temporal.llama, temporal.embed, STREAMS, setup.limits.prefill_tokens)
        spare = [f"depformer_emb.{step - 1}.*" for step in range(CODEBOOKS, self.config.stored_steps)]
        for step in range(CODEBOOKS, self.config.stored_steps):
            spare += [f"depformer_in.{step}.*", f"linears.{step}.*", f"depformer.layers.*.gating.{step}.*"]
        weights.finish(*spare)
        self.hearing = Hearing(source, parts["ear"], setup) if "ear" in parts else None
        if self.hearing:
            self.transcribes = self.hearing.vad.background = True

    @classmethod
    def generated_like(cls, weights: Sources, source: str) -> Sources:
        return generated_with_ear(weights, source)

    @property
    def stages(self) -> list[Stage]:
        return [*(self.hearing.stages if self.hearing else ()), self.tick]

    @property
    def dictation(self) -> Callable[[str, bool], SessionPlan] | None:
        return self.hearing.dictation if self.hearing else None

    def plan(self, settings: MoshiSettings) -> SessionPlan:
        rows, embeddings, key, pinned = self._prompt(settings)
        if len(rows) + 2 * PAGE_TOKENS > self.window:
            raise ContextFull(
                f"the voice and the instructions take {len(rows):,} positions, which leaves no room in a window of "
                f"{self.window:,} (limit: context_tokens)"
            )
        audio = Sampling(settings.audio_temperature, settings.audio_top_k)
        sampling = np.array([Sampling.of(settings), audio], np.float32)
        pages = self.kv.session_pages
        if settings.max_seconds is not None:  # the frame that passes it ends the session
            pages = min(pages, pages_for(len(rows) + math.ceil(settings.max_seconds / FRAME_SECONDS)))
        age = round(settings.age_seconds / FRAME_SECONDS)
        config = SessionConfig(rows, embeddings, key, self.window, pinned, sampling, age)
        stays = key is not None and (pinned or pages < self.kv.session_pages)  # or the window drops it
        kept = {self.kv.pool: (key, len(rows) - 2)} if stays else None
        reserved = {self.kv.pool: pages, **(self.hearing.pages if self.hearing else {})}
        return self.session_plan(settings, partial(self._converse, config), reserved, kept)

    def workload(self) -> Workload:
        return replace(super().workload(), full_seconds=round(self.window * FRAME_SECONDS))

    def _prompt(self, settings: Any) -> _Prompt:
        return bare_rows(self.config.temporal.vocabulary - 1), np.zeros((0, 0), np.float32), None, False

    async def _converse(self, config: SessionConfig, s: SessionCore) -> None:
        await Call(s, self.prefill, self.tick, self.pieces.decoder(), config, self.hearing).run()


class PersonaPlex(Moshi):
    settings_type = PersonaPlexSettings
    clones = True
    hub = "nvidia/personaplex-7b-v1"
    hidden_keys = 1

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.voices = Voices(self.checkpoint, self.mimi, self.config.temporal.width, setup.device)

    @property
    def stages(self) -> list[Stage]:
        return [self.prefill, *super().stages]

    @property
    def voice_names(self) -> list[str]:
        return self.voices.packaged

    def names_voice(self, voice: str) -> bool:
        return self.voices.names(voice)

    def _prompt(self, settings: PersonaPlexSettings) -> _Prompt:
        text = settings.instructions.strip().removeprefix(TAG).removesuffix(TAG).strip()
        persona, voice = self.pieces.encode(f"{TAG} {text} {TAG}") if text else [], self.voices.get(settings.voice)
        rows = prompt_rows(voice, persona, self.config.temporal.vocabulary - 1)
        return rows, voice.embeddings, (voice.key, *persona), settings.pin_prompt
