"""Output that cannot be written."""

import resource
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from harness import PATIENCE

from antiphon.audio.files import wav_writer
from antiphon.scheduler.errors import InvalidInput

RATE = 24_000
SAY = [sys.executable, "-P", "-m", "antiphon", "say", "--weights", "tiny", "--device", "cpu"]


@contextmanager
def room_for(size):
    """A limit on a file's size fails a write just as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def write_noise(path):
    with wav_writer(path, RATE) as write:
        write(np.random.default_rng(0).uniform(-0.5, 0.5, 2 * RATE).astype(np.float32), RATE)


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3", ".ogg"])
@pytest.mark.parametrize("share", [0, 0.5, 1], ids=["at the header", "midway", "at the last byte"])
def test_a_disk_that_fills_is_named_and_leaves_the_old_file(tmp_path, suffix, share):
    write_noise(path := tmp_path / f"out{suffix}")
    size = path.stat().st_size
    path.write_bytes(b"old")
    with (
        pytest.raises(InvalidInput, match=f"cannot write .*out{suffix}: file too large"),
        room_for(int(share * (size - 1))),
    ):
        write_noise(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("shell", "cause"),
    [
        ('"$@" Hello. -o - >&-', "standard output is closed, and -o - writes to it"),
        ('"$@" Hello. -o old.flac --json >&-', "standard output is closed, and --json writes to it"),
        ('"$@" - -o old.flac <&-', "standard input is closed, and - reads from it"),
        pytest.param(
            '"$@" Hello. -o - >/dev/full', "cannot write the audio: no space left on device", marks=pytest.mark.full
        ),
        pytest.param(
            'ulimit -f 0; "$@" Hello. -o old.flac', "cannot write old.flac: file too large", marks=pytest.mark.full
        ),
    ],
)
def test_say_fails_in_one_line(tmp_path, shell, cause):
    (old := tmp_path / "old.flac").write_bytes(b"old")
    ran = subprocess.run(
        ["sh", "-c", shell, "sh", *SAY], cwd=tmp_path, stderr=subprocess.PIPE, text=True, timeout=PATIENCE
    )
    lines = [line for line in ran.stderr.splitlines() if not line.endswith(" ...") and "warning:" not in line]
    assert (ran.returncode, lines) == (1, [f"antiphon: {cause}"])
    assert (list(tmp_path.iterdir()), old.read_bytes()) == ([old], b"old")
