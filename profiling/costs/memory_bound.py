"""How many calls a card's memory can hold: the real allocator, over a full-size model on meta tensors.

This is a bound, and says nothing of whether the card is fast enough for that many.
"""

from bisect import bisect_left
from collections.abc import Mapping
from functools import cached_property

import torch

from antiphon.engine.devices import WORKING_BYTES
from antiphon.engine.sizing import held_storages, short_call
from antiphon.model_defs.base.memory import KvCache, Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.registry import find_model
from antiphon.profiling.load.callers import PERSONA
from antiphon.scheduler.errors import Unsupported
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.pages import PagePool


class FullSize:
    """A model at its released size, with the slot of one session."""

    def __init__(
        self,
        name: str,
        precision: Precision = Precision.BFLOAT16,
        kv_cache: KvCache | None = None,
        context_tokens: int | None = None,
    ) -> None:
        self.name, self.precision = name, precision
        self.memory = memory = Memory(1, torch.device("meta"), pages=1, kv_cache=kv_cache)
        self.limits = Limits(sessions=1, context_tokens=context_tokens)
        self.model = find_model(name)(Setup("random", precision, self.limits, memory))
        if kv_cache and not memory.caches:
            raise Unsupported(f"{name} has no pages, so kv_cache does not apply")
        self.slot_bytes = sum(state.values[0].nbytes for state in memory.states)
        held = sum(storage.nbytes() for storage in held_storages(self.model).values())
        self.fixed_bytes = held - self.slot_bytes  # weights, scratch, voices and snapshots
        memory.allocate_pages()

    def pages(self, seconds: float | None) -> Mapping[PagePool, int]:
        """The pages that a call with this `max_seconds` and a persona of its own reserves."""
        settings = self.model.settings_type.where_declared(max_seconds=seconds, instructions=PERSONA.format(0))
        return self.model.plan(settings).pages

    def page_counts(self, sessions: int, card_bytes: int) -> list[int]:
        """The pages of each cache, when the runtime has this many slots."""
        free = card_bytes - WORKING_BYTES - self.fixed_bytes - sessions * self.slot_bytes
        return self.memory.page_counts(sessions, free, self._short)

    def most_calls(self, seconds: float | None, card_bytes: int) -> int:
        """The largest `Limits.sessions` at which the allocator leaves every session the pages for `seconds`."""
        pages = self.pages(seconds)

        def refused(sessions: int) -> bool:
            counts = zip(self.memory.caches, self.page_counts(sessions, card_bytes), strict=True)
            return any(count < sessions * pages[cache.pool] for cache, count in counts)

        most = (card_bytes - WORKING_BYTES - self.fixed_bytes) // self.slot_bytes
        return bisect_left(range(1, most + 1), True, key=refused)

    @cached_property
    def _short(self) -> dict[str, int]:
        return short_call(self.model) if len(self.memory.caches) > 1 else {}
