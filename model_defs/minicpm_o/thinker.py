"""The thinker's stages: read a prompt or a picture, begin a unit, go on with it, and slide the window."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels.duplex_policy import UNIT_TOKENS, Cue, Field, duplex_policy
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.base.prefill import Prefill
from antiphon.model_defs.base.sampler import EVERY_RULE, Sampling, Step, stream_keys
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.minicpm_o.vocabulary import Vocabulary
from antiphon.model_defs.networks.llama import Llama, LlamaConfig

CONTEXT_TOKENS = 8000
PENALTY_WINDOW = 512
HEAD_TOKENS = 3  # before a unit's audio: the last unit's terminator, its </unit>, and <unit>


class Thinker(Stage):
    """The language model. As a stage, it reads a unit's head and what the ear heard, and chooses the first token."""

    name = "thinker.unit"
    graphed = True

    def __init__(
        self,
        c: LlamaConfig,
        weights: Weights,
        vocabulary: Vocabulary,
        heard: Tensor,
        setup: Setup,
        seen: Tensor | None = None,
    ) -> None:
        memory, dtype = setup.memory, setup.precision.dtype
        self.vocabulary = vocabulary
        self.width = c.width
        self.context_tokens = min(setup.limits.context_tokens or CONTEXT_TOKENS, c.positions)
        self.kv = c.cache(memory, "thinker's cache", self.context_tokens, dtype)
        self.llama = Llama.load(c, weights / "model", self.kv)
        self._embedding = weights.stored("model.embed_tokens.weight", c.vocabulary, c.width).to(setup.device)
        self.head = weights.linear(weights.get("lm_head.weight", c.vocabulary, c.width))

        self.hidden = memory.slot_state(UNIT_TOKENS - 1, c.width, dtype=dtype)  # where each token was the input
        self._state = memory.slot_state(len(Field), dtype=torch.int32)
        self._history = memory.slot_state(PENALTY_WINDOW, dtype=torch.int32, fill=-1)
        self._settings = memory.slot_state(len(Sampling._fields))
        self._length_penalty = memory.slot_state(fill=1)
        self._heard, self._memory = heard, memory
        self._seen = None if seen is None else seen.flatten(1, 2)
        self.look = None if seen is None else Look(self, seen.shape[2])
        self.read = Prefill(
            "thinker", self.llama, lambda tokens: self.embed(tokens[:, 0]), 1, setup.limits.prefill_tokens
        )
        self.slide = _Slide(self)
        self.step = Step("thinker", self._state[:, Field.STOPPED], self._advance)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding[tokens].to(self.hidden.dtype)

    def embed_with_pictures(self, slots: Tensor, tokens: Tensor) -> Tensor:
        """Embeds [B, N]. A negative token, ~n, stands for row n of the embeddings of the slot's pictures."""
        if self._seen is None:
            return self.embed(tokens)
        rows = self._seen[slots[:, None], (~tokens).clamp_min(0)]
        return torch.where(tokens[..., None] < 0, rows, self.embed(tokens.clamp_min(0)))

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros(HEAD_TOKENS, np.int64), 20, int(Cue.TEXT), np.array([*EVERY_RULE, 1.1], np.float32))]

    def forward(
        self, slots: Tensor, head: Tensor, kept: Tensor, cues: Tensor, settings: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`settings` are those of `Sampling`, and then the length penalty."""
        self.kv.lengths[slots] = kept
        self._settings[slots], self._length_penalty[slots] = settings[:, :-1], settings[:, -1]
        x = torch.cat([self.embed_with_pictures(slots, head), self._heard[slots]], 1)
        hidden = self.llama(x.flatten(0, 1), self.kv.append(slots, (x.shape[1],) * len(slots)))
        return self._choose(slots, hidden.view(x.shape)[:, -1].contiguous(), cues)

    def _advance(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        state = self._state[slots].long()
        hidden = self.llama(self.embed(state[:, Field.TOKEN]), self.kv.append(slots, (1,) * len(slots)))
        self.hidden[slots, (state[:, Field.STEP] - 1) % self.hidden.shape[1]] = hidden  # scratch has any step
        return self._choose(slots, hidden, None)

    def _choose(self, slots: Tensor, hidden: Tensor, cues: Tensor | None) -> tuple[Tensor, Tensor]:
        keys, lexicon = stream_keys(self._memory, slots, "thinker"), self.vocabulary.lexicon
        state = self._state, self._history, self._settings
        return duplex_policy(self.head(hidden), slots, cues, lexicon, *state, keys, self._length_penalty)


class Look(Stage):
    """Reads as many positions as one picture takes, in the middle of a unit's head."""

    name = "thinker.picture"
    graphed = True
    max_batch = 32

    def __init__(self, thinker: Thinker, embeddings: int) -> None:
        self.tokens = embeddings + 2
        self._thinker, self._embeddings = thinker, embeddings
        self._marks = thinker.vocabulary.picture_marks()

    def spell(self, index: int) -> list[int]:
        """The tokens that stand for a unit's `index`th picture."""
        rows = range(index * self._embeddings, (index + 1) * self._embeddings)
        return [self._marks[0], *(~row for row in rows), self._marks[1]]

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.array(self.spell(0), np.int64), 20)]

    def forward(self, slots: Tensor, tokens: Tensor, kept: Tensor) -> Tensor:
        thinker = self._thinker
        thinker.kv.lengths[slots] = kept
        x = thinker.embed_with_pictures(slots, tokens).flatten(0, 1)
        thinker.llama(x, thinker.kv.append(slots, (self.tokens,) * len(slots)))
        return slots


class _Slide(Stage):
    """Moves the tokens at the positions `sources` to follow the first `kept`."""

    name = "thinker.slide"
    max_batch = 1  # thousands of tokens each, and no two of one length

    def __init__(self, thinker: Thinker) -> None:
        self._thinker = thinker

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.arange(3, 8), 1)]

    def forward(self, slots: Tensor, sources: Tensor, kept: Tensor) -> Tensor:
        targets = kept[:, None] + torch.arange(sources.shape[1], device=slots.device)
        self._thinker.llama.move(slots[:, None].expand_as(sources).flatten(), sources.flatten(), targets.flatten())
        return slots
