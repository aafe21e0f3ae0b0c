"""The cards that `antiphon plan` knows: their peak rates, and the rates that the simulation takes them to reach."""

import re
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
_A100 = {"16-bit": 312e12, "tf32x3": 156e12 / 3, "float32": 19.5e12}
_L40S = {"fp8": 733e12, "16-bit": 362e12, "tf32x3": 183e12 / 3, "float32": 91.6e12}
_L4 = {"fp8": 242e12, "16-bit": 121e12, "tf32x3": 60e12 / 3, "float32": 30.3e12}
_RTX_4090 = {"fp8": 330e12, "16-bit": 165e12, "tf32x3": 82.6e12 / 3, "float32": 82.6e12}  # summing in float32
_REACHED_ON_HOPPER = {"fp8": 1300e12, "16-bit": 650e12, "tf32x3": 60e12, "float32": 45e12}


class Card(NamedTuple):
    """A GPU's memory and peak rates."""

    name: str
    memory_bytes: int  # that a process can use
    bytes_per_second: float
    flops: Mapping[str, float]  # dense peaks. Empty if only its memory is known
    multiprocessors: int

    @property
    def has_fp8(self) -> bool:
        """Whether it can compute in fp8. A card that is known only by its size is taken to."""
        return "fp8" in self.flops or not self.flops

    def seconds(self, moved_bytes: float, flops: float, arithmetic: str, programs: int) -> float:
        """A simulated kernel's time, without its launch. A grid smaller than the GPU gets only its share of it."""
        moving = moved_bytes / (BANDWIDTH_SHARE * self.bytes_per_second)
        computing = flops / (self.flops[arithmetic] * _REACHED_ON_HOPPER[arithmetic] / _HOPPER[arithmetic])
        return max(moving, computing) * max(1, self.multiprocessors / max(1, programs))


CARDS = {
    "h100": Card("H100 SXM", 78 * 2**30, 3.35e12, _HOPPER, 132),
    "h200": Card("H200 SXM", 139 * 2**30, 4.8e12, _HOPPER, 132),
    "gb200": Card("one GPU of a GB200", 183 * 2**30, 8e12, _BLACKWELL, 148),
    "a100": Card("A100 SXM 80 GB", 78 * 2**30, 2.039e12, _A100, 108),
    "a100-40": Card("A100 40 GB", 39 * 2**30, 1.555e12, _A100, 108),
    "l40s": Card("L40S", 44 * 2**30, 0.864e12, _L40S, 142),
    "l4": Card("L4", int(21.5 * 2**30), 0.3e12, _L4, 58),
    "rtx4090": Card("RTX 4090", 23 * 2**30, 1.008e12, _RTX_4090, 128),
}


def find_card(gpu: str) -> Card:
    """A card by its name, or one with only a size, such as `24` or `24GiB`."""
    name = re.sub(r"[\s_]|(?<=rtx)-", "", gpu.lower())
    if (name := "rtx4090" if name == "4090" else name) in CARDS:
        return CARDS[name]
    if (size := re.fullmatch(r"(\d{1,4}(\.\d+)?)(gib)?", name)) and (gib := float(size[1])):
        return Card(f"a GPU of {gib:g} GiB", int(gib * 2**30), 0, {}, 0)
    raise Unsupported(f"there are no figures for the GPU {gpu!r}: give one of {', '.join(CARDS)}, or a size in GiB")
