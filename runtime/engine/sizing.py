"""Shares a GPU's free memory between slots and pages."""

import gc
import logging
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from types import FunctionType, ModuleType

import torch
from torch import Tensor

from antiphon.model_defs.base.memory import KvCache, Memory
from antiphon.model_defs.base.model import Model, Precision, Setup
from antiphon.scheduler.errors import ContextFull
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


def sessions_that_fit(
    kind: type[Model],
    weights: object,
    precision: Precision,
    limits: Limits,
    kv_cache: KvCache | None,
    free_bytes: float,
) -> int:
    """As many slots as there would be pages for, if every call were short.

    Slots are made as the weights load, so this counts on meta tensors beforehand. It takes a checkpoint to have the
    released size. Pages come last, from what is really left.
    """
    memory = Memory(1, torch.device("meta"), kv_cache=kv_cache)
    sources = weights.values() if isinstance(weights, Mapping) else [weights]
    source = "tiny" if set(sources) == {"tiny"} else "random"
    log.addFilter(_warnings_only)  # nothing is being loaded yet
    try:
        model = kind(Setup(source, precision, replace(limits, sessions=1), memory))
        short = short_call(model)
    finally:
        log.removeFilter(_warnings_only)
    slot_bytes = sum(state.values[0].nbytes for state in memory.states)
    free_bytes -= sum(storage.nbytes() for storage in held_storages(model).values())
    call_bytes = slot_bytes + sum(cache.page_bytes * cache.session_pages for cache in memory.caches)
    whole = min(WHOLE_CALLS, max(1, 2 * free_bytes // (3 * call_bytes)))

    def too_many(sessions: int) -> bool:
        room = free_bytes - (sessions - 1) * slot_bytes
        return room < 0 or any(
            count < max(sessions * short.get(cache.pool.name, 0), min(sessions, whole) * cache.session_pages)
            for cache, count in zip(memory.caches, memory.page_counts(sessions, room, short), strict=True)
        )

    return max(1, bisect_left(range(1, MOST_SESSIONS + 1), True, key=too_many))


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
