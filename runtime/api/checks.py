"""Checks of a caller's arguments. Past these, the core trusts its types.

They use no validation library, as the GPU check runs on machines where nothing can be installed.
"""

import json
import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from antiphon.model_defs.base.settings import Declaration, Json
from antiphon.scheduler.errors import InvalidInput


def check_number(
    name: str, value: object, *, least: float = 0, most: float = math.inf, whole: bool = False, above: bool = False
) -> Any:
    """Checks a number's range, and returns it as Python's own, as numpy's overflow. `above` excludes `least` itself."""
    if isinstance(value, Integral if whole else Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, Integral) else float(value)
        if least <= number <= most and not (above and number == least):
            return number
    bounds = f"{'above' if above else 'of at least'} {least}" + (f" and at most {most}" if most < math.inf else "")
    raise InvalidInput(f"{name} must be a {'whole number' if whole else 'number'} {bounds}, not {value!r}")


def check_text(name: str, value: object, most: float = math.inf) -> None:
    if not isinstance(value, str):
        raise InvalidInput(f"{name} must be a string, not {type(value).__name__}")
    if len(value) > most:
        raise InvalidInput(f"{name} has {len(value):,} characters, and the limit is {most:,}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(f"{name} is not valid Unicode: it has a lone surrogate at index {error.start}") from None


def as_json(name: str, value: object) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"{name} cannot be written as JSON: {error}") from None


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise InvalidInput(f"{name} must be True or False, not {value!r}")


def check_setting(name: str, value: object, declared: Declaration, most_characters: int) -> Any:
    """A session's setting in the form that its model gets, once it has met the model's declaration."""
    if declared.type in (int, float):
        return declared.type(check_number(name, value, whole=declared.type is int, **declared.range._asdict()))
    if declared.type is Json:
        value = as_json(name, value)
    if declared.type in (str, Json):
        check_text(name, value, most_characters)
    elif declared.type is bool:
        check_flag(name, value)
    return value
