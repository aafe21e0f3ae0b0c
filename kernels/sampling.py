"""Token sampling: mask, repetition penalty, temperature, top-k, top-p and a Gumbel-max draw.

The Triton path sorts nothing. `_survey` reads the logits once and notes the maximum of each group of neighbouring
tokens. From then on, a question about the scores above some floor reads only the groups whose maximum reaches it.
"""

from enum import IntEnum

import torch
from torch import Tensor

from antiphon.kernels.noise import noise_origin, uniform, uniform_at
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.triton_api import cdiv, constant, jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import tuned

GROUP_TOKENS = 32
TILE_GROUPS = 128  # that a program holds at once
_TIE_ROOM = 16  # candidates fetched past the k-th, in case they tie with it


class Penalty(IntEnum):
    """What a penalty p does to the logit of a token in the history."""

    ONCE = 0  # divides it if positive, and multiplies it if not
    EACH = 1  # the same, for each time that the token is there. For short histories: the work is quadratic
    DIVIDE = 2  # divides it, whatever its sign


_EACH, _DIVIDE = constant(Penalty.EACH), constant(Penalty.DIVIDE)


def spare_bits(dtype: torch.dtype) -> int:
    """The low bits of a float32 that this dtype leaves at zero."""
    return {torch.bfloat16: 16, torch.float16: 13}.get(dtype, 0)


@checked(spoils="logits")
def sample(
    logits: Tensor,
    slots: Tensor,
    settings: Tensor,
    keys: Tensor,
    counters: Tensor,
    *,
    history: Tensor | None = None,
    banned: Tensor | None = None,
    rule: Penalty = Penalty.ONCE,
) -> Tensor:
    """Draws one token, int64 [B], from each row of `logits` [B, V], which it may overwrite.

    `settings` is float32 [S, 4]: (temperature, top_k, top_p, penalty). `history` is int32 [S, W], -1 where empty.
    Both are indexed by `slots`. `banned` is bool [V] or [B, V]. Tokens that tie with the last one kept by top-k or
    top-p are kept too. NaN counts as banned, and a row with nothing left gives token 0.
    """
    if not use_triton(logits):
        return sample_reference(logits, slots, settings, keys, counters, history=history, banned=banned, rule=rule)
    logits, slots, settings = logits.contiguous(), slots.contiguous(), settings.contiguous()
    rows, vocab = logits.shape
    groups = cdiv(vocab, GROUP_TOKENS)
    remembered = 0 if history is None else history.shape[1]
    maxima = logits.new_empty((rows, groups), dtype=torch.float32)
    _survey[lambda s: (rows, cdiv(groups, s["TILE"]))](
        logits,
        slots,
        settings,
        history.contiguous() if history is not None and remembered else None,
        None if banned is None else banned.contiguous(),
        maxima,
        VOCAB=vocab,
        HISTORY=remembered,
        BANNED_STRIDE=vocab if banned is not None and banned.dim() == 2 else 0,
        GROUP=GROUP_TOKENS,
        BLOCK_HISTORY=next_power_of_2(remembered),
        RULE=int(rule),
    )
    tokens = slots.new_empty(rows)
    _choose[(rows,)](
        logits,
        slots,
        settings,
        keys.contiguous(),
        counters.contiguous(),
        maxima,
        torch.empty_like(maxima, dtype=torch.int32),
        tokens,
        VOCAB=vocab,
        GROUP=GROUP_TOKENS,
        TILE=TILE_GROUPS,
        BLOCK_GROUPS=next_power_of_2(groups),
        SPARE_BITS=spare_bits(logits.dtype),
    )
    return tokens


def sample_reference(
    logits: Tensor,
    slots: Tensor,
    settings: Tensor,
    keys: Tensor,
    counters: Tensor,
    *,
    history: Tensor | None = None,
    banned: Tensor | None = None,
    rule: Penalty = Penalty.ONCE,
) -> Tensor:
    vocab = logits.shape[1]
    own = settings.index_select(0, slots)
    known = own.tolist() if own.is_cpu else None  # only ever used to skip work that would change nothing
    if history is not None and history.shape[1] and (known is None or any(row[3] != 1 for row in known)):
        _penalise(logits, history.index_select(0, slots).long(), own[:, 3:], rule)
    if banned is not None:
        logits.masked_fill_(banned, -torch.inf)
    scores = logits.float().nan_to_num_(nan=-torch.inf, neginf=-torch.inf)
    drawing = None if known is None else [row for row in known if row[0] > 0]
    if drawing == []:
        return _argmax(scores)

    temperature, top_k, top_p, _ = own.split_with_sizes((1, 1, 1, 1), 1)
    if drawing and all(k < 1 and p >= 1 for _, k, p, _ in drawing):
        ids = torch.arange(vocab, device=scores.device).expand_as(scores)
        top = scores.amax(1, keepdim=True)
        scaled = (scores - top).div_(temperature)
    else:
        if drawing is None:
            values, ids = scores.sort(descending=True)
        else:
            values, ids = _best(scores, max(int(min(k, vocab)) if k >= 1 else vocab for _, k, _, _ in drawing))
        # With top-k off, rank -1 wraps to the last score.
        kth = values.gather(1, top_k.clamp(0, values.shape[1]).long().sub_(1).remainder_(values.shape[1]))
        top = values[:, :1]
        scaled = (values - top).div_(temperature).masked_fill_(values < kth, -torch.inf)
        if drawing is None or any(p < 1 for _, _, p, _ in drawing):
            mass = scaled.exp().cumsum(1)
            last = (mass[:, :-1] < top_p * mass[:, -1:]).sum(1, keepdim=True)
            scaled.masked_fill_((values < values.gather(1, last)) & (top_p < 1), -torch.inf)
    scaled -= uniform(keys, counters, ids).log_().neg_().log_()
    tokens = ids.gather(1, scaled.argmax(1, keepdim=True)).masked_fill_(top.isneginf(), 0).squeeze(1)
    if known is None or drawing != known:
        tokens = torch.where(temperature[:, 0] > 0, tokens, _argmax(scores))
    return tokens


def _argmax(scores: Tensor) -> Tensor:
    # numpy's is vectorised and torch's is not: a tenth of the time.
    return torch.from_numpy(scores.detach().numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)


def _penalise(logits: Tensor, seen: Tensor, penalty: Tensor, rule: Penalty) -> None:
    # An empty entry repeats a real one, so that all writes to one token carry the same value.
    real = seen.amax(1, keepdim=True)
    places = torch.where(seen < 0, real, seen).clamp_(min=0)
    penalty = torch.where((real >= 0) & (penalty > 0), penalty, 1.0)
    if rule is Penalty.EACH:
        penalty = penalty ** (places[:, :, None] == seen[:, None, :]).sum(2)
    old = logits.gather(1, places).float()
    new = old / penalty if rule is Penalty.DIVIDE else torch.where(old < 0, old * penalty, old / penalty)
    logits.scatter_(1, places, new.to(logits.dtype))


def _best(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The CPU's top-k: descending scores and their ids, for at least the k best and all that tie with the last."""
    if k + _TIE_ROOM < scores.shape[1]:
        values, ids = scores.topk(k + _TIE_ROOM)
        if all(kth > last or last == -torch.inf for kth, last in values[:, k - 1 :: _TIE_ROOM].tolist()):
            return values, ids
    values, ids = scores.sort(descending=True)
    return values, ids


@tuned(sm_100=1, TILE=(128, 256, 256), num_warps=(4, 4, 8))
@jit(varying=["slots_ptr"])
def _survey(
    logits_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    history_ptr: tl.tensor | None,
    banned_ptr: tl.tensor | None,
    maxima_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    HISTORY: tl.constexpr,
    BANNED_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    """Writes the penalty and the mask into one tile of a row's logits, and notes each group's maximum."""
    groups: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    row = tl.program_id(0).to(tl.int64)
    logits = logits_ptr + row * VOCAB
    if history_ptr is not None:
        slot = tl.load(slots_ptr + row)
        penalty = tl.load(settings_ptr + slot * 4 + 3)
        penalise_tile(logits, history_ptr + slot * HISTORY, penalty, VOCAB, TILE * GROUP, HISTORY, BLOCK_HISTORY, RULE)

    group = tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    scores = load_scores(logits + token, token < VOCAB)
    if banned_ptr is not None:
        banned = tl.load(banned_ptr + row * BANNED_STRIDE + token, token < VOCAB, 0) != 0
        scores = tl.where(banned, -float("inf"), scores)
        tl.store(logits + token, tl.full(token.shape, -float("inf"), tl.float32), banned)
    tl.store(maxima_ptr + row * groups + group, tl.max(scores, 1), group < groups)


@tuned(num_warps=(16,))  # scratch rows are greedy, so they would time none of its work
@jit(varying=["slots_ptr", "keys_ptr", "counters_ptr"])
def _choose(
    logits_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    shortlist_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    SPARE_BITS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    own = settings_ptr + tl.load(slots_ptr + row) * 4
    origin = noise_origin(tl.load(keys_ptr + row), tl.load(counters_ptr + row))
    token = choose_token(
        logits_ptr, maxima_ptr, shortlist_ptr, row, own, origin, VOCAB, GROUP, TILE, BLOCK_GROUPS, SPARE_BITS
    )
    tl.store(tokens_ptr + row, token)


@jit()
def choose_token(
    logits_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    shortlist_ptr: tl.tensor,
    row: tl.tensor,
    own: tl.tensor,
    origin: tl.tensor,
    VOCAB: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    SPARE_BITS: tl.constexpr,
) -> tl.tensor:
    """Draws a token from a row that `_survey` has prepared. `own` points to its settings."""
    groups: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    logits = logits_ptr + row * VOCAB
    shortlist = shortlist_ptr + row * groups
    temperature, top_k, top_p = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    group = tl.arange(0, BLOCK_GROUPS)
    maxima = tl.load(maxima_ptr + row * groups + group, group < groups, -float("inf"))
    top = tl.max(maxima)

    if (temperature > 0) & (top > -float("inf")):
        floor = tl.full((), -3.4028234663852886e38, tl.float32)
        if (top_k >= 1) & (top_k < VOCAB):
            floor = _top_k_floor(logits, maxima, shortlist, top, top_k.to(tl.int32), VOCAB, GROUP, TILE, SPARE_BITS)
        token, total = _draw(logits, maxima, shortlist, floor, top, temperature, origin, VOCAB, GROUP, TILE)
        # Top-p by rejection: a winner stands if the mass above it is short of p. If not, the nucleus lies wholly
        # above it, and the same noise picks the winner there. That is the token a sort would have given.
        unsettled = top_p < 1
        while unsettled:
            floor = _from_rank(_to_rank(load_scores(logits + token, True)) + 1)
            rival, above = _draw(logits, maxima, shortlist, floor, top, temperature, origin, VOCAB, GROUP, TILE)
            unsettled = (above >= top_p * total) & (above > 0)
            token = tl.where(unsettled, rival, token)
    else:
        member = tl.min(tl.where(maxima == top, group, groups)) * GROUP + tl.arange(0, GROUP)
        token = tl.min(tl.where(load_scores(logits + member, member < VOCAB) == top, member, VOCAB - 1))
    return token


@jit()
def load_scores(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads logits as float32, with NaN as -inf and +inf as the largest finite value."""
    scores = tl.load(pointers, mask, -float("inf")).to(tl.float32)
    return tl.where(scores == scores, tl.minimum(scores, 3.4028234663852886e38), -float("inf"))


@jit()
def penalise_tile(
    logits: tl.tensor,
    history: tl.tensor,
    penalty: tl.tensor,
    VOCAB: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    HISTORY: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    entry = tl.arange(0, BLOCK_HISTORY)
    seen = tl.load(history + entry, entry < HISTORY, -1)
    here = (seen >= 0) & (seen < VOCAB) & (seen // TILE_TOKENS == tl.program_id(1))
    penalty = tl.where(penalty > 0, penalty, 1.0)
    if RULE == _EACH:
        penalty = tl.exp(tl.log(penalty) * tl.sum((seen[:, None] == seen[None, :]).to(tl.float32), 1))
    old = tl.load(logits + seen, here, 0.0).to(tl.float32)
    tl.debug_barrier()  # every copy of a repeated token reads the old value, so all write the same new one
    new = tl.div_rn(old, penalty)
    if RULE != _DIVIDE:
        new = tl.where(old < 0, old * penalty, new)
    tl.store(logits + seen, new, here)
    tl.debug_barrier()


@jit()
def _to_rank(score: tl.tensor) -> tl.tensor:
    """Numbers the float32 values consecutively, in order, with both zeros at 0."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@jit()
def _from_rank(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | -0x80000000, rank).to(tl.float32, bitcast=True)


@jit()
def _list_groups(maxima: tl.tensor, shortlist: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Writes the groups that reach `floor` to the shortlist, in order, and returns how many they are."""
    reaches = maxima >= floor
    tl.debug_barrier()  # the last list may still be in use
    tl.store(shortlist + tl.cumsum(reaches.to(tl.int32), 0) - 1, tl.arange(0, maxima.shape[0]), reaches)
    tl.debug_barrier()
    return tl.sum(reaches.to(tl.int32))


@jit()
def _load_listed(
    logits: tl.tensor,
    shortlist: tl.tensor,
    first: tl.tensor,
    listed: tl.tensor,
    VOCAB: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores and tokens, [TILE, GROUP], of the shortlist's groups from `first` on."""
    entry = first + tl.arange(0, TILE)[:, None]
    token = tl.load(shortlist + entry, entry < listed, 0) * GROUP + tl.arange(0, GROUP)[None, :]
    return load_scores(logits + token, (entry < listed) & (token < VOCAB)), token


@jit()
def _top_k_floor(
    logits: tl.tensor,
    maxima: tl.tensor,
    shortlist: tl.tensor,
    top: tl.tensor,
    k: tl.tensor,
    VOCAB: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    SPARE_BITS: tl.constexpr,
) -> tl.tensor:
    """A finite floor that exactly the k best scores and their ties reach.

    Two bisections, over ranks shorn of the bits that the logits' dtype leaves at zero. The first needs no logits:
    if k groups reach a floor then k scores do. The second counts scores in those groups only.
    """
    ceiling = (_to_rank(top) >> SPARE_BITS).to(tl.int64) + 1
    low = tl.full((), -(0x7F7FFFFF >> SPARE_BITS), tl.int64)
    high = ceiling
    while high - low > 1:
        middle = (low + high) >> 1
        count = tl.sum((maxima >= _from_rank(middle.to(tl.int32) << SPARE_BITS)).to(tl.int32))
        low = tl.where(count >= k, middle, low)
        high = tl.where(count <= k + k // 4, middle, high)  # a few groups too many cost less than more rounds
    listed = _list_groups(maxima, shortlist, _from_rank(low.to(tl.int32) << SPARE_BITS))

    high = ceiling
    while high - low > 1:
        middle = (low + high) >> 1
        floor = _from_rank(middle.to(tl.int32) << SPARE_BITS)
        counts = tl.zeros((TILE, GROUP), tl.int32)
        for first in range(0, listed, TILE):
            scores, _ = _load_listed(logits, shortlist, first, listed, VOCAB, GROUP, TILE)
            counts += (scores >= floor).to(tl.int32)
        count = tl.sum(counts)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count <= k, middle, high)
    return _from_rank(low.to(tl.int32) << SPARE_BITS)


@jit()
def _draw(
    logits: tl.tensor,
    maxima: tl.tensor,
    shortlist: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    origin: tl.tensor,
    VOCAB: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The Gumbel-max winner among the scores that reach `floor`, and their mass, with the top score's as 1."""
    listed = _list_groups(maxima, shortlist, floor)
    best = tl.full((TILE, GROUP), -float("inf"), tl.float32)
    winner = tl.zeros((TILE, GROUP), tl.int32)
    mass = tl.zeros((TILE, GROUP), tl.float32)
    for first in range(0, listed, TILE):
        scores, token = _load_listed(logits, shortlist, first, listed, VOCAB, GROUP, TILE)
        scaled = tl.where(scores >= floor, (scores - top) / temperature, -float("inf"))
        mass += tl.exp(scaled)
        noisy = scaled - tl.log(-tl.log(uniform_at(origin, token)))
        winner = tl.where(noisy > best, token, winner)
        best = tl.maximum(noisy, best)
    return tl.min(tl.where(best == tl.max(best), winner, VOCAB - 1)), tl.sum(mass)
