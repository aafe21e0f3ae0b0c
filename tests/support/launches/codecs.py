import torch

from antiphon.kernels.conv import pack_conv, stream_conv
from antiphon.kernels.depthwise import pack_depthwise, pack_depthwise_transpose, stream_depthwise

from . import empty

KERNELS = ["depthwise"]  # and what EasyMagpie and VoiceChat add to the convolution, on its largest tile


def run(rows):
    slots = empty(rows, dtype=torch.int64)
    x, state, snake = empty(rows, 2 * rows, 1536), empty(9, 6, 1536), empty(2, 384)
    stream_conv(x, pack_conv(empty(768, 1536, 7), empty(768)), state, slots, residual=x[..., :768], half_snake=snake)
    stream_conv(x, pack_conv(empty(6144, 1536, 1), empty(6144)), None, slots, gelu=True)
    stream_depthwise(x, pack_depthwise(empty(1536, 1, 7), empty(1536)), state, slots, norm=empty(2, 1536))
    upsampler = pack_depthwise_transpose(empty(128, 1, 14), empty(32), 7)
    stream_depthwise(empty(rows, 126 * rows, 128), upsampler, empty(9, 1, 128), slots, half_snake=empty(2, 16))
