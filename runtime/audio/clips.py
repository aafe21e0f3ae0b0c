"""Reads the recording of a voice to clone."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np

from antiphon.audio.intake import Downmix, Samples, check_shape, valid_rate
from antiphon.scheduler.errors import InvalidInput

LEAST_SECONDS = 0.5
MOST_SECONDS = 30  # the rest is not read


def read_clip(voice: object) -> tuple[Samples, int]:
    """Mono samples and their rate, from an audio file's path or a (samples, rate) pair."""
    match voice:
        case str() | os.PathLike():
            samples, rate = _read_start(Path(os.path.expanduser(voice)))
        case (np.ndarray() as array, rate):
            check_shape(array)
            rate = valid_rate(rate)
            samples = Downmix()(array[: MOST_SECONDS * rate], rate)
        case _:
            raise InvalidInput(f"voice must be an audio file or a (samples, rate) pair, not {type(voice).__name__}")
    if len(samples) < LEAST_SECONDS * rate:
        raise InvalidInput(f"the voice lasts {len(samples) / rate:.2f} s, and cloning needs at least {LEAST_SECONDS} s")
    if not samples.any():
        raise InvalidInput("the voice is silent")
    return samples, rate


def decode_clip(data: bytes) -> tuple[Samples, int]:
    """Mono samples and their rate, from an audio file's bytes."""
    return read_clip(_read_start(data))


def _read_start(source: Path | bytes) -> tuple[Samples, int]:
    from antiphon.audio.files import read_audio

    kept: list[Samples] = []
    first_rate = count = 0
    with closing(read_audio(source)) as blocks:
        for block, rate in blocks:
            first_rate = first_rate or rate
            if rate != first_rate or count >= MOST_SECONDS * rate:
                break
            kept.append(block)
            count += len(block)
    return np.concatenate(kept)[: MOST_SECONDS * first_rate], first_rate
