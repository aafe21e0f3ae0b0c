"""Rewrite rules: a pattern, and what replaces its matches."""

from collections.abc import Callable, Iterable
from typing import Any

import regex

Replacement = str | Callable[[Any], str]
Rules = list[tuple[Any, Replacement]]


def rules(*pairs: tuple[str, Replacement]) -> Rules:
    return [(regex.compile(pattern), replacement) for pattern, replacement in pairs]


def rewrite(text: str, steps: Rules) -> str:
    for pattern, replacement in steps:
        text = pattern.sub(replacement, text)
    return text


def table(entries: str) -> dict[str, str]:
    """Parses "key value, key value". A value may have several words."""
    return dict(entry.strip().split(" ", 1) for entry in entries.split(","))


def any_of(words: Iterable[str]) -> str:
    """A pattern that matches any of `words`, the longest first."""
    return f"(?:{'|'.join(map(regex.escape, sorted(words, key=len, reverse=True)))})"
