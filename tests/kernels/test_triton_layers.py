import pytest
import torch

from antiphon.kernels import backends, paged_attention, rms_norm, rope_write, swiglu
from antiphon.kernels.activation import swiglu_reference
from antiphon.kernels.attention import paged_attention_reference
from antiphon.kernels.norm import rms_norm_reference
from antiphon.kernels.rope import FP8, rope_write_reference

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
def test_rope_write(device, dtype, heads, kv_heads, dim, rotated, normed):
    qkv = torch.randn(4, (heads + 2 * kv_heads) * dim).to(device, dtype)
    cells = torch.tensor([47, 16, 17, 30], device=device)
    angles = 6 * torch.rand(4, dim, device=device)
    rotation = (angles.cos(), angles.sin()) if rotated else None
    norms = (*torch.rand(2, dim).to(qkv), 1e-2) if normed else None
    pages = torch.randn(2, 3, 16, kv_heads, dim).to(qkv)
    expected_pages = pages.clone()
    expected = rope_write_reference(qkv, cells, *expected_pages, rotation, norms)
    assert_close(rope_write(qkv, cells, *pages, rotation, norms), expected)
    assert_close(pages, expected_pages)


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


def test_fp8_pages_saturate_and_are_read_back(device, dtype, paged):
    q, *pages, layout = paged([(1, 70), (5, 40)], 4, 2, 32, device, dtype)
    ours, expected = (torch.stack(pages).to(FP8) for _ in range(2))
    qkv, cells = torch.randn(3, 8 * 32).to(q), torch.tensor([1, 2, 7], device=device)
    qkv[0, -1], qkv[1, 4 * 32] = 1000, -1000
    assert_close(rope_write(qkv, cells, *ours), rope_write_reference(qkv, cells, *expected))
    assert expected.float().abs().max() == 448
    if device.type == "cuda":
        assert torch.equal(ours.float(), expected.float())
    else:  # the interpreter's own rounding is off by one step at times
        torch.testing.assert_close(ours.float(), expected.float(), rtol=0.5, atol=2**-6)
        assert (ours.float() == expected.float())[:, 0, [1, 2, 7]].float().mean() > 0.9
    assert_close(paged_attention(q, *expected, layout), paged_attention_reference(q, *expected, layout))
