"""What tests/support/interpreter.py adds to Triton's interpreter."""

import pytest
import torch

from antiphon.kernels.support.triton_api import jit, tl

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a card needs no interpreter")


@jit()
def _squares(x_ptr: tl.tensor, out_ptr: tl.tensor):
    x = tl.load(x_ptr + tl.arange(0, 256))
    tl.store(out_ptr + tl.arange(0, 256), -x * x)


@jit()
def _racing(out_ptr: tl.tensor):
    tl.store(out_ptr, tl.program_id(0) * 10 + tl.program_id(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_floats_round_as_torchs_do(dtype):
    x, out = torch.randn(256).bfloat16(), torch.empty(256, dtype=dtype)
    _squares[(1,)](x, out)
    assert torch.equal(out.float(), (-x * x).to(dtype).float())


def test_programs_that_race_give_another_result_backwards(request):
    out = torch.empty(1, dtype=torch.int32)
    _racing[(3, 2)](out)
    assert out == (0 if request.config.option.backwards else 21)
