import torch

from antiphon import kernels
from antiphon.kernels import codebook, ring

from . import empty

KERNELS = ["codebook", "ring"]


def convolve(slots, inputs, outputs, size, stride=1, residual=False, elu=True):
    rows, conv = len(slots), kernels.pack_conv_strided(empty(outputs, inputs, size), empty(outputs), stride)
    state = empty(9, conv.reach, stride * inputs) if conv.reach else None
    added = empty(rows, rows, outputs) if residual else None
    kernels.stream_conv(empty(rows, rows * stride, inputs), conv, state, slots, elu=elu, residual=added)


def run(rows):
    """Of Mimi's 30 convolutions, one of each kind. The others differ in width, and are slow to compile."""
    slots = empty(rows, dtype=torch.int64)
    convolve(slots, 1, 64, 7, elu=False)
    convolve(slots, 32, 64, 1, residual=True)
    convolve(slots, 512, 1024, 16, stride=8)
    step = ring.RingStep(slots, slots, empty(rows, 2, 32, dtype=torch.complex64), 250, 250 - rows % 2)
    ring.ring_attention(empty(rows, 2, 3, 8, 64), empty(9, 250, 2, 8, 64), step)
    half = [empty(*shape, 8, 64, dtype=torch.float16) for shape in ((rows, 2, 3), (9, 250, 2))]
    ring.ring_attention(*half, step)
    codebook.nearest_codes(empty(rows, 256), codebook.pack_codebooks(empty(7, 2048, 256)))
    codebook.codebook_sum(empty(rows, 8, dtype=torch.int64), empty(8, 2048, 512))
