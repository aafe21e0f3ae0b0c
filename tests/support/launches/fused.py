import torch

from antiphon.kernels.depth import depth_attention
from antiphon.kernels.feed_forward import Activation, activate, activate_to_fp8, route
from antiphon.kernels.flow import Chunk
from antiphon.kernels.sandwich import sandwich_norm
from antiphon.kernels.taps import normed_taps

from . import empty

KERNELS = ["depth", "feed_forward", "sandwich", "taps"]


def run(rows):
    def half(*shape):
        return empty(rows, *shape, dtype=torch.bfloat16)

    depth_attention(half(3072), half(8, 2, 16, 64), rows % 8, (half(1024), 1e-8))
    depth_attention(half(4608), half(16, 2, 12, 128), rows % 16)
    activate(half(5632), Activation.SILU, gated=True, unnormed=(half(1024), 1e-8))
    activate(half(9216), Activation.GELU_TANH, gated=True)
    activate_to_fp8(half(2 * 12_288), Activation.SILU, gated=True)
    shares = route(half(1536), empty(24, 1536), empty(24), 4, 2.5)
    activate(half(20_480), Activation.RELU_SQUARED, shares=(shares, 768))
    sandwich_norm(half(1152), empty(1152), 1e-6, (half(1152), empty(1152)))
    x, gain, lanes = empty(rows, rows + 1, 512), empty(512), empty(rows, dtype=torch.int64)
    normed_taps(x, (gain, gain), 1e-6, empty(9, 2, 512), Chunk(lanes, lanes, lanes, lanes, 400), (gain, x), mish=True)
