"""Reads a video file as a camera and a microphone would have sent it: a frame with each second of its sound."""

from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

from antiphon.audio.files import FFMPEG_OPTIONS, read_audio
from antiphon.scheduler.errors import InvalidInput
from antiphon.scheduler.events import Samples

Pixels = NDArray[np.uint8]

SILENCE_RATE = 16_000


def has_video(path: Path) -> bool:
    """Whether a file has moving pictures. An album's cover in a music file does not count."""
    if not path.is_file():  # a pipe could not be read again
        return False
    try:
        with path.open("rb") as file, _open(file) as container:
            return bool(_streams(container))
    except (av.FFmpegError, OSError):  # reading it as audio says what is wrong
        return False


def read_video(path: Path) -> Iterator[tuple[Samples, int] | Pixels]:
    """Yields each second's first frame, and then its audio. A video with no sound, or less of it, gets silence."""
    with (
        path.open("rb") as file,
        _open(file) as container,
        closing(_seconds(path, bool(container.streams.audio))) as sound,
    ):
        try:
            shown, start = 0, None
            for frame in container.decode(_streams(container)[0]):
                start = frame.time if start is None else start
                while shown <= (frame.time or 0) - (start or 0) + 1e-6:
                    yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
                    yield next(sound, (np.zeros(SILENCE_RATE, np.float32), SILENCE_RATE))
                    shown += 1
        except av.FFmpegError as error:
            raise InvalidInput(f"cannot read {path}: the video is damaged ({error.strerror})") from error
        yield from sound


def _open(file: BinaryIO) -> av.container.InputContainer:
    return av.open(file, "r", container_options=FFMPEG_OPTIONS, metadata_errors="ignore")


def _streams(container: av.container.InputContainer) -> list[av.VideoStream]:
    return [each for each in container.streams.video if not each.disposition & av.stream.Disposition.attached_pic]


def _seconds(path: Path, has_sound: bool) -> Generator[tuple[Samples, int]]:
    held, rate = np.zeros(0, np.float32), SILENCE_RATE
    for block, block_rate in read_audio(path) if has_sound else ():
        if block_rate != rate and len(held):
            yield held, rate
            held = held[:0]
        held, rate = np.concatenate([held, block]), block_rate
        while len(held) >= rate:
            yield held[:rate], rate
            held = held[rate:]
    if len(held):
        yield held, rate
