import pytest
import torch

from antiphon.kernels import sample, uniform
from antiphon.kernels.noise import noise_origin, uniform_at
from antiphon.kernels.sampling import Penalty, sample_reference
from antiphon.kernels.support.triton_api import jit, tl

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities

SETTINGS = torch.tensor(
    [
        [0.0, 0, 0.0, 0.0],
        [0.0, 0, 1.0, 1.5],
        [0.8, 50, 1.0, 1.0],
        [1.5, 250, 0.8, 1.2],
        [1.0, 0, 0.5, 1.0],
        [1.0, 0, 1.0, 2.0],
        [5.0, 1, 1.0, 1.0],
        [9.0, 3, 0.6, 0.7],
        [2.0, 0, 0.0, 1.0],
        [4.0, 600, 0.95, 1.0],
        [1.0, 10**6, 0.9, 1.0],
    ]
)


def assert_same_tokens(device, logits, slots, history=None, banned=None, settings=SETTINGS, rule=Penalty.ONCE):
    keys, counters = torch.randint(2**63 - 1, (2, len(slots)))
    tensors = (slots, settings, keys, counters)
    options = {name: value for name, value in (("history", history), ("banned", banned)) if value is not None}
    expected = sample_reference(logits.clone(), *tensors, rule=rule, **options)
    options = {name: value.to(device) for name, value in options.items()}
    ours = sample(logits.to(device, copy=True), *(tensor.to(device) for tensor in tensors), rule=rule, **options)
    assert ours.tolist() == expected.tolist()


@jit()
def _fill_uniform(keys_ptr, counters_ptr, out_ptr, WIDTH: tl.constexpr):
    row, index = tl.program_id(0), tl.arange(0, WIDTH)
    origin = noise_origin(tl.load(keys_ptr + row), tl.load(counters_ptr + row))
    tl.store(out_ptr + row * WIDTH + index, uniform_at(origin, index))


def test_noise_has_the_same_bits(device):
    keys, counters = torch.tensor([[0, 2**63 - 1, 2**40 + 5], [0, 7, 2**62]])
    ours = torch.empty(3, 1024, device=device)
    _fill_uniform[(3,)](keys.to(device), counters.to(device), ours, 1024)
    assert torch.equal(ours.cpu(), uniform(keys, counters, torch.arange(1024)))


@pytest.mark.parametrize("vocab", [5, 1000, 4100])
def test_every_setting(device, dtype, vocab):
    slots = torch.arange(len(SETTINGS)).flip(0).repeat(12 if device.type == "cuda" else 1)
    logits = (2 * torch.randn(len(slots), vocab)).to(dtype)
    best = logits[: len(SETTINGS)].flip(0).topk(3).indices  # a penalty shows only on tokens that could win
    history = torch.cat((best, best, torch.full((len(SETTINGS), 1), -1), best[:, :1] * 0 + vocab - 1), 1).int()
    banned = torch.rand(vocab) < 0.3 if vocab == 1000 else torch.rand(logits.shape) < 0.3
    assert_same_tokens(device, logits, slots, history, banned)


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
def test_a_real_vocabulary(device, kind):
    slots = torch.arange(128) % len(SETTINGS) if device.type == "cuda" else torch.tensor([1, 2, 3, 4])
    assert_same_tokens(device, (3 * torch.randn(len(slots), 151_748)).to(kind), slots)


@pytest.mark.parametrize("shift", [-30.0, -2.0, 0.0])
def test_ties_at_the_cut(device, shift):
    logits = torch.randn(len(SETTINGS), 700).round() + shift
    logits[:, ::2] = torch.where(logits[:, ::2] == 0, -0.0, logits[:, ::2])
    assert_same_tokens(device, logits.bfloat16(), torch.arange(len(SETTINGS)))


def test_the_cut_of_top_k_is_exact(device, dtype):
    """Each row's noise is made to favour the last token inside the cut, and the first one outside it still more."""
    ks = [1, 2, 31, 50, 250, 1000]
    settings = torch.tensor([[1e6, k, 1.0, 1.0] for k in ks])
    rows = torch.arange(len(ks))
    by_noise = uniform(rows, rows, torch.arange(12_000)).argsort(descending=True)
    logits = torch.randn(by_noise.shape).to(dtype).clamp(max=1.5)
    edge = torch.tensor(2.0, dtype=dtype)
    for row, k in enumerate(ks):
        logits[row, by_noise[row, 0]] = edge.nextafter(edge - 1)
        logits[row, by_noise[row, 1]] = edge
        logits[row, by_noise[row, 12_000 - (k - 1) :]] = (2.5 + torch.rand(k - 1)).to(dtype)
    rows = rows.to(device)
    assert sample(logits.to(device), rows, settings.to(device), rows, rows).tolist() == by_noise[:, 1].tolist()


def test_broken_logits(device):
    logits = torch.randn(5, 100)
    logits[0] = logits[2, ::2] = torch.nan
    logits[1] = logits[4, 2:] = -torch.inf
    logits[3, 7] = torch.inf
    for slot in (0, 3, 4, 5):
        assert_same_tokens(device, logits, torch.full((5,), slot))
    assert_same_tokens(device, logits, torch.arange(5), banned=torch.ones(100, dtype=torch.bool))


@pytest.mark.parametrize("rule", [Penalty.EACH, Penalty.DIVIDE])
def test_the_other_penalties(device, rule):
    history, slots = torch.randint(-1, 6, (len(SETTINGS), 16), dtype=torch.int32), torch.tensor([1, 3, 5] * 4)
    assert_same_tokens(device, torch.randn(12, 7) - torch.arange(12)[:, None] % 2 * 3, slots, history, rule=rule)
