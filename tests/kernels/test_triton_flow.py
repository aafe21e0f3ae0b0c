import pytest
import torch

from antiphon.kernels import flow


@pytest.mark.parametrize("dim", [512, 24])
@pytest.mark.parametrize("with_branch", [False, True])
def test_modulated_norm(device, dim, with_branch):
    x, branch = torch.randn(2, 3, 5, dim, device=device) + 3
    gain, shift, gate = torch.randn(3, dim, device=device)
    arguments = x, (gain, shift), 0.01, (gate, branch) if with_branch else None
    expected = flow.modulated_norm_reference(*arguments)
    torch.testing.assert_close(flow.modulated_norm(*arguments), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("frames", [1, 50])
def test_guided_euler(device, frames):
    arguments = torch.randn(3, frames, 80, device=device), torch.randn(6, frames, 80, device=device), 0.7, 0.15
    torch.testing.assert_close(flow.guided_euler(*arguments), flow.guided_euler_reference(*arguments))


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
@pytest.mark.parametrize(("frames", "heads", "dim", "capacity"), [(50, 2, 64, 400), (70, 3, 12, 90), (3, 1, 4, 5)])
def test_chunk_attention(device, stored, frames, heads, dim, capacity):
    lanes, real = [3, 0, 1, 0, 4], [0, 2, 4]  # two padding rows
    counts, lengths = [frames, 1, frames // 2, 1, 2], [capacity, 0, capacity // 3, 0, 0]
    places = [*map(torch.tensor, (lanes, counts, lengths)), torch.rand(5, capacity).argsort()[:, :frames]]
    qkv, norms = torch.randn(5, frames, 3, heads, dim), torch.randn(2, 2, dim)
    layers = torch.randn(6, 2, 2, heads, capacity, dim).to(stored)
    ours = layers.to(device, copy=True)

    expected = flow.chunk_attention_reference(qkv, *map(tuple, norms), layers[:, 1], flow.Chunk(*places, capacity))
    chunk = flow.Chunk(*(place.to(device) for place in places), capacity)
    out = flow.chunk_attention(qkv.to(device), *map(tuple, norms.to(device)), ours[:, 1], chunk)
    torch.testing.assert_close(out.cpu()[real], expected[real], atol=2e-5, rtol=2e-5)
    assert out.isfinite().all()
    torch.testing.assert_close(ours.cpu()[1:], layers[1:])
