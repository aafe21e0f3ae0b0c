"""The interface that the local language model and a chat server share, and the filter of text that is not spoken."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from antiphon.model_defs.base.sampler import Sampling
from antiphon.model_defs.cascade.settings import CascadeSettings
from antiphon.model_defs.text.chat_format import Message, Tool
from antiphon.model_defs.text.tool_list import parse_tools
from antiphon.scheduler.errors import InvalidInput
from antiphon.scheduler.events import Reason, TurnReport

_THINK, _END_THINK = "<think>", "</think>"

Deliver = Callable[[str], Awaitable[None]]


@dataclass(frozen=True, eq=False)
class Brief:
    """A session's instructions, tools and sampling."""

    instructions: str
    tools: list[Tool]
    allowed: list[str]  # the names of those that may be called
    must_call: bool
    sampling: Sampling
    reply_tokens: int | None

    @classmethod
    def of(cls, settings: CascadeSettings) -> Self:
        tools = [
            {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
            for tool in parse_tools(settings.tools)
        ]
        for tool in tools:
            if not isinstance(tool.setdefault("parameters", {"type": "object", "properties": {}}), dict):
                raise InvalidInput(f"the parameters of the tool {tool['name']!r} must be a JSON schema")
        names, choice = [tool["name"] for tool in tools], json.loads(settings.tool_choice or '"auto"')
        named = choice.get("function", choice) if isinstance(choice, dict) else None
        if isinstance(named, dict) and named.get("name") in names:
            names = [named["name"]]
        elif choice not in ("auto", "none", "required") or (choice == "required" and not tools):
            raise InvalidInput(
                f"tool_choice must be auto, none or, with tools, required or one's name in a mapping, not {choice!r}"
            )
        allowed, must_call = [] if choice == "none" else names, choice not in ("auto", "none")
        return cls(
            settings.instructions.strip(), tools, allowed, must_call, Sampling.of(settings), settings.reply_tokens
        )

    @property
    def call_openers(self) -> list[str]:
        """How models begin a call, whatever they were shown. With no tools, JSON is only an answer."""
        return ["<tool_call>", *(['{"name"'] if self.tools else [])]

    def system(self, more: str = "") -> list[Message]:
        """The system message, with `more` instructions after the session's, if there is anything to say."""
        text = "\n\n".join(filter(None, (self.instructions, more)))
        return [Message("system", text)] if text else []


@dataclass
class Writing:
    """One reply in the making. A writer fills it in as it goes, so that it is of use even if the reply is cancelled."""

    instructions: str  # beyond the session's
    messages: list[Message]
    report: TurnReport
    dropped: int = 0  # of the oldest messages, which do not fit the context
    calls: list[tuple[str, str]] = field(default_factory=list)  # each a tool's name, and its arguments in JSON


class Writer(Protocol):
    """One session's use of a thinker."""

    async def follow(self, brief: Brief) -> None:
        """Takes the brief for the replies to come."""

    async def write(self, writing: Writing, deliver: Deliver) -> Reason:
        """Writes a reply, and gives each piece of its speakable text to `deliver`. An AntiphonError fails it alone."""


def next_turn(messages: Sequence[Message], start: int) -> int:
    """Where a window can begin after `start`: about an eighth further on, at a user's message. It may be `start`."""
    turns = [index for index, message in enumerate(messages) if message.role == "user" and index > start]
    return turns[len(turns) // 8] if turns else start


class SpeechFilter:
    """Takes `<think>` blocks out of streamed text, and ends it at the first of `openers`, which begin a tool call."""

    def __init__(self, openers: Sequence[str], thinking: bool = False) -> None:
        self.calling = False
        self._openers, self._thinking, self._held = openers, thinking, ""
        self._blank = thinking  # so white space after a block is dropped too

    def feed(self, text: str) -> str:
        """The text that can now be spoken. What may be the start of a mark is held back."""
        self._held, said = self._held + text, ""
        while not self.calling:
            marks = [_END_THINK] if self._thinking else [_THINK, *self._openers]
            at, mark = min(((self._held.find(mark), mark) for mark in marks if mark in self._held), default=(-1, ""))
            if not mark:
                at = len(self._held) - max(
                    (n for m in marks for n in range(1, len(m)) if self._held.endswith(m[:n])), default=0
                )
            if not self._thinking:
                piece = self._held[:at].lstrip() if self._blank else self._held[:at]
                said, self._blank = said + piece, self._blank and not piece
            self._held = self._held[at + len(mark) :]
            if not mark:
                break
            self.calling, self._thinking, self._blank = mark in self._openers, mark == _THINK, not said
        return said

    def flush(self) -> str:
        return "" if self._thinking or self.calling else self._held
