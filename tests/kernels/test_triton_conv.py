import pytest
import torch

from antiphon.kernels import Live, pack_conv, pack_conv_strided, pack_conv_transpose, stream_conv, stream_delay
from antiphon.kernels.conv import (
    pack_snake,
    stream_conv_reference,
    window_conv,
    window_conv_reference,
)
from antiphon.kernels.istft import fourier_basis, inverse_stft, inverse_stft_reference
from antiphon.kernels.stream_history import stream_delay_reference
from antiphon.kernels.support.tuning import Tuned

TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
SLOTS = [3, 0, 1, 0]  # two padding rows
REAL = [0, 2]


@pytest.fixture(params=["float32", "float16"])
def dtype(request):
    """A codec never runs in bfloat16."""
    return getattr(torch, request.param)


def make(inputs, outputs, size, dilation=1, stride=1, bias=True, centred=False):
    bias = torch.randn(outputs) if bias else None
    if stride > 1:
        weight = torch.randn(inputs, outputs, size) * (inputs * size / stride) ** -0.5
        return pack_conv_transpose(weight, bias, stride, centred=centred)
    return pack_conv(torch.randn(outputs, inputs, size) * (inputs * size) ** -0.5, bias, dilation)


@pytest.mark.parametrize(
    ("shape", "steps", "spare", "options"),
    [
        ((192, 256, 7), 16, 0, {}),
        ((256, 128, 16, 1, 8), 16, 0, {"slope": 0.1, "live": True}),
        ((64, 32, 8, 1, 4), 70, 0, {"slope": 0.1}),
        ((128, 128, 7, 12), 16, 0, {"slope": 0.1, "skip": 36, "live": True}),
        ((32, 32, 11, 5), 150, 9, {"slope": 0.1, "skip": 59, "live": True, "residual": True}),
        ((32, 1, 7, 1, 1, False), 150, 0, {"slope": 0.01, "tanh": True, "live": True}),
        ((4, 4, 3, 2), 1, 1, {"skip": 0}),
        ((4, 8, 4, 1, 2), 5, 0, {"live": True, "residual": True}),
        ((40, 24, 1), 5, 0, {}),
        ((1, 64, 7), 40, 0, {}),
        ((64, 32, 10, 1, 5), 2, 0, {"elu": True}),
        ((200, 200, 5), 3, 0, {"skip": 2, "residual": True, "live": True, "gelu": True}),  # split, and unevenly
    ],
)
def test_stream_conv(device, dtype, shape, steps, spare, options):
    conv = make(*shape).to(device, dtype)
    steps *= 33 if device.type == "cuda" and steps > 16 else 1
    x = torch.randn(len(SLOTS), steps, shape[0]).to(device, dtype)
    state = torch.randn(5, conv.reach + spare, shape[0]).to(x)
    options = dict(options)
    if "residual" in options:
        options["residual"] = torch.randn(len(SLOTS), steps * conv.stride, shape[1]).to(x)
    if "live" in options:  # one row starts its utterance, of a length yet unknown; the other ends it
        start, length = torch.tensor([[0, 0, 90, 0], [2**31 - 1, 0, 90 + steps // 4, 0]], dtype=torch.int32)
        options["live"] = Live(start.to(device), length.to(device), 2, 3)
    slots = torch.tensor(SLOTS, device=device)

    # The reference runs on the CPU, as cuDNN's float32 is tf32.
    on_cpu = {name: value.cpu().float() if torch.is_tensor(value) else value for name, value in options.items()}
    if "live" in options:
        on_cpu["live"] = Live(start, length, 2, 3)
    expected_state = state.to("cpu", torch.float32, copy=True)
    exact = conv.to("cpu", torch.float32)
    expected = stream_conv_reference(x.cpu().float(), exact, expected_state, slots.cpu(), **on_cpu)

    ours = stream_conv(x, conv, state, slots, **options)
    assert ours.dtype == dtype
    torch.testing.assert_close(ours.cpu().float()[REAL], expected[REAL], atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    assert torch.equal(state.cpu().float()[1:], expected_state[1:])


@pytest.mark.parametrize(("channels", "size", "stride"), [(24, 10, 5), (32, 1, 1)])
def test_strided_and_stateless_convolutions(device, channels, size, stride):
    conv = pack_conv_strided(torch.randn(40, channels, size) * (channels * size) ** -0.5, torch.randn(40), stride)
    x, residual = torch.randn(len(SLOTS), 35 * stride, channels), torch.randn(len(SLOTS), 35, 40)
    x[0, 0, 0] = -200
    state = torch.randn(5, conv.reach, stride * channels) if conv.reach else None
    on_device, slots = state if state is None else state.to(device, copy=True), torch.tensor(SLOTS)
    expected = stream_conv_reference(x, conv, state, slots, elu=True, residual=residual)
    ours = stream_conv(
        x.to(device), conv.to(device), on_device, slots.to(device), elu=True, residual=residual.to(device)
    )
    torch.testing.assert_close(ours.cpu()[REAL], expected[REAL], atol=2e-5, rtol=2e-5)
    assert state is None or torch.equal(on_device.cpu()[1:], state[1:])


@pytest.mark.parametrize("inputs", [24, 400], ids=["whole", "split"])
@pytest.mark.parametrize(("given", "wanted"), [(torch.float32, torch.float16), (torch.float16, torch.float32)])
def test_the_weight_sets_the_products_dtype_and_sums_are_float32(device, inputs, given, wanted):
    conv, snake = make(inputs, 40, 3).multiplying_in(torch.float16), pack_snake(torch.rand(20) + 0.5)
    x, state, slots = torch.randn(2, 5, inputs).to(given), torch.randn(3, 2, inputs).to(given), torch.tensor([2, 1])
    exact = conv.to("cpu", torch.float64)
    expected = stream_conv_reference(x.half().double(), exact, state.half().double(), slots, half_snake=snake)
    for function, where in ((stream_conv, device), (stream_conv_reference, "cpu")):
        parts = x.to(where), conv.to(where), state.to(where, copy=True), slots.to(where)
        ours = function(*parts, half_snake=snake.to(where), dtype=wanted)
        torch.testing.assert_close(ours.cpu(), expected.to(wanted))


def test_a_short_deep_convolution_is_spread_over_the_card(device, monkeypatch):
    """And a row gets the same result among so many that nothing is split."""
    grids, launch = [], Tuned._launch

    def note(kernel, grid, **given):
        grids.append(grid(given | kernel.candidates(given)[0]))
        launch(kernel, grid, **given)

    monkeypatch.setattr(Tuned, "_launch", note)
    conv, x = make(512, 16, 1).to(device), torch.randn(44, 128, 512, device=device)
    slots = torch.zeros(44, dtype=torch.int64, device=device)
    alone, together = (stream_conv(x[:rows], conv, None, slots[:rows]) for rows in (1, 44))
    assert grids == [(1, 1, 4), (8,), (44, 1, 1)]
    torch.testing.assert_close(alone, together[:1])


def ragged(steps, channels):
    """A full row, an empty one, a short one and one that claims too much, with NaN after each one's end."""
    lengths = torch.tensor([steps, 0, steps // 3, steps + 5])
    outside = (torch.arange(steps) >= lengths[:, None])[..., None]
    return torch.randn(len(lengths), steps, channels).masked_fill(outside, torch.nan), lengths


@pytest.mark.parametrize(
    ("shape", "steps", "options"),
    [
        ((80, 128, 7), 20, {}),
        ((128, 64, 16, 1, 8), 9, {"slope": 0.1}),
        ((64, 32, 11, 1, 5), 9, {"slope": 0.1}),
        ((8, 4, 7, 1, 3), 70, {"slope": 0.1}),
        ((64, 64, 11, 5), 45, {"snake": True}),
        ((128, 128, 3), 33, {"snake": True, "residual": True}),
        ((4, 4, 1), 3, {"snake": True}),
        ((64, 18, 7), 41, {"slope": 0.01}),
    ],
)
def test_window_conv(device, dtype, shape, steps, options):
    conv = make(*shape, centred=True).to(device, dtype)
    x, lengths = ragged(steps * (33 if device.type == "cuda" else 1), shape[0])
    x, options = x.to(dtype), dict(options)
    if "snake" in options:
        options["snake"] = pack_snake(torch.randn(shape[0]) * 5)
    if "residual" in options:
        options["residual"] = torch.randn(x.shape).to(dtype)

    def moved(change):
        return {name: change(value) if torch.is_tensor(value) else value for name, value in options.items()}

    expected = window_conv_reference(x.float(), conv.to("cpu", torch.float32), lengths, **moved(torch.Tensor.float))
    ours = window_conv(x.to(device), conv, lengths.to(device), **moved(lambda tensor: tensor.to(device)))
    assert ours.dtype == dtype
    torch.testing.assert_close(ours.cpu().float(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def test_the_snake_is_accurate_over_many_turns(device):
    x = torch.linspace(-3000, 3000, 4096).view(1, -1, 16)
    snake = torch.stack((torch.ones(16), torch.full((16,), 1e6)))  # the gain makes the sine outweigh x
    ours = window_conv(
        x.to(device),
        pack_conv(torch.eye(16)[..., None], None).to(device),
        torch.tensor([256], device=device),
        snake=snake.to(device),
    )
    torch.testing.assert_close((ours.cpu().double() - x) / 1e6, x.double().sin() ** 2, atol=2e-6, rtol=0)


@pytest.mark.parametrize(("size", "hop", "frames"), [(16, 4, 130), (16, 4, 6), (8, 2, 65)])
def test_inverse_stft(device, size, hop, frames):
    x, lengths = ragged(frames * (59 if device.type == "cuda" else 1), size + 2)
    x[..., size // 2 + 1 :] *= 10
    x[0, 2, 1] = 7  # a magnitude above the cap
    basis = fourier_basis(size)
    for limit in (0.3, 99.0):
        ours = inverse_stft(x.to(device), basis.to(device), lengths.to(device), hop, limit)
        torch.testing.assert_close(
            ours.cpu(), inverse_stft_reference(x, basis, lengths, hop, limit), atol=2e-5, rtol=2e-5
        )


@pytest.mark.parametrize(("steps", "history", "channels"), [(70, 5, 40), (3, 100, 4), (8, 0, 8)])
def test_stream_delay(device, dtype, steps, history, channels):
    x = torch.randn(len(SLOTS), steps, channels).to(device, dtype)
    state = torch.randn(5, history, channels).to(x)
    slots, expected_state = torch.tensor(SLOTS, device=device), state.clone()
    expected = stream_delay_reference(x, expected_state, slots)
    assert torch.equal(stream_delay(x, state, slots)[REAL], expected[REAL])
    assert torch.equal(state[1:], expected_state[1:])


def test_twenty_layers_stay_close_to_float64(device):
    channels = 128 if device.type == "cuda" else 16
    exact = torch.randn(1, 64, channels, dtype=torch.float64)
    ours, slots = exact.to(device, torch.float32), torch.tensor([1])
    for _ in range(20):
        conv = make(channels, channels, 5)
        state = torch.zeros(2, conv.reach, channels)
        exact = stream_conv_reference(exact, conv.to("cpu", torch.float64), state.double(), slots, slope=0.1, skip=4)
        ours = stream_conv(ours, conv.to(device), state.to(device), slots.to(device), slope=0.1, skip=4)
    assert (ours.cpu() - exact).abs().max() < 1e-4 * exact.abs().max()
