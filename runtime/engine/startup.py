"""What a GPU does before its first caller: tune the kernels, check them, capture the graphs, and check those."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from antiphon.engine.batches import Inputs, warm_up_batches
from antiphon.engine.runner import Runner, uncaptured
from antiphon.kernels.support.checking import TOLERANCE, as_tuple, by_how_much, checking, difference
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.stage import Stage
from antiphon.scheduler.errors import ModelError
from antiphon.scheduler.pages import SCRATCH

_SLOT = 1
_PAGES = 16  # of each cache that the checks borrow: no stage's example writes further

log = logging.getLogger("antiphon")


def set_cuda_arithmetic() -> None:
    """Sets the CUDA libraries' shortcuts for the whole process, before any kernel compiles."""
    torch.backends.cudnn.allow_tf32 = False  # so that float32 convolutions keep their 23 bits
    os.environ.setdefault("TRITON_F32_DEFAULT", "tf32x3")  # and so does vLLM's attention in float32
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False  # the codecs' sums stay float32
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length of Whisper's window, in mid-call


def prepare(
    runner: Runner, stages: Sequence[Stage], memory: Memory, tuning: AbstractContextManager[None], check: bool = True
) -> None:
    """Readies a GPU, before any session exists. Raises ModelError, naming all that differs from its reference."""
    eager = Runner(memory.device, uncaptured)
    log.info("tuning the kernels")
    with tuning:  # a kernel keeps the settings of its first launch, so the steps at their largest batch go first
        for stage in sorted(stages, key=lambda stage: stage.prefill or not stage.graphed):
            for example in stage.examples():
                largest = warm_up_batches(stage, example, memory.sessions)[0]
                eager.launch(stage, [SCRATCH] * len(largest), largest)()
    if check:
        _require_none(check_kernels(stages, memory))
    log.info("warming up")
    runner.warm_up(stages, memory.sessions)
    if check and runner.graphs:
        _require_none(check_graphs(runner, stages, memory))


def check_kernels(stages: Sequence[Stage], memory: Memory) -> list[str]:
    """Compares each kernel call in one step of every stage with its torch reference, on the same arguments."""
    eager, found = Runner(memory.device, None), {}
    with _slot_in_mid_call(stages, memory):
        for stage, example in _examples(stages):
            with checking() as mismatches:
                eager.launch(stage, [_SLOT], [example])()
            for kernel, mismatch in mismatches.items():
                found[kernel, stage.name] = f"the kernel {kernel}, in the stage {stage.name}, {mismatch}"
    return list(found.values())


def check_graphs(runner: Runner, stages: Sequence[Stage], memory: Memory) -> list[str]:
    """Compares each graph with eager launches of the same size. Only one row is real, as scratch rows race."""
    eager, found = Runner(memory.device, uncaptured), []
    with _slot_in_mid_call(stages, memory):
        for stage, example in _examples([stage for stage in stages if stage.graphed]):
            for inputs in warm_up_batches(stage, example, memory.sessions):
                launches = [partial(_last_row, side, stage, inputs) for side in (eager, runner)]
                with _restoring(memory):
                    error = compare_launches(launches, _borrowed(memory), _borrowed(memory))
                if error > TOLERANCE:
                    shape = f" of {list(np.shape(inputs[0][0]))}" if example else ""
                    found.append(
                        f"the graph of the stage {stage.name}, for {len(inputs)} rows{shape}, differs from eager "
                        f"launches {by_how_much(error)}"
                    )
    return found


def compare_launches(
    launches: Sequence[Callable[[], list[Any]]], written: Sequence[Tensor], compared: Sequence[Tensor]
) -> float:
    """The difference between two ways to run a batch from one state: in their rows, and in the `compared` state.

    `written` is all the state that either may change. The second launch's changes stay.
    """
    saved, results = [tensor.clone() for tensor in written], []
    for launch in launches:
        for tensor, before in zip(written, saved, strict=True):
            tensor.copy_(before)
        outputs = [torch.as_tensor(value) for row in launch() for value in as_tuple(row)]
        results.append([*outputs, *map(Tensor.clone, compared)])
    expected, got = results
    return difference(got, expected)


def _last_row(runner: Runner, stage: Stage, inputs: Inputs) -> list[Any]:
    return list(runner.launch(stage, [*[SCRATCH] * (len(inputs) - 1), _SLOT], inputs)())[-1:]


def _require_none(mismatches: list[str]) -> None:
    if mismatches:
        raise ModelError(f"the start-up check failed: {'; '.join(mismatches)} (--unchecked skips the check)")


def _examples(stages: Sequence[Stage]) -> Iterator[tuple[Stage, tuple[Any, ...]]]:
    """Yields each stage's examples, with noise for signal, as zeros hide faults. Packed inputs hold tokens."""
    for stage in stages:
        for example in stage.examples():
            if example and not stage.packed and getattr(example[0], "dtype", None) == np.float32:
                noise = np.random.default_rng(0).uniform(-0.5, 0.5, example[0].shape).astype(np.float32)
                example = (noise, *example[1:])
            yield stage, example


@contextmanager
def _slot_in_mid_call(stages: Sequence[Stage], memory: Memory) -> Iterator[None]:
    """Lends a slot the first pages of each cache, and runs every stage on it once, so that it has a history."""
    with _restoring(memory):
        for cache in memory.caches:
            count = min(cache.session_pages, cache.pool.size, _PAGES)
            cache.table[_SLOT, :count] = torch.arange(1, count + 1, device=memory.device)
        eager = Runner(memory.device, None)
        for stage, example in _examples(stages):
            eager.launch(stage, [_SLOT], [example])()
        yield


@contextmanager
def _restoring(memory: Memory) -> Iterator[None]:
    saved = [tensor.clone() for tensor in _borrowed(memory)]
    yield
    for tensor, before in zip(_borrowed(memory), saved, strict=True):
        tensor.copy_(before)


def _borrowed(memory: Memory) -> list[Tensor]:
    """All the state that the checks write to, apart from scratch."""
    pages = [cache.pages[:, :, 1 : 1 + _PAGES] for cache in memory.caches]
    return [state.values[_SLOT] for state in memory.states] + pages
