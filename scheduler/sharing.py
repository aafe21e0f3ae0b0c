"""Keeps one caller's long work, such as a long prompt or a backlog of audio, from delaying the others."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from antiphon.scheduler.limits import Pace
from antiphon.scheduler.tasks import Schedulable

if TYPE_CHECKING:
    from antiphon.scheduler.session import SessionCore

LEAST_TOKENS = 16  # a smaller chunk takes no less time
FREE_SHARE = 0.2  # of the engine's time, which a session may spend on long work without giving way

# In units of `Pace.first_audio_seconds`.
FREE_BURST = 0.6  # enough to transcribe a usual turn and read it
HEAVY_DEBT = 1.0  # from which the rest of its response also gives way
MOST_DEBT = 2.0


class PrefillBudget:
    """The tokens that one prefill wave may take. Beside a live session, as many as last took `Pace.slice_seconds`."""

    def __init__(self, most: int, pace: Pace, live: Collection[SessionCore]) -> None:
        self._most, self._seconds, self._live = most, pace.slice_seconds, live
        self._measured: dict[Schedulable, float] = {}

    def others_are_live(self, session: SessionCore) -> bool:
        return len(self._live) > session.live

    def tokens(self, stage: Schedulable, session: SessionCore, left: int = 0) -> int:
        """The budget, or all that is `left` of a prompt if that is only a few more."""
        if not self.others_are_live(session):
            return self._most
        tokens = max(LEAST_TOKENS, int(self._measured.get(stage, self._most)))
        return min(self._most, left if tokens < left <= tokens + LEAST_TOKENS // 4 else tokens)

    def seconds(self, stage: Schedulable, tokens: int) -> float:
        """How long that many tokens would take."""
        return tokens / self._measured.get(stage, self._most) * self._seconds

    def record(self, stage: Schedulable, tokens: float, seconds: float) -> None:
        """Learns from a wave. A quick one can only raise the budget: its fixed cost hides what more tokens would."""
        fitting = tokens * self._seconds / max(seconds, 1e-6)
        self._measured[stage] = fitting if seconds > self._seconds else max(fitting, self._measured.get(stage, 0))


class Debt:
    """The engine's time that one session has lately spent on long work. It is paid off at FREE_SHARE."""

    def __init__(self, pace: Pace) -> None:
        self._unit, self._slice = pace.first_audio_seconds, pace.slice_seconds
        self._seconds = self._at = 0.0

    def add(self, seconds: float, now: float) -> None:
        self._seconds, self._at = min(self._left(now) + seconds, (FREE_BURST + MOST_DEBT) * self._unit), now

    def foresee(self, seconds: float, now: float) -> None:
        """Notes work that is still to come. If the free burst would not cover it, it gives way from its first step."""
        if seconds > (free := FREE_BURST * self._unit):
            self._seconds, self._at = max(self._left(now), free + self._slice), now

    def delay(self, now: float) -> float:
        """The seconds added to its long work's due time: 0 within the free burst, or else past others' first audio."""
        owed = self._left(now) - FREE_BURST * self._unit
        return self._unit + owed if owed > 0 else 0.0

    def is_heavy(self, now: float) -> bool:
        return self._left(now) > (FREE_BURST + HEAVY_DEBT) * self._unit

    def _left(self, now: float) -> float:
        return max(0.0, self._seconds - FREE_SHARE * (now - self._at))
