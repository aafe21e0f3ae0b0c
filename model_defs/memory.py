"""Per-session state on the device: rows indexed by slot, and pages."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels import PageLayout
from antiphon.scheduler.pages import PAGE_TOKENS, SCRATCH, PagePool, pages_for


@dataclass(frozen=True)
class SlotState:
    """`values[slot]` belongs to one session. With `fill` None, its stage never reads what it has not written."""

    values: Tensor
    fill: float | None


@dataclass(frozen=True)
class Span:
    """Where one step's new tokens go."""

    positions: Tensor  # [N]
    cells: Tensor  # [N], page * PAGE_TOKENS + offset
    layout: PageLayout


def upload(values: object, device: torch.device) -> Tensor:
    """Whole numbers from the host, without waiting for the device."""
    return torch.tensor(values, dtype=torch.int64, pin_memory=device.type == "cuda").to(device, non_blocking=True)


class Memory:
    """Allocates all of a model's session state, so that the engine can reset a slot without knowing the model."""

    def __init__(self, sessions: int, device: torch.device, pages: int | None = None) -> None:
        self.sessions = sessions
        self.device = device
        self.pages = pages
        self.states: list[SlotState] = []
        self.caches: list[PagedKV] = []
        self.seeds = self.slot_state(dtype=torch.int64, fill=None)

    def slot_state(self, *shape: int, dtype: torch.dtype = torch.float32, fill: float | None = 0) -> Tensor:
        values = self.zeros(self.sessions + 1, *shape, dtype=dtype)
        self.states.append(SlotState(values.fill_(fill) if fill else values, fill))
        return values

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=self.device)
        # numpy takes untouched pages from the OS, so capacity that is never used is never resident.
        return torch.from_numpy(np.zeros(int(np.prod(shape)) * dtype.itemsize, np.uint8)).view(dtype).view(shape)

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
    """Keys and values as [layers, pages, PAGE_TOKENS, heads, head_dim], with a page table and a length per slot."""

    def __init__(
        self, memory: Memory, name: str, *, layers: int, heads: int, head_dim: int, tokens: int, dtype: torch.dtype
    ) -> None:
        self.session_pages = pages_for(tokens)
        self.pool = PagePool(name, memory.pages or memory.sessions * self.session_pages)
        self.pages = memory.zeros(2, layers, self.pool.size + 1, PAGE_TOKENS, heads, head_dim, dtype=dtype)
        self.layers = list(zip(self.pages[0].unbind(), self.pages[1].unbind(), strict=True))
        self.table = memory.slot_state(self.session_pages, dtype=torch.int32, fill=None)
        self.lengths = memory.slot_state(dtype=torch.int64)
        memory.caches.append(self)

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

    def append(self, slots: Tensor, counts: tuple[int, ...]) -> Span:
        """Makes room for `counts` more tokens in each row."""
        before = self.lengths[slots]
        starts = self._starts(counts)
        after = before + starts.diff()
        if max(counts) == 1:
            owners, positions = slots, before
        else:
            tokens = torch.arange(sum(counts), device=slots.device)
            rows = torch.searchsorted(starts[1:], tokens, right=True)
            owners, positions = slots[rows], tokens + (before - starts[:-1])[rows]
        self.lengths[slots] = after * (slots != SCRATCH)
        return Span(positions, self.cells(owners, positions), self._layout(slots, after, starts, counts))

    def cells(self, slots: Tensor, positions: Tensor) -> Tensor:
        return self.table[slots, positions // PAGE_TOKENS].long() * PAGE_TOKENS + positions % PAGE_TOKENS

    def read(self, slots: Tensor, counts: tuple[int, ...]) -> PageLayout:
        """For `counts` queries in each row over what is there already."""
        return self._layout(slots, self.lengths[slots].clamp_min(1), self._starts(counts), counts)

    def _starts(self, counts: tuple[int, ...]) -> Tensor:
        if len(set(counts)) == 1:  # nothing to upload, so a graph can hold it
            return torch.arange(0, sum(counts) + 1, counts[0], device=self.table.device)
        return upload([0, *np.cumsum(counts).tolist()], self.table.device)

    def _layout(self, slots: Tensor, lengths: Tensor, starts: Tensor, counts: tuple[int, ...]) -> PageLayout:
        return PageLayout(self.table[slots], lengths.int(), starts.int(), counts)
