"""Cuts a session's input into seconds of audio, and marks where each request ends."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from antiphon.model_defs.base.notes import EndSpeech, Listen, Watch
from antiphon.model_defs.hearing.monitor import Monitor
from antiphon.model_defs.minicpm_o.ear import UNIT_SAMPLES
from antiphon.model_defs.minicpm_o.vision import UNIT_PICTURES
from antiphon.scheduler.errors import ContextFull
from antiphon.scheduler.events import Samples
from antiphon.scheduler.inputs import Note, Picture, Request
from antiphon.scheduler.session import SessionCore

LIVE_MARKS_AHEAD = 256
LIVE_PICTURES_AHEAD = 16
TOKEN_CHARACTERS = 12  # text with more than this for each token of the context is refused without being tokenised


class Second(NamedTuple):
    samples: Samples
    hushed: bool = False  # the caller wants it listened through
    pictures: tuple[Picture, ...] = ()


@dataclass
class Mark:
    """A commit or the sentinel."""

    request: Request
    text: str
    tail: Second | None  # the last part of a second, padded with silence, until it has been heard
    pictures: tuple[Picture, ...]  # that no audio followed


class Feed:
    """A session's input, as seconds and marks. `marks` come before `second`. If not live, it waits at each mark.

    A live session's `monitor` hears the audio as it arrives, so that a barge-in does not wait for a whole second.
    """

    def __init__(self, s: SessionCore, context_tokens: int, monitor: Monitor | None, barge_in: bool) -> None:
        self.marks: deque[Mark] = deque()
        self.second: tuple[Request, Second] | None = None
        self.barge_ins = 0
        self._s, self._monitor, self._barge_in = s, monitor, barge_in
        self._most_characters = TOKEN_CHARACTERS * context_tokens
        self._partial: Samples = np.zeros(0, np.float32)
        self._hushed = 0  # samples, from the start of `_partial`
        self._pictures = deque[Picture](maxlen=UNIT_PICTURES)  # for the second that `_partial` begins
        self._next_pictures = self._pictures.copy()  # for the one after it, as a resampler holds the end of this one

    @property
    def caller_speaking(self) -> bool:
        return bool(self._monitor and self._monitor.speaking)

    async def run(self) -> None:
        s, monitor = self._s, self._monitor
        while request := await s.request():
            text = ""
            if monitor and self._barge_in:
                monitor.interrupt = partial(self._interrupt, request)
            while (piece := await s.receive(request)) is not None:
                if isinstance(piece, str):
                    check_length(text := text + piece, self._most_characters)
                elif isinstance(piece, Note):
                    await self._follow(piece)
                else:
                    await self._hear(request, piece)
            if monitor and monitor.detection.on:
                await monitor.end_speech()
            tail = self.hurry() if len(self._partial) else None
            self.marks.append(Mark(request, text.strip(), tail, self._take_pictures() + self._take_pictures()))
            await s.until(self._may_read_on)

    async def _hear(self, request: Request, samples: Samples) -> None:
        if self._monitor:
            await self._monitor.hear(samples)
        self._partial = np.concatenate([self._partial, samples])
        if len(self._partial) >= UNIT_SAMPLES:  # a piece is at most a second
            self.second = request, self.hurry()
            await self._s.until(lambda: not self.second)

    async def _follow(self, note: Note) -> None:
        monitor = self._monitor
        if isinstance(note, Picture):
            later = len(self._partial) + note.lead_samples >= UNIT_SAMPLES
            (self._next_pictures if later else self._pictures).append(note)
        elif isinstance(note, Listen):
            self._hushed = len(self._partial) + round(note.seconds * UNIT_SAMPLES)
        elif monitor and isinstance(note, Watch):
            monitor.detection, monitor.reports = note.detection, True
        elif monitor and isinstance(note, EndSpeech) and note.keep:
            await monitor.end_speech()

    def _interrupt(self, request: Request) -> None:
        self._s.barge_in(request)
        self.barge_ins += 1

    def _take_pictures(self) -> tuple[Picture, ...]:
        taken, self._pictures, self._next_pictures = self._pictures, self._next_pictures, deque(maxlen=UNIT_PICTURES)
        return tuple(taken)

    def _may_read_on(self) -> bool:
        if not self._s.live:
            return not self.marks
        pictures = sum(len(mark.pictures) + len(mark.tail.pictures if mark.tail else ()) for mark in self.marks)
        characters = sum(len(mark.text) for mark in self.marks)
        return (
            len(self.marks) < LIVE_MARKS_AHEAD and characters < self._most_characters and pictures < LIVE_PICTURES_AHEAD
        )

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
        return Second(np.pad(samples, (0, UNIT_SAMPLES - len(samples))), hushed, self._take_pictures())


def check_length(text: str, most: int) -> None:
    if len(text) > most:
        raise ContextFull(f"a turn of {len(text):,} characters cannot fit in the context (limit: context_tokens)")
