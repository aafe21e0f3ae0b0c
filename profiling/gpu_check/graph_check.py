"""Graph replay against eager launches, for every graphed stage, while whole sessions run."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

import antiphon
from antiphon.api.backend import Backend
from antiphon.engine.batches import Inputs
from antiphon.engine.runner import Rows, Runner, uncaptured
from antiphon.engine.startup import compare_launches
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.sampler import Step
from antiphon.model_defs.base.stage import Stage
from antiphon.profiling.tables import Row
from antiphon.scheduler.session import Kind

CALLERS = 5  # not a bucket's size, so that padding rows are used
SETTINGS: dict[str, Any] = {"temperature": 1.0, "text": "Hello"}
RARE_STAGES: dict[str, dict[str, Any]] = {  # if a model takes that setting, what one caller needs to reach all stages
    "tool_choice": {"instructions": "", "tools": [{"name": "clock"}], "tool_choice": "required"},
    "barge_in": {"live": True},
}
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
        rows: list[Any] = []

        def run(way: str, launch: Callable[[Stage, list[int], Inputs], Callable[[], Rows]]) -> list[Any]:
            if self._cuda:
                torch.cuda.synchronize()
            started = time.perf_counter()
            rows[:] = launch(stage, slots, inputs)()
            self.seconds[stage.name, way].append(time.perf_counter() - started)
            return [row for row, done in zip(rows, stopped, strict=True) if not done]  # whose output is arbitrary

        launches = partial(run, "eager", super().launch), partial(run, "graph", self._graphs.launch)
        self.errors[stage.name].append(compare_launches(launches, self._tensors(0), self._tensors(1)))
        return lambda: rows

    def _tensors(self, first: int) -> list[Tensor]:
        """State from slot and page `first` on. Scratch is restored, but not compared, as padding rows race there."""
        memory = self._memory
        return [state.values[first:] for state in memory.states] + [
            cache.pages[:, :, first:] for cache in memory.caches
        ]


def run(device: torch.device, model: str, weights: str, kv_cache: str | None = None) -> list[Row]:
    limits = antiphon.Limits(sessions=CALLERS, context_tokens=512, reply_tokens=24, lag_seconds=600)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", antiphon.NoiseWarning)
        backend = Backend(model, weights=weights, device=device, limits=limits, kv_cache=kv_cache)
    with backend:
        engine = backend.engine
        twice = _Twice(engine.runner if device.type == "cuda" else Runner(device, rerun), engine.memory)
        engine.runner, engine.scheduler.lookahead = twice, True
        settings = {name: value for name, value in SETTINGS.items() if backend.model.takes(name)}
        special = next((own for name, own in RARE_STAGES.items() if backend.model.takes(name)), {})
        bare = "tools" in special and not find_spec("llguidance")  # then only the start-up check replays a tool call
        special, unreached = ({}, ["thinker.call"]) if bare else (special, [])
        sessions = [backend.open(seed=seed, **settings, **({} if seed else special)) for seed in range(CALLERS)]
        for seed, session in enumerate(sessions):
            if wanted := backend.model.picture_format:
                session.show(np.random.default_rng(seed).integers(0, 256, (*wanted.size(1, 1), 3), np.uint8))
            if backend.model.kind is not Kind.SPEECH:
                session.send(np.random.default_rng(seed).uniform(-0.3, 0.3, 20_000), backend.model.input_rate)
            session.send(None)
        for session in sessions:
            *_, done = session
            if isinstance(done, antiphon.Done) and done.error:
                raise done.error
        names = [stage.name for stage in backend.model.stages if stage.graphed and stage.name not in unreached]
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
