"""One session: its two prompts, its frames, and its tool calls."""

import json
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from antiphon.model_defs.base.frame_session import FrameSession
from antiphon.model_defs.base.prefill import Prefill
from antiphon.model_defs.text.tokenizer import beside_the_engine, encode, stream_decoder
from antiphon.model_defs.voicechat.talker import PROMPT_ROWS
from antiphon.model_defs.voicechat.thinker import FREE
from antiphon.model_defs.voicechat.tick import Tick
from antiphon.model_defs.voicechat.tools import ToolChannel
from antiphon.model_defs.voicechat.turn_guards import PAUSE_FRAMES, TurnGuards
from antiphon.scheduler.events import Heard, Samples
from antiphon.scheduler.inputs import ToolResult
from antiphon.scheduler.session import SessionCore

MOST_CALL_TOKENS = 750  # a minute of them, with PAD: a call that is still open then is dropped
VOICE_KEY = "voice"  # of the talker's prompt, which is the same in every session


class Marks(NamedTuple):
    """The ids of the special tokens."""

    bos: int
    eos: int
    pad: int
    call_start: int
    call_end: int


@dataclass(frozen=True)
class Parts:
    prefill: Prefill
    tick: Tick
    tokenizer: Tokenizer
    plain: Tokenizer  # for what users and their tools write
    marks: Marks


class Call(FrameSession):
    """A session of VoiceChat."""

    def __init__(
        self, s: SessionCore, parts: Parts, prompt: tuple[int, ...], tools: set[str], guarded: bool, age_frames: int
    ) -> None:
        super().__init__(s, parts.tick.codec.rate)
        self._parts, self._prompt = parts, prompt
        self._decode, self._tools = stream_decoder(parts.tokenizer), ToolChannel(tools) if tools else None
        self._last = np.full(2, parts.marks.pad, np.int64)
        self._frames = age_frames
        self._turns, self._guarded = TurnGuards(), guarded
        self._heard: list[str] = []  # pieces of the caller's words, since the last `Heard`
        self._span: list[int] | None = None  # the tool call that is being written
        self._forced: deque[int] = deque()

    async def run(self) -> None:
        s, tick, prompt = self._s, self._parts.tick, self._prompt
        read = partial(self._parts.prefill.feed, s, np.array(prompt)[:, None], np.zeros((0, 1), np.float32), 0)
        await tick.thinker.backbone.snapshots.begin(s, prompt, len(prompt), read)
        await s.prompt(tick.talker.kv.pool, VOICE_KEY, PROMPT_ROWS, self._read_voice)
        await super().run()

    async def _read_voice(self) -> None:
        talker = self._parts.tick.talker
        self._s.pages[talker.kv.pool].grow(PROMPT_ROWS)
        await self._s.call(talker.prompt)

    @property
    def busy(self) -> bool:
        """Whether a turn or a tool call is under way. A turn's text comes early, and its EOS where its speech ends."""
        return self._turns.speaking or self._in_tool_call

    @property
    def _in_tool_call(self) -> bool:
        return bool(self._forced) or self._span is not None

    async def answer(self, samples: Samples) -> tuple[Samples, str]:
        s, tick, position = self._s, self._parts.tick, len(self._prompt) + self._frames
        s.pages[tick.thinker.backbone.kv.pool].grow(position + 1)
        s.pages[tick.talker.kv.pool].grow(PROMPT_ROWS + self._frames + 1)
        # In a tool call or its reply the text channel is silent, or the model may read the JSON aloud.
        forced = self._parts.marks.pad if self._in_tool_call else self._turns.next_token if self._guarded else FREE
        if self._forced and self._span is None:  # a reply waits for the end of a call that is being written
            self._last[1] = self._forced.popleft()
        speech, tokens = await s.call(tick, samples, self._last, forced, position, self._frames)
        self._frames, self._last = self._frames + 1, tokens[:2]
        text, function, *transcript = tokens.tolist()
        words = [tick.transcript.pieces[t] for t in transcript if t != tick.transcript.blank] if tick.transcript else []
        self._heard += words
        self._turns.follow(text, bool(words))
        if self._tools and (
            self._span is not None or not self._forced
        ):  # under a reply, the head's own tokens are not calls
            await self._follow_call(self._tools, function)
        marks = self._parts.marks
        if text in marks:
            return speech, " " if text == marks.bos else ""
        return speech, self._decode(text)

    async def overhear(self, samples: Samples | None) -> None:
        if self._heard and (samples is None or self._turns.quiet >= PAUSE_FRAMES):
            pieces, self._heard = self._heard, []
            if words := "".join(piece for piece in pieces if piece != "<unk>").replace("\u2581", " ").strip():
                await self._s.emit(Heard(words))

    async def _follow_call(self, tools: ToolChannel, token: int) -> None:
        marks, span = self._parts.marks, self._span
        if token == marks.call_start:
            self._span = []
        elif span is not None and token == marks.call_end:
            self._span = None
            for call in tools.calls(
                self._parts.tokenizer.decode([t for t in span if t != marks.pad], skip_special_tokens=False)
            ):
                await self._s.emit(call)
        elif span is not None:
            self._span = [*span, token] if len(span) < MOST_CALL_TOKENS else None

    async def take_reply(self, reply: ToolResult) -> None:
        assert self._tools
        text = self._tools.reply(reply.call_id, json.loads(reply.json))
        self._forced += await beside_the_engine(self._s, len(text), lambda: encode(self._parts.plain, text).ids)
