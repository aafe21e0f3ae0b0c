"""The duplex policy against vllm-omni's loop over rows: one token for each row, in mid-turn with a full history."""

import time
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np
import torch

from antiphon.kernels.duplex_policy import Field, duplex_policy
from antiphon.model_defs.base.model import computing_on
from antiphon.model_defs.base.sampler import Sampling
from antiphon.model_defs.minicpm_o.config import RELEASED
from antiphon.model_defs.minicpm_o.settings import MiniCpmSettings
from antiphon.model_defs.minicpm_o.thinker import PENALTY_WINDOW
from antiphon.model_defs.minicpm_o.vocabulary import Vocabulary
from antiphon.profiling.costs.counting import count
from antiphon.profiling.peers.vllm_omni_peer import RowLoop
from antiphon.profiling.tables import Row

BAD_TOKENS = 6965  # as many as the real tokenizer bans
ROUNDS = 5
SAMPLING = Sampling.of(MiniCpmSettings())


def run(device: torch.device, batches: Sequence[int] = (1, 8, 64), *, required: bool = True) -> list[Row]:
    """One row per batch. Above 1, `ratio` means that ours is faster. Unless `required`, the peer may be missing."""
    with computing_on(device):
        return [_row(device, batch, required) for batch in batches]


def _row(device: torch.device, batch: int, required: bool) -> Row:
    size, rng = RELEASED.thinker.vocabulary, np.random.default_rng(0)
    lexicon = Vocabulary.generated(size, device).lexicon
    words = np.arange(max(lexicon.controls) + 1, size)
    bad, seen = rng.choice(words, BAD_TOKENS, replace=False), rng.choice(words, (batch, PENALTY_WINDOW))
    lexicon.traits[words[0] :] = 0
    lexicon.traits[torch.from_numpy(bad)] = 1
    # Both sides get float32, which is what vLLM hands its sampler.
    logits = torch.from_numpy(3 * rng.standard_normal((batch, size), np.float32)).to(device)
    slots = torch.arange(batch, device=device)
    start = torch.zeros(batch, len(Field), dtype=torch.int32, device=device)
    start[:, [Field.STEP, Field.OPEN]] = 1
    history, settings = torch.from_numpy(seen).to(device, torch.int32), torch.tensor([SAMPLING] * batch).to(device)

    def ours() -> object:
        return duplex_policy(logits.clone(), slots, None, lexicon, start.clone(), history, settings, slots)

    sides: dict[str, Callable[[], object]] = {"ours": ours}
    try:
        loop = RowLoop(batch, lexicon.controls, bad.tolist(), lambda tokens, **_: "", SAMPLING)
    except ImportError:
        if required:
            raise
    else:
        for state, tokens in zip(loop.states, seen.tolist(), strict=True):
            state.generated_tokens = tokens
        sides["peer"] = lambda: loop(logits)

    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS + 1):  # the sides take turns, and the first round compiles
        for name, work in sides.items():
            started = time.perf_counter()
            work()
            if device.type == "cuda":
                torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - started))
    row: Row = {"batch": batch}
    for name in ("ours", "peer"):
        figures = (median(times[name][1:]), *count(sides[name])) if name in sides else (None,) * 3
        row |= dict(zip((f"{name}_ms", f"{name}_operators", f"{name}_syncs"), figures, strict=True))
    return row | {"ratio": row["peer_ms"] and row["peer_ms"] / row["ours_ms"]}
