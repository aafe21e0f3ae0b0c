import torch

from antiphon import kernels

from . import empty

KERNELS = ["conv", "history"]


def codec(rows, dtype, inputs, outputs, size, stride=1, residual=False, **options):
    if stride > 1:
        conv = kernels.pack_conv_transpose(empty(inputs, outputs, size), empty(outputs), stride)
    else:
        conv = kernels.pack_conv(empty(outputs, inputs, size), empty(outputs), 3)
    x, state = empty(rows, 8 * rows, inputs, dtype=dtype), empty(9, conv.reach, inputs, dtype=dtype)
    slots, frames = empty(rows, dtype=torch.int64), empty(rows, dtype=torch.int32)
    options |= {"live": kernels.Live(frames, frames, rows, rows), "residual": x if residual else None}
    kernels.stream_conv(x, conv.to("meta", dtype), state, slots, **options)
    if residual:
        kernels.stream_delay(x, state, slots)


def run(rows):
    codec(rows, torch.float32, 192, 256, 7)
    codec(rows, torch.float32, 256, 128, 16, stride=8, slope=0.1)
    codec(rows, torch.float32, 128, 128, 7, slope=0.1, skip=9, residual=True)
    codec(rows, torch.float32, 64, 32, 8, stride=4, slope=0.1)
    codec(rows, torch.float32, 32, 32, 3, slope=0.1, skip=3, residual=True)
    codec(rows, torch.float32, 32, 1, 7, slope=0.01, tanh=True)
    codec(rows, torch.float16, 512, 512, 11, slope=0.1, skip=15, residual=True)
    codec(rows, torch.float16, 32, 1, 7, slope=0.01, tanh=True)
