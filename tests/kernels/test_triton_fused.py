import pytest
import torch
import torch.nn.functional as F

from antiphon.kernels.chunk_attention import Chunk
from antiphon.kernels.depth_attention import depth_attention
from antiphon.kernels.feed_forward import Activation, activate, activate_reference, route, route_reference
from antiphon.kernels.normed_taps import normed_taps, normed_taps_reference
from antiphon.kernels.sandwich_norm import sandwich_norm, sandwich_norm_reference


def assert_close(ours, expected):
    tolerance = 2e-5 if ours.dtype == torch.float32 else 8 * torch.finfo(ours.dtype).eps
    torch.testing.assert_close(ours.cpu(), expected.to(ours.dtype), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("steps", "dim", "normed"), [(8, 64, True), (3, 12, False)])
def test_depth_attention_equals_causal_attention_over_all_steps(device, dtype, steps, dim, normed):
    qkv, inputs = torch.randn(steps, 2, 6 * dim).to(dtype), 3 * torch.randn(steps, 2, 40).to(dtype)
    scaled = qkv.float() * (inputs.float().square().mean(2, keepdim=True).rsqrt() if normed else 1)
    expected = F.scaled_dot_product_attention(*scaled.unflatten(2, (3, 2, dim)).permute(2, 1, 3, 0, 4), is_causal=True)
    cache = torch.full((2, steps, 2, 2, dim), torch.nan, dtype=dtype, device=device)
    for step in range(steps):
        ours = depth_attention(qkv[step].to(device), cache, step, (inputs[step].to(device), 1e-8) if normed else None)
        assert_close(ours, expected[:, :, step].flatten(1))
    with pytest.raises(ValueError, match="hold the step"):
        depth_attention(qkv[0].to(device), cache, steps)


@pytest.mark.parametrize("kind", Activation, ids=lambda kind: kind.name)
def test_activations(device, dtype, kind):
    x, inputs, shares = 3 * torch.randn(2, 2200).to(dtype), 2 * torch.randn(2, 40).to(dtype), torch.rand(2, 5)
    assert_close(activate(x.to(device), kind), activate_reference(x, kind))
    ours = activate(x.to(device), kind, gated=True, unnormed=(inputs.to(device), 0.5), shares=(shares.to(device), 210))
    assert_close(ours, activate_reference(x, kind, gated=True, unnormed=(inputs, 0.5), shares=(shares, 210)))


def test_routing(device, dtype):
    inputs = torch.randn(5, 300).to(dtype), torch.randn(24, 300) / 17, torch.randn(24) / 4 - 2
    assert_close(route(*(part.to(device) for part in inputs), 4, 2.5), route_reference(*inputs, 4, 2.5))
    tied = route(torch.zeros_like(inputs[0], device=device), inputs[1].to(device), torch.zeros(24).to(device), 4, 2.0)
    assert tied.tolist() == [[0.5] * 4 + [0] * 20] * 5


def test_sandwich_norm(device, dtype):
    (stream, branch), gains = torch.randn(2, 3, 72).to(dtype), torch.randn(2, 72)
    ours = sandwich_norm(stream.to(device), gains[0].to(device), 1e-6, (branch.to(device), gains[1].to(device)))
    for own, expected in zip(ours, sandwich_norm_reference(stream, gains[0], 1e-6, (branch, gains[1])), strict=True):
        assert_close(own, expected)


@pytest.mark.parametrize("operands", [torch.float32, torch.float16])
@pytest.mark.parametrize("mish", [False, True])
def test_normed_taps(device, mish, operands):
    (x, branch), (gain, shift, gate), edges = torch.randn(2, 3, 6, 24), torch.randn(3, 24), torch.randn(5, 2, 2, 24)
    gain[0], lanes, counts = 100, torch.tensor([3, 1, 4]), torch.tensor([6, 2, 5])
    x, branch, edges = x.to(operands) if mish else x, branch.to(operands), edges.to(operands)

    def run(function, where):
        own, gated = edges.to(where, copy=True), None if mish else (gate.to(where), branch.to(where))
        chunk, affine = Chunk(lanes.to(where), counts.to(where), lanes, lanes, 0), (gain.to(where), shift.to(where))
        return *function(x.to(where), affine, 1e-6, own[:, 1], chunk, gated, mish), own

    for ours, expected in zip(run(normed_taps, device), run(normed_taps_reference, "cpu"), strict=True):
        assert_close(ours, expected)
