"""The policy's reference: its rules on scripted logits, and vllm-omni's sampler as an oracle."""

import pytest
import torch
from policies import BAD, SPACE, WORD, C, Sessions, assert_draws_follow_the_rules

from antiphon.kernels.duplex_policy import UNIT_TOKENS, Cue, Field
from antiphon.model_defs.base.sampler import Sampling
from antiphon.profiling.peers.vllm_omni_peer import RowLoop

SIZE = 64
ONE, SEVEN = 21, 27  # words of so many characters


@pytest.fixture
def session():
    return Sessions(1, SIZE)


def unit(session, cues, *wishes):
    """Each wish is the favourite token of one step, or several in order. The last wish repeats."""
    tokens, stop = [], False
    while not stop:
        wish = wishes[min(len(tokens), len(wishes) - 1)]
        logits = torch.zeros(SIZE).index_fill_(0, torch.tensor(WORD), 1)
        for rank, token in enumerate([wish] if isinstance(wish, int) else wish):
            logits[token] = 9 - rank
        token, stop = session.step(logits, None if tokens else int(cues))
        tokens.append(token.item())
    return tokens


def test_silence_is_gated_and_speech_is_not(session):
    assert unit(session, 0, C.speak) == [C.listen]
    assert unit(session, Cue.SPEECH, C.listen) == [C.listen]
    answer = [C.speak, ONE, C.turn_eos, C.chunk_eos]
    assert unit(session, 0, *answer) == answer  # the speech is still pending
    assert unit(session, 0, C.speak) == [C.listen]


def test_the_gate_does_not_cut_a_unit_after_its_turn_has_ended(session):
    answer = [C.tts_bos, ONE, C.turn_eos, C.chunk_tts_eos]
    assert unit(session, Cue.TEXT, *answer) == answer


def test_speech_during_a_turn_may_be_answered_after_it(session):
    unit(session, Cue.SPEECH, C.speak, ONE, C.chunk_eos)
    unit(session, Cue.SPEECH, C.speak, ONE, C.turn_eos, C.chunk_eos)
    assert unit(session, 0, C.speak, C.chunk_eos) == [C.speak, C.chunk_eos]


@pytest.mark.parametrize("wish", [C.listen, C.turn_eos, C.chunk_eos, C.chunk_tts_eos, C.tts_bos, C.speak])
def test_pending_text_gets_a_word_whatever_the_model_wishes(session, wish):
    assert WORD in unit(session, Cue.TEXT, wish)[:2]
    assert not session.state[1, Field.PENDING]


def test_white_space_does_not_answer_text(session):
    assert unit(session, Cue.TEXT, SPACE) == [SPACE] * (UNIT_TOKENS - 1) + [C.chunk_eos]
    assert unit(session, 0, SPACE, C.turn_eos)[:3] == [SPACE, WORD, C.turn_eos]


def test_a_forced_listen_comes_first_and_leaves_text_pending_and_no_history(session):
    assert unit(session, Cue.TEXT | Cue.LISTEN, ONE) == unit(session, Cue.LISTEN, ONE) == [C.listen]
    assert (session.history == -1).all()
    assert unit(session, 0, C.listen, ONE, C.chunk_eos) == [C.tts_bos, ONE, C.chunk_eos]


def test_an_open_turn_yields_only_to_turn_eos_or_to_the_host(session):
    unit(session, Cue.SPEECH, C.speak, C.chunk_eos)
    assert unit(session, 0, C.listen, C.chunk_eos) == [C.tts_bos, C.chunk_eos]
    assert unit(session, Cue.CLOSE, ONE) == [C.speak, C.turn_eos, C.chunk_eos]
    unit(session, Cue.TEXT, SPACE)
    assert unit(session, Cue.LISTEN | Cue.FORGET, ONE) == [C.turn_eos, C.listen]
    assert unit(session, 0, ONE) == [C.listen]


def test_a_unit_stays_under_28_characters_and_skips_banned_tokens(session):
    assert unit(session, Cue.SPEECH, (BAD, SEVEN)) == [SEVEN] * 3 + [C.chunk_eos]


def test_the_penalty_divides_negative_logits_too():
    session, logits = Sessions(1, SIZE, (0.0, 0, 1.0, 2.0)), torch.full((SIZE,), -9.0)
    logits[[ONE, SEVEN]] = torch.tensor([-3.0, -2.0])
    session.history[1, 5] = ONE
    assert session.step(logits, int(Cue.SPEECH))[0] == ONE


def test_draws_follow_the_rules():
    assert_draws_follow_the_rules("cpu", 2000, 10)


def test_greedy_tokens_equal_vllm_omnis_through_many_units():
    rows, sampling = 4, Sampling(0.0, 20, 0.8, 1.05)
    sessions = Sessions(rows, SIZE, sampling, window=512)
    sizes = sessions.lexicon.characters.tolist()
    oracle = RowLoop(rows, C, [BAD], lambda tokens, **_: "x" * sum(sizes[token] for token in tokens), sampling)
    sessions.state[:, Field.OPEN], seen = 1, set()
    for _ in range(700):
        sessions.state[:, Field.PENDING] = int(Cue.SPEECH)  # its gate is elsewhere
        sessions.state[:, Field.STEP] *= 1 - sessions.state[:, Field.STOPPED]
        logits = torch.randn(rows, SIZE) * 0.3 - 0.6
        logits[0, list(C[:3])] += 1  # so that this row reaches the cap
        logits[1, [C.turn_eos, C.listen]] += 0.6
        tokens, _ = sessions.step(logits)
        assert tokens.tolist() == oracle(logits)
        ended = [state.current_turn_ended for state in oracle.states]
        assert (sessions.state[sessions.slots, Field.OPEN] == 0).tolist() == ended
        seen |= {*tokens.tolist(), -sessions.state[:, Field.STEP].max().item()}
    assert seen >= {*C, -UNIT_TOKENS}
