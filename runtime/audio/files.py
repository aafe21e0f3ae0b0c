"""Reads and writes audio files, a block at a time."""

import os
import secrets
import shutil
import struct
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from antiphon.audio.intake import Downmix, Samples, valid_rate
from antiphon.scheduler.errors import InvalidInput, Unsupported

Write = Callable[[Samples, int], None]

_BLOCK_FRAMES = 1 << 16  # 8.2 s at the lowest rate
# Neither library is enough alone. FFmpeg cannot read big-endian WAV, and its wheels lack libvorbis. libsndfile trusts
# the stated length of compressed formats, which streamed files lack.
_SNDFILE_MAGIC = (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b".snd", b"caff", b"NIST")
# Only containers that hold their own data: playlists and concat scripts would make FFmpeg open other files.
FFMPEG_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,au,caf,flac,mp3,ogg,mov,matroska,aac,ac3,amr,asf,avi,wv,mpegts",
    "protocol_whitelist": "none",
}
_ENCODED = (".flac", ".ogg", ".mp3")
_UNWRITABLE = (".aac", ".aif", ".aiff", ".au", ".caf", ".m4a", ".mp4", ".oga", ".opus", ".pcm", ".raw", ".webm", ".wma")
UNKNOWN_LENGTH = 0xFFFFFFFF
# As arrays, which numpy need not convert at each call. Near 384, a float32's last 16 bits are the rounded sample.
_PCM16_LEAST, _PCM16_MOST, _ROUNDER = (np.array(value, np.float32) for value in (-1, 32767 / 32768, 384))


def read_audio(source: Path | bytes) -> Generator[tuple[Samples, int]]:
    """Yields mono blocks, each with its rate. The format is told from the content, not the name."""
    path = source if isinstance(source, Path) else "the audio"
    try:
        with _seekable(source) as file:
            frames, downmix = 0, Downmix()
            for block, rate in _decode(file):
                frames += len(block)
                yield downmix(block, valid_rate(rate)), rate
            if not frames:
                raise InvalidInput("it holds no audio samples")
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {_reason(error)}") from error
    except InvalidInput as error:
        raise InvalidInput(f"cannot read {path}: {error}") from error


def _reason(error: OSError) -> str:
    return "it is a folder" if isinstance(error, IsADirectoryError) else (error.strerror or str(error)).lower()


@contextmanager
def _seekable(source: Path | bytes) -> Iterator[BinaryIO]:
    with BytesIO(source) if isinstance(source, bytes) else open(source, "rb", buffering=0) as file:
        if not isinstance(source, bytes) and file.seekable():
            yield file
            return
        with tempfile.TemporaryFile(buffering=0) as copy:  # an M4A's index may come last, and libsndfile wants a file
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def _decode(file: BinaryIO) -> Iterator[tuple[NDArray[Any], int]]:
    magic = file.read(4)
    if not magic:
        raise InvalidInput("the file is empty")
    file.seek(0)
    if magic in _SNDFILE_MAGIC:
        import soundfile

        sound = None
        with suppress(soundfile.LibsndfileError):  # FFmpeg knows more codecs
            sound = soundfile.SoundFile(os.dup(file.fileno()))  # libsndfile closes it, even on failure
        if sound is not None:
            with sound:
                if sound.frames:  # a header that says 0 was written to a pipe, and FFmpeg reads on past it
                    yield from _decode_sndfile(sound)
                    return
        file.seek(0)
    yield from _decode_ffmpeg(file)


def _decode_sndfile(sound: Any) -> Iterator[tuple[NDArray[Any], int]]:
    import soundfile

    try:
        while len(block := sound.read(_BLOCK_FRAMES, dtype="float32")):
            yield block, sound.samplerate
    except soundfile.LibsndfileError as error:
        raise InvalidInput(f"the audio is damaged ({error.error_string})") from error


def _decode_ffmpeg(file: BinaryIO) -> Iterator[tuple[NDArray[Any], int]]:
    import av

    try:
        container = av.open(file, "r", container_options=FFMPEG_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError) as error:
        raise InvalidInput("it is not audio in a known format (WAV, FLAC, MP3, Ogg, M4A, WebM)") from error
    with container:
        if not container.streams.audio:
            raise InvalidInput("it has no audio stream")
        stream = container.streams.audio[0]
        if stream.codec_context is None:
            raise InvalidInput("its codec or sample width is not supported")
        form = None
        try:
            for frame in _frames(container, stream):
                if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
                    to_float = av.AudioResampler(format="flt")  # each takes only the form it first saw
                for packed in to_float.resample(frame):
                    yield packed.to_ndarray().reshape(packed.samples, -1), packed.sample_rate
        except av.FFmpegError as error:
            raise InvalidInput(f"the audio is damaged ({error.strerror})") from error


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    """Decodes a stream. Its last packet may be cut short, as when a recorder is stopped; other damage is an error."""
    import av

    damage, decoded = None, False
    for packet in container.demux(stream):
        if damage and packet.size:  # an empty packet only flushes the decoder
            raise damage
        try:
            for frame in packet.decode():
                decoded = True
                yield frame
        except av.FFmpegError as error:
            # Tags in the middle or at the end of an MP3 come through as packets that do not decode.
            if container.format.name != "mp3" or not isinstance(error, av.InvalidDataError):
                damage = error
    if damage and not decoded:
        raise damage


@contextmanager
def wav_writer(target: Path | BinaryIO, default_rate: int) -> Iterator[Write]:
    """Gives `write(samples, rate)` for 16-bit mono audio. A file appears, or is replaced, only on success.

    The first write sets the rate; `default_rate` is for when there is none.
    """
    name = target if isinstance(target, Path) else "the audio"
    with ExitStack() as stack:
        with _writing(name):
            write = stack.enter_context(_writer(target, default_rate))
        yield _writing(name)(write)
        with _writing(name):
            stack.close()


@contextmanager
def _writing(name: Path | str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader has had enough, which is no fault
        raise
    except OSError as error:
        raise InvalidInput(f"cannot write {name}: {_reason(error)}") from error


@contextmanager
def _writer(target: Path | BinaryIO, default_rate: int) -> Iterator[Write]:
    if not isinstance(target, Path):
        with _wav(target, default_rate, rewind=False) as write:
            yield write
        return
    suffix = target.suffix.lower()
    if suffix in _UNWRITABLE:
        raise Unsupported(f"cannot write {target}: {suffix} is not supported; use .wav, {', '.join(_ENCODED)}")
    in_place = target.exists() and not target.is_file()  # a device or a FIFO
    if in_place and suffix in _ENCODED:
        raise Unsupported(f"cannot write {target}: {suffix} needs a regular file")
    with (
        closing_output(target.open("wb")) if in_place else _replacing(target) as file,
        _encoded(file, suffix, default_rate) if suffix in _ENCODED else _wav(file, default_rate, not in_place) as write,
    ):
        yield write


@contextmanager
def closing_output(file: BinaryIO) -> Iterator[BinaryIO]:
    """Closes a file. After a failed write, closing fails too, and must not hide the first error."""
    try:
        yield file
        file.close()
    finally:
        with suppress(OSError):
            file.close()


@contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(target))
    with suppress(FileNotFoundError):
        os.close(os.open(target, os.O_WRONLY))  # a rename would go through a read-only file
    temporary = target.with_name(f".antiphon-{secrets.token_hex(8)}.part")
    file = temporary.open("xb")  # tempfile would make it private to the user
    try:
        with closing_output(file):
            with suppress(OSError):  # no old file, or a file system without modes
                shutil.copymode(target, temporary)
            yield file
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _wav(file: BinaryIO, default_rate: int, rewind: bool) -> Iterator[Write]:
    file_rate = size = 0

    def write(samples: Samples, rate: int) -> None:
        nonlocal file_rate, size
        if not file_rate:
            file_rate = rate
            file.write(wav_header(rate, UNKNOWN_LENGTH))
        _check_same_rate(file_rate, rate)
        size += file.write(pcm16(samples).tobytes())
        file.flush()

    yield write
    if rewind:
        file.seek(0)
    if rewind or not file_rate:
        file.write(wav_header(file_rate or default_rate, size))
        file.flush()


@contextmanager
def _encoded(file: BinaryIO, suffix: str, default_rate: int) -> Iterator[Write]:
    import soundfile

    sound: Any = None

    def write(samples: Samples, rate: int) -> None:
        nonlocal sound
        if sound is None:
            try:
                sound = soundfile.SoundFile(os.dup(file.fileno()), "w", rate, 1, format=suffix[1:])
            except soundfile.LibsndfileError as error:
                _check_room(file)
                raise Unsupported(f"cannot write {suffix} at {rate} Hz: {error.error_string}") from error
        _check_same_rate(sound.samplerate, rate)
        try:
            for start in range(0, len(samples), _BLOCK_FRAMES):  # the Vorbis encoder puts each write on the stack
                sound.write(pcm16(samples[start : start + _BLOCK_FRAMES]))
        except (soundfile.LibsndfileError, AssertionError) as error:  # soundfile asserts that no write is short
            _check_room(file)
            raise OSError(f"the encoder failed ({error})") from error

    try:
        yield write
        if sound is None or not sound.frames:  # libsndfile writes no FLAC or MP3 header until it has a sample
            write(np.zeros(1, np.float32), default_rate if sound is None else sound.samplerate)
    finally:
        if sound is not None:
            sound.close()
    _check_room(file)


def _check_room(file: BinaryIO) -> None:
    """Raises the system's error if the file cannot grow. libsndfile hides it, and at a close reports none at all."""
    end = file.seek(0, os.SEEK_END)
    file.write(b"\0")
    file.flush()
    file.truncate(end)


def _check_same_rate(file_rate: int, rate: int) -> None:
    if rate != file_rate:
        raise InvalidInput(f"one file has one sample rate: it began at {file_rate} Hz, and this piece is at {rate} Hz")


def pcm16(samples: Samples) -> NDArray[np.int16]:
    """Converts to 16-bit PCM, clipped, with NaN as 0. It runs for every frame, so it makes few calls of numpy."""
    clipped = np.minimum(samples, _PCM16_MOST, dtype=np.float32)
    np.maximum(clipped, _PCM16_LEAST, out=clipped)
    clipped += _ROUNDER
    return clipped.view(np.int32).astype("<i2")


def wav_header(rate: int, data_bytes: int) -> bytes:
    riff_size, data_size = min(36 + data_bytes, UNKNOWN_LENGTH), min(data_bytes, UNKNOWN_LENGTH)
    mono_pcm16 = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    return struct.pack("<4sI8s20s4sI", b"RIFF", riff_size, b"WAVEfmt ", mono_pcm16, b"data", data_size)
