"""Every message between the server's process and the worker, as the methods of typed interfaces.

The sender calls a method on a `stub`, and the receiver implements the same interface, so mypy checks both ends.
Neither this module nor anything in a message may import torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from antiphon.model_defs.base.settings import Declaration
from antiphon.scheduler.errors import AntiphonError
from antiphon.scheduler.events import Event
from antiphon.scheduler.inputs import Note, PictureFormat
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.session import Kind
from antiphon.server.config import Config

WINDOW = 16  # a session's events on their way to its socket. The rest wait in its output buffer, which then pauses it

Message = tuple[str, tuple[Any, ...]]  # a method's name, and its arguments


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
    """Commands to one session in the worker, which `RemoteSession` explains. Samples are bytes, which pickle faster."""

    def audio(self, samples: bytes, /) -> None: ...
    def text(self, text: str, /) -> None: ...
    def note(self, note: Note, /) -> None: ...
    def commit(self) -> None: ...
    def ask(self, tag: object, /) -> None: ...
    def finish(self) -> None: ...
    def reply(self, call_id: str, result: object, /) -> None: ...
    def cancel(self, response: int, serial: int, /) -> None: ...
    def truncate(self, response: int, seconds: float, /) -> None: ...
    def credit(self, events: int, /) -> None: ...


class WorkerRequests(Protocol):
    """Requests that the worker answers. A session's `key` is chosen by the server."""

    async def load(self, config: Config, /) -> ModelInfo: ...
    async def open(self, key: int, settings: dict[str, Any], /) -> None: ...
    async def revise(self, key: int, settings: dict[str, Any], replay: list[Message] | None, /) -> bool: ...
    async def measure(self) -> bytes: ...


class ToWorker(Protocol):
    """The messages that the channel carries to the worker."""

    def request(self, number: int, request: Message, /) -> None: ...  # one of `WorkerRequests`
    def command(self, key: int, command: Message, /) -> None: ...  # one of `SessionCommands`
    def reserve(self, key: int, /) -> None: ...
    def close(self, key: int, /) -> None: ...


class FromWorker(Protocol):
    """The messages that the channel carries back to the server."""

    def answer(self, number: int, result: object, error: AntiphonError | None, /) -> None: ...
    def event(self, key: int, event: Event, /) -> None: ...
    def audio(self, key: int, samples: bytes, rate: int, /) -> None: ...
    def cancelled(self, key: int, serial: int, /) -> None: ...


class _Stub:
    def __init__(self, send: Callable[[Message], object]) -> None:
        self._send = send

    def __getattr__(self, name: str) -> Callable[..., object]:
        send = self._send
        method = vars(self)[name] = lambda *arguments: send((name, arguments))
        return method


def stub(send: Callable[[Message], object]) -> Any:
    """An object whose every method call becomes a message for `send`. Annotate it with its interface."""
    return _Stub(send)


def dispatch(receiver: object, message: Message) -> Any:
    """Calls the method that a stub's message stands for."""
    name, arguments = message
    return getattr(receiver, name)(*arguments)
