import torch

import antiphon
from antiphon.model_defs.easymagpie import codec as magpie
from antiphon.model_defs.memory import Memory
from antiphon.model_defs.model import Precision, Setup
from antiphon.model_defs.voicechat import codec as voicechat
from antiphon.model_defs.weights import Weights

from . import empty

KERNELS = ["depthwise"]  # and every variant of the convolution that EasyMagpie and VoiceChat use


def run(rows):
    memory, slots = Memory(64, torch.device("meta")), empty(rows, dtype=torch.int64)
    setup = Setup("random", Precision.FLOAT32, antiphon.Limits(sessions=64), memory)
    codes, first = empty(rows, min(rows, 16), 8, dtype=torch.int64), empty(rows, dtype=torch.bool)
    magpie.Codec("random", setup, 8, 1024).forward(slots, codes, first)
    weights = Weights("random", None, memory.device, setup.precision)
    voicechat.Codec(voicechat.RELEASED_CODEC, weights, memory)(slots, empty(rows, 31, dtype=torch.int64))
