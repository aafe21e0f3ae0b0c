from dataclasses import replace
from functools import partial

import pytest
import torch
from policies import C, Sessions, assert_draws_follow_the_rules

from antiphon.kernels.duplex_policy import Field, duplex_policy_reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities

SETTINGS = torch.tensor([[0.7, 20, 0.8, 1.05], [0.0, 0, 1.0, 1.5], [1.5, 0, 1.0, 2.0], [1.0, 5, 0.5, 1.0]])


def pair(device, rows, size):
    """Both paths, in one random state."""
    ours, expected = Sessions(rows, size, device=device), Sessions(rows, size, policy=duplex_policy_reference)
    choices = {
        Field.STEP: [0, 0, 1, 2, 18, 19],
        Field.CHARACTERS: [0, 3, 25],
        Field.OPEN: [0, 1],
        Field.PENDING: [0, 0, 1, 1, 2, 3, 8, 16],
        Field.DRAWS: [0, 2**30],
        Field.REMEMBERED: [0, 31],
    }
    for field, values in choices.items():
        expected.state[:, field] = torch.tensor(values)[torch.randint(len(values), (rows + 1,))]
    expected.history = torch.randint(-1, 40, expected.history.shape, dtype=torch.int32)
    expected.settings = SETTINGS[torch.arange(rows + 1) % len(SETTINGS)]
    for name in ("state", "history", "settings"):
        setattr(ours, name, getattr(expected, name).to(device, copy=True))
    return ours, expected


def assert_same_step(ours, expected, logits, cues=None):
    (tokens, stops), wanted = ours.step(logits, cues), expected.step(logits, cues)
    assert (tokens.tolist(), stops.tolist()) == (wanted[0].tolist(), wanted[1].tolist())
    assert torch.equal(ours.state.cpu(), expected.state)
    assert torch.equal(ours.history.cpu(), expected.history)
    return tokens.tolist()


def test_random_states_and_logits(device):
    rows, seen = 40 if device.type == "cpu" else 512, set()
    ours, expected = pair(device, rows, 100)
    for begins in (False, True, False):
        logits = torch.randn(rows, 100)
        logits[:, list(C)] += 2
        cues = torch.tensor([0, 0, 1, 1, 2, 3, 4, 8, 10, 12, 16])[torch.randint(11, (rows,))]
        seen.update(assert_same_step(ours, expected, logits, cues if begins else None))
    assert seen > set(C)


def test_a_lower_cap_ends_the_unit_sooner(device):
    ours, expected = pair(device, 1, 100)
    for side in (ours, expected):
        side.state.zero_()
        side.lexicon = replace(side.lexicon, unit_tokens=3)
    logits = torch.zeros(100).index_fill_(0, torch.tensor(21), 100)  # a word of one character
    tokens = [assert_same_step(ours, expected, logits, cues) for cues in (2, None, None)]
    assert tokens == [[21], [21], [C.chunk_eos]]


def test_the_real_vocabulary(device, dtype):
    rows = 2 if device.type == "cpu" else 128
    ours, expected = pair(device, rows, 151_748)
    logits = torch.randn(rows, 151_748) * 2
    logits[:, C.chunk_eos] = 13  # about a third of the mass, which is summed over all tiles
    assert_same_step(ours, expected, logits.to(dtype), 1)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_logits_that_are_not_finite(device, value):
    assert_same_step(*pair(device, 4, 100), torch.full((100,), value), 1)


def test_draws_follow_the_rules(device):
    assert_draws_follow_the_rules(device, *((100, 2) if device.type == "cpu" else (2000, 10)))


def test_the_length_penalty(device, dtype):
    ours, expected = pair(device, 24, 100)
    logits, penalty = torch.randn(24, 100) - 12 * (torch.arange(24) % 2)[:, None], torch.rand(25) * 2 + 0.3
    logits[:, C.turn_eos] += 3
    for side in (ours, expected):
        side.policy = partial(side.policy, length_penalty=penalty.to(side.state.device))
        side.state[:, Field.PENDING], side.state[:, Field.STEP] = 1, 1
    assert 0 < assert_same_step(ours, expected, logits.to(dtype)).count(C.turn_eos) < 20
