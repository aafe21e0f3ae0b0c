"""The session of a frame model that may have Whisper beside it."""

from collections import deque

import numpy as np

from antiphon.model_defs.base.frame_session import FrameSession
from antiphon.model_defs.hearing.monitor import Hearing, Monitor
from antiphon.model_defs.networks.whisper import RATE
from antiphon.scheduler.events import Samples
from antiphon.scheduler.session import SessionCore

BACKLOG_FRAMES = 750  # a minute. If a busy engine leaves more unheard, the oldest go


class TranscribedFrames(FrameSession):
    """A frame session that sends `Heard` if it has a `hearing`. If live, another task listens, so no frame waits."""

    def __init__(self, s: SessionCore, output_rate: int, hearing: Hearing | None) -> None:
        super().__init__(s, output_rate)
        self._monitor = hearing and Monitor(s, hearing)
        self._unheard: deque[Samples | None] = deque(maxlen=BACKLOG_FRAMES)  # None is a commit
        self._ended = False
        if hearing:
            import soxr

            self._resampler = soxr.ResampleStream(s.input.rate, RATE, 1, dtype="float32")

    async def run(self) -> None:
        listening = self._s.spawn(self._listen_until_the_end()) if self._monitor and self._s.live else None
        await super().run()
        self._ended = True
        if self._monitor and listening:
            await self._s.until(lambda: listening.done)
            await self._monitor.finish()

    async def overhear(self, samples: Samples | None) -> None:
        if self._monitor:
            self._unheard.append(samples)
            if not self._s.live:
                await self._listen()

    async def _listen_until_the_end(self) -> None:
        while self._unheard or not self._ended:
            await self._s.until(lambda: self._unheard or self._ended)
            await self._listen()

    async def _listen(self) -> None:
        assert self._monitor
        while self._unheard:
            if (samples := self._unheard.popleft()) is None:
                await self._monitor.hear(self._resampler.resample_chunk(np.zeros(0, np.float32), last=True))
                self._resampler.clear()
                await self._monitor.end_speech()
            else:
                await self._monitor.hear(self._resampler.resample_chunk(samples))
