import pytest
import torch

from antiphon.kernels.conformer import (
    gated_conv,
    gated_conv_reference,
    relative_attention,
    relative_attention_reference,
)


def compare(device, kernel, reference, x, cell, cells, *weights):
    """Rows at their start, about to wrap and long past it, then padding. The ring is one layer of a slot's two."""
    slots, frames = torch.tensor([3, 1, 5, 2, 4, 0, 0]), torch.tensor([0, 1, cells - 1, cells, 90_001, 0, 0])
    tolerance = 2e-5 if x.dtype == torch.float32 else 4 * torch.finfo(x.dtype).eps
    rings = torch.randn(6, 2, cells, *cell).to(x.dtype)
    on_device = rings.to(device, copy=True)
    expected = reference(x, rings[:, 1], slots, frames, *weights)
    ours = kernel(x.to(device), on_device[:, 1], *(part.to(device) for part in (slots, frames, *weights)))
    torch.testing.assert_close(ours.cpu()[:5], expected[:5], atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(on_device.cpu()[1:], rings[1:], atol=tolerance, rtol=tolerance)
    assert ours.isfinite().all()


@pytest.mark.parametrize(("cells", "heads", "dim"), [(71, 2, 128), (6, 3, 20)])
def test_relative_attention(device, dtype, cells, heads, dim):
    qkv, weights = torch.randn(7, 3 * heads * dim).to(dtype), (torch.randn(size, heads, dim) for size in (cells, 2))
    compare(device, relative_attention, relative_attention_reference, qkv, (2, heads, dim), cells, *weights)


@pytest.mark.parametrize(("cells", "channels"), [(9, 1024), (3, 40)])
def test_gated_conv(device, dtype, cells, channels):
    x, weights = torch.randn(7, 2 * channels).to(dtype), (torch.randn(size, channels) for size in (cells, 2))
    compare(device, gated_conv, gated_conv_reference, x, (channels,), cells, *weights)
