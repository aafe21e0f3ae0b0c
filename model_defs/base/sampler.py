"""The device's side of an autoregressive loop: the next token, the stop flag and the cap never leave it."""

import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from antiphon.kernels import noise_key, sample
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.settings import Settings
from antiphon.model_defs.base.stage import Stage

PENALTY_WINDOW = 64  # latest tokens of the reply


class Sampling(NamedTuple):
    """The settings of token sampling."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, settings: Settings) -> "Sampling":
        """Those of a session's settings that have these names."""
        return cls(**{name: getattr(settings, name) for name in cls._fields if hasattr(settings, name)})


EVERY_RULE = Sampling(temperature=0.8, top_k=20, top_p=0.9, repetition_penalty=1.1)  # for a stage's examples


def stream_keys(memory: Memory, slots: Tensor, stage: str) -> Tensor:
    """Keys of each session's own noise for one stage."""
    return noise_key(memory.seeds[slots], zlib.crc32(stage.encode()))


def token_mask(vocabulary: int, tokens: Iterable[int], device: torch.device) -> Tensor:
    mask = torch.zeros(vocabulary, dtype=torch.bool)
    mask[list(tokens)] = True
    return mask.to(device)


class Sampler:
    """Draws each session's tokens, and keeps its last token, stop flag, cap and history in slot state."""

    def __init__(self, memory: Memory, name: str, stops: Tensor, banned: Tensor | None) -> None:
        self.name = name
        self.banned = banned
        self.tokens = memory.slot_state(dtype=torch.int64)
        self.stopped = memory.slot_state(dtype=torch.bool)
        self._remaining = memory.slot_state(dtype=torch.int64)
        self._settings = memory.slot_state(len(Sampling._fields))
        self._history = memory.slot_state(PENALTY_WINDOW, dtype=torch.int32, fill=-1)
        self._stops = stops
        self._memory = memory

    def begin(self, slots: Tensor, caps: Tensor, settings: Tensor | None = None) -> None:
        self._remaining[slots] = caps
        self._history.index_fill_(0, slots, -1)
        if settings is not None:
            self._settings[slots] = settings

    def choose(self, slots: Tensor, logits: Tensor, positions: Tensor, banned: Tensor | None) -> tuple[Tensor, Tensor]:
        """Draws each row's (token, stop). The position is the noise counter, so it moves only if a step is kept."""
        keys = stream_keys(self._memory, slots, self.name)
        tokens = sample(logits, slots, self._settings, keys, positions, history=self._history, banned=banned)
        remaining = self._remaining[slots] - 1
        stopped = self._stops[tokens] | (remaining <= 0)
        self.tokens[slots] = tokens
        self.stopped[slots] = stopped
        self._remaining[slots] = remaining
        self._history[slots, positions % PENALTY_WINDOW] = tokens.int()
        return tokens, stopped

    def step(self, decode: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> "Step":
        """Makes the stage of one decoding step. `decode(slots, tokens)` gives logits and positions."""

        def advance(slots: Tensor) -> tuple[Tensor, Tensor]:
            return self.choose(slots, *decode(slots, self.tokens[slots]), self.banned)

        return Step(self.name, self.stopped, advance)


class Step(Stage):
    """The stage that `SessionCore.repeat` runs. `advance(slots)` gives each row's (token, stop), and sets `stopped`."""

    graphed = True

    def __init__(self, name: str, stopped: Tensor, advance: Callable[[Tensor], tuple[Tensor, Tensor]]) -> None:
        self.name = name
        self.stopped = stopped
        self._advance = advance

    def forward(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        # A lookahead past the stop goes to scratch, and so changes nothing.
        return self._advance(slots * self.stopped[slots].logical_not())
