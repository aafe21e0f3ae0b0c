"""Turns the audio that a caller sends into mono float32 at the model's rate."""

import math
import re
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from antiphon.scheduler.errors import InvalidInput, Unsupported

MIN_RATE = 8_000
MAX_RATE = 192_000
MAX_CHANNELS = 8
MAX_PEAK = 16.0  # mixers and lossy codecs overshoot 1, but never by 24 dB

Samples = NDArray[np.float32]

# Long enough that speech is never mistaken for one.
_HEADERS = re.compile(
    rb"(?P<WAV>RIFF....WAVE)|(?P<FLAC>fLaC.\0\0\x22)|(?P<Ogg>OggS\0\x02)|(?P<MP3>ID3[\x02-\x04]\0\0\0)"
    rb"|(?P<MP4>\0\0\0.ftyp)|(?P<WebM>\x1a\x45\xdf\xa3.{1,8}\x42\x86)",
    re.DOTALL,
)
_PICTURE = re.compile(rb"\xff\xd8\xff...(JFIF|Exif)|\x89PNG\r\n\x1a\n", re.DOTALL)
_ANY_FILE = re.compile(_HEADERS.pattern + b"|" + _PICTURE.pattern, re.DOTALL)
_USE_SHOW = "give camera frames to `show`, for a model that can see"
_PCM = {"u1": (128, 2**7), "i2": (0, 2**15), "i4": (0, 2**31)}  # silence, full scale
_PCM16_STEP = np.array(2**-15, np.float32)

_BLOCKS_PER_SECOND = 50
_DECAY = 0.99  # for each block: a memory of 2 s
_OPPOSED, _STILL_OPPOSED = 16, 4  # the power of the channels' difference over that of their sum
_DITHER_POWER = 1e-8


class Intake:
    """Converts one session's input audio. The output is the same, bit for bit, however the input is cut."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._source_rate = rate
        self._resampler: Any = None
        self._odd_byte = b""
        self._downmix = Downmix()

    def push(
        self, data: NDArray[Any] | bytes | bytearray | memoryview, rate: float, check: Callable[[float], None]
    ) -> Samples:
        """Converts one piece. `check` gets its length in seconds and may raise; a refused piece changes nothing."""
        if type(rate) is not int or rate != self._source_rate:
            rate = valid_rate(rate)
        if isinstance(data, np.ndarray):
            check_shape(data)
            check(len(data) / rate)
            samples, odd_byte = self._downmix(data, rate), b""
        else:
            carried = self._odd_byte if rate == self._source_rate else b""
            check((len(carried) + _pcm_size(data)) // 2 / rate)
            pcm = carried + bytes(data)
            count = len(pcm) // 2
            samples, odd_byte = np.frombuffer(pcm, "<i2", count).astype(np.float32), pcm[2 * count :]
            samples *= _PCM16_STEP

        if rate == self._source_rate:
            samples = self._resample(samples)
        else:
            tail = self.flush()
            self._source_rate = rate
            samples = np.concatenate([tail, self._resample(samples)])
        self._odd_byte = odd_byte
        return samples

    @property
    def held_samples(self) -> int:
        """How many samples at the model's rate the resampler still owes for the audio so far."""
        return 0 if self._resampler is None else round(self._resampler.delay())

    def flush(self) -> Samples:
        """Returns what the resampler still holds, and starts afresh."""
        tail: Samples = np.zeros(0, np.float32)
        if self._resampler is not None:
            tail = self._resampler.resample_chunk(tail, last=True)
        self._resampler, self._odd_byte = None, b""
        return tail

    def _resample(self, samples: Samples) -> Samples:
        if self._source_rate == self._rate:
            return samples
        if self._resampler is None:
            import soxr

            self._resampler = soxr.ResampleStream(self._source_rate, self._rate, 1, dtype="float32")
        return np.asarray(self._resampler.resample_chunk(samples))


class Downmix:
    """Mixes one stream to mono. While two channels are in opposite phase and would cancel, it inverts the second.

    Each block of 20 ms is mixed as the blocks before it suggest, so nothing is delayed and the cuts do not matter.
    """

    def __init__(self) -> None:
        self._start(0)

    def _start(self, rate: int) -> None:
        self._rate = rate
        self._unfinished = np.zeros((2, 0), np.float32)  # the mid and side signals of the current block
        self._mid_power = self._side_power = 0.0
        self._opposed = False

    def __call__(self, data: NDArray[Any], rate: int) -> Samples:
        mid = to_mono(data)
        if data.shape[1:] != (2,):
            return mid
        if rate != self._rate:
            self._start(rate)
        side = (to_mono(data[:, 0]) - to_mono(data[:, 1])) / 2
        size, begun = rate // _BLOCKS_PER_SECOND, self._unfinished.shape[1]
        signals = np.concatenate([self._unfinished, [mid, side]], 1)
        whole = signals.shape[1] // size * size
        self._unfinished = signals[:, whole:].copy()
        # Steps between samples ignore offsets and hum. cumsum adds in one order, whatever the array's shape.
        steps = np.diff(signals[:, :whole].reshape(2, -1, size))
        powers = np.square(steps).cumsum(2)[..., -1] / size
        opposed = [self._opposed, *(self._weigh(*block) for block in powers.T.tolist())]
        return np.where(np.repeat(opposed, size)[begun : begun + len(mid)], side, mid)

    def _weigh(self, mid_power: float, side_power: float) -> bool:
        """Takes in a finished block, and returns whether the channels are now opposed."""
        self._mid_power = _DECAY * self._mid_power + mid_power
        self._side_power = _DECAY * self._side_power + side_power
        ratio = _STILL_OPPOSED if self._opposed else _OPPOSED
        self._opposed = self._side_power > ratio * self._mid_power + _DITHER_POWER
        return self._opposed


def valid_rate(rate: float) -> int:
    if not isinstance(rate, int | Real) or not MIN_RATE <= rate <= MAX_RATE or rate % 1:
        raise InvalidInput(f"the sample rate must be a whole number from {MIN_RATE} to {MAX_RATE} Hz, not {rate!r}")
    return int(rate)


def to_mono(data: NDArray[Any]) -> Samples:
    """A new array of scaled samples, from [frames] or [frames, channels]."""
    if data.dtype.kind == "f":
        peak = float(np.abs(data).max(initial=0))
        if not math.isfinite(peak):
            raise InvalidInput("the audio holds NaN or infinite samples")
        if peak > MAX_PEAK:
            raise InvalidInput(f"float samples must lie in [-1, 1], but reach {peak:g}: divide 16-bit values by 32768")
        silence, full_scale = 0, 1
    elif (code := data.dtype.str[1:]) in _PCM:
        silence, full_scale = _PCM[code]
    else:
        raise InvalidInput(f"audio samples must be float, int16, int32 or uint8, not {data.dtype}")

    if data.ndim == 1 and not silence:
        return np.multiply(np.asarray(data, np.float32), 1 / full_scale)
    # np.mean would add in an order that depends on the piece's shape and strides.
    channels = np.atleast_2d(np.asarray(data).T)
    mono: Samples = channels[0].astype(np.float32)
    for channel in channels[1:]:
        mono += channel.astype(np.float32)
    mono /= len(channels) * full_scale
    mono -= silence / full_scale
    return mono


def check_shape(data: NDArray[Any]) -> None:
    if data.ndim in (3, 4) and data.shape[-1] in (3, 4):
        raise Unsupported(f"an array of {list(data.shape)} is not audio: {_USE_SHOW}")
    # Transposing on a guess would misread the short last piece of a [channels, frames] stream.
    if data.ndim != 1 and not (data.ndim == 2 and 1 <= data.shape[1] <= MAX_CHANNELS):
        raise InvalidInput(
            f"audio must be [frames] or [frames, channels] with 1 to {MAX_CHANNELS} channels, not {list(data.shape)}"
            + (": transpose [channels, frames]" if data.ndim == 2 else "")
        )


def _pcm_size(data: object) -> int:
    if type(data) is bytes and not _ANY_FILE.match(data):
        return len(data)
    if type(data).__module__.startswith("PIL."):
        raise Unsupported(f"a picture is not audio: {_USE_SHOW}")
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidInput(f"audio must be a numpy array or 16-bit PCM bytes, not {type(data).__name__}")
    with memoryview(data) as view:
        if view.format.lstrip("<=@") not in ("B", "b", "c", "h"):
            raise InvalidInput(f"a memoryview must hold 16-bit PCM, not format {view.format!r}: send a numpy array")
        head = bytes(view[:16]) if view.ndim == 1 else b""
        if _PICTURE.match(head):
            raise Unsupported(f"these bytes are a JPEG or PNG picture, not audio: {_USE_SHOW}")
        if header := _HEADERS.match(head):
            raise InvalidInput(f"audio bytes must be bare 16-bit PCM, but these start with a {header.lastgroup} header")
        return view.nbytes
