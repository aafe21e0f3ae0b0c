"""Loads the parts, and plans each session."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from tokenizers import Tokenizer

from antiphon.model_defs.base.frame_session import FRAME_SECONDS
from antiphon.model_defs.base.model import Model, Precision, Setup, named_parts
from antiphon.model_defs.base.prefill import Prefill
from antiphon.model_defs.base.settings import (
    AgeSeconds,
    Json,
    Options,
    Settings,
)
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import Workload
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint, reading
from antiphon.model_defs.loading.weights import Loaders, Weights, checkpoint_loaders
from antiphon.model_defs.text.tokenizer import byte_tokenizer, encode, load_tokenizer, plain_tokenizer
from antiphon.model_defs.text.tool_list import parse_tools
from antiphon.model_defs.voicechat import codec, config, perception, talker, thinker
from antiphon.model_defs.voicechat.call import VOICE_KEY, Call, Marks, Parts
from antiphon.model_defs.voicechat.tick import Tick
from antiphon.model_defs.voicechat.tools import with_tools
from antiphon.model_defs.voicechat.transcript import TranscriptHead
from antiphon.scheduler.errors import ContextFull, WeightsError
from antiphon.scheduler.pages import pages_for
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

HUB = "nvidia/NVIDIA-NemotronLabs-VoiceChat-11B"
INSTRUCTIONS = "You are NVIDIA Voice Chat, an AI voice assistant. Speak as in conversation, and do not repeat yourself."
CONTEXT_TOKENS = 8192
UNUSED = (*talker.UNUSED, *codec.UNUSED)

_MARKS = ("<s>", "</s>", "<SPECIAL_12>", "<SPECIAL_20>", "<SPECIAL_21>")
_SPARE_TOKENS = 192  # of a typical call's context, for its prompt

log = logging.getLogger("antiphon")


class Sizes(NamedTuple):
    perception: config.PerceptionConfig
    thinker: thinker.ThinkerConfig
    talker: config.TalkerConfig
    codec: codec.CodecConfig
    transcript: config.TranscriptConfig | None


RELEASED = Sizes(
    config.RELEASED_PERCEPTION,
    thinker.RELEASED_THINKER,
    config.RELEASED_TALKER,
    codec.RELEASED_CODEC,
    config.RELEASED_TRANSCRIPT,
)
TINY = Sizes(config.TINY_PERCEPTION, thinker.TINY_THINKER, config.TINY_TALKER, codec.TINY_CODEC, config.TINY_TRANSCRIPT)


class VoiceChatOptions(Options):
    float32_talker: bool = False  # as NVIDIA runs it, whatever the precision of the rest


class VoiceChatSettings(Settings):
    instructions: str = INSTRUCTIONS
    tools: Json | None = None
    turn_guards: bool = True  # rules open and close the turns that the model fails to
    age_seconds: AgeSeconds = 0.0


class VoiceChat(Model):
    kind = Kind.FRAME
    settings_type = VoiceChatSettings
    options_type = VoiceChatOptions
    sessions: ClassVar[Mapping[str, int]] = {"cpu": 4, "cuda": 32}
    short_seconds = 180  # a slot is as large as 80 s of fp8 pages, so slots for shorter calls would crowd out long ones

    def __init__(self, setup: Setup) -> None:
        source, sizes, tokenizer, loaders = _open(setup.weights)
        ids = [tokenizer.token_to_id(mark) for mark in _MARKS]
        if (
            None in ids
            or ids[:3] != [config.BOS, config.EOS, config.PAD]
            or tokenizer.get_vocab_size() > sizes.thinker.vocabulary
        ):
            raise WeightsError(f"the tokenizer is not this model's: it has {', '.join(_MARKS)} at {ids}")
        marks, self._context = Marks(*ids), setup.limits.context_tokens or CONTEXT_TOKENS
        log.info("loading voicechat (%s)", source)
        weights, memory = Weights(source, loaders, setup.device, setup.precision), setup.memory
        width = sizes.thinker.backbone.width
        spoken = (
            weights.in_precision(Precision.FLOAT32) if VoiceChatOptions(**setup.options).float32_talker else weights
        )
        head = None
        if sizes.transcript:
            head = TranscriptHead(sizes.transcript, sizes.perception.width, weights / "stt_model", memory)
        self.transcribes, self._trained = bool(head), bool(loaders)
        tick = Tick(
            perception.Perception(sizes.perception, weights / "stt_model.perception", memory, width),
            head,
            thinker.Thinker(sizes.thinker, weights / "stt_model", setup, self._context, marks.pad),
            talker.Talker(sizes.talker, spoken / "tts_model", tokenizer, setup, self._context),
            codec.Codec(sizes.codec, weights / "tts_model.audio_codec", memory),
        )
        weights.finish(*UNUSED, *([] if head else ["stt_model.rnnt_*"]))
        prefill = Prefill("thinker", tick.thinker.backbone, tick.thinker.embed_prompt, 1, setup.limits.prefill_tokens)
        self.parts = Parts(prefill, tick, tokenizer, plain_tokenizer(tokenizer), marks)
        self.output_rate = tick.codec.rate

    @property
    def stages(self) -> list[Stage]:
        tick = self.parts.tick
        return [self.parts.prefill, tick.thinker.backbone.snapshots, tick.talker.prompt, tick]

    def plan(self, settings: VoiceChatSettings) -> SessionPlan:
        parts, tools = self.parts, parse_tools(settings.tools)
        text = with_tools(settings.instructions.strip(), tools)
        prompt = (parts.marks.bos, *encode(parts.plain, text).ids, parts.marks.eos)
        if (frames := self._context - len(prompt)) <= 0:
            raise ContextFull(
                f"the instructions and tools take {len(prompt):,} tokens, which leaves no room in a context of "
                f"{self._context:,} (limit: context_tokens)"
            )
        if settings.max_seconds is not None:  # the frame that passes it ends the session
            frames = min(frames, math.ceil(settings.max_seconds / FRAME_SECONDS) + 1)
        pages = {
            parts.tick.thinker.backbone.kv.pool: pages_for(len(prompt) + frames),
            parts.tick.talker.kv.pool: pages_for(talker.PROMPT_ROWS + frames),
        }
        names, age = {tool["name"] for tool in tools}, round(settings.age_seconds / FRAME_SECONDS)
        kept = {parts.tick.talker.kv.pool: (VOICE_KEY, talker.PROMPT_ROWS)}
        guarded = settings.turn_guards and self._trained  # a generated head hears words in every frame
        return self.session_plan(settings, partial(self._converse, prompt, names, guarded, age), pages, kept)

    def workload(self) -> Workload:
        return replace(super().workload(), full_seconds=int((self._context - _SPARE_TOKENS) * FRAME_SECONDS))

    async def _converse(
        self, prompt: tuple[int, ...], tools: set[str], guarded: bool, age_frames: int, s: SessionCore
    ) -> None:
        await Call(s, self.parts, prompt, tools, guarded, age_frames).run()


def _open(weights: str | Mapping[str, str] | None) -> tuple[str, Sizes, Tokenizer, Loaders | None]:
    """Opens the checkpoint. The thinker's config and the tokenizer are in a second repository, `base`, or in base/."""
    parts = named_parts(weights, "model", "base")
    if (source := parts.get("model", HUB)) in GENERATED:
        specials = ["<unk>", *_MARKS[:2], *(f"<SPECIAL_{number}>" for number in range(3, 23))]
        return source, TINY if source == "tiny" else RELEASED, byte_tokenizer(specials, first=True), None
    checkpoint, beside = Checkpoint(source), Path(source) / "base"
    with reading(f"config.json of {source}"):
        whole = checkpoint.json("config.json")
        own = whole["model"]["stt"]["model"]
        base = Checkpoint(parts.get("base") or (str(beside) if beside.is_dir() else own["pretrained_llm"]))
        sizes = Sizes(
            config.PerceptionConfig.from_json(whole),
            thinker.ThinkerConfig.from_json(own, base.json("config.json")),
            config.TalkerConfig.from_json(whole),
            codec.CodecConfig.from_json(whole),
            config.TranscriptConfig.from_json(whole),
        )
    return source, sizes, load_tokenizer(base), checkpoint_loaders(checkpoint)
