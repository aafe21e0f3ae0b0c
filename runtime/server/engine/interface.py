"""Every message to and from the engine's process, as the methods of typed interfaces.

Neither this module nor anything in a message may import torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from prometheus_client import Metric

from antiphon.model_defs.base.settings import Declaration
from antiphon.scheduler.errors import AntiphonError
from antiphon.scheduler.events import Event
from antiphon.scheduler.inputs import Note, PictureFormat
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.session import Kind
from antiphon.server.channel import Message
from antiphon.server.config import Config

WINDOW = 16  # a session's events on their way to its socket. The rest wait in its output buffer, which then pauses it


@dataclass(frozen=True)
class ModelInfo:
    """The loaded model's name, kind, sample rates and settings. `Model` explains the fields."""

    name: str
    kind: Kind
    input_rate: int
    output_rate: int
    settings: Mapping[str, Declaration]
    notes: frozenset[type[Note]]
    clones: bool
    revises: bool
    judges_turns: bool
    transcribes: bool
    picture_format: PictureFormat | None
    voices: tuple[str, ...]
    generated: bool  # its weights are noise
    limits: Limits
    unit_seconds: float
    dictation: "ModelInfo | None" = None  # of its sessions that only transcribe

    @property
    def reads_aloud(self) -> bool:
        """Whether it can speak a text as it stands, without answering it."""
        return self.kind is Kind.SPEECH or "read_aloud" in self.settings


@dataclass(slots=True)
class Asked(Event):
    """Announces that the next response is the one that `ask` was given this tag for."""

    tag: object


@dataclass(slots=True)
class Refused(Event):
    """Reports that a piece of input was not taken. The session goes on."""

    error: AntiphonError
    tag: object = None  # if it was an `ask`


class SessionCommands(Protocol):
    """Commands to one session in the engine, which `RemoteSession` explains. Samples are bytes, which pickle faster."""

    def audio(self, samples: bytes, /) -> None: ...
    def text(self, text: str, /) -> None: ...
    def expect_input(self) -> None: ...
    def note(self, note: Note, /) -> None: ...
    def commit(self) -> None: ...
    def ask(self, tag: object, /) -> None: ...
    def finish(self) -> None: ...
    def reply(self, call_id: str, result: object, /) -> None: ...
    def cancel(self, response: int, serial: int, /) -> None: ...
    def truncate(self, response: int, seconds: float, /) -> None: ...
    def credit(self, events: int, /) -> None: ...


class EngineRequests(Protocol):
    """A worker's requests. It chooses each session's `key`."""

    async def open(self, key: int, settings: dict[str, Any], /) -> None: ...
    async def revise(self, key: int, settings: dict[str, Any], replay: list[Message] | None, /) -> bool: ...


class ToEngine(Protocol):
    """A worker's messages that get no answer."""

    def command(self, key: int, command: Message, /) -> None: ...  # one of `SessionCommands`
    def audio(self, key: int, samples: bytes, /) -> None: ...  # that command, by a shorter way
    def reserve(self, key: int, /) -> None: ...
    def close(self, key: int, /) -> None: ...


class FromEngine(Protocol):
    """The engine's messages to a worker."""

    def event(self, key: int, event: Event, /) -> None: ...
    def audio(self, key: int, samples: bytes, rate: int, /) -> None: ...
    def cancelled(self, key: int, serial: int, /) -> None: ...


class Loaded(NamedTuple):
    model: ModelInfo
    slowest_step_seconds: float  # of the warm-up


class EngineControl(Protocol):
    """The supervisor's requests."""

    async def load(self, config: Config, address: str, /) -> Loaded: ...  # workers can then connect there
    async def pulse(self) -> int: ...
    async def measure(self) -> list[Metric]: ...
