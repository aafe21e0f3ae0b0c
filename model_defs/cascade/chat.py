"""One session's conversation: its history, the window over it, and which of its tokens are in the pages."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from antiphon.model_defs.base.sampler import Sampling
from antiphon.model_defs.cascade.thinker import Thinker
from antiphon.model_defs.text.tokenizer import Message, stream_decoder
from antiphon.scheduler.errors import ContextFull
from antiphon.scheduler.events import Reason
from antiphon.scheduler.inputs import Request
from antiphon.scheduler.session import SessionCore

TOKEN_CHARACTERS = 8  # about twice the mean of English
LEAST_TURN_TOKENS = 32  # what the instructions must leave free


@dataclass
class Exchange:
    """A user's turn and its reply, as pieces of text with the seconds that each takes to say."""

    words: str
    request: Request | None  # until the reply has been cut to what was heard
    reply: list[tuple[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class SessionConfig:
    """A session's instructions, context size and sampling."""

    instructions: list[Message]
    opening: tuple[int, ...]  # the tokens that every prompt with these instructions begins with
    context_tokens: int
    sampling: Sampling

    @classmethod
    def of(cls, thinker: Thinker, instructions: str, sampling: Sampling, turn_tokens: int | None) -> "SessionConfig":
        system = [Message("system", instructions)] if instructions else []
        one, other = (thinker.format.encode([*system, Message("user", words)]) for words in ("a", "1"))
        if len(one) + LEAST_TURN_TOKENS > thinker.context_tokens:
            raise ContextFull(
                f"the instructions take {len(one)} tokens, which leaves no room in a context of "
                f"{thinker.context_tokens} (limit: context_tokens)"
            )
        context = thinker.context_tokens
        if turn_tokens is not None:
            context = min(context, len(one) + LEAST_TURN_TOKENS + turn_tokens)
        return cls(system, tuple(one[: _shared_length(one, other)]), context, sampling)


class Chat:
    """A session's history, and the thinker's replies to it."""

    def __init__(self, s: SessionCore, thinker: Thinker, config: SessionConfig) -> None:
        self.history: list[Exchange] = []
        self._s, self._thinker = s, thinker
        self._pages = s.pages[thinker.kv.pool]
        self._cached: list[int] = []
        self.follow(config)

    def follow(self, config: SessionConfig) -> None:
        """Takes new settings, from the next reply on. The pages keep what the old and new prompts both begin with."""
        thinker, self._config = self._thinker, config
        self._settings = np.array(config.sampling, np.float32)
        frame = len(thinker.format.encode([*config.instructions, Message("user", "")]))
        self._cap = min(thinker.reply_tokens, (config.context_tokens - frame) // 2)
        self._room = config.context_tokens - self._cap
        self._refill = frame + (self._room - frame) // 4

    def remember(self, words: str, reply: str) -> None:
        """Adds an exchange that took place elsewhere. What could never fit goes now, so that tokenising stays quick."""
        most = TOKEN_CHARACTERS * self._room
        self.history.append(Exchange(words[-most // 4 :], None, [(reply[-most // 4 :], 0.0)]))
        while sum(TOKEN_CHARACTERS * 8 + len(e.words) + sum(len(t) for t, _ in e.reply) for e in self.history) > most:
            del self.history[0]

    async def open(self) -> None:
        """Puts the instructions in the pages."""
        opening = self._config.opening
        if opening:
            await self._s.prompt(self._thinker.kv.pool, opening, len(opening), lambda: self._feed(opening, 1))
        self._cached = list(opening)

    async def write(self, deliver: Callable[[str], Awaitable[None]]) -> Reason:
        """Answers the last turn of the history, token by token."""
        prompt, thinker = self._prompt(), self._thinker
        first = await self._feed(prompt, self._cap)
        self._pages.grow(len(prompt) + self._cap)
        decode = stream_decoder(thinker.format.tokenizer)
        fed: list[int] = []
        async for token in self._s.repeat(thinker.step, first):
            self._cached += fed  # a token is in the pages once the next one has been chosen
            fed = [token]
            if token not in thinker.stops and (text := decode(token)):
                await deliver(text)
        self._pages.trim(len(self._cached))
        return Reason.COMPLETE if fed[0] in thinker.stops else Reason.CAPPED

    async def _feed(self, tokens: Sequence[int], cap: int) -> tuple[int, bool]:
        del self._cached[_shared_length(self._cached, tokens[:-1]) :]
        self._pages.trim(len(self._cached))
        self._pages.grow(len(tokens))
        while True:
            kept = len(self._cached)
            chunk = tokens[kept : kept + self._thinker.chunk_tokens]
            token, stop = await self._s.call(self._thinker, np.array(chunk, np.int64), kept, cap, self._settings)
            self._cached += chunk
            if len(self._cached) == len(tokens):
                return token, stop

    def _prompt(self) -> list[int]:
        """The tokens to answer. If the context is full, most of the history goes at once: what stays is fed again."""
        for exchange in self.history[:-1]:
            self._cut_to_heard(exchange)
        last = self.history[-1]
        last.words = last.words[-TOKEN_CHARACTERS * self._room :]  # so that tokenising never takes long
        tokens = self._encode()
        if len(tokens) > self._room:
            while len(tokens) > self._refill and len(self.history) > 1:
                del self.history[: max(1, len(self.history) // 8)]
                tokens = self._encode()
            while len(tokens) > self._room:
                last.words = self._thinker.format.without_first(last.words, len(tokens) - self._room)
                tokens = self._encode()
        return tokens

    def _encode(self) -> list[int]:
        messages = list(self._config.instructions)
        for exchange in self.history:
            unanswered = f"{messages.pop().content} " if messages and messages[-1].role == "user" else ""
            messages.append(Message("user", unanswered + exchange.words))
            if reply := "".join(text for text, _ in exchange.reply).strip():
                messages.append(Message("assistant", reply))
        return self._thinker.format.encode(messages)

    def _cut_to_heard(self, exchange: Exchange) -> None:
        request = exchange.request
        if not request or not (request.cancelled or request.truncated_seconds < request.sent_seconds):
            return
        kept = request.sent_characters
        if any(seconds for _, seconds in exchange.reply):
            kept = _characters_within(exchange.reply, self._s.heard_seconds(request))
        exchange.reply = [("".join(text for text, _ in exchange.reply)[:kept], 0.0)]
        exchange.request = None


def _characters_within(reply: list[tuple[str, float]], heard_seconds: float) -> int:
    """How many characters of whole words were heard. Within a phrase, time is taken to be even over its characters."""
    kept = 0
    for text, seconds in reply:
        if seconds > heard_seconds + 1e-3:
            reached = len(text) * heard_seconds / seconds
            return kept + max((word.end() for word in re.finditer(r"\S+", text) if word.end() <= reached), default=0)
        kept, heard_seconds = kept + len(text), heard_seconds - seconds
    return kept


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
