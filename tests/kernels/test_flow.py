import pytest
import torch
import torch.nn.functional as F

from antiphon.kernels.chunk_attention import Chunk, chunk_attention
from antiphon.kernels.guided_euler import guided_euler
from antiphon.kernels.modulated_norm import modulated_norm


def test_modulated_norm_adds_the_gated_branch_first():
    x, branch = torch.randn(2, 3, 5, 24)
    gain, shift, gate = torch.randn(3, 24)
    for gated, expected in ((None, x), ((gate, branch), x + gate * branch)):
        normed, summed = modulated_norm(x, (gain, shift), 0.1, gated)
        centred = expected - expected.mean(2, keepdim=True)
        torch.testing.assert_close(summed, expected)
        torch.testing.assert_close(
            normed, centred / (centred.square().mean(2, keepdim=True) + 0.1).sqrt() * gain + shift
        )


def test_guided_euler_leans_away_from_the_unconditional_velocity():
    x, conditional, unconditional = torch.randn(3, 4, 5, 8)
    velocities = torch.stack((conditional, unconditional), 1).flatten(0, 1)
    expected = x + 0.25 * (1.7 * conditional - 0.7 * unconditional)
    torch.testing.assert_close(guided_euler(x, velocities, 0.7, 0.25), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_chunk_attention_sees_its_lane_and_its_frames_and_stores_only_those(dtype):
    lanes, counts, lengths = [3, 1, 2], [6, 1, 4], [10, 7, 0]
    qkv, cache = torch.randn(3, 6, 3, 2, 8), torch.randn(4, 2, 2, 10, 8).to(dtype)
    q_norm, k_norm = torch.randn(2, 2, 8)
    cells, expected_cache = torch.rand(3, 10).argsort()[:, :6], cache.clone()
    chunk = Chunk(*map(torch.tensor, (lanes, counts, lengths)), cells, 10)
    out = chunk_attention(qkv, tuple(q_norm), tuple(k_norm), cache, chunk)

    for row, (lane, count, length) in enumerate(zip(lanes, counts, lengths, strict=True)):
        q, k, v = qkv[row, :count].permute(1, 2, 0, 3)
        q, fresh = F.layer_norm(q, [8], *q_norm), torch.stack((F.layer_norm(k, [8], *k_norm), v))
        keys, values = torch.cat((fresh, expected_cache[lane, :, :, :length]), 2)
        expected = (q @ keys.mT / 8**0.5).softmax(2) @ values
        torch.testing.assert_close(out[row, :count], expected.transpose(0, 1).flatten(1))
        expected_cache[lane, :, :, cells[row, :count]] = fresh.to(dtype)
    torch.testing.assert_close(cache, expected_cache)
