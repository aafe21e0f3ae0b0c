"""One session's use of the local thinker: the window over its messages, and which of their tokens are in the pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from antiphon.model_defs.cascade.grammar import CallGrammar
from antiphon.model_defs.cascade.settings import CascadeSettings
from antiphon.model_defs.cascade.thinker import Thinker
from antiphon.model_defs.cascade.writing import Brief, Deliver, SpeechFilter, Writing, next_turn
from antiphon.model_defs.text.chat_format import Message, shared_length
from antiphon.model_defs.text.tokenizer import beside_the_engine, stream_decoder
from antiphon.scheduler.errors import AtCapacity, ContextFull
from antiphon.scheduler.events import Reason
from antiphon.scheduler.session import SessionCore

TOKEN_CHARACTERS = 8  # about twice the mean of English
MOST_CUTS = 8  # each costs a new prompt
LEAST_TURN_TOKENS = 32  # what the instructions must leave free
TALK_SHARE = 0.75  # of the usual context. Long instructions lengthen the context, to leave this much for talk
CALL_TOKENS_PER_SECOND = 12  # both sides talking fast, with the template's tokens


@dataclass(frozen=True, eq=False)
class LocalBrief(Brief):
    """A brief, with what the local thinker works out from it."""

    opening: tuple[int, ...] = ()  # the tokens that every prompt with these instructions and tools begins with
    frame_tokens: int = 0  # of a prompt with no words of the user's
    characters: int = 0  # of the instructions and tools
    context_tokens: int = 0
    grammar: CallGrammar | None = None

    @classmethod
    def prepare(cls, thinker: Thinker, settings: CascadeSettings) -> Self:
        brief = Brief.of(settings)

        def prompt(words: str) -> list[int]:
            return thinker.format.encode([*brief.system(), Message("user", words)], brief.tools)

        one = prompt("a")
        if len(one) + LEAST_TURN_TOKENS > thinker.context_tokens:
            raise ContextFull(
                f"the instructions{' and tools' * bool(brief.tools)} take {len(one)} tokens, which leaves no room in a "
                f"context of {thinker.context_tokens} (limit: context_tokens)"
            )
        usual = thinker.usual_context_tokens
        context = min(thinker.context_tokens, max(usual, len(one) + int(TALK_SHARE * usual)))
        if settings.max_seconds is not None:
            talk = thinker.reply_tokens + math.ceil(settings.max_seconds * CALL_TOKENS_PER_SECOND)
            talk += 2 * len((settings.text or "").encode())  # the reply may take half of the context
            context = min(context, len(one) + LEAST_TURN_TOKENS + talk)
        allowed = [tool for tool in brief.tools if tool["name"] in brief.allowed]
        return cls(
            **vars(brief),
            opening=tuple(one[: shared_length(one, prompt("1"))]),
            frame_tokens=len(one),
            characters=len(brief.instructions) + len(settings.tools or ""),
            context_tokens=context,
            grammar=thinker.grammars.of(allowed) if allowed else None,
        )


class Chat:
    """The local thinker's `Writer`."""

    def __init__(self, s: SessionCore, thinker: Thinker) -> None:
        self._s, self._thinker = s, thinker
        self._pages = s.pages[thinker.kv.pool]
        self._cached: list[int] = []
        before_name = thinker.format.calls.before_name
        mark = before_name.partition("{")[0].removesuffix("[").strip()
        self._own_openers = [mark] if mark else []

    async def follow(self, brief: Brief) -> None:
        """Takes a brief, and starts the pages from its opening, which sessions with the same one share."""
        assert isinstance(brief, LocalBrief)
        self._brief, self._settings = brief, np.array(brief.sampling, np.float32)
        room = (brief.context_tokens - brief.frame_tokens) // 2
        self._cap = min(self._thinker.reply_tokens, brief.reply_tokens or room, room)
        self._openers = [*brief.call_openers, *self._own_openers]
        try:
            self._pages.reserve(brief.context_tokens)
        except AtCapacity:  # each reply tries again, and fails with that cause
            return
        if shared_length(self._cached, opening := brief.opening) < len(opening):
            self._cached = []
            self._pages.trim(0)
            await self._s.prompt(self._thinker.kv.pool, opening, len(opening), lambda: self._feed(opening, 1))
            self._cached = list(opening)

    async def write(self, writing: Writing, deliver: Deliver) -> Reason:
        brief, report = self._brief, writing.report
        characters = brief.characters + len(writing.instructions) + sum(each.characters for each in writing.messages)
        prompt = await beside_the_engine(self._s, characters, partial(self._prompt, writing))
        self._pages.reserve(max(brief.context_tokens, len(prompt) + self._cap))
        report.input_tokens, report.cached_tokens = len(prompt), shared_length(self._cached, prompt[:-1])
        said: str | Reason = "" if self._brief.must_call else await self._write_text(prompt, writing, deliver)
        if isinstance(said, Reason):
            return said
        if not self._brief.grammar:  # it began a call, and has no tool to call
            return Reason.COMPLETE
        chat = self._thinker.format
        opening = chat.tokenizer.encode(chat.calls.before_name, add_special_tokens=False).ids
        tokens = [*prompt, *chat.plain(said), *opening]
        return await self._write_call(
            tokens, len(prompt) + self._cap - len(tokens), self._brief.grammar.begin(), writing
        )

    async def _write_text(self, prompt: list[int], writing: Writing, deliver: Deliver) -> str | Reason:
        """Writes freely. Returns why that ended, or if a tool call began, the text before it."""
        s, thinker, tokenizer = self._s, self._thinker, self._thinker.format.tokenizer
        speech = SpeechFilter(self._openers, thinking=tokenizer.decode(prompt[-8:], False).rstrip().endswith("<think>"))
        first = await self._feed(prompt, self._cap)
        self._pages.grow(len(prompt) + self._cap)
        text_of, fed, said = stream_decoder(tokenizer), list[int](), list[str]()
        async for token in (steps := s.repeat(thinker.step, first)):
            self._cached += fed  # a token is in the pages once the next one has been chosen
            fed = [token]
            writing.report.output_tokens += 1
            text = tokenizer.id_to_token(token)  # a mark may be a special token, which decodes to nothing
            if text not in (*self._openers, "<think>", "</think>"):
                text = "" if token in thinker.stops else text_of(token)
            said.append(speech.feed(text))
            await deliver(said[-1])
            if speech.calling:
                steps.leave()
        self._pages.trim(len(self._cached))
        if speech.calling:
            return "".join(said)
        await deliver(speech.flush())
        return Reason.COMPLETE if fed[0] in thinker.stops else Reason.CAPPED

    async def _write_call(self, tokens: list[int], cap: int, grammar: CallGrammar, writing: Writing) -> Reason:
        """Goes on from the start of a call, within its grammar. One unfinished after `cap` tokens is dropped."""
        if cap <= 0:
            return Reason.CAPPED
        await self._feed(tokens[:-1], 1)
        self._pages.grow(len(tokens) + cap)
        token = tokens[-1]
        for _ in range(cap):
            chosen = await self._s.call(self._thinker.constrained, grammar.allowed(), token, len(self._cached))
            self._cached.append(token)
            token = chosen
            writing.report.output_tokens += 1
            grammar.take(token)
            if grammar.complete:
                writing.calls.append(grammar.call())
                break
        self._pages.trim(len(self._cached))
        return Reason.COMPLETE if grammar.complete else Reason.CAPPED

    async def _feed(self, tokens: Sequence[int], cap: int) -> tuple[int, bool]:
        del self._cached[shared_length(self._cached, tokens[:-1]) :]
        self._pages.trim(len(self._cached))
        self._pages.grow(len(tokens))
        while True:
            kept = len(self._cached)
            chunk = tokens[kept : kept + self._s.chunk_tokens(self._thinker, len(tokens) - kept)]
            token, stop = await self._s.call(self._thinker, np.array(chunk, np.int64), kept, cap, self._settings)
            self._cached += chunk
            if len(self._cached) == len(tokens):
                return token, stop

    def _prompt(self, writing: Writing) -> list[int]:
        """The tokens to answer. If the context is full, most of the history goes at once: what stays is fed again."""
        brief, chat = self._brief, self._thinker.format
        added = len(chat.plain(writing.instructions))  # system items lengthen the context, as instructions do
        context = min(self._thinker.context_tokens, brief.context_tokens + added)
        room, frame, system = context - self._cap, brief.frame_tokens + added, brief.system(writing.instructions)
        messages = [each._replace(content=each.content[-TOKEN_CHARACTERS * room :]) for each in writing.messages]

        def encode() -> list[int]:
            return chat.encode([*system, *messages[writing.dropped :]], brief.tools)

        if len(tokens := encode()) <= room:
            return tokens
        refill = frame + (room - frame) // 4
        while len(tokens) > refill and (start := next_turn(messages, writing.dropped)) > writing.dropped:
            writing.dropped, tokens = start, encode()
        for _ in range(MOST_CUTS):  # the last turn alone is too long, so its longest messages lose their starts
            if len(tokens) <= room or not (turn := range(writing.dropped, len(messages))):
                break
            longest = max(turn, key=lambda index: len(messages[index].content))
            shorter = chat.without_first(messages[longest].content, len(tokens) - room)
            messages[longest] = messages[longest]._replace(content=shorter)
            tokens = encode()
        if len(tokens) > room:
            raise ContextFull(f"the last turn does not fit a context of {context} (limit: context_tokens)")
        return tokens
