"""One frame for every row, as one graph: encode, a temporal step, the text, eight depth steps, decode."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels import sample
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.sampler import EVERY_RULE, stream_keys
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.codecs.mimi.codec import FRAME_SAMPLES, Mimi
from antiphon.model_defs.moshi.config import CODEBOOKS, STREAMS
from antiphon.model_defs.moshi.networks import Depth, Temporal
from antiphon.model_defs.moshi.prompt import FREE

USER = 1 + CODEBOOKS  # its first stream


class Tick(Stage):
    """The stage of one frame.

    A *row* is one position's token of each stream. Text and each side's first codebook are in their frame's row, and
    the other codebooks are in the next. So a tick completes the row that waits in the slot with the user's first code,
    reads it, and makes the next; and the frame that it speaks has one code from the old row and seven from the new.
    """

    name = "tick"
    graphed = True
    max_batch = 512

    def __init__(self, mimi: Mimi, temporal: Temporal, depth: Depth, memory: Memory) -> None:
        self.mimi, self.temporal, self.depth = mimi, temporal, depth
        self._row = memory.slot_state(STREAMS, dtype=torch.int64)
        self._streams = torch.arange(USER, device=memory.device)[:, None]
        # Where each row's settings are, for text and for audio.
        self._places = torch.arange(2 * self.max_batch, device=memory.device).view(-1, 2).T.contiguous()
        self._memory = memory

    def examples(self) -> list[tuple[Any, ...]]:
        forced, settings = np.full((2, STREAMS), FREE, np.int64), np.array([EVERY_RULE] * 2, np.float32)
        return [(np.zeros(FRAME_SAMPLES, np.float32), 20, 20, forced, True, True, settings)]

    def forward(
        self,
        slots: Tensor,
        samples: Tensor,
        position: Tensor,
        kept: Tensor,
        forced: Tensor,
        hears: Tensor,
        speaks: Tensor,
        settings: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Returns the frame's samples and its text token.

        `kept` of the positions before this one are in the pages. `forced` [2, STREAMS] overrides this row and the next,
        where it is not negative. Unless a row `hears` or `speaks`, that side of the codec stands still.
        """
        heard = self.mimi.encode(slots * hears, samples) * hears[:, None]
        row = self._row[slots]
        row[:, USER] = heard[:, 0]
        free = forced < 0
        row = torch.where(free[:, 0], row, forced[:, 0])

        llama = self.temporal.llama
        llama.kv.lengths[slots] = kept
        span = replace(llama.kv.append(slots, (1,) * len(slots)), positions=position)
        hidden = llama(self.temporal.embed(row), span)

        keys, counters = stream_keys(self._memory, slots, self.name), self._streams.add(position, alpha=USER)
        places, settings = self._places[:, : len(slots)], settings.flatten(0, 1)

        def choose(stream: int, logits: Tensor) -> Tensor:
            drawn = sample(logits, places[min(stream, 1)], settings, keys, counters[stream])
            return torch.where(free[:, 1, stream], drawn, forced[:, 1, stream])

        text = choose(0, self.temporal.head(hidden))
        codes = self.depth(hidden, text, lambda step, logits: choose(1 + step, logits))
        following = torch.stack([text, *codes], 1)
        self._row[slots] = torch.cat([following, torch.where(free[:, 1, USER:], heard, forced[:, 1, USER:])], 1)

        spoken = torch.cat([row[:, 1:2], following[:, 2:]], 1) * speaks[:, None]  # a start token is in no codebook
        return self.mimi.decode(slots * speaks, spoken) * speaks[:, None], row[:, 0]
