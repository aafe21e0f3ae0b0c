"""How long a batch takes on a simulated card: from its counted operations, or from a real card's measurements."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from antiphon.engine.batches import Inputs, bucket, token_bucket
from antiphon.model_defs.base.stage import Stage
from antiphon.profiling.costs.cards import EAGER_LAUNCH_SECONDS, GRAPH_NODE_SECONDS, Card
from antiphon.profiling.costs.dry_run import DryRun, Step
from antiphon.profiling.costs.memory_bound import FullSize
from antiphon.scheduler.pages import PAGE_TOKENS
from antiphon.scheduler.session import SessionCore

_COUNTED_ROWS = (1, 4, 16, 32, 64, 128, 256, 512)  # a count takes a while, so the sizes between are interpolated


class Batch(NamedTuple):
    """All that the cost of a batch depends on."""

    stage: str
    shape: tuple[int, ...]  # of a call's first input. Empty for a packed stage
    size: int  # rows, or a packed stage's tokens, with the padding of its graph
    keys: Mapping[str, float]  # in each paged cache, for the mean row

    @classmethod
    def of(cls, stage: Stage, sessions: Sequence[SessionCore], inputs: Inputs) -> "Batch":
        rows = bucket(len(inputs)) if stage.graphed and not stage.packed else len(inputs)
        size = token_bucket(sum(len(row[0]) for row in inputs)) if stage.packed else rows
        keys: defaultdict[str, float] = defaultdict(float)
        for session in sessions:
            for pool, table in session.pages.items():
                keys[pool.name] += len(table.pages) * PAGE_TOKENS / rows
        return cls(stage.name, _shape(stage, inputs[0]), size, keys)


class Measurement(NamedTuple):
    batch: Batch
    seconds: float


class _Count:
    """The time that one dry run would take on a GPU."""

    def __init__(self, step: Step, graphed: bool, card: Card) -> None:
        self.launches = step.launches
        rows = [np.zeros(output.shape[1:], str(output.dtype).removeprefix("torch.")) for output in step.outputs]
        blanks = tuple(row if row.ndim else row.item() for row in rows)
        self.blank_row = blanks if len(blanks) > 1 else blanks[0]
        self._fixed = step.launches * (GRAPH_NODE_SECONDS if graphed else EAGER_LAUNCH_SECONDS)
        self._per_key: defaultdict[tuple[str, float], float] = defaultdict(float)  # by cache and window
        for each in step.operations:
            if each.cache:
                seconds = card.seconds(each.state_bytes, each.flops, each.arithmetic, each.programs)
                self._per_key[each.cache.pool.name, each.window or math.inf] += seconds
                self._fixed += card.seconds(each.activation_bytes, 0, each.arithmetic, each.programs)
            else:
                moved = each.weight_bytes + each.state_bytes + each.activation_bytes
                self._fixed += card.seconds(moved, each.flops, each.arithmetic, each.programs)

    def seconds(self, keys: Mapping[str, float]) -> float:
        return self._fixed + sum(s * min(keys.get(cache, 0), window) for (cache, window), s in self._per_key.items())


class StageCosts:
    """The time of any batch. Where a stage was `measured`, that size takes the measured time, and counts scale it."""

    def __init__(self, loaded: FullSize, card: Card, measured: Sequence[Measurement] = ()) -> None:
        self.loaded, self.card = loaded, card
        self.measured_stages = sorted({each.batch.stage for each in measured})
        self._dry_run, self._measured = DryRun(loaded.model, loaded.memory), measured
        self._counts: dict[Hashable, _Count] = {}
        self._scales: dict[Hashable, tuple[list[int], list[float]]] = {}

    def seconds(self, stage: Stage, example: tuple[Any, ...], batch: Batch) -> float:
        """The device's time for a batch. `example` is the inputs of any call in it."""
        if (key := (batch.stage, batch.shape)) not in self._scales:
            own = sorted((each for each in self._measured if each.batch[:2] == key), key=lambda each: each.batch.size)
            scales = [each.seconds / self._counted(stage, example, each.batch) for each in own]
            self._scales[key] = [each.batch.size for each in own], scales
        sizes, scales = self._scales[key]
        return self._counted(stage, example, batch) * (float(np.interp(batch.size, sizes, scales)) if sizes else 1)

    def host_seconds(self, stage: Stage, example: tuple[Any, ...]) -> float:
        """The time for which an eager stage keeps the host from anything else."""
        return 0 if stage.graphed else self._count(stage, example, 1).launches * EAGER_LAUNCH_SECONDS

    def blank_row(self, stage: Stage, example: tuple[Any, ...]) -> Any:
        """A call's outputs, all zeros."""
        return self._count(stage, example, token_bucket(1) if stage.packed else 1).blank_row

    def _counted(self, stage: Stage, example: tuple[Any, ...], batch: Batch) -> float:
        if stage.packed or batch.size in _COUNTED_ROWS:
            return self._count(stage, example, batch.size).seconds(batch.keys)
        sizes = max(n for n in _COUNTED_ROWS if n < batch.size), min(n for n in _COUNTED_ROWS if n > batch.size)
        return float(np.interp(batch.size, sizes, [self._count(stage, example, n).seconds(batch.keys) for n in sizes]))

    def _count(self, stage: Stage, example: tuple[Any, ...], size: int) -> _Count:
        if (key := (stage, _shape(stage, example), size)) not in self._counts:
            if stage.packed:
                tokens = max(n for n in range(1, size) if token_bucket(n) == size)
                inputs = [(np.zeros((tokens, *example[0].shape[1:]), example[0].dtype), *example[1:])]
            else:
                inputs = [example] * size
            self._counts[key] = _Count(self._dry_run(stage, inputs), stage.graphed, self.card)
        return self._counts[key]


def _shape(stage: Stage, inputs: tuple[Any, ...]) -> tuple[int, ...]:
    return np.shape(inputs[0]) if inputs and not stage.packed else ()
