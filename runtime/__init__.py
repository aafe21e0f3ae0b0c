"""A lean runtime for live speech models. The public names are those in `__all__`, and in `antiphon.modeling`."""

from typing import TYPE_CHECKING

from antiphon._version import __version__ as __version__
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
from antiphon.scheduler.events import (
    Audio,
    Done,
    Event,
    Heard,
    Reason,
    ResponseEnd,
    SpeechStarted,
    Text,
    ToolCall,
    TurnReport,
)
from antiphon.scheduler.limits import Limits

if TYPE_CHECKING:
    from antiphon.api.backend import NoiseWarning, Stats
    from antiphon.api.runtime import Runtime
    from antiphon.api.session import Playback, Session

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
    "TurnReport",
    "Unsupported",
    "WeightsError",
]


def __getattr__(name: str) -> object:
    """The names that need torch, imported on first use. That takes seconds, and `--help` should not wait."""
    if name not in __all__:
        raise AttributeError(f"module 'antiphon' has no attribute {name!r}")
    from antiphon.api import backend, runtime, session

    return next(getattr(module, name) for module in (runtime, backend, session) if hasattr(module, name))
