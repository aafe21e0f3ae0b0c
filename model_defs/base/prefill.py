"""Reads a prompt of tokens and ready-made embeddings into a backbone's pages."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from antiphon.model_defs.base.memory import Counts, PagedKV, Span
from antiphon.model_defs.base.stage import PromptStage
from antiphon.scheduler.pages import PAGE_TOKENS
from antiphon.scheduler.session import SessionCore

EMBEDDING = -1  # in place of a token


class Backbone(Protocol):
    """A decoder over paged keys and values: embeddings in, hidden states out."""

    kv: PagedKV
    width: int

    def __call__(self, x: Tensor, span: Span) -> Tensor: ...


class Prefill(PromptStage):
    """The stage that reads a prompt. A position's input is a token for each stream, then an embedding for EMBEDDING."""

    def __init__(
        self, name: str, backbone: Backbone, embed: Callable[[Tensor], Tensor], streams: int, chunk_tokens: int
    ) -> None:
        super().__init__(chunk_tokens, backbone.kv.session_pages * PAGE_TOKENS)
        self.name = f"{name}.prefill"
        self._backbone, self._embed, self._streams = backbone, embed, streams

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros((5, self._streams + self._backbone.width), np.float32), 20)]

    def forward(self, slots: Tensor, rows: Tensor, kept: Tensor, *, counts: Counts) -> Tensor:
        tokens, ready = rows[:, : self._streams].long(), rows[:, self._streams :]
        x = self._embed(tokens.clamp_min(0))
        x, kv = torch.where(tokens[:, :1] == EMBEDDING, ready.to(x.dtype), x), self._backbone.kv
        kv.lengths[slots] = kept
        self._backbone(x, kv.append(slots, counts))
        return slots

    async def feed(self, s: SessionCore, tokens: NDArray[np.int64], embeddings: NDArray[np.float32], kept: int) -> None:
        """Puts `tokens` [N, streams] after the `kept` that are in the pages. `embeddings` has a row per EMBEDDING."""
        s.pages[self._backbone.kv.pool].grow(kept + len(tokens))
        while len(tokens):
            chunk, tokens = np.split(tokens, [s.chunk_tokens(self, len(tokens))])
            rows = np.zeros((len(chunk), self._streams + self._backbone.width), np.float32)
            (ready,) = np.nonzero(chunk[:, 0] == EMBEDDING)
            rows[:, : self._streams], rows[ready, self._streams :] = chunk, embeddings[: len(ready)]
            embeddings = embeddings[len(ready) :]
            await s.call(self, rows, kept)
            kept += len(chunk)
