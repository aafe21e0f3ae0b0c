"""A conversation as a language model's prompt. What a user or a tool writes can never become a control token."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, Self

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.model_defs.text.tokenizer import encode, load_tokenizer, plain_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n"
)
_PLAIN = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}assistant:"
_BREAK = "\ue000"  # a private character, put inside any control token that a user spells out
_TOOLS = """You can call these tools:
{}
To call one, write <tool_call>{{"name": "its name", "arguments": {{its arguments}}}}</tool_call>. \
Its result comes back in <tool_response>."""

Tool = dict[str, Any]  # a name, a description, and a JSON schema of its parameters


class Call(NamedTuple):
    """A call of a tool. `arguments` is JSON."""

    id: str
    name: str
    arguments: str


class Message(NamedTuple):
    role: str  # system, user, assistant or tool
    content: str
    calls: tuple[Call, ...] = ()  # that an assistant makes
    call_id: str = ""  # that a tool answers

    @property
    def characters(self) -> int:
        return len(self.content) + sum(len(call.arguments) for call in self.calls)

    def as_json(self) -> dict[str, Any]:
        """The message in the form of OpenAI's chat API."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in self.calls
        ]
        optional = {"tool_calls": calls, "tool_call_id": self.call_id}
        return {"role": self.role, "content": self.content} | {key: value for key, value in optional.items() if value}


class CallFormat(NamedTuple):
    """How a model writes a call: the text before the tool's name, and between that and its arguments."""

    before_name: str
    before_arguments: str


OWN_CALLS = CallFormat('<tool_call>{"name": "', '", "arguments": ')  # for a template that has no tools


class ChatFormat:
    """A tokenizer with its chat template. `tool_template` is for prompts with tools, if the checkpoint has a second."""

    def __init__(
        self, tokenizer: Tokenizer, template: str, bos: str = "", eos: str = "", tool_template: str | None = None
    ) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer = tokenizer
        self.eos: int | None = tokenizer.token_to_id(eos)
        self._plain = plain_tokenizer(tokenizer)
        added = sorted(
            (token.content for token in tokenizer.get_added_tokens_decoder().values()), key=len, reverse=True
        )
        self._control = re.compile(f"({'|'.join(map(re.escape, added)) or '(?!)'})")
        # The template comes with the checkpoint, so it runs in Jinja's sandbox, with the settings it was written for.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        known = {"bos_token": bos, "eos_token": eos, "raise_exception": _refuse}
        self._template, self._tool_template = (
            jinja.from_string(t, known) for t in (template, tool_template or template)
        )
        native = self._find_call_format()
        self.calls, self._knows_tools = native or OWN_CALLS, bool(native)

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.json("tokenizer_config.json")
        template, named = config.get("chat_template"), {}
        if isinstance(template, list):
            named = {each["name"]: each["template"] for each in template}
            template = named["default"]
        if not template and (path := checkpoint.find("chat_template.jinja")):
            template = path.read_text("utf-8")
        marks = [config.get(key) or "" for key in ("bos_token", "eos_token")]
        bos, eos = (mark["content"] if isinstance(mark, dict) else mark for mark in marks)
        return cls(load_tokenizer(checkpoint), template or _PLAIN, bos, eos, named.get("tool_use"))

    def encode(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[int]:
        """The prompt for the next reply."""
        if not self._knows_tools:
            messages, tools = _tools_as_text(messages, tools), ()
        try:
            text = self._render(messages, tools)
        except TemplateError:  # many take only users and assistants, strictly in turn
            text = self._render(_alternating(_tools_as_text(messages, tools)), ())
        if _BREAK not in text:
            return list(encode(self.tokenizer, text).ids)
        tokens: list[int] = []
        for index, part in enumerate(self._control.split(text)):
            tokens += [self.tokenizer.token_to_id(part)] if index % 2 else self.plain(part.replace(_BREAK, ""))
        return tokens

    def plain(self, text: str) -> list[int]:
        """The tokens of text in which nothing is a control token."""
        return list(encode(self._plain, text).ids)

    def without_first(self, text: str, tokens: int) -> str:
        offsets = encode(self._plain, text).offsets
        return text[offsets[min(tokens, len(offsets)) - 1][1] :] if offsets else ""

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool], prompt: bool = True) -> str:
        given = [message.as_json() for message in messages]
        ids: dict[str, str] = {}  # Mistral's templates take only nine letters and digits
        for message in given:
            for call in message.get("tool_calls", ()):
                call["id"] = ids.setdefault(call["id"], f"call{len(ids):05}")
                with suppress(ValueError, RecursionError):
                    call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            if "tool_call_id" in message:
                message["tool_call_id"] = ids.get(message["tool_call_id"], "call99999")
        offered = [{"type": "function", "function": tool} for tool in tools] or None
        return (self._tool_template if tools else self._template).render(
            messages=self._defused(given),
            tools=self._defused(offered),
            add_generation_prompt=prompt,
            enable_thinking=False,
        )

    def _defused(self, value: Any) -> Any:
        """The value, with a break inside each control token that its strings spell out."""
        if isinstance(value, dict):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._defused, value))
        return self._control.sub(lambda found: _BREAK.join(found[0]), value) if isinstance(value, str) else value

    def _find_call_format(self) -> CallFormat | None:
        """How the template writes a call, seen from an example. None unless that is JSON, as a grammar can hold it."""
        tool = {"name": "QQQ", "description": "d", "parameters": {"type": "object", "properties": {}}}
        asked, call = [Message("user", "u")], Call("1", "QQQ", '{"z": 7}')
        try:
            prompt = self._render(asked, [tool])
            whole = self._render([*asked, Message("assistant", "", (call,))], [tool], prompt=False)
        except (TemplateError, TypeError):
            return None
        reply = re.sub(r"<think>\s*</think>\s*", "", whole[shared_length(prompt, whole) :])
        found = re.match(r'(.*?)QQQ(".*?)\{"z": 7\}', reply, re.DOTALL)
        return (
            CallFormat(found[1], found[2]) if found and "QQQ" in prompt and not self._control.search(found[2]) else None
        )


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the start that two sequences have in common."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The same conversation in plain messages, with the tools in the system prompt."""
    plain = []
    for role, content, calls, _ in messages:
        written = "".join(
            f"{OWN_CALLS.before_name}{c.name}{OWN_CALLS.before_arguments}{c.arguments}}}</tool_call>" for c in calls
        )
        result = f"<tool_response>{content}</tool_response>"
        plain.append(Message("user", result) if role == "tool" else Message(role, content + written))
    if not tools:
        return plain
    instructions = f"{plain.pop(0).content}\n\n" if plain and plain[0].role == "system" else ""
    return [Message("system", instructions + _TOOLS.format("\n".join(map(_to_json, tools)))), *plain]


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Plain messages as a user's and an assistant's in turn, from the user's first to the user's last."""
    merged = [Message("user", "")]
    for role, content, *_ in [*messages, Message("user", "")]:
        if (role := "assistant" if role == "assistant" else "user") == merged[-1].role:
            content = "\n\n".join(filter(None, (merged.pop().content, content)))
        merged.append(Message(role, content))
    return merged


def _to_json(value: object, indent: int | None = None, **_: object) -> str:
    """Jinja's filter of that name, without its escapes for HTML, as templates expect it."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
