"""JSON events on their way to a client, in OpenAI's form."""

import secrets
from itertools import count
from typing import Any

from pybase64 import b64encode

from antiphon.server.transport.json_fields import as_json
from antiphon.server.transport.sockets import Socket

Json = dict[str, Any]


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


class AudioHead:
    """The fields that a stream's audio events share, which are encoded once."""

    def __init__(self, kind: str, **fields: Any) -> None:
        self.kind, self.fields = kind, fields
        self.text = as_json({"type": kind, **fields})[:-1]


class Outbox:
    """Writes events without waiting, so that two tasks cannot interleave their bursts. Follow each with `flush`."""

    def __init__(self, socket: Socket) -> None:
        self.socket = socket
        self.emitted = 0
        self._ids = map(f"event_{secrets.token_hex(4)}{{}}".format, count())

    @property
    def has_room(self) -> bool:
        """Whether `flush` would return at once."""
        wire = self.socket.wire
        return wire.writable.is_set() and not wire.gone

    def emit(self, kind: str, /, **fields: Any) -> None:
        """Sends an event. A field of bytes goes as base64."""
        self.emitted += 1
        self._write({"type": kind, "event_id": next(self._ids), **fields})

    def emit_audio(self, head: AudioHead, data: bytes) -> None:
        """Sends an event with audio as its `delta`."""
        self.emitted += 1
        self.socket.write(b'%b,"event_id":"%b","delta":"%b"}' % (head.text, next(self._ids).encode(), b64encode(data)))

    async def flush(self) -> None:
        await self.socket.drain()

    def _write(self, event: Json) -> None:
        self.socket.write(as_json(event))
