"""The cards that `antiphon plan` knows: their peak rates, and the rates that the simulation takes them to reach."""

from collections.abc import Mapping
from typing import NamedTuple

from antiphon.scheduler.errors import Unsupported

BANDWIDTH_SHARE = 0.85
GRAPH_NODE_SECONDS = 2.5e-6
EAGER_LAUNCH_SECONDS = 10e-6
WAVE_HOST_SECONDS = 0.15e-3

# By arithmetic. A float32 product in our kernels is three in TF32, and nothing runs in plain TF32.
_HOPPER = {"fp8": 1979e12, "16-bit": 989e12, "tf32x3": 495e12 / 3, "float32": 67e12}
_BLACKWELL = {"fp8": 5000e12, "16-bit": 2500e12, "tf32x3": 1250e12 / 3, "float32": 80e12}
_REACHED_ON_HOPPER = {"fp8": 1300e12, "16-bit": 650e12, "tf32x3": 60e12, "float32": 45e12}


class Card(NamedTuple):
    """A GPU's memory and peak rates."""

    name: str
    memory_bytes: int  # that a process can use
    bytes_per_second: float
    flops: Mapping[str, float]  # dense peaks
    multiprocessors: int

    def seconds(self, moved_bytes: float, flops: float, arithmetic: str, programs: int) -> float:
        """A simulated kernel's time, without its launch. A grid smaller than the GPU gets only its share of it."""
        moving = moved_bytes / (BANDWIDTH_SHARE * self.bytes_per_second)
        computing = flops / (self.flops[arithmetic] * _REACHED_ON_HOPPER[arithmetic] / _HOPPER[arithmetic])
        return max(moving, computing) * max(1, self.multiprocessors / max(1, programs))


CARDS = {
    "h100": Card("H100 SXM", 78 * 2**30, 3.35e12, _HOPPER, 132),
    "h200": Card("H200 SXM", 139 * 2**30, 4.8e12, _HOPPER, 132),
    "gb200": Card("one GPU of a GB200", 183 * 2**30, 8e12, _BLACKWELL, 148),
}


def find_card(gpu: str) -> Card:
    if gpu not in CARDS:
        raise Unsupported(f"there are no figures for the GPU {gpu!r}: the GPUs are {', '.join(CARDS)}")
    return CARDS[gpu]
