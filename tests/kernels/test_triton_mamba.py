import pytest
import torch

from antiphon.kernels.mamba import MambaWeights, Rows, mamba, mamba_reference


@pytest.mark.parametrize("counts", [(1, 1, 1, 1), (2, 6, 1, 1)], ids=["a step", "prefill"])
@pytest.mark.parametrize(("heads", "dim", "groups", "size", "taps"), [(4, 24, 2, 20, 4), (2, 80, 1, 128, 3)])
def test_mamba(device, dtype, counts, heads, dim, groups, size, taps):
    if device.type == "cuda":
        heads, groups, counts = 32 * heads, 4 * groups, tuple(count**3 for count in counts)
    inner, slots, before = heads * dim, [3, 1, 0, 0], [9, 0, 0, 0]  # an old row, a new one, and two of padding
    channels = inner + 2 * groups * size
    parts = torch.randn(taps, channels) / 2, torch.randn(channels), -8 * torch.rand(heads), torch.randn(heads) * 3 - 3
    weights = MambaWeights(*(t.to(device) for t in (*parts, torch.randn(heads), torch.randn(inner))), groups, 1e-5)
    positions = [start + n for start, count in zip(before, counts, strict=True) for n in range(count)]
    whose = torch.tensor(slots), torch.tensor((0, *counts)).cumsum(0).int(), torch.tensor(positions)
    rows = Rows(*(tensor.to(device) for tensor in whose), counts)
    projected = torch.randn(len(positions), inner + channels + heads).to(device, dtype)
    start = torch.randn(4, 2, taps - 1, channels).to(device, dtype), torch.randn(4, 2, heads, dim, size).to(device)
    for tensor in start:
        tensor[0], tensor[1, 1] = 0, torch.nan  # what the last caller left is never read

    results = []
    for function in (mamba, mamba_reference):
        tails, state = (tensor.clone() for tensor in start)
        results.append((function(projected, weights, tails[:, 1], state[:, 1], rows), tails, state))
        assert not state[0].any()
        assert torch.equal(state[2], start[1][2])
        assert not torch.equal(state[3], start[1][3])
    for ours, expected in zip(*results, strict=True):
        tolerance = 1e-4 if ours.dtype == torch.float32 else 2e-2
        torch.testing.assert_close(ours, expected, rtol=tolerance, atol=tolerance)
