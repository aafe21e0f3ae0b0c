import pytest
import torch

from antiphon.kernels.chunk_attention import Chunk, chunk_attention, chunk_attention_reference
from antiphon.kernels.gelu_linear import gelu_linear
from antiphon.kernels.guided_euler import guided_euler, guided_euler_reference
from antiphon.kernels.modulated_norm import modulated_norm, modulated_norm_reference


@pytest.mark.parametrize("dim", [512, 24])
@pytest.mark.parametrize("with_branch", [False, True])
def test_modulated_norm(device, dim, with_branch):
    x, branch = torch.randn(2, 3, 5, dim, device=device) + 3
    gain, shift, gate = torch.randn(3, dim, device=device)
    arguments = x, (gain, shift), 0.01, (gate, branch) if with_branch else None
    expected = modulated_norm_reference(*arguments)
    torch.testing.assert_close(modulated_norm(*arguments), expected, atol=1e-5, rtol=1e-5)


def test_a_stream_past_float16s_range_takes_a_half_branch_and_gives_a_half_norm(device):
    x, branch = torch.randn(2, 3, 24, device=device)
    gain, shift, gate = torch.randn(3, 24, device=device)
    arguments = x * 1e6, (gain, shift), 1e-6, (gate * 1e6, branch.half()), torch.float16
    normed, summed = modulated_norm(*arguments)
    assert (normed.dtype, summed.dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close((normed, summed), modulated_norm_reference(*arguments), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("operands", [torch.float32, torch.float16])
def test_gelu_linear_takes_gelus_tanh_form(device, operands):
    x, weight, bias = (torch.randn(shape).to(operands) for shape in ((2, 5, 64), (32, 64), (32,)))
    y = x.double() @ (weight / 4).double().T + bias
    expected = y / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (y + 0.044715 * y**3)))
    ours = gelu_linear(x.to(device), weight.to(device) / 4, bias.to(device))
    tolerance = 1e-4 if operands == torch.float32 else 3e-3
    torch.testing.assert_close(ours.cpu(), expected.to(operands), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("frames", "operands"), [(1, torch.float32), (50, torch.float16)])
def test_guided_euler(device, frames, operands):
    arguments = torch.randn(3, frames, 80, device=device), torch.randn(6, frames, 80).to(device, operands), 0.7, 0.15
    torch.testing.assert_close(guided_euler(*arguments), guided_euler_reference(*arguments))


@pytest.mark.parametrize(
    ("operands", "stored"), [(torch.float32,) * 2, (torch.float32, torch.float16), (torch.float16,) * 2]
)
@pytest.mark.parametrize(("frames", "heads", "dim", "capacity"), [(50, 2, 64, 400), (70, 3, 12, 90), (3, 1, 4, 5)])
def test_chunk_attention(device, operands, stored, frames, heads, dim, capacity):
    lanes, real = [3, 0, 1, 0, 4], [0, 2, 4]  # two padding rows
    counts, lengths = [frames, 1, frames // 2, 1, 2], [capacity, 0, capacity // 3, 0, 0]
    places = [*map(torch.tensor, (lanes, counts, lengths)), torch.rand(5, capacity).argsort()[:, :frames]]
    qkv, norms = torch.randn(5, frames, 3, heads, dim).to(operands), torch.randn(2, 2, dim)
    layers = torch.randn(6, 2, 2, heads, capacity, dim).to(stored)
    ours = layers.to(device, copy=True)

    expected = chunk_attention_reference(qkv, *map(tuple, norms), layers[:, 1], Chunk(*places, capacity))
    chunk = Chunk(*(place.to(device) for place in places), capacity)
    out = chunk_attention(qkv.to(device), *map(tuple, norms.to(device)), ours[:, 1], chunk)
    tolerance = 2e-5 if operands == torch.float32 else 1e-2
    torch.testing.assert_close(out.cpu()[real], expected[real], atol=tolerance, rtol=tolerance)
    assert out.isfinite().all()
    torch.testing.assert_close(ours.cpu()[1:], layers[1:])
