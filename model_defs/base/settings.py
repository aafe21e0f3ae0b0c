"""A session's settings and a runtime's options. Each model declares its own, with types, ranges and defaults."""

import math
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    NamedTuple,
    NewType,
    Self,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)


class Range(NamedTuple):
    """The values that a number may take, as in `Annotated[float, Range(0, 1)]`."""

    least: float
    most: float
    above: bool = False  # `least` itself is excluded


INTERNAL = "internal"  # annotates a setting that only the server or a benchmark may give

Json = NewType("Json", str)  # the caller gives any value that JSON can hold, and the model gets its text
Temperature = Annotated[float, Range(0, 100)]  # 0 is greedy
TopK = Annotated[int, Range(0, 10**7)]  # 0 is off
TopP = Annotated[float, Range(0, 1, above=True)]
RepetitionPenalty = Annotated[float, Range(0.01, 100)]
Speed = Annotated[float, Range(0.25, 4)]  # of speech, over the voice's own
# For benchmarks. The call starts with the pages of one this old, which hold leftovers but cost as much to read.
AgeSeconds = Annotated[float, INTERNAL]


class Declaration(NamedTuple):
    """What a setting's annotation says, in a form that can be sent to another process."""

    type: Any  # bool, int, float, str or Json; None for any other, which the model must check itself
    range: Range
    internal: bool


@dataclass_transform(frozen_default=True, kw_only_default=True)
class _Declared:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    @cache
    def declared(cls) -> dict[str, Declaration]:
        """Each field's declaration, by name."""
        return {name: _declaration(hint) for name, hint in get_type_hints(cls, include_extras=True).items()}


class Options(_Declared):
    """Choices that are made once, when a model is loaded. A subclass declares them as annotated fields."""


class Settings(_Declared):
    """The settings that every model takes. A subclass adds a model's own as annotated fields with defaults."""

    seed: Annotated[int, Range(0, 2**63 - 1)] = 0
    live: bool = False
    max_seconds: Annotated[float | None, Range(0, 10**9, above=True)] = None

    @classmethod
    def where_declared(cls, **values: Any) -> Self:
        """Settings from those of `values` that this model takes and that are not None. They are not checked."""
        return cls(**{name: value for name, value in values.items() if name in cls.declared() and value is not None})


def _declaration(hint: Any) -> Declaration:
    options = [each for each in get_args(hint) if each is not NoneType]
    if get_origin(hint) in (Union, UnionType) and len(options) == 1:
        return _declaration(options[0])
    if get_origin(hint) is Annotated:
        inner, *marks = get_args(hint)
        own = _declaration(inner)
        return Declaration(own.type, next((m for m in marks if isinstance(m, Range)), own.range), INTERNAL in marks)
    return Declaration(hint if hint in (bool, int, float, str, Json) else None, Range(-math.inf, math.inf), False)
