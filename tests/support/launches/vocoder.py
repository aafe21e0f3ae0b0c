import torch

import antiphon
from antiphon.kernels.istft import stream_inverse_stft
from antiphon.model_defs.memory import Memory
from antiphon.model_defs.model import Precision, Setup
from antiphon.model_defs.token2wav.hift import Hift

from . import empty

KERNELS = ["istft"]  # and every variant of the convolution that HiFT uses


def run(rows):
    whole, flags = empty(rows, dtype=torch.int64), empty(rows, dtype=torch.bool)
    for source in ("random", "tiny"):
        setup = Setup(source, Precision.BFLOAT16, antiphon.Limits(sessions=64), Memory(64, torch.device("meta")))
        Hift(source, setup)(whole, empty(rows, 50 + rows % 7, 80), whole, flags, flags)
    stream_inverse_stft(empty(rows, 441 * rows, 18), empty(18, 16), empty(65, 4, 18), whole, 4)
