import sys

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from antiphon.audio.intake import Intake
from antiphon.scheduler.errors import InvalidInput, QueueFull

NOISE = np.random.default_rng(0).uniform(-0.9, 0.9, (6000, 8)).astype(np.float32)
MONO = NOISE[:, 0]
PCM = (MONO * 32768).astype("<i2").tobytes()


def accept(seconds):
    pass


def convert(pieces, rate, intake=None):
    intake = intake or Intake(16000)
    result = np.concatenate([*(intake.push(piece, rate, accept) for piece in pieces), intake.flush()])
    assert result.dtype == np.float32
    return result


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(
    data=st.sampled_from(["pcm", "mono", "stereo", "surround"]),
    rate=st.sampled_from([8000, 11025, 16000, 44100, 44101, 48000, 192000]),
    cuts=st.lists(st.integers(0, 6000)).map(sorted),
)
def test_the_result_does_not_depend_on_the_cuts(data, rate, cuts):
    whole = {"pcm": PCM, "mono": MONO, "stereo": NOISE[:, :2], "surround": NOISE}[data]
    pieces = [whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    np.testing.assert_array_equal(convert(pieces, rate), convert([whole], rate))


def test_ten_millisecond_pieces_equal_resampling_the_whole():
    pieces = np.split(MONO, range(441, len(MONO), 441))
    np.testing.assert_array_equal(convert(pieces, 44100), soxr.resample(MONO, 44100, 16000))


@pytest.mark.parametrize(
    "data",
    [
        np.array([-1, 0, 0.5], np.float16),
        np.array([-1, 0, 0.5], np.float64),
        np.array([-32768, 0, 16384], ">i2"),
        np.array([-(2**31), 0, 2**30], np.int32),
        np.array([0, 128, 192], np.uint8),
        np.array([[0, 0], [64, 192], [192, 192]], np.uint8),
        np.array([[-32768, -32768], [9, -9], [8192, 24576]], np.int16),
        bytearray(b"\x00\x80\x00\x00\x00\x40"),
        memoryview(np.array([-32768, 0, 16384], np.int16)),
    ],
)
def test_samples_are_scaled_and_mixed_down(data):
    assert convert([data], 16000).tolist() == [-1, 0, 0.5]


def test_a_matching_rate_copies_and_needs_no_soxr(monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    for rate in (16000, 16000.0, np.int32(16000), np.float32(16000)):
        result = Intake(16000).push(MONO, rate, accept)
        np.testing.assert_array_equal(result, MONO)
        assert not np.shares_memory(result, MONO)


def test_a_change_of_rate_flushes_the_old_resampler():
    intake, rates = Intake(16000), (8000, 16000, 44100, 48000)
    result = np.concatenate([*(intake.push(MONO, rate, accept) for rate in rates), intake.flush()])
    np.testing.assert_array_equal(result, np.concatenate([convert([MONO], rate) for rate in rates]))


def test_flush_starts_afresh():
    intake = Intake(16000)
    convert([PCM[:101]], 44100, intake)
    np.testing.assert_array_equal(convert([PCM], 44100, intake), convert([PCM], 44100))


def test_check_gets_the_seconds_that_the_piece_adds():
    intake, seen = Intake(16000), []
    for piece in (NOISE[:4000], PCM[:3], PCM[3:4]):
        intake.push(piece, 8000, seen.append)
    assert seen == [0.5, 1 / 8000, 1 / 8000]


def refuse(seconds):
    raise QueueFull("full")


@pytest.mark.parametrize(
    ("data", "rate", "cause"),
    [
        (np.array([0, np.nan]), 8000, "NaN"),
        (np.array([0, -np.inf]), 44100, "infinite"),
        (MONO * 32768, 44100, "divide"),
        (np.zeros(4, np.int64), 44100, "int64"),
        (np.zeros(4, np.complex64), 44100, "complex64"),
        (NOISE[:, :2].T, 44100, "transpose"),
        (np.zeros((2, 2, 2)), 44100, r"\[2, 2, 2\]"),
        (np.array(0.0), 44100, "frames"),
        ([0.0], 44100, "list"),
        (memoryview(np.zeros(4, np.float32)), 44100, "format 'f'"),
        (b"RIFF\0\0\0\0WAVEfmt ", 44100, "WAV header"),
        *[(MONO, rate, "sample rate") for rate in (7999, 192001, 16000.5, float("nan"), "16000", None, True)],
        (MONO, 8000, "full"),
        (PCM[:5], 44100, "full"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_piece_names_the_cause_and_changes_nothing(data, rate, cause):
    intake = Intake(16000)
    first = intake.push(PCM[:4001], 44100, accept)
    with pytest.raises(QueueFull if cause == "full" else InvalidInput, match=cause):
        intake.push(data, rate, refuse if cause == "full" else accept)
    np.testing.assert_array_equal(np.concatenate([first, convert([PCM[4001:]], 44100, intake)]), convert([PCM], 44100))


@pytest.mark.parametrize("gain", [-1, -0.7])
@pytest.mark.parametrize("pcm", [False, True])
def test_channels_in_opposite_phase_do_not_cancel(gain, pcm):
    stereo = np.stack([MONO, gain * MONO], 1)
    mono = convert([(stereo * 32768).astype(np.int16) if pcm else stereo], 16000)
    np.testing.assert_allclose(mono[320:], MONO[320:] * (1 - gain) / 2, atol=1e-4)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_cuts_do_not_matter_when_the_phase_changes(rate):
    rng = np.random.default_rng(rate)
    left = MONO * np.repeat([0.01, 0.1, 1], 2000)
    stereo = np.stack([left, left * np.repeat([-1, 1, -1], 2000)], 1)
    whole = convert([stereo], rate)
    assert whole[-300:].std() > 0.1
    for count in (1, 30, 3000):
        np.testing.assert_array_equal(convert(np.split(stereo, np.sort(rng.integers(0, 6000, count))), rate), whole)


@pytest.mark.parametrize(
    "right",
    [MONO, 0 * MONO, NOISE[:, 1], np.roll(MONO, 7), -0.3 * MONO],
    ids=["same", "silent", "unrelated", "late", "wide"],
)
def test_ordinary_stereo_is_the_mean_of_its_channels(right):
    offsets = np.tile(np.float32([0.05, -0.05]), (1000, 1))
    stereo = np.concatenate([offsets, np.stack([MONO, right], 1) + offsets[0]])
    np.testing.assert_array_equal(convert([stereo], 16000), stereo.mean(1))
