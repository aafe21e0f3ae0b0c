import pytest
import torch
import transformers

from antiphon.kernels import sample, uniform

SETTINGS = [
    (1.0, 0, 1.0, 1.0),
    (0.7, 50, 1.0, 1.0),
    (1.3, 250, 0.8, 1.3),
    (2.0, 0, 0.5, 0.7),
    (3.0, 5, 0.6, 2.0),
    (1.0, 1, 1.0, 1.5),
    (1.0, 10**6, 0.0, 1.0),
]


def processed(logits, setting, seen):
    temperature, top_k, top_p, penalty = setting
    steps = [transformers.RepetitionPenaltyLogitsProcessor(penalty), transformers.TemperatureLogitsWarper(temperature)]
    steps += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    steps += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    return transformers.LogitsProcessorList(steps)(seen, logits.clone())


def draw(logits, setting, rows, **options):
    """`rows` draws from one row of logits."""
    counters = torch.arange(rows)
    settings = torch.tensor([setting], dtype=torch.float32)
    return sample(logits.repeat(rows, 1), 0 * counters, settings, 0 * counters, counters, **options)


@pytest.mark.parametrize("setting", SETTINGS)
def test_gives_the_gumbel_winner_of_transformers_scores(setting):
    logits, banned, slots = 2 * torch.randn(200, 1000), torch.rand(1000) < 0.2, torch.randperm(200)
    logits[100:] -= 10  # the penalty's other sign
    seen = logits.topk(4).indices.repeat(1, 2)
    history = torch.full((200, 11), -1, dtype=torch.int32)
    history[slots, 1:9] = seen.int()
    keys, counters = torch.randint(2**63 - 1, (2, 200))
    scores = processed(logits.masked_fill(banned, -torch.inf), setting, seen)
    expected = (scores - (-uniform(keys, counters, torch.arange(1000)).log()).log()).argmax(1)
    settings = torch.tensor([setting] * 200)
    assert torch.equal(sample(logits, slots, settings, keys, counters, history=history, banned=banned), expected)


@pytest.mark.parametrize("setting", SETTINGS[:5])
def test_chi_squared(setting):
    logits, seen = torch.randn(1, 80).clamp(-1.5, 9) + torch.rand(80) / 100, torch.tensor([[3, 4]])
    expected = 20_000 * processed(logits, setting, seen).softmax(1)[0]
    counts = draw(logits, setting, 20_000, history=seen.int()).bincount(minlength=80)
    kept = expected > 0
    assert counts[~kept].sum() == 0
    freedom = int(kept.sum()) - 1
    assert ((counts - expected)[kept] ** 2 / expected[kept]).sum() < freedom + 4 * (2 * freedom) ** 0.5


def test_a_row_is_the_same_alone():
    """Alone, each row takes its own shortcut; together they all take the full sort."""
    settings = torch.tensor([*SETTINGS, (0, 0, 1, 1.5), (0, 0, 0, 0)])
    slots = torch.arange(90) % len(settings)
    logits, keys = (2 * torch.randn(90, 2000)).bfloat16(), torch.arange(90)
    history = torch.randint(-1, 2000, (len(settings), 500), dtype=torch.int32)

    def tokens(rows):
        return sample(logits[rows].clone(), slots[rows], settings, keys[rows], keys[rows], history=history)

    together = tokens(keys)
    assert torch.equal(torch.cat([tokens([row]) for row in range(90)]), together)
    narrow = (settings[slots, 0] == 0) | ((settings[slots, 1] > 0) & (settings[slots, 1] < 300))
    assert torch.equal(tokens(narrow), together[narrow])


@pytest.mark.parametrize("setting", [(1.0, 2, 1.0, 1.0), (1.0, 0, 0.1, 1.0)])
@pytest.mark.parametrize("ties", [3, 40])
def test_ties_with_the_last_kept_token_are_kept(setting, ties):
    logits = -1 - torch.rand(1, 100)
    logits[0, :ties], logits[0, 99] = 0, 0.1
    assert set(draw(logits, setting, 2000).tolist()) == {*range(ties), 99}


def test_greedy_takes_the_lowest_of_equal_tokens():
    assert draw(torch.tensor([[0.0, 2, 1, 2]]), (0, 3, 0.5, 1), 5).tolist() == [1] * 5


@pytest.mark.parametrize(("seen", "expected"), [([-1, -1], 0), ([-1, 2], 0), ([0, -1], 1), ([0, 0], 1)])
def test_history_counts_each_real_token_once(seen, expected):
    history = torch.tensor([seen], dtype=torch.int32)
    assert draw(torch.tensor([[4.0, 3, 0]]), (0, 0, 1, 2), 1, history=history).item() == expected
    assert draw(torch.tensor([[4.0, 1.5, 0]]), (0, 0, 1, 2), 1, history=history).item() == 0


@pytest.mark.parametrize("setting", [(0, 0, 0, 0), *SETTINGS])
def test_broken_logits_give_a_token_in_range(setting):
    logits, history = torch.full((1, 300), torch.nan), torch.zeros(1, 2, dtype=torch.int32)
    assert draw(logits, setting, 1, history=history).item() == 0
    assert draw(torch.randn(1, 300), setting, 1, banned=torch.ones(1, 300, dtype=torch.bool)).item() == 0
    logits[0, 7] = -5
    assert draw(logits, setting, 1).item() == 7
    logits[0, 9] = torch.inf
    assert draw(logits, setting, 1).item() == 9


def test_meta_tensors():
    with torch.device("meta"):
        history, banned = torch.empty(1, 8, dtype=torch.int32), torch.empty(151_748, dtype=torch.bool)
        assert draw(torch.empty(1, 151_748), SETTINGS[2], 4, history=history, banned=banned).shape == (4,)
