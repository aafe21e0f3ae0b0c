"""What a session sends to its caller."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from antiphon.scheduler.errors import AntiphonError

Samples = NDArray[np.float32]


class Reason(StrEnum):
    """Why a response or a session ended."""

    COMPLETE = "complete"
    CAPPED = "capped"  # the model missed its stop token
    EMPTY = "empty"  # responses only: the request held nothing to answer
    CANCELLED = "cancelled"  # responses only: cancel() or barge-in
    CLOSED = "closed"
    MAX_SECONDS = "max_seconds"
    ERROR = "error"


@dataclass(slots=True)
class Event:
    """Base of all events. `seq` counts them from 0, without gaps, in the order read."""

    seq: int = field(default=-1, kw_only=True, compare=False)


@dataclass(slots=True, eq=False)
class Audio(Event):
    """Mono float32 speech. `start` is the seconds of audio sent before it, on the clock that `played()` uses."""

    samples: Samples
    rate: int
    start: float = 0.0

    __eq__ = object.__eq__  # arrays have no one truth value


@dataclass(slots=True)
class Text(Event):
    """The next piece of the reply. With audio, it comes just before the audio that speaks it."""

    text: str
    seconds: float | None = field(default=None, kw_only=True, compare=False, repr=False)  # of that audio, if known


@dataclass(slots=True)
class Heard(Event):
    """The words recognised in one turn of the caller's speech."""

    text: str
    seconds: float = field(default=0.0, kw_only=True, compare=False)  # of the audio that was transcribed
    language: str | None = field(default=None, kw_only=True, compare=False)


@dataclass(slots=True)
class SpeechStarted(Event):
    """Live sessions only: the caller began to speak, so playback should stop."""


@dataclass(slots=True)
class SpeechBoundary(Event):
    """Private, with a `TurnDetection`: the caller began or ceased to speak, at this second of its audio."""

    speaking: bool
    seconds: float


@dataclass(slots=True)
class ResponseStarted(Event):
    """Private, with a `TurnDetection`: the model has begun to answer, though it has no output yet."""


@dataclass(slots=True)
class Listened(Event):
    """Private, for sessions with `report_listening`: the model heard a unit outside any turn, and began none."""

    forced: bool


@dataclass(slots=True)
class ToolCall(Event):
    """The model asks for one of the session's tools. `Session.reply` takes this id."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(slots=True)
class TurnReport:
    """Where a response's time and tokens went. Times are seconds from the end of the caller's speech or text.

    A step that did not happen has None. Work that began during the pause can be done before `end_of_turn`.
    """

    ended_by: str = "commit"  # or what chose the length of the pause: "smart_turn", "transcript" or "pause"
    end_of_turn: float = 0.0
    transcript: float | None = None
    first_token: float | None = None
    first_audio: float | None = None
    input_tokens: int = 0
    cached_tokens: int = 0  # of the input, which did not have to be read again
    output_tokens: int = 0


@dataclass(slots=True)
class ResponseEnd(Event):
    """Closes the response to one request. No audio or text of that response follows."""

    reason: Reason
    report: TurnReport | None = field(default=None, kw_only=True, compare=False, repr=False)
    error: AntiphonError | None = field(default=None, kw_only=True, compare=False)  # why this response alone failed


@dataclass(slots=True)
class Done(Event):
    """The last event. The session's slot and pages are already free."""

    reason: Reason
    error: AntiphonError | None = None
