import torch

from antiphon.kernels.codebook import codebook_sum, nearest_codes, pack_codebooks


def test_each_code_is_the_nearest_to_what_is_left():
    x, vectors = torch.randn(20, 12), torch.randn(3, 100, 12) * torch.rand(3, 100, 1)
    codes = nearest_codes(x, pack_codebooks(vectors))
    left = x
    for book, chosen in zip(vectors, codes.T, strict=True):
        assert torch.equal(chosen, (left[:, None] - book).norm(dim=2).argmin(1))
        left = left - book[chosen]
    torch.testing.assert_close(codebook_sum(codes, vectors), x - left)


def test_codes_outside_the_table_are_clamped():
    tables = torch.randn(2, 5, 4)
    assert torch.equal(codebook_sum(torch.tensor([[-1, 5]]), tables)[0], tables[0, 0] + tables[1, 4])
