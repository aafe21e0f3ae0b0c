"""Scripted logits for MiniCPM-o's thinker, which still pass through its real policy."""

from collections import deque
from unittest import mock

import torch


class Script:
    """The thinker wishes for each token in turn, until it gets it, and then to listen."""

    def __init__(self, runtime):
        self.thinker, self.c = runtime._backend.model.thinker, runtime._backend.model.thinker.vocabulary.controls
        self.wishes, self.units, self.discarded = deque(), [], 0
        self._choose = self.thinker._choose

    def wish(self, *parts):
        """Each is text, or the name of a control token in a list."""
        tokenizer = self.thinker.vocabulary.tokenizer
        for part in parts:
            self.wishes += tokenizer.encode(part).ids if isinstance(part, str) else [getattr(self.c, n) for n in part]

    def answer(self, text, opener="speak", terminator="chunk_eos"):
        """Eleven bytes a unit, which cuts Chinese characters in two."""
        tokens = self.thinker.vocabulary.tokenizer.encode(text).ids
        for start in range(0, len(tokens), 11):
            self.wish(["chunk_eos"] * bool(start), ["speak" if start else opener])
            self.wishes += tokens[start : start + 11]
        self.wish(["turn_eos", terminator])

    def choose(self, slots, hidden, cues):
        logits = torch.zeros(len(slots), len(self.thinker.vocabulary.lexicon.traits))
        logits[:, self.thinker.vocabulary.tokenizer.token_to_id("x")] = 30
        if not slots.any():  # a discarded lookahead: if it counted, its text would clear what is pending
            self.discarded += 1
            with mock.patch.object(self.thinker, "head", return_value=logits):
                return self._choose(slots, hidden, cues)
        logits[:, wish := self.wishes[0] if self.wishes else self.c.listen] = 60
        with mock.patch.object(self.thinker, "head", return_value=logits):
            tokens, stops = self._choose(slots, hidden, cues)
        self.units += [[]] * (cues is not None)
        self.units[-1] = [*self.units[-1], token := tokens.item()]
        if self.wishes and (token == wish or (wish, token) == (self.c.listen, self.c.tts_bos)):
            self.wishes.popleft()
        return tokens, stops

    @property
    def listened(self):
        return [unit == [self.c.listen] for unit in self.units]
