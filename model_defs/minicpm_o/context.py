"""What one session's thinker has in its pages: the prompt, then a window of units and written turns."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from antiphon.kernels.duplex_policy import UNIT_TOKENS, Cue
from antiphon.model_defs.base.sampler import Sampling
from antiphon.model_defs.minicpm_o.ear import UNIT_EMBEDDINGS, UNIT_FRAMES, Ear
from antiphon.model_defs.minicpm_o.thinker import HEAD_TOKENS, Thinker
from antiphon.model_defs.minicpm_o.vision import UNIT_PICTURES, Vision
from antiphon.model_defs.text.tokenizer import beside_the_engine
from antiphon.scheduler.errors import ContextFull
from antiphon.scheduler.events import Samples
from antiphon.scheduler.inputs import Picture
from antiphon.scheduler.session import SessionCore

LONGEST_UNIT = UNIT_EMBEDDINGS + UNIT_TOKENS + 2  # with <unit> and </unit>
LEAST_WINDOW = 3 * LONGEST_UNIT

_HELD = HEAD_TOKENS - 1  # the latest tokens wait for the next unit, so that every unit's input has one shape


@dataclass(frozen=True, eq=False)
class Prompt:
    """A session's opening tokens and voice, its context size and its sampling."""

    tokens: list[int]
    voice: NDArray[np.float32]  # a row for each EMBEDDING
    key: Hashable  # equal for equal prompts
    context_tokens: int
    sampling: Sampling
    length_penalty: float

    @property
    def shared(self) -> list[int]:
        """The tokens that are read when a session opens. The rest wait for its first unit."""
        return self.tokens[:-_HELD]

    def check_room(self, tokens: int, what: str) -> None:
        if (needed := len(self.tokens) + tokens + LEAST_WINDOW) > self.context_tokens:
            raise ContextFull(
                f"{what} need a context of {needed:,} tokens, and it has {self.context_tokens:,} "
                "(limits: context_tokens, max_seconds)"
            )


class _Entry(NamedTuple):
    tokens: int
    written: bool


class Context:
    """Feeds a session's units and written turns to the thinker, and slides its window."""

    def __init__(self, s: SessionCore, ear: Ear, vision: Vision | None, thinker: Thinker, prompt: Prompt) -> None:
        self.answering = False  # the latest written turn, which the window keeps meanwhile
        self._s, self._ear, self._thinker, self._prompt = s, ear, thinker, prompt
        self._vision = vision
        self._pictures: deque[Picture] = deque(maxlen=UNIT_PICTURES)  # for the next unit
        self._pages = s.pages[thinker.kv.pool]
        self._settings = np.array([*prompt.sampling, prompt.length_penalty], np.float32)
        self._window: list[_Entry] = []
        self._held = prompt.tokens[-_HELD:]
        self._fed = 0
        self._units = 0

    async def open(self, age_units: int, unit_tokens: int) -> None:
        """Reads the prompt. For benchmarks, the window then starts with `age_units` of `unit_tokens` each."""
        tokens = self._prompt.shared
        await self._s.prompt(self._thinker.kv.pool, self._prompt.key, len(tokens), lambda: self._feed(tokens))
        self._units = max(0, min(age_units, (self._prompt.context_tokens - len(tokens) - LEAST_WINDOW) // unit_tokens))
        self._window = [_Entry(unit_tokens, written=False)] * self._units
        self._fed = len(tokens) + unit_tokens * self._units
        self._pages.grow(self._fed)

    def show(self, pictures: Iterable[Picture]) -> None:
        """Adds pictures to the next unit, which keeps the latest few."""
        self._pictures.extend(pictures)

    async def read(self, text: str) -> None:
        tokens = await beside_the_engine(self._s, len(text), lambda: self._thinker.vocabulary.user(text))
        self._prompt.check_room(len(tokens), "the text and the prompt")
        self.answering = False
        await self._make_room(len(tokens) + LONGEST_UNIT)
        await self._feed(self._held + tokens[:-_HELD])
        self._held, self.answering = tokens[-_HELD:], True
        self._window.append(_Entry(len(tokens), written=True))

    async def unit(self, samples: Samples, cues: Cue) -> list[int]:
        """Hears a second with any waiting pictures, and returns the thinker's tokens, without the terminator."""
        s, thinker, frames = self._s, self._thinker, self._s.pages[self._ear.kv.pool]
        frames.trim(cached := self._units % (frames.most_tokens // UNIT_FRAMES) * UNIT_FRAMES)
        frames.grow(cached + UNIT_FRAMES)
        await s.call(self._ear, samples, self._units, cached)
        self._units += 1

        head = [*self._held, thinker.vocabulary.unit, *await self._encode_pictures()]
        seen = len(head) - HEAD_TOKENS
        if seen:  # the model may speak about what it sees, so the silence gate opens
            cues |= Cue.SPEECH
        await self._make_room(LONGEST_UNIT + seen)
        self._pages.grow(self._fed + LONGEST_UNIT + seen)
        while thinker.look and len(head) > HEAD_TOKENS:  # the last few stay, so that every unit's input has one shape
            first, head = head[: thinker.look.tokens], head[thinker.look.tokens :]
            await s.call(thinker.look, np.array(first, np.int64), self._fed)
            self._fed += len(first)
        opening = await s.call(thinker, np.array(head, np.int64), self._fed, int(cues), self._settings)
        *tokens, terminator = [token async for token in s.repeat(thinker.step, opening)]
        size = HEAD_TOKENS + UNIT_EMBEDDINGS + len(tokens)
        self._held, self._fed = [terminator, thinker.vocabulary.unit_end], self._fed + size
        self._window.append(_Entry(size + seen, written=False))
        return tokens

    async def _encode_pictures(self) -> list[int]:
        """Encodes the waiting pictures that fit beside the prompt and a pinned turn, and returns their tokens."""
        vision, look, tokens = self._vision, self._thinker.look, list[int]()
        if not (self._pictures and vision and look):
            return tokens
        self._prompt.check_room(look.tokens, "a picture and the prompt")
        pinned = sum(self._window[index].tokens for index in self._pinned())
        room = self._prompt.context_tokens - len(self._prompt.tokens) - pinned - LEAST_WINDOW
        for index in range(min(len(self._pictures), room // look.tokens)):
            await self._s.call(vision, *vision.inputs(self._pictures.popleft().pixels, index))
            tokens += look.spell(index)
        return tokens

    def _pinned(self) -> list[int]:
        """The index in the window of the written turn that is being answered, if there is one."""
        return [index for index, entry in enumerate(self._window) if entry.written][-1:] if self.answering else []

    async def _feed(self, tokens: Sequence[int]) -> None:
        await self._thinker.read.feed(self._s, np.array(tokens)[:, None], self._prompt.voice, self._fed)
        self._fed += len(tokens)

    async def _make_room(self, needed: int) -> None:
        """When the context is full, drops the oldest entries until a quarter of it is free."""
        most, window, start = self._prompt.context_tokens, self._window, len(self._prompt.tokens)
        if self._fed + _HELD + needed <= most:
            return
        pinned, excess = self._pinned(), self._fed + _HELD + needed - most * 3 // 4
        self._window, sources, position = [], list[int](), start
        for index, entry in enumerate(window):
            position += entry.tokens
            if excess > 0 and index not in pinned:
                excess -= entry.tokens
                entry = _Entry(_HELD if index == len(window) - 1 else 0, written=False)  # what is held is always fed
            if entry.tokens:
                self._window.append(entry)
            sources += range(position - entry.tokens, position)
        if moved := sources[:-_HELD]:
            await self._s.call(self._thinker.slide, np.array(moved, np.int64), start)
        self._fed = start + len(moved)
        self._pages.trim(self._fed)
