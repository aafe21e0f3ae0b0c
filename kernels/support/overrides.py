"""Ways for a thread to change what the kernels do: to count their launches, or to time their torch references."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from torch import Tensor

T = TypeVar("T")


class Recorder(Protocol):
    """Is told of each launch along the path that CUDA takes, in place of running it."""

    def kernel(self, name: str, given: Mapping[str, Any], programs: int) -> None: ...
    def attention(self, q: Tensor, pages: Any, layout: Any, window: int) -> Tensor: ...


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
references_only: ContextVar[bool] = ContextVar("references_only", default=False)


@contextmanager
def overriding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Gives a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
