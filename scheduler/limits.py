"""The bounds that a runtime keeps."""

from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import NamedTuple

from antiphon.scheduler.errors import InvalidInput

_LEAST = {"output_events": 16, "output_bytes": 4096, "context_tokens": 64}


class Pace(NamedTuple):
    """The scheduler's times, which follow from how long the device takes over a step."""

    first_audio_seconds: float  # a response that has not begun ranks with one that has this much left to play
    prefill_seconds: float  # the longest run of prefill waves while live frames wait; the least gap in a cohort
    round_robin_seconds: float | None  # a turn model's answers that are due within this take turns, in fuller batches
    slice_seconds: float  # what one wave of long work should take while another session is live
    cushion_seconds: float  # a response with less audio than this in hand goes before work that nobody hears yet


CPU_PACE, GPU_PACE = Pace(1.0, 0.0, None, 0.09, 0.7), Pace(0.2, 0.02, 0.6, 0.04, 0.0)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The bounds that a runtime keeps. Those that default to None are chosen by the model for its device."""

    sessions: int | None = None  # open at once
    live_sessions: int | None = None  # of those, how many may be live
    pages: int | None = None  # in each paged cache; by default, enough for every session's full context
    context_tokens: int | None = None
    reply_tokens: int | None = None
    prefill_tokens: int = 256  # in one batch; beside a live session, fewer if they take too long
    output_events: int = 512
    output_bytes: int = 2 * 1024 * 1024
    input_seconds: float = 600.0
    input_characters: int = 100_000
    input_pictures: int = 64
    lag_seconds: float = 10.0  # how far a live session may fall behind its audio

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            kind, noun = (Real, "number") if field.type is float else (Integral, "whole number")
            if isinstance(value, bool) or not isinstance(value, kind) or not float(value) > 0:
                raise InvalidInput(f"limit {field.name} must be a positive {noun}, not {value!r}")
            value = float(value) if kind is Real else int(float(value))  # numpy's numbers overflow
            object.__setattr__(self, field.name, value)
            if value < _LEAST.get(field.name, 0):
                raise InvalidInput(f"limit {field.name} must be at least {_LEAST[field.name]}, not {value}")
