"""Runs one batch of a stage: one upload, the stage or its CUDA graph, one download."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from antiphon.engine.batches import Inputs, collate, padded, warm_up_batches
from antiphon.kernels.support.checking import as_tuple
from antiphon.model_defs.base.memory import Packing
from antiphon.model_defs.base.stage import Stage
from antiphon.scheduler.errors import ModelError
from antiphon.scheduler.pages import SCRATCH

Rows = Iterable[Any]
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]  # records a function, and returns its replay

_ALIGN = 16  # bytes: Triton compiles another kernel for a pointer that is less aligned


def cuda_capture() -> Capture:
    """Makes a `Capture`. Its graphs share one pool: each one's output is downloaded, in order, before the next runs."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # compiles kernels and sets up library handles, which a capture cannot
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture


def uncaptured(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A `Capture` that records nothing: batches are padded as for a graph, and each kernel is launched by itself."""
    return run


class _Layout:
    """Several tensors as one block of bytes."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.size = 0
        self._fields = []
        for tensor in tensors:
            self._fields.append((slice(self.size, self.size + tensor.nbytes), tensor.dtype, tensor.shape))
            self.size += -(-tensor.nbytes // _ALIGN) * _ALIGN

    def views(self, block: Tensor) -> list[Tensor]:
        return [block[place].view(dtype).view(shape) for place, dtype, shape in self._fields]

    def pack(self, tensors: Sequence[Tensor], block: Tensor) -> Tensor:
        for view, tensor in zip(self.views(block), tensors, strict=True):
            view.copy_(tensor)
        return block


class _Step:
    """A stage at one shape, from one block of bytes on the device to another."""

    outputs: _Layout

    def __init__(self, stage: Stage, columns: list[Tensor], device: torch.device, lengths: dict[str, Any]) -> None:
        """A packed stage with no `lengths` is for a graph. Its last column says where each row starts."""
        self.inputs = _Layout(columns)
        self.inbox = torch.zeros(self.inputs.size, dtype=torch.uint8, device=device)  # zeros: every row is scratch
        self._stage, self._arguments, self._lengths = stage, self.inputs.views(self.inbox), lengths
        if stage.packed and not lengths:
            starts, tokens = self._arguments.pop(), len(columns[1])
            starts.copy_(torch.arange(len(starts), device=device) * tokens // (len(starts) - 1))  # for the capture
            self._lengths = {"counts": Packing(starts, tokens)}

    def forward(self) -> Tensor:
        outputs = as_tuple(self._stage.forward(*self._arguments, **self._lengths))
        self.outputs = _Layout(outputs)
        return self.outputs.pack(outputs, self.inbox.new_empty(self.outputs.size))


class _Shape(NamedTuple):
    stage: Stage
    columns: tuple[torch.Size, ...]


class Runner:
    """Launches batches, through graphs if it has a `capture`. On a CPU, stages are called directly on host tensors."""

    def __init__(self, device: torch.device, capture: Capture | None) -> None:
        self.graphs: dict[_Shape, tuple[_Step, Callable[[], Tensor]]] = {}
        self._device = device
        self._cuda = device.type == "cuda"
        self._capture = capture

    def warm_up(self, stages: Iterable[Stage], sessions: int) -> None:
        """Captures every bucket and compiles every kernel, on the scratch slot, so that no caller waits for that."""
        for stage in stages:
            for example in reversed(stage.examples()):
                for inputs in warm_up_batches(stage, example, sessions):
                    self.launch(stage, [SCRATCH] * len(inputs), inputs)()

    def launch(self, stage: Stage, slots: list[int], inputs: Inputs) -> Callable[[], Rows]:
        """Starts the batch. The result waits for it and gives a row for each call, or raises ModelError."""
        graphed = stage.graphed and self._capture is not None
        columns, lengths = arguments(stage, slots, inputs, graphed)
        if self._capture is None and not self._cuda:
            outputs = as_tuple(stage.forward(*columns, **lengths))
            return lambda: _rows(outputs, len(slots))

        shape = _Shape(stage, tuple(column.shape for column in columns))
        if shape in self.graphs:
            step, run = self.graphs[shape]
        else:
            step = _Step(stage, columns, self._device, lengths)
            run = step.forward
            if graphed and self._capture:
                self.graphs[shape] = step, (run := self._capture(run))
        # torch's allocator reuses a pinned block only after its copy is done, so two steps can be in flight.
        step.inbox.copy_(step.inputs.pack(columns, self._pinned(step.inputs.size)), non_blocking=True)
        outbox = run()
        landed = self._pinned(len(outbox)).copy_(outbox, non_blocking=True)
        done = torch.cuda.current_stream().record_event() if self._cuda else None

        def result() -> Rows:
            if done:
                done.synchronize()
            return _rows(step.outputs.views(landed), len(slots))

        return result

    def _pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._cuda)


def arguments(stage: Stage, slots: list[int], inputs: Inputs, graphed: bool) -> tuple[list[Tensor], dict[str, Any]]:
    """A batch's columns, on the host, and the row lengths of a packed stage. For a graph, those are a last column."""
    if graphed:
        slots, inputs = padded(stage, slots, inputs)
    columns, lengths = collate(stage, slots, inputs), {}
    if stage.packed and graphed:
        columns.append(np.cumsum([0, *(len(row[0]) for row in inputs)], dtype=np.int64))
    elif stage.packed:
        lengths = {"counts": tuple(len(row[0]) for row in inputs)}
    return [torch.from_numpy(column) for column in columns], lengths


def _rows(outputs: Sequence[Tensor], calls: int) -> Rows:
    """Splits outputs into a row for each call. Arrays are copied: a view would let one caller see another's audio."""
    try:
        columns = [t[:calls].tolist() if t.dim() == 1 else [row.copy() for row in t.numpy()[:calls]] for t in outputs]
    except (TypeError, IndexError, AttributeError) as error:
        raise ModelError(f"a stage's output cannot be read as rows: {error}") from error
    if {len(column) for column in columns} != {calls}:
        raise ModelError(f"a stage's outputs do not each have a row for its {calls} calls")
    return columns[0] if len(columns) == 1 else zip(*columns, strict=True)
