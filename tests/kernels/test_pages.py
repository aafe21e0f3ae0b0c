import psutil
import pytest
import torch

from antiphon.kernels import rope_write
from antiphon.kernels.pages import FP8, INT4, INT8
from antiphon.model_defs.base.memory import KvCache, Memory, PagedKV


def cache(kind, dim=64, **options):
    memory = Memory(1, torch.device("cpu"), kv_cache=kind)
    kv = PagedKV(memory, "cache", layers=3, heads=2, head_dim=dim, tokens=32, dtype=torch.bfloat16, **options)
    memory.allocate_pages()
    return kv


def test_a_new_page_makes_little_more_than_itself_resident():
    memory = Memory(8, torch.device("cpu"))
    kv = PagedKV(memory, "cache", layers=30, heads=3, head_dim=64, tokens=2048, dtype=torch.float32)
    memory.allocate_pages()
    before = psutil.Process().memory_info().rss
    kv.pages[:, :, 500] = 1
    assert psutil.Process().memory_info().rss - before < 20 * kv.page_bytes  # huge pages would make it 170 times


@pytest.mark.parametrize("dim", [64, 72])
@pytest.mark.parametrize(("kind", "error"), [(torch.float32, 0), (INT8, 0.007), (FP8, 0.03), (INT4, 0.11)])
def test_what_is_read_back_is_what_was_written(noisy_pages, kind, error, dim):
    pages, written = noisy_pages(3, 2, dim, kind)
    read = pages.read(torch.arange(48), torch.float32).transpose(0, 1)
    assert error / 2 <= (read - written).norm() / written.norm() <= error


def test_int4_keeps_small_channels_beside_a_huge_one(noisy_pages):
    pages, (keys, _) = noisy_pages(1, 1, 128, INT4)
    keys[:, :, 5] = 40
    pages.write(torch.arange(16), keys, keys)
    errors = pages.read(torch.arange(16), torch.float32)[:, 0] - keys
    assert errors.std() < 0.3  # unturned, a step would be 3 and the error 0.8


@pytest.mark.parametrize("kind", [FP8, INT8, INT4])
def test_zeros_stay_zeros_and_only_fp8_saturates(noisy_pages, kind):
    pages, _ = noisy_pages(1, 1, 32, kind)
    heads = torch.zeros(2, 1, 32)
    heads[1, 0, 3] = -1000
    pages.write(torch.arange(2), heads, heads)
    read = pages.read(torch.arange(2), torch.float32)
    assert not read[0].any()
    assert read[1].min() == pytest.approx(-448 if kind == FP8 else -1000, rel=0.07)


@pytest.mark.parametrize(
    ("kind", "dim", "head_bytes"),
    [(None, 64, 128), (None, 72, 160), ("fp8", 72, 80), ("int8", 128, 132), ("int4", 128, 68), ("int4", 72, 52)],
)
def test_a_pages_bytes_count_its_padding_and_its_scales(kind, dim, head_bytes):
    kv = cache(kind, dim)
    assert kv.page_bytes == kv.pages[:, :, 0].nbytes == 3 * 16 * kv.layers[0].token_bytes == 2 * 3 * 16 * 2 * head_bytes


def test_a_cache_that_is_not_causal_takes_int8_for_int4():
    assert [cache(KvCache.INT4, causal=causal).layers[0].dtype for causal in (True, False)] == [INT4, INT8]


@pytest.mark.parametrize("kind", KvCache)
def test_a_copied_page_has_its_scales(kind):
    kv, cells = cache(kind), torch.arange(16, 32)
    for pages in kv.layers:
        rope_write(torch.randn(16, 4 * 64), cells, pages)
    kv.pool.copies.append((1, 2))
    kv.follow()
    for pages in kv.layers:
        assert pages.read(cells, torch.float32).std() > 0.9
        assert torch.equal(pages.read(cells + 16, torch.float32), pages.read(cells, torch.float32))


def test_branches_lie_side_by_side(noisy_pages):
    qkv, cells, angles = torch.randn(3, 2, 5 * 32), torch.tensor([4, 9, 20]), torch.rand(3, 32)
    rotation, (both, _) = (angles.cos(), angles.sin()), noisy_pages(2, 4, 32, INT8)
    q = rope_write(qkv.flatten(0, 1), cells, both, rotation)
    for branch in range(2):
        alone, _ = noisy_pages(2, 2, 32, INT8)
        assert torch.equal(rope_write(qkv[:, branch].contiguous(), cells, alone, rotation), q[:, branch, None])
        assert torch.equal(alone.read(cells, q.dtype), both.read(cells, q.dtype).chunk(2, 2)[branch])
