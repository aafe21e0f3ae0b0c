"""Holds a tool call to its JSON schema, token by token, with llguidance."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from antiphon.model_defs.text.chat_format import ChatFormat, Tool
from antiphon.scheduler.errors import InvalidInput, ModelError

# One spacing, so that a model cannot write white space for ever. A keyword that llguidance lacks is ignored.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}


class Grammars:
    """Makes the grammars of one model's calls. Each runs from the tool's name to the end of its arguments."""

    def __init__(self, chat: ChatFormat, vocabulary: int, stops: Collection[int]) -> None:
        from llguidance import LLTokenizer

        self._tokenizer = LLTokenizer(chat.tokenizer.to_str(), n_vocab=vocabulary, eos_token=min(stops))
        self._between = chat.calls.before_arguments

    def of(self, tools: Sequence[Tool]) -> "CallGrammar":
        matcher = self._matcher(tools)
        if matcher.is_error():
            bad, error = next(
                (t, m.get_error()) for t in tools if (m := self._matcher([t])).is_error() or t is tools[-1]
            )
            cause = error or matcher.get_error()
            raise InvalidInput(f"the parameters of the tool {bad['name']!r} cannot be used: {cause.splitlines()[0]}")
        return CallGrammar(matcher, self._tokenizer, self._between)

    def _matcher(self, tools: Sequence[Tool]) -> Any:
        from llguidance import LLMatcher

        openings = (json.dumps(json.dumps(tool["name"])[1:-1] + self._between) for tool in tools)
        rules = ["start: " + " | ".join(f"{opening} arguments_{n}" for n, opening in enumerate(openings))]
        for number, tool in enumerate(tools):
            closed = {"additionalProperties": False} if "properties" in tool["parameters"] else {}
            schema = closed | tool["parameters"] | {"type": "object", "x-guidance": _STYLE}
            rules.append(f"arguments_{number}: %json {json.dumps(schema)}")
        return LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark("\n".join(rules)), log_level=0)


class CallGrammar:
    """A place in one call's grammar."""

    def __init__(self, matcher: Any, tokenizer: Any, between: str) -> None:
        self._matcher, self._tokenizer, self._between = matcher, tokenizer, between
        self._tokens: list[int] = []

    def begin(self) -> "CallGrammar":
        """A copy of this one, which must be at its start."""
        return CallGrammar(self._matcher.deep_copy(), self._tokenizer, self._between)

    @property
    def complete(self) -> bool:
        return bool(self._matcher.is_accepting())

    def allowed(self) -> NDArray[np.uint8]:
        """A bit for each token that may come next, lowest first."""
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)

    def take(self, token: int) -> None:
        self._tokens.append(token)
        if not self._matcher.consume_token(token):
            raise ModelError(f"a tool call left its grammar: {self._matcher.get_error().splitlines()[0]}")

    def call(self) -> tuple[str, str]:
        """The name and the arguments of a complete call."""
        name, _, arguments = self._tokenizer.decode_str(self._tokens).partition(self._between)
        return json.loads(f'"{name}"'), arguments
