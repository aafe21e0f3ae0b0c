"""Token sampling: mask, repetition penalty, temperature, top-k, top-p and a Gumbel-max draw."""

import torch
from torch import Tensor

from .noise import uniform

_TIE_ROOM = 16  # candidates fetched past the k-th, in case they tie with it


def sample(
    logits: Tensor,
    slots: Tensor,
    settings: Tensor,
    keys: Tensor,
    counters: Tensor,
    *,
    history: Tensor | None = None,
    banned: Tensor | None = None,
) -> Tensor:
    """Draws one token, int64 [B], from each row of `logits` [B, V], which it may overwrite.

    `settings` is float32 [S, 4]: (temperature, top_k, top_p, penalty). `history` is int32 [S, W], -1 where empty.
    Both are indexed by `slots`. `banned` is bool [V] or [B, V]. Tokens that tie with the last one kept by top-k or
    top-p are kept too. NaN counts as banned, and a row with nothing left gives token 0.
    """
    return sample_reference(logits, slots, settings, keys, counters, history=history, banned=banned)


def sample_reference(
    logits: Tensor,
    slots: Tensor,
    settings: Tensor,
    keys: Tensor,
    counters: Tensor,
    *,
    history: Tensor | None = None,
    banned: Tensor | None = None,
) -> Tensor:
    vocab = logits.shape[1]
    own = settings.index_select(0, slots)
    known = own.tolist() if own.is_cpu else None  # only ever used to skip work that would change nothing
    if history is not None and history.shape[1] and (known is None or any(row[3] != 1 for row in known)):
        _penalise(logits, history.index_select(0, slots).long(), own[:, 3:])
    if banned is not None:
        logits.masked_fill_(banned, -torch.inf)
    scores = logits.float().nan_to_num_(nan=-torch.inf, neginf=-torch.inf)
    drawing = None if known is None else [row for row in known if row[0] > 0]
    if drawing == []:
        return scores.max(1).indices

    temperature, top_k, top_p, _ = own.split(1, 1)
    if drawing and all(k < 1 and p >= 1 for _, k, p, _ in drawing):
        values, ids = scores, torch.arange(vocab, device=scores.device).expand_as(scores)
        top = values.amax(1, keepdim=True)
        scaled = (values - top).div_(temperature)
    else:
        last = torch.where(top_k >= 1, top_k, vocab).clamp_(max=vocab).long().sub_(1).mul_(temperature > 0)
        values, ids = _ranked(scores, last)
        top = values[:, :1]
        scaled = (values - top).div_(temperature).masked_fill_(values < values.gather(1, last), -torch.inf)
        if drawing is None or any(row[2] < 1 for row in drawing):
            mass = scaled.exp().cumsum(1)
            last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp_(max=values.shape[1] - 1)
            scaled.masked_fill_((values < values.gather(1, last)) & (top_p < 1), -torch.inf)
    scaled -= uniform(keys, counters, ids).log_().neg_().log_()
    tokens = ids.gather(1, scaled.argmax(1, keepdim=True))
    if known is None or drawing != known:
        tokens = torch.where(temperature > 0, tokens, scores.max(1, keepdim=True).indices)
    return tokens.masked_fill_(top == -torch.inf, 0).squeeze(1)


def _penalise(logits: Tensor, seen: Tensor, penalty: Tensor) -> None:
    # An empty entry repeats a real one, so that all writes to one token carry the same value.
    real = seen.amax(1, keepdim=True)
    seen = torch.where(seen < 0, real, seen).clamp_(min=0)
    penalty = torch.where((real >= 0) & (penalty > 0), penalty, 1.0)
    old = logits.gather(1, seen).float()
    logits.scatter_(1, seen, torch.where(old < 0, old * penalty, old / penalty).to(logits.dtype))


def _ranked(scores: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """Scores in descending order, and their ids: at least those down to rank `last` [B, 1] and its ties."""
    if scores.is_cpu and (width := int(last.max()) + 1 + _TIE_ROOM) < scores.shape[1]:
        values, ids = scores.topk(width)
        tail = values[:, -1:]
        if not ((tail == values.gather(1, last)) & (tail > -torch.inf)).any():
            return values, ids
    values, ids = scores.sort(descending=True)
    return values, ids
