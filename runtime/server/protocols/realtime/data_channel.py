"""A WebRTC data channel as a wire."""

from contextlib import suppress

from aiortc import RTCDataChannel
from aiortc.exceptions import InvalidStateError

from antiphon.server.errors import TooFast
from antiphon.server.transport.wire import Wire

EARLY_BYTES = 2**18  # of events that wait for the channel to open. A call may never have one
UNSENT_BYTES = 2**18
UNREAD_BYTES = 2**22  # aiortc cannot stop reading, so more than this ends the call


class DataChannelWire(Wire):
    """It exists before the client's channel does."""

    def __init__(self) -> None:
        super().__init__()
        self._channel: RTCDataChannel | None = None
        self._early: list[bytes] = []

    @property
    def unsent_bytes(self) -> int:
        return self._channel.bufferedAmount if self._channel and self._channel.readyState == "open" else 0

    def attach(self, channel: RTCDataChannel) -> None:
        if self._channel or self.gone:
            return
        self._channel, channel.bufferedAmountLowThreshold = channel, UNSENT_BYTES // 2
        channel.on("message", self._on_message)
        channel.on("bufferedamountlow", self.writable.set)
        channel.on("close", self.lose)
        while self._early:
            self.write(self._early.pop(0))

    def write(self, data: bytes, binary: bool = False) -> None:
        if not self._channel:
            if sum(map(len, self._early)) < EARLY_BYTES:
                self._early.append(data)
            return
        with suppress(InvalidStateError, ValueError):  # it has closed, or the client takes no message so large
            self._channel.send(data.decode())
        if self.unsent_bytes > UNSENT_BYTES and not self.gone:
            self.writable.clear()

    def close(self, code: int) -> None:
        if self._channel:
            self._channel.remove_all_listeners()
        self.lose()

    def _on_message(self, message: str | bytes) -> None:
        self.put(message)
        if self._unread_bytes + 64 * len(self._inbox) > UNREAD_BYTES:
            self.fail(TooFast(f"more than {UNREAD_BYTES:,} bytes of the client's events are waiting"))
