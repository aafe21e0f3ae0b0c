"""Sessions of the duplex policy, over a small vocabulary, on either of its paths."""

import torch

from antiphon.kernels.duplex_policy import Controls, Field, Lexicon, Trait, duplex_policy

C = Controls(listen=11, speak=12, tts_bos=13, turn_eos=14, chunk_eos=15, chunk_tts_eos=16)
SPACE, BAD, WORD = 1, 2, 20  # tokens from WORD on are words


def lexicon(size, device="cpu"):
    traits, characters = torch.zeros(size, dtype=torch.uint8), (torch.arange(size) % 7 + 1).to(torch.uint8)
    traits[list(C)], characters[list(C)] = int(Trait.CONTROL), 0
    traits[SPACE], traits[BAD] = int(Trait.BLANK), int(Trait.BANNED)
    traits[[C.turn_eos, C.chunk_eos, C.chunk_tts_eos]] |= int(Trait.ENDING)
    traits[C.chunk_eos] |= int(Trait.BANNED)
    return Lexicon(C, traits.to(device), characters.to(device))


class Sessions:
    def __init__(self, count, size, settings=(0.0, 0, 1.0, 1.0), device="cpu", window=32, policy=duplex_policy):
        self.lexicon, self.device, self.policy = lexicon(size, device), device, policy
        self.state = torch.zeros(count + 1, len(Field), dtype=torch.int32, device=device)
        self.history = torch.full((count + 1, window), -1, dtype=torch.int32, device=device)
        self.settings = torch.tensor(settings, device=device).expand(count + 1, 4).contiguous()
        self.slots = torch.arange(count, 0, -1, device=device)

    def step(self, logits, cues=None):
        """Returns (tokens, stops), on the CPU."""
        logits = logits.expand(len(self.slots), -1).to(self.device, copy=True)
        if cues is not None:
            cues = torch.as_tensor(cues, device=self.device).expand(len(self.slots))
        state = self.state, self.history, self.settings
        return [part.cpu() for part in self.policy(logits, self.slots, cues, self.lexicon, *state, self.slots * 7919)]


def expected_odds(logits, settings, penalised):
    """Of each token in mid-turn, worked out in float64 from the rules."""
    temperature, top_k, top_p, penalty = settings
    boundary, scores = logits.double().softmax(0)[C.chunk_eos], logits.double()
    scores[penalised] /= penalty
    scores[[BAD, C.chunk_eos]] = -torch.inf
    best, tokens = (scores / temperature).topk(top_k)
    odds = best.softmax(0)
    odds *= odds.cumsum(0) - odds < top_p
    expected = torch.zeros_like(scores).scatter_(0, tokens, odds / odds.sum() * (1 - boundary))
    expected[C.tts_bos] += expected[C.listen]
    expected[C.listen], expected[C.chunk_eos] = 0, boundary
    return expected


def assert_draws_follow_the_rules(device, rows, rounds):
    """By a chi-squared test, which is written out as the GPU check has no scipy."""
    settings, logits = (1.5, 9, 0.9, 1.4), torch.linspace(-4, -2, 40)
    logits[[BAD, C.listen, C.chunk_eos, 25]] = torch.tensor([-0.5, -1.0, -0.8, -1.2])
    sessions, drawn = Sessions(rows, 40, settings, device), []
    for _ in range(rounds):
        sessions.state[:, [Field.STEP, Field.OPEN]] = 1
        sessions.state[:, Field.CHARACTERS] = 0
        sessions.history[:] = 25
        drawn.append(sessions.step(logits)[0])
    counts, expected = torch.cat(drawn).bincount(minlength=40), expected_odds(logits, settings, [25]) * rows * rounds
    possible = expected > 0
    assert possible.sum() == 9
    assert not counts[~possible].any()
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() < 26.1  # p = 0.001, at 8 degrees of freedom
