import torch

from antiphon.model_defs.memory import Memory
from antiphon.model_defs.mimi.codec import FRAME_SAMPLES, Mimi

from . import empty

KERNELS = ["codebook", "ring"]


def run(rows):
    """The whole codec, which launches its convolutions too."""
    mimi, slots = Mimi("random", Memory(2, torch.device("meta"))), empty(rows, dtype=torch.int64)
    mimi.decode(slots, mimi.encode(slots, empty(rows, FRAME_SAMPLES)))
    mimi.encode_clip(empty(rows * FRAME_SAMPLES))
