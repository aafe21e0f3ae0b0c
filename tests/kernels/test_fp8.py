import pytest
import torch

import antiphon
from antiphon.engine import devices
from antiphon.engine.sizing import held_storages
from antiphon.kernels.fp8 import Fp8Rows, fp8_product, to_fp8
from antiphon.kernels.linear import Linear
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.registry import find_model


def test_each_row_of_either_side_keeps_its_own_accuracy():
    weight, x = (torch.randn(rows, 256) * torch.logspace(-4, 4, rows)[:, None] for rows in (64, 9))
    sizes = x.norm(dim=1)[:, None] * weight.norm(dim=1) / 16
    errors = (Linear(weight.bfloat16(), fp8=True)(x.bfloat16()) - x @ weight.T) / sizes
    assert 0.02 < errors.std() < 0.045
    assert errors.abs().max() < 0.2


def test_a_row_of_zeros_gives_the_bias():
    bias = torch.randn(16).bfloat16()
    assert torch.equal(Linear(torch.randn(16, 32), bias, fp8=True)(torch.zeros(1, 32))[0], bias)


def test_the_reference_equals_torchs_own_product():
    x, weight, bias = to_fp8(torch.randn(5, 64)), to_fp8(torch.randn(32, 64)), torch.randn(32).bfloat16()
    one = torch.ones(1)  # on a CPU it takes only one scale for each side
    plain = torch._scaled_mm(x.values, weight.values.T, one, one, out_dtype=torch.float32)
    torch.testing.assert_close(fp8_product(x, weight, bias), (plain * x.scales * weight.scales.T + bias).bfloat16())


@pytest.mark.parametrize("rows", [1, 5])
def test_the_call_passes_torchs_checks_of_layouts_and_scales(rows):
    """A meta tensor is checked as one on CUDA."""
    x, weight, odd = (Fp8Rows.empty(count, 64, torch.device("meta")) for count in (rows, 32, 24))
    assert fp8_product(x, weight, None).shape == (rows, 32)
    with pytest.raises(RuntimeError, match="divisible by 16"):
        fp8_product(x, odd, None)


def test_only_large_matrices_that_16_divides_are_in_fp8():
    weights = Weights("random", None, torch.device("meta"), Precision.FP8)
    shapes = [(2048, 2048), (2048, 1024), (2056, 2048)]
    assert [weights.layer_linear(weights.get("w", *shape)).fp8 for shape in shapes] == [True, False, False]


@pytest.mark.parametrize("model", ["personaplex", "minicpm-o", "voicechat"])
def test_a_large_model_keeps_no_bfloat16_copy(model):
    def gigabytes(precision):
        setup = Setup("random", precision, antiphon.Limits(sessions=1), Memory(1, torch.device("meta")))
        return sum(storage.nbytes() for storage in held_storages(find_model(model)(setup)).values()) / 1e9

    assert gigabytes(Precision.BFLOAT16) - gigabytes(Precision.FP8) > 6.5


def test_it_is_refused_where_it_cannot_run(monkeypatch):
    with pytest.raises(antiphon.Unsupported, match="'fp8' is not supported on this cpu"):
        antiphon.Runtime("moshi", device="cpu", precision="fp8")
    cuda = torch.device("cuda")
    monkeypatch.setattr(devices, "architecture", lambda _: 80)
    with pytest.raises(antiphon.Unsupported, match="needs an Ada, Hopper or Blackwell card"):
        devices.check_backends(cuda, devices.choose_precision("fp8", cuda), False)
