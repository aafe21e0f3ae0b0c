"""A typical call of a model, described so that it can be planned and simulated without weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from antiphon.model_defs.base.stage import Stage

Script = Callable[..., Any]  # (slot, *one call's inputs) to that call's row of the stage's outputs


class StageRate(NamedTuple):
    """How often a call that hears and speaks all the time needs a stage."""

    per_second: float
    example: int = 0  # which of the stage's shapes


@dataclass(frozen=True)
class Workload:
    """How often a typical call runs each stage, and what the simulation takes the stages to return."""

    rates: Mapping[Stage, StageRate]  # of the graphed stages that recur
    scripts: Mapping[Stage, Script] = field(default_factory=dict)  # for stages whose outputs steer the coroutine
    full_seconds: float | None = None  # in which a call fills its context, if the model takes `age_seconds`
    picture_stages: tuple[Stage, ...] = ()  # each runs once for a picture


class ScriptedTokens:
    """Scripts the tokens of an autoregressive loop: each slot gives its own in order, and stops at the last."""

    def __init__(self) -> None:
        self._remaining: dict[int, list[int]] = {}

    def begin(self, slot: int, tokens: list[int]) -> tuple[int, bool]:
        self._remaining[slot] = tokens[::-1]
        return self.step(slot)

    def step(self, slot: int) -> tuple[int, bool]:
        """The slot's next (token, stop). A lookahead past the stop gets a token too, which is discarded."""
        tokens = self._remaining[slot]
        return (tokens.pop() if tokens else 0), not tokens
