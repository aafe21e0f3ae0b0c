"""A stage holds arithmetic over a batch of slots, and sees only tensors."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

Outputs = Tensor | tuple[Tensor, ...]


class Stage(ABC):
    """Each input of a call is a numpy array or a Python number, and reaches `forward` with a batch axis in front.

    Calls share a batch when their first inputs have one shape. No stage reads a tensor's values on the host.
    """

    name: str
    max_batch = 256
    graphed = False  # it is called only with the shapes of `examples`, so each can be a CUDA graph
    prefill = False  # long, eager work: it spends the tick's budget of tokens
    rows_per_token = 1  # of its first input, in that budget
    packed = False  # first inputs are joined end to end, and `forward` gets their lengths as `counts=`

    @abstractmethod
    def forward(self, slots: Tensor, *inputs: Any, **lengths: Any) -> Outputs:
        """`slots` is int64 [B], and each output is [B, ...]. Padding rows have slot 0 and all-zero inputs."""

    def examples(self) -> list[tuple[Any, ...]]:
        """One call's inputs, for each shape of a graphed stage and for some shape of any other."""
        return [()]
