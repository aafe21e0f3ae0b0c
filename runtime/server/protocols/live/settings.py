"""A Live session's settings. All but its tools are fixed at the start."""

from dataclasses import dataclass, replace
from typing import Any, Self

from antiphon.api.checks import check_text
from antiphon.model_defs.base.notes import EAGERNESS, AddItem, TurnDetection
from antiphon.scheduler.errors import InvalidInput
from antiphon.server.engine.interface import ModelInfo
from antiphon.server.protocols.outbox import Json
from antiphon.server.protocols.pcm import OPENAI, Format, format_report, read_format
from antiphon.server.protocols.tools import read_tool_choice, read_tools
from antiphon.server.protocols.voices import voice_field
from antiphon.server.transport.json_fields import JsonFields

MOST_MESSAGES = 128


@dataclass(frozen=True)
class LiveSettings:
    model: ModelInfo
    format: Format
    instructions: str | None
    voice: str | None
    history: tuple[tuple[str, str], ...]  # each message's role and text, for a model that keeps them as such
    detection: TurnDetection
    seed: int | None
    delegates: bool = False  # the client has chosen `responses` delegation, and so may declare tools
    tools: list[Any] | None = None
    tool_choice: Any = None

    @classmethod
    def of(cls, model: ModelInfo, session: JsonFields, default_instructions: str | None) -> Self:
        audio, most = session.object("audio"), model.limits.input_characters
        instructions, history = session.text("instructions", most), _history(session, most)
        if history and AddItem not in model.notes:  # it can only read them as part of its prompt
            earlier = "\n".join(f"{role}: {text}" for role, text in history)
            instructions, history = f"{instructions or default_instructions or ''}\n\n{earlier}".strip(), ()
        pause = EAGERNESS[session.choice("speech_eagerness", EAGERNESS) or "medium"]
        return cls(
            model,
            read_format(OPENAI, audio, audio, "format"),
            instructions if "instructions" in model.settings else None,  # agents send theirs to any model
            voice_field(model, audio.object("output")),
            history,
            TurnDetection(silence_seconds=pause),
            session.number("seed", whole=True),
        ).updated(session)

    def updated(self, session: JsonFields) -> Self:
        """The settings with any new tools of a `responses` delegation. The model calls them itself."""
        delegation = session.object("delegation")
        if delegation.text("type") != "responses":
            return self
        backend = delegation.object("responses")
        functions = [t for t in read_tools(self.model, backend) if isinstance(t, dict) and t.get("type") == "function"]
        tools = functions or None if "tools" in backend else self.tools
        choice = read_tool_choice(self.model, backend) or self.tool_choice
        return replace(self, delegates=True, tools=tools, tool_choice=choice)

    def options(self) -> dict[str, Any]:
        """The settings for the engine."""
        options: dict[str, Any] = {"live": True, "instructions": self.instructions, "voice": self.voice}
        options |= {"seed": self.seed, "tools": self.tools, "tool_choice": self.tool_choice if self.tools else None}
        return options | {"detection": self.detection if "detection" in self.model.settings else None}

    def report(self) -> Json:
        form = format_report(self.format) | {"rate": self.format.rate}
        backend = {"model": self.model.name, "tools": self.tools or []}
        return {
            "model": self.model.name,
            "instructions": self.instructions,
            "audio": {"format": form, "output": {"voice": self.voice or "default"}},
            "delegation": {"type": "responses", "responses": backend} if self.delegates else {"type": "client"},
        }


def _history(session: JsonFields, most_characters: int) -> tuple[tuple[str, str], ...]:
    if len(session.items("input")) > MOST_MESSAGES:
        raise InvalidInput(f"{session.path('input')} may hold at most {MOST_MESSAGES} messages")
    history = []
    for message in session.objects("input"):
        role = message.required("role", message.choice("role", ("developer", "user", "assistant")))
        text = " ".join(part.text("text", most_characters) or "" for part in message.objects("content"))
        history.append(("system" if role == "developer" else role, text))
    check_text(session.path("input"), " ".join(text for _, text in history), most_characters)
    return tuple(history)
