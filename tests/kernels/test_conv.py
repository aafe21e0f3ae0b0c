from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from antiphon.kernels import Live, pack_conv, pack_conv_strided, pack_conv_transpose, stream_conv, stream_delay
from antiphon.kernels.conv import pack_snake, window_conv

SLOTS = torch.tensor([3, 1])
CUTS = [[40], [1] * 40, [3, 20, 1, 16]]


def streamed(x, cuts, conv, state, **options):
    return torch.cat([stream_conv(chunk, conv, state, SLOTS, **options) for chunk in x.split(cuts, 1)], 1)


@pytest.mark.parametrize("cuts", CUTS)
@pytest.mark.parametrize(("size", "dilation", "spare"), [(1, 1, 0), (3, 1, 0), (7, 3, 0), (3, 2, 5)])
def test_streamed_equals_a_whole_causal_convolution(cuts, size, dilation, spare):
    x, weight, bias = torch.randn(2, 40, 4), torch.randn(8, 4, size), torch.randn(8)
    conv = pack_conv(weight, bias, dilation)
    padded = F.pad(F.leaky_relu(x, 0.1).mT, ((size - 1) * dilation + spare, 0))
    expected = F.conv1d(padded, weight, bias, dilation=dilation).mT[:, :40].tanh()
    ours = streamed(x, cuts, conv, torch.zeros(4, conv.reach + spare, 4), slope=0.1, tanh=True)
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("cuts", CUTS)
@pytest.mark.parametrize(("size", "stride"), [(16, 8), (4, 4), (6, 2), (11, 5)])
def test_streamed_equals_a_whole_transposed_convolution(cuts, size, stride):
    x, weight, bias = torch.randn(2, 40, 8), torch.randn(8, 4, size), torch.randn(4)
    conv = pack_conv_transpose(weight, bias, stride)
    expected = F.conv_transpose1d(x.mT, weight, bias, stride).mT[:, : 40 * stride]
    torch.testing.assert_close(streamed(x, cuts, conv, torch.zeros(4, conv.reach, 8)), expected)


@pytest.mark.parametrize("short", [False, True])
@pytest.mark.parametrize(("size", "stride"), [(8, 4), (15, 5), (2, 2)])
def test_streamed_equals_a_whole_strided_convolution(size, stride, short):
    x, weight, bias = torch.randn(2, 40, 3), torch.randn(8, 3, size), torch.randn(8)
    conv = replace(pack_conv_strided(weight, bias, stride), short=short)
    expected = F.conv1d(F.pad(F.elu(x).mT, (size - stride, 0)), weight, bias, stride).mT
    state = torch.zeros(4, conv.reach, 3 * stride) if conv.reach else None
    torch.testing.assert_close(streamed(x, [stride, 20, 20 - stride], conv, state, elu=True), expected)
    with pytest.raises(ValueError, match="whole number of strides"):
        stream_conv(x[:, 1:], conv, state, SLOTS)


def test_a_convolution_without_state_leaves_its_input_alone():
    x, weight = torch.randn(2, 5, 4), torch.randn(4, 4, 1)
    expected = F.elu(x) @ weight[..., 0].T + x
    torch.testing.assert_close(stream_conv(x, pack_conv(weight, None), None, SLOTS, elu=True, residual=x), expected)
    with pytest.raises(ValueError, match="holds 0 steps"):
        stream_conv(x, pack_conv(weight.repeat(1, 1, 2), None), None, SLOTS)


@pytest.mark.parametrize("chunk", [1, 5, 30])
def test_live_reproduces_a_symmetric_decoder_over_stale_state(chunk):
    """An upsampler and a residual block, on rows of different lengths that end in garbage."""
    lengths = torch.tensor([17, 2], dtype=torch.int32)
    x, up_weight, weight, bias = torch.randn(2, 30, 8), torch.randn(8, 4, 8), torch.randn(4, 4, 5) / 4, torch.randn(4)
    up, block = pack_conv_transpose(up_weight, bias, 4), pack_conv(weight, bias, 3)
    states = torch.full((4, up.reach, 8), torch.nan), torch.full((4, block.reach, 4), torch.nan)
    outs = []
    for first in range(0, 30, chunk):
        start = torch.full((2,), first, dtype=torch.int32)
        y = stream_conv(x[:, first : first + chunk], up, states[0], SLOTS, live=Live(start, lengths, 1, 0))
        outs.append(stream_conv(y, block, states[1], SLOTS, live=Live(start, lengths, 4, 2), slope=0.1, skip=6))
    for row, length in enumerate(lengths.tolist()):
        y = F.conv_transpose1d(x[row, :length].T, up_weight, bias, 4, padding=2)
        expected = y + F.conv1d(F.leaky_relu(y, 0.1), weight, bias, padding=6, dilation=3)
        torch.testing.assert_close(torch.cat(outs, 1)[row, 2 + 6 :][: 4 * length], expected.T)


def ragged(lengths, steps, channels):
    x = torch.randn(len(lengths), steps, channels)
    return x.masked_fill((torch.arange(steps) >= torch.tensor(lengths)[:, None])[..., None], torch.nan)


@pytest.mark.parametrize(("size", "dilation"), [(1, 1), (3, 1), (11, 5)])
def test_a_window_is_padded_at_each_rows_own_ends(size, dilation):
    lengths, alpha = [30, 1, 17], torch.tensor([0.5, -2.0, 9.0, 0.0])
    x, weight, bias = ragged(lengths, 30, 4), torch.randn(4, 4, size), torch.randn(4)
    before, conv = x.clone(), pack_conv(weight, bias, dilation)
    ours = window_conv(x, conv, torch.tensor(lengths), snake=pack_snake(alpha), residual=x)
    torch.testing.assert_close(x, before, equal_nan=True)
    for row, length in enumerate(lengths):
        given = x[row, :length]
        snaked = given + ((given * alpha).sin() ** 2 / alpha).nan_to_num()
        expected = given + F.conv1d(snaked.T, weight, bias, padding="same", dilation=dilation).T
        torch.testing.assert_close(ours[row, :length], expected)


@pytest.mark.parametrize(("size", "stride"), [(16, 8), (11, 5), (7, 3), (4, 4), (12, 2)])
def test_a_centred_transposed_convolution(size, stride):
    lengths = [9, 1, 4]
    x, weight, bias = ragged(lengths, 9, 8), torch.randn(8, 4, size), torch.randn(4)
    ours = window_conv(x, pack_conv_transpose(weight, bias, stride, centred=True), torch.tensor(lengths), slope=0.1)
    for row, length in enumerate(lengths):
        expected = F.conv_transpose1d(F.leaky_relu(x[row, :length].T, 0.1), weight, bias, stride, (size - stride) // 2)
        torch.testing.assert_close(ours[row, : length * stride], expected.T)


def test_a_step_changes_only_its_own_slots_and_none_of_its_inputs():
    x, residual, state = torch.randn(2, 3, 4), torch.randn(2, 3, 4), torch.randn(4, 6, 4)
    conv, before = pack_conv(torch.randn(4, 4, 3), None), [tensor.clone() for tensor in (x, residual, state)]
    plain = stream_conv(x, conv, state.clone(), SLOTS, slope=0.1)
    torch.testing.assert_close(stream_conv(x, conv, state, SLOTS, slope=0.1, residual=residual), plain + residual)
    before[2][SLOTS] = torch.cat((before[2][SLOTS, 3:], x), 1)
    assert all(map(torch.equal, (x, residual, state), before))


@pytest.mark.parametrize("cuts", CUTS)
@pytest.mark.parametrize("delay", [0, 7])
def test_stream_delay(cuts, delay):
    x, state = torch.randn(2, 40, 4), torch.zeros(4, delay, 4)
    ours = torch.cat([stream_delay(chunk, state, SLOTS) for chunk in x.split(cuts, 1)], 1)
    assert torch.equal(ours, F.pad(x, (0, 0, delay, 0))[:, :40])


def test_shapes_that_would_read_out_of_bounds_are_refused():
    x, conv = torch.zeros(2, 3, 4), pack_conv(torch.zeros(4, 4, 3), None)
    with pytest.raises(ValueError, match="reaches back 2"):
        stream_conv(x, conv, torch.zeros(4, 1, 4), SLOTS)
    with pytest.raises(ValueError, match="skip"):
        stream_conv(x, conv, torch.zeros(4, 2, 4), SLOTS, skip=3)
    with pytest.raises(ValueError, match="no centre"):
        pack_conv_transpose(torch.zeros(4, 4, 5), None, 2, centred=True)
    with pytest.raises(ValueError, match="no centre"):
        window_conv(x, pack_conv(torch.zeros(4, 4, 2), None), SLOTS)
    with pytest.raises(ValueError, match="each channel"):
        window_conv(x, conv, SLOTS, snake=pack_snake(torch.ones(3)))


def test_meta_tensors():
    conv = pack_conv(torch.zeros(4, 4, 3), torch.zeros(4), 2).to("meta")
    with torch.device("meta"):
        x, state, frames = torch.empty(2, 9, 4), torch.empty(4, 4, 4), torch.empty(2, dtype=torch.int32)
    y = stream_conv(x, conv, state, SLOTS.to("meta"), live=Live(frames, frames, 2, 1), slope=0.1, skip=2, residual=x)
    assert stream_delay(y, state, SLOTS.to("meta")).shape == x.shape
