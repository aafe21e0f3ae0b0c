"""A stage holds arithmetic over a batch of slots, and sees only tensors."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

Outputs = Tensor | tuple[Tensor, ...]

PACKED_ROWS = 16  # in every graph of a packed stage
PACKED_CALLS = 12  # of those rows. The others share the padding, which then fits the scratch slot's page table


class Stage(ABC):
    """One batched step of a model. A call's inputs are numpy arrays or Python numbers, and gain a batch axis in front.

    Calls share a batch when their first inputs have one shape. No stage reads a tensor's values on the host.
    """

    name: str
    max_batch = 256
    graphed = False  # it is packed, or is called only with the shapes of `examples`, so CUDA graphs can hold it
    prefill = False  # long work: it spends the tick's budget of tokens
    rows_per_token = 1  # of its first input, in that budget
    urgent = False  # very short work, which is due at once, so that calls reach their next stage together
    background = False  # it runs only when no live call waits for another stage
    phase: int | None = None  # its place, from 0, among stages that calls move through as a cohort
    packed = False  # first inputs are joined end to end, and `forward` gets their lengths as `counts=`
    max_tokens: int  # in a batch of a packed stage

    @abstractmethod
    def forward(self, slots: Tensor, *inputs: Any, **lengths: Any) -> Outputs:
        """Runs a batch: `slots` is int64 [B], each output [B, ...]. Padding rows have slot 0 and all-zero inputs."""

    def examples(self) -> list[tuple[Any, ...]]:
        """One call's inputs, for each shape of a graphed stage and for some shape of any other.

        The start-up check runs them, so they should be from the middle of a call, and sample with `EVERY_RULE`.
        """
        return [()]


class PromptStage(Stage):
    """Reads chunks of prompts, of any lengths, into pages. It has a graph for each bucket of tokens."""

    graphed = prefill = packed = True
    max_batch = PACKED_CALLS

    def __init__(self, chunk_tokens: int, context_tokens: int) -> None:
        self.max_tokens = min(chunk_tokens, PACKED_CALLS * context_tokens)
