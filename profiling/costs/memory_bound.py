"""How many calls a card's memory can hold: the real allocator, over a full-size model on meta tensors.

This is a bound, and says nothing of whether the card is fast enough for that many.
"""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from antiphon.engine.devices import WORKING_BYTES
from antiphon.engine.sizing import Footprint
from antiphon.model_defs.base.memory import KvCache
from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.registry import find_model
from antiphon.pictures import require_sight
from antiphon.profiling.load.callers import PERSONA
from antiphon.scheduler.errors import Unsupported
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.pages import PagePool


class FullSize(Footprint):
    """A model at its released size, with the slot of one session, whose callers show `pictures_per_second`."""

    def __init__(
        self,
        name: str,
        precision: Precision = Precision.BFLOAT16,
        kv_cache: KvCache | None = None,
        context_tokens: int | None = None,
        options: Mapping[str, Any] | None = None,
        pictures_per_second: float = 0,
    ) -> None:
        super().__init__(
            find_model(name), "random", Limits(context_tokens=context_tokens), options or {}, precision, kv_cache
        )
        self.name, self.pictures_per_second = name, pictures_per_second
        if kv_cache and not self.memory.caches:
            raise Unsupported(f"{name} has no pages, so kv_cache does not apply")
        if pictures_per_second:
            require_sight(name, self.model.picture_format)
        self.memory.allocate_pages()

    def pages(self, seconds: float | None) -> Mapping[PagePool, int]:
        """The pages that a call with this `max_seconds` and a persona of its own reserves."""
        settings = self.model.settings_type.where_declared(
            max_seconds=seconds, instructions=PERSONA.format(0), pictures_per_second=self.pictures_per_second
        )
        return self.model.plan(settings).pages

    def page_counts(self, sessions: int, card_bytes: int) -> list[int]:
        """The pages of each cache, when the runtime has this many slots."""
        free = card_bytes - WORKING_BYTES - self.fixed_bytes - sessions * self.slot_bytes
        return self.memory.page_counts(sessions, free, self.short if len(self.memory.caches) > 1 else {})

    def most_calls(self, seconds: float | None, card_bytes: int) -> int:
        """The largest `Limits.sessions` at which the allocator leaves every session the pages for `seconds`."""
        pages = self.pages(seconds)

        def refused(sessions: int) -> bool:
            counts = zip(self.memory.caches, self.page_counts(sessions, card_bytes), strict=True)
            return any(count < sessions * pages[cache.pool] for cache, count in counts)

        most = (card_bytes - WORKING_BYTES - self.fixed_bytes) // self.slot_bytes
        return bisect_left(range(1, most + 1), True, key=refused)
