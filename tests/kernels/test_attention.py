import sys
from types import SimpleNamespace

import pytest
import torch

from antiphon.kernels import PageLayout, attention, backends, paged_attention
from antiphon.kernels.pages import FP8, INT4, INT8

MIXED = [(1, 70), (9, 40), (1, 1), (18, 18)]


def textbook(q, pages, layout, causal=True, window=0):
    """One query at a time, over just the keys it may see, with the model's own channels."""
    outs, q = [], q @ torch.linalg.pinv(pages.turn(torch.eye(pages.dim)))
    for row, own in enumerate(q.split(layout.queries)):
        length, group = int(layout.lengths[row]), q.shape[1] // pages.keys.shape[2]
        cells = (16 * layout.table[row, :, None] + torch.arange(16)).flatten()
        k, v = pages.read(cells, q.dtype).repeat_interleave(group, 2).unbind(1)
        for i, query in enumerate(own):
            end = length - len(own) + i + 1 if causal else length
            seen = slice(max(end - window, 0) if window else 0, end)
            weights = ((k[seen] * query).sum(-1, keepdim=True) / q.shape[2] ** 0.5).softmax(0)
            outs.append((weights * v[seen]).sum(0))
    return torch.stack(outs)


@pytest.mark.parametrize("options", [{}, {"window": 20}, {"window": 1}, {"causal": False}])
@pytest.mark.parametrize("shape", [(15, 5, 64), (6, 6, 8)])
def test_matches_the_textbook(paged, shape, options):
    arguments = paged(MIXED, *shape)
    torch.testing.assert_close(paged_attention(*arguments, **options), textbook(*arguments, **options))


@pytest.mark.parametrize("dim", [64, 72])
@pytest.mark.parametrize("kind", [FP8, INT8, INT4])
def test_narrow_pages_match_the_textbook(paged, kind, dim):
    arguments = paged(MIXED, 4, 2, dim, kind=kind)
    torch.testing.assert_close(paged_attention(*arguments, window=20), textbook(*arguments, window=20))


def test_one_layout_serves_layers_with_different_masks(paged):
    arguments = paged(MIXED, 4, 2, 8)
    for options in ({}, {"window": 5}, {"causal": False}, {}):
        torch.testing.assert_close(paged_attention(*arguments, **options), textbook(*arguments, **options))


@pytest.mark.parametrize("rows", [[(1, 300), (1, 1280), (1, 900), (1, 5)], [(7, 300), (1, 1280), (40, 40)]])
def test_a_row_is_bitwise_the_same_alone(paged, rows):
    q, pages, layout = paged(rows, 15, 5, 64)
    together = paged_attention(q, pages, layout).split(layout.queries)
    for row, (own, (queries, length)) in enumerate(zip(q.split(layout.queries), rows, strict=True)):
        table, starts = layout.table[row, None, : -(-length // 16)], torch.tensor([0, queries], dtype=torch.int32)
        alone = PageLayout(table, layout.lengths[row, None], starts, (queries,))
        assert torch.equal(paged_attention(own, pages, alone), together[row])


def test_a_padding_row_with_no_keys_stays_finite(paged):
    assert paged_attention(*paged([(1, 0), (1, 9)], 4, 2, 8)).isfinite().all()


def test_meta_tensors(paged):
    assert paged_attention(*paged(MIXED, 15, 5, 64, "meta"), window=20).shape == (29, 15, 64)


def test_a_window_and_int4_pages_need_causal_attention(paged):
    with pytest.raises(ValueError, match="causal"):
        paged_attention(*paged(MIXED, 4, 2, 8, kind=INT4), causal=False)
    with pytest.raises(ValueError, match="causal"):
        paged_attention(*paged(MIXED, 4, 2, 8), causal=False, window=4)


def test_missing_vllm_is_an_error_that_names_the_extra(paged, monkeypatch):
    monkeypatch.setattr(attention, "use_triton", lambda _: True)
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.ops", None)
    with pytest.raises(ImportError, match=r"antiphon\[cuda\]"):
        paged_attention(*paged(MIXED, 4, 2, 8))
    assert backends("cuda", torch.float32)["paged_attention"].startswith("missing: ")


@pytest.mark.parametrize(
    ("major", "built", "expected"),
    [(9, {2, 3, 4}, 3), (10, {2, 4}, 4), (10, {2}, 2), (8, {2}, 2), (7, set(), None)],
)
def test_the_flash_attention_version_follows_the_card(monkeypatch, major, built, expected):
    flash = SimpleNamespace(is_fa_version_supported=built.__contains__)
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", flash)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    uncached = attention.flash_version.__wrapped__
    assert uncached(torch.device("cuda"), torch.bfloat16) == expected
    assert uncached(torch.device("cuda"), torch.float32) is None
