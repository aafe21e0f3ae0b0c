"""What the codecs of EasyMagpie and VoiceChat add to the streaming kernels, against the references on the CPU."""

from dataclasses import replace

import pytest
import torch

from antiphon.kernels.conv import pack_conv, pack_snake, stream_conv, stream_conv_reference
from antiphon.kernels.depthwise import (
    pack_depthwise,
    pack_depthwise_transpose,
    stream_depthwise,
    stream_depthwise_reference,
)
from antiphon.kernels.istft import SILENT, fourier_basis, stream_inverse_stft, stream_inverse_stft_reference

SLOTS = torch.tensor([3, 0, 1, 0])  # two padding rows
REAL = [0, 2]


def check(device, function, reference, x, weight, state, **options):
    """The state lies within a wider tensor, of which nothing else may change."""

    def moved(value):
        if hasattr(value, "bias"):
            return replace(value, weight=value.weight.to(device), bias=value.bias.to(device))
        return value.to(device) if torch.is_tensor(value) else value

    def within(wide):
        return wide[:, 16:-16].view(state.shape)

    expected_wide = torch.nn.functional.pad(state.flatten(1), (16, 16), value=7)
    wide = expected_wide.to(device, copy=True)
    expected = reference(x, weight, within(expected_wide), SLOTS, **options)
    ours = function(moved(x), moved(weight), within(wide), moved(SLOTS), **{k: moved(v) for k, v in options.items()})
    torch.testing.assert_close(ours.cpu()[REAL], expected[REAL], atol=2e-5, rtol=2e-5)
    assert torch.equal(wide.cpu()[1:], expected_wide[1:])


@pytest.mark.parametrize(("channels", "steps"), [(1536, 2), (384, 9), (5, 140)])
def test_depthwise_with_a_norm(device, channels, steps):
    channels = min(channels, 10_000 if device.type == "cuda" else 200)  # the interpreter's time goes by the channels
    conv = pack_depthwise(torch.randn(channels, 1, 7), torch.randn(channels))
    x, state, norm = torch.randn(4, steps, channels), torch.randn(5, 6, channels), torch.randn(2, channels)
    check(device, stream_depthwise, stream_depthwise_reference, x, conv, state, norm=norm)


@pytest.mark.parametrize(("inputs", "outputs", "stride", "steps"), [(96, 96, 2, 1), (128, 32, 7, 6), (15, 5, 9, 16)])
def test_transposed_depthwise_with_a_half_snake(device, inputs, outputs, stride, steps):
    conv = pack_depthwise_transpose(torch.randn(inputs, 1, 2 * stride), torch.randn(outputs), stride)
    x, state, snake = torch.randn(4, steps, inputs), torch.randn(5, 1, inputs), pack_snake(torch.randn(outputs // 2))
    check(device, stream_depthwise, stream_depthwise_reference, x, conv, state, half_snake=snake)


@pytest.mark.parametrize("outputs", [7, 160])
@pytest.mark.parametrize("gelu", [False, True])
def test_a_plain_convolution_with_gelu_or_a_half_snake(device, outputs, gelu):
    conv = pack_conv(torch.randn(outputs, 40, 3) / 5, torch.randn(outputs))
    options = {"gelu": True} if gelu else {"half_snake": pack_snake(torch.randn(outputs // 2))}
    x, state, residual = torch.randn(4, 9, 40), torch.randn(5, 2, 40), torch.randn(4, 9, outputs)
    check(device, stream_conv, stream_conv_reference, x, conv, state, residual=residual, **options)


@pytest.mark.parametrize(("size", "hop", "frames"), [(16, 4, 128), (16, 4, 1), (8, 4, 7)])
def test_stream_inverse_stft(device, size, hop, frames):
    x, state = torch.randn(4, frames, size + 2), torch.randn(5, size // hop, size + 2)
    x[..., size // 2 + 1 :] *= 10
    x[0, 0, 1], x[2, 0, 0], state[1] = 200, -200, SILENT
    check(device, stream_inverse_stft, stream_inverse_stft_reference, x, fourier_basis(size), state, hop=hop)
