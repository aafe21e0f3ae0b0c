"""Ogg Opus for a live call, both ways, at 24 kHz.

FFmpeg's muxer keeps a page back, and its demuxer pulls its input and obeys the pre-skip. Each would delay every frame
of a call by a frame, so the pages (RFC 3533 and 7845) are handled here, and only the packets go to the codec.
The sphn library would do this, but has no wheel for ARM, which a GB200 needs.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from antiphon.audio.encoders import audio_frame
from antiphon.audio.intake import Samples
from antiphon.scheduler.errors import InvalidInput

RATE = 24_000
MAX_PACKET_BYTES = 65_536  # 120 ms at Opus's highest bit rate take 7,650

_PAGE = struct.Struct("<5sBqIIIB")  # magic and version, flags, granule, stream, page number, checksum, segments
_MAGIC = b"OggS\0"
_CHECKSUM = slice(22, 26)
_FIRST_PAGE = 2
_PACKET_MS = 40
_GRANULES_PER_MS = 48
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_LOW_PASS = (np.sinc(np.arange(-32, 33) / 2) / 2 * np.kaiser(65, 8)).astype(np.float32)  # at 12 of 48 kHz


class Writer:
    """Encodes samples as whole Ogg pages, one for each 40 ms, as soon as those samples are in."""

    def __init__(self) -> None:
        self._codec: Any = av.CodecContext.create("libopus", "w")
        self._codec.sample_rate, self._codec.layout, self._codec.format = RATE, "mono", "s16"
        self._codec.bit_rate = 48_000
        self._codec.options = {"frame_duration": str(_PACKET_MS), "compression_level": "5"}
        self._codec.open()
        self._samples = self._granule = self._pages = 0

    def push(self, samples: Samples) -> bytes:
        pages = []
        if not self._pages:
            pages += [self._page(self._codec.extradata, _FIRST_PAGE), self._page(b"OpusTags\x08\0\0\0antiphon\0\0\0\0")]
        for packet in self._codec.encode(audio_frame(samples, RATE, self._samples)):
            self._granule += _PACKET_MS * _GRANULES_PER_MS
            pages.append(self._page(bytes(packet)))
        self._samples += len(samples)
        return b"".join(pages)

    def _page(self, packet: bytes, flags: int = 0) -> bytes:
        sizes = bytes([255] * (len(packet) // 255) + [len(packet) % 255])
        page = bytearray(_PAGE.pack(_MAGIC, flags, self._granule, 1, self._pages, 0, len(sizes)) + sizes + packet)
        page[_CHECKSUM] = _checksum(page)
        self._pages += 1
        return bytes(page)


class Reader:
    """Decodes Ogg Opus that arrives in arbitrary chunks. It keeps every sample, ignoring granules and the pre-skip."""

    def __init__(self) -> None:
        self._codec: Any = av.CodecContext.create("libopus", "r")  # never shown the header, so it skips nothing
        self._codec.layout = "mono"
        self._unread, self._packet = bytearray(), bytearray()
        self._history: Samples = np.zeros(len(_LOW_PASS) - 1, np.float32)

    def push(self, data: bytes) -> Iterator[Samples]:
        """Yields a packet at a time, as two bytes can stand for 120 ms. After an `InvalidInput` it is of no use."""
        self._unread += data
        while page := self._next_page():
            sizes, body = page
            start = 0
            for size in sizes:
                self._packet += body[start : start + size]
                start += size
                if len(self._packet) > MAX_PACKET_BYTES:
                    raise InvalidInput(f"an Opus packet is over {MAX_PACKET_BYTES:,} bytes")
                if size < 255:
                    packet, self._packet = bytes(self._packet), bytearray()
                    if packet.startswith(b"OpusHead"):
                        if packet[18:19] != b"\0":
                            raise InvalidInput("the Opus stream must be mono or stereo")
                    elif not packet.startswith(b"OpusTags"):
                        yield self._decode(packet)

    def _next_page(self) -> tuple[bytearray, bytearray] | None:
        """The next page's segment sizes and body, once all of it has come."""
        unread = self._unread
        if not _MAGIC.startswith(unread[: len(_MAGIC)]):
            raise InvalidInput("the audio is not an Ogg stream")
        if len(unread) < _PAGE.size:
            return None
        body = _PAGE.size + unread[_PAGE.size - 1]
        end = body + sum(unread[_PAGE.size : body])
        if len(unread) < end:
            return None
        page = unread[:end]
        del unread[:end]
        stated, page[_CHECKSUM] = page[_CHECKSUM], bytes(4)
        if stated != _checksum(page):
            raise InvalidInput("an Ogg page is damaged: its checksum is wrong")
        return page[_PAGE.size : body], page[body:]

    def _decode(self, packet: bytes) -> Samples:
        if not packet:  # FFmpeg would take it for the end
            raise InvalidInput("an Opus packet is empty")
        try:
            blocks = [frame.to_ndarray()[0] / np.float32(32768) for frame in self._codec.decode(av.Packet(packet))]
        except av.FFmpegError as error:
            raise InvalidInput("an Ogg packet is not Opus audio") from error
        # FFmpeg decodes at 48 kHz only. A general resampler would hold back the end of each frame until the next.
        samples = np.concatenate([self._history, *blocks])
        self._history = samples[-len(self._history) :]
        return np.convolve(samples, _LOW_PASS, "valid")[::2].astype(np.float32)


def _checksum(page: bytearray) -> bytes:
    """Ogg's CRC, which is zlib's with its bits mirrored, and without the inversions at either end."""
    mirrored = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return mirrored.to_bytes(4, "big").translate(_MIRRORED)
