"""The tools that a caller offers a model."""

import json
from typing import Any

from antiphon.scheduler.errors import InvalidInput


def parse_tools(text: str | None) -> list[dict[str, Any]]:
    """Parses a list of tools. Each may be bare, or wrapped in {"type": "function", "function": ...} as OpenAI's are."""
    given, tools = json.loads(text or "[]"), list[dict[str, Any]]()
    if not isinstance(given, list):
        raise InvalidInput(f"tools must be a list, not {type(given).__name__}")
    for number, entry in enumerate(given):
        tool = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(tool, dict) or not isinstance(tool.get("name"), str) or not tool["name"]:
            raise InvalidInput(f"tools[{number}] must be a mapping with a name")
        if any(tool["name"] == earlier["name"] for earlier in tools):
            raise InvalidInput(f"tools has two named {tool['name']!r}")
        tools.append({key: value for key, value in tool.items() if key != "type"})
    return tools
