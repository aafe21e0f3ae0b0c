"""A recording, given out in real time as a live caller's audio."""

import time
from collections.abc import Iterator

import numpy as np

from antiphon.scheduler.events import Samples

RATE = 16_000
FRAME_SAMPLES = 512
SILENCE_SECONDS = 20  # after the recording
AUDIBLE = 0.02  # of the peak


class Microphone:
    """Yields each frame when its last sample would have been spoken."""

    def __init__(self, recording: Samples) -> None:
        self._samples = np.pad(recording, (0, SILENCE_SECONDS * RATE - len(recording) % FRAME_SAMPLES))
        self._speech_seconds = float(np.flatnonzero(abs(recording) > AUDIBLE * abs(recording).max())[-1] / RATE)
        self._started = time.perf_counter()

    def __iter__(self) -> Iterator[Samples]:
        for end in range(FRAME_SAMPLES, len(self._samples), FRAME_SAMPLES):
            time.sleep(max(0.0, self._started + end / RATE - time.perf_counter()))
            yield self._samples[end - FRAME_SAMPLES : end]

    def since_speech(self) -> float:
        """Seconds since the recording's last audible sample."""
        return time.perf_counter() - self._started - self._speech_seconds
