"""One session: its prompt, and then a frame out for each frame in."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from antiphon.model_defs.mimi.codec import FRAME_SAMPLES, RATE
from antiphon.model_defs.moshi.config import FRAME_SECONDS
from antiphon.model_defs.moshi.prompt import FREE
from antiphon.model_defs.moshi.tick import Tick
from antiphon.model_defs.prefill import Prefill
from antiphon.scheduler.events import Samples, Text
from antiphon.scheduler.inputs import Request
from antiphon.scheduler.pages import PAGE_TOKENS, pages_for
from antiphon.scheduler.session import Session

# A live caller that stalls while the model is speaking is given silence, until the model has finished.
STALL_SECONDS = 0.5
PAUSE_FRAMES = 25  # without text, after which it has finished
MOST_SUPPLIED_FRAMES = 750

_NOTHING: Samples = np.zeros(0, np.float32)


@dataclass(frozen=True, eq=False)
class Brief:
    """What is settled when a session opens."""

    rows: NDArray[np.int64]  # all but the last two are prefilled. The first tick is forced to those two
    embeddings: NDArray[np.float32]
    key: Hashable  # equal for equal prompts
    window: int  # keys that a position sees
    pinned: bool
    settings: NDArray[np.float32]  # for text and for audio


class Call:
    def __init__(self, s: Session, prefill: Prefill, tick: Tick, decode: Callable[[int], str], brief: Brief) -> None:
        self._s, self._prefill, self._tick, self._decode, self._brief = s, prefill, tick, decode, brief
        self._pages = s.pages[tick.temporal.llama.kv.pool]
        self._position = self._kept = len(brief.rows) - 2
        self._forced, self._free = brief.rows[-2:], np.full_like(brief.rows[-2:], FREE)
        self._partial = _NOTHING
        self._quiet = PAUSE_FRAMES  # since its last text
        self._begun = False  # its text

    async def run(self) -> None:
        s, brief = self._s, self._brief
        if self._position:
            if not self._pages.adopt(brief.key):
                await self._prefill.feed(s, brief.rows[:-2], brief.embeddings, 0)
                self._pages.share(brief.key, self._position)
            # The prompt's last row needs no audio. Reading it now answers each frame 80 ms sooner than NVIDIA's loop.
            await self._step(np.zeros(FRAME_SAMPLES, np.float32), hears=False)
        while request := await s.request():
            await s.accompany(request, self._follow(request))

    async def _follow(self, request: Request) -> None:
        while (piece := await self._receive(request)) is not None:
            self._partial = np.concatenate([self._partial, piece])
            while len(self._partial) >= FRAME_SAMPLES:
                await self._frame()
        if len(self._partial):
            await self._frame()

    async def _receive(self, request: Request) -> Samples | None:
        s, due = self._s, self._s.now + STALL_SECONDS
        for _ in range(MOST_SUPPLIED_FRAMES * s.live):
            if self._quiet >= PAUSE_FRAMES:
                break
            await s.until_at_most(due, lambda: request.pieces or request.committed)
            if request.pieces or request.committed:
                break
            await self._frame()
            due = s.deadline - 2 * FRAME_SECONDS
        piece = await s.receive(request)
        assert not isinstance(piece, str)
        return piece

    async def _frame(self) -> None:
        """Answers the next frame, with silence for whatever of it has not come."""
        samples, self._partial = self._partial[:FRAME_SAMPLES], self._partial[FRAME_SAMPLES:]
        if len(samples) < FRAME_SAMPLES:
            samples = np.pad(samples, (0, FRAME_SAMPLES - len(samples)))
        speech, token = await self._step(samples, hears=True)
        text = self._decode(token)
        self._quiet = 0 if text else self._quiet + 1
        if text := text if self._begun else text.lstrip():
            self._begun = True
            await self._s.emit(Text(text))
        await self._s.speak(speech, RATE)

    async def _step(self, samples: Samples, hears: bool) -> tuple[Samples, int]:
        """At position 0 the delayed codes have not begun, so that frame is silence."""
        brief = self._brief
        if self._kept >= brief.window + (0 if brief.pinned else PAGE_TOKENS - 1):
            self._pages.drop(pages_for(len(brief.rows)) if brief.pinned else 0)
            self._kept -= PAGE_TOKENS
        self._pages.grow(self._kept + 1)
        inputs = samples, self._position, self._kept, self._forced, hears, self._position > 0, brief.settings
        self._position, self._kept, self._forced = self._position + 1, self._kept + 1, self._free
        frame: tuple[Samples, int] = await self._s.call(self._tick, *inputs)
        return frame
