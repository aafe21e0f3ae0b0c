"""Turns the flags that choose a model into the arguments of `Runtime`."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any


def parse_weights(text: str | None) -> str | dict[str, str] | None:
    """Parses `--weights`: one source, or a source for each part, as in `ear=A,thinker=B`."""
    if not text or not re.match(r"\w+=", text) or Path(text).exists():
        return text
    parts = (part.partition("=") for part in text.split(",") if part.strip())
    return {name.strip(): source.strip() for name, _, source in parts}


def runtime_arguments(arguments: Namespace) -> dict[str, Any]:
    """The arguments of `Runtime` but the model and limits. A switch that is not given is left to the environment."""
    plain = {name: getattr(arguments, name) for name in ("device", "precision", "kv_cache", "attention")}
    switches = {name: getattr(arguments, name) or None for name in ("eager", "unchecked")}
    return {"weights": parse_weights(arguments.weights), **plain, **switches}
