import pytest
import torch

from antiphon.kernels.ring_attention import RingStep, ring_attention


def rotated(x, angles):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack(
        (even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()), -1
    ).flatten(-2)


@pytest.mark.parametrize(("steps", "capacity", "span"), [(2, 10, 10), (2, 10, 9), (3, 7, 7), (1, 4, 1)])
def test_streamed_equals_textbook_attention_over_a_stale_ring(steps, capacity, span):
    qkv, angles = torch.randn(24, 3, 2, 8), torch.randn(24, 4)
    q, k, v = rotated(qkv[:, 0], angles[:, None]), rotated(qkv[:, 1], angles[:, None]), qkv[:, 2]
    ring, turns = torch.full((3, capacity, 2, 2, 8), torch.nan), torch.polar(torch.ones(4), angles)
    for start in range(0, 24, steps):
        new = slice(start, start + steps)
        step = RingStep(torch.tensor([2]), torch.tensor([start]), turns[None, new], capacity, span)
        for position, ours in enumerate(ring_attention(qkv[None, new], ring, step)[0], start):
            seen = slice(max(start + steps - span, 0), position + 1)
            weights = (torch.einsum("hd,khd->hk", q[position], k[seen]) / 8**0.5).softmax(1)
            torch.testing.assert_close(ours, torch.einsum("hk,khd->hd", weights, v[seen]).flatten())
    assert ring[:2].isnan().all()


def test_a_span_beyond_the_ring_is_refused():
    step = RingStep(torch.tensor([1]), torch.tensor([0]), torch.ones(1, 2, 4, dtype=torch.complex64), 10, 11)
    with pytest.raises(ValueError, match="hold the span"):
        ring_attention(torch.zeros(1, 2, 3, 2, 8), torch.zeros(2, 10, 2, 2, 8), step)
