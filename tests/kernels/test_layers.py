import subprocess
import sys

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from antiphon.kernels import Pages, backends, paged_attention, rms_norm, rope_write, swiglu
from antiphon.kernels.attention import paged_attention_reference
from antiphon.kernels.norm import rms_norm_reference


def llama_norm(x, weight, eps):
    norm = LlamaRMSNorm(len(weight), eps)
    norm.weight.data = weight
    return norm(x).detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_rounds_as_llama_does(dtype):
    x, residual, weight = torch.randn(7, 960).to(dtype), torch.randn(7, 960).to(dtype), torch.randn(960).to(dtype)
    normed, summed = rms_norm(x, weight, 1e-2, residual)
    assert torch.equal(summed, x + residual)
    torch.testing.assert_close(normed, llama_norm(x + residual, weight, 1e-2), atol=1e-6, rtol=1e-6)
    assert rms_norm(x, weight, 1e-2)[1] is x


def test_swiglu_gates_with_the_first_half():
    gate, up = torch.randn(2, 3, 10)
    torch.testing.assert_close(swiglu(torch.cat((gate, up), 1)), gate / (1 + (-gate).exp()) * up)


@pytest.mark.parametrize("heads", [15, 0])
@pytest.mark.parametrize(("rotated", "normed"), [(False, False), (True, False), (True, True)])
def test_rope_write_matches_llama_and_touches_only_its_cells(heads, rotated, normed):
    q, k, v = torch.randn(3, heads, 64), torch.randn(3, 5, 64), torch.randn(3, 5, 64)
    qkv, cells, pages = torch.cat((q, k, v), 1).flatten(1), torch.tensor([9, 4, 5]), torch.randn(2, 3, 4, 5, 64)
    rotation = norms = None
    if normed:
        norms = (torch.randn(64), torch.randn(64), 1e-2)
        q, k = llama_norm(q, norms[0], 1e-2), llama_norm(k, norms[1], 1e-2)
    if rotated:
        angles = 6 * torch.rand(3, 32)
        rotation = (angles.cos().repeat(1, 2), torch.cat((-angles.sin(), angles.sin()), 1))
        q, k = apply_rotary_pos_emb(q, k, rotation[0], angles.sin().repeat(1, 2))
    expected = pages.clone()
    expected[:, cells // 4, cells % 4] = torch.stack((k, v))
    torch.testing.assert_close(rope_write(qkv, cells, Pages(*pages, 64), rotation, norms), q)
    torch.testing.assert_close(pages, expected)


def glue(x, weight, pages):
    normed, _ = rms_norm(x, weight, 1e-5, x)
    rotation, norms = (x[:, :64], x[:, 64:128]), (weight[:64], weight[64:128], 1e-6)
    return rope_write(swiglu(normed), torch.zeros_like(x[:, 0], dtype=torch.int64), Pages(*pages, 64), rotation, norms)


def test_a_row_is_bitwise_the_same_alone():
    x, weight, pages = torch.randn(8, 3200), torch.randn(3200), torch.zeros(2, 1, 4, 5, 64)
    assert torch.equal(glue(x, weight, pages), torch.cat([glue(row, weight, pages) for row in x.split(1)]))


def test_meta_tensors():
    with torch.device("meta"):
        assert glue(torch.empty(8, 3200), torch.empty(3200), torch.empty(2, 1, 4, 5, 64)).shape == (8, 15, 64)


def test_the_cpu_runs_torch():
    assert set(backends(torch.device("cpu"), torch.float32).values()) == {"torch"}


def test_the_package_works_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch
from antiphon import kernels
assert kernels.swiglu(torch.ones(1, 4)).shape == (1, 2)
print(kernels.backends("cuda", torch.bfloat16)["sample"])
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True).startswith("missing: Triton")


def test_numpys_forms_are_the_references_and_a_row_is_bitwise_the_same_alone(paged):
    x, residual, weight = torch.randn(5, 960), torch.randn(5, 960), torch.randn(960)
    normed, _ = rms_norm(x, weight, 1e-5, residual)
    torch.testing.assert_close(normed, rms_norm_reference(x, weight, 1e-5, residual)[0])
    assert torch.equal(normed[3:4], rms_norm(x[3:4], weight, 1e-5, residual[3:4])[0])
    arguments = paged([(1, 40), (1, 1400), (3, 9)], 15, 5, 64)
    torch.testing.assert_close(paged_attention(*arguments), paged_attention_reference(*arguments))
