"""Launch settings for each card, and the search among them at warm-up.

A choice depends on a kernel's constants and dtypes, and never on a batch size or a length. So every batch runs the
same code, and none compiles anything.
"""

import inspect
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from antiphon.kernels.support.overrides import overriding, recorder

Arguments = Mapping[str, Any]
Settings = dict[str, int]
Grid = tuple[int, ...] | Callable[[Arguments], tuple[int, ...]]
Column = tuple[int, ...] | Callable[[Arguments], tuple[int, ...]]
Timer = Callable[[Callable[[], object]], float]  # in milliseconds

SEARCH_SECONDS = 30.0  # of one start-up, mostly spent compiling. The next one goes on from there
_FLOOR_MS = 0.004  # a shorter kernel is all launch
_MARGIN = 0.95  # a smaller gain may be noise
_CALLS_PER_GRAPH = 10  # so that the cost of launching the graph does not hide a kernel of a few microseconds

log = logging.getLogger("antiphon")

_search: ContextVar["_Search | None"] = ContextVar("search", default=None)


class Tuned:
    """A Triton kernel `fn` that supplies its own launch settings. A callable grid gets them with the arguments."""

    def __init__(self, fn: Any, sm_100: int, columns: dict[str, Column]) -> None:
        self.fn, self.columns = fn, columns
        self.chosen: dict[tuple[object, ...], int] = {}
        self._sm_100 = sm_100
        function = getattr(fn, "fn", fn)  # under Triton's wrapper, if it is installed
        self._name, self._names = function.__name__, list(inspect.signature(function).parameters)

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return partial(self._launch, grid)

    def candidates(self, given: Arguments) -> list[Settings]:
        columns = [column(given) if callable(column) else column for column in self.columns.values()]
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True)]

    def default(self, device: torch.device) -> int:
        return self._sm_100 if architecture(device) >= 100 else 0

    def _launch(self, grid: Grid, *args: Any, **named: Any) -> None:
        given = dict(zip(self._names, args, strict=False)) | named
        if counting := recorder.get():  # with the settings that an untuned H100 would take
            programs = grid(given | self.candidates(given)[0]) if callable(grid) else grid
            return counting.kernel(self._name, given, math.prod(programs))
        key = tuple(v.dtype if isinstance(v, Tensor) else v if n.isupper() else v is None for n, v in given.items())
        candidates = self.candidates(given)
        launch: Callable[..., None] = partial(self.fn[grid], **given)
        if (index := self.chosen.get(key)) is None:
            index = self.default(given[self._names[0]].device)
            if search := _search.get():
                programs = grid(given | candidates[index]) if callable(grid) else grid
                name = f"{self._name} {key} {programs}"
                index = self.chosen[key] = search.choose(name, candidates, index, launch)
        return launch(**candidates[index])


def tuned(sm_100: int = 0, **columns: Column) -> Callable[[Any], Tuned]:
    """Gives a kernel candidate launch settings, a column each. Untuned, H100 takes the first, GB200 `sm_100`."""
    return lambda kernel: Tuned(kernel, sm_100, columns)


def row_warps(block: str, *elements: int) -> Column:
    """Candidate warp counts for a row of `block` values, which give each thread about so many `elements`."""
    return lambda given: tuple(min(max(given[block] // (32 * each), 1), 16) for each in elements)


@cache
def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


def graph_ms(work: Callable[[], object]) -> float:
    """Times `work` in a CUDA graph: the median of 21 replays. Inputs that fit the L2 cache stay in it."""
    work()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        for _ in range(_CALLS_PER_GRAPH):
            work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(22)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return float(sorted(a.elapsed_time(b) for a, b in pairwise(events))[10]) / _CALLS_PER_GRAPH


@contextmanager
def tuning(machine: str, timer: Timer = graph_ms) -> Iterator[None]:
    """Tunes each kernel that this thread launches for the first time, or recalls its choice for this `machine`.

    A kernel then runs many times over, in place. So every row must be scratch, and no result may be kept.
    """
    with overriding(_search, search := _Search(machine, timer)):
        yield
    if search.found:
        _save(_load() | search.found)


class _Search:
    def __init__(self, machine: str, timer: Timer) -> None:
        self.found: dict[str, Settings] = {}
        self._machine, self._timer = machine, timer
        self._known = _load()
        self._seconds = 0.0

    def choose(self, name: str, candidates: list[Settings], default: int, launch: Callable[..., object]) -> int:
        name = f"{self._machine}: {name}"
        if (known := self._known.get(name)) in candidates:
            return candidates.index(known)
        if len(candidates) == 1 or self._seconds >= SEARCH_SECONDS:
            return default
        best, least = default, _MARGIN * self._timer(partial(launch, **candidates[default]))
        started = time.monotonic()
        for index, settings in enumerate(candidates if least > _FLOOR_MS else ()):
            if candidates.index(settings) != index or settings == candidates[default]:
                continue
            try:
                if (ms := self._timer(partial(launch, **settings))) < least:
                    best, least = index, ms
            except Exception as error:  # such as too little shared memory, on another card or at another shape
                log.debug("%s cannot run with %s: %s", name, settings, error)
        self._seconds += time.monotonic() - started
        self.found[name] = candidates[best]
        return best


def _cache_file() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "antiphon", "tuning.json")


def _load() -> dict[str, Any]:
    with suppress(OSError, RuntimeError, ValueError):  # RuntimeError: the user has no home
        if isinstance(known := json.loads(_cache_file().read_bytes()), dict):
            return known
    return {}


def _save(known: dict[str, Any]) -> None:
    try:
        path = _cache_file()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")  # replicas start side by side
        draft.write_text(json.dumps(known, indent=1))
        draft.replace(path)
    except (OSError, RuntimeError) as error:
        log.warning("the kernels' tuning cannot be saved, so the next start will repeat it: %s", error)
