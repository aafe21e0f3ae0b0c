"""How many calls a card's memory can hold: the real allocator and admission, over a full-size model on meta tensors.

This is a bound, and says nothing of whether the card is fast enough for that many.
"""

import gc
from contextlib import suppress
from types import FunctionType, ModuleType

import torch
from torch import Tensor

from antiphon._devices import WORKING_BYTES
from antiphon.model_defs.memory import Memory
from antiphon.model_defs.model import Options, Precision, Setup
from antiphon.model_defs.registry import MODELS
from antiphon.scheduler.errors import AtCapacity
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.scheduler import Scheduler

H100_BYTES = 78 * 2**30  # what a process can use of an 80 GB card


def admitted(model: str, options: Options, *, sessions: int, fp8: bool, card_bytes: int = H100_BYTES) -> int:
    """The calls with these options that are open when the first is refused. Slots take memory too."""
    limits, memory = Limits(sessions=sessions), Memory(sessions, torch.device("meta"), fp8=fp8)
    loaded = MODELS[model](Setup("random", Precision.BFLOAT16, limits, memory))
    memory.allocate_pages(card_bytes - WORKING_BYTES - held_bytes(loaded))
    scheduler, plan = Scheduler(limits), loaded.plan(options)
    with suppress(AtCapacity):
        while True:
            scheduler.open(plan).root.stop()
    return len(scheduler.sessions)


def held_bytes(owner: object) -> int:
    """Of every tensor that can be reached from `owner`, with each storage counted once."""
    seen, storages, waiting = set(), {}, [owner]
    while waiting:
        if id(thing := waiting.pop()) in seen or isinstance(thing, type | ModuleType | FunctionType):
            continue
        seen.add(id(thing))
        if isinstance(thing, Tensor):
            storage = thing.untyped_storage()
            storages[id(storage)] = storage
        else:
            waiting += gc.get_referents(thing)
    return sum(storage.nbytes() for storage in storages.values())
