"""The talker: a small Llama that turns each unit's tokens, and the thinker's states at them, into speech codes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.duplex_policy import UNIT_TOKENS
from antiphon.kernels.sampling import Penalty, sample
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.base.sampler import Sampling, Step, stream_keys
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.minicpm_o.config import Config
from antiphon.model_defs.networks.llama import Llama
from antiphon.scheduler.pages import SCRATCH
from antiphon.scheduler.session import SessionCore

UNIT_CODES = 25
CONDITION_ROWS = UNIT_TOKENS  # every token but the terminator, and audio BOS
SAMPLING = Sampling(temperature=0.8, top_k=25, top_p=0.85, repetition_penalty=1.05)
PENALTY_WINDOW = 16
HABIT_CODES = 5  # it ends after every 25 codes by habit, whether or not its text is spoken: that is masked this long

_RECENT = 64  # inputs kept for a restart: more than one unit's


class Talker(Stage):
    """The talker. As a stage, it reads a unit's condition and chooses its first code.

    The condition is padded at its end to one shape. Attention is causal, and the codes overwrite the padding.
    """

    name = "talker.unit"
    graphed = True

    def __init__(self, config: Config, weights: Weights, thoughts: Tensor, setup: Setup) -> None:
        c, memory, dtype = config.talker, setup.memory, setup.precision.dtype
        self.config, self.eos = config, c.vocabulary - 1
        self.kv = c.cache(memory, "talker's cache", c.positions, dtype)
        self.llama = Llama.load(c, weights / "model", self.kv)
        self._texts = weights.get("emb_text.weight", config.talker_texts, c.width)
        self._codes = weights.get("emb_code.0.weight", c.vocabulary, c.width)
        self._first = weights.linear(*weights.affine("projector_semantic.linear1", c.width, config.thinker.width))
        self._second = weights.linear(*weights.affine("projector_semantic.linear2", c.width, c.width))
        self.head = weights.linear(weights.normed("head_code.0", c.vocabulary, c.width))

        self.recent = memory.slot_state(_RECENT, c.width, dtype=dtype)  # by position
        self._code = memory.slot_state(dtype=torch.int64)
        self._stopped = memory.slot_state(dtype=torch.bool)
        self._bounds = memory.slot_state(2, dtype=torch.int64)  # the least and the most codes in this unit
        self._counts = memory.slot_state(3, dtype=torch.int64)  # codes in this unit, codes in all, and draws in all
        self._history = memory.slot_state(PENALTY_WINDOW, dtype=torch.int32, fill=-1)
        self._settings = torch.tensor([SAMPLING] * (memory.sessions + 1), device=setup.device)
        self._rows = torch.arange(CONDITION_ROWS, device=setup.device)
        self._thoughts, self._memory = thoughts, memory
        self.step, self.restart = Step("talker", self._stopped, self._advance), _Restart(self)

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros(CONDITION_ROWS, np.int64), 0, 3, 20, np.full(2, UNIT_CODES, np.int64))]

    def forward(
        self, slots: Tensor, tokens: Tensor, skipped: Tensor, count: Tensor, kept: Tensor, bounds: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Begins a unit. `tokens` are `count` of the unit's, from the one after the `skipped`, and then audio BOS."""
        places = (skipped[:, None] + self._rows).clamp_max(self._thoughts.shape[1] - 1)
        meaning = F.normalize(self._second(self._first(self._thoughts[slots[:, None], places]).relu_()), dim=-1)
        x = self._texts[tokens] + meaning.masked_fill((self._rows >= count[:, None])[..., None], 0)
        self.kv.lengths[slots] = kept
        hidden = self.feed(slots, x).take_along_dim(count[:, None, None], 1)[:, 0]
        self.kv.lengths[slots] = (kept + count + 1) * (slots != SCRATCH)
        self._bounds[slots] = bounds
        self._counts[:, 0].index_fill_(0, slots, 0)
        self._history[slots] = self._history[slots].masked_fill(kept[:, None] == 0, -1)
        return self._choose(slots, hidden)

    def most_positions(self, seconds: float | None) -> int:
        """The positions that a turn of `seconds` needs. Its first unit may have no audio, and the codec lags."""
        most = self.config.talker.positions
        if seconds is None:
            return most
        return min(most, (math.ceil(seconds) + 2) * (CONDITION_ROWS + UNIT_CODES) + self.config.drain_codes)

    def feed(self, slots: Tensor, x: Tensor) -> Tensor:
        """Runs the backbone on [B, T, width]."""
        span = self.kv.append(slots, (x.shape[1],) * len(slots))
        self.recent[slots[:, None], span.positions.view(x.shape[:2]) % _RECENT] = x
        return self.llama(x.flatten(0, 1), span).view(x.shape)

    def _advance(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return self._choose(slots, self.feed(slots, self._codes[self._code[slots, None]])[:, 0])

    def _choose(self, slots: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        (least, most), (made, total, draws) = self._bounds[slots].unbind(1), self._counts[slots].unbind(1)
        logits = self.head(hidden)
        habit = (made >= UNIT_CODES) & (made % UNIT_CODES < HABIT_CODES)
        logits[:, self.eos].masked_fill_((made < least) | habit, -torch.inf)
        keys = stream_keys(self._memory, slots, "talker")
        codes = sample(logits, slots, self._settings, keys, draws, history=self._history, rule=Penalty.EACH)
        codes.masked_fill_(made >= most, self.eos)
        stopped, place = codes == self.eos, total % PENALTY_WINDOW
        self._history[slots, place] = torch.where(stopped, self._history[slots, place], codes.int())
        self._counts[slots] = torch.stack([made + 1, total + ~stopped, draws + 1], 1)
        self._code[slots], self._stopped[slots] = codes, stopped
        return codes, stopped


class _Restart(Stage):
    """Starts the cache afresh from the inputs that were at `positions`."""

    name = "talker.restart"

    def __init__(self, talker: Talker) -> None:
        self._talker = talker

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.arange(30),)]

    def forward(self, slots: Tensor, positions: Tensor) -> Tensor:
        talker = self._talker
        talker.kv.lengths.index_fill_(0, slots, 0)
        talker.feed(slots, talker.recent[slots[:, None], positions % _RECENT])
        return slots


class Speech:
    """The talker's side of one turn."""

    def __init__(self, s: SessionCore, talker: Talker) -> None:
        self._s, self._talker = s, talker
        self._pages = s.pages[talker.kv.pool]
        self._latest = range(0)  # the positions of the last unit

    async def codes(self, tokens: Sequence[int], skipped: int, last: bool) -> list[int]:
        """Speaks `tokens[skipped:]` of the unit that the thinker has just made."""
        s, talker, config = self._s, self._talker, self._talker.config
        least = UNIT_CODES if self._latest and not last else 0
        most = config.drain_codes if last else UNIT_CODES  # at the end, whatever it still owes: no word is cut
        if self._latest.stop + CONDITION_ROWS + most > min(config.talker.positions, self._pages.most_tokens):
            await s.call(talker.restart, np.array(self._latest, np.int64))
            self._latest = range(len(self._latest))
        kept, count = self._latest.stop, len(tokens) - skipped
        self._pages.grow(kept + CONDITION_ROWS + most)
        rows = np.full(CONDITION_ROWS, config.audio_bos, np.int64)
        rows[:count] = tokens[skipped:]
        first = await s.call(talker, rows, skipped, count, kept, np.array([least, most], np.int64))
        *codes, _ = [code async for code in s.repeat(talker.step, first)]
        self._latest = range(kept, kept + count + 1 + len(codes))
        return codes

    def end(self) -> None:
        self._pages.trim(0)
