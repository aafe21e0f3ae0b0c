import pytest
import torch

from antiphon.kernels import backends, paged_attention, rms_norm, rope_write, swiglu
from antiphon.kernels.activation import swiglu_reference
from antiphon.kernels.attention import paged_attention_reference
from antiphon.kernels.norm import rms_norm_reference
from antiphon.kernels.pages import FP8, INT4, INT8
from antiphon.kernels.rope import rope_write_reference

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_close(ours, expected):
    tolerance = TOLERANCE[expected.dtype]
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dim", [8, 960, 4096])
@pytest.mark.parametrize("with_residual", [False, True])
def test_rms_norm(device, dtype, dim, with_residual):
    x, residual = torch.randn(2, 5, dim).to(device, dtype)
    arguments = (x, torch.randn(dim).to(x), 1e-2, residual if with_residual else None)
    for ours, expected in zip(rms_norm(*arguments), rms_norm_reference(*arguments), strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize("width", [6, 2560, 12288])
def test_swiglu(device, dtype, width):
    gate_up = 3 * torch.randn(3, 2 * width).to(device, dtype)
    assert_close(swiglu(gate_up), swiglu_reference(gate_up))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(15, 5, 64), (32, 8, 128), (0, 6, 64), (2, 1, 12)])
@pytest.mark.parametrize(("rotated", "normed"), [(False, False), (True, False), (False, True), (True, True)])
def test_rope_write(device, dtype, noisy_pages, heads, kv_heads, dim, rotated, normed):
    qkv = torch.randn(4, (heads + 2 * kv_heads) * dim).to(device, dtype)
    cells = torch.tensor([47, 16, 17, 30], device=device)
    angles = 6 * torch.rand(4, dim, device=device)
    rotation = (angles.cos(), angles.sin()) if rotated else None
    norms = (*torch.rand(2, dim).to(qkv), 1e-2) if normed else None
    pages, _ = noisy_pages(3, kv_heads, dim, dtype, device, dtype)
    expected_pages = pages.clone()
    expected = rope_write_reference(qkv, cells, expected_pages, rotation, norms)
    assert_close(rope_write(qkv, cells, pages, rotation, norms), expected)
    assert_close(torch.stack(pages.widened(dtype)), torch.stack(expected_pages.widened(dtype)))


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "branches"), [(5, 3, 128, 1), (2, 2, 72, 2), (0, 6, 64, 1)])
@pytest.mark.parametrize(("kind", "step"), [(FP8, 1 / 8), (INT8, 1 / 127), (INT4, 2 / 15)])
def test_rope_write_to_narrow_pages(device, dtype, noisy_pages, heads, kv_heads, dim, branches, kind, step):
    qkv = torch.randn(4 * branches, (heads + 2 * kv_heads) * dim).to(device, dtype)
    qkv[0, -dim:], qkv[1, -1] = 0, 1000
    cells, angles = torch.tensor([47, 16, 17, 30], device=device), 6 * torch.rand(4, dim, device=device)
    rotation = angles.cos(), angles.sin()
    pages, _ = noisy_pages(3, branches * kv_heads, dim, kind, device, dtype)
    expected_pages = pages.clone()
    q, expected = rope_write(qkv, cells, pages, rotation), rope_write_reference(qkv, cells, expected_pages, rotation)
    assert_close(q / 8, expected / 8)  # a turned query is a sum of many channels
    ours, theirs = (torch.stack(side.widened()) for side in (pages, expected_pages))
    gaps = (ours - theirs).abs() / theirs.abs().amax(-1, keepdim=True).clamp_min(1e-9)
    assert gaps.max() < 1.1 * step
    assert (gaps[:, cells // 16, cells % 16] > 0.5 * step).float().mean() < 0.02  # values that lay between two steps


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        pytest.param([(1, 70), (1, 1)], {}, id="decode, split contexts"),
        pytest.param([(1, 70), (1, 3)], {"window": 20}, id="decode in a window"),
        pytest.param([(9, 40), (1, 17), (18, 18)], {}, id="mixed"),
        pytest.param([(9, 70), (1, 17)], {"window": 20}, id="prefill in a window"),
        pytest.param([(4, 75), (7, 3), (1, 40)], {"causal": False}, id="cross-attention"),
        pytest.param([(1, 75)], {"causal": False}, id="cross-attention, decode"),
    ],
)
def test_paged_attention(device, dtype, paged, rows, options):
    assert backends(device, dtype)["paged_attention"].startswith("vllm")
    shapes = [(15, 5, 64), (32, 8, 128)] if device.type == "cuda" else [(6, 2, 32)]
    for shape in shapes:
        arguments = paged(rows, *shape, device, dtype)
        ours, expected = paged_attention(*arguments, **options), paged_attention_reference(*arguments, **options)
        # On a GPU, vLLM's float32 products are tf32.
        tolerance = max(TOLERANCE[dtype], 1e-2 if device.type == "cuda" else 0)
        torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("rows", "options", "dim"),
    [
        pytest.param([(1, 70), (1, 3)], {"window": 20}, 64, id="decode, split contexts"),
        pytest.param([(9, 40), (1, 17), (18, 18)], {}, 72, id="mixed, padded heads"),
        pytest.param([(4, 75), (1, 3)], {"causal": False}, 32, id="cross-attention"),
    ],
)
@pytest.mark.parametrize("kind", [FP8, INT8, INT4])
def test_paged_attention_over_narrow_pages(device, dtype, paged, kind, rows, options, dim):
    arguments = paged(rows, 4, 2, dim, device, dtype, INT8 if kind == INT4 and "causal" in options else kind)
    ours, expected = paged_attention(*arguments, **options), paged_attention_reference(*arguments, **options)
    tolerance = max(TOLERANCE[dtype], 1e-2 if device.type == "cuda" else 0)
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)
