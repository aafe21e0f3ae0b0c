"""The figures that one H100 is meant to reach, measured on full-size random weights.

On a CPU each is rehearsed on tiny weights, and reads "not measured".
"""

import gc
import math
import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from antiphon.api.backend import Backend, NoiseWarning
from antiphon.engine.runner import cuda_capture
from antiphon.engine.sizing import MOST_SESSIONS
from antiphon.kernels.support.overrides import overriding, references_only
from antiphon.model_defs.base.memory import KvCache, Memory
from antiphon.model_defs.base.model import Precision, computing_on
from antiphon.model_defs.codecs.mimi.codec import Mimi
from antiphon.model_defs.codecs.mimi.config import TINY, Config
from antiphon.profiling.benchmarks.mimi_bench import fill_windows
from antiphon.profiling.benchmarks.timing import Side, side_by_side
from antiphon.profiling.costs import simulation
from antiphon.profiling.costs.measured_costs import StageTimer
from antiphon.profiling.costs.memory_bound import FullSize
from antiphon.profiling.load import capacity
from antiphon.profiling.load.callers import SENTENCE
from antiphon.profiling.load.dialers import Local
from antiphon.profiling.tables import Row
from antiphon.scheduler.events import Audio
from antiphon.scheduler.limits import Limits

HEADROOM = 1.25  # how far over its target the search goes
CODEC_BATCH = 64


class Calls(NamedTuple):
    """A target: how many live calls of a model and length one H100 should hold."""

    model: str
    seconds: int
    kv_cache: KvCache
    precision: Precision
    target: int
    pictures_per_second: float = 0

    def full_size(self) -> FullSize:
        return FullSize(self.model, self.precision, self.kv_cache, pictures_per_second=self.pictures_per_second)


CALLS = {
    "personaplex-30s": Calls("personaplex", 30, KvCache.INT8, Precision.FP8, 450),
    "personaplex-full": Calls("personaplex", 240, KvCache.INT4, Precision.FP8, 140),
    "minicpm-o-30s": Calls("minicpm-o", 30, KvCache.INT8, Precision.FP8, 128),
    "minicpm-o-30s-bf16": Calls("minicpm-o", 30, KvCache.INT8, Precision.BFLOAT16, 100),
    "minicpm-o-full": Calls("minicpm-o", 220, KvCache.INT8, Precision.BFLOAT16, 40),
    "minicpm-o-camera": Calls("minicpm-o", 30, KvCache.INT8, Precision.BFLOAT16, 40, pictures_per_second=1),
    "voicechat-2min": Calls("voicechat", 120, KvCache.INT8, Precision.BFLOAT16, 64),
    "voicechat-full": Calls("voicechat", 640, KvCache.INT8, Precision.BFLOAT16, 30),
}
FIRST_AUDIO_MS = {"minicpm-o": 120, "easymagpie": 15}


def live_calls(device: torch.device, calls: Calls, costs: Path, search: bool) -> Iterator[tuple[Row, Row]]:
    """Yields the target's row so far and the probe's own, after each probe. The stage costs so far are then in `costs`.

    One caller goes first, for the small batches. Without `search`, only the target itself follows.
    """
    cuda = device.type == "cuda"
    seconds, length, target = (simulation.PROBE_SECONDS, calls.seconds, calls.target) if cuda else (1, 2, 2)
    _free_memory(device)
    most = slots(calls, torch.cuda.mem_get_info(device)[0]) if cuda else 2
    figure = f"{calls.model}, live calls of {calls.seconds} s, {calls.kv_cache} pages, {calls.precision} weights"
    figure += ", with a camera" if calls.pictures_per_second else ""
    with _runtime(calls.model, device, most, calls.kv_cache, calls.precision) as backend:
        dialer, timer = Local(backend), StageTimer(backend)
        dial, held = replace(dialer.ending(length, seconds), pictures_per_second=calls.pictures_per_second or None), 0
        capacity.warm_up(dialer, seconds, dial)
        timer.write(costs)
        for row in capacity.probes(dialer, seconds, most, target, dial, simulation.FIRST_AUDIO_MS):
            timer.write(costs)
            held = max(held, row["callers"]) if row["holds"] else held
            yield _row(device, figure, calls.target, held, held >= calls.target), row
            if not search:
                return


def slots(calls: Calls, card_bytes: int) -> int:
    """The slots for a target's search. Slots take memory from pages, so there are no more than could be used."""
    fit = calls.full_size().most_calls(calls.seconds, card_bytes)
    return max(1, min(fit, MOST_SESSIONS, math.ceil(HEADROOM * calls.target)))


def first_audio(device: torch.device, model: str) -> Row:
    """Times `open` with a sentence to its first audio, on an idle and warm engine. The median of 9."""
    with _runtime(model, device, 1) as backend:
        median = statistics.median([_first_audio_ms(backend, seed) for seed in range(11)][2:])
    target = FIRST_AUDIO_MS[model]
    return _row(device, f"{model}, text to first audio, ms", target, median, median <= target)


def sampling(device: torch.device, kernel_rows: list[Row]) -> Row:
    """Sampling's speed against FlashInfer's, in the worst of the kernel benchmark's cases."""
    ratios = [row["ratio"] for row in kernel_rows if row["peer"] == "flashinfer" and row["name"].startswith("sample")]
    ratio = min(ratios) if ratios and None not in ratios else None
    return _row(device, "sampling at batch 128, times FlashInfer's speed", 3, ratio, ratio and ratio >= 3)


def codec_decoding(device: torch.device) -> Row:
    """Times Mimi's decoder with full windows against its torch references. On a GPU both are graphs."""
    cuda = device.type == "cuda"
    with computing_on(device):
        mimi = Mimi("random" if cuda else "tiny", memory := Memory(CODEC_BATCH, device))
        fill_windows(memory, (Config() if cuda else TINY).window)
        slots = torch.arange(1, CODEC_BATCH + 1, device=device)
        codes = torch.randint(mimi.size, (CODEC_BATCH, 8), device=device)

        def side() -> Side:
            return cuda_capture()(lambda: mimi.decode(slots, codes)) if cuda else lambda: mimi.decode(slots, codes)

        with overriding(references_only, True):
            plain = side()
        ratio = side_by_side([side(), plain], 3, 21)["ratio"]
    return _row(device, "codec decoding at batch 64, times torch's speed", 2, ratio, ratio >= 2)


def _row(device: torch.device, figure: str, target: int, result: object, met: bool | None) -> Row:
    figures = {"result": result, "met": met}
    return {"figure": figure, "target": target} | (figures if device.type == "cuda" else dict.fromkeys(figures))


@contextmanager
def _runtime(
    model: str, device: torch.device, sessions: int, kv_cache: str | None = None, precision: str | None = None
) -> Iterator[Backend]:
    _free_memory(device)
    weights, precision = ("random", precision) if device.type == "cuda" else ("tiny", None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NoiseWarning)
        limits = Limits(sessions=sessions)
        backend = Backend(model, weights=weights, device=device, precision=precision, kv_cache=kv_cache, limits=limits)
    with backend:
        yield backend


def _free_memory(device: torch.device) -> None:
    """Frees what the last runtime held."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _first_audio_ms(backend: Backend, seed: int) -> float:
    started = time.perf_counter()
    with backend.open(text=SENTENCE, seed=seed) as session:
        session.send(None)
        if not any(isinstance(event, Audio) for event in session):
            raise RuntimeError(f"the text got no audio, and the session's ending is {session.done}")
        return 1000 * (time.perf_counter() - started)
