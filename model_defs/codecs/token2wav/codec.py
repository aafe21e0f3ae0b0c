"""Token2wav: speech codes to audio, in the voice of a recording."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from antiphon.model_defs.base.model import Setup, computing_on
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.codecs.token2wav.analysis import Analyser
from antiphon.model_defs.codecs.token2wav.caches import Caches
from antiphon.model_defs.codecs.token2wav.config import CODE_RATE, FRAMES_PER_CODE, LOOKAHEAD_CODES, MELS, SILENCE
from antiphon.model_defs.codecs.token2wav.excitation import RATE
from antiphon.model_defs.codecs.token2wav.flow import CHUNK_CODES, WIDTHS, Flow
from antiphon.model_defs.codecs.token2wav.hift import Hift
from antiphon.scheduler.events import Samples
from antiphon.scheduler.session import SessionCore

_FIRST_CODES = 5  # the fewest that give more audio than the vocoder holds back
_LIVE_FIRST_CODES = 17  # half a second of it, which lasts until the next chunk is made
_LEAST_VOICE_CODES = 30  # the DiT's ring is as long as the voice, and must hold a chunk


class Vocoder(Stage):
    """The vocoder's stage: (mel [T, MELS], how many frames are real, first, final) to (samples, how many are real)."""

    name = "token2wav.vocoder"
    graphed = True

    def __init__(self, source: str, setup: Setup) -> None:
        self.max_batch = setup.heavy_batch
        self.hift = Hift(source, setup)

    def examples(self) -> list[tuple[Any, ...]]:
        """Inputs from the middle of a turn, where a chunk fades in over the one before."""
        sizes = [width * FRAMES_PER_CODE for width in WIDTHS]
        return [(np.zeros((frames, MELS), np.float32), frames, False, False) for frames in sizes]

    def forward(
        self, slots: Tensor, mel: Tensor, frames: Tensor, first: Tensor, final: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.hift(slots, mel, frames, first, final)


class Timbre(Stage):
    """A voice, as the flow's caches after hearing it. As a stage, it starts an utterance by copying them to a slot."""

    name = "token2wav.timbre"
    urgent = True

    def __init__(self, primed: Caches, slots: Caches) -> None:
        self._primed, self._slots = primed, slots

    @property
    def stages(self) -> list[Stage]:
        return [self]

    def forward(self, slots: Tensor) -> Tensor:
        for state, primed in zip(self._slots, self._primed, strict=True):
            state.index_copy_(0, slots, primed.expand(len(slots), *primed.shape[1:]))
        return slots


class Token2wav:
    """The codec: its flow, its vocoder and its voices. `source` is "tiny", "random", or a MiniCPM-o checkpoint."""

    def __init__(self, source: str, setup: Setup) -> None:
        self.flow = Flow(source, setup)
        self.vocoder = Vocoder(source, setup)
        self._analyser = Analyser(source, setup.device)
        self._device = setup.device

    @property
    def stages(self) -> list[Stage]:
        return [self.flow, self.vocoder]

    def voice(self, clip: Samples, rate: int) -> Timbre:
        """Prepares a voice from the start of a mono clip. It may run on any thread, beside the engine."""
        most = self.flow.config.prompt_codes
        clip = clip[: most * rate // CODE_RATE]
        clip = np.pad(clip, (0, max(0, _LEAST_VOICE_CODES * rate // CODE_RATE - len(clip))))
        with computing_on(self._device):
            codes, speaker, mel = self._analyser(clip, rate)
            return Timbre(self.flow.prime(codes[:most], speaker, mel[: most * FRAMES_PER_CODE]), self.flow.caches)


class Utterance:
    """One spoken turn. It starts from the voice alone, so one that is abandoned leaves no trace on the next."""

    def __init__(self, s: SessionCore, codec: Token2wav, timbre: Timbre) -> None:
        self._s, self._codec, self._timbre = s, codec, timbre
        self._queue = [SILENCE] * LOOKAHEAD_CODES
        self._started = False

    async def feed(self, codes: Sequence[int], final: bool) -> None:
        """Speaks every whole chunk. The first may be short, so that audio starts sooner; `final` speaks the rest."""
        self._queue += codes
        while len(self._queue) >= CHUNK_CODES + LOOKAHEAD_CODES:
            await self._speak(CHUNK_CODES + LOOKAHEAD_CODES, final=False)
        waiting = len(self._queue) - LOOKAHEAD_CODES
        if final and (self._started or waiting):
            await self._speak(len(self._queue), final=True)
        elif not self._started and waiting >= (_LIVE_FIRST_CODES if self._s.live else _FIRST_CODES):
            await self._speak(len(self._queue), final=False)

    async def _speak(self, known: int, final: bool) -> None:
        s, first = self._s, not self._started
        count = known if final else known - LOOKAHEAD_CODES
        codes = np.zeros(min(width for width in WIDTHS if width >= count) + LOOKAHEAD_CODES, np.int64)
        codes[:known] = self._queue[:known]
        del self._queue[:count]
        self._started = True
        if first:
            await s.call(self._timbre)
        mel, frames = await s.call(self._codec.flow, codes, known, final)
        samples, length = await s.call(self._codec.vocoder, mel, frames, first, final)
        await s.speak(samples[:length], RATE)
