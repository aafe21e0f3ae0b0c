import pytest
import torch

from antiphon.kernels.linear import Linear, int8_available

pytestmark = pytest.mark.skipif(not int8_available(), reason="int8 needs fbgemm, which is for x86 alone")


@pytest.fixture
def operands():
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in ((9, 320), (200, 320), (200,)))
    return x * torch.logspace(-3, 3, 9)[:, None], weight, bias


def test_int8_is_close_to_float_in_every_row(operands):
    x, weight, bias = operands
    exact = x @ weight.T + bias
    assert ((Linear(weight, bias, int8=True)(x) - exact).norm(dim=1) < 0.03 * exact.norm(dim=1)).all()


def test_an_int8_row_is_bitwise_the_same_alone(operands):
    x, weight, bias = operands
    linear = Linear(weight, bias, int8=True)
    assert torch.equal(linear(x), torch.cat([linear(row[None]) for row in x]))


def test_the_largest_products_do_not_saturate_and_zeros_stay_zero():
    linear = Linear(torch.ones(16, 64), int8=True)
    x = torch.tensor([1.0, -1.0, 0.0])[:, None].expand(3, 64)
    torch.testing.assert_close(linear(x), 64 * x[:, :16])
