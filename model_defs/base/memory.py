"""Per-session state on the device: rows indexed by slot, and pages."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels import PageLayout, Pages
from antiphon.kernels.pages import FP8, INT4, INT8, page_elements
from antiphon.model_defs.base.threads import discard_memory, keep_pages_small
from antiphon.scheduler.errors import AtCapacity
from antiphon.scheduler.pages import PAGE_TOKENS, SCRATCH, PagePool, pages_for


class KvCache(StrEnum):
    """How pages store keys and values, where that is narrower than the model's precision."""

    FP8 = "fp8"
    INT8 = "int8"
    INT4 = "int4"


_DTYPES: dict[KvCache | None, torch.dtype] = {KvCache.FP8: FP8, KvCache.INT8: INT8, KvCache.INT4: INT4}


class Packing(NamedTuple):
    """The lengths of rows that are joined end to end, kept on the device so that one CUDA graph serves any split."""

    starts: Tensor  # int64 [B + 1]: where each row begins, and then `tokens`
    tokens: int


Counts = tuple[int, ...] | Packing  # new tokens in each row


@dataclass(frozen=True)
class SlotState:
    """A tensor with a row for each slot, which a new session finds set to `fill`. With None it is left as it was."""

    values: Tensor
    fill: float | None


@dataclass(frozen=True)
class Span:
    """The positions and page cells of one step's new tokens."""

    slots: Tensor  # [B]
    positions: Tensor  # [N]
    cells: Tensor  # [N], page * PAGE_TOKENS + offset
    layout: PageLayout


def upload(values: object, device: torch.device) -> Tensor:
    """Copies whole numbers from the host to the device, without waiting for the device."""
    return torch.tensor(values, dtype=torch.int64, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # numpy takes untouched pages from the OS, so capacity that is never used is never resident.
    return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


class Memory:
    """Allocates all of a model's session state, so that the engine can reset a slot without knowing the model."""

    def __init__(
        self,
        sessions: int,
        device: torch.device,
        pages: int | None = None,
        kv_cache: KvCache | None = None,
        flashinfer: bool = False,
    ) -> None:
        self.sessions = sessions
        self.device = device
        self.pages = pages
        self.kv_cache = kv_cache  # of every paged cache
        self.flashinfer = flashinfer
        self.states: list[SlotState] = []
        self.caches: list[PagedKV] = []
        self.seeds = self.slot_state(dtype=torch.int64, fill=None)

    def slot_state(
        self, *shape: int, dtype: torch.dtype = torch.float32, fill: float | None = 0, spare: int = 0
    ) -> Tensor:
        """A tensor with one row of this shape per slot, set to `fill` for each new session. `spare` rows follow."""
        values = self.zeros(self.sessions + 1 + spare, *shape, dtype=dtype)
        self.states.append(SlotState(values.fill_(fill) if fill else values, fill))
        return values

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return _zeros(shape, dtype, self.device)

    def allocate_pages(self, free_bytes: float = math.inf, short: Mapping[str, int] | None = None) -> None:
        """Allocates the pages, once the weights are in: a full context for every session, or as many pages as fit."""
        counts = self.page_counts(self.sessions, free_bytes, short or {})
        if not self.pages and not self._holds_a_context(counts):
            raise AtCapacity(
                f"the device has {max(0, free_bytes) / 2**30:.1f} GiB left for pages, which is less than one session's "
                "context (limits: sessions, context_tokens, pages)"
            )
        for cache, count in zip(self.caches, counts, strict=True):
            cache.allocate(self.pages or count)

    def page_counts(self, sessions: int, free_bytes: float, short: Mapping[str, int]) -> list[int]:
        """The pages for each cache. Every session first gets those of a `short` call, and then a share of the rest.

        A short call may fill one cache and barely use another, so shares of full contexts alone would waste pages.
        """
        sizes = np.array([cache.page_bytes for cache in self.caches])
        whole = sessions * np.array([cache.session_pages for cache in self.caches])
        first = sessions * np.array([short.get(cache.pool.name, 0) for cache in self.caches])
        room, least, most = free_bytes - sizes.sum(), first @ sizes, whole @ sizes  # less the scratch pages
        if room < least:
            shares = first * room / max(1, least)
        else:
            shares = first + (whole - first) * min(1, (room - least) / max(1, most - least))
        counts = [int(share + 1e-6) for share in shares]  # a whole number may have been rounded down
        return self.page_counts(sessions, free_bytes, {}) if short and not self._holds_a_context(counts) else counts

    def _holds_a_context(self, counts: list[int]) -> bool:
        return all(count >= cache.session_pages for cache, count in zip(self.caches, counts, strict=True))

    def follow(self, fresh: dict[int, int]) -> None:
        """Brings the device in line with the scheduler: resets the `fresh` slots, and applies changes of pages."""
        if fresh:
            slots, seeds = upload([list(fresh), list(fresh.values())], self.device)
            self.seeds[slots] = seeds
            for state in self.states:
                if state.fill is not None:
                    state.values.index_fill_(0, slots, state.fill)
        for cache in self.caches:
            cache.follow()


class PagedKV:
    """A paged KV cache, with a page table and a length per slot. `pages` [2, layers, pages, ...] holds all `layers`.

    vLLM's int4 attention is causal only, so any other cache takes int8 in its place.
    """

    def __init__(
        self,
        memory: Memory,
        name: str,
        *,
        layers: int,
        heads: int,
        head_dim: int,
        tokens: int,
        dtype: torch.dtype,
        causal: bool = True,
    ) -> None:
        self.session_pages = pages_for(tokens)
        self.pool = PagePool(name, 0)
        self._flashinfer = memory.flashinfer
        dtype = _DTYPES.get(memory.kv_cache, dtype)
        self._dtype = INT8 if dtype == INT4 and not causal else dtype
        self._depth, self._page = layers, (PAGE_TOKENS, heads, head_dim)
        self.page_bytes = 2 * layers * page_elements(*self._page, self._dtype) * self._dtype.itemsize
        self.table = memory.slot_state(self.session_pages, dtype=torch.int32, fill=None)
        self.lengths = memory.slot_state(dtype=torch.int64)
        memory.caches.append(self)

    def allocate(self, count: int) -> None:
        self.pool.extend(count)
        shape = 2, self._depth, count + 1, page_elements(*self._page, self._dtype)
        self.pages = _zeros(shape, self._dtype, self.table.device)
        if self.pages.is_cpu:  # or a few new tokens would stall their step on a huge page for every layer
            keep_pages_small(self.pages.data_ptr(), self.pages.nbytes)
        self.layers = [Pages.within(block, *self._page) for block in self.pages.unbind(1)]

    def give_back(self) -> None:
        """On a CPU, returns the memory of the pages that hold nothing to the system. They then read as zeros."""
        unused = np.array(self.pool.shed(), np.int64)
        for run in np.split(unused, np.flatnonzero(np.diff(unused) > 1) + 1) if len(unused) else ():
            for layer in self.pages.flatten(0, 1):
                discard_memory(layer[int(run[0])].data_ptr(), len(run) * layer[0].nbytes)

    def follow(self) -> None:
        pool = self.pool
        for source, target in pool.copies:
            if source != target:
                self.pages[:, :, target] = self.pages[:, :, source]
        if pool.edits:
            slots, places, pages = upload([(*place, page) for place, page in pool.edits.items()], self.table.device).T
            self.table[slots, places] = pages.int()
        pool.copies.clear()
        pool.edits.clear()

    def append(self, slots: Tensor, counts: Counts) -> Span:
        """Makes room for `counts` more tokens in each row."""
        before = self.lengths[slots]
        starts, total = counts if isinstance(counts, Packing) else (self._starts(counts), sum(counts))
        after = before + starts.diff()
        if total == len(slots):
            owners, positions = slots, before
        else:
            tokens = torch.arange(total, device=slots.device)
            rows = torch.searchsorted(starts[1:], tokens, right=True)
            owners, positions = slots[rows], tokens + (before - starts[:-1])[rows]
        self.lengths[slots] = after * (slots != SCRATCH)
        return Span(slots, positions, self.cells(owners, positions), self._layout(slots, after, starts, counts))

    def cells(self, slots: Tensor, positions: Tensor) -> Tensor:
        return self.table[slots, positions // PAGE_TOKENS].long() * PAGE_TOKENS + positions % PAGE_TOKENS

    def read(self, slots: Tensor, counts: tuple[int, ...]) -> PageLayout:
        """The layout for `counts` queries in each row over the keys that are there already."""
        return self._layout(slots, self.lengths[slots].clamp_min(1), self._starts(counts), counts)

    def _starts(self, counts: tuple[int, ...]) -> Tensor:
        if len(set(counts)) == 1:  # nothing to upload, so a graph can hold it
            return torch.arange(0, sum(counts) + 1, counts[0], device=self.table.device)
        return upload([0, *np.cumsum(counts).tolist()], self.table.device)

    def _layout(self, slots: Tensor, lengths: Tensor, starts: Tensor, counts: Counts) -> PageLayout:
        where = self.table[slots], lengths.int(), starts.int()
        if isinstance(counts, Packing):
            return PageLayout(*where, (counts.tokens,) * len(slots), self._flashinfer, bounded=True)
        return PageLayout(*where, counts, self._flashinfer)
