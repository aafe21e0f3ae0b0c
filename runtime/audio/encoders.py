"""Encodes speech as it is made, in each format of OpenAI's speech API."""

from enum import StrEnum
from fractions import Fraction
from io import BytesIO
from typing import Any

import av
import numpy as np

from antiphon.audio.files import UNKNOWN_LENGTH, pcm16, wav_header
from antiphon.audio.intake import Intake, Samples, to_mono

RATE = 24_000


class Format(StrEnum):
    MP3 = "mp3"
    OPUS = "opus"
    AAC = "aac"
    FLAC = "flac"
    WAV = "wav"
    PCM = "pcm"

    @property
    def media_type(self) -> str:
        return {Format.MP3: "audio/mpeg", Format.OPUS: "audio/ogg"}.get(self, f"audio/{self}")

    @property
    def rates(self) -> tuple[int, ...]:
        return (8_000, 16_000, 24_000, 48_000) + (() if self is Format.OPUS else (22_050, 32_000, 44_100))


# The container, its options, the codec, and its bits a second.
_COMPRESSED = {
    Format.MP3: ("mp3", {"id3v2_version": "0"}, "libmp3lame", 64_000),
    Format.OPUS: ("ogg", {"page_duration": "40000"}, "libopus", 48_000),  # by default a page waits for a whole second
    Format.AAC: ("adts", {}, "aac", 48_000),
    Format.FLAC: ("flac", {"metadata_header_padding": "0"}, "flac", 0),
}


class Resampler(Intake):
    """Resamples a model's output, which is clipped where a caller's input would be refused."""

    def convert(self, samples: Samples, rate: int) -> Samples:
        return self.push(np.clip(np.nan_to_num(samples), -1, 1), rate, lambda seconds: None)


class Encoder:
    """Encodes one container of mono audio. As a stream, no byte is ever revised, so its header states no length.

    A `whole` file does state it: all of its bytes come from `finish`.
    """

    def __init__(self, format: Format, rate: int = RATE, speed: float = 1.0, whole: bool = False) -> None:
        self._file = BytesIO() if whole else None
        self._wav_rate = rate if format is Format.WAV else None
        self._resampler = Resampler(rate)
        self._tempo = _Tempo(rate, speed) if speed != 1 else None
        self._container = _Compressed(format, rate, self._file) if format in _COMPRESSED else None
        self._header = wav_header(rate, UNKNOWN_LENGTH) if format is Format.WAV else b""

    @property
    def is_cheap(self) -> bool:
        """Whether a chunk takes less time than a trip to another thread."""
        return not self._tempo and not self._container

    @property
    def held_bytes(self) -> int:
        return self._file.tell() if self._file else 0

    def push(self, samples: Samples, rate: int) -> bytes:
        samples = self._resampler.convert(samples, rate)
        return self._write(self._tempo.push(samples) if self._tempo else samples)

    def finish(self) -> bytes:
        samples = self._resampler.flush()
        if self._tempo:
            samples = np.concatenate([self._tempo.push(samples), self._tempo.finish()])
        last = self._write(samples) + (self._container.finish() if self._container else b"")
        if self._file and self._wav_rate:
            size = self._file.tell() - len(wav_header(self._wav_rate, 0))
            self._file.seek(0)
            self._file.write(wav_header(self._wav_rate, size))
        return self._file.getvalue() if self._file else last

    def _write(self, samples: Samples) -> bytes:
        if self._container:
            return self._container.push(samples)
        header, self._header = self._header, b""
        data = header + pcm16(samples).tobytes()
        if not self._file:
            return data
        self._file.write(data)
        return b""


def audio_frame(samples: Samples, rate: int, start: int) -> av.AudioFrame:
    """Samples as FFmpeg's frame: 16-bit, so that lossless formats agree. `start` counts the samples before it."""
    frame = av.AudioFrame.from_ndarray(pcm16(samples)[None], format="s16", layout="mono")
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), start
    return frame


class _Tempo:
    """Changes the pace, and keeps the pitch."""

    def __init__(self, rate: int, speed: float) -> None:
        self._rate, self._count = rate, 0
        self._graph = graph = av.filter.Graph()
        # One filter goes no lower than 0.5, and above 2 it skips samples in place of blending them.
        factors = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
        graph.link_nodes(
            graph.add_abuffer(format="s16", sample_rate=rate, layout="mono", time_base=Fraction(1, rate)),
            *(graph.add("atempo", str(factor)) for factor in factors),
            graph.add("abuffersink"),
        ).configure()

    def push(self, samples: Samples) -> Samples:
        if len(samples):
            self._graph.push(audio_frame(samples, self._rate, self._count))
            self._count += len(samples)
        return self._pull()

    def finish(self) -> Samples:
        if self._count:  # the filter drops its last window, so that window must be silence
            self._graph.push(audio_frame(np.zeros(self._rate // 20, np.float32), self._rate, self._count))
        self._graph.push(None)
        return self._pull()

    def _pull(self) -> Samples:
        blocks = [np.zeros(0, np.int16)]
        while True:
            try:
                frame: Any = self._graph.pull()
            except (av.BlockingIOError, av.EOFError):
                return to_mono(np.concatenate(blocks))
            blocks.append(frame.to_ndarray()[0])


class _Pipe:
    """A file that cannot seek, so that FFmpeg writes the streaming form of each container."""

    def __init__(self) -> None:
        self._written = bytearray()

    def write(self, data: bytes) -> int:
        self._written += data
        return len(data)

    def take(self) -> bytes:
        data, self._written = bytes(self._written), bytearray()
        return data


class _Compressed:
    def __init__(self, format: Format, rate: int, whole: BytesIO | None) -> None:
        container, options, codec, bit_rate = _COMPRESSED[format]
        self._pipe, self._rate, self._count = _Pipe(), rate, 0
        self._file = av.open(whole or self._pipe, "w", container, container_options={"flush_packets": "1", **options})
        self._stream: Any = self._file.add_stream(codec, rate, layout="mono", bit_rate=bit_rate)

    def push(self, samples: Samples) -> bytes:
        if len(samples):
            self._file.mux(self._stream.encode(audio_frame(samples, self._rate, self._count)))
            self._count += len(samples)
        return self._pipe.take()

    def finish(self) -> bytes:
        # Players refuse a stream of fewer than a few frames, so a very short one is padded with silence.
        padding = self.push(np.zeros(max(0, self._rate // 10 - self._count), np.float32))
        self._file.mux(self._stream.encode(None))
        self._file.close()
        return padding + self._pipe.take()
