import pytest
import torch

from antiphon.kernels.feed_forward import Activation, activate_to_fp8, activate_to_fp8_reference
from antiphon.kernels.fp8 import fp8_product, fp8_product_reference, to_fp8, to_fp8_reference
from antiphon.kernels.norm import rms_norm, rms_norm_reference
from antiphon.kernels.sandwich_norm import sandwich_norm, sandwich_norm_reference


def rows(device, width):
    """Of very different sizes, and one of zeros."""
    return (torch.randn(4, width) * torch.tensor([[0], [0.01], [1], [30]])).to(device, torch.bfloat16)


def assert_same(ours, expected):
    """But for the few values that lie between two steps."""
    torch.testing.assert_close(ours.scales, expected.scales, rtol=0.01, atol=0)
    torch.testing.assert_close(ours.values.float(), expected.values.float(), rtol=0.13, atol=2**-8)
    assert (ours.values.float() != expected.values.float()).float().mean() < 0.05


@pytest.mark.parametrize("width", [48, 4096])
def test_to_fp8(device, width):
    x = rows(device, width)
    assert_same(to_fp8(x), to_fp8_reference(x))


def test_the_norms(device):
    x, other, (weight, gain) = rows(device, 1152), rows(device, 1152), torch.randn(2, 1152, device=device)
    for kernel, reference, last in (
        (rms_norm, rms_norm_reference, other),
        (sandwich_norm, sandwich_norm_reference, (other, gain)),
    ):
        ours, expected = kernel(x, weight, 1e-6, last, True), reference(x, weight, 1e-6, last, True)
        assert_same(ours[0], expected[0])
        torch.testing.assert_close(ours[1], expected[1])


@pytest.mark.parametrize(("kind", "gated"), list(zip(Activation, (True, True, False), strict=True)))
def test_the_activations(device, kind, gated):
    x = rows(device, 2 * 4608)
    assert_same(activate_to_fp8(x, kind, gated=gated), activate_to_fp8_reference(x, kind, gated=gated))


@pytest.mark.parametrize("count", [1, 37])
def test_the_product(device, count):
    if device.type != "cuda":
        pytest.skip("torch has a product with scales by row only on a card")
    x, weight, bias = (torch.randn(size, 4096).to(device, torch.bfloat16) for size in (count, 4096, 1))
    arguments = to_fp8(x), to_fp8(weight / 64), bias[0]
    torch.testing.assert_close(fp8_product(*arguments), fp8_product_reference(*arguments), rtol=0.02, atol=0.02)
