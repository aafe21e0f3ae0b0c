import pkgutil
from importlib import import_module

import pytest
import torch

from antiphon import kernels
from antiphon.kernels.codebook import (
    codebook_sum,
    codebook_sum_reference,
    nearest_codes,
    nearest_codes_reference,
    pack_codebooks,
)
from antiphon.kernels.ring_attention import RingStep, ring_attention, ring_attention_reference
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.codecs.mimi.codec import FRAME_SAMPLES, Mimi


@pytest.mark.parametrize(
    ("steps", "heads", "dim", "capacity", "span"), [(2, 2, 64, 250, 250), (2, 1, 64, 250, 249), (3, 2, 6, 7, 5)]
)
@pytest.mark.parametrize(("stored", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 2e-3)])
def test_ring_attention(device, stored, tolerance, steps, heads, dim, capacity, span):
    slots, starts = torch.tensor([3, 1, 5, 2, 0, 0]), torch.tensor([0, 4, capacity - 2, 90_001, 0, 0])
    qkv, ring = torch.randn(6, steps, 3, heads, dim).to(stored), torch.randn(6, capacity, 2, heads, dim).to(stored)
    for slot, start in zip(slots, starts, strict=True):
        ring[slot, start:] = torch.nan
    parts = slots, starts, torch.polar(torch.ones(1), torch.randn(6, steps, dim // 2))
    on_device = ring.to(device, copy=True)
    expected = ring_attention_reference(qkv, ring, RingStep(*parts, capacity, span))
    ours = ring_attention(qkv.to(device), on_device, RingStep(*(part.to(device) for part in parts), capacity, span))
    torch.testing.assert_close(ours.cpu()[:4], expected[:4], atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(on_device.cpu()[1:], ring[1:], equal_nan=True)
    assert ours.isfinite().all()


@pytest.mark.parametrize(("rows", "count", "size", "dim"), [(4, 1, 2048, 256), (19, 3, 150, 12)])
def test_codebooks(device, rows, count, size, dim):
    x, vectors = torch.randn(rows, 2 * dim)[:, dim:], torch.randn(count, size, dim)
    vectors[0, [9, 11, size - 1]] = x[0]  # a tie within a block, and across blocks
    x[1, 0] = torch.nan
    expected = nearest_codes_reference(x, pack_codebooks(vectors))
    ours = nearest_codes(x.to(device), pack_codebooks(vectors.to(device))).cpu()
    assert ours[0, 0] == 9
    assert torch.equal(ours[2:], expected[2:])
    assert 0 <= ours.min() <= ours.max() < size

    ours[0], ours[1] = -1, size
    summed = codebook_sum(ours.to(device), vectors.to(device))
    torch.testing.assert_close(summed.cpu(), codebook_sum_reference(ours, vectors))


@pytest.mark.full
def test_the_whole_codec_agrees_with_torch(device, monkeypatch):
    """Past the wrap of the tiny window, beside a padding row."""
    audio = torch.randn(7, 2, FRAME_SAMPLES) * 0.3

    def run(device):
        mimi, slots = Mimi("tiny", Memory(2, device), hidden_keys=1), torch.tensor([2, 0], device=device)
        codes = [mimi.encode(slots, frame.to(device)) for frame in audio]
        samples = torch.stack([mimi.decode(slots, frame)[0] for frame in codes])
        return torch.stack(codes)[:, 0].cpu(), samples.cpu(), mimi.encode_clip(audio[:, 0].flatten()).cpu()

    ours = run(device)
    for found in pkgutil.iter_modules(kernels.__path__):
        if hasattr(module := import_module(f"antiphon.kernels.{found.name}"), "use_triton"):
            monkeypatch.setattr(module, "use_triton", lambda _: False)
    torch.testing.assert_close(ours, run(torch.device("cpu")), atol=1e-4, rtol=0)
