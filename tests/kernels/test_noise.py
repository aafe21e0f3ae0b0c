import pytest
import torch

from antiphon.kernels import noise_key, normal, uniform
from antiphon.kernels.noise import _bits

INDEX = torch.arange(20_000)
ROWS = torch.arange(64)


@pytest.mark.parametrize(
    ("keys", "counters"),
    [
        pytest.param(noise_key(ROWS, 1), 0 * ROWS, id="neighbouring seeds"),
        pytest.param(noise_key(torch.tensor([0] + [1 << bit for bit in range(63)]), 0), 0 * ROWS, id="each seed bit"),
        pytest.param(0 * ROWS, ROWS, id="neighbouring counters"),
        pytest.param(ROWS // 8, ROWS % 8, id="seeds and counters"),
        pytest.param(torch.cat([noise_key(ROWS[:8], stream) for stream in range(8)]), 0 * ROWS, id="streams"),
    ],
)
def test_rows_are_uncorrelated_even_when_shifted(keys, counters):
    values = normal(keys, counters, INDEX)
    correlation = torch.cat((values[:, 1:], values[:, :-1])).corrcoef().fill_diagonal_(0)
    assert correlation.abs().max() < 5 / len(INDEX) ** 0.5


@pytest.mark.parametrize("axis", [0, 1])
def test_neighbouring_pairs_are_uniform(axis):
    cells = (uniform(0 * ROWS, ROWS, INDEX) * 32).long().movedim(axis, 0)
    counts = (cells[::2] * 32 + cells[1::2]).flatten().bincount().float()
    chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(chi_squared - 1023) < 4 * (2 * 1023) ** 0.5


def test_normal_has_normal_moments():
    values = normal(ROWS, ROWS, INDEX).double()
    assert [float((values**power).mean()) for power in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.03)


def test_a_value_depends_only_on_key_counter_and_index():
    index = torch.randint(len(INDEX), (3, 37))
    assert torch.equal(normal(ROWS[5:8], ROWS[1:4], index), normal(ROWS[4:], ROWS[:-4], INDEX)[1:4].gather(1, index))


def test_the_extreme_values_are_inside_the_interval(monkeypatch):
    monkeypatch.setattr("antiphon.kernels.noise._bits", lambda *_: torch.tensor([[-(2**22), 2**22 - 1]]).numpy())
    assert uniform(ROWS[:1], ROWS[:1], ROWS[:2]).tolist() == [[2**-24, 1 - 2**-24]]
    assert normal(ROWS[:1], ROWS[:1], ROWS[:2]).abs().max() < 5.3


def test_torch_and_numpy_give_the_same_bits():
    arguments = (*torch.randint(2**63 - 1, (2, 5)), INDEX)
    assert torch.equal(_bits(*arguments), torch.from_numpy(_bits(*(tensor.numpy() for tensor in arguments))))


def test_meta_tensors():
    rows = ROWS.to("meta")
    assert normal(noise_key(rows, 3), rows, INDEX.to("meta")).shape == (64, 20_000)
