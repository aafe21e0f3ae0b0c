"""The outboxes of Realtime's other dialects."""

from collections import deque
from typing import Any

from antiphon.scheduler.errors import AntiphonError
from antiphon.server.protocols.outbox import AudioHead, Json, Outbox
from antiphon.server.transport.json_fields import as_json
from antiphon.server.transport.sockets import Socket

_BETA_NAMES = {"output_audio": "audio", "output_audio_transcript": "audio_transcript", "output_text": "text"}


class BetaOutbox(Outbox):
    """An outbox that gives events the names that OpenAI's beta had."""

    def emit(self, kind: str, /, **fields: Any) -> None:
        if kind != "conversation.item.done":
            super().emit(kind, **fields)

    def emit_audio(self, head: AudioHead, data: bytes) -> None:
        self.emit(head.kind, **head.fields, delta=data)

    def _write(self, event: Json) -> None:
        kind = event["type"].replace("conversation.item.added", "conversation.item.created")
        renamed: Json = {"type": ".".join(_BETA_NAMES.get(word, word) for word in kind.split("."))}
        if "item" in event:
            renamed["item"] = _beta_item(event["item"])
        if response := event.get("response"):
            renamed["response"] = response | {"output": [_beta_item(item) for item in response["output"]]}
        super()._write(event | renamed)


def _beta_item(item: Json) -> Json:
    parts = [part | {"type": _BETA_NAMES.get(part["type"], part["type"])} for part in item.get("content", ())]
    return item | {"content": parts} if parts else item


class Journal(Outbox):
    """An outbox that numbers its events and keeps them until they are acknowledged, so that a call can resume."""

    def __init__(self, socket: Socket) -> None:
        super().__init__(socket)
        self._kept: deque[bytes] = deque()  # the last is number `emitted`
        self._bytes, self._most_bytes = 0, socket.worker.config.limits.journal_bytes
        self._account = socket.worker.ledger.account(self._forget_half, spare=True)

    def acknowledge(self, number: int) -> None:
        while self._kept and self.emitted - len(self._kept) < number:
            self._bytes -= len(self._kept.popleft())
        self._account.set(self._bytes)

    def holds_all_after(self, number: int) -> bool:
        return self.emitted - len(self._kept) <= number <= self.emitted

    def move_to(self, socket: Socket, last_received: int, greeting: Json) -> None:
        self.acknowledge(last_received)
        self.socket = socket
        for data in (as_json(greeting | {"event_id": next(self._ids)}), *self._kept):
            socket.write(data)

    def emit_audio(self, head: AudioHead, data: bytes) -> None:
        self.emit(head.kind, **head.fields, delta=data)

    def _write(self, event: Json) -> None:
        event["server_event_seq"] = self.emitted
        self.socket.write(data := as_json(event))
        self._kept.append(data)
        self._bytes += len(data)
        self._keep_at_most(self._most_bytes)

    def _forget_half(self, error: AntiphonError) -> None:
        self._keep_at_most(self._bytes // 2)

    def _keep_at_most(self, size: int) -> None:
        while self._bytes > size:
            self._bytes -= len(self._kept.popleft())
        self._account.set(self._bytes)
