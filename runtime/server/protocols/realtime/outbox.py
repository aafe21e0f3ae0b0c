"""The events on their way to a client. Each burst is queued whole, so that two tasks cannot interleave theirs."""

import asyncio
import secrets
from collections import deque
from itertools import count
from typing import Any

import pybase64

from antiphon.server.transport.sockets import Socket, as_json

Json = dict[str, Any]

_BETA_NAMES = {"output_audio": "audio", "output_audio_transcript": "audio_transcript", "output_text": "text"}


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


class Outbox:
    """Queues events for one socket."""

    def __init__(self, socket: Socket) -> None:
        self.socket = socket
        self.emitted = 0
        self._unsent: deque[str] = deque()
        self._sending = asyncio.Lock()
        self._ids = map(f"event_{secrets.token_hex(4)}{{}}".format, count())

    def emit(self, kind: str, audio: bytes | None = None, /, **fields: Any) -> None:
        """Queues an event. `audio` is spliced in as its `delta`, as searching base64 for escapes is slow."""
        self.emitted += 1
        text = as_json(self._dressed({"type": kind, "event_id": next(self._ids), **fields}))
        self._queue(text if audio is None else f'{text[:-1]},"delta":"{pybase64.b64encode_as_string(audio)}"}}')

    async def flush(self) -> None:
        async with self._sending:
            while self._unsent:
                await self.socket.send(self._unsent.popleft())

    def _dressed(self, event: Json) -> Json:
        return event

    def _queue(self, text: str) -> None:
        self._unsent.append(text)


class BetaOutbox(Outbox):
    """An outbox that gives events the names that OpenAI's beta had."""

    def emit(self, kind: str, audio: bytes | None = None, /, **fields: Any) -> None:
        if kind != "conversation.item.done":
            super().emit(kind, audio, **fields)

    def _dressed(self, event: Json) -> Json:
        kind = event["type"].replace("conversation.item.added", "conversation.item.created")
        renamed: Json = {"type": ".".join(_BETA_NAMES.get(word, word) for word in kind.split("."))}
        if "item" in event:
            renamed["item"] = _beta_item(event["item"])
        if response := event.get("response"):
            renamed["response"] = response | {"output": [_beta_item(item) for item in response["output"]]}
        return event | renamed


def _beta_item(item: Json) -> Json:
    parts = [part | {"type": _BETA_NAMES.get(part["type"], part["type"])} for part in item.get("content", ())]
    return item | {"content": parts} if parts else item


class Journal(Outbox):
    """An outbox that numbers its events and keeps them until they are acknowledged, so that a call can resume."""

    def __init__(self, socket: Socket) -> None:
        super().__init__(socket)
        self._kept: deque[str] = deque()  # the last is number `emitted`
        self._bytes = 0

    def acknowledge(self, number: int) -> None:
        while self._kept and self.emitted - len(self._kept) < number:
            self._bytes -= len(self._kept.popleft())

    def holds_all_after(self, number: int) -> bool:
        return self.emitted - len(self._kept) <= number <= self.emitted

    def move_to(self, socket: Socket, last_received: int, greeting: Json) -> None:
        self.acknowledge(last_received)
        self.socket, self._unsent = socket, deque([as_json(greeting | {"event_id": next(self._ids)}), *self._kept])

    def _dressed(self, event: Json) -> Json:
        return event | {"server_event_seq": self.emitted}

    def _queue(self, text: str) -> None:
        super()._queue(text)
        self._kept.append(text)
        self._bytes += len(text)
        while self._bytes > self.socket.worker.config.limits.journal_bytes:
            self._bytes -= len(self._kept.popleft())
