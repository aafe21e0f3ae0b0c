import io
import os
import stat
import struct
import threading
import wave
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from scipy.io import wavfile

from antiphon.audio.clips import read_clip
from antiphon.audio.files import read_audio, wav_writer
from antiphon.scheduler.errors import InvalidInput, Unsupported


def tone(rate, seconds=1.0):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


def read(path):
    blocks, rates = zip(*read_audio(path), strict=True)
    (rate,) = set(rates)
    assert all(block.dtype == np.float32 and block.ndim == 1 and len(block) <= 10 * rate for block in blocks)
    return np.concatenate(blocks), rate


def assert_tone(path, rate, seconds=1.0):
    samples, found_rate = read(path)
    assert found_rate == rate
    assert len(samples) / rate == pytest.approx(seconds, abs=0.1)
    assert np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples) == pytest.approx(440, abs=2)
    assert samples.std() == pytest.approx(0.5 / np.sqrt(2), rel=0.1)


class Pipe:
    """Cannot seek, so a muxer cannot go back to write lengths."""

    data = b""

    def write(self, data):
        self.data += bytes(data)
        return len(data)


def encode(target, container, codec, rate=48000):
    with av.open(target, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([tone(rate)] * 2), format="fltp", layout="stereo")
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode(None))


COMPRESSED = [("flac", "flac"), ("mp3", "libmp3lame"), ("ogg", "libopus"), ("ipod", "aac"), ("webm", "libopus")]


@pytest.mark.parametrize(
    ("rate", "channels", "container", "subtype"),
    [
        (8000, 1, "WAV", "ULAW"),
        (8000, 1, "WAV", "ALAW"),
        (8000, 1, "WAV", "GSM610"),
        (48000, 2, "WAV", "PCM_24"),
        (16000, 12, "WAV", "FLOAT"),
        (44100, 2, "AIFF", "PCM_16"),
        (44100, 2, "OGG", "VORBIS"),
        (16000, 8, "OGG", "VORBIS"),
        (96000, 1, "FLAC", "PCM_24"),
    ],
)
def test_formats_are_told_by_content(tmp_path, rate, channels, container, subtype):
    soundfile.write(tmp_path / "a.raw", np.tile(tone(rate), (channels, 1)).T, rate, subtype, format=container)
    assert_tone(tmp_path / "a.raw", rate)


@pytest.mark.parametrize(("container", "codec"), [*COMPRESSED, ("wav", "pcm_s16le")])
def test_a_fifo_is_read_like_a_file(tmp_path, container, codec):
    encode(str(tmp_path / "file"), container, codec)
    assert_tone(tmp_path / "file", 48000)
    os.mkfifo(tmp_path / "fifo")
    writer = threading.Thread(target=(tmp_path / "fifo").write_bytes, args=[(tmp_path / "file").read_bytes()])
    writer.start()
    np.testing.assert_array_equal(read(tmp_path / "fifo")[0], read(tmp_path / "file")[0])
    writer.join()


@pytest.mark.parametrize(("container", "codec"), [*COMPRESSED[:3], ("webm", "libopus"), ("wav", "pcm_s24le")])
def test_a_file_that_was_written_to_a_pipe_is_read_whole(tmp_path, container, codec):
    encode(pipe := Pipe(), container, codec)
    (tmp_path / "a").write_bytes(pipe.data)
    assert_tone(tmp_path / "a", 48000)


def test_joined_mp3_files_are_read_whole(tmp_path):
    encode(str(tmp_path / "a.mp3"), "mp3", "libmp3lame")
    encode(str(tmp_path / "b.mp3"), "mp3", "libmp3lame", rate=22050)
    (tmp_path / "c.mp3").write_bytes((tmp_path / "a.mp3").read_bytes() * 2 + (tmp_path / "b.mp3").read_bytes())
    seconds = sum(len(block) / rate for block, rate in read_audio(tmp_path / "c.mp3"))
    assert seconds == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize("first_chunk", [b"", b"LIST\x04\0\0\0INFO"])
@pytest.mark.parametrize(("riff", "data"), [(0, 0), (36, 0), (2**32 - 1, 2**32 - 1), (2**31 + 35, 2**31 - 1)])
def test_a_header_without_a_length_is_read_whole(tmp_path, riff, data, first_chunk):
    pcm = (tone(8000, 25) * 32768).astype("<i2")
    fmt = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, 8000, 16000, 2, 16)
    header = b"RIFF" + struct.pack("<I", riff) + b"WAVE" + first_chunk + fmt + b"data" + struct.pack("<I", data)
    (tmp_path / "a.wav").write_bytes(header + pcm.tobytes())
    np.testing.assert_array_equal(read(tmp_path / "a.wav")[0], pcm / 32768)


@pytest.mark.filterwarnings("ignore::scipy.io.wavfile.WavFileWarning")
def test_scipy_wav_files_read_as_scipy_reads_them(shared):
    paths = sorted((shared / "wav-formats").glob("*.wav"))
    assert len(paths) == 18
    for path in paths:
        if path.stem.endswith(("36bit", "45bit", "53bit")):
            with pytest.raises(InvalidInput, match=rf"{path.name}.*sample width"):
                read(path)
            continue
        expected, rate = soundfile.read(path) if "ulaw" in path.name else wavfile.read(path)[::-1]
        if expected.dtype.kind != "f":
            expected = expected / 2.0 ** (8 * expected.itemsize - 1) - (expected.dtype.kind == "u")
        samples, found_rate = read(path)
        assert found_rate == rate
        np.testing.assert_allclose(samples, expected.reshape(len(expected), -1).mean(1), atol=1e-6, err_msg=path.name)


def silent_film(path):
    with av.open(str(path), "w", format="mp4") as output:
        stream = output.add_stream("mpeg4", rate=1, width=16, height=16)
        output.mux(stream.encode(av.VideoFrame(16, 16, "yuv420p")) + stream.encode(None))


def script_for_a_neighbour(path):
    soundfile.write(path.with_name("b.wav"), tone(8000), 8000)
    path.write_text("ffconcat version 1.0\nfile b.wav\n")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "no such file"),
        (Path.mkdir, "folder"),
        (Path.touch, "empty"),
        (lambda path: path.write_text("Hello there.\n" * 50), "not audio"),
        (lambda path: path.write_bytes(b"RIFF\x24\0\0\0WAVEfmt "), "not audio"),
        (script_for_a_neighbour, "not audio"),
        (silent_film, "no audio stream"),
        (lambda path: soundfile.write(path, np.zeros(0), 8000), "no audio samples"),
        (lambda path: soundfile.write(path, np.array([0, np.nan]), 8000, "FLOAT"), "NaN"),
        (lambda path: soundfile.write(path, tone(4000), 4000), "sample rate"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, make, cause):
    make(tmp_path / "a.wav")
    with pytest.raises(InvalidInput, match=rf"a\.wav: .*{cause}"):
        read(tmp_path / "a.wav")


def write_tone(target, rate=22050):
    with wav_writer(target, 16000) as write:
        for piece in np.array_split(tone(rate), 7):
            write(piece, rate)


def test_samples_are_clipped_and_the_header_has_their_length(tmp_path):
    with wav_writer(tmp_path / "a.wav", 16000) as write:
        write(np.array([0, 0.5, 1], np.float32), 24000)
        write(np.array([-1, 3, -3], np.float32), 24000)
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert file.getparams()[:4] == (1, 2, 24000, 6)
        assert struct.unpack("<6h", file.readframes(6)) == (0, 16384, 32767, -32768, 32767, -32768)


@pytest.mark.parametrize("name", ["WAV", "FLAC", "OGG", "MP3"])
def test_the_suffix_picks_the_format(tmp_path, name):
    path = tmp_path / f"a.{name}"
    write_tone(path)
    assert soundfile.info(path).format == name
    assert_tone(path, 22050)
    with wav_writer(path, 16000):
        pass
    assert soundfile.info(path).samplerate == 16000
    assert soundfile.info(path).frames <= (name != "WAV")


def test_a_stream_gets_one_header_and_then_samples_as_they_come():
    raw = io.BytesIO()
    stream = io.BufferedWriter(raw)
    with wav_writer(stream, 16000) as write:
        for count in (1, 2, 3):
            write(np.zeros(10, np.float32), 8000)
            assert len(raw.getvalue()) == 44 + 20 * count
    assert raw.getvalue()[36:] == b"data\xff\xff\xff\xff" + bytes(60)


def test_a_stream_with_no_samples_is_an_empty_wav():
    with wav_writer(stream := io.BytesIO(), 16000):
        pass
    with wave.open(io.BytesIO(stream.getvalue())) as file:
        assert file.getparams()[:4] == (1, 2, 16000, 0)


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_a_failed_run_leaves_the_old_file_and_nothing_else(tmp_path, name):
    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(InvalidInput, match="one sample rate"), wav_writer(tmp_path / name, 16000) as write:  # noqa: PT012
        write(tone(8000), 8000)
        write(tone(16000), 16000)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_permissions_are_normal_or_kept_and_links_are_followed(tmp_path):
    (tmp_path / "plain").touch()
    write_tone(tmp_path / "a.wav", 8000)
    assert (tmp_path / "a.wav").stat().st_mode == (tmp_path / "plain").stat().st_mode
    (tmp_path / "a.wav").chmod(0o640)
    (tmp_path / "link.wav").symlink_to("a.wav")
    write_tone(tmp_path / "link.wav")
    assert (tmp_path / "link.wav").is_symlink()
    assert stat.S_IMODE((tmp_path / "a.wav").stat().st_mode) == 0o640
    assert_tone(tmp_path / "a.wav", 22050)


def test_a_fifo_is_written_in_place(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    writer = threading.Thread(target=write_tone, args=[tmp_path / "fifo"])
    writer.start()
    assert_tone(tmp_path / "fifo", 22050)
    writer.join()
    assert (tmp_path / "fifo").is_fifo()


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [("absent/a.wav", InvalidInput, "no such"), (".", InvalidInput, "folder"), ("a.m4a", Unsupported, r"\.m4a is not")],
)
def test_a_target_that_cannot_be_written_fails_on_entry(tmp_path, name, error, cause):
    with pytest.raises(error, match=cause):
        wav_writer(tmp_path / name, 16000).__enter__()
    assert not list(tmp_path.iterdir())


def test_a_recording_in_opposite_phase_reads_as_one_of_its_channels(shared):
    path = shared / "field" / "stereo-opposite-phase.wav"
    stereo, rate = soundfile.read(path, dtype="float32")
    for samples, _ in (read(path), read_clip((stereo, rate))):
        np.testing.assert_allclose(samples[rate // 50 :], stereo[rate // 50 :, 0], atol=1e-4)


def test_a_recording_whose_last_packet_is_cut_is_read_up_to_it(shared):
    assert len(read(shared / "field" / "last-packet-cut.m4a")[0]) >= 157 * 1024


def aac(path, container):
    with av.open(str(path), "w", format=container, options={"movflags": "faststart"}) as output:
        stream = output.add_stream("aac", rate=48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(48000)[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 48000, 0
        output.mux(stream.encode(frame) + stream.encode(None))
    return path.read_bytes()


@pytest.mark.parametrize("container", ["adts", "ipod"])
def test_aac_that_is_cut_anywhere_is_read_as_far_as_it_goes(tmp_path, container):
    data = aac(tmp_path / "a", container)
    whole, _ = read(tmp_path / "a")
    for size in range(len(data) // 2, len(data), 53):
        samples, _ = read(data[:size])
        assert len(samples) > (size / len(data) - 0.15) * len(whole)
        np.testing.assert_array_equal(samples[:-1024], whole[: len(samples) - 1024])


@pytest.mark.parametrize(("start", "end"), [(0, 1), (0.4, 0.6), (0.5, 1)])
def test_damage_before_the_last_packet_is_an_error(tmp_path, start, end):
    head, mark, body = aac(tmp_path / "a", "ipod").partition(b"mdat")
    first, last = int(start * len(body)), int(end * len(body))
    with pytest.raises(InvalidInput, match="damaged"):
        read(head + mark + body[:first] + b"\x55" * (last - first) + body[last:])
