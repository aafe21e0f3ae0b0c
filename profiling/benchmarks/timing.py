"""Times our side of a benchmark against its peer's."""

import time
from collections.abc import Callable, Sequence
from statistics import median

from torch import Tensor

from antiphon.profiling.tables import Row

Side = Callable[[], Tensor]  # the next audio of every stream


def side_by_side(sides: Sequence[Side], warm: int, timed: int) -> Row:
    """The median times of our side and of any peer. They alternate, so that a busy spell slows them alike."""
    rounds = [[_milliseconds(side) for side in sides] for _ in range(warm + timed)]
    ours, *peer = (median(times) for times in zip(*rounds[warm:], strict=True))
    return {"ours_ms": ours, "peer_ms": peer[0] if peer else None, "ratio": peer[0] / ours if peer else None}


def _milliseconds(side: Side) -> float:
    started = time.perf_counter()
    side().cpu()
    return 1000 * (time.perf_counter() - started)
