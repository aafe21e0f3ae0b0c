"""One session: its prompt, and its window."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from antiphon.model_defs.base.prefill import Prefill
from antiphon.model_defs.codecs.mimi.codec import FRAME_SAMPLES, RATE
from antiphon.model_defs.hearing.monitor import Hearing
from antiphon.model_defs.hearing.transcribed_frames import TranscribedFrames
from antiphon.model_defs.moshi.prompt import FREE
from antiphon.model_defs.moshi.tick import Tick
from antiphon.scheduler.events import Samples
from antiphon.scheduler.pages import PAGE_TOKENS, pages_for
from antiphon.scheduler.session import SessionCore

PAUSE_FRAMES = 25  # without text, after which it has finished speaking


@dataclass(frozen=True, eq=False)
class SessionConfig:
    """A session's prompt, window and sampling."""

    rows: NDArray[np.int64]  # all but the last two are prefilled. The first tick is forced to those two
    embeddings: NDArray[np.float32]
    key: Hashable  # equal for equal prompts
    window: int  # keys that a position sees
    pinned: bool
    settings: NDArray[np.float32]  # for text and for audio
    age_frames: int


class Call(TranscribedFrames):
    """A session of Moshi or PersonaPlex."""

    def __init__(
        self,
        s: SessionCore,
        prefill: Prefill,
        tick: Tick,
        decode: Callable[[int], str],
        config: SessionConfig,
        hearing: Hearing | None,
    ) -> None:
        super().__init__(s, RATE, hearing)
        self._prefill, self._tick, self._decode, self._config = prefill, tick, decode, config
        self._pages = s.pages[tick.temporal.llama.kv.pool]
        self._position = self._kept = len(config.rows) - 2
        self._forced, self._free = config.rows[-2:], np.full_like(config.rows[-2:], FREE)
        self._quiet = PAUSE_FRAMES  # since its last text

    @property
    def busy(self) -> bool:
        return self._quiet < PAUSE_FRAMES

    async def run(self) -> None:
        s, config = self._s, self._config
        if self._position:
            read = partial(self._prefill.feed, s, config.rows[:-2], config.embeddings, 0)
            await s.prompt(self._tick.temporal.llama.kv.pool, config.key, self._position, read)
            # The prompt's last row needs no audio. Reading it now answers each frame 80 ms sooner than NVIDIA's loop.
            await self._step(np.zeros(FRAME_SAMPLES, np.float32), hears=False)
        self._position += config.age_frames
        self._kept = min(self._kept + config.age_frames, config.window)
        await super().run()

    async def answer(self, samples: Samples) -> tuple[Samples, str]:
        speech, token = await self._step(samples, hears=True)
        text = self._decode(token)
        self._quiet = 0 if text else self._quiet + 1
        return speech, text

    async def _step(self, samples: Samples, hears: bool) -> tuple[Samples, int]:
        """Runs one tick. At position 0 the delayed codes have not begun, so that frame is silence."""
        config = self._config
        if self._kept >= config.window + (0 if config.pinned else PAGE_TOKENS - 1):
            self._pages.drop(pages_for(len(config.rows)) if config.pinned else 0)
            self._kept -= PAGE_TOKENS
        self._pages.grow(self._kept + 1)
        inputs = samples, self._position, self._kept, self._forced, hears, self._position > 0, config.settings
        self._position, self._kept, self._forced = self._position + 1, self._kept + 1, self._free
        frame: tuple[Samples, int] = await self._s.call(self._tick, *inputs)
        return frame
