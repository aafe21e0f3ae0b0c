"""The session of a frame model: a frame out for each frame in."""

from abc import ABC, abstractmethod

import numpy as np

from antiphon.scheduler.events import Samples, Text
from antiphon.scheduler.inputs import Piece, Request, ToolResult
from antiphon.scheduler.session import SessionCore

FRAME_SECONDS = 0.08

# A live caller that stalls while the model is speaking is given silence, until the model has finished.
STALL_SECONDS = 0.5
MOST_SUPPLIED_FRAMES = 750


class FrameSession(ABC):
    """Cuts the input into frames of 80 ms, and sends what `answer` makes of each."""

    def __init__(self, s: SessionCore, output_rate: int) -> None:
        self._s, self._output_rate = s, output_rate
        self._frame_samples = round(s.input.rate * FRAME_SECONDS)
        self._partial: Samples = np.zeros(0, np.float32)
        self._begun = False  # its text

    @abstractmethod
    async def answer(self, samples: Samples) -> tuple[Samples, str]:
        """The model's next frame of audio, and any text that goes with it, for a frame of the caller's."""

    @property
    def busy(self) -> bool:
        """Whether the model is in the middle of an answer, so that a live caller who stalls is given silence."""
        return False

    async def take_reply(self, reply: ToolResult) -> None:
        """Receives a tool's result, after the audio that the client sent before it. A model with tools overrides it."""
        raise AssertionError("a model without tools is sent no replies")

    async def overhear(self, samples: Samples | None) -> None:  # noqa: B027
        """Receives each of the caller's frames once it has been answered, and None at each commit."""

    async def run(self) -> None:
        """The session's coroutine: answers every frame, until the sentinel."""
        while request := await self._s.request():
            await self._s.accompany(request, self._follow(request))

    async def _follow(self, request: Request) -> None:
        while (piece := await self._receive(request)) is not None:
            if isinstance(piece, ToolResult):
                await self.take_reply(piece)
                continue
            assert isinstance(piece, np.ndarray)
            self._partial = np.concatenate([self._partial, piece]) if len(self._partial) else piece
            while len(self._partial) >= self._frame_samples:
                await self._frame()
        if len(self._partial):
            await self._frame()
        await self.overhear(None)

    async def _receive(self, request: Request) -> Piece | None:
        s, earliest = self._s, self._s.now + STALL_SECONDS
        for _ in range(MOST_SUPPLIED_FRAMES):
            if not (s.live and self.busy):
                break
            await s.until_at_most(
                max(earliest, s.deadline - 2 * FRAME_SECONDS), lambda: request.pieces or request.committed
            )
            if request.pieces or request.committed:
                break
            await self._frame()
        return await s.receive(request)

    async def _frame(self) -> None:
        """Answers the next frame, with silence for whatever of it has not come."""
        samples, self._partial = self._partial[: self._frame_samples], self._partial[self._frame_samples :]
        if len(samples) < self._frame_samples:
            samples = np.pad(samples, (0, self._frame_samples - len(samples)))
        speech, text = await self.answer(samples)
        if text := text if self._begun else text.lstrip():
            self._begun = True
            await self._s.emit(Text(text))
        await self._s.speak(speech, self._output_rate)
        await self.overhear(samples)
