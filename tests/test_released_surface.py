"""A program that was written against a release keeps working. To a release, add the lines that `surface.py` prints."""

from pathlib import Path

from surface import surface


def test_nothing_that_was_released_has_gone_or_changed():
    released = Path(__file__).with_name("released_surface.txt").read_text().splitlines()
    assert sorted(set(released) - surface()) == []
