"""Connects a live session to the microphone and the loudspeaker."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from antiphon.scheduler.errors import Closed, Unsupported
from antiphon.scheduler.events import Audio, Event, Samples, SpeechStarted

if TYPE_CHECKING:
    from antiphon.api.session import Session

BLOCK_SECONDS = 0.032


class SoundCard:
    """The default microphone and loudspeaker. Each runs at its own rate, the only one that every driver takes."""

    def __init__(self) -> None:
        try:
            import sounddevice

            self._input_rate, self._output_rate = (
                int(sounddevice.query_devices(kind=kind)["default_samplerate"]) for kind in ("input", "output")
            )
        except Exception as error:  # OSError without PortAudio, and PortAudioError without a device
            raise Unsupported(f"--mic needs PortAudio, a microphone and a loudspeaker: {error}") from error
        self._driver = sounddevice
        self._queue: deque[tuple[Samples, float]] = deque()  # each with its start, on the session's clock
        self._resampler: Any = None
        self._lock = threading.Lock()

    @contextmanager
    def connected(self, session: Session) -> Iterator[None]:
        def record(samples: Samples, *_: object) -> None:
            with suppress(Closed):
                session.send(samples, self._input_rate)

        def fill(block: Samples, *_: object) -> None:
            if (position := self._fill(block[:, 0])) is not None:
                session.played(position)

        driver = self._driver
        with ExitStack() as streams:
            try:
                for stream, rate, callback in (
                    (driver.InputStream, self._input_rate, record),
                    (driver.OutputStream, self._output_rate, fill),
                ):
                    size = round(rate * BLOCK_SECONDS)
                    streams.enter_context(
                        stream(samplerate=rate, blocksize=size, channels=1, dtype="float32", callback=callback)
                    )
            except driver.PortAudioError as error:
                raise Unsupported(f"the sound device cannot be opened: {error}") from error
            yield

    def play(self, event: Event) -> None:
        import soxr

        with self._lock:
            if isinstance(event, SpeechStarted):
                self._queue.clear()
                self._resampler = None
            elif isinstance(event, Audio):
                if self._resampler is None:  # this quality holds back only a few samples
                    self._resampler = soxr.ResampleStream(event.rate, self._output_rate, 1, quality="QQ")
                samples = self._resampler.resample_chunk(event.samples)
                end = event.start + len(event.samples) / event.rate
                self._queue.append((samples, end - len(samples) / self._output_rate))

    def _fill(self, block: Samples) -> float | None:
        """Fills a block of output from the queue. Returns how far playback has come, if it has moved."""
        position = None
        block[:] = 0
        with self._lock:
            while self._queue and len(block):
                samples, start = self._queue.popleft()
                count = min(len(block), len(samples))
                block[:count] = samples[:count]
                block, position = block[count:], max(0.0, start + count / self._output_rate)
                if count < len(samples):
                    self._queue.appendleft((samples[count:], position))
        return position
