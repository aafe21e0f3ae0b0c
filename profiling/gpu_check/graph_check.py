"""Graph replay against eager launches, for every graphed stage, while whole sessions run."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import antiphon
from antiphon.engine.batches import Inputs
from antiphon.engine.runner import Rows, Runner, uncaptured
from antiphon.kernels.support.checking import as_tuple, difference
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.sampler import Step
from antiphon.model_defs.base.stage import Stage
from antiphon.profiling.tables import Row
from antiphon.scheduler.session import Kind

CALLERS = 5  # not a bucket's size, so that padding rows are used
SETTINGS: dict[str, Any] = {"temperature": 1.0, "text": "Hello"}
TOLERANCE = 1e-3  # of the largest value


def rerun(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Stands in for a CUDA graph on the CPU: every replay overwrites the same output."""
    output = forward()
    return lambda: output.copy_(forward())


class _Twice(Runner):
    """Runs each graphed batch both ways from the same state, at the same padded size, so that rounding is the same."""

    def __init__(self, graphs: Runner, memory: Memory) -> None:
        super().__init__(memory.device, uncaptured)
        self.errors: defaultdict[str, list[float]] = defaultdict(list)
        self.seconds: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        self._graphs, self._memory = graphs, memory

    def launch(self, stage: Stage, slots: list[int], inputs: Inputs) -> Callable[[], Rows]:
        if not stage.graphed:
            return self._graphs.launch(stage, slots, inputs)
        stopped = stage.stopped[slots].tolist() if isinstance(stage, Step) else [False] * len(slots)
        before, eager = self._state(0), super().launch
        expected = self._timed(stage, "eager", lambda: eager(stage, slots, inputs))
        after = self._state(1)
        for tensor, saved in zip(self._tensors(0), before, strict=True):
            tensor.copy_(saved)
        rows = self._timed(stage, "graph", lambda: self._graphs.launch(stage, slots, inputs))
        kept = [row for row in range(len(slots)) if not stopped[row]]  # a discarded lookahead's output is arbitrary
        got, wanted = ([torch.as_tensor(x) for row in kept for x in as_tuple(side[row])] for side in (rows, expected))
        self.errors[stage.name].append(difference([*got, *self._tensors(1)], [*wanted, *after]))
        return lambda: rows

    def _tensors(self, first: int) -> list[Tensor]:
        """From slot and page `first` on: scratch is restored, but not compared, as padding rows race there."""
        memory = self._memory
        return [state.values[first:] for state in memory.states] + [
            cache.pages[:, :, first:] for cache in memory.caches
        ]

    def _state(self, first: int) -> list[Tensor]:
        return [tensor.clone() for tensor in self._tensors(first)]

    def _timed(self, stage: Stage, way: str, launch: Callable[[], Callable[[], Rows]]) -> list[Any]:
        if self._cuda:
            torch.cuda.synchronize()
        started = time.perf_counter()
        rows = list(launch()())
        self.seconds[stage.name, way].append(time.perf_counter() - started)
        return rows


def run(device: torch.device, model: str, weights: str, kv_cache: str | None = None) -> list[Row]:
    limits = antiphon.Limits(sessions=CALLERS, context_tokens=512, reply_tokens=24)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", antiphon.NoiseWarning)
        runtime = antiphon.Runtime(model, weights=weights, device=device, limits=limits, kv_cache=kv_cache)
    with runtime:
        engine = runtime._engine
        twice = _Twice(engine.runner if device.type == "cuda" else Runner(device, rerun), engine.memory)
        engine.runner, engine.scheduler.lookahead = twice, True
        settings = {name: value for name, value in SETTINGS.items() if name in runtime._model.settings}
        sessions = [runtime.open(seed=seed, **settings) for seed in range(CALLERS)]
        for seed, session in enumerate(sessions):
            if runtime._model.kind is not Kind.SPEECH:
                session.send(np.random.default_rng(seed).uniform(-0.3, 0.3, 20_000), runtime._model.input_rate)
            session.send(None)
        for session in sessions:
            *_, done = session
            if isinstance(done, antiphon.Done) and done.error:
                raise done.error
        names = [stage.name for stage in runtime._model.stages if stage.graphed]
    return [
        {
            "model": model,
            "weights": f"{weights}, {kv_cache} pages" if kv_cache else weights,
            "stage": name,
            "steps": len(twice.errors[name]),
            "largest error": max(twice.errors[name], default=None),
            **{f"{way}_ms": float(np.median(twice.seconds[name, way])) * 1e3 for way in ("eager", "graph")},
            "passed": max(twice.errors[name], default=float("inf")) <= TOLERANCE,
        }
        for name in names
    ]
