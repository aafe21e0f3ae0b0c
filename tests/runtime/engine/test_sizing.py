"""Slots and pages for a given number of bytes: the real allocator, over full-size models on meta tensors."""

import pytest
import torch

import antiphon
from antiphon.engine import devices
from antiphon.engine.devices import WORKING_BYTES
from antiphon.engine.sizing import MOST_SESSIONS, WHOLE_CALLS, Footprint, held_storages, released_size, short_call
from antiphon.model_defs.base.memory import Memory, PagedKV
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.registry import find_model
from antiphon.scheduler.errors import AtCapacity
from antiphon.scheduler.limits import Limits

GIB = 2**30
H100 = 78 * GIB - WORKING_BYTES
META = torch.device("meta")


def slots(model, free, kv_cache="fp8", weights=None):
    kind = find_model(model)
    return Footprint(kind, released_size(kind, weights), Limits(), {}, Precision.BFLOAT16, kv_cache).sessions_that_fit(
        free
    )


def held(owner):
    return sum(storage.nbytes() for storage in held_storages(owner).values())


@pytest.mark.parametrize(
    ("model", "seconds", "short", "whole"),
    [
        ("personaplex", 30, 400, 70),
        ("voicechat", 120, 64, 30),
        pytest.param("minicpm-o", 30, 100, WHOLE_CALLS, marks=pytest.mark.full),
    ],
)
def test_an_h100_in_fp8_has_room_for_the_targets_with_no_limit_given(model, seconds, short, whole):
    sessions = slots(model, H100)
    memory = Memory(sessions, META, kv_cache="fp8")
    loaded = find_model(model)(Setup("random", Precision.BFLOAT16, Limits(sessions=sessions), memory))
    memory.allocate_pages(H100 - held(loaded), short_call(loaded))
    assert 0.99 * H100 < held(loaded) <= H100

    def calls(seconds):
        return min(
            sessions,
            *(pool.size // n for pool, n in loaded.plan(loaded.settings_type(max_seconds=seconds)).pages.items()),
        )

    print(sessions, calls(seconds), calls(None))
    assert calls(seconds) >= short
    assert calls(None) >= whole


def test_slots_follow_the_memory_and_nothing_is_logged(caplog):
    caplog.set_level("INFO", "antiphon")
    counts = [slots("moshi", free * GIB, kv_cache=None) for free in (1, 19, 43, 73, 180)]
    assert counts == sorted(set(counts))
    assert (counts[0], counts[-1]) == (1, MOST_SESSIONS)
    assert slots("moshi", 8 * GIB, weights="tiny") == slots("piper", GIB) == MOST_SESSIONS
    assert not caplog.records


@pytest.mark.parametrize(
    ("pages", "counts"),
    [(10_000, [80, 800]), (282, [80, 200]), (162, [14, 145]), (112, [10, 100]), (111, None)],
)
def test_a_cache_that_short_calls_fill_is_served_first_unless_no_full_context_would_fit(pages, counts):
    memory = Memory(8, META)
    for name, tokens in (("ear", 160), ("thinker", 1600)):
        cache = PagedKV(memory, name, layers=1, heads=1, head_dim=1, tokens=tokens, dtype=torch.float32)
    if counts is None:
        with pytest.raises(AtCapacity, match="less than one session's context"):
            memory.allocate_pages(pages * cache.page_bytes, {"ear": 10, "thinker": 10})
    else:
        memory.allocate_pages(pages * cache.page_bytes, {"ear": 10, "thinker": 10})
        assert [cache.pool.size for cache in memory.caches] == counts


def test_a_context_that_fits_only_once_still_leaves_slots_for_short_calls():
    limits = Limits(context_tokens=100_000)
    assert (
        Footprint(find_model("voicechat"), "random", limits, {}, Precision.BFLOAT16, None).sessions_that_fit(H100)
        > WHOLE_CALLS
    )


@pytest.mark.parametrize(
    ("gib", "architecture", "remedy"),
    [
        (23, 89, "It would fit in precision=fp8, or"),
        (23, 80, "smallest settings need 27.4 GiB"),
        (28, 80, "kv_cache=int8.*context_tokens"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_its_download_with_what_would(monkeypatch, gib, architecture, remedy):
    monkeypatch.setattr(devices, "choose_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(devices, "architecture", lambda _: architecture)
    monkeypatch.setattr(devices, "backends", lambda *_: {})
    monkeypatch.setattr(devices, "free_bytes", lambda _: gib * 2**30 - devices.WORKING_BYTES)
    monkeypatch.setattr("antiphon.api.backend.set_cuda_arithmetic", lambda: None)
    monkeypatch.setattr("antiphon.model_defs.loading.checkpoint.Checkpoint.__init__", None)  # no file may be looked for
    with pytest.raises(antiphon.AtCapacity, match=f"voicechat needs 29.0 GiB .* has {gib}.0 free.*{remedy}"):
        antiphon.Runtime("voicechat")
    if architecture == 80:
        with pytest.raises(antiphon.Unsupported, match="kv_cache 'fp8'"):
            antiphon.Runtime("voicechat", kv_cache="fp8")


def test_whisper_beside_a_model_is_counted():
    kind = find_model("personaplex")
    plain, eared = (
        Footprint(kind, released_size(kind, weights), Limits(), {}, Precision.BFLOAT16, None)
        for weights in (None, {"ear": "a/b"})
    )
    assert 0.1e9 < eared.fixed_bytes - plain.fixed_bytes < 0.2e9
    assert len(eared.memory.caches) == 3
