"""The search and its cache, with a function that notes its launches for a kernel and a table for a clock."""

import json
import threading

import pytest
import torch

from antiphon.kernels.support import tuning as tuning_module
from antiphon.kernels.support.tuning import tuned, tuning


class Card:
    def __init__(self, times):
        self.times, self.blocks, self.timed = times, [], 0

        def scale(x_ptr, rows, WIDTH, BLOCK):
            if self.times[BLOCK] is None:
                raise RuntimeError("out of shared memory")
            self.blocks.append(BLOCK)

        self.fn = scale
        self.kernel = tuned(sm_100=1, BLOCK=(16, 32, 64))(self)

    def __getitem__(self, grid):
        return self.fn

    def timer(self, work):
        work()
        self.timed += 1
        return self.times[self.blocks[-1]]

    def launch(self, rows=8, width=4):
        self.kernel[lambda s: (rows, s["BLOCK"])](torch.empty(rows), rows, WIDTH=width)
        return self.blocks[-1]

    def tune(self, machine="H100", **shape):
        with tuning(machine, self.timer):
            return self.launch(**shape)


TIMES = {16: 3.0, 32: 2.0, 64: 1.0}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "antiphon" / "tuning.json"


@pytest.mark.parametrize(("architecture", "block"), [(80, 16), (90, 16), (100, 32)])
def test_outside_warm_up_a_launch_is_one_launch_with_the_cards_own_settings(monkeypatch, cache, architecture, block):
    monkeypatch.setattr(tuning_module, "architecture", lambda _: architecture)
    card = Card(TIMES)
    card.launch()
    assert card.blocks == [block]
    assert not cache.exists()


@pytest.mark.parametrize(
    ("times", "best"),
    [(TIMES, 64), (TIMES | {64: None}, 32), ({16: 1.0, 32: 0.98, 64: 2.0}, 16), ({16: 0.002, 32: 0, 64: 0}, 16)],
    ids=["the fastest", "one that cannot run", "a gain within noise", "too short to matter"],
)
def test_the_choice_holds_for_every_batch_size_and_never_changes(times, best):
    card = Card(times)
    assert card.tune() == best
    card.times, timed = {16: 9, 32: 9, 64: 9} | {best: 99}, card.timed
    assert [card.launch(rows=1), card.launch(rows=500), card.tune(rows=3), card.timed] == [best, best, best, timed]
    assert card.launch(width=5) == 16


def test_a_later_start_recalls_it_but_not_on_another_card_or_for_another_batch():
    Card(TIMES).tune()
    same, other, larger = (Card({16: 3.0, 32: 1.0, 64: 2.0}) for _ in range(3))
    assert (other.tune("GB200"), larger.tune(rows=64), same.tune(), same.blocks) == (32, 32, 64, [64])


@pytest.mark.parametrize("text", [b"", b'{"a": ', b"[1]", b"\xff\xfe\xfd", "stale"])
def test_a_damaged_cache_is_replaced(cache, text):
    Card(TIMES).tune()
    good = json.loads(cache.read_text())
    cache.write_bytes(json.dumps({key: {"BLOCK": 7} for key in good}).encode() if text == "stale" else text)
    assert Card(TIMES).tune() == 64
    assert json.loads(cache.read_text()) == good


def test_a_cache_that_cannot_be_written_is_only_a_warning(cache, caplog):
    cache.parent.touch()
    assert Card(TIMES).tune() == 64
    assert "cannot be saved" in caplog.text


def test_out_of_time_it_keeps_the_default_and_the_next_start_goes_on(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tuning_module, "SEARCH_SECONDS", 0)
        assert Card(TIMES).tune() == 16
    assert Card(TIMES).tune() == 64


def test_another_threads_calls_are_never_tuned():
    card = Card(TIMES)
    with tuning("H100", card.timer):
        (thread := threading.Thread(target=card.launch)).start()
        thread.join()
    assert card.blocks == [16]
