"""The text of tool calling, in the form that the model was trained on."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from antiphon.scheduler.events import ToolCall

# Not prose, but the model's protocol: other words here would be a prompt that it has never seen.
_PROTOCOL = """You can use the following tools to assist the user if required:
<AVAILABLE_TOOLS>{}</AVAILABLE_TOOLS>

If you decide to call any tool(s), use the following format:
<TOOLCALL>[{{"name": "tool_name1", "arguments": "tool_args1"}}, {{"name": "tool_name2", "arguments": "tool_args2"}}]\
</TOOLCALL>

The user will execute tool-calls and return responses from tool(s) in this format:
<TOOL_RESPONSE>[{{"tool_response1"}}, {{"tool_response2"}}]</TOOL_RESPONSE>

Based on the tool responses, you can call additional tools if needed, correct tool calls if any errors are found, \
or just respond to the user."""
_ESCAPES = {ord(mark): f"\\u{ord(mark):04x}" for mark in "<>&'"}  # as Jinja's tojson wrote them in training

log = logging.getLogger("antiphon")


def with_tools(instructions: str, tools: list[dict[str, Any]]) -> str:
    if not tools:
        return instructions
    protocol = _PROTOCOL.format(json.dumps(tools, sort_keys=True).translate(_ESCAPES))
    return f"{instructions}\n\n{protocol}" if instructions else protocol


class ToolChannel:
    """One session's calls and replies."""

    def __init__(self, names: set[str]) -> None:
        self._names = names
        self._spans: list[list[str]] = []  # the ids of calls that were made together, until all have results
        self._results: dict[str, object] = {}
        self._count = 0

    def calls(self, span: str) -> list[ToolCall]:
        """The tool calls in a span of text. One that does not parse, or that names no tool of ours, is left out."""
        written, calls = list[Any](), []
        with _unless_malformed():
            parsed = json.loads(re.sub(r"^\s*<TOOLCALL>|</TOOLCALL>\s*$", "", span))
            written = parsed if isinstance(parsed, list) and parsed else [parsed]
        for call in written:
            with _unless_malformed():
                if call["name"] not in self._names:
                    raise LookupError("it names no tool of this session")
                calls.append(ToolCall(f"call_{self._count}", call["name"], _arguments(call.get("arguments", {}))))
                self._count += 1
        if calls:
            self._spans.append([call.id for call in calls])
        return calls

    def reply(self, call_id: str, result: object) -> str:
        """The text to force, once every call of a span has its result. They go in the order of the calls."""
        self._results[call_id] = result
        span = next(span for span in self._spans if call_id in span)
        if not self._results.keys() >= set(span):
            return ""
        self._spans.remove(span)
        return f"<TOOL_RESPONSE>{json.dumps([self._results.pop(own) for own in span])}</TOOL_RESPONSE>"


@contextmanager
def _unless_malformed() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        log.warning("the model wrote a tool call that cannot be used (%s)", type(error).__name__)


def _arguments(value: object) -> dict[str, Any]:
    """A call's arguments. They may come as a string, as in the prompt's own example."""
    value = json.loads(value or "{}") if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise TypeError("its arguments are not a mapping")
    return value
