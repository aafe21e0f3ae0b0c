"""A lean runtime for live speech models. The names in `__all__` are the whole public interface."""

from typing import TYPE_CHECKING

from antiphon.scheduler.errors import (
    AntiphonError,
    AtCapacity,
    Closed,
    ContextFull,
    FellBehind,
    InvalidInput,
    ModelError,
    QueueFull,
    Unsupported,
    WeightsError,
)
from antiphon.scheduler.events import Audio, Done, Event, Heard, Reason, ResponseEnd, SpeechStarted, Text, ToolCall
from antiphon.scheduler.limits import Limits

if TYPE_CHECKING:
    from antiphon.api.runtime import NoiseWarning, Runtime, Stats
    from antiphon.api.session import Playback, Session

__version__ = "0.1.0"
__all__ = [
    "AntiphonError",
    "AtCapacity",
    "Audio",
    "Closed",
    "ContextFull",
    "Done",
    "Event",
    "FellBehind",
    "Heard",
    "InvalidInput",
    "Limits",
    "ModelError",
    "NoiseWarning",
    "Playback",
    "QueueFull",
    "Reason",
    "ResponseEnd",
    "Runtime",
    "Session",
    "SpeechStarted",
    "Stats",
    "Text",
    "ToolCall",
    "Unsupported",
    "WeightsError",
]


def __getattr__(name: str) -> object:
    """These import torch, which takes seconds: `--help` and a mistyped file name should not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module 'antiphon' has no attribute {name!r}")
    from antiphon.api import runtime, session

    return getattr(session if name in ("Playback", "Session") else runtime, name)
