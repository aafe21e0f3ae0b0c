"""A session's one bounded output buffer."""

from collections import deque
from collections.abc import Callable

from antiphon.scheduler.events import Audio, Event, Reason, ResponseEnd, Text
from antiphon.scheduler.inputs import Request
from antiphon.scheduler.limits import Limits

CONTROL_EVENTS = 8  # places that content may not fill; the last is for Done


class OutputBuffer:
    """Holds events until they are read, and counts what was generated and what was sent."""

    def __init__(self, limits: Limits) -> None:
        self.entries: deque[tuple[Event, Request | None, int]] = deque()  # with its response and its bytes
        self.bytes = 0
        self.generated_seconds = 0.0
        self.sent_seconds = 0.0
        self.sent_events = 0
        self.readers: list[Callable[[], None]] = []  # each is called once, at the next event
        self.largest_chunk = limits.output_bytes // 8  # samples: half the buffer
        self._content_events = limits.output_events - CONTROL_EVENTS
        self._all_events = limits.output_events - 1
        self._most_bytes = limits.output_bytes

    def fits(self, size: int) -> bool:
        """Whether content of `size` bytes may go in. A transcript larger than the whole buffer goes in alone."""
        return len(self.entries) < self._content_events and (self.bytes + size <= self._most_bytes or not self.bytes)

    def fits_control(self) -> bool:
        return len(self.entries) < self._all_events

    def push(self, event: Event, request: Request | None = None, size: int = 0) -> None:
        self.entries.append((event, request, size))
        self.bytes += size
        if self.readers:
            self.wake_readers()

    def wake_readers(self) -> None:
        while self.readers:
            self.readers.pop()()

    def pop(self) -> tuple[Event, Request | None]:
        event, request, size = self.entries.popleft()
        self.bytes -= size
        event.seq = self.sent_events
        self.sent_events += 1
        if request and isinstance(event, Audio):
            seconds = len(event.samples) / event.rate
            event.start = self.sent_seconds
            if not request.sent_seconds:
                request.start_seconds = self.sent_seconds
            request.sent_seconds += seconds
            self.sent_seconds += seconds
        elif request and isinstance(event, Text):
            request.sent_characters += len(event.text)
        return event, request

    def drop(self, request: Request) -> None:
        """Forgets the unread audio and text of one response. If its end is waiting here, that becomes a cancel."""
        for _ in range(len(self.entries)):
            event, owner, size = entry = self.entries.popleft()
            if owner is request and isinstance(event, Audio | Text):
                self.bytes -= size
                continue
            if owner is request and isinstance(event, ResponseEnd):
                event.reason = Reason.CANCELLED
            self.entries.append(entry)

    def clear(self) -> None:
        self.entries.clear()
        self.bytes = 0
