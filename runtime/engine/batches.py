"""The shapes of batches: how calls become a stage's arguments, and the few sizes that CUDA graphs are captured at."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from antiphon.model_defs.base.stage import PACKED_ROWS, Stage
from antiphon.scheduler.pages import SCRATCH

Inputs = Sequence[tuple[Any, ...]]  # of each call


def bucket(rows: int) -> int:
    """The size of the graph for a batch: 1, 2, 3, 4, 6, 8, 12, 16, 24, ... Padding is under a third of any batch."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if rows <= power * 3 // 4 else power


def token_bucket(tokens: int) -> int:
    """The size of a packed stage's graph: 32, 64, ..., 512, 576, ... Each padding row needs a token too."""
    needed = tokens + PACKED_ROWS - 1
    step = max(32, 1 << max(0, needed.bit_length() - 4))
    return -(-needed // step) * step


def padded(stage: Stage, slots: list[int], inputs: Inputs) -> tuple[list[int], Inputs]:
    """The batch with scratch rows of zeros after it, up to the size of one of the stage's graphs."""
    if stage.packed:
        tokens = sum(len(row[0]) for row in inputs)
        padding = _blank_rows(inputs[0], token_bucket(tokens) - tokens, PACKED_ROWS - len(slots))
    else:
        padding = [_blank(inputs[0])] * (bucket(len(slots)) - len(slots))
    return slots + [SCRATCH] * len(padding), [*inputs, *padding]


def warm_up_batches(stage: Stage, example: tuple[Any, ...], sessions: int) -> list[Inputs]:
    """A batch for each graph. Each ends in `example`. The largest is first, as the others reuse its memory."""
    most = min(sessions, stage.max_batch)
    if not stage.graphed:
        # vLLM's Triton attention compiles once for one row, once for a multiple of 16, and once for the rest.
        return [[example] * rows for rows in (16, 2, 1) if rows <= most]
    if stage.packed:
        own, rows = len(example[0]), stage.max_batch
        fullest = {token_bucket(own + rest): rest for rest in range(rows, max(rows, stage.max_tokens - own) + 1)}
        return [[*_blank_rows(example, rest, rows), example] for rest in reversed(fullest.values())]
    return [[example] * rows for rows in sorted({bucket(rows + 1) for rows in range(most)}, reverse=True)]


def collate(stage: Stage, slots: list[int], inputs: Inputs) -> list[NDArray[Any]]:
    """The arguments of `stage.forward`."""
    columns = [np.array(slots, np.int64)]
    for index, values in enumerate(zip(*inputs, strict=True)):
        if stage.packed and index == 0:
            columns.append(np.concatenate(values))
        else:
            columns.append(np.array(values, np.float32 if isinstance(values[0], float) else None))
    return columns


def _blank(like: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(np.zeros_like(value) if isinstance(value, np.ndarray) else type(value)() for value in like)


def _blank_rows(like: tuple[Any, ...], tokens: int, rows: int) -> list[tuple[Any, ...]]:
    """Padding for a packed stage: `rows` calls that share `tokens` evenly, so that none outgrows a page table."""
    first, rest = np.zeros((tokens, *like[0].shape[1:]), like[0].dtype), _blank(like[1:])
    return [(part, *rest) for part in np.array_split(first, rows)]
