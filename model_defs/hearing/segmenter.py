"""Finds the stretches of speech in one session's audio."""

from typing import NamedTuple

import numpy as np

from antiphon.model_defs.hearing.vad import FRAME_SAMPLES, FRAME_SECONDS, VoiceActivity
from antiphon.model_defs.networks.whisper import RATE
from antiphon.scheduler.events import Samples
from antiphon.scheduler.session import SessionCore

# All in frames, so that they count input samples and never the clock.
ONSET = 3  # this much voice in a row is speech
MARGIN = 16  # kept on each side of it, for the soft sounds that the detector misses
WINDOW = 875  # 28 s, which leaves Whisper its padding
CUT_WITHIN = 310  # a full window is cut at the quietest point of its last 10 s

# The detector tires of repeated syllables, such as a run of nines. So once it has been sure of speech, a sound nearly
# as loud still counts, if the room is quiet between sounds.
SURE, SURE_FRAMES = 0.9, 10
LOUD, HUSHED, HUSHED_WITHIN = 0.3, 0.05, 24  # shares of the speech's level, and frames


class Frame(NamedTuple):
    """32 ms of audio, and the probability that it is speech."""

    samples: Samples  # fewer in the last frame before a commit
    probability: float
    level: float  # root mean square


def frames_in(seconds: float) -> int:
    return max(1, round(seconds / FRAME_SECONDS))


class Segmenter:
    """Judges audio frame by frame, and keeps the present stretch of speech. Its owner decides when that has ended."""

    def __init__(self, s: SessionCore, vad: VoiceActivity) -> None:
        self.speaking = False
        self.voiced = self.quiet = 0  # frames in the latest run of each
        self.age = 0  # frames since the present speech began
        self._sure_frames, self._sure_levels = 0, 0.0  # the number of frames that surely were speech, and their sum
        self._s, self._vad = s, vad
        self._sizes = vad.block_frames if s.live else vad.block_frames[-1:]  # one size, so that cuts cannot matter
        self._unjudged: Samples = np.zeros(0, np.float32)
        self._frames: list[Frame] = []
        self._heard_samples = 0

    @property
    def seconds(self) -> float:
        """The length of the session's audio, up to the frame that was added last."""
        return self._heard_samples / RATE

    @property
    def start_seconds(self) -> float:
        return max(0.0, self.seconds - len(self._frames) * FRAME_SECONDS)

    @property
    def full(self) -> bool:
        """Whether the speech is as long as can be transcribed at once."""
        return len(self._frames) >= WINDOW

    async def judge(self, samples: Samples) -> list[Frame]:
        """The frames that these samples complete. Give each to `add`, in order."""
        self._unjudged, frames = np.concatenate([self._unjudged, samples]), []
        for size in reversed(self._sizes):
            while len(self._unjudged) >= size * FRAME_SAMPLES:
                frames += await self._judge_block(size)
        return frames

    async def judge_rest(self) -> list[Frame]:
        """The frames of the audio that is too short for a block, when no more is coming."""
        return await self._judge_block(self._sizes[0]) if len(self._unjudged) else []

    def add(self, frame: Frame, threshold: float) -> bool:
        """Takes the next frame. Returns whether speech begins with it."""
        self._frames.append(frame)
        self._heard_samples += len(frame.samples)
        threshold = threshold if self._vad.trained else 0
        self.age += 1
        if frame.probability > SURE and self._vad.trained:
            self._sure_frames, self._sure_levels = self._sure_frames + 1, self._sure_levels + frame.level
        # It is easier to stay in speech than to enter it.
        if frame.probability > threshold * (0.7 if self.speaking else 1) or self._goes_on(frame):
            self.voiced, self.quiet = self.voiced + 1, 0
        else:
            self.voiced, self.quiet = 0, self.quiet + 1
        if self.speaking:
            return False
        del self._frames[: -MARGIN - ONSET]
        self.speaking, self.age = self.voiced >= ONSET, self.voiced
        self._sure_frames, self._sure_levels = 0, 0.0
        return self.speaking

    def speech(self, margin: int = MARGIN) -> Samples:
        """The speech so far, with some quiet before it and at most `margin` frames after it, and no constant offset."""
        frames = self._frames[: max(0, len(self._frames) - max(0, self.quiet - margin))]
        samples = np.concatenate([self._unjudged[:0], *(frame.samples for frame in frames)])
        return samples - samples.mean() if len(samples) else samples

    def cut(self) -> Samples:
        """Removes and returns the first part of speech that is `full`."""
        calm = np.convolve([frame.probability for frame in self._frames[-CUT_WITHIN:]], np.ones(5), "valid")
        count = len(self._frames) - 3 - int(calm[::-1].argmin())
        first = self.speech()[: count * FRAME_SAMPLES]
        del self._frames[:count]
        return first

    def end(self) -> Samples:
        """Ends the present speech and returns it. It is empty if there was none, or `cut` took all of it."""
        speech = self.speech() if self.speaking and self.quiet < len(self._frames) else self._unjudged[:0]
        self._frames, self.speaking, self.voiced = [], False, 0
        return speech

    def discard(self) -> None:
        """Forgets the present speech, and the audio that has not been judged."""
        self._heard_samples += len(self._unjudged)
        self._unjudged = self._unjudged[:0]
        self.end()

    def _goes_on(self, frame: Frame) -> bool:
        if not self.speaking or self._sure_frames < SURE_FRAMES:
            return False
        level = self._sure_levels / self._sure_frames
        return frame.level > LOUD * level and min(f.level for f in self._frames[-HUSHED_WITHIN:]) < HUSHED * level

    async def _judge_block(self, size: int) -> list[Frame]:
        samples, self._unjudged = np.split(self._unjudged, [size * FRAME_SAMPLES])
        pieces = np.split(samples, range(FRAME_SAMPLES, len(samples), FRAME_SAMPLES))
        block = np.zeros((size, FRAME_SAMPLES), np.float32)
        for row, piece in zip(block, pieces, strict=False):
            row[: len(piece)] = piece - piece.mean()  # an offset would hide quiet speech from the detector
        probabilities = (await self._s.call(self._vad, block)).tolist()
        return list(map(Frame, pieces, probabilities, np.sqrt(np.square(block).mean(1)).tolist()))
