"""The audio of a WebRTC call, which the server plays out itself, and so knows how much of it was heard."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from fractions import Fraction

import av
from aiortc import MediaStreamTrack

from antiphon.server.protocols.outbox import Outbox
from antiphon.server.protocols.pcm import OPENAI

FRAME_SAMPLES = OPENAI.rate // 50
FRAME_BYTES = 2 * FRAME_SAMPLES
STALL_SECONDS = 0.2  # after a longer one, the clock starts again, and sends no burst


@dataclass(eq=False)
class _Playing:
    response_id: str
    unplayed: bytearray = field(default_factory=bytearray)
    played_bytes: int = 0
    whole: bool = False


class PacedTrack(MediaStreamTrack):
    """Gives aiortc 20 ms of audio every 20 ms, with silence between responses. It sends `output_audio_buffer.*`."""

    kind = "audio"

    def __init__(self) -> None:
        super().__init__()
        self.outbox: Outbox | None = None
        self._queue: deque[_Playing] = deque()
        self._samples, self._started = 0, 0.0

    @property
    def unplayed_bytes(self) -> int:
        return sum(len(each.unplayed) for each in self._queue)

    def add(self, response_id: str, data: bytes) -> None:
        if not self._queue or self._queue[-1].response_id != response_id:
            self._queue.append(_Playing(response_id))
        self._queue[-1].unplayed += data

    def end(self, response_id: str) -> None:
        if self._queue and self._queue[-1].response_id == response_id:
            self._queue[-1].whole = True

    def clear(self) -> dict[str, float]:
        """Drops all that has not been played. Returns the seconds that were, of each response that it cuts."""
        played = {each.response_id: OPENAI.seconds(each.played_bytes) for each in self._queue}
        self._queue.clear()
        for response_id in played:
            self._announce("cleared", response_id)
        return played

    async def recv(self) -> av.AudioFrame:
        due = self._started + self._samples / OPENAI.rate
        if (wait := due - time.monotonic()) < -STALL_SECONDS:
            self._started -= wait
        await asyncio.sleep(wait)
        frame = av.AudioFrame(format="s16", layout="mono", samples=FRAME_SAMPLES)
        frame.planes[0].update(self._next_bytes().ljust(FRAME_BYTES, b"\0"))
        frame.sample_rate, frame.time_base, frame.pts = OPENAI.rate, Fraction(1, OPENAI.rate), self._samples
        self._samples += FRAME_SAMPLES
        return frame

    def _next_bytes(self) -> bytes:
        if not self._queue or not ((first := self._queue[0]).whole or len(first.unplayed) >= FRAME_BYTES):
            return b""
        if not first.played_bytes:
            self._announce("started", first.response_id)
        data = bytes(first.unplayed[:FRAME_BYTES])
        del first.unplayed[:FRAME_BYTES]
        first.played_bytes += len(data)
        if first.whole and not first.unplayed:
            self._announce("stopped", self._queue.popleft().response_id)
        return data

    def _announce(self, what: str, response_id: str) -> None:
        if self.outbox:
            self.outbox.emit(f"output_audio_buffer.{what}", response_id=response_id)
