"""Cuts a session's input into seconds of audio, and marks where each request ends."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from antiphon.model_defs.base.notes import Listen
from antiphon.model_defs.minicpm_o.ear import UNIT_SAMPLES
from antiphon.scheduler.errors import ContextFull
from antiphon.scheduler.events import Samples
from antiphon.scheduler.inputs import Request
from antiphon.scheduler.session import SessionCore

LIVE_MARKS_AHEAD = 256
TOKEN_CHARACTERS = 12  # text with more than this for each token of the context is refused without being tokenised


class Second(NamedTuple):
    samples: Samples
    hushed: bool = False  # the caller wants it listened through


@dataclass
class Mark:
    """A commit or the sentinel."""

    request: Request
    text: str
    tail: Second | None  # the last part of a second, padded with silence, until it has been heard


class Feed:
    """A session's input, as seconds and marks. `marks` come before `second`. If not live, it waits at each mark."""

    def __init__(self, s: SessionCore, context_tokens: int) -> None:
        self.marks: deque[Mark] = deque()
        self.second: tuple[Request, Second] | None = None
        self._s = s
        self._most_characters = TOKEN_CHARACTERS * context_tokens
        self._partial: Samples = np.zeros(0, np.float32)
        self._hushed = 0  # samples, from the start of `_partial`

    async def run(self) -> None:
        s = self._s
        while request := await s.request():
            text = ""
            while (piece := await s.receive(request)) is not None:
                if isinstance(piece, str):
                    check_length(text := text + piece, self._most_characters)
                    continue
                if isinstance(piece, Listen):
                    self._hushed = len(self._partial) + round(piece.seconds * UNIT_SAMPLES)
                    continue
                assert isinstance(piece, np.ndarray)
                self._partial = np.concatenate([self._partial, piece])
                if len(self._partial) >= UNIT_SAMPLES:  # a piece is at most a second
                    self.second = request, self.hurry()
                    await s.until(lambda: not self.second)
            self.marks.append(Mark(request, text.strip(), self.hurry() if len(self._partial) else None))
            await s.until(self._may_read_on)

    def _may_read_on(self) -> bool:
        if not self._s.live:
            return not self.marks
        return len(self.marks) < LIVE_MARKS_AHEAD and sum(len(mark.text) for mark in self.marks) < self._most_characters

    def take(self) -> Second | None:
        """The oldest second that is ready."""
        for mark in self.marks:
            if (tail := mark.tail) is not None:
                mark.tail = None
                return tail
        second, self.second = self.second, None
        return second and second[1]

    def hurry(self) -> Second:
        """The next second, with silence for whatever of it has not come."""
        samples, self._partial = np.split(self._partial, [UNIT_SAMPLES])
        hushed, self._hushed = self._hushed > 0, max(0, self._hushed - UNIT_SAMPLES)
        return Second(np.pad(samples, (0, UNIT_SAMPLES - len(samples))), hushed)


def check_length(text: str, most: int) -> None:
    if len(text) > most:
        raise ContextFull(f"a turn of {len(text):,} characters cannot fit in the context (limit: context_tokens)")
