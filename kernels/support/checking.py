"""Compares kernels with their references, on the arguments that a model gives them."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from antiphon.kernels.support.overrides import overriding

P = ParamSpec("P")
R = TypeVar("R")

KERNELS: list[str] = []  # of the files imported so far
CHECKED_PAGES = 128
TOLERANCE = 0.03  # of the largest value: four steps of bfloat16
_COARSE = torch.float8_e4m3fn, torch.uint8  # fp8, and pairs of int4
_COARSE_TOLERANCE = 0.15  # for what is written in those, where one step is up to an eighth

_mismatches: ContextVar[dict[str, str] | None] = ContextVar("mismatches", default=None)


@contextmanager
def checking() -> Iterator[dict[str, str]]:
    """Every kernel that this thread calls also runs its reference. Yields what differed, by the kernel's name.

    A batch must be slot 1 alone, on pages below CHECKED_PAGES: the reference works on a copy of only those.
    """
    mismatches: dict[str, str] = {}
    with overriding(_mismatches, mismatches):
        yield mismatches


def checked(
    *updates: str, rows: int = 4, spoils: str = "", probe: Callable[..., tuple[str, dict[str, Any]]] | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates a kernel `f`, so that `checking` can compare it with the `f_reference` beside it.

    It `updates` some arguments in place, within their first `rows`, and `spoils` another. A `probe` takes its
    arguments, and gives the back end's name and harder arguments to compare on.
    """

    def decorate(kernel: Callable[P, R]) -> Callable[P, R]:
        KERNELS.append(kernel.__name__)

        def compare(name: str, given: dict[str, Any], mismatches: dict[str, str]) -> Any:
            state = {key: given[key][:rows] for key in updates if given[key] is not None}
            copies = {key: tensor.clone() for key, tensor in state.items()}
            spoilt = {spoils: given[spoils].clone()} if spoils else {}
            result = kernel(**given)  # type: ignore[call-arg]
            expected = kernel.__globals__[f"{kernel.__name__}_reference"](**given | copies | spoilt)
            got = [*as_tuple(result), *state.values()]
            error = difference(_widened(got), _widened([*as_tuple(expected), *copies.values()]))
            coarse = any(value.dtype in _COARSE for value in got if not isinstance(value, Tensor))
            if error > (_COARSE_TOLERANCE if coarse else TOLERANCE):
                mismatches.setdefault(name, f"differs from its reference {by_how_much(error)}")
            return result

        @wraps(kernel)
        def call(*args: P.args, **named: P.kwargs) -> R:
            if (mismatches := _mismatches.get()) is None:
                return kernel(*args, **named)
            given = inspect.signature(kernel).bind(*args, **named).arguments
            if not probe:
                return compare(kernel.__name__, given, mismatches)  # type: ignore[no-any-return]
            backend, harder = probe(**given)
            compare(f"{kernel.__name__} ({backend})", given | harder, mismatches)
            return kernel(*args, **named)

        return call

    return decorate


def _widened(values: list[Any]) -> Iterator[Tensor]:
    """Yields the values as tensors. Pages, and whatever else has scales, become the numbers that they stand for."""
    for value in values:
        yield from [value] if isinstance(value, Tensor) else as_tuple(value.widened())


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def difference(got: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The largest error in any pair, as a share of the largest expected value. Unequal integers or a NaN give inf."""
    errors = [0.0]
    for one, other in zip(got, expected, strict=True):
        if not one.is_floating_point():
            errors.append(0.0 if torch.equal(one, other) else math.inf)
        elif not torch.equal(one := one.float(), other := other.float()):
            gap = (one - other).abs_().masked_fill_((one == other) | one.isnan() & other.isnan(), 0).max()
            share = gap / other.nan_to_num(0, 0, 0).abs_().max()
            errors.append(float(share.nan_to_num(math.inf, math.inf)) if gap else 0.0)
    return max(errors)


def by_how_much(error: float) -> str:
    return "altogether" if error == math.inf else f"by {error:.0%} of the largest value"
