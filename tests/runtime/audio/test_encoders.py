"""Streamed containers, read back by the library's own file reader, and Ogg Opus against sphn, which Moshi uses."""

import io
import random
import struct

import av
import numpy as np
import pytest
import soxr
import sphn

from antiphon import InvalidInput
from antiphon.audio import ogg_opus
from antiphon.audio.encoders import Encoder, Format
from antiphon.audio.files import read_audio

FRAME = 1920


def sweep(seconds, rate):
    """It never repeats, so it matches itself at one offset only."""
    t = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 * t + 300 * t**2))).astype(np.float32)


def encode(samples, rate, *settings, piece=3001):
    encoder = Encoder(*settings)
    return [*(encoder.push(samples[i : i + piece], rate) for i in range(0, len(samples), piece)), encoder.finish()]


def decode(chunks, format, rate, folder):
    if format is Format.PCM:
        return np.frombuffer(b"".join(chunks), "<i2") / np.float32(32768)
    (folder / "speech").write_bytes(b"".join(chunks))
    blocks = list(read_audio(folder / "speech"))
    return soxr.resample(np.concatenate([samples for samples, _ in blocks]), blocks[0][1], rate)


def likeness(decoded, original, most_delay):
    """The best correlation of the whole original with the decoded audio, over the codec's possible delays."""
    decoded = np.pad(decoded, (0, most_delay))
    delay = np.correlate(decoded[: 4000 + most_delay], original[:4000]).argmax()
    return np.corrcoef(decoded[delay : delay + len(original)], original)[0, 1]


@pytest.mark.parametrize(("format", "rate"), [(format, rate) for format in Format for rate in format.rates])
def test_a_stream_is_one_container_that_decodes_to_the_full_length(format, rate, tmp_path):
    chunks = encode(sweep(1.5, 22_050), 22_050, format, rate)
    decoded, original = decode(chunks, format, rate, tmp_path), sweep(1.5, rate)
    padding = 2304 if format in (Format.MP3, Format.AAC) else 0  # these state neither their delay nor their end
    assert len(original) <= len(decoded) <= len(original) + padding
    assert likeness(decoded, original, 1200) > 0.98
    assert len(chunks[-1]) < len(b"".join(chunks)) / 3, "bytes come as they are made"


@pytest.mark.parametrize("format", [Format.PCM, Format.WAV, Format.FLAC])
def test_joins_leave_no_trace(format, tmp_path):
    samples = sweep(0.5, 22_050)
    whole = np.frombuffer(b"".join(encode(samples, 22_050, Format.PCM, piece=len(samples))), "<i2")
    chunks = encode(samples, 22_050, format, piece=221)
    assert np.array_equal(np.rint(decode(chunks, format, 24_000, tmp_path) * 32768), whole)
    assert format is Format.FLAC or not any(len(chunk) % 2 for chunk in chunks)


@pytest.mark.parametrize("speed", [1, 3])
@pytest.mark.parametrize("format", [format for format in Format if format is not Format.PCM])
def test_no_audio_is_still_a_container(format, speed):
    with av.open(io.BytesIO(Encoder(format, speed=speed).finish())) as file:
        assert sum(frame.samples / frame.rate for frame in file.decode(audio=0)) < 0.2


@pytest.mark.parametrize("speed", [0.25, 0.4, 0.5, 0.9, 1.5, 2, 4])
def test_speed_changes_the_length_and_keeps_the_pitch_and_the_end(speed):
    t = np.arange(48_000) / 24_000
    samples = (0.4 * np.sin(2 * np.pi * np.where(t < 1.8, 440, 1000) * t)).astype(np.float32)
    paced = decode(encode(samples, 24_000, Format.PCM, 24_000, speed), Format.PCM, 24_000, None)
    assert len(paced) / 24_000 * speed == pytest.approx(2, abs=0.1)
    power, hertz = np.abs(np.fft.rfft(paced)) ** 2, np.fft.rfftfreq(len(paced), 1 / 24_000)
    assert hertz[power.argmax()] == pytest.approx(440, abs=5)
    assert power[hertz > 720].sum() / power.sum() == pytest.approx(0.1, abs=0.025)


def test_samples_out_of_range_are_clipped():
    data = Encoder(Format.PCM).push(np.array([np.nan, np.inf, -100], np.float32), 24_000)
    assert struct.unpack("<3h", data) == (0, 32767, -32768)


def frames(count):
    return np.split(sweep(count * 0.08, 24_000), count)


def test_sphn_reads_a_frame_for_each_frame_written(tmp_path):
    writer, reader = ogg_opus.Writer(), sphn.OpusStreamReader(24_000)
    messages = [writer.push(frame) for frame in frames(20)]
    assert all(message.startswith(b"OggS") for message in messages)
    heard = [reader.append_bytes(message) for message in messages]
    assert [len(samples) for samples in heard] == [FRAME] * 20
    assert likeness(np.concatenate(heard), np.concatenate(frames(20)), 400) > 0.98
    assert len(decode(messages, Format.OPUS, 24_000, tmp_path)) == pytest.approx(20 * FRAME, abs=200)


def test_each_frame_from_sphn_is_read_at_once_however_it_is_cut():
    writer, reader = sphn.OpusStreamWriter(24_000), ogg_opus.Reader()
    messages = [writer.append_pcm(frame) for frame in frames(20)]
    heard = [np.concatenate(list(reader.push(message))) for message in messages]
    assert [len(samples) for samples in heard] == [FRAME] * 20
    assert likeness(np.concatenate(heard), sphn.OpusStreamReader(24_000).append_bytes(b"".join(messages)), 400) > 0.98
    reader = ogg_opus.Reader()
    bytewise = [samples for byte in b"".join(messages) for samples in reader.push(bytes([byte]))]
    assert np.array_equal(np.concatenate(bytewise), np.concatenate(heard))


def test_stereo_at_48_khz_with_many_packets_to_a_page_is_read():
    with av.open(data := io.BytesIO(), "w", "ogg") as file:
        stream = file.add_stream("libopus", 48_000, layout="stereo", bit_rate=256_000)
        frame = av.AudioFrame.from_ndarray(np.repeat(sweep(2, 48_000), 2)[None], format="flt", layout="stereo")
        frame.sample_rate = 48_000
        file.mux([*stream.encode(frame), *stream.encode(None)])
    heard = np.concatenate(list(ogg_opus.Reader().push(data.getvalue())))
    assert likeness(heard, sweep(2, 24_000), 400) > 0.98


def page(sizes, body):
    data = bytearray(b"OggS" + bytes(22) + bytes([len(sizes), *sizes]) + body)
    data[22:26] = ogg_opus._checksum(data)
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"R", "not an Ogg stream"),
        (page([3], b"abc")[:-1] + b"d", "checksum"),
        (page([255] * 255, bytes(255 * 255)) * 2, "over 65,536 bytes"),
        (page([0], b""), "empty"),
        (page([2], b"\xff\xff"), "not Opus"),
        (page([19], b"OpusHead\x01\x06" + bytes(8) + b"\x01"), "mono or stereo"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_stream_is_refused_by_its_cause(data, cause):
    with pytest.raises(InvalidInput, match=cause):
        list(ogg_opus.Reader().push(data))


def test_random_packets_give_audio_or_a_typed_error():
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        packet = rng.randbytes(rng.randrange(1, 255))
        try:
            (samples,) = ogg_opus.Reader().push(page([len(packet)], packet))
            outcomes.add(bool(np.isfinite(samples).all() and 0 < len(samples) <= 2880))
        except InvalidInput:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
