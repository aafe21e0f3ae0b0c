"""Shares a GPU's free memory between slots and pages."""

import gc
import logging
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from antiphon.engine.devices import WORKING_BYTES
from antiphon.model_defs.base.memory import KvCache, Memory
from antiphon.model_defs.base.model import Model, Precision, Setup, Sources
from antiphon.scheduler.errors import AtCapacity, ContextFull
from antiphon.scheduler.limits import Limits

MOST_SESSIONS = 512  # the largest batch of any stage
WHOLE_CALLS = 16  # of full length, which slots for short ones never crowd out; or two thirds of those that fit

log = logging.getLogger("antiphon")


def short_call(model: Model) -> dict[str, int]:
    """The pages that a call of the model's `short_seconds` reserves, by cache."""
    try:
        plan = model.plan(model.settings_type(max_seconds=model.short_seconds))
    except ContextFull:  # the default prompt need not fit a small context
        return {}
    return {pool.name: count for pool, count in plan.pages.items()}


class Footprint:
    """A model on meta tensors with one slot, and the memory that it would take. Its weights must be generated."""

    def __init__(
        self,
        kind: type[Model],
        weights: Sources,
        limits: Limits,
        options: Mapping[str, Any],
        precision: Precision,
        kv_cache: KvCache | None,
    ) -> None:
        self.precision, self.limits = precision, replace(limits, sessions=1)
        self.memory = memory = Memory(1, torch.device("meta"), pages=1, kv_cache=kv_cache)
        log.addFilter(_warnings_only)  # nothing is being loaded
        try:
            self.model = kind(Setup(weights, precision, self.limits, memory, options))
            self.short = short_call(self.model)
        finally:
            log.removeFilter(_warnings_only)
        self.slot_bytes = sum(state.values[0].nbytes for state in memory.states)
        held = sum(storage.nbytes() for storage in held_storages(self.model).values())
        self.fixed_bytes = held - self.slot_bytes  # weights, scratch, voices and snapshots
        self.call_bytes = self.slot_bytes + sum(cache.page_bytes * cache.session_pages for cache in memory.caches)

    @property
    def least_bytes(self) -> int:
        """What the model needs in order to load: its weights, and one call of full length, with a scratch page."""
        return self.fixed_bytes + self.call_bytes + sum(cache.page_bytes for cache in self.memory.caches)

    def sessions_that_fit(self, free_bytes: float) -> int:
        """As many slots as there would be pages for, if every call were short. Pages come from what is really left."""
        memory, short, free_bytes = self.memory, self.short, free_bytes - self.fixed_bytes
        whole = min(WHOLE_CALLS, max(1, 2 * (free_bytes - self.slot_bytes) // (3 * self.call_bytes)))

        def too_many(sessions: int) -> bool:
            room = free_bytes - sessions * self.slot_bytes
            return room < 0 or any(
                count < max(sessions * short.get(cache.pool.name, 0), min(sessions, whole) * cache.session_pages)
                for cache, count in zip(memory.caches, memory.page_counts(sessions, room, short), strict=True)
            )

        return max(1, bisect_left(range(1, MOST_SESSIONS + 1), True, key=too_many))


def released_size(kind: type[Model], weights: Sources) -> Sources:
    """Generated weights that stand in for these before they are loaded. A checkpoint is taken to be as released."""
    sources = weights.values() if isinstance(weights, Mapping) else [weights]
    return kind.generated_like(weights, "tiny" if set(sources) == {"tiny"} else "random")


def narrow_settings(has_fp8: bool, has_pages: bool) -> list[tuple[Precision, KvCache | None]]:
    """The precisions and pages that are worth trying on a GPU, from the most exact to the smallest."""
    precisions = [Precision.BFLOAT16, Precision.FP8] if has_fp8 else [Precision.BFLOAT16]
    return list(product(precisions, [None, KvCache.INT8, KvCache.INT4] if has_pages else [None]))


def check_fit(
    name: str,
    wanted: Footprint,
    free_bytes: float,
    has_fp8: bool,
    count: Callable[[Precision, KvCache | None], Footprint],
) -> None:
    """Refuses a model that the GPU cannot hold, and names the settings, as counted by `count`, with which it could."""
    if wanted.least_bytes <= free_bytes:
        return
    sizes = {each: count(*each).least_bytes for each in narrow_settings(has_fp8, bool(wanted.memory.caches))}
    fitting = [
        f"precision={precision}" + (f" with kv_cache={pages}" if pages else "")
        for (precision, pages), size in sizes.items()
        if size <= free_bytes
    ]
    remedy = f"It would fit in {', or '.join(fitting)}"
    if not fitting:
        remedy = f"Its smallest settings need {(min(sizes.values()) + WORKING_BYTES) / 2**30:.1f} GiB"
    if wanted.fixed_bytes + wanted.slot_bytes < free_bytes:
        remedy += ". A lower limit on context_tokens may also do"
    raise AtCapacity(
        f"{name} needs {(wanted.least_bytes + WORKING_BYTES) / 2**30:.1f} GiB for one call, and the GPU has "
        f"{(free_bytes + WORKING_BYTES) / 2**30:.1f} free. {remedy}. `antiphon plan` compares GPUs and settings"
    )


def _warnings_only(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


def held_storages(owner: object) -> dict[int, torch.UntypedStorage]:
    """The storage of every tensor that can be reached from `owner`, by id."""
    seen, storages, waiting = set(), {}, [owner]
    while waiting:
        if id(thing := waiting.pop()) in seen or isinstance(thing, type | ModuleType):
            continue
        seen.add(id(thing))
        if isinstance(thing, Tensor):
            storage = thing.untyped_storage()
            storages[id(storage)] = storage
        elif isinstance(thing, FunctionType):  # a layer may be a closure; its module's globals are not its own
            waiting += thing.__closure__ or ()
        else:
            waiting += gc.get_referents(thing)
    return storages
