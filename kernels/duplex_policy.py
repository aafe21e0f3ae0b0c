"""MiniCPM-o's duplex policy: the sampler, with the rules by which each second's *unit* listens or speaks.

For token j of a unit, the first rule that applies gives the token:

1. Told to LISTEN: listen, after turn_eos if a turn is open.
2. Told to CLOSE: speak, turn_eos, chunk_eos.
3. The silence gate, at j = 0 only: listen, if no turn is open and neither speech nor text awaits an answer.
4. The cap: chunk_eos, as the last token that a unit can hold.
5. The boundary: chunk_eos, with the probability that the raw logits give it. Never while text awaits an answer.
6. A draw, after the masks and the penalty. Text that would overfill the unit becomes chunk_eos. Listen becomes tts_bos
   in an open turn, and while text awaits an answer.

While text awaits an answer, nothing that ends a unit or a turn can be drawn, and after j = 0 only text can.
"""

from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import NamedTuple

import torch
from torch import Tensor

from antiphon.kernels.noise import noise_origin, uniform, uniform_at
from antiphon.kernels.sampling import (
    GROUP_TOKENS,
    TILE_GROUPS,
    Penalty,
    choose_token,
    load_scores,
    penalise_tile,
    sample_reference,
    spare_bits,
)
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.triton_api import cdiv, constant, jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import tuned

UNIT_TOKENS = 20  # its terminator included
UNIT_CHARACTERS = 28  # about what can be said in a second


class Cue(IntFlag):
    """Flags for what the host knows at the start of a unit."""

    SPEECH = 1  # this second is not silent
    TEXT = 2  # the user's text has just been read
    FORGET = 4  # nothing from before awaits an answer
    LISTEN = 8
    CLOSE = 16


class Trait(IntFlag):
    """Flags that classify a token. One with neither CONTROL nor BLANK is real text."""

    BANNED = 1
    CONTROL = 2
    BLANK = 4
    ENDING = 8  # turn_eos, and the terminators but listen


class Field(IntEnum):
    """The columns of a slot's policy state. All zeros is a new session."""

    TOKEN = 0  # the latest
    STOPPED = 1  # it ended its unit
    STEP = 2  # j of the next token
    CHARACTERS = 3  # in this unit
    OPEN = 4  # the latch of a turn
    PENDING = 5  # Cue.SPEECH, until a turn opens; Cue.TEXT, until real text is drawn; the others, for one unit
    DRAWS = 6  # the noise counter
    REMEMBERED = 7  # where the history is written next


class Controls(NamedTuple):
    """The ids of the control tokens that the policy acts on."""

    listen: int
    speak: int
    tts_bos: int
    turn_eos: int
    chunk_eos: int
    chunk_tts_eos: int


@dataclass(frozen=True, eq=False)
class Lexicon:
    controls: Controls
    traits: Tensor  # uint8 [V]; chunk_eos is BANNED, as only the rules give it
    characters: Tensor  # uint8 [V]; 0 for a control token
    unit_tokens: int = UNIT_TOKENS  # the cap, from 3 up to this


_SPEECH, _TEXT, _FORGET, _LISTEN, _CLOSE = map(constant, Cue)
_BANNED, _CONTROL, _BLANK, _ENDING = map(constant, Trait)
_TOKEN, _STOPPED, _STEP, _CHARACTERS, _OPEN, _PENDING, _DRAWS, _REMEMBERED = map(constant, Field)
_FIELDS, _DIVIDE = constant(len(Field)), constant(Penalty.DIVIDE)
_UNIT_CHARACTERS = constant(UNIT_CHARACTERS)


@checked("state", "history", spoils="logits")
def duplex_policy(
    logits: Tensor,
    slots: Tensor,
    cues: Tensor | None,
    lexicon: Lexicon,
    state: Tensor,
    history: Tensor,
    settings: Tensor,
    keys: Tensor,
    length_penalty: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses each row's next token, int64 [B], and whether that ends its unit. `logits` [B, V] may be overwritten.

    `cues` [B] begins a unit, and None goes on with it. `state` is int32 [S, len(Field)]; it and `history` are updated
    in place. `history`, `settings` and `keys` are as for `sample`. `length_penalty`, float32 [S], divides a positive
    logit of turn_eos and multiplies a negative one, after the boundary draw.
    """
    if not use_triton(logits):
        return duplex_policy_reference(logits, slots, cues, lexicon, state, history, settings, keys, length_penalty)
    rows, vocab = logits.shape
    groups = cdiv(vocab, GROUP_TOKENS)
    tiles = cdiv(groups, TILE_GROUPS)
    maxima = logits.new_empty((rows, groups), dtype=torch.float32)
    shared = {
        "logits_ptr": logits.contiguous(),
        "slots_ptr": slots.contiguous(),
        "cues_ptr": None if cues is None else cues.contiguous(),
        "traits_ptr": lexicon.traits,
        "state_ptr": state,
        "history_ptr": history,
        "settings_ptr": settings,
        "maxima_ptr": maxima,
        "raw_ptr": maxima.new_empty((rows, tiles, 3)),
        "CHUNK_EOS": lexicon.controls.chunk_eos,
        "VOCAB": vocab,
        "HISTORY": history.shape[1],
        "GROUP": GROUP_TOKENS,
        "TILE": TILE_GROUPS,
    }
    _survey_unit[(rows, tiles)](
        **shared,
        length_ptr=length_penalty,
        TURN_EOS=lexicon.controls.turn_eos,
        BLOCK_HISTORY=next_power_of_2(history.shape[1]),
    )
    tokens, stops = slots.new_empty(rows), slots.new_empty(rows, dtype=torch.bool)
    _decide[(rows,)](
        **shared | {name.upper(): token for name, token in lexicon.controls._asdict().items()},
        characters_ptr=lexicon.characters,
        keys_ptr=keys.contiguous(),
        shortlist_ptr=torch.empty_like(maxima, dtype=torch.int32),
        tokens_ptr=tokens,
        stops_ptr=stops,
        CAP=lexicon.unit_tokens,
        BLOCK_GROUPS=next_power_of_2(groups),
        BLOCK_TILES=next_power_of_2(tiles),
        SPARE_BITS=spare_bits(logits.dtype),
    )
    return tokens, stops


def duplex_policy_reference(
    logits: Tensor,
    slots: Tensor,
    cues: Tensor | None,
    lexicon: Lexicon,
    state: Tensor,
    history: Tensor,
    settings: Tensor,
    keys: Tensor,
    length_penalty: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    c, traits = lexicon.controls, lexicon.traits
    _, _, step, characters, opened, pending, draws, remembered = state[slots].long().unbind(1)
    if cues is not None:
        step = step * 0
        kept = torch.where(_has(cues, Cue.FORGET | Cue.CLOSE), 0, pending & int(Cue.SPEECH | Cue.TEXT))
        pending = kept | cues & ~int(Cue.FORGET)
    first, is_open, asked = step == 0, opened != 0, _has(pending, Cue.TEXT)
    characters = characters * ~first

    raw = logits.float().nan_to_num(nan=-torch.inf, neginf=-torch.inf)
    top, ending = raw.amax(1), raw[:, c.chunk_eos].clone()
    odds = (ending - top).exp() / raw.sub_(top[:, None]).exp_().sum(1)
    luck = uniform(keys, draws, slots.new_full((1,), len(traits)))[:, 0]  # no token has this index
    boundary = ~asked & ~top.isneginf() & torch.where(settings[slots, 0] > 0, luck < odds, ending == top)

    if length_penalty is not None:
        score, penalty = logits[:, c.turn_eos].float(), length_penalty[slots]
        logits[:, c.turn_eos] = torch.where(score > 0, score / penalty, score * penalty)
    shunned = asked * torch.where(first, int(Trait.ENDING), int(Trait.CONTROL)) | int(Trait.BANNED)
    banned = (traits & shunned.to(torch.uint8)[:, None]).bool()
    drawn = sample_reference(logits, slots, settings, keys, draws, history=history, banned=banned, rule=Penalty.DIVIDE)
    size = lexicon.characters[drawn]
    overfull = ~asked & (size > 0) & (characters > 0) & (characters + size >= UNIT_CHARACTERS)
    token = torch.where((drawn == c.listen) & (is_open | asked), c.tts_bos, drawn).masked_fill(overfull, c.chunk_eos)

    # Rules 5 to 1: each overrides those before it.
    cut = boundary | (step >= lexicon.unit_tokens - 1)
    gated = first & ~is_open & (pending == 0)
    closing, forced = _has(pending, Cue.CLOSE), _has(pending, Cue.LISTEN)
    token = token.masked_fill(cut, c.chunk_eos).masked_fill(gated, c.listen)
    token = torch.where(closing, torch.where(first, c.speak, torch.where(is_open, c.turn_eos, c.chunk_eos)), token)
    token = torch.where(forced, torch.where(is_open, c.turn_eos, c.listen), token)

    noted = (gated | ~cut) & ~closing & ~forced
    entry = drawn.masked_fill(gated, c.listen).int()
    history[slots, remembered] = torch.where(noted, entry, history[slots, remembered])
    stop = (token == c.listen) | (token == c.chunk_eos) | (token == c.chunk_tts_eos)
    speaks = ~stop & (token != c.turn_eos)
    answered = (speaks & ~is_open) * int(Cue.SPEECH) | ~_has(traits[token], Trait.CONTROL | Trait.BLANK) * int(Cue.TEXT)
    fields = (
        token,
        stop,
        step + 1,
        (characters + lexicon.characters[token]) * speaks,
        torch.where(stop, is_open, speaks),
        pending & ~answered,
        draws + 1,
        (remembered + noted) % history.shape[1],
    )
    state[slots] = torch.stack([field.int() for field in fields], 1)
    return token, stop


def _has(flags: Tensor, wanted: IntFlag) -> Tensor:
    return flags & int(wanted) != 0


@jit()
def _enter(own: tl.tensor, cues_ptr: tl.tensor | None, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Loads a slot's step count and pending flags, with any cues applied."""
    step, pending = tl.load(own + _STEP), tl.load(own + _PENDING)
    if cues_ptr is not None:
        step, cues = step * 0, tl.load(cues_ptr + row).to(tl.int32)
        kept = tl.where((cues & (_FORGET | _CLOSE)) != 0, 0, pending & (_SPEECH | _TEXT))
        pending = kept | (cues & (_SPEECH | _TEXT | _LISTEN | _CLOSE))
    return step, pending


@tuned(num_warps=(4, 8))
@jit(varying=["slots_ptr", "cues_ptr"])
def _survey_unit(
    logits_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cues_ptr: tl.tensor | None,
    traits_ptr: tl.tensor,
    state_ptr: tl.tensor,
    history_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    raw_ptr: tl.tensor,
    length_ptr: tl.tensor | None,
    TURN_EOS: tl.constexpr,
    CHUNK_EOS: tl.constexpr,
    VOCAB: tl.constexpr,
    HISTORY: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
) -> None:
    """The sampler's first pass over a tile, which also notes its raw top score, its mass and any chunk_eos."""
    groups: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    logits = logits_ptr + row * VOCAB
    group = tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]

    scores = load_scores(logits + token, token < VOCAB)
    top = tl.maximum(tl.max(scores), -3.4028234663852886e38)
    raw = raw_ptr + (row * tl.num_programs(1) + tl.program_id(1)) * 3
    tl.store(raw, top)
    tl.store(raw + 1, tl.sum(tl.exp(scores - top)))
    tl.store(raw + 2, tl.max(tl.where(token == CHUNK_EOS, scores, -float("inf"))))

    if length_ptr is not None:
        if tl.program_id(1) == TURN_EOS // (TILE * GROUP):
            score, longer = tl.load(logits + TURN_EOS).to(tl.float32), tl.load(length_ptr + slot)
            tl.store(logits + TURN_EOS, tl.where(score > 0, score / longer, score * longer))
        tl.debug_barrier()  # another thread may penalise that token next
    penalty = tl.load(settings_ptr + slot * 4 + 3)
    penalise_tile(logits, history_ptr + slot * HISTORY, penalty, VOCAB, TILE * GROUP, HISTORY, BLOCK_HISTORY, _DIVIDE)
    step, pending = _enter(state_ptr + slot * _FIELDS, cues_ptr, row)
    shunned = tl.where((pending & _TEXT) != 0, tl.where(step == 0, _ENDING, _CONTROL), 0) | _BANNED
    banned = (tl.load(traits_ptr + token, token < VOCAB, 0).to(tl.int32) & shunned) != 0
    scores = tl.where(banned, -float("inf"), load_scores(logits + token, token < VOCAB))
    tl.store(logits + token, tl.full(token.shape, -float("inf"), tl.float32), banned)
    tl.store(maxima_ptr + row * groups + group, tl.max(scores, 1), group < groups)


@tuned(num_warps=(16,))  # as the sampler's draw
@jit(varying=["slots_ptr", "cues_ptr", "keys_ptr"])
def _decide(
    logits_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cues_ptr: tl.tensor | None,
    traits_ptr: tl.tensor,
    state_ptr: tl.tensor,
    history_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    raw_ptr: tl.tensor,
    characters_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    shortlist_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    stops_ptr: tl.tensor,
    LISTEN: tl.constexpr,
    SPEAK: tl.constexpr,
    TTS_BOS: tl.constexpr,
    TURN_EOS: tl.constexpr,
    CHUNK_EOS: tl.constexpr,
    CHUNK_TTS_EOS: tl.constexpr,
    VOCAB: tl.constexpr,
    HISTORY: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    SPARE_BITS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    own, settings = state_ptr + slot * _FIELDS, settings_ptr + slot * 4
    draws = tl.load(own + _DRAWS)
    origin = noise_origin(tl.load(keys_ptr + row), draws)
    drawn = choose_token(
        logits_ptr, maxima_ptr, shortlist_ptr, row, settings, origin, VOCAB, GROUP, TILE, BLOCK_GROUPS, SPARE_BITS
    )
    step, pending = _enter(own, cues_ptr, row)
    first, is_open, asked = step == 0, tl.load(own + _OPEN) != 0, (pending & _TEXT) != 0
    characters, remembered = tl.where(first, 0, tl.load(own + _CHARACTERS)), tl.load(own + _REMEMBERED)

    tiles: tl.constexpr = (VOCAB + GROUP * TILE - 1) // (GROUP * TILE)
    tile = tl.arange(0, BLOCK_TILES)
    raw = raw_ptr + (row * tiles + tile) * 3
    tops = tl.load(raw, tile < tiles, -float("inf"))
    top, ending = tl.max(tops), tl.max(tl.load(raw + 2, tile < tiles, -float("inf")))
    mass = tl.sum(tl.load(raw + 1, tile < tiles, 0.0) * tl.exp(tops - top))
    luck = uniform_at(origin, tl.full((), VOCAB, tl.int32))
    boundary = ~asked & tl.where(tl.load(settings) > 0, luck * mass < tl.exp(ending - top), ending == top)

    size = tl.load(characters_ptr + drawn).to(tl.int32)
    overfull = ~asked & (size > 0) & (characters > 0) & (characters + size >= _UNIT_CHARACTERS)
    cut = boundary | (step >= CAP - 1)
    gated = first & ~is_open & (pending == 0)
    closing, forced = (pending & _CLOSE) != 0, (pending & _LISTEN) != 0
    token = tl.where((drawn == LISTEN) & (is_open | asked), TTS_BOS, drawn)
    token = tl.where(gated, LISTEN, tl.where(overfull | cut, CHUNK_EOS, token))
    token = tl.where(closing, tl.where(first, SPEAK, tl.where(is_open, TURN_EOS, CHUNK_EOS)), token)
    token = tl.where(forced, tl.where(is_open, TURN_EOS, LISTEN), token)

    noted = (gated | ~cut) & ~closing & ~forced
    stop = (token == LISTEN) | (token == CHUNK_EOS) | (token == CHUNK_TTS_EOS)
    speaks = ~stop & (token != TURN_EOS)
    real = (tl.load(traits_ptr + token).to(tl.int32) & (_CONTROL | _BLANK)) == 0
    answered = tl.where(speaks & ~is_open, _SPEECH, 0) | tl.where(real, _TEXT, 0)
    tl.debug_barrier()  # every thread has read the state before one of them writes it
    tl.store(history_ptr + slot * HISTORY + remembered, tl.where(gated, LISTEN, drawn), noted)
    tl.store(own + _TOKEN, token)
    tl.store(own + _STOPPED, stop.to(tl.int32))
    tl.store(own + _STEP, step + 1)
    tl.store(own + _CHARACTERS, tl.where(speaks, characters + tl.load(characters_ptr + token).to(tl.int32), 0))
    tl.store(own + _OPEN, tl.where(stop, is_open, speaks).to(tl.int32))
    tl.store(own + _PENDING, pending & ~answered)
    tl.store(own + _DRAWS, draws + 1)
    tl.store(own + _REMEMBERED, (remembered + noted.to(tl.int32)) % HISTORY)
    tl.store(tokens_ptr + row, token)
    tl.store(stops_ptr + row, stop)
