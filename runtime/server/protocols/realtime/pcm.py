"""Audio as Realtime carries it: PCM and G.711, with no container."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from antiphon.audio.files import pcm16
from antiphon.audio.intake import Intake
from antiphon.scheduler.events import Audio, Samples

DELTA_BYTES = 192_000  # stock clients drop a socket whose message passes 1 MiB
WIDTHS = {"pcm16": 2, "pcm_f32le": 4, "g711_ulaw": 1, "g711_alaw": 1}


def _g711_levels() -> dict[str, NDArray[np.int16]]:
    """The sample that each byte stands for. A byte is a sign, 3 bits of segment and 4 of step, with some inverted."""
    ulaw, alaw = np.arange(256) ^ 0xFF, np.arange(256) ^ 0x55
    segment = alaw >> 4 & 7
    magnitudes = {
        "g711_ulaw": (((ulaw & 15) * 8 + 132) << (ulaw >> 4 & 7)) - 132,
        "g711_alaw": ((alaw & 15) * 16 + 8 + 256 * (segment > 0)) << np.maximum(segment - 1, 0),
    }
    return {law: np.where(np.arange(256) < 128, -size, size).astype(np.int16) for law, size in magnitudes.items()}


def _nearest(levels: NDArray[np.int16]) -> NDArray[np.uint8]:
    """The byte for each 16-bit sample, from the lowest up."""
    order = np.argsort(levels, kind="stable")
    borders = (levels[order][1:].astype(float) + levels[order][:-1]) / 2
    return order[np.searchsorted(borders, np.arange(-32768, 32768), "right")].astype(np.uint8)


_LEVELS = _g711_levels()
_BYTES = {law: _nearest(levels) for law, levels in _LEVELS.items()}


class Format(NamedTuple):
    encoding: str
    rate: int

    def seconds(self, size: int) -> float:
        return size / WIDTHS[self.encoding] / self.rate


class Decoder:
    def __init__(self) -> None:
        self._carried = b""  # of a float. The session carries the odd byte of 16-bit PCM

    def decode(self, data: bytes, encoding: str) -> NDArray[Any] | bytes:
        if encoding != "pcm_f32le":
            self._carried = b""
            return data if encoding == "pcm16" else _LEVELS[encoding][np.frombuffer(data, np.uint8)]
        data = self._carried + data
        self._carried = data[len(data) // 4 * 4 :]
        return np.frombuffer(data, "<f4", len(data) // 4)


class Encoder:
    """Encodes one response's audio."""

    def __init__(self, form: Format) -> None:
        self.format = form
        self._resampler = Intake(form.rate)

    def encode(self, audio: Audio) -> Iterator[bytes]:
        samples = audio.samples
        if audio.rate != self.format.rate:
            samples = self._resampler.push(np.nan_to_num(samples).clip(-1, 1), audio.rate, lambda seconds: None)
        return self._deltas(samples)

    def flush(self) -> Iterator[bytes]:
        return self._deltas(self._resampler.flush())

    def _deltas(self, samples: Samples) -> Iterator[bytes]:
        encoding = self.format.encoding
        coded: NDArray[Any] = samples.astype("<f4") if encoding == "pcm_f32le" else pcm16(samples)
        data = (_BYTES[encoding][coded.astype(np.int32) + 32768] if encoding in _BYTES else coded).tobytes()
        return (data[start : start + DELTA_BYTES] for start in range(0, len(data), DELTA_BYTES))
