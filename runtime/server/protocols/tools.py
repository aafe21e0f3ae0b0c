"""Tools as OpenAI's protocols declare and answer them."""

import logging
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from antiphon.server.config import ServerLimits
from antiphon.server.engine.interface import ModelInfo
from antiphon.server.transport.json_fields import JsonFields, parse

CHOICE_BYTES = 1024

log = logging.getLogger("antiphon")


def read_tools(model: ModelInfo, holder: JsonFields, name: str = "tools") -> list[Any]:
    """The tools that a field declares. A model that has none gets none, as agents send theirs to any model."""
    holder.value(name, model.limits.input_characters)
    if (tools := holder.items(name)) and "tools" not in model.settings:
        warn_once(f"a client has declared tools, which {model.name} cannot call: its calls go on without them")
        return []
    return tools


def read_tool_choice(model: ModelInfo, holder: JsonFields) -> Any:
    return holder.value("tool_choice", CHOICE_BYTES) if "tool_choice" in model.settings else None


def tool_result(output: str, limits: ServerLimits) -> object:
    """A tool's output as the JSON value that it most often holds, or else as the string that it is."""
    with suppress(msgspec.DecodeError, ValueError):
        parse(f'{{"output": {output}}}', limits)  # for its limits. Text that is not one value may pass it
        return msgspec.json.decode(output)
    return output


@cache
def warn_once(message: str) -> None:
    log.warning("%s", message)
