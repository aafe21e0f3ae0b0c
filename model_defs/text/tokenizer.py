"""Tokens for text and for chats. What a user writes can never become a control token."""

import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, Self

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from antiphon.model_defs.loading.checkpoint import Checkpoint, reading

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n"
)
_PLAIN = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}assistant:"


class Message(NamedTuple):
    role: str
    content: str


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    with reading(path := checkpoint.file("tokenizer.json")):
        return Tokenizer.from_file(str(path))


def byte_tokenizer(specials: Sequence[str], first: bool = False) -> Tokenizer:
    """A tokenizer for generated weights: one token per byte, and the model's special tokens after them or `first`."""
    spellings = [*(specials if first else ()), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(specials))
    return tokenizer


def plain_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that knows no added tokens, for what users write."""
    unbounded: dict[str, object] = {"added_tokens": [], "truncation": None, "padding": None}
    return Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | unbounded))


def stream_decoder(tokenizer: Tokenizer) -> Callable[[int], str]:
    """A function that gives the text of each token of one reply. A character that spans tokens comes with its last."""
    stream = decoders.DecodeStream(skip_special_tokens=True)
    return lambda token: stream.step(tokenizer, token) or ""


class ChatFormat:
    """A tokenizer with its chat template."""

    def __init__(self, tokenizer: Tokenizer, template: str, bos: str = "", eos: str = "") -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer = tokenizer
        self.eos: int | None = tokenizer.token_to_id(eos)
        self._plain = plain_tokenizer(tokenizer)
        # The template comes with the checkpoint, so it runs in Jinja's sandbox, with the settings it was written for.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._template = jinja.from_string(template, {"bos_token": bos, "eos_token": eos, "raise_exception": _refuse})

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.json("tokenizer_config.json")
        template = config.get("chat_template")
        if isinstance(template, list):
            template = next(named["template"] for named in template if named["name"] == "default")
        if not template and (path := checkpoint.find("chat_template.jinja")):
            template = path.read_text("utf-8")
        marks = [config.get(key) or "" for key in ("bos_token", "eos_token")]
        bos, eos = (mark["content"] if isinstance(mark, dict) else mark for mark in marks)
        return cls(load_tokenizer(checkpoint), template or _PLAIN, bos, eos)

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """The prompt for the next reply. The template sees only placeholders, and the words are tokenised apart."""
        held = [{"role": message.role, "content": f"\0{index}\0"} for index, message in enumerate(messages)]
        frame = self._template.render(messages=held, add_generation_prompt=True, enable_thinking=False)
        tokens: list[int] = []
        for index, part in enumerate(re.split(r"\0(\d+)\0", frame)):
            tokenizer, text = (self._plain, messages[int(part)].content) if index % 2 else (self.tokenizer, part)
            tokens += tokenizer.encode(text, add_special_tokens=False).ids
        return tokens

    def without_first(self, text: str, tokens: int) -> str:
        offsets = self._plain.encode(text, add_special_tokens=False).offsets
        return text[offsets[min(tokens, len(offsets)) - 1][1] :]


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
