"""A stereo recording whose right channel is the left one inverted."""

import numpy as np
import pytest
import soundfile
from harness import assert_same, load, read
from real import recognise, recording


@pytest.fixture
def path(shared):
    return shared / "field" / "stereo-opposite-phase.wav"


def test_the_file_has_the_words_of_one_channel(path):
    stereo, rate = soundfile.read(path, dtype="float32")
    words = recognise(stereo[:, 0], rate)
    assert len(words.split()) > 3
    assert recognise(recording(path), 16_000) == words


def test_a_session_hears_what_the_file_holds_however_it_is_cut(path):
    stereo, rate = soundfile.read(path, dtype="float32")

    def heard(pieces):
        with runtime.open(seed=0) as session:
            for piece in pieces:
                session.send(piece, rate=rate)
            session.send(None)
            return read(session)

    with load("mimi") as runtime:
        expected = heard([recording(path)])
        for count in (1, 7, 500):
            assert_same(heard(np.array_split(stereo, count)), expected, tolerance=0)
        assert not np.allclose(heard([stereo.mean(1)]).audio, expected.audio, atol=1e-3)
