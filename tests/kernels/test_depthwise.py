"""The depthwise convolution, and the activations that follow a convolution, against torch over a whole signal."""

import pytest
import torch
import torch.nn.functional as F

from antiphon.kernels.conv import pack_conv, pack_conv_transpose, pack_snake, stream_conv
from antiphon.kernels.depthwise import pack_depthwise, pack_depthwise_transpose, stream_depthwise

SLOTS = torch.tensor([2, 1])


def streamed(function, x, conv, **options):
    """x and the result are [B, C, T], as torch has them."""
    state = torch.zeros(3, conv.reach, conv.inputs)
    return torch.cat([function(part, conv, state, SLOTS, **options) for part in x.mT.split([1, 2, 9, 1], 1)], 1).mT


def half_snake(y, alpha):
    waving, alpha = y[:, : len(alpha)], alpha[:, None]
    return torch.cat((waving + (alpha * waving).sin() ** 2 / alpha, F.leaky_relu(y[:, len(alpha) :])), 1)


@pytest.mark.parametrize("members", [1, 3])
def test_depthwise_with_a_norm(members):
    x, weight, bias, norm = (
        torch.randn(2, 6 * members, 13),
        torch.randn(6, members, 7),
        torch.randn(6),
        torch.randn(2, 6),
    )
    expected = F.layer_norm(F.conv1d(F.pad(x, (6, 0)), weight, bias, groups=6).mT, (6,), *norm, 1e-6).mT
    torch.testing.assert_close(streamed(stream_depthwise, x, pack_depthwise(weight, bias), norm=norm), expected)


@pytest.mark.parametrize(("members", "size", "stride"), [(1, 4, 2), (3, 14, 7), (2, 9, 3)])
def test_transposed_depthwise_with_a_half_snake(members, size, stride):
    x, weight, bias = torch.randn(2, 5 * members, 13), torch.randn(5 * members, 1, size), torch.randn(5)
    alpha, conv = torch.rand(2) + 0.5, pack_depthwise_transpose(weight, bias, stride)
    expected = half_snake(F.conv_transpose1d(x, weight, bias, stride, groups=5)[..., : 13 * stride], alpha)
    torch.testing.assert_close(streamed(stream_depthwise, x, conv, half_snake=pack_snake(alpha)), expected)


def test_a_plain_convolution_with_gelu_or_a_half_snake():
    x, weight, bias, alpha = torch.randn(2, 4, 13), torch.randn(7, 4, 3), torch.randn(7), torch.rand(3) + 0.5
    y, conv = F.conv1d(F.pad(x, (2, 0)), weight, bias), pack_conv(weight, bias)
    torch.testing.assert_close(streamed(stream_conv, x, conv, gelu=True), F.gelu(y))
    torch.testing.assert_close(streamed(stream_conv, x, conv, half_snake=pack_snake(alpha)), half_snake(y, alpha))


@pytest.mark.parametrize(
    ("function", "conv", "options", "message"),
    [
        (stream_depthwise, pack_depthwise(torch.ones(2, 1, 3), torch.ones(2)), {}, "takes 2 channels"),
        (stream_depthwise, pack_depthwise(torch.ones(4, 1, 3), torch.ones(4)), {"norm": torch.ones(2, 3)}, "a norm"),
        (
            stream_depthwise,
            pack_depthwise(torch.ones(2, 2, 3), torch.ones(2)),
            {"half_snake": torch.ones(2, 2)},
            "half",
        ),
        (stream_conv, pack_conv(torch.ones(4, 4, 3), None), {"half_snake": torch.ones(2, 4)}, "half of the outputs"),
        (stream_conv, pack_conv_transpose(torch.ones(4, 2, 4), None, 2), {"half_snake": torch.ones(2, 2)}, "stride"),
        (stream_conv, pack_conv(torch.ones(4, 4, 3), None), {"tanh": True, "gelu": True}, "one activation"),
    ],
)
def test_what_does_not_fit_is_refused(function, conv, options, message):
    with pytest.raises(ValueError, match=message):
        streamed(function, torch.ones(2, 4, 13), conv, **options)


@pytest.mark.parametrize("shape", [(4, 2, 4), (4, 1, 5), (3, 1, 4)])
def test_a_transposed_weight_that_does_not_fit_is_refused(shape):
    with pytest.raises(ValueError, match="no 2 groups of whole strides of 2"):
        pack_depthwise_transpose(torch.ones(shape), torch.ones(2), 2)
