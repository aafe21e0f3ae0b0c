"""Turns the flags that choose a model into the arguments of `Runtime`."""

import json
import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from antiphon.model_defs.registry import find_model
from antiphon.scheduler.errors import InvalidInput


def parse_weights(text: str | None) -> str | dict[str, str] | None:
    """Parses `--weights`: one source, or a source for each part, as in `ear=A,thinker=B`."""
    if not text or not re.match(r"\w+=", text) or Path(text).exists():
        return text
    parts = (part.partition("=") for part in text.split(",") if part.strip())
    return {name.strip(): source.strip() for name, _, source in parts}


def parse_options(arguments: Namespace) -> dict[str, Any]:
    """Parses each `--option NAME=VALUE`. A value is JSON, such as `false` or `2`, unless the option takes text."""
    if not arguments.option:
        return {}
    declared, options = find_model(arguments.model).options_type.declared(), {}
    for name, equals, text in (option.partition("=") for option in arguments.option):
        if not equals:
            raise InvalidInput(f"--option takes NAME=VALUE, not {name!r}")
        options[name] = text
        if name in declared and declared[name].type is not str:
            with suppress(ValueError):  # the runtime then says what the option takes
                options[name] = json.loads(text.lower() if declared[name].type is bool else text)
    return options


def runtime_arguments(arguments: Namespace) -> dict[str, Any]:
    """The arguments of `Runtime` but the model and limits. A switch that is not given is left to the environment."""
    plain = {name: getattr(arguments, name) for name in ("device", "precision", "kv_cache", "attention", "threads")}
    switches = {name: getattr(arguments, name) or None for name in ("eager", "unchecked")}
    return {"weights": parse_weights(arguments.weights), "options": parse_options(arguments), **plain, **switches}
