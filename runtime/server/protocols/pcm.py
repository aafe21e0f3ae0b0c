"""Audio as Realtime and Live carry it: PCM and G.711, with no container."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from antiphon.audio.files import pcm16
from antiphon.audio.intake import MAX_RATE, MIN_RATE, Intake
from antiphon.scheduler.events import Audio, Samples
from antiphon.server.transport.json_fields import JsonFields

DELTA_BYTES = 192_000  # stock clients drop a socket whose message passes 1 MiB
WIDTHS = {"pcm16": 2, "pcm_f32le": 4, "g711_ulaw": 1, "g711_alaw": 1}
_TYPES = {"audio/pcm": "pcm16", "audio/pcmu": "g711_ulaw", "audio/pcma": "g711_alaw"}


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


OPENAI = Format("pcm16", 24_000)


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

    def encode(self, audio: Audio) -> list[bytes]:
        samples = audio.samples
        if audio.rate != self.format.rate:
            samples = self._resampler.push(np.nan_to_num(samples).clip(-1, 1), audio.rate, lambda seconds: None)
        return self._deltas(samples)

    def flush(self) -> list[bytes]:
        return self._deltas(self._resampler.flush())

    def _deltas(self, samples: Samples) -> list[bytes]:
        encoding = self.format.encoding
        coded: NDArray[Any] = samples.astype("<f4") if encoding == "pcm_f32le" else pcm16(samples)
        data = (_BYTES[encoding][coded.astype(np.int32) + 32768] if encoding in _BYTES else coded).tobytes()
        if len(data) <= DELTA_BYTES:
            return [data] if data else []
        return [data[start : start + DELTA_BYTES] for start in range(0, len(data), DELTA_BYTES)]


def read_format(old: Format, nested: JsonFields, flat: JsonFields, name: str) -> Format:
    """Reads an audio format. `nested` may hold a `format`, as an object or a name, and a `sample_rate_hz`."""
    if isinstance(nested.values.get("format"), dict):
        form = nested.object("format")
        encoding, rate = _TYPES.get(form.choice("type", _TYPES) or ""), read_rate(form, "rate")
    else:
        encoding, rate = nested.choice("format", WIDTHS) or flat.choice(name, WIDTHS), None
    encoding = encoding or old.encoding
    if WIDTHS[encoding] == 1:
        return Format(encoding, 8000)
    return Format(encoding, rate or read_rate(nested) or (OPENAI.rate if WIDTHS[old.encoding] == 1 else old.rate))


def read_rate(fields: JsonFields, name: str = "sample_rate_hz") -> int | None:
    rate: int | None = fields.number(name, least=MIN_RATE, most=MAX_RATE, whole=True)
    return rate


def format_report(form: Format) -> dict[str, Any]:
    name = next((name for name, encoding in _TYPES.items() if encoding == form.encoding), form.encoding)
    return {"type": name} | ({"rate": form.rate} if WIDTHS[form.encoding] > 1 else {})
