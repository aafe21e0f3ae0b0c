"""How many calls a card's memory can hold: the real allocator, over a full-size model on meta tensors.

This is a bound, and says nothing of whether the card is fast enough for that many.
"""

from bisect import bisect_left
from collections.abc import Mapping

import torch

from antiphon._devices import WORKING_BYTES
from antiphon._sizing import held_storages, short_call
from antiphon.model_defs.memory import KvCache, Memory
from antiphon.model_defs.model import Precision, Setup
from antiphon.model_defs.registry import MODELS
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.pages import PagePool


class FullSize:
    """A model at its released size, in bfloat16, with the slot of one session."""

    def __init__(self, model: str, *, fp8: bool, context_tokens: int | None = None) -> None:
        self.memory = memory = Memory(1, torch.device("meta"), pages=1, kv_cache=KvCache.FP8 if fp8 else None)
        limits = Limits(sessions=1, context_tokens=context_tokens)
        self.model = MODELS[model](Setup("random", Precision.BFLOAT16, limits, memory))
        self.slot_bytes = sum(state.values[0].nbytes for state in memory.states)
        held = sum(storage.nbytes() for storage in held_storages(self.model).values())
        self.fixed_bytes = held - self.slot_bytes  # weights, scratch, voices and snapshots
        memory.allocate_pages()

    def most_calls(self, pages: Mapping[PagePool, int], card_bytes: int) -> int:
        """The largest `Limits.sessions` at which the allocator leaves every session these `pages`."""
        free, caches = card_bytes - WORKING_BYTES - self.fixed_bytes, self.memory.caches
        short = short_call(self.model) if len(caches) > 1 else {}

        def refused(sessions: int) -> bool:
            counts = self.memory.page_counts(sessions, free - sessions * self.slot_bytes, short)
            return any(count < sessions * pages[cache.pool] for cache, count in zip(caches, counts, strict=True))

        return bisect_left(range(1, free // self.slot_bytes + 1), True, key=refused)
