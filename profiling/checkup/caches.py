"""What a call left in the paged caches: the ranges of its keys and values, and a sample for comparing settings."""

from typing import Any

import torch
from torch import Tensor

from antiphon.kernels.pages import FP8_MOST
from antiphon.model_defs.base.memory import Memory, PagedKV

SAMPLE_TOKENS = 256  # from the start of each cache


class CacheWatcher:
    """Give `observe` to a backend that has one slot. It reads that slot's pages after every batch that adds to them."""

    def __init__(self, memory: Memory) -> None:
        self.first: Tensor | None = None  # the last layer's values, after the first batch that wrote the largest cache
        self._caches = memory.caches
        self._largest = max(memory.caches, key=lambda cache: cache.page_bytes * cache.session_pages, default=None)
        self._lengths = dict.fromkeys(memory.caches, 0)
        self._peaks: dict[PagedKV, Tensor] = {}  # [2]: of keys, and of values
        self._squares: dict[PagedKV, list[Tensor]] = {cache: [] for cache in memory.caches}

    def observe(self, stage: str, rows: int, seconds: float) -> None:
        for cache in self._caches:
            before, length = self._lengths[cache], int(cache.lengths[1])
            self._lengths[cache] = length
            if length and length != before:
                self._read(cache, before if before < length else 0, length)

    def ranges(self) -> list[dict[str, Any]]:
        """A row for each cache that was written."""
        rows = []
        for cache, peaks in self._peaks.items():
            (key, value), (key_rms, value_rms) = peaks.tolist(), torch.cat(self._squares[cache]).mean(0).sqrt().tolist()
            sizes = {"largest_key": key, "key_rms": key_rms, "largest_value": value, "value_rms": value_rms}
            rows.append({"cache": cache.pool.name, **sizes, "fits_fp8": bool(peaks.max() <= FP8_MOST)})
        return rows

    def _read(self, cache: PagedKV, start: int, end: int) -> None:
        positions = torch.arange(start, min(end, start + SAMPLE_TOKENS), device=cache.table.device)
        cells = cache.cells(torch.ones_like(positions), positions)
        both = torch.stack([pages.read(cells, torch.float32) for pages in cache.layers]).cpu()  # [layers, N, 2, ...]
        peaks = both.abs().amax((0, 1, 3, 4))
        self._peaks[cache] = peaks.maximum(self._peaks.get(cache, peaks))
        self._squares[cache].append(both.square().mean((0, 3, 4)))
        if cache is self._largest and self.first is None:
            self.first = both[-1, :, 1]


def relative_error(got: Tensor | None, expected: Tensor | None) -> float | None:
    """The root mean square of the difference, over that of `expected`. None if the two cannot be compared."""
    if got is None or expected is None or got.shape != expected.shape:
        return None
    return float((got - expected).norm() / expected.norm())
