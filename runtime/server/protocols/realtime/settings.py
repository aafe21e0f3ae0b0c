"""A Realtime session's settings: merged from updates in any of three spellings, and reported as they are in effect."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from antiphon.model_defs.base.notes import EAGERNESS, TurnDetection, Watch
from antiphon.scheduler.errors import InvalidInput, Unsupported
from antiphon.scheduler.events import Samples
from antiphon.scheduler.session import Kind
from antiphon.server.engine.interface import ModelInfo
from antiphon.server.protocols.pcm import OPENAI, Format, format_report, read_format
from antiphon.server.protocols.tools import read_tool_choice, read_tools
from antiphon.server.protocols.voices import inline_voice, voice_field
from antiphon.server.transport.json_fields import JsonFields

_PREFIX_MS = 512  # what a model with turn detection keeps from before the speech


@dataclass(frozen=True, eq=False)
class _Clip:
    voice: tuple[Samples, int]


@dataclass(frozen=True)
class RealtimeSettings:
    """The settings in effect for a Realtime session."""

    model: ModelInfo
    input: Format = OPENAI
    output: Format = OPENAI
    instructions: str | None = None
    voice: str | _Clip | None = None
    audio: bool = True
    tools: list[Any] = field(default_factory=list)
    tool_choice: str | dict[str, Any] | None = None
    language: str | None = None
    speed: float | None = None
    reply_tokens: int | None = None
    idle_seconds: float | None = None  # of the caller's silence, after which the model speaks up
    detection: TurnDetection = field(default_factory=TurnDetection)
    sampling: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # a dialect's own options

    @property
    def manual(self) -> bool:
        """Whether audio waits for the client's commit."""
        return self.model.kind is Kind.TURN and not self.detection.on

    @property
    def detects(self) -> bool:
        """Whether the model answers when the caller's turn ends, as opposed to taking its own turns."""
        return "detection" in self.model.settings

    @property
    def held_bytes(self) -> int:
        return self.voice.voice[0].nbytes if isinstance(self.voice, _Clip) else 0

    def options(self) -> dict[str, Any]:
        """The settings for the engine, which refuses by name what the model lacks."""
        voice = self.voice.voice if isinstance(self.voice, _Clip) else self.voice
        options = {"instructions": self.instructions, "voice": voice, "audio": self.audio, "tools": self.tools or None}
        options |= {name: getattr(self, name) for name in ("tool_choice", "language", "speed", "reply_tokens")}
        return (
            options | self.sampling | self.extra | {"live": True, "detection": self.detection if self.detects else None}
        )

    def wire_settings(self) -> dict[str, Any]:
        """The settings that the engine never sees."""
        own: dict[str, Any] = {"input": self.input, "output": self.output, "idle_seconds": self.idle_seconds}
        return own | ({} if self.detects else {"detection": self.detection})

    def same_options(self, other: Self) -> bool:
        return self == replace(other, **self.wire_settings())

    async def updated(self, session: JsonFields) -> Self:
        """The settings after a client's update. An absent key keeps its value, and one such as `tracing` is ignored."""
        inward, outward = session.object("audio").object("input"), session.object("audio").object("output")
        changes: dict[str, Any] = {
            "input": read_format(self.input, inward, session, "input_audio_format"),
            "output": read_format(self.output, outward, session, "output_audio_format"),
            "sampling": self.sampling | _sampling(session),
        }
        text = session.text("instructions", self.model.limits.input_characters)
        if text is not None and "instructions" in self.model.settings:  # agents send theirs to any model
            changes["instructions"] = text
        for holder in (session, outward):
            if (speed := holder.number("speed")) is not None and "speed" in self.model.settings:
                changes["speed"] = speed
            elif speed not in (None, 1):
                raise Unsupported(f"{self.model.name} does not support {holder.path('speed')} in a call")
            if holder.values.get("voice") is not None:
                changes["voice"] = voice_field(self.model, holder)
        for holder in (session, session.object("extra_body")):
            for name in ("tools", "realtime_tools"):
                changes |= {"tools": read_tools(self.model, holder, name)} if name in holder else {}
        if (choice := read_tool_choice(self.model, session)) is not None:
            changes["tool_choice"] = choice
        for holder in (session.object("input_audio_transcription"), inward.object("transcription")):
            if (language := _language(holder)) and "language" in self.model.settings:
                changes["language"] = language
        for name in ("max_output_tokens", "max_response_output_tokens"):
            if (given := session.values.get(name)) is not None and "reply_tokens" in self.model.settings:
                changes["reply_tokens"] = (
                    None if given == "inf" else session.number(name, least=1, most=10**6, whole=True)
                )
        for name in ("modalities", "output_modalities"):
            if modalities := session.items(name):
                if any(modality not in ("audio", "text") for modality in modalities):
                    raise InvalidInput(f"{session.path(name)} may hold only audio and text")
                changes["audio"] = "audio" in modalities
        for holder in (session, inward):
            if "turn_detection" in holder:
                changes["detection"] = _detection(holder)
                idle_ms = holder.object("turn_detection").number("idle_timeout_ms", most=10**7)
                changes["idle_seconds"] = idle_ms / 1000 if idle_ms and self.detects else None
        for holder in (session, session.object("extra_body")):  # last, as it is the slowest to read
            if clip := await inline_voice(self.model, holder):
                changes["voice"] = _Clip(clip)
        return replace(self, **changes)

    def report(self, flat: bool, default_instructions: str | None) -> dict[str, Any]:
        """The session as the protocol reports it. `flat` is the spelling of OpenAI's beta, and of vllm-omni."""
        instructions = default_instructions if self.instructions is None else self.instructions
        shared: dict[str, Any] = {"object": "realtime.session", "model": self.model.name, "instructions": instructions}
        shared |= {"tools": self.tools, "tool_choice": self.tool_choice or "auto", **self.sampling}
        transcription = {"model": self.model.name, "language": self.language} if self.model.transcribes else None
        if flat:
            return shared | {
                "modalities": ["text", "audio"] if self.audio else ["text"],
                "voice": self.voice_name,
                "input_audio_format": self.input.encoding,
                "output_audio_format": self.output.encoding,
                "sample_rate_hz": self.input.rate,
                "input_audio_transcription": transcription,
                "turn_detection": self._turn_detection(),
                "max_response_output_tokens": self.reply_tokens or "inf",
            }
        inward = {
            "format": format_report(self.input),
            "transcription": transcription,
            "turn_detection": self._turn_detection(),
        }
        return shared | {
            "type": "realtime",
            "output_modalities": ["audio" if self.audio else "text"],
            "audio": {
                "input": inward,
                "output": {"format": format_report(self.output), "voice": self.voice_name, "speed": self.speed or 1.0},
            },
            "max_output_tokens": self.reply_tokens or "inf",
        }

    @property
    def voice_name(self) -> str:
        return "ref_audio" if isinstance(self.voice, _Clip) else self.voice or "default"

    def _turn_detection(self) -> dict[str, Any] | None:
        if self.manual or self.model.kind is Kind.SPEECH:
            return None
        if not self.detects:  # the model itself judges when to speak and when to yield
            stops = self.detection.interrupt and Watch in self.model.notes
            return {"type": "semantic_vad", "eagerness": "auto", "create_response": True, "interrupt_response": stops}
        answers = {"create_response": self.detection.respond, "interrupt_response": self.detection.interrupt}
        if self.detection.semantic and self.model.judges_turns and not self.idle_seconds:
            eagerness = next(name for name, pause in EAGERNESS.items() if pause == self.detection.silence_seconds)
            return {"type": "semantic_vad", "eagerness": eagerness, **answers}
        return {
            "type": "server_vad",
            "threshold": self.detection.threshold,
            "prefix_padding_ms": _PREFIX_MS,
            "idle_timeout_ms": self.idle_seconds and round(self.idle_seconds * 1000),
            "silence_duration_ms": round(self.detection.silence_seconds * 1000),
            **answers,
        }


def _language(transcription: JsonFields) -> str | None:
    """The language that a client expects. Given several, the model finds out which."""
    languages = transcription.listed("languages")
    if len(languages.values) > 1:
        return "auto"
    return transcription.text("language", 32) or languages.text("languages[0]", 32)


def _sampling(session: JsonFields) -> dict[str, Any]:
    numbers = {"temperature": session.number("temperature"), "seed": session.number("seed", whole=True)}
    return {name: number for name, number in numbers.items() if number is not None}


def _detection(holder: JsonFields) -> TurnDetection:
    if holder.values["turn_detection"] is None:
        return TurnDetection(on=False)
    given = holder.object("turn_detection")
    given.choice("type", ("server_vad", "semantic_vad"))
    threshold, pause_ms = given.number("threshold", most=1), given.number("silence_duration_ms", most=10_000)
    return TurnDetection(
        threshold=TurnDetection.threshold if threshold is None else threshold,
        silence_seconds=EAGERNESS[given.choice("eagerness", EAGERNESS) or "auto"]
        if pause_ms is None
        else pause_ms / 1000,
        respond=given.flag("create_response") is not False,
        interrupt=given.flag("interrupt_response") is not False,
        semantic=pause_ms is None,
    )
