"""wetext's English grammar, which reads dates, times, fractions, units, states and email addresses.

It only ever gets a span that a rule has recognised. Given whole sentences, it reads "1,200 people" as "thousand two
hundred people", "No. OK" as "number OK" and "5 m" as "five minutes", and it fails on some characters.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

Read = Callable[[str], str]  # gives a span's reading, or the span itself if it has none


@lru_cache(maxsize=1024)
def read_span(span: str) -> str:
    try:
        return str(normalizer().normalize(span)) or span
    except AssertionError:  # how wetext says that its grammar has no path for the span
        return span


@cache
def normalizer() -> Any:
    """Loads wetext, which takes most of a second."""
    from wetext import Normalizer

    return Normalizer(lang="en", operator="tn")
