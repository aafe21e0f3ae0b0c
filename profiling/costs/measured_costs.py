"""Times each batch that a real runtime runs, and keeps the medians in a file for the simulation."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, cast

import torch

from antiphon.api.backend import Backend
from antiphon.engine.batches import Inputs
from antiphon.engine.devices import describe
from antiphon.engine.runner import Rows, Runner
from antiphon.model_defs.base.stage import Stage
from antiphon.profiling.costs.memory_bound import FullSize
from antiphon.profiling.costs.stage_costs import Batch, Measurement
from antiphon.scheduler.errors import InvalidInput


class StageTimer:
    """Times each batch. It takes the place of an idle engine's runner, and passes each batch on to that."""

    def __init__(self, backend: Backend) -> None:
        engine, setup = backend.engine, backend.setup
        self._engine, self._runner, self._cuda = engine, engine.runner, setup.device.type == "cuda"
        self._facts = _facts(backend.name, setup.precision, setup.memory.kv_cache)
        self._facts["source"] = f"{describe(setup.device)['device']}, with {setup.weights or 'the default'} weights"
        self._timed: list[Measurement] = []
        engine.runner = cast(Runner, self)

    def launch(self, stage: Stage, slots: list[int], inputs: Inputs) -> Callable[[], Rows]:
        with self._engine.lock:
            by_slot = {session.slot: session for session in self._engine.scheduler.sessions}
        batch, started = Batch.of(stage, [by_slot[slot] for slot in slots], inputs), self._mark()
        result, ended = self._runner.launch(stage, slots, inputs), self._mark()

        def timed() -> Rows:
            rows = result()
            if self._cuda:
                ended.synchronize()
            self._timed.append(
                Measurement(batch, started.elapsed_time(ended) / 1000 if self._cuda else ended - started)
            )
            return rows

        return timed

    def write(self, path: Path) -> None:
        """Writes the timings so far as JSON: the median batch for each stage, input shape and batch size."""
        groups: defaultdict[Hashable, list[Measurement]] = defaultdict(list)
        for each in list(self._timed):
            groups[each.batch[:3]].append(each)
        middle = (sorted(group, key=lambda each: each.seconds)[len(group) // 2] for group in groups.values())
        batches = [each.batch._asdict() | {"ms": 1000 * each.seconds} for each in middle]
        batches.sort(key=lambda batch: (batch["stage"], batch["shape"], batch["size"]))
        path.write_text(json.dumps(self._facts | {"batches": batches}, indent=1) + "\n")

    def _mark(self) -> Any:
        """Marks the time. On a GPU that is a point in the stream, so waiting behind a batch is not counted."""
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def read_costs(path: Path, loaded: FullSize) -> tuple[list[Measurement], str]:
    """Reads a file that `StageTimer` wrote for the same model and settings. Also returns what it was measured on."""
    wanted = _facts(loaded.name, loaded.precision, loaded.memory.kv_cache)
    try:
        stored = json.loads(path.read_bytes())
        facts, measured = {name: stored[name] for name in wanted}, list(map(_measurement, stored["batches"]))
        source = str(stored["source"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InvalidInput(f"{path} cannot be read as a file of stage costs: {error!r}") from error
    for name, value in wanted.items():
        if facts[name] != value:
            raise InvalidInput(f"{path} was measured with the {name} {facts[name]}, and this plan has {value}")
    return measured, source


def _facts(model: str, precision: str, kv_cache: str | None) -> dict[str, Any]:
    return {"model": model, "precision": precision, "kv_cache": kv_cache}


def _measurement(row: dict[str, Any]) -> Measurement:
    keys = {cache: float(count) for cache, count in row["keys"].items()}
    batch, seconds = Batch(str(row["stage"]), tuple(row["shape"]), int(row["size"]), keys), row["ms"] / 1000
    if not (0 < seconds < 60 and 0 < batch.size <= 2**16):
        raise ValueError(f"a batch of {batch.size} cannot take {row['ms']} ms")
    return Measurement(batch, seconds)
